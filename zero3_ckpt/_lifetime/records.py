"""What is known of a module beforehand, and what its forward records for backward."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any

from torch import nn

from zero3_ckpt._torch import Node
from zero3_ckpt._weights import Weight


@dataclass(frozen=True, slots=True)
class Part:
    """A module inside a block. Its calls are part of the block's, and gather nothing."""

    owns_weights: bool
    has_weights: bool  # It owns some, or a module inside it does.
    may_store_results: bool  # It owns sharded weights, and is not one of torch's layers, which store nothing.


@dataclass(eq=False, slots=True)
class Unit:
    """What each call of a module needs. A block needs the weights of every module inside it."""

    weights: list[Weight]  # These are held. Most persistent weights are left out, since they need no holding.
    all_weights: dict[Weight, None]
    parts: Mapping[nn.Module, Part]
    stamp: object = None  # This changes when modules gain or lose parameters.
    casts: dict[Any, Weight | None] = field(default_factory=dict)  # Whose cast each saved tensor was last time.


NO_PARTS: Mapping[nn.Module, Part] = MappingProxyType({})


@dataclass(eq=False, slots=True, repr=False)
class Call:
    """One call of a module. Its nodes have the sequence numbers from `start` up to `end`."""

    module: nn.Module | None  # This is None where backward needs a weight outside every call.
    start: int
    caller: Call | None = None
    end: int | None = None  # This is None while its forward runs.
    weights: Sequence[Weight] = ()  # Its unit's, and those that it reads from other modules.
    readable: Collection[Weight] = ()  # What it may read without holding anything more.
    parts: Mapping[nn.Module, Part] = field(default_factory=lambda: NO_PARTS)
    trained: Sequence[Weight] = ()  # Those whose gradients are reduced when it closes.
    region: Region | None = None
    # For each weight, the number of calls that wait for the same backward. This may differ between ranks.
    call_counts: dict[Weight, int] | None = None
    times_open: int = 0
    stream: Any = None
    other_streams: Collection[Any] = ()  # Those that its parts ran on.

    # The rest matters only while its forward runs.
    inputs: Any = None
    handled_error: BaseException | None = None  # The `except` block that it was called from, if any.
    recomputed: bool = False  # A non-reentrant checkpoint repeats it, and drops the nodes that it makes.
    unit: Unit | None = None
    snapshots: Sequence[Any] = ()  # They show whether it changed its weights.
    gathered_by_user: Sequence[Weight] = ()
    input_nodes: Collection[Node] = ()  # These are noted only where another thread may have numbered them.
    inner_exits: list[Node] | None = None  # The nodes that made its parts' results.
    last_child: nn.Module | None = None  # The latest that has returned, of those that held weights.
    tail_start: int | None = None  # See [Note: tails].
    is_tail: bool = False

    def __repr__(self) -> str:
        return f"<call of {type(self.module).__name__}>"


@dataclass(eq=False, slots=True, repr=False)
class Region:
    """The calls under one non-reentrant checkpoint."""

    start: int
    caller: Call | None = None  # The innermost call around the checkpoint.
    uses: list[Sequence[Weight]] = field(default_factory=list)  # The weights of each call.
    weights: dict[Weight, int] = field(default_factory=dict)  # For each, the start of the earliest call that uses it.
    size: int = 0

    def add(self, weights: Sequence[Weight], start: int) -> None:
        self.uses.append(weights)
        for weight in weights:
            if weight not in self.weights:
                self.size += weight.size
            elif self.weights[weight] < start:
                continue
            self.weights[weight] = start
