"""Makes all ranks stop a load together, so that none waits for a rank that has failed."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist

from zero3_ckpt._compat import engines
from zero3_ckpt._core import readback
from zero3_ckpt._errors import Zero3CkptError


class Consensus:
    """The collectives with which the ranks of one engine agree during a load."""

    def __init__(self, engine: engines.Engine) -> None:
        group = engines.process_group(engine)
        spans_the_job = group.size() * engine.mp_world_size == dist.get_world_size()
        self._group = dist.group.WORLD if spans_the_job else group
        self._device = torch.device(engine.device)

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
        cause = [str(failure) if is_explained else f"{type(failure).__name__}: {failure}"]
        dist.broadcast_object_list(cause, src=first_failed, group=self._group, device=self._device)
        raise Zero3CkptError(f"The checkpoint was not loaded. Rank {first_failed} reports: {cause[0]}") from failure

    def extremes(self, numbers: list[int]) -> tuple[list[int], list[int]]:
        """The lowest and the highest value of each number over the ranks."""
        found = self._minimum(numbers + [-number for number in numbers])
        return found[: len(numbers)], [-number for number in found[len(numbers) :]]

    def is_true_everywhere(self, condition: bool) -> bool:
        return self._minimum([int(condition)]) == [1]

    def _minimum(self, numbers: list[int]) -> list[int]:
        values = torch.tensor(numbers, dtype=torch.int64, device=self._device)
        dist.all_reduce(values, op=dist.ReduceOp.MIN, group=self._group)
        return readback.to_python(values)
