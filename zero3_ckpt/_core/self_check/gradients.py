"""Checks that the optimizer gets the average of what autograd computed. See [Note: the self-check].

A gradient is sketched when autograd hands it over, which is after all of the weight's hooks. The optimizer's shards are
sketched when a backward has finished. Over all ranks, each backward has to change them by the average of its gradients.
Comparing each backward alone keeps the tolerance from growing with the micro-batches, and lets a loop change the shards
between two backwards or before the step.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from zero3_ckpt._compat import engines, releases, torch_internals
from zero3_ckpt._core import readback
from zero3_ckpt._core.param import ShardedParam, weight_of
from zero3_ckpt._core.ranks.rank_check import RankCheck
from zero3_ckpt._core.self_check.projection import SKETCH_SIZE, Projector
from zero3_ckpt._core.self_check.rounding import Reduction, Verdict
from zero3_ckpt._core.streams import Streams

_FAULTS = (
    "the optimizer did not get the average of the gradients that autograd computed for {}. Either its reduction is "
    "wrong, or the gradient was changed in place after autograd had handed it over. If a hook of yours changes "
    "another weight's `.grad.data`, have it change `.grad` itself",
    "the reduction changed the gradient of {} in place, whose memory is autograd's",
)
_NOT_THE_AVERAGE, _CHANGED_IN_PLACE = range(2)


@dataclass
class _Arrival:
    """What was in `.grad` when autograd was done with it."""

    gradient: Tensor
    version: int
    sketch: Tensor


class GradientCheck:
    """Collects sketches on the device for one optimizer. A fault is a number, which `describe` puts into words."""

    def __init__(self, optimizer: Any, projector: Projector, streams: Streams, rank_check: RankCheck) -> None:
        self.is_on = False
        self._optimizer = optimizer
        self._projector = projector
        self._streams = streams
        self._rank_check = rank_check
        self._trained = [weight_of(parameter) for parameter in engines.trained_parameters(optimizer)]
        # DeepSpeed's own reduction scales, quantizes or orthogonalises the others, so they have no average to compare.
        self.compared = {
            weight: dtype
            for weight in self._trained
            if (dtype := releases.own_reduction_dtype(optimizer, weight.parameter))
        }
        self.not_compared = len(self._trained) - len(self.compared)
        self.imprecise: ShardedParam | None = None  # A weight whose sum over the ranks has lost much to rounding.
        self._arrivals: dict[ShardedParam, _Arrival] = {}
        self._partial: dict[ShardedParam, list[Tensor]] = defaultdict(list)
        # These two are about the backward that is running.
        self._sent: dict[ShardedParam, list[Tensor]] = defaultdict(list)
        self._shards_before: dict[ShardedParam, Tensor] = {}
        self._written: set[ShardedParam] = set()  # The shards of the others still hold the last step's gradient.
        # Each backward has four rows for a weight: the sketches of its gradients, of its shard before and of its shard
        # after, and the number of gradients that were added up.
        self._backwards: list[Tensor] = []
        self._changed_in_place: ShardedParam | None = None

    def arriving(self, weight: ShardedParam) -> None:
        """Autograd is running the weight's AccumulateGrad node."""

        def after_all_hooks(*_: Any) -> None:
            handle.remove()
            self._handed_over(weight)

        if self.is_on and weight in self.compared:
            handle = torch_internals.current_node().register_hook(after_all_hooks)

    def partial_added(self, weight: ShardedParam, gradient: Tensor) -> None:
        """A partial gradient has been taken off the graph, and will not pass through `.grad`."""
        if self.is_on and weight in self.compared:
            self._partial[weight].append(self._sketch(weight, gradient))

    @contextmanager
    def reducing(self, weights: Collection[ShardedParam]) -> Iterator[None]:
        """Surrounds a reduction. Every rank hears of the same ones."""
        if not self.is_on:
            yield
            return
        handed_over = []
        for weight in weights:
            if (gradient := weight.parameter.grad) is not None:
                handed_over.append((weight, gradient, gradient._version))
            if weight in self.compared:
                self._note_sent(weight)
        yield
        for weight, gradient, version in handed_over:
            if gradient._version != version:
                self._changed_in_place = weight

    def backward_finished(self) -> None:
        """All reductions so far have reached the optimizer's shards."""
        if self.is_on and self.compared:
            self._sketch_backward()

    def assigned(self, weights: Collection[ShardedParam]) -> None:
        """The user's code has written these shards between two backwards."""
        self._written.update(weights)

    def dropped(self) -> None:
        """The gradients that were not yet reduced are gone."""
        self._arrivals.clear()
        self._partial.clear()

    def cleared(self) -> None:
        """The optimizer's shards count as zero again."""
        for records in (self._sent, self._shards_before, self._written):
            records.clear()

    @torch_internals.outside_modes
    def verify(self) -> tuple[int, bool]:
        """Waits for the device. Returns this rank's worst fault or zero, and whether all gradients were finite."""
        backwards = self._backwards
        self._backwards = []
        changed = self._changed_in_place
        self._changed_in_place = None
        fault = 0
        is_finite = True
        most, fewest_negated = self._rank_check.agree(len(backwards), -len(backwards))
        if backwards and most == -fewest_negated:
            self._streams.wait_for_checks(backwards)
            sketches = torch.stack(backwards)
            if len(self._rank_check.ranks) > 1:
                dist.all_reduce(sketches, group=self._rank_check.group)
            is_finite = readback.to_python(sketches.isfinite().all())
            for by_weight in readback.to_python(sketches):
                for weight, rows in zip(self.compared, by_weight, strict=True):
                    verdict = self._reduction_of(weight, rows).verdict()
                    if verdict is Verdict.WRONG:
                        fault = self._fault(_NOT_THE_AVERAGE, weight)
                    elif verdict is Verdict.IMPRECISE:
                        self.imprecise = weight
        return (fault if changed is None else self._fault(_CHANGED_IN_PLACE, changed)), is_finite

    def describe(self, fault: int) -> str:
        kind, place = divmod(fault - 1, len(self._trained))
        return _FAULTS[kind].format(self._trained[place].name)

    def _fault(self, kind: int, weight: ShardedParam) -> int:
        return 1 + kind * len(self._trained) + self._trained.index(weight)

    @torch_internals.outside_modes
    def _handed_over(self, weight: ShardedParam) -> None:
        if (gradient := weight.parameter.grad) is not None:
            # This gives `.grad` a version counter of its own. A change through `.grad` is then the user's wish, and
            # can be told from one through another tensor over the same memory, which is a fault.
            weight.set_grad(gradient.data)
            gradient = weight.parameter.grad
            self._arrivals[weight] = _Arrival(gradient, gradient._version, self._sketch(weight, gradient))

    def _note_sent(self, weight: ShardedParam) -> None:
        if weight in self._written and weight not in self._sent:
            self._shards_before[weight] = self._sketch_shard(
                weight, engines.gradient_shard(self._optimizer, weight.parameter)
            )
        self._sent[weight] += self._partial.pop(weight, [])
        arrival = self._arrivals.pop(weight, None)
        gradient = weight.parameter.grad
        if arrival is not None and arrival.gradient is gradient and arrival.version == gradient._version:
            self._sent[weight].append(arrival.sketch)
        elif gradient is not None:
            self._streams.wait_for_gradients([gradient])
            self._sent[weight].append(self._sketch(weight, gradient))  # The user's code has set or changed `.grad`.

    @torch_internals.outside_modes
    def _sketch_backward(self) -> None:
        optimizer = self._optimizer
        is_last = releases.is_at_boundary(self._optimizer)
        sent = [sketch for sketches in self._sent.values() for sketch in sketches]
        self._streams.wait_for_checks([*sent, *self._shards_before.values()])
        zeros = torch.zeros(SKETCH_SIZE + 1, dtype=torch.float32, device=self._projector.device)
        rows = []
        for weight in self.compared:
            after = zeros
            # After a step's last backward, a weight that got no gradient has to have zeros.
            if weight in self._sent or (is_last and weight not in self._written):
                after = self._sketch_shard(
                    weight, engines.gradient_shard(optimizer, weight.parameter, for_the_step=is_last)
                )
                self._written.add(weight)
            own = self._sent.get(weight, [])
            rows.extend([sum(own, zeros), self._shards_before.get(weight, zeros), after, zeros + len(own)])
        self._backwards.append(torch.stack(rows).view(len(self.compared), 4, -1))
        self._streams.check_written()
        for records in (self._sent, self._shards_before):
            records.clear()

    @torch_internals.outside_modes
    def _sketch(self, weight: ShardedParam, gradient: Tensor) -> Tensor:
        self._streams.check_written()
        return self._projector.sketch(weight, gradient.reshape(-1), 0)

    @torch_internals.outside_modes
    def _sketch_shard(self, weight: ShardedParam, shard: Tensor) -> Tensor:
        self._streams.check_written()
        return self._projector.sketch(weight, shard[: weight.own_size], weight.own_start)

    def _reduction_of(self, weight: ShardedParam, rows: list[list[float]]) -> Reduction:
        sent, before, after, counts = rows
        other_dtypes = [weight.parameter.dtype, self._optimizer.gradient_accumulation_dtype]
        return Reduction(
            sent,
            before,
            after,
            additions=counts[0] / weight.ranks,
            ranks=weight.ranks,
            elements=weight.size,
            communication_dtype=self.compared[weight],
            other_dtypes=[dtype for dtype in other_dtypes if dtype is not None],
        )
