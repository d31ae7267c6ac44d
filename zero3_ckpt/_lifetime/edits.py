"""Makes sure that what backward gathers or rebuilds equals what forward used.

[Note: edits in forward]
Masks, pruning and quantizers change a weight through `.data`, which no version counter sees. Only the values can
tell, and on a GPU the host would have to wait for them. So it waits only in a weight's first call. A weight that
changed there is stored after each call from then on, and autograd keeps what it saved of it.

An edit may also start later. So each call copies this rank's slice back to the shard, which needs no wait, and the
device compares that slice before and after. The step reads those results, and brings the master copies up to date.
Where nothing could be copied back, as with offloaded shards or a rebuilt cast, the step raises instead.
A call without gradients does this only for weights that stay gathered, where a later call would see no change.
A generated token skips it altogether, since it would be slowed and no backward depends on it.
"""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from zero3_ckpt import _torch
from zero3_ckpt._comm import shards
from zero3_ckpt._comm.streams import Streams
from zero3_ckpt._errors import EDIT_REMEDY, Zero3CkptWarning
from zero3_ckpt._weights import AVAILABLE, Weight

_MOST_UNREAD = 4096  # This bounds the results of an engine that never takes a step.


@dataclass(slots=True)
class Snapshot:
    weights: Sequence[Weight]
    addresses: list[int]
    whole: dict[Weight, Tensor]  # The fingerprints of those that are in their first call.
    slices: dict[Weight, Tensor]
    copied_back: list[Weight]
    compared: list[Weight]
    fingerprint: Tensor | None


class Edits:
    def __init__(self, streams: Streams) -> None:
        self._streams = streams
        self._unread: list[tuple[Tensor, Callable[[], Weight | None]]] = []
        self._spoilt: Weight | None = None

    @_torch.housekeeping
    def before_call(
        self, weights: Sequence[Weight], stay_gathered: bool, has_backward: bool, is_token: bool
    ) -> Snapshot:
        weights = [weight for weight in weights if weight.parameter.ds_status is AVAILABLE and weight.size]
        whole, copied_back, compared = {}, [], []
        for weight in weights:
            parameter = weight.parameter
            if weight.gathered_by_user:
                continue  # The user's own context decides whether a change lasts.
            if parameter._version != weight.version:
                self._store(weight)  # It was changed between calls, while it stayed gathered.
            if weight.is_edited is None:
                whole[weight] = shards.fingerprint([parameter.reshape(-1)])
                continue
            is_released = not (stay_gathered or parameter.ds_persist)
            if (has_backward or not (is_released or is_token)) and weight.own_size and not weight.is_edited:
                is_at_hand = _is_at_hand(weight)
                if is_at_hand and weight.ranks == 1:
                    continue  # It is its own shard.
                if is_released and is_at_hand:
                    copied_back += [weight]
                if weight.steps or not (is_released and is_at_hand):
                    compared += [weight]
        slices = {weight: shards.own_slice(weight) for weight in dict.fromkeys(copied_back + compared)}
        fingerprint = shards.fingerprint([slices[weight] for weight in compared]) if compared else None
        addresses = [weight.parameter.data_ptr() for weight in weights]
        return Snapshot(weights, addresses, whole, slices, copied_back, compared, fingerprint)

    @_torch.housekeeping
    def after_call(self, snapshot: Snapshot) -> None:
        for weight, address in zip(snapshot.weights, snapshot.addresses, strict=True):
            parameter = weight.parameter
            if weight.gathered_by_user or parameter.ds_status is not AVAILABLE:
                continue
            if parameter._version != weight.version or parameter.data_ptr() != address:
                weight.is_edited = True
            elif weight.is_edited is None and weight in snapshot.whole:
                weight.is_edited = bool(snapshot.whole[weight] != shards.fingerprint([parameter.reshape(-1)]))
            if weight.is_edited:
                self._store(weight)
        if snapshot.fingerprint is not None:
            is_changed = snapshot.fingerprint != shards.fingerprint([snapshot.slices[w] for w in snapshot.compared])
            self.check_later(is_changed, partial(self._catch_up, snapshot.compared))
        if copied_back := [weight for weight in snapshot.copied_back if not weight.is_edited]:
            shards.copy_to_shards(copied_back, [snapshot.slices[weight] for weight in copied_back])
            self._streams.shards_written()

    def check_later(self, is_changed: Tensor, react: Callable[[], Weight | None]) -> None:
        """If `is_changed` proves true, `react` is called. It returns the weight if backward used other values."""
        self._unread.append((is_changed, react))
        if len(self._unread) > _MOST_UNREAD:
            self.flush()

    def flush(self) -> None:
        """Call this before freeing weights that stayed gathered, whose calls have copied nothing back."""
        self._spoilt = self.settle()

    @_torch.housekeeping
    def settle(self) -> Weight | None:
        """Waits for the device's results. Returns a weight whose unseen change has spoilt the gradient, if any."""
        unread, spoilt = self._unread, self._spoilt
        self._unread, self._spoilt = [], None
        if unread:
            self._streams.synchronize()
            for is_changed, (_, react) in zip(torch.stack([flag for flag, _ in unread]).tolist(), unread, strict=True):
                if is_changed:
                    spoilt = react() or spoilt
        return spoilt

    def _catch_up(self, weights: list[Weight]) -> Weight | None:
        """One of these has changed. Their next call will show which."""
        spoilt = None
        for weight in [weight for weight in weights if not weight.is_edited]:
            weight.is_edited = None
            if weight.parameter.ds_status is AVAILABLE:
                self._store(weight)
            elif not _is_at_hand(weight):
                spoilt = spoilt or weight
            if _is_at_hand(weight):
                shards.copy_shard_to_masters(weight)
        return spoilt

    def _store(self, weight: Weight) -> None:
        parameter = weight.parameter
        if shards.is_exact(weight) and parameter.shape == parameter.ds_shape:
            shards.store(weight)
            self._streams.shards_written()
            return
        weight.version = parameter._version
        if parameter.dtype == parameter.ds_tensor.dtype or not parameter.ds_tensor.is_floating_point():
            warnings.warn(
                f"A forward changes {weight.name}, whose gathered copy is rounded or reshaped, so the change cannot "
                f"be stored and lasts only for that call. {EDIT_REMEDY}",
                Zero3CkptWarning,
                stacklevel=1,
            )


def _is_at_hand(weight: Weight) -> bool:
    """Whether its shard can be written by a plain copy on the device."""
    return weight.parameter.ds_tensor.device == weight.parameter.device and shards.is_plain(weight)
