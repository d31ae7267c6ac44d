"""Reads and writes one sharded parameter while no call holds it. The engine's schedule and hash see none of this."""

import mmap
import threading
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from deepspeed import comm
from torch import Tensor

from zero3_ckpt._access.peers import WRITE_REMEDY, peers_of
from zero3_ckpt._compat import engines
from zero3_ckpt._compat.torch_internals import get_data, outside_modes
from zero3_ckpt._core import bits, readback
from zero3_ckpt._core.param import AVAILABLE, NOT_AVAILABLE, RECORD, weight_of
from zero3_ckpt._core.state import ModelState
from zero3_ckpt._core.streams import Streams
from zero3_ckpt._errors import RankMismatchError, Zero3CkptError, Zero3CkptWarning
from zero3_ckpt._patching.parameters import states_of

ACCESS = "_zero3_ckpt_access"  # The parameter's attribute that holds its `WeightAccess`.


class _ModifierBlock(threading.local):
    """The open `GatheredParameters` that have a modifier rank."""

    depth = 0
    is_alone = False  # This rank has found that the others are not running the block's code.


modifier_block = _ModifierBlock()


class WeightAccess:
    """The user's side of one `ShardedParam`. The guarded parameter and its lazy views call it."""

    def __init__(self, parameter: Any) -> None:
        self.parameter = parameter
        is_new = RECORD not in vars(parameter)
        self.sharded = weight_of(parameter, f"a parameter of shape {tuple(parameter.ds_shape)}" if is_new else None)
        self.peers = peers_of(self.sharded.group)
        self.peers.parameters[self.sharded.index] = parameter
        self.is_unpatched = False  # Only whole_weights() guards it, and nothing counts its engine's steps.
        self.dtype_fixed_by: set[object] = set()  # The engines whose config enables bf16 or fp16.
        self._before_user_gathers: list[type] = []  # Its class before each open GatheredParameters that has it.
        # Memory whose address the parameter has given out lasts as long as this view, which is until the next step.
        self.addressed_view: Tensor | None = None
        self._pages: mmap.mmap | None = None

    @property
    def name(self) -> str:
        return self.sharded.name

    def states(self) -> Sequence[ModelState]:
        return states_of(self.parameter)

    def version(self) -> int:
        return self.peers.progress.version

    @outside_modes
    def layout(self) -> Tensor:
        """A meta tensor with its shape, strides and dtype."""
        parameter = self.parameter
        return torch.empty_strided(parameter.ds_shape, self.sharded.strides, dtype=parameter.dtype, device="meta")

    @outside_modes
    def dtype(self) -> torch.dtype:
        return self.parameter.dtype

    @outside_modes
    def own_data(self) -> Tensor:
        """What DeepSpeed has in `.data`, which is empty unless it is gathered."""
        return get_data(self.parameter)

    @outside_modes
    def device(self) -> torch.device:
        return self.parameter.device

    def reserved_pages(self, nbytes: int) -> mmap.mmap:
        """Address space of its size, which gives it an address that no other tensor has."""
        size = max(nbytes, 1)
        if self._pages is None or len(self._pages) != size:
            self._pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        return self._pages

    # Who has gathered it

    def user_gather_begins(self) -> None:
        """A whole generation may run inside a GatheredParameters, so the parameter has its plain class there."""
        self._before_user_gathers.append(self.sharded.idle_class)
        self.sharded.set_idle_class(self.sharded.plain_class)

    def user_gather_ends(self) -> None:
        if self._before_user_gathers:  # It may have been guarded only inside the block.
            self.sharded.set_idle_class(self._before_user_gathers.pop())

    def is_lent(self) -> bool:
        """Whether a call or the user's own gather has made it an ordinary tensor, and decides what a change means."""
        if self._before_user_gathers:
            return True
        if self.is_unpatched or self.parameter.ds_status is NOT_AVAILABLE:
            return False
        sharded = self.sharded
        if sharded.holders or sharded.gathered_by_user:
            return sharded.gather is None
        return not self.states()

    def is_whole_here(self) -> bool:
        """Whether this rank can read it with no other's help."""
        return self.is_lent() or (self.parameter.ds_persist and self.parameter.ds_status is AVAILABLE)

    @outside_modes
    def gathered_data(self) -> Tensor | None:
        return self.parameter.data if self.is_lent() else None

    # Reading

    @outside_modes
    def read(self, device: torch.device | None = None, dtype: torch.dtype | None = None) -> Tensor:
        """Its values, which the caller must not change. They have the parameter's own device and dtype by default."""
        parameter = self.parameter
        values = parameter.data if self.is_whole_here() else self._from_shards()
        return readback.to_device(values.to(dtype or parameter.dtype), device or parameter.device)

    def _from_shards(self) -> Tensor:
        if self.is_unpatched:
            self._insist(f"read {self.name}", "Where the patch is off, all ranks have to touch the same weights.")
        elif self.sharded.is_quantized():
            self._insist(f"read {self.name}", "Its shards are quantized, so all ranks have to read it together.")
        elif not self.peers.all_want(self.sharded):
            return self._from_bytes(self.peers.fetch_alone(self.sharded))
        return self._all_gather()

    def _all_gather(self) -> Tensor:
        sharded = self.sharded
        if sharded.is_quantized():
            return self._dequantize()
        Streams().wait_for_shards()
        with self._shard_in_memory():
            own = self.parameter.ds_tensor.to(engines.device())
            rows = own.new_empty(sharded.ranks * sharded.shard_size)
            if sharded.size:
                comm.allgather_fn(rows, own, group=sharded.group)
        return self._from_bytes(rows.view(torch.uint8))

    def _from_bytes(self, rows: Tensor) -> Tensor:
        parameter = self.parameter
        values = rows.view(parameter.ds_tensor.dtype)[: self.sharded.size]
        return values.view(parameter.ds_shape)

    def _dequantize(self) -> Tensor:
        sharded = self.sharded
        self._finish_gather()
        if self.parameter.ds_status is AVAILABLE:
            return self.parameter.data.clone()
        sharded.gather_in_deepspeed()
        whole = self.parameter.data
        sharded.to_sharded()
        return whole

    @contextmanager
    def _shard_in_memory(self) -> Iterator[None]:
        was_swapped_out = self.sharded.is_swapped_out()
        if self.sharded.is_on_nvme():
            self._finish_gather()
            self.parameter.nvme_swapper.synchronize_reads()
            self.sharded.swap_in()
        yield
        if was_swapped_out:
            Streams().synchronize()
            self.parameter.nvme_swapper.remove_partition_and_release_buffers([self.parameter])

    def _finish_gather(self) -> None:
        if self.sharded.gather is not None:
            self.sharded.gather.wait()
        if self.is_unpatched:
            engines.finish_stock_gather(self.parameter)

    @outside_modes
    def expect_gradient(self) -> None:
        """Autograd shapes a first gradient like the empty parameter, but adds to one that is there."""
        parameter = self.parameter
        if parameter.grad is None and not self.sharded.trained_by:  # A patched engine sees to this itself.
            with self.sharded.with_its_shape():
                parameter.grad = parameter.new_zeros(parameter.ds_shape)

    # Writing

    @contextmanager
    def editing(self) -> Iterator[Tensor]:
        """Yields a copy of its values on every rank, and stores rank 0's unless a rank raises."""
        if not self._all_ranks_write():
            yield self.read().clone()
            return
        whole = self._begin_write()
        try:
            yield whole
        except Exception:
            self._compare_with_other_ranks(whole, has_raised=True)
            raise
        self._compare_with_other_ranks(whole, has_raised=False)
        self._store(whole)

    def _all_ranks_write(self) -> bool:
        topic = f"change {self.name}"
        if not modifier_block.depth:
            self.serve_uneven_ranks()
            self._insist(topic, f"No weight has changed. {WRITE_REMEDY}")
            return True
        # Loaders let rank 0 initialise a whole model here, and count on that to miss what they have not gathered.
        modifier_block.is_alone = modifier_block.is_alone or not self.peers.all_come_to(self._numbered(topic))
        if modifier_block.is_alone:
            warn_of_lost_write("One rank changed a weight inside a GatheredParameters that does not list it.")
        return not modifier_block.is_alone

    def serve_uneven_ranks(self) -> bool:
        """Call this before waiting for all ranks. With uneven ranks, another may still need this one for its calls.

        Returns False if one is known to have gone past this point.
        """
        states = self.states()
        return states[0].collectives.loop_ended() if states else True

    def _insist(self, topic: str, remedy: str) -> None:
        if not self.peers.all_come_to(self._numbered(topic)):
            raise RankMismatchError(f"This rank began to {topic}, and another rank did not. {remedy}")

    def _numbered(self, topic: str) -> str:
        return f"{topic} (number {self.sharded.index})"

    @outside_modes
    def _begin_write(self) -> Tensor:
        self._finish_gather()
        self.sharded.take_back_lone_cast()
        for state in self.states():
            state.store_edits([self.sharded])
        return self._all_gather().to(self.parameter.dtype)

    @outside_modes
    def _compare_with_other_ranks(self, whole: Tensor, has_raised: bool) -> None:
        """Ranks may write different values, as a random initialisation does. Their slices would then be neither's."""
        sharded = self.sharded
        if sharded.ranks == 1 or not sharded.size:
            return
        checksum = bits.hash_of(whole.reshape(-1)) % 2**62
        extremes = whole.new_tensor([checksum, -checksum, has_raised], dtype=torch.int64)
        dist.all_reduce(extremes, dist.ReduceOp.MAX, sharded.group)
        highest, lowest_negated, any_has_raised = readback.to_python(extremes)
        if any_has_raised and not has_raised:
            raise Zero3CkptError(f"A change to {self.name} raised on another rank, so it keeps its values.")
        if highest != -lowest_negated and not any_has_raised:
            dist.broadcast(whole.view(-1).view(torch.uint8), dist.get_global_rank(sharded.group, 0), sharded.group)

    @outside_modes
    def _store(self, whole: Tensor) -> None:
        sharded = self.sharded
        if sharded.is_quantized():
            warn_of_lost_write(f"Your code changed {self.name}, whose shards are quantized.")
            return
        streams = Streams()
        with self.peers.progress.changing_shards():
            streams.synchronize()  # Other streams may still be reading the shard or the gathered copy.
            sharded.overwrite(whole)
            streams.synchronize()


@contextmanager
def changing_shards(weights: Iterable[WeightAccess]) -> Iterator[None]:
    """Surrounds something that all ranks do. A rank that then reads alone waits until the others have finished it."""
    with ExitStack() as stack:
        for peers in dict.fromkeys(weight.peers for weight in weights):
            stack.enter_context(peers.progress.changing_shards())
        yield


def warn_of_lost_write(cause: str) -> None:
    warnings.warn(f"{cause} That change is lost.", Zero3CkptWarning, stacklevel=1)
