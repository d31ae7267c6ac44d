"""The rank guard, with which ranks compare notes before every collective."""

import itertools
import math
from contextlib import ExitStack
from typing import Any

import torch

from zero3_ckpt._channel.channel import open_channel
from zero3_ckpt._compat import engines, module_tree
from zero3_ckpt._engine.patched import PatchedEngine
from zero3_ckpt._errors import UNEVEN_RANKS_REMEDY, RankMismatchError, Zero3CkptError, abbreviate
from zero3_ckpt._uneven import connect as uneven
from zero3_ckpt.diagnostics import _probes

LEAF_ADVICE = (
    "ZeRO-3 needs every rank to call the same modules in the same order. If ranks choose among a module's children, "
    "make it a leaf module: deepspeed.utils.set_z3_leaf_modules(model, [ItsClass]) before deepspeed.initialize."
)
SETUP_ADVICE = "Start every rank the same way: with the patch, the guard and the same ZERO3_CKPT variables."
_serial = itertools.count()


def check_ranks(engine: Any, timeout: float = 60.0) -> None:
    """Makes every rank raise `RankMismatchError` as soon as ranks diverge, naming what each was about to do.

    Call it on every rank, after `deepspeed.initialize`. With `ZERO3_CKPT_UNEVEN_RANKS=1` ranks may diverge, and
    this only sets how long they wait for each other.

    Args:
        engine: A ZeRO-3 engine, patched or not.
        timeout: How many seconds a rank waits for the others. It has to cover any work that one rank does alone.

    Raises:
        Zero3CkptError: `engine` is not a ZeRO-3 engine, or `timeout` is not a positive number.
        RankMismatchError: Only some ranks are patched, their `ZERO3_CKPT` variables differ, or they give
            different timeouts under `ZERO3_CKPT_UNEVEN_RANKS=1`.
    """
    offload = _probes.require_zero3(engine, "check_ranks")
    if not 0 < timeout < math.inf:
        raise Zero3CkptError(f"check_ranks got timeout={timeout}. Give a number of seconds above zero.")
    if "_zero3_ckpt_guard" in vars(engine):
        engine._zero3_ckpt_guard.timeout = timeout
        return
    patched = PatchedEngine.of(engine)
    if patched is not None and patched.options.uneven_ranks:
        # These ranks may differ, and already agree on each collective.
        uneven.set_timeout(patched.context.ranks, timeout)
        return
    setup = "stock" if patched is None else "patched"
    if patched is not None and not patched.options.eager_reduce:
        setup += ", ZERO3_CKPT_EAGER_REDUCE=0"
    guard = _Guard(engine, timeout)
    guard.agree("start an engine that is", [setup], SETUP_ADVICE)
    undo = ExitStack()
    _probes.before_collectives(undo, engine, torch.compiler.disable(guard.announce))
    guard.channel.before_end.append(guard.leave)
    undo.callback(guard.channel.before_end.remove, guard.leave)
    undo.callback(guard.leave)
    _probes.when_destroyed(undo, offload)
    vars(engine)["_zero3_ckpt_guard"] = guard


class _Guard:
    """Posts what this rank is about to do before each of one engine's collectives, and compares the ranks' notes."""

    def __init__(self, engine: Any, timeout: float) -> None:
        self.timeout = timeout
        self._names = {id(item): name for name, item in module_tree.named_parameters(engine.module)}
        self._names.update(
            {id(item): name or "the root module" for name, item in module_tree.named_modules(engine.module)}
        )
        self.channel = open_channel(engines.process_group(engine))
        serial = next(_serial)
        self._topics = (f"guard {serial}, round {number}" for number in itertools.count())
        self._failure: str | None = None

    def announce(self, action: str, subjects: list[Any]) -> None:
        self.agree(action, [self._names.get(id(item), type(item).__name__) for item in subjects], LEAF_ADVICE)

    def agree(self, action: str, names: list[str], advice: str) -> None:
        if self._failure is None:  # once ranks have diverged, no step may follow
            self._failure = self._compare([action, names], advice)
        if self._failure is not None:
            raise RankMismatchError(f"{self._failure}\n{UNEVEN_RANKS_REMEDY}")

    def leave(self) -> None:
        """Spares the others the wait, should they go on."""
        if self._failure is None:
            self.channel.post(next(self._topics), ["finish", []])

    def _compare(self, mine: list[Any], advice: str) -> str | None:
        notes = self.channel.exchange(next(self._topics), mine, self.timeout)
        absent = [rank for rank in self.channel.ranks if rank not in notes]
        if not absent and all(note == mine for note in notes.values()):
            return None
        lines = ["Ranks have diverged, and no weight has changed since they agreed.", _describe(notes)]
        lines += [f"  rank {rank} has gone on without the others, or cannot be reached" for rank in absent]
        if absent:
            lines.append(f"If a rank is only slow, raise the guard's timeout of {self.timeout:g} s.")
        return "\n".join([*lines, advice])


def _describe(notes: dict[int, list[Any]]) -> str:
    """A line for each different intent. Of a long list, shows what the ranks do not share."""
    common = set.intersection(*(set(names) for _, names in notes.values()))
    ranks_by_intent: dict[str, list[str]] = {}
    for rank, (action, names) in notes.items():
        unshared = [name for name in names if name not in common]
        shown = abbreviate(unshared + [name for name in names if name in common], most=min(len(unshared) or 4, 4))
        ranks_by_intent.setdefault(f"{action} {shown}".strip(), []).append(str(rank))
    return "\n".join(f"  rank {', '.join(ranks)} is about to {intent}" for intent, ranks in ranks_by_intent.items())
