"""The few weights that are gathered for the user's code at one time. See [Note: gathering on touch]."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from zero3_ckpt._compat import engines, torch_internals
from zero3_ckpt._core import bits
from zero3_ckpt._core.context import CommContext
from zero3_ckpt._core.gathers.gatherer import Gatherer
from zero3_ckpt._core.observers import WeightObserver
from zero3_ckpt._core.param import AVAILABLE, RECORD, ShardedParam, warn_of_lost_writes
from zero3_ckpt._core.ranks.log import MODULUS
from zero3_ckpt._core.streams import Streams
from zero3_ckpt._errors import RankMismatchError, Zero3CkptWarning
from zero3_ckpt._patching.parameters import states_of

_RECENT = 2  # This many stay beside those of the running operation, so that `a.data = a.data + b.data` gathers twice.
_ENDED, _RAISED = -2, -3  # No weight has these indices.


class Window:
    """Owns the weights that are gathered for the user's code."""

    def __init__(self) -> None:
        self._rank_check, self._streams = CommContext.of(dist.group.WORLD).new_rank_check(dist.group.WORLD), Streams()
        self._own_records: dict[int, ShardedParam] = {}
        self._held: dict[
            ShardedParam, bool
        ] = {}  # Oldest first. True marks one that was gathered already, and stays so.
        # Released data of which the user's code still has a view, and may yet write to.
        self._lent: dict[ShardedParam, Tensor] = {}
        self._next_sweep = 0
        self._failure: str | None = None

    def weight_of(self, parameter: Any) -> ShardedParam:
        """A parameter that no patched model has is given no lasting record, since DeepSpeed may still reshard it."""
        if (weight := parameter.__dict__.get(RECORD)) is not None:
            return weight
        if id(parameter) not in self._own_records:
            self._own_records[id(parameter)] = ShardedParam(
                parameter, f"a parameter of shape {tuple(parameter.ds_shape)}"
            )
        return self._own_records[id(parameter)]

    @torch_internals.outside_modes
    def hold(self, weights: Sequence[ShardedParam]) -> None:
        if new := self._not_held(weights):
            others = [weight for weight in self._held if weight not in weights]
            self._release(others[:-_RECENT], [w.index for w in new], f"touches {new[0].name}")
            for weight in new:
                self._gather(weight)

    @torch_internals.outside_modes
    def flush(self, has_raised: bool = False, checks_ranks: bool = False) -> None:
        """Stores and releases everything. Views that the user's code has kept become plain copies."""
        if (self._held or checks_ranks) and self._failure is None:
            self._release(
                list(self._held), [_RAISED if has_raised else _ENDED], "has raised" if has_raised else "is done"
            )
        self._store_lent()

    def close(self, has_raised: bool) -> None:
        self.flush(has_raised)

    @torch_internals.outside_modes
    def _store_lent(self) -> None:
        while self._lent:
            self._store(*self._lent.popitem())

    def _not_held(self, weights: Sequence[ShardedParam]) -> list[ShardedParam]:
        return [w for w in weights if w not in self._held or w.parameter.ds_status is not AVAILABLE]

    def _gather(self, weight: ShardedParam) -> None:
        parameter, gatherer = weight.parameter, self._gatherer_of(weight)
        if (lent := self._lent.pop(weight, None)) is not None:
            self._store(weight, lent)
        if not states_of(weight.parameter):
            weight.version = parameter._version  # DeepSpeed may have stored a change meanwhile.
            engines.finish_stock_gather(parameter)
        gatherer.wait([weight])
        self._held[weight] = parameter.ds_status is AVAILABLE
        if not parameter.ds_persist and (gatherer.quantizes or not weight.is_exact()):
            gatherer.drop([weight])  # Storing a rounded copy would round the shard.
        states = states_of(parameter)
        (states[0].collectives if states else gatherer).gather_exactly([weight])
        if lent is not None and lent.data_ptr() != parameter.data_ptr():
            weight.to_gathered(lent.copy_(parameter))
        elif parameter.data_ptr() == parameter.ds_tensor.data_ptr():
            weight.to_gathered(parameter.data.clone())  # A view of a lone rank's shard would follow later changes.

    def _release(self, weights: list[ShardedParam], intent: list[int], doing: str) -> None:
        """Nothing is stored unless all ranks are about to do the same."""
        if self._failure is not None:
            raise RankMismatchError(self._failure)
        intact = [
            w for w in weights if w.parameter.ds_status is AVAILABLE and w.parameter.shape == w.parameter.ds_shape
        ]
        hashes = [bits.hash_of(w.parameter.reshape(-1)) for w in intact if w.size]
        values = hash(tuple(hashes)) % MODULUS
        wish = hash((*intent, *[weight.index for weight in intact])) % MODULUS
        highest_wish, lowest_wish, highest_values, lowest_values = self._rank_check.highest(
            wish, -wish, values, -values
        )
        if highest_wish != -lowest_wish:
            self._fail(doing)
        for weight in weights:
            parameter, stays = weight.parameter, self._held.pop(weight)
            if weight in intact:
                if highest_values != -lowest_values:
                    _take_rank_zeros_values(weight)
                self._lent[weight] = parameter.data
                self._store(weight, parameter.data)
            elif parameter.ds_status is AVAILABLE:
                warnings.warn(
                    f"Your code gave {weight.name} another shape, which its shards cannot take. That change is lost. "
                    "Replace the module before it is sharded.",
                    Zero3CkptWarning,
                    stacklevel=1,
                )
            if not (stays and weight in intact) or weight.ranks == 1:
                self._gatherer_of(weight).drop([weight])
            if stays and weight.ranks == 1:
                self._gatherer_of(weight).gather_exactly([weight])  # It is its own shard again.
            if weight in intact and not torch_internals.has_other_views(self._lent[weight]):
                del self._lent[weight]
        self._sweep()

    def _sweep(self) -> None:
        """Ranks may collect a view at different times, so nothing here may start a collective."""
        if len(self._lent) >= self._next_sweep:
            for weight in [weight for weight, data in self._lent.items() if not torch_internals.has_other_views(data)]:
                self._store(weight, self._lent.pop(weight))
            self._next_sweep = len(self._lent) * 9 // 8  # The total work then stays linear.

    def _store(self, weight: ShardedParam, data: Tensor) -> None:
        parameter = weight.parameter
        if weight.is_quantized():
            warn_of_lost_writes([weight], "while its shards are quantized")
            return
        before = parameter.data if parameter.ds_status is AVAILABLE else None
        weight.to_gathered(data)
        try:
            weight.write_back()
        finally:
            if before is None:
                weight.to_sharded()
            else:
                weight.to_gathered(before)
        self._streams.synchronize()

    def _fail(self, doing: str) -> None:
        self._failure = (
            f"Ranks touched different weights, or one raised alone: rank {dist.get_rank()} {doing}, and another does "
            "not. The weights that were gathered keep their earlier values. Inside whole_weights() and zero.Init, "
            "every rank has to touch the same weights in the same order. Copy them on all, and use the copy on one."
        )
        for weight in self._held:
            self._gatherer_of(weight).drop([weight])
        self._held.clear()
        self._lent.clear()
        raise RankMismatchError(self._failure)

    def _gatherer_of(self, weight: ShardedParam) -> Gatherer:
        if states_of(weight.parameter):
            return states_of(weight.parameter)[0].gatherer
        return Gatherer(
            self._streams,
            CommContext.of(weight.group).new_rank_check(weight.group),
            WeightObserver(),
            weight.parameter.nvme_swapper,
        )


def _take_rank_zeros_values(weight: ShardedParam) -> None:
    """Ranks wrote different values, as a random initialisation does. Their slices would not add up to either one's."""
    parameter = weight.parameter
    weight.to_gathered(parameter.data.to(engines.device()).contiguous())
    dist.broadcast(parameter.data.view(-1).view(torch.uint8), dist.get_global_rank(weight.group, 0), weight.group)
