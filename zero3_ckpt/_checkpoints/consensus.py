"""Makes all ranks stop a save or a load together, so that none waits for a rank that has failed."""

import copy
import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from zero3_ckpt._channel.channel import open_channel
from zero3_ckpt._compat import engines, process_groups
from zero3_ckpt._core.context import agree
from zero3_ckpt._errors import Zero3CkptError

_NO_NUMBER = torch.iinfo(torch.int64).max


class SaveError(Zero3CkptError, OSError):
    """A program that goes on after a failed save catches a RuntimeError or an OSError. This is both."""


class _Failure(NamedTuple):
    """What a rank tells the others of its error."""

    rank: int
    cause: str
    error_number: int | None


class Consensus:
    """The collectives with which the ranks of one engine agree during a save or a load."""

    def __init__(self, engine: engines.Engine, outcome: str, is_save: bool = False) -> None:
        """`outcome` tells the user what a failure has left."""
        group = engines.process_group(engine)
        spans_the_job = group.size() * engine.mp_world_size == dist.get_world_size()
        self._group: Any = dist.group.WORLD if spans_the_job else group
        self._device = torch.device(engine.device)
        self._rank = dist.get_rank()
        self._outcome = outcome
        self._is_save = is_save

    def with_outcome(self, outcome: str) -> "Consensus":
        other = copy.copy(self)
        other._outcome = outcome
        return other

    @contextmanager
    def all_or_none(self) -> Iterator[None]:
        """If the body raises on any rank, every rank raises the first failed rank's cause."""
        error, own = None, None
        try:
            yield
        except Exception as raised:
            error = raised
            cause = str(error) if isinstance(error, Zero3CkptError) else f"{type(error).__name__}: {error}"
            own = _Failure(self._rank, cause, getattr(error, "errno", None))
        if (first := self._first_failure(own)) is None:
            return
        message = f"{self._outcome} Rank {first.rank} reports: {first.cause}"
        if not self._is_save:
            raise Zero3CkptError(message) from error
        if error is not None and not issubclass(SaveError, type(error)):
            raise error  # The program may be catching this very type, such as a PermissionError.
        shared = SaveError(message)
        shared.errno = first.error_number
        raise shared from error

    def extremes(self, numbers: list[int]) -> tuple[list[int], list[int]]:
        """The lowest and the highest value of each number over the ranks."""
        found = self._minimum(numbers + [-number for number in numbers])
        return found[: len(numbers)], [-number for number in found[len(numbers) :]]

    def is_true_everywhere(self, condition: bool) -> bool:
        return self._minimum([int(condition)]) == [1]

    def is_true_anywhere(self, condition: bool) -> bool:
        return not self.is_true_everywhere(not condition)

    def is_same_everywhere(self, number: int) -> bool:
        lowest, highest = self.extremes([number])
        return lowest == highest

    def first_ranks(self, numbers: list[int]) -> list[int]:
        """The numbers that the first rank passed."""
        return self._minimum(numbers if self._group.rank() == 0 else [_NO_NUMBER] * len(numbers))

    def union(self, numbers: set[int]) -> set[int]:
        """It takes a collective for each member, so it is for sets that are nearly always empty."""
        found: set[int] = set()
        while (lowest := self._minimum([min(numbers - found, default=_NO_NUMBER)])[0]) != _NO_NUMBER:
            found.add(lowest)
        return found

    def _first_failure(self, own: _Failure | None) -> _Failure | None:
        (rank,) = self._minimum([_NO_NUMBER if own is None else own.rank])
        if rank == _NO_NUMBER:
            return None
        failures = [own]
        dist.broadcast_object_list(failures, src=rank, group=self._group, device=self._device)
        return failures[0]

    def _minimum(self, numbers: list[int]) -> list[int]:
        return [-number for number in agree(self._group, *(-number for number in numbers))]


class BackgroundConsensus(Consensus):
    """Has `all_or_none` through the channel, since a thread beside training must start no collective."""

    def __init__(self, engine: engines.Engine, outcome: str, save_id: int) -> None:
        super().__init__(engine, outcome, is_save=True)
        self.channel = open_channel(self._group)
        self._topics = (f"save {save_id}, round {number}" for number in itertools.count())
        self._timeout = process_groups.timeout()

    def _first_failure(self, own: _Failure | None) -> _Failure | None:
        failures = self.channel.exchange(next(self._topics), own, self._timeout)
        for rank in self.channel.ranks:
            if (failure := failures.get(rank, (rank, "It does not answer.", None))) is not None:
                return _Failure(*failure)
        return None
