"""The rank guard, with which ranks compare notes before every collective."""

import atexit
import itertools
import math
from contextlib import ExitStack, suppress
from typing import Any

import torch
import torch.distributed as dist

from zero3_ckpt._compat import engines, module_tree
from zero3_ckpt._core.ranks.roll_call import RollCall
from zero3_ckpt._errors import UNEVEN_RANKS_REMEDY, RankMismatchError, Zero3CkptError, abbreviate
from zero3_ckpt._patching.engine import PatchedEngine
from zero3_ckpt.diagnostics import _probes

LEAF_ADVICE = (
    "ZeRO-3 needs every rank to call the same modules in the same order. If ranks choose among a module's children, "
    "make it a leaf module: deepspeed.utils.set_z3_leaf_modules(model, [ItsClass]) before deepspeed.initialize."
)
SETUP_ADVICE = "Start every rank the same way: with the patch, the guard and the same ZERO3_CKPT variables."
_GAVE_UP = "gave up"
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
        assert patched.context.negotiator is not None
        patched.context.negotiator.set_timeout(timeout)
        return
    setup = "stock" if patched is None else "patched"
    if patched is not None and not patched.options.eager_reduce:
        setup += ", ZERO3_CKPT_EAGER_REDUCE=0"
    guard = _Guard(engine, timeout)
    guard.agree("start an engine that is", [setup], SETUP_ADVICE)
    undo = ExitStack()
    _probes.before_collectives(undo, engine, torch.compiler.disable(guard.announce))
    atexit.register(guard.leave)
    undo.callback(atexit.unregister, guard.leave)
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
        ranks = dist.get_process_group_ranks(engines.process_group(engine))
        self._roll_call = RollCall(f"guard/{next(_serial)}", ranks)
        self._rank = dist.get_rank()
        self._round = 0
        self._failure: str | None = None

    def announce(self, action: str, subjects: list[Any]) -> None:
        self.agree(action, [self._names.get(id(item), type(item).__name__) for item in subjects], LEAF_ADVICE)

    def agree(self, action: str, names: list[str], advice: str) -> None:
        if self._failure is None:  # once ranks have diverged, no step may follow
            try:
                self._failure = self._compare([action, names], advice)
            except dist.DistError as error:
                mine = _describe({self._rank: [action, names]})
                self._failure = (
                    f"Ranks have diverged: rank 0 has exited or cannot be reached ({error}).\n{mine}\n{advice}"
                )
        if self._failure is not None:
            raise RankMismatchError(f"{self._failure}\n{UNEVEN_RANKS_REMEDY}")

    def leave(self) -> None:
        """Spares the others the wait, should they go on."""
        if self._failure is None:
            with suppress(dist.DistError):
                self._roll_call.post(self._round + 1, ["finish", []])

    def _compare(self, mine: list[Any], advice: str) -> str | None:
        self._round += 1
        ranks = self._roll_call.ranks
        notes = self._roll_call.take(self._round, mine, self.timeout)
        if len(notes) == len(ranks) and all(note == mine for note in notes.values()):
            self._roll_call.withdraw(self._round - 1)  # Every rank that is here has read it.
            return None
        if given_up := [note[1] for note in notes.values() if note[0] == _GAVE_UP]:
            return f"{given_up[0]}\nThis rank has come too late:\n{_describe({self._rank: mine})}"
        lines = ["Ranks have diverged, and no weight has changed since they agreed.", _describe(notes)]
        if absent := [rank for rank in ranks if rank not in notes]:
            lines += [
                f"  rank {rank} has gone on without the others: not here after {self.timeout:g} s" for rank in absent
            ]
            lines.append("If a rank is only slow, raise the guard's timeout.")
        failure = "\n".join([*lines, advice])
        if absent:
            self._roll_call.post(self._round, [_GAVE_UP, failure])
        self._roll_call.say_goodbye(list(notes))
        return failure


def _describe(notes: dict[int, list[Any]]) -> str:
    """A line for each different intent. Of a long list, shows what the ranks do not share."""
    common = set.intersection(*(set(names) for _, names in notes.values()))
    ranks_by_intent: dict[str, list[str]] = {}
    for rank, (action, names) in notes.items():
        unshared = [name for name in names if name not in common]
        shown = abbreviate(unshared + [name for name in names if name in common], most=min(len(unshared) or 4, 4))
        ranks_by_intent.setdefault(f"{action} {shown}".strip(), []).append(str(rank))
    return "\n".join(f"  rank {', '.join(ranks)} is about to {intent}" for intent, ranks in ranks_by_intent.items())
