"""The one object that changes a sharded parameter's `.data` and `ds_status`, and writes edits back to its shard."""

import threading
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from operator import attrgetter
from typing import Any, NamedTuple, Protocol

import torch
import torch.distributed as dist
from deepspeed.accelerator import get_accelerator
from deepspeed.runtime.swap_tensor.partitioned_param_swapper import PartitionedParamStatus
from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus
from torch import Tensor, nn

from zero3_ckpt._compat import module_tree
from zero3_ckpt._compat.torch_internals import get_data, give_a_version, outside_modes, set_data, tensors_in_storage_of
from zero3_ckpt._core import bits, masters, readback, watched_shards
from zero3_ckpt._core.dtypes import Casts
from zero3_ckpt._core.gradients.step_state import StepState
from zero3_ckpt._core.sized import size_of as size_of
from zero3_ckpt._core.weight_records import CheckRecord, EditRecord, HpzRecord

AVAILABLE = ZeroParamStatus.AVAILABLE
IN_FLIGHT = ZeroParamStatus.INFLIGHT
NOT_AVAILABLE = ZeroParamStatus.NOT_AVAILABLE
RECORD = "_zero3_ckpt"  # The parameter's attribute that holds its `ShardedParam`.
IS_SHARD = "_zero3_ckpt_is_shard"  # Its `ds_tensor` has this attribute.


class PendingGather(Protocol):
    """An all-gather that is in flight."""

    def wait(self) -> None:
        """Finishes it, which leaves all of its weights gathered."""


class Loan(NamedTuple):
    """What has been put aside while an optimizer steps a parameter, and the thread on which it does."""

    own_data: Tensor
    thread: int


