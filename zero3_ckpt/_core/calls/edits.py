"""Makes sure that what backward gathers or rebuilds equals what forward used.

[Note: edits in forward]
Masks, pruning and quantizers change a weight through `.data`, which no version counter sees. Only the values can
tell, and on a GPU the host would have to wait for them. So it waits only in a weight's first call. A weight that
changed there is stored after each call from then on, and autograd keeps what it saved of it.

An edit may also start later. So the device compares this rank's slice of a trained weight before and after each call,
and copies it back to the shard if it has changed, which needs no wait. The step reads those results, and brings the
master copies up to date. Where nothing could be copied back, as with offloaded shards, the step raises instead.

Other weights are treated as in their first call, but only if the call's code takes their `.data`, or a view's. That
covers calls without gradients, and frozen weights. A frozen shard must not be copied over, because the forward may have
written to it since the gather, as a momentum encoder's does, and no step would restore it.

No call follows a persistent weight. Its slice is compared, and stored, only when its gathered copy is about to go. So
values that a loop puts there for validation, and takes out again, never reach the shards. If the ranks' copies
differ at a step, the first rank's wins.
"""

import itertools
import warnings
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import torch
from deepspeed.accelerator import get_accelerator
from torch import Tensor

from zero3_ckpt._compat.torch_internals import get_data, outside_modes, shares_memory
from zero3_ckpt._core import bits, readback
from zero3_ckpt._core.param import AVAILABLE, ShardedParam
from zero3_ckpt._core.ranks.rank_check import RankCheck
from zero3_ckpt._core.streams import Streams
from zero3_ckpt._errors import Zero3CkptWarning

_MOST_UNREAD = 4096  # This bounds the checks of an engine that never takes a step.


@dataclass(eq=False)
class Snapshot:
    """What a call's weights were like when it began."""

    addresses: dict[ShardedParam, int] = field(default_factory=dict)
    checksums: dict[ShardedParam, Tensor] = field(default_factory=dict)  # Of those that are in their first call.
    # This rank's slices of the weights that are copied back to their shards, and of those that the device compares.
    copied_back: dict[ShardedParam, Tensor] = field(default_factory=dict)
    compared: dict[ShardedParam, Tensor] = field(default_factory=dict)
    compared_before: Tensor | None = None
    unwatched: list[ShardedParam] = field(default_factory=list)  # They get a checksum only if `.data` is taken.


# The snapshots with unwatched weights, of the calls that are running. A call that raises just drops its own.
unwatched_calls: set[weakref.ref[Snapshot]] = set()


@outside_modes
def before_data_is_taken(tensor: Tensor) -> None:
    """If the tensor is an unwatched weight or a view of one, the running calls compare it as a first call does."""
    for snapshot in filter(None, [reference() for reference in list(unwatched_calls)]):
        for weight in snapshot.unwatched:
            if weight not in snapshot.checksums and shares_memory(tensor, weight.parameter):
                # The caller may be another thread, beside which the call goes on and ends.
                data = get_data(weight.parameter)
                if data.numel():
                    snapshot.checksums[weight] = bits.checksum(data.reshape(-1))
                    weight.edits.is_edited = None


@dataclass(slots=True)
class SliceCheck:
    """Whether a call has changed any of these weights. The answer lies on the device."""

    is_changed: Tensor
    weights: list[ShardedParam]


