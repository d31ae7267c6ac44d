"""What a forward records for backward: calls, and the checkpoints around them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from zero3_ckpt._compat.direct_calls import DirectCalls
from zero3_ckpt._compat.torch_internals import Node
from zero3_ckpt._core.calls.edits import Snapshot
from zero3_ckpt._core.param import ShardedParam
from zero3_ckpt._core.param_group import ParamGroup, Part


@dataclass(eq=False, slots=True, repr=False)
class Call:
    """One call of a module. Its nodes have the sequence numbers from `start` up to `end`."""

    module: nn.Module | None  # This is None where backward needs a weight outside every call.
    start: int
    caller: Call | None = None
    end: int | None = None  # This is None while its forward runs.
    weights: Sequence[ShardedParam] = ()  # Its group's, and those that it reads from other modules.
    readable: Collection[ShardedParam] = ()  # What it may read without holding anything more.
    parts: Mapping[nn.Module, Part] = field(default_factory=dict)  # The modules inside it, if it is a block.
    trained: Sequence[ShardedParam] = ()  # Those whose gradients are reduced when it closes.
    group: ParamGroup | None = None
    region: Region | None = None
    # For each weight, the number of calls that wait for the same backward. This may differ between ranks.
    call_counts: Counter[ShardedParam] | None = None
    times_open: int = 0
    stream: Any = None
    other_streams: Collection[Any] = ()  # Those that its parts ran on.

    # The rest matters only while its forward runs.
    inputs: Any = None
    handled_error: BaseException | None = None  # The `except` block that it was called from, if any.
    recomputed: bool = False  # A non-reentrant checkpoint repeats it, and drops the nodes that it makes.
    snapshots: Sequence[Snapshot] = ()  # They show whether it changed its weights.
    gathered_by_user: Sequence[ShardedParam] = ()
    input_nodes: Collection[Node] = ()  # These are noted only where another thread may have numbered them.
    inner_exits: list[Node] | None = None  # The nodes that made its parts' results.
    last_child: nn.Module | None = None  # The latest that has returned, of those that held weights.
    tail_start: int | None = None  # See [Note: tails].
    is_tail: bool = False
    direct_calls: DirectCalls | None = None  # These skip the hooks of its parts.
    leaves_reads_lazy: bool = False  # Its code is inside whole_weights(), so it holds no weight that it reads.

    def __repr__(self) -> str:
        return f"<call of {type(self.module).__name__}>"

    def forget_forward(self) -> None:
        """Autograd's nodes keep this record alive, so it must not keep them or any tensor alive in turn."""
        self.inputs = None
        self.handled_error = None
        self.inner_exits = None
        self.input_nodes = ()
        self.snapshots = ()

    def count_open(self, change: int) -> None:
        """This also keeps DeepSpeed's counter on each module meaningful, for those who read it."""
        self.times_open += change
        if self.module is not None:
            vars(self.module)["ds_grads_remaining"] += change
        if self.group is not None:
            for module in self.group.parts_with_weights:
                vars(module)["ds_grads_remaining"] += change


@dataclass(eq=False, slots=True, repr=False)
class Region:
    """The calls under one non-reentrant checkpoint."""

    start: int
    caller: Call | None = None  # The innermost call around the checkpoint.
    uses: list[Sequence[ShardedParam]] = field(default_factory=list)  # The weights of each call.
    weights: dict[ShardedParam, int] = field(
        default_factory=dict
    )  # For each, the start of the earliest call that uses it.
    size: int = 0

    def add(self, weights: Sequence[ShardedParam], start: int) -> None:
        self.uses.append(weights)
        for weight in weights:
            if weight not in self.weights:
                self.size += weight.size
                self.weights[weight] = start
            elif start < self.weights[weight]:
                self.weights[weight] = start