class ShardedParam:
    """Owns the state of one ZeRO-3 parameter, whichever engines use it. Variables call it a `weight`.

    State       `ds_status`     `.data`     Entered through
    sharded     NOT_AVAILABLE   empty       `to_sharded`
    in flight   INFLIGHT        empty       `to_in_flight`
    gathered    AVAILABLE       whole       `to_gathered` or `reveal`
    cached      NOT_AVAILABLE   empty       `hide`, which keeps the whole data here. See [Note: the cache].

    DeepSpeed changes the same two attributes, as in GatheredParameters. So the state is always read from them.
    Other code reads this object's fields, but only its own methods assign them.
    """

    def __init__(self, parameter: Any, name: str) -> None:
        give_a_version(parameter)
        give_a_version(parameter.ds_tensor)
        self.parameter = parameter
        self.name = name
        self.index: int = parameter.ds_id  # This is the same on every rank.
        self.size: int = parameter.ds_numel
        self.strides = torch.empty(parameter.ds_shape, device="meta").stride()

        self.group: Any = parameter.ds_process_group or dist.group.WORLD
        self.ranks = dist.get_world_size(self.group)
        self.rank = dist.get_rank(self.group)
        self.shard_size: int = parameter.ds_tensor.ds_numel
        # The elements in this rank's shard. The last shards end in padding, or are nothing else.
        self.own_start = min(self.rank * self.shard_size, self.size)
        self.own_size = min(self.shard_size, self.size - self.own_start)
        # These are DeepSpeed's own methods, without the patch's wrappers.
        self._stock_all_gather = parameter.all_gather
        self.stock_all_gather_coalesced = parameter.all_gather_coalesced
        self._stock_partition = parameter.partition

        # Whatever needs it gathered now. This is DeepSpeed's own set, so DeepSpeed will not free a held weight either.
        self.holders: set[object] = parameter.ds_active_sub_modules
        self.gathered_by_user = False  # As inside GatheredParameters. The prefetcher then leaves it alone.
        self.trained_by: dict[StepState, Any] = {}  # DeepSpeed's optimizer of each engine that trains it.
        self.times_stepped = 0  # How many optimizer steps have changed it.

        # The parameter's class while it is lent, and at other times. See [Note: guarded parameters].
        self.plain_class = type(parameter)
        self.idle_class = type(parameter)
        self.running_passes = 0  # If it is persistent, the forwards and backwards that it is lent to.

        # These describe the present gathered copy.
        self.gather: PendingGather | None = None
        self.cached: Tensor | None = None
        self._viewed: Tensor | None = None  # The user may hold a view of this, so the next gathered copy goes there.
        self._shard_version_when_hidden: int | None = None  # It stays set until the gathered copy is dropped.
        # It holds the exact values of a shard in memory, which the patch gathers itself.
        self.is_plain = _is_in_memory(parameter) and self.is_exact()
        self.made_on: tuple[Any, Any] | None = None  # The stream that wrote it, and an event that follows the write.
        self.version: int = parameter._version  # As of the last change in place that the patch knows of.

        self.loan: Loan | None = None  # This is set while the parameter holds a master, for the optimizer's step.
        self.casts = Casts(parameter)
        self.edits = EditRecord()
        if not self.is_on_nvme():  # There DeepSpeed assigns `.data` whenever it swaps, which is no write.
            setattr(parameter.ds_tensor, IS_SHARD, True)
        self.note_shard_version()
        self.hpz = HpzRecord()
        self.check = CheckRecord()

    def __repr__(self) -> str:
        return f"<{self.name}>"

    def rename(self, name: str) -> None:
        self.name = name

    # The layout of its shard

    def is_exact(self) -> bool:
        """Whether its gathered values are those of the shards. Quantization and autocast's gathers round them."""
        parameter = self.parameter
        dtype = parameter.dtype
        return parameter.ds_tensor.dtype == dtype and getattr(parameter, "comm_dtype", dtype) == dtype

    def is_quantized(self) -> bool:
        return getattr(self.parameter.ds_tensor, "ds_quant_scale", None) is not None

    def is_on_nvme(self) -> bool:
        return self.parameter.ds_tensor.final_location == "nvme"

    def is_swapped_out(self) -> bool:
        """Whether its shard has yet to be read from NVMe."""
        return self.parameter.ds_tensor.status is PartitionedParamStatus.NOT_AVAILABLE

    def has_shard_on_device(self) -> bool:
        return get_accelerator().on_accelerator(self.parameter.ds_tensor)

    def dtype_in_transit(self) -> torch.dtype:
        """DeepSpeed's autocast has some weights gathered in a narrower dtype than that of their shards."""
        return getattr(self.parameter, "comm_dtype", self.parameter.ds_tensor.dtype)

    def own_shard(self) -> Tensor:
        """This rank's shard, without its padding."""
        shard = self.parameter.ds_tensor
        return shard if self.own_size == self.shard_size else shard[: self.own_size]

    def own_slice(self) -> Tensor:
        """The part of the gathered copy that this rank's shard stands for."""
        return self.parameter.reshape(-1).narrow(0, self.own_start, self.own_size)

    # Changes of state

    def prepare_for_gather(self) -> None:
        """Forgets the earlier gathered copy. Call this before any gather, DeepSpeed's own included."""
        parameter = self.parameter
        if self._shard_version_when_hidden is not None:
            self.drop_cached()
        is_exact = self.is_exact()
        if not is_exact or self.casts.lasting is not None or self.casts.before_lone_cast is not None:
            self._take_back_passing_cast()
            is_exact = self.is_exact()
        self.check.checksums = None
        if parameter.ds_status is not AVAILABLE:  # Otherwise the present copy stays, and may yet be edited.
            self.edits.slice_before = None
            self.edits.shard_version_when_gathered = parameter.ds_tensor._version
        self.hpz.is_checked = False
        self.is_plain = _is_in_memory(parameter) and is_exact

    def to_in_flight(self, gather: PendingGather) -> None:
        assert self.gather is None, f"{self.name} is in flight already"
        self.gather = gather
        self.parameter.ds_status = IN_FLIGHT

    def to_gathered(self, data: Tensor) -> None:
        self.gather = None
        if self._viewed is not None and not self.gathered_by_user:
            data = self._into_viewed_memory(data)
        set_data(self.parameter, data)
        self.parameter.ds_status = AVAILABLE

    def to_sharded(self) -> None:
        """Drops the gathered copy, whoever holds it. This is DeepSpeed's `partition` without its logging and probes."""
        parameter = self.parameter
        parameter.__class__ = self.idle_class
        if parameter.ds_persist:
            self.keep_viewed_memory()
        set_data(parameter, parameter.new_empty(0))
        parameter.ds_status = NOT_AVAILABLE
        self.gather = None
        if self._shard_version_when_hidden is not None:
            self.drop_cached()
        self.made_on = None
        self.version = parameter._version

    def keep_viewed_memory(self) -> None:
        """The user's code may have taken a view of a persistent weight in a pass. Its next copy then goes there.

        A view from the user's own gather keeps its values, as those of all other weights do.
        """
        if self.gathered_by_user:
            return
        data = get_data(self.parameter)
        # The parameter and `data` account for two of the tensors.
        if self.ranks > 1 and data.numel() and tensors_in_storage_of(data) > 2:
            self._viewed = data

    @outside_modes
    def _into_viewed_memory(self, data: Tensor) -> Tensor:
        viewed, self._viewed = self._viewed, None
        if viewed is None or (viewed.dtype, viewed.shape, viewed.device) != (data.dtype, data.shape, data.device):
            return data
        return viewed.copy_(data)

    @outside_modes
    def bring_back_to_device(self) -> None:
        """`model.cpu()` takes a gathered copy along, and DeepSpeed moves no sharded model back."""
        data = get_data(self.parameter)
        if self.parameter.ds_status is AVAILABLE and not (data.is_meta or get_accelerator().on_accelerator(data)):
            set_data(self.parameter, data.to(get_accelerator().current_device_name()))

    def hide(self) -> None:
        """Keeps the gathered copy for a later call, and makes the parameter look released."""
        parameter = self.parameter
        assert parameter.ds_status is AVAILABLE, f"{self.name} is not gathered"
        self.cached = get_data(parameter)
        parameter.__class__ = self.idle_class
        set_data(parameter, parameter.new_empty(0))
        parameter.ds_status = NOT_AVAILABLE
        watched_shards.watch(parameter.ds_tensor)
        self._shard_version_when_hidden = parameter.ds_tensor._version

    def reveal(self) -> bool:
        """Undoes `hide`. Returns False if the cached copy is gone, or the user's code has gathered a newer one."""
        data = self.cached
        self.cached = None
        if data is None or self.parameter.ds_status is not NOT_AVAILABLE:
            return False
        self.to_gathered(data)
        return True

    def is_shard_written(self) -> bool:
        """Whether its version shows a write since `hide`. Not every write moves that."""
        return self.parameter.ds_tensor._version != self._shard_version_when_hidden

    def is_outdated(self) -> bool:
        """Whether it is persistent, and the user's code has written to its shard since it was gathered."""
        parameter = self.parameter
        is_kept = parameter.ds_persist and parameter.ds_status is AVAILABLE
        return is_kept and parameter.ds_tensor._version != self.edits.shard_version_when_gathered

    def note_shard_version(self) -> None:
        self.edits.shard_version_when_gathered = self.parameter.ds_tensor._version

    def drop_cached(self) -> None:
        self.cached = None
        self._shard_version_when_hidden = None
        watched_shards.stop_watching(self.parameter.ds_tensor)

    def gather_in_deepspeed(self) -> None:
        """Gathers it alone with DeepSpeed's blocking collective, which rounds nothing on the way."""
        self._stock_all_gather()

    @outside_modes
    def gathered_in_deepspeed(self) -> None:
        if self._viewed is not None:
            self.to_gathered(get_data(self.parameter))

    def partitioned_in_deepspeed(self, was_stored: bool) -> None:
        """Call this after DeepSpeed's own `partition` has dropped the gathered copy."""
        self.user_gather_ended()
        self.made_on = None
        if was_stored:
            self.accept_version()

    @contextmanager
    def put_aside(self) -> Iterator[None]:
        """Lets a gathered weight take part in another all-gather, and then gives it its present copy back."""
        parameter = self.parameter
        assert parameter.ds_status is AVAILABLE, f"{self.name} is not gathered"
        data = get_data(parameter)
        description = self.made_on, self.version, self.check.checksums, self.edits.slice_before
        parameter.ds_status = NOT_AVAILABLE
        self.version = parameter._version
        try:
            yield
        finally:
            self.to_gathered(data)
            self.made_on, self.version, self.check.checksums, self.edits.slice_before = description

    @contextmanager
    def with_its_shape(self) -> Iterator[None]:
        """Gives a released parameter its shape and no values, since autograd takes a gradient's shape from it."""
        data = self._swap_for_its_shape()
        try:
            yield
        finally:
            set_data(self.parameter, data)

    @outside_modes
    def _swap_for_its_shape(self) -> Tensor:
        data = get_data(self.parameter)
        if self.parameter.ds_status is not AVAILABLE:
            set_data(self.parameter, data.new_empty(()).expand(self.parameter.ds_shape))
        return data

    @outside_modes
    def set_grad(self, gradient: Tensor) -> None:
        """torch insists on the parameter's present shape, which is empty unless it is gathered."""
        parameter = self.parameter
        if parameter.shape == gradient.shape:
            parameter.grad = gradient
        else:
            parameter.grad = torch.empty_like(parameter)
            parameter.grad.data = gradient

    def lend_to_optimizer(self, master: Tensor, gradient: Tensor | None) -> None:
        """Makes it an ordinary parameter with these values, for one call of `step`."""
        parameter = self.parameter
        assert self.loan is None, f"{self.name} is being stepped already"
        self.loan = Loan(get_data(parameter), threading.get_ident())
        parameter.__class__ = self.plain_class
        set_data(parameter, master)
        parameter.grad = gradient

    def take_from_optimizer(self) -> Tensor:
        """Returns the new master, which the optimizer may have put in the old one's place."""
        parameter = self.parameter
        assert self.loan is not None, f"{self.name} is not being stepped"
        master = get_data(parameter)
        parameter.grad = None
        set_data(parameter, self.loan.own_data)
        self.accept_version()
        parameter.__class__ = self.idle_class
        self.loan = None
        return master

    def set_idle_class(self, idle_class: type) -> None:
        self.idle_class = idle_class
        self.parameter.__class__ = idle_class

    # Its class, which is plain only while its data is whole. See [Note: guarded parameters].

    @staticmethod
    def lend(weights: Iterable["ShardedParam"]) -> None:
        for weight in weights:
            if weight.parameter.ds_status is AVAILABLE:
                weight.parameter.__class__ = weight.plain_class

    def take_back(self) -> None:
        self.parameter.__class__ = self.idle_class

    @staticmethod
    def pass_begins(persistent: Iterable["ShardedParam"]) -> None:
        for weight in persistent:
            weight.running_passes += 1
            if weight.edits.slice_before is None:
                weight._keep_slice()
            weight.parameter.__class__ = weight.plain_class

    @staticmethod
    def pass_ended(persistent: Iterable["ShardedParam"]) -> None:
        for weight in persistent:
            weight.running_passes -= 1
            if not (weight.running_passes or weight.gathered_by_user):
                weight.parameter.__class__ = weight.idle_class

    # What others have done to it

    @outside_modes
    def user_gathers(self) -> None:
        if self.parameter.ds_persist and not (self.running_passes or self.gathered_by_user):
            self.keep_viewed_memory()
            if self._viewed is not None:
                set_data(self.parameter, get_data(self.parameter).clone())
        self.gathered_by_user = True

    def user_gather_ended(self) -> None:
        self.gathered_by_user = False
        if not (self.holders or self.running_passes):
            self.take_back()

    @staticmethod
    def written_on(weights: Iterable["ShardedParam"], stream: Any, event: Any) -> None:
        made_on = (stream, event)
        for weight in weights:
            weight.made_on = made_on

    @staticmethod
    @outside_modes
    def stepped(weights: Collection["ShardedParam"]) -> None:
        """DeepSpeed writes to the shards, which autograd cannot see. Now it refuses a graph with the old values."""
        for weight in weights:
            weight.version += 1
            weight.times_stepped += 1
        torch.autograd.graph.increment_version(map(attrgetter("parameter"), weights))

    def accept_version(self) -> None:
        """Any change in place so far has been stored, or is not meant to be."""
        self.version = self.parameter._version

    # Changes of dtype. See [Note: casts].

    def can_be_cast(self) -> bool:
        return self.parameter.nvme_swapper is None and not self.is_quantized()

    @outside_modes
    def cast_shard(self, dtype: torch.dtype) -> None:
        """Every rank has to do the same."""
        is_widened = self.parameter.ds_tensor.itemsize < 4 <= dtype.itemsize
        self.casts.cast_shard(dtype, self.optimizers())
        if is_widened:
            self.update_masters_from_shard()  # The rounded values are now the exact ones, as in plain PyTorch.
        self.drop_cached()
        self.hpz.secondary = None
        self.check.checksums = None
        self.was_cast()

    @outside_modes
    def was_cast(self) -> None:
        """The rounding of a cast is no edit."""
        if self.edits.slice_before is not None:
            self.edits.slice_before = self.edits.slice_before.to(self.parameter.dtype)

    def _take_back_passing_cast(self) -> None:
        self.casts.take_back_lone_cast()
        if self.parameter.ds_status is NOT_AVAILABLE and self.can_be_cast():
            self.casts.restore(self.optimizers())
            self.casts.cast(self.parameter.ds_tensor.dtype)

    # Writing edits back. Nothing here starts a collective.

    @outside_modes
    def overwrite(self, values: Tensor) -> None:
        """Stores new values of the whole weight. It stays gathered or released."""
        assert self.gather is None, f"{self.name} is in flight"
        self.drop_cached()
        self.hpz.secondary = None
        if self.parameter.ds_status is AVAILABLE:
            get_data(self.parameter).copy_(values)
            self.write_back()
            return
        self.to_gathered(values)
        try:
            self.write_back()
        finally:
            self.to_sharded()

    @outside_modes
    def write_back(self) -> None:
        """Makes any change to the gathered copy last, in this rank's shard and master copy. It stays gathered."""
        parameter = self.parameter
        assert parameter.ds_status is AVAILABLE, f"{self.name} is not gathered"
        was_outdated = self.is_outdated()
        self.update_masters()
        data, present_class = get_data(parameter), type(parameter)
        holders = set(self.holders)
        self.holders.clear()  # DeepSpeed refuses to partition a weight that is held.
        try:
            self._stock_partition(has_been_updated=True)
        finally:
            self.holders.update(holders)
            self.to_gathered(data)
            parameter.__class__ = present_class
            self.version = parameter._version
            self.check.checksums = None
            self._keep_slice()
            if not was_outdated:
                self.note_shard_version()

    @outside_modes
    def _keep_slice(self) -> None:
        """A persistent weight stays gathered for long, and only these values will tell what has been edited in it."""
        self.edits.slice_before = self.own_slice().clone() if self.parameter.ds_persist else None

    @outside_modes
    def write_back_edited_elements(self) -> None:
        """Like `write_back`, for a copy that has stayed gathered for long, so that its shard may be newer in places."""
        if self.edits.slice_before is None:
            self.write_back()
            return
        data = get_data(self.parameter)
        values = self.own_slice().clone()
        before = readback.to_device(self.edits.slice_before[: self.own_size], data.device)
        is_edited = bits.as_integers(values) != bits.as_integers(before)
        stored = readback.to_device(self.own_shard(), data.device)
        merged = torch.where(is_edited, bits.as_integers(values), bits.as_integers(stored))
        self.to_gathered(data.clone(memory_format=torch.contiguous_format))
        try:
            bits.as_integers(self.own_slice()).copy_(merged)
            self.write_back()
        finally:
            self.to_gathered(data)
        self.edits.slice_before = values

    @staticmethod
    def copy_to_shards(slices: Mapping["ShardedParam", Tensor], only_if: Tensor) -> None:
        """Copies slices of plain weights to their shards on the device, if a condition on the device holds."""
        # The copy runs in every call and seldom changes anything, so it goes through `.data`, which moves no version.
        shards = list(map(get_data, map(ShardedParam.own_shard, slices)))
        bits.copy_if(only_if, shards, list(slices.values()))

    @outside_modes
    def update_masters(self) -> None:
        """Call this before the gathered copy is written to the shard. See [Note: master copies]."""
        self.swap_in()
        optimizers = self.optimizers()
        if not optimizers or self.parameter.numel() != self.size:
            return
        shard = self.own_shard()
        values = self.own_slice().to(shard.dtype)
        if values.data_ptr() == shard.data_ptr():
            self.update_masters_from_shard()  # A lone rank has edited the shard itself.
            return
        is_changed = bits.as_integers(values) != bits.as_integers(shard.to(values.device))
        if readback.to_python(is_changed.any()):
            for optimizer in optimizers:
                masters.write(optimizer, self.parameter, values, is_changed)

    def update_masters_from_shard(self) -> None:
        for optimizer in self.optimizers():
            masters.write(optimizer, self.parameter, self.own_shard())

    def swap_in(self) -> None:
        """DeepSpeed expects a gathered parameter to have its shard in memory, where changes to it go."""
        if self.is_swapped_out():
            self.parameter.nvme_swapper.swap_in([self.parameter], async_op=False)

    @contextmanager
    def shard_in_memory(self) -> Iterator[None]:
        """There are only a few buffers for shards from NVMe, so one that the block has taken is given back."""
        was_swapped_out = self.is_swapped_out()
        self.swap_in()
        yield
        if was_swapped_out:
            get_accelerator().synchronize()
            self.parameter.nvme_swapper.remove_partition_and_release_buffers([self.parameter])

    @outside_modes
    def differs_from_shard(self) -> bool:
        """Whether this rank's slice has changed by more than adding and subtracting a term would, or may have."""
        if not self.is_exact() or self.parameter.numel() != self.size:
            return True
        values = self.own_slice()
        shard = self.own_shard().to(values.device)
        if not readback.to_python(bits.differ(values, shard)):
            return False
        if not shard.is_floating_point():
            return True
        rounding = 2 * torch.finfo(shard.dtype).eps * shard.float().abs().max()
        return not readback.to_python((values.float() - shard.float()).abs().max() <= rounding)

    def optimizers(self) -> list[Any]:
        """The optimizers that have a master copy of it. That of an unpatched engine counts too."""
        if self.trained_by:
            return list(self.trained_by.values())
        stock = getattr(self.parameter, "_z3_optimizer", None)
        if stock is not None and stock.get_param_id(self.parameter) in stock.grad_position:
            return [stock]
        return []


