"""Makes sure that what backward gathers or rebuilds equals what forward used.

[Note: edits in forward]
Masks, pruning and quantizers change a weight through `.data`, which no version counter sees. Only the values can
tell, and on a GPU the host would have to wait for them. So it waits only in a weight's first call. A weight that
changed there is stored after each call from then on, and autograd keeps what it saved of it.

An edit may also start later. So each call copies this rank's slice back to the shard, which needs no wait, and the
device compares that slice before and after. The step reads those results, and brings the master copies up to date.
Where nothing could be copied back, as with offloaded shards or a rebuilt cast, the step raises instead.
A call without gradients does this only for persistent weights, where a later call would see no change.
A generated token skips it altogether, since it would be slowed and no backward depends on it.

A persistent weight is stored only when its gathered copy is about to go. So values that a loop puts there for
validation, and takes out again, never reach the shards.
"""

import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from deepspeed.accelerator import get_accelerator
from torch import Tensor

from zero3_ckpt import _torch
from zero3_ckpt._comm import bits, masters, shards
from zero3_ckpt._comm.observers import WeightObserver
from zero3_ckpt._comm.streams import Streams
from zero3_ckpt._errors import EDIT_REMEDY, Zero3CkptWarning
from zero3_ckpt._weights import AVAILABLE, Weight

_MOST_UNREAD = 4096  # This bounds the results of an engine that never takes a step.


@dataclass(slots=True)
class Snapshot:
    weights: Sequence[Weight]
    addresses: list[int]
    whole: dict[Weight, Tensor]  # The checksums of those that are in their first call.
    slices: dict[Weight, Tensor]
    copied_back: list[Weight]
    compared: list[Weight]
    compared_before: Tensor | None


class Edits:
    def __init__(self, streams: Streams, self_check: WeightObserver) -> None:
        self._streams, self._self_check = streams, self_check
        self._unread: list[tuple[Tensor, Callable[[], Weight | None]]] = []
        self._spoilt: Weight | None = None

    @_torch.housekeeping
    def before_call(self, weights: Sequence[Weight], has_backward: bool, is_token: bool) -> Snapshot:
        weights = [weight for weight in weights if weight.parameter.ds_status is AVAILABLE and weight.size]
        whole, copied_back, compared = {}, [], []
        for weight in weights:
            parameter = weight.parameter
            if weight.gathered_by_user:
                continue  # The user's own context decides whether a change lasts.
            if parameter._version != weight.version:
                self._note_edit(weight)  # It was changed between calls, while it stayed gathered.
            if weight.is_edited is None:
                whole[weight] = bits.checksum(parameter.reshape(-1))
                continue
            is_released = not parameter.ds_persist
            if (has_backward or not (is_released or is_token)) and weight.own_size and not weight.is_edited:
                is_at_hand = _is_at_hand(weight)
                if is_at_hand and weight.ranks == 1:
                    continue  # It is its own shard.
                if is_released and is_at_hand:
                    copied_back += [weight]
                if weight.steps or self._is_in_doubt(weight) or not (is_released and is_at_hand):
                    compared += [weight]
        slices = {weight: shards.own_slice(weight) for weight in dict.fromkeys(copied_back + compared)}
        before = bits.snapshot([slices[weight] for weight in compared]) if compared else None
        addresses = [weight.parameter.data_ptr() for weight in weights]
        return Snapshot(weights, addresses, whole, slices, copied_back, compared, before)

    @_torch.housekeeping
    def after_call(self, snapshot: Snapshot) -> None:
        for weight, address in zip(snapshot.weights, snapshot.addresses, strict=True):
            parameter = weight.parameter
            if weight.gathered_by_user or parameter.ds_status is not AVAILABLE:
                continue
            if parameter._version != weight.version or parameter.data_ptr() != address:
                weight.is_edited = True
            elif weight.is_edited is None and weight in snapshot.whole:
                weight.is_edited = not torch.equal(snapshot.whole[weight], bits.checksum(parameter.reshape(-1)))
            if weight.is_edited:
                self._note_edit(weight)
        is_changed = None
        if snapshot.compared_before is not None:
            after = bits.snapshot([snapshot.slices[weight] for weight in snapshot.compared])
            is_changed = bits.differ(snapshot.compared_before, after)
            self.check_later(is_changed, partial(self._catch_up, snapshot.compared))
        if copied_back := [weight for weight in snapshot.copied_back if not weight.is_edited]:
            self._streams.wait_for_shards()  # A call on another stream may have written them too.
            slices = [snapshot.slices[weight] for weight in copied_back]
            if is_changed is not None and any(map(self._is_in_doubt, copied_back)):
                shards.copy_to_shards_if(is_changed, copied_back, slices)
            else:
                shards.copy_to_shards(copied_back, slices)
            self._streams.shards_written()

    def check_later(self, is_changed: Tensor, react: Callable[[], Weight | None]) -> None:
        """If `is_changed` proves true, `react` is called. It returns the weight if backward used other values."""
        self._unread.append((is_changed, react))
        if len(self._unread) > _MOST_UNREAD:
            self._spoilt = self.settle()

    def store_persistent(self, weights: Iterable[Weight]) -> None:
        """Call this before the gathered copies of these weights may be dropped."""
        if persistent := [w for w in weights if w.parameter.ds_persist and not w.gathered_by_user]:
            self._spoilt = self.settle()
        for weight in persistent:
            parameter = weight.parameter
            if parameter.ds_status is AVAILABLE and (weight.has_unstored_edit or parameter._version != weight.version):
                self._store(weight)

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
            if weight.parameter.ds_persist and weight.parameter.ds_status is AVAILABLE:
                self._note_edit(weight)
            elif _is_at_hand(weight):
                masters.write(weight, shards.own_shard(weight))
            else:
                spoilt = spoilt or weight
        return spoilt

    def _is_in_doubt(self, weight: Weight) -> bool:
        """Whether its gathered copy may differ from its shard, and so must be copied back only if a call edits it.

        While the self-check is on, a faulty gather must not spoil the shards before the check has stopped the job.
        """
        return weight.may_be_stale or self._self_check.is_on

    def _note_edit(self, weight: Weight) -> None:
        if weight.parameter.ds_persist:
            weight.has_unstored_edit = True
            weight.version = weight.parameter._version
        else:
            self._store(weight)

    def _store(self, weight: Weight) -> None:
        parameter = weight.parameter
        if shards.is_exact(weight) and parameter.shape == parameter.ds_shape:
            shards.store_edited_elements(weight)
            self._streams.shards_written()
            return
        weight.version = parameter._version
        weight.has_unstored_edit = False
        if parameter.dtype == parameter.ds_tensor.dtype or not parameter.ds_tensor.is_floating_point():
            warnings.warn(
                f"A forward changes {weight.name}, whose gathered copy is rounded or reshaped, so the change cannot "
                f"be stored and lasts only for that call. {EDIT_REMEDY}",
                Zero3CkptWarning,
                stacklevel=1,
            )


def _is_at_hand(weight: Weight) -> bool:
    """Whether its shard can be written by a plain copy on the device."""
    return get_accelerator().on_accelerator(weight.parameter.ds_tensor) and shards.is_plain(weight)
