"""Makes all ranks stop a save or a load together, so that none waits for a rank that has failed."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist

from zero3_ckpt._compat import engines
from zero3_ckpt._core import readback
from zero3_ckpt._errors import Zero3CkptError


class SaveError(Zero3CkptError, OSError):
    """A program that goes on after a failed save catches a RuntimeError or an OSError. This is both."""


class Consensus:
    """The collectives with which the ranks of one engine agree during a save or a load."""

    def __init__(self, engine: engines.Engine, outcome: str, is_save: bool = False) -> None:
        """`outcome` tells the user what a failure has left."""
        group = engines.process_group(engine)
        spans_the_job = group.size() * engine.mp_world_size == dist.get_world_size()
        self._group: Any = dist.group.WORLD if spans_the_job else group
        self._device = torch.device(engine.device)
        self._outcome = outcome
        self._is_save = is_save

    @contextmanager
    def all_or_none(self) -> Iterator[None]:
        """If the body raises on any rank, every rank raises the first failed rank's cause."""
        failure = None
        try:
            yield
        except Exception as error:
            failure = error
        nobody = dist.get_world_size()
        (first_failed,) = self._minimum([nobody if failure is None else dist.get_rank()])
        if first_failed == nobody:
            return
        is_explained = isinstance(failure, Zero3CkptError)
        own_cause = str(failure) if is_explained else f"{type(failure).__name__}: {failure}"
        cause, error_number = self._broadcast((own_cause, getattr(failure, "errno", None)), first_failed)
        message = f"{self._outcome} Rank {first_failed} reports: {cause}"
        if not self._is_save:
            raise Zero3CkptError(message) from failure
        if failure is not None and not issubclass(SaveError, type(failure)):
            raise failure  # The program may be catching this very type, such as a PermissionError.
        shared = SaveError(message)
        shared.errno = error_number
        raise shared from failure

    def extremes(self, numbers: list[int]) -> tuple[list[int], list[int]]:
        """The lowest and the highest value of each number over the ranks."""
        found = self._minimum(numbers + [-number for number in numbers])
        return found[: len(numbers)], [-number for number in found[len(numbers) :]]

    def is_true_everywhere(self, condition: bool) -> bool:
        return self._minimum([int(condition)]) == [1]

    def first_ranks(self, numbers: list[int]) -> list[int]:
        """The numbers that the first rank passed."""
        return self._minimum(numbers if self._group.rank() == 0 else [torch.iinfo(torch.int64).max] * len(numbers))

    def union(self, numbers: set[int]) -> set[int]:
        """It takes a collective for each member, so it is for sets that are nearly always empty."""
        none = torch.iinfo(torch.int64).max
        found: set[int] = set()
        while (lowest := self._minimum([min(numbers - found, default=none)])[0]) != none:
            found.add(lowest)
        return found

    def _broadcast(self, value: Any, source: int) -> Any:
        values = [value]
        dist.broadcast_object_list(values, src=source, group=self._group, device=self._device)
        return values[0]

    def _minimum(self, numbers: list[int]) -> list[int]:
        values = torch.tensor(numbers, dtype=torch.int64, device=self._device)
        dist.all_reduce(values, op=dist.ReduceOp.MIN, group=self._group)
        return readback.to_python(values)