class Edits:
    """Notices when one model's calls change its weights, and has each `ShardedParam` write the change back."""

    def __init__(self, streams: Streams) -> None:
        self._streams = streams
        self._unread: list[SliceCheck] = []
        self._missed: ShardedParam | None = None

    @outside_modes
    def before_call(self, weights: Sequence[ShardedParam], has_backward: bool) -> Snapshot:
        snapshot = Snapshot()
        for weight in weights:
            parameter = weight.parameter
            if parameter.ds_persist or parameter.ds_status is not AVAILABLE or not weight.size:
                continue
            snapshot.addresses[weight] = parameter.data_ptr()
            if weight.gathered_by_user:
                continue  # The user's own context decides whether a change lasts.
            if parameter._version != weight.version:
                self._store(weight)  # It was changed between calls, while it stayed gathered.
            if weight.edits.is_edited is None:
                snapshot.checksums[weight] = bits.checksum(parameter.reshape(-1))
            elif weight.edits.is_edited:
                continue  # It is stored after every call.
            elif weight.own_size and has_backward and weight.trained_by:
                self._watch_slice(weight, snapshot)
            else:
                snapshot.unwatched.append(weight)
        if snapshot.unwatched:
            unwatched_calls.add(weakref.ref(snapshot, unwatched_calls.discard))
        if snapshot.compared:
            snapshot.compared_before = bits.snapshot(list(snapshot.compared.values()))
        return snapshot

    @outside_modes
    def after_call(self, snapshot: Snapshot) -> None:
        snapshot.unwatched = []
        for weight, address in snapshot.addresses.items():
            parameter = weight.parameter
            if weight.gathered_by_user or parameter.ds_status is not AVAILABLE:
                continue
            if parameter._version != weight.version or parameter.data_ptr() != address:
                weight.edits.is_edited = True
            elif weight in snapshot.checksums and not weight.edits.is_edited:  # An inner call may have seen no change.
                checksum = bits.checksum(parameter.reshape(-1))
                weight.edits.is_edited = not readback.equal(snapshot.checksums[weight], checksum)
            if weight.edits.is_edited:
                self._store(weight)
                snapshot.copied_back.pop(weight, None)
        if snapshot.compared_before is None:
            return
        is_changed = bits.differ(snapshot.compared_before, bits.snapshot(list(snapshot.compared.values())))
        snapshot.compared_before = None  # The copy below can use its memory.
        self._check_later(SliceCheck(is_changed, list(snapshot.compared)))
        if snapshot.copied_back:
            self._streams.wait_for_shards()  # A call on another stream may have written them too.
            # A copy that was not edited must not replace its shard. It may be stale, or come from a faulty gather.
            ShardedParam.copy_to_shards(snapshot.copied_back, only_if=is_changed)
            self._streams.shards_written()

    def _check_later(self, check: SliceCheck) -> None:
        self._unread.append(check)
        if len(self._unread) > _MOST_UNREAD:
            self.read_checks()

    @outside_modes
    def read_checks(self) -> None:
        """Waits for the device's answers, and follows up each change that they show."""
        checks = self._unread
        self._unread = []
        if not checks:
            return
        self._streams.synchronize()
        answers = readback.to_python(torch.stack([check.is_changed for check in checks]))
        for check, is_changed in zip(checks, answers, strict=True):
            if is_changed:
                self._catch_up(check.weights)

    def take_missed_edit(self) -> ShardedParam | None:
        """A weight that a forward has changed while backward used the unchanged values, if there is one."""
        self.read_checks()
        missed = self._missed
        self._missed = None
        return missed

    @outside_modes
    def edited_persistent(self, weights: Iterable[ShardedParam]) -> list[ShardedParam]:
        """Those of these persistent weights whose slice on this rank has changed. It waits for the device."""
        device = get_accelerator().current_device_name()  # A part of the model may have been moved to the host.
        reshaped, compared, slices, slices_before = [], [], [], []
        for weight in weights:
            parameter, before = weight.parameter, weight.edits.slice_before
            if before is None or parameter.ds_status is not AVAILABLE or parameter.dtype != before.dtype:
                continue  # No pass has had this copy, or it has a cast that cannot last.
            if parameter.is_meta:
                continue
            weight.accept_version()
            if parameter.shape != parameter.ds_shape:
                reshaped.append(weight)
            elif weight.own_size:
                compared.append(weight)
                slices.append(weight.own_slice().to(device))
                slices_before.append(before[: weight.own_size].to(device))
        if not compared:
            return reshaped
        self._streams.synchronize()
        if not readback.to_python(bits.differ(bits.snapshot(slices), bits.snapshot(slices_before))):
            return reshaped
        changes = readback.to_python(torch.stack(list(map(bits.differ, slices, slices_before))))
        return [*reshaped, *itertools.compress(compared, changes)]

    @outside_modes
    def store_persistent(self, weights: Iterable[ShardedParam]) -> None:
        """Call this before the gathered copies of these persistent weights may be dropped."""
        for weight in self.edited_persistent(weights):
            self._store(weight)

    @outside_modes
    def store_on_all_ranks(self, weights: list[ShardedParam], edited: set[ShardedParam], rank_check: RankCheck) -> None:
        """Like `store_persistent`. The ranks' copies may differ, so all take the first rank's and not a mixture."""
        edited_anywhere = list(itertools.compress(weights, rank_check.agree(*(w in edited for w in weights))))
        unsendable_anywhere = rank_check.agree(*(not _can_be_sent(weight) for weight in edited_anywhere))
        for weight, is_unsendable in zip(edited_anywhere, unsendable_anywhere, strict=True):
            if not is_unsendable and weight.ranks > 1:
                values = weight.parameter.detach().clone(memory_format=torch.contiguous_format)
                bits.copy_from_first_rank(values, weight.group)
                get_data(weight.parameter).copy_(values)
        self.store_persistent(weights)

    def _watch_slice(self, weight: ShardedParam, snapshot: Snapshot) -> None:
        """Decides how an edit that begins in this call is to be caught."""
        values = weight.own_slice()
        snapshot.compared[weight] = values
        # On a lone rank the weight is its own shard, so only the master has to catch up.
        if _is_at_hand(weight) and weight.ranks > 1:
            snapshot.copied_back[weight] = values

    def _catch_up(self, weights: list[ShardedParam]) -> None:
        """One of these has changed. Their next call will show which."""
        for weight in weights:
            if weight.edits.is_edited:
                continue
            weight.edits.is_edited = None
            if _is_at_hand(weight):
                weight.update_masters_from_shard()
            else:
                self._missed = self._missed or weight

    def _store(self, weight: ShardedParam) -> None:
        parameter = weight.parameter
        if weight.is_exact() and parameter.shape == parameter.ds_shape:
            weight.write_back_edited_elements()
            self._streams.shards_written()
            return
        weight.accept_version()
        if parameter.dtype == parameter.ds_tensor.dtype or not parameter.ds_tensor.is_floating_point():
            warnings.warn(
                f"A forward changes {weight.name}, whose gathered copy is rounded or reshaped, so the change cannot "
                "be stored and lasts only for that call. Make the change on every rank, outside the forward.",
                Zero3CkptWarning,
                stacklevel=1,
            )


def _is_at_hand(weight: ShardedParam) -> bool:
    """Whether its shard can be written by a plain copy on the device."""
    return weight.is_plain and weight.has_shard_on_device()


def _can_be_sent(weight: ShardedParam) -> bool:
    parameter = weight.parameter
    return parameter.ds_status is AVAILABLE and parameter.shape == parameter.ds_shape and weight.is_exact()