def _is_in_memory(parameter: Any) -> bool:
    """Whether its shard is neither on NVMe nor gathered by DeepSpeed's own hpZ."""
    return not (parameter.nvme_swapper or parameter.ds_zero_param_process_group)


def is_sharded(tensor: Any) -> bool:
    return hasattr(tensor, "ds_id") and hasattr(tensor, "ds_status")


def weight_of(parameter: Any, name: str | None = None) -> ShardedParam:
    """The parameter's one record, which is made on first use."""
    attributes = vars(parameter)
    if RECORD not in attributes:
        attributes[RECORD] = ShardedParam(parameter, name or "a parameter")
    elif name is not None:
        attributes[RECORD].rename(name)
    return attributes[RECORD]


def weights_in(model: nn.Module) -> list[ShardedParam]:
    names = module_tree.as_deepspeed_sees(model)
    return [weight_of(parameter, name) for parameter, name in names.items() if is_sharded(parameter)]


def missing(weights: Iterable[ShardedParam]) -> list[ShardedParam]:
    """Those that are neither gathered nor in flight."""
    return [weight for weight in weights if weight.parameter.ds_status is NOT_AVAILABLE]


def in_batches(weights: Iterable[ShardedParam], most_elements: int) -> Iterator[list[ShardedParam]]:
    """Cuts the weights into runs of at most this size. A larger weight is a run by itself."""
    batch: list[ShardedParam] = []
    size = 0
    for weight in weights:
        if batch and size + weight.size > most_elements:
            yield batch
            batch = []
            size = 0
        batch.append(weight)
        size += weight.size
    if batch:
        yield batch
