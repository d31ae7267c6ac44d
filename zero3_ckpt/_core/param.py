"""The one object that changes a sharded parameter's `.data` and `ds_status`, and writes edits back to its shard."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Protocol

import torch
import torch.distributed as dist
from deepspeed.accelerator import get_accelerator
from deepspeed.runtime.swap_tensor.partitioned_param_swapper import PartitionedParamStatus
from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus
from torch import Tensor, nn

from zero3_ckpt._compat import module_tree
from zero3_ckpt._compat.torch_internals import get_data, outside_modes, set_data
from zero3_ckpt._core import bits, masters, readback, watched_shards
from zero3_ckpt._core.gradients.step_state import StepState
from zero3_ckpt._core.sized import size_of as size_of

AVAILABLE = ZeroParamStatus.AVAILABLE
IN_FLIGHT = ZeroParamStatus.INFLIGHT
NOT_AVAILABLE = ZeroParamStatus.NOT_AVAILABLE
RECORD = "_zero3_ckpt"  # The parameter's attribute that holds its `ShardedParam`.
_OWN_DTYPE = "_zero3_ckpt_own_dtype"  # Until it has one, this holds what will be its `cast_to`.


class PendingGather(Protocol):
    """An all-gather that is in flight."""

    thread: int  # The thread that started it.

    def wait(self) -> None:
        """Finishes it, which leaves all of its weights gathered."""


class ShardedParam:
    """Owns the state of one ZeRO-3 parameter, whichever engines use it. Variables call it a `weight`.

    State       `ds_status`     `.data`     Entered through
    sharded     NOT_AVAILABLE   empty       `to_sharded`
    in flight   INFLIGHT        empty       `to_in_flight`
    gathered    AVAILABLE       whole       `to_gathered` or `reveal`
    cached      NOT_AVAILABLE   empty       `hide`, which keeps the whole data here. See [Note: the cache].

    DeepSpeed changes the same two attributes, as in GatheredParameters. So the state is always read from them.
    """

    def __init__(self, parameter: Any, name: str) -> None:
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
        # These two are DeepSpeed's own methods, without the patch's wrappers.
        self._stock_all_gather = parameter.all_gather
        self._stock_partition = parameter.partition

        self.dtype_before_casts: torch.dtype = parameter.ds_tensor.dtype
        # The dtype for its shard, once all ranks have cast it.
        self.cast_to: torch.dtype | None = vars(parameter).pop(_OWN_DTYPE, None)
        self.before_lone_cast: Tensor | None = None  # Its `.data` before a cast that only this rank has made.

        # Whatever needs it gathered now. This is DeepSpeed's own set, so DeepSpeed will not free a held weight either.
        self.holders: set[object] = parameter.ds_active_sub_modules
        self.gathered_by_user = False  # As inside GatheredParameters. The prefetcher then leaves it alone.
        self.trained_by: dict[StepState, Any] = {}  # DeepSpeed's optimizer of each engine that trains it.
        self.times_stepped = 0  # How many optimizer steps have changed it.

        # The parameter's class while a call holds it, and at other times. See [Note: guarded parameters].
        self.plain_class = type(parameter)
        self.idle_class = type(parameter)

        # These describe the present gathered copy.
        self.gather: PendingGather | None = None
        self.cached: Tensor | None = None
        self.shard_version: int | None = None  # As of the last `hide`, until the gathered copy is dropped.
        # It holds the exact values of a shard in memory, which the patch gathers itself.
        self.is_plain = _is_in_memory(parameter) and self.is_exact()
        self.made_on: tuple[Any, Any] | None = None  # The stream that wrote it, and an event that follows the write.
        self.checksums: Tensor | None = None  # What the self-check expects of it and of the shard.

        # These serve hpZ. See [Note: secondary shards].
        self.secondary: Tensor | None = None  # It has a row for each node, with the shard of this rank's peer there.
        self.is_secondary_checked = False  # This pass has compared it with the shards, and no gather has followed.

        # These follow edits. See [Note: edits in forward].
        self.version: int = parameter._version  # As of the last change in place that the patch knows of.
        self.is_edited: bool | None = None  # Whether a forward changes it. None until a first call has shown that.
        # A running call that does not follow its values has it put its checksum here if `.data` is taken.
        self.unwatched_in: dict[ShardedParam, Tensor] | None = None
        self.has_unstored_edit = False  # It is persistent, and its gathered copy is newer than its shard.
        self.slice_before_edits: Tensor | None = None  # If it is persistent, this rank's part as it was gathered.

    def __repr__(self) -> str:
        return f"<{self.name}>"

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
        if self.shard_version is not None:
            self.drop_cached()
        is_exact = self.is_exact()
        if not is_exact or self.cast_to is not None or self.before_lone_cast is not None:
            self._take_back_passing_cast()
            is_exact = self.is_exact()
        self.checksums = None
        self.slice_before_edits = None
        self.is_secondary_checked = False
        self.is_plain = _is_in_memory(parameter) and is_exact

    def to_in_flight(self, gather: PendingGather) -> None:
        self.gather = gather
        self.parameter.ds_status = IN_FLIGHT

    def to_gathered(self, data: Tensor) -> None:
        self.gather = None
        set_data(self.parameter, data)
        self.parameter.ds_status = AVAILABLE

    def to_sharded(self) -> None:
        """Drops the gathered copy, whoever holds it. This is DeepSpeed's `partition` without its logging and probes."""
        parameter = self.parameter
        set_data(parameter, parameter.new_empty(0))
        parameter.ds_status = NOT_AVAILABLE
        self.gather = None
        if self.shard_version is not None:
            self.drop_cached()
        self.made_on = None
        self.version = parameter._version
        self.has_unstored_edit = False

    def hide(self) -> None:
        """Keeps the gathered copy for a later call, and makes the parameter look released."""
        parameter = self.parameter
        self.cached = get_data(parameter)
        set_data(parameter, parameter.new_empty(0))
        parameter.ds_status = NOT_AVAILABLE
        watched_shards.watch(parameter.ds_tensor)
        self.shard_version = parameter.ds_tensor._version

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
        return self.parameter.ds_tensor._version != self.shard_version

    def drop_cached(self) -> None:
        self.cached = None
        self.shard_version = None
        watched_shards.stop_watching(self.parameter.ds_tensor)

    def gather_in_deepspeed(self) -> None:
        """Gathers it alone with DeepSpeed's blocking collective, which rounds nothing on the way."""
        self._stock_all_gather()

    def partitioned_in_deepspeed(self, was_stored: bool) -> None:
        """Call this after DeepSpeed's own `partition` has dropped the gathered copy."""
        self.made_on = None
        self.has_unstored_edit = False
        if was_stored:
            self.version = self.parameter._version

    @contextmanager
    def put_aside(self) -> Iterator[None]:
        """Lets a gathered weight take part in another all-gather, and then gives it its present copy back."""
        parameter = self.parameter
        data = get_data(parameter)
        described_by = ("made_on", "version", "checksums", "slice_before_edits")
        description = {name: getattr(self, name) for name in described_by}
        parameter.ds_status = NOT_AVAILABLE
        self.version = parameter._version
        try:
            yield
        finally:
            self.to_gathered(data)
            vars(self).update(description)

    @contextmanager
    def with_its_shape(self) -> Iterator[None]:
        """Gives a released parameter its shape and no values, since autograd takes a gradient's shape from it."""
        parameter = self.parameter
        data = get_data(parameter)
        if parameter.ds_status is not AVAILABLE:
            set_data(parameter, data.new_empty(()).expand(parameter.ds_shape))
        try:
            yield
        finally:
            set_data(parameter, data)

    def set_idle_class(self, idle_class: type) -> None:
        self.idle_class = idle_class
        self.parameter.__class__ = idle_class

    # Changes of dtype. See [Note: casts].

    def can_be_cast(self) -> bool:
        return self.parameter.nvme_swapper is None and not self.is_quantized()

    @outside_modes
    def cast(self, dtype: torch.dtype) -> None:
        """Casts the parameter, gathered or empty. The shard keeps its dtype."""
        set_data(self.parameter, get_data(self.parameter).to(dtype))

    def cast_alone(self, dtype: torch.dtype, old_data: Tensor) -> None:
        """The other ranks have not made this cast."""
        self.cast(dtype)  # A gather for an uneven rank may have taken it back.
        if self.before_lone_cast is None:
            self.before_lone_cast = old_data

    @outside_modes
    def take_back_lone_cast(self) -> None:
        """Call this before ranks exchange its values. Elements that were not edited since get their old bits."""
        old, data = self.before_lone_cast, get_data(self.parameter)
        self.before_lone_cast = None
        if old is not None and old.shape == data.shape:
            set_data(self.parameter, torch.where(old.to(data.dtype) == data, old, data.to(old.dtype)))

    def _take_back_passing_cast(self) -> None:
        self.take_back_lone_cast()
        if self.parameter.ds_status is NOT_AVAILABLE and self.can_be_cast():
            self.restore_cast()
            self.cast(self.parameter.ds_tensor.dtype)

    @outside_modes
    def cast_shard(self, dtype: torch.dtype) -> None:
        """Every rank has to do the same."""
        self.cast_to = dtype
        self.before_lone_cast = None
        self.cast(dtype)
        is_widened = self.parameter.ds_tensor.itemsize < 4 <= dtype.itemsize
        self._replace_shard(self.parameter.ds_tensor, dtype)
        if is_widened:
            self.update_masters_from_shard()  # The rounded values are now the exact ones, as in plain PyTorch.
        self.drop_cached()
        self.secondary = None
        self.checksums = None
        if self.slice_before_edits is not None:
            self.slice_before_edits = self.slice_before_edits.to(dtype)

    def forget_cast(self) -> None:
        self.dtype_before_casts = self.parameter.ds_tensor.dtype
        self.cast_to = None

    @outside_modes
    def restore_cast(self) -> None:
        """Gives it the dtype of the last cast that all ranks made, if an optimizer has put its shard back."""
        shard = self.parameter.ds_tensor
        if self.cast_to is not None and shard.dtype != self.cast_to:
            # Of several optimizers, the one that has the shard has the newest master.
            owners = [optimizer for optimizer, place in self._places().items() if place.data_ptr() == shard.data_ptr()]
            self._replace_shard(masters.read(owners[0], self.parameter) if owners else shard, self.cast_to)
            self.cast(self.cast_to)

    def _replace_shard(self, values: Tensor, dtype: torch.dtype) -> None:
        shard = self.parameter.ds_tensor
        if shard.dtype == dtype:
            return
        if places := [place for place in self._places().values() if place.dtype == dtype]:
            target = places[-1]  # A shard that is cast back returns to the optimizer's buffer.
        else:
            is_pinned = not self.has_shard_on_device() and shard.is_pinned()
            target = shard.new_empty(shard.shape, dtype=dtype, pin_memory=is_pinned)
        set_data(shard, target.copy_(readback.to_device(values, target.device)))
        self.parameter.ds_secondary_tensor = None  # This is the copy that DeepSpeed's own hpZ keeps.

    def _places(self) -> dict[Any, Tensor]:
        """Its shard's place in the flat buffer of each optimizer."""
        places = {
            optimizer: masters.place_in_flat_buffer(optimizer, self.parameter) for optimizer in self._optimizers()
        }
        return {optimizer: place for optimizer, place in places.items() if place is not None}

    # Writing edits back. Nothing here starts a collective.

    @outside_modes
    def before_data_is_taken(self) -> None:
        """A write through `.data` leaves no trace, so the running call compares checksums as a first call does."""
        if self.unwatched_in is not None and self.parameter.ds_status is AVAILABLE:
            self.unwatched_in[self] = bits.checksum(self.parameter.reshape(-1))
            self.is_edited = None
        self.unwatched_in = None

    @outside_modes
    def overwrite(self, values: Tensor) -> None:
        """Stores new values of the whole weight, which must not be in flight. It stays gathered or released."""
        self.drop_cached()
        self.secondary = None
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
        self.update_masters()
        data = get_data(parameter)
        holders = set(self.holders)
        self.holders.clear()  # DeepSpeed refuses to partition a weight that is held.
        try:
            self._stock_partition(has_been_updated=True)
        finally:
            self.holders.update(holders)
            self.to_gathered(data)
            self.version = parameter._version
            self.has_unstored_edit = False
            self.checksums = None
            self.slice_before_edits = None

    @outside_modes
    def write_back_edited_elements(self) -> None:
        """Like `write_back`, for a copy that has stayed gathered for long, so that its shard may be newer in places."""
        if self.slice_before_edits is None:
            self.write_back()
            return
        data = get_data(self.parameter)
        values = self.own_slice().clone()
        is_edited = bits.as_integers(values) != bits.as_integers(self.slice_before_edits[: self.own_size])
        stored = self.own_shard().to(data.device)
        merged = torch.where(is_edited, bits.as_integers(values), bits.as_integers(stored))
        self.to_gathered(data.clone(memory_format=torch.contiguous_format))
        try:
            bits.as_integers(self.own_slice()).copy_(merged)
            self.write_back()
        finally:
            self.to_gathered(data)
        self.slice_before_edits = values

    @staticmethod
    def copy_to_shards(slices: Mapping["ShardedParam", Tensor], only_if: Tensor) -> None:
        """Copies slices of plain weights to their shards on the device, if a condition on the device holds."""
        bits.copy_if(only_if, [weight.own_shard() for weight in slices], list(slices.values()))

    @outside_modes
    def update_masters(self) -> None:
        """Call this before the gathered copy is written to the shard. See [Note: master copies]."""
        self.swap_in()
        optimizers = self._optimizers()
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
        for optimizer in self._optimizers():
            masters.write(optimizer, self.parameter, self.own_shard())

    def swap_in(self) -> None:
        """DeepSpeed expects a gathered parameter to have its shard in memory, where changes to it go."""
        if self.is_swapped_out():
            self.parameter.nvme_swapper.swap_in([self.parameter], async_op=False)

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

    def _optimizers(self) -> list[Any]:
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
        attributes[RECORD].name = name
    return attributes[RECORD]


def widen_for_optimizer(parameter: Any) -> None:
    """Casts it to float32 until `restore_cast`, whether it is sharded already or is about to be."""
    dtype = parameter.dtype
    if not is_sharded(parameter):
        vars(parameter)[_OWN_DTYPE] = dtype
        set_data(parameter, get_data(parameter).float())
    elif (weight := weight_of(parameter)).can_be_cast():
        weight.cast_shard(torch.float32)
        weight.cast_to = dtype


def weights_in(model: nn.Module) -> list[ShardedParam]:
    names = module_tree.as_deepspeed_sees(model)
    return [weight_of(parameter, name) for parameter, name in names.items() if is_sharded(parameter)]


def give_plain_class(weights: Iterable[ShardedParam]) -> None:
    """See [Note: guarded parameters]."""
    for weight in weights:
        weight.parameter.__class__ = weight.plain_class


def give_idle_class(weights: Iterable[ShardedParam]) -> None:
    for weight in weights:
        weight.parameter.__class__ = weight.idle_class


def set_idle_classes(weights: Iterable[ShardedParam], classes: Iterable[type]) -> None:
    for weight, idle_class in zip(weights, classes, strict=True):
        weight.idle_class = weight.parameter.__class__ = idle_class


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
