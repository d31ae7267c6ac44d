"""The one record that the patch keeps for each parameter, whichever engines use it."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from typing import Any

import torch
import torch.distributed as dist
from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus

AVAILABLE, IN_FLIGHT, NOT_AVAILABLE = ZeroParamStatus.AVAILABLE, ZeroParamStatus.INFLIGHT, ZeroParamStatus.NOT_AVAILABLE
RECORD = "_zero3_ckpt"  # The parameter's attribute that holds its record.
STORED_VERSION = "_zero3_ckpt_version"  # The one that holds the last version to reach its shards.


class Weight:
    """Whether it is gathered or persistent is not copied here, so the patch's view always equals DeepSpeed's."""

    def __init__(self, parameter: Any, name: str) -> None:
        self.parameter, self.name = parameter, name  # The parameter's data is empty unless it is gathered.
        self.index: int = parameter.ds_id  # This is the same on every rank.
        self.size: int = parameter.ds_numel
        self.strides = torch.empty(parameter.ds_shape, device="meta").stride()
        # Whatever needs it gathered now. This is DeepSpeed's own set, so DeepSpeed will not free a held weight either.
        self.holders: set[Any] = parameter.ds_active_sub_modules

        self.group: Any = parameter.ds_process_group or dist.group.WORLD
        self.ranks, self.rank = dist.get_world_size(self.group), dist.get_rank(self.group)
        self.shard_size: int = parameter.ds_tensor.ds_numel
        # The elements in this rank's shard. The last shards end in padding, or are nothing else.
        self.own_start = min(self.rank * self.shard_size, self.size)
        self.own_size = min(self.shard_size, self.size - self.own_start)

        # These two are DeepSpeed's own methods, without the patch's wrappers.
        self.all_gather, self.partition = parameter.all_gather, parameter.partition
        # The `Runtime` of each model that has it. If several are running, the last in this list serves a read.
        self.runtimes: list[Any] = []
        self.steps: list[Any] = []  # The `Step` of each engine that trains it.
        self.unwrap = ExitStack()  # This takes the patch's wrappers off when the last runtime has gone.
        self.gather: Any = None  # The all-gather that is in flight for it.
        self.cached: torch.Tensor | None = None  # Its data, while that is kept between calls. See [Note: the cache].
        self.may_be_stale = False  # Its gathered data comes from the cache, and was not compared with its shard.
        self.checksums: torch.Tensor | None = None  # What the self-check expects of its gathered copy and its shard.
        self.made_on: Any = None  # The stream that wrote its gathered data, and an event that follows the write.
        self.gathered_by_user = False  # As inside GatheredParameters. The schedule then leaves it alone.
        self.version: int = parameter._version  # As of the last change in place that the patch knows of.
        self.is_edited: bool | None = None  # Whether a forward changes it. None until a first call has shown that.
        self.has_unstored_edit = False  # It is persistent, and its gathered copy is newer than its shard.
        self.slice_before_edits: torch.Tensor | None = None  # If it is persistent, this rank's part as it was gathered.

    def forget_earlier_copy(self) -> None:
        """Call this when the weight is about to be gathered anew."""
        self.cached = None
        self.checksums = None
        self.may_be_stale = False
        self.slice_before_edits = None

    def __repr__(self) -> str:
        return f"<{self.name}>"


class OnTouch:
    """The innermost open `whole_weights()` or `zero.Init`. See [Note: gathering on touch]."""

    mode: Any = None

    @classmethod
    def is_on(cls) -> bool:
        return cls.mode is not None and cls.mode.is_gathering()


def is_sharded(tensor: Any) -> bool:
    return hasattr(tensor, "ds_id") and hasattr(tensor, "ds_status")


def weight_of(parameter: Any, name: str | None = None) -> Weight:
    if RECORD not in parameter.__dict__:
        parameter.__dict__[RECORD] = Weight(parameter, name or "a parameter")
    elif name is not None:
        parameter.__dict__[RECORD].name = name
    return parameter.__dict__[RECORD]


def missing(weights: Iterable[Weight]) -> list[Weight]:
    return [weight for weight in weights if weight.parameter.ds_status is NOT_AVAILABLE]


def size_of(weights: Iterable[Weight]) -> int:
    return sum([weight.size for weight in weights])


def in_batches(weights: Iterable[Weight], most_elements: int) -> Iterator[list[Weight]]:
    """Cuts the weights into runs of at most this size. A larger weight is a run by itself."""
    batch: list[Weight] = []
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
