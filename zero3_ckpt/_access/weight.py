"""Reads and writes one sharded parameter while no call holds it. The engine's plan sees none of this."""

import mmap
import threading
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

import torch
from deepspeed import comm
from torch import Tensor

from zero3_ckpt._access import peers
from zero3_ckpt._channel import shards
from zero3_ckpt._channel.channel import Channel, channel_of, open_channel
from zero3_ckpt._channel.link import ChannelError
from zero3_ckpt._compat import engines
from zero3_ckpt._compat.torch_internals import get_data, outside_modes
from zero3_ckpt._core import bits, readback
from zero3_ckpt._core.context import agree
from zero3_ckpt._core.param import AVAILABLE, RECORD, ShardedParam, weight_of
from zero3_ckpt._core.state import ModelState
from zero3_ckpt._core.streams import Streams
from zero3_ckpt._errors import RankMismatchError, Zero3CkptError, Zero3CkptWarning
from zero3_ckpt._model.parameters import states_of

ACCESS = "_zero3_ckpt_access"  # The parameter's attribute that holds its `WeightAccess`.
_WRITE_REMEDY = (
    "No weight has changed. Make the same change on every rank, or use "
    "`deepspeed.zero.GatheredParameters(..., modifier_rank=0)`."
)


class _ModifierBlock(threading.local):
    """The open `GatheredParameters` that have a modifier rank."""

    depth = 0
    is_alone = False  # This rank has found that the others are not running the block's code.


modifier_block = _ModifierBlock()


class Gradients(Protocol):
    """Stands behind `.grad` between an engine's backward and its step. `_optimizer/` has the only one."""

    def get(self, weight: ShardedParam) -> Tensor | None:
        """Returns None where the parameter's own `.grad` counts."""

    def assign(self, weight: ShardedParam, gradient: Tensor | None) -> bool:
        """Returns False where the parameter's own `.grad` has to take it."""


class WeightAccess:
    """The user's side of one `ShardedParam`. The guarded parameter and its lazy views call it."""

    def __init__(self, parameter: Any) -> None:
        self.parameter = parameter
        is_new = RECORD not in vars(parameter)
        self.sharded = weight_of(parameter, f"a parameter of shape {tuple(parameter.ds_shape)}" if is_new else None)
        self._ranks = open_channel(self.sharded.group).ranks
        shards.served[self.sharded.index] = parameter
        self.is_unpatched = False  # Only whole_weights() guards it, and nothing counts its engine's steps.
        self.dtype_fixed_by: set[object] = set()  # The engines whose config enables bf16 or fp16.
        # Memory whose address the parameter has given out lasts as long as this view, which is until the next step.
        self.addressed_view: Tensor | None = None
        self.refusal: str | None = None  # The message of the latest, which `load_state_dict` would swallow.
        self._pages: mmap.mmap | None = None
        self.gradients: list[Gradients] = []  # Those of each engine that has it and trains.

    @property
    def name(self) -> str:
        return self.sharded.name

    def states(self) -> Sequence[ModelState]:
        return states_of(self.parameter)

    def channel(self) -> Channel:
        return channel_of(self._ranks)

    def version(self) -> int:
        return self.channel().progress.version()

    @outside_modes
    def layout(self) -> Tensor:
        """A meta tensor with its shape, strides and dtype."""
        return torch.empty_strided(self.parameter.ds_shape, self.sharded.strides, dtype=self.dtype(), device="meta")

    @outside_modes
    def dtype(self) -> torch.dtype:
        return self.own_data().dtype

    @outside_modes
    def own_data(self) -> Tensor:
        """What DeepSpeed has in `.data`, which is empty unless it is gathered."""
        data, loan = get_data(self.parameter), self.sharded.loan
        return data if loan is None else loan.own_data

    @outside_modes
    def device(self) -> torch.device:
        return self.own_data().device

    def reserved_pages(self, nbytes: int) -> mmap.mmap:
        """Address space of its size, which gives it an address that no other tensor has."""
        size = max(nbytes, 1)
        if self._pages is None or len(self._pages) != size:
            self._pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        return self._pages

    # Who has gathered it

    def is_lent(self) -> bool:
        """Whether a pass or the user's own gather has made it an ordinary tensor, and decides what a change means."""
        if self.sharded.loan is not None:
            return False  # The optimizer has put its master there.
        if type(self.parameter) is not self.sharded.idle_class:
            return True
        # `parameter.all_gather()` does so without a change of class.
        is_gathered = self.parameter.ds_status is AVAILABLE and not self.is_unpatched
        return is_gathered and (self.sharded.gathered_by_user or not self.states())

    def is_whole_here(self) -> bool:
        """Whether this rank can read it with no other's help."""
        if self.is_lent():
            return True
        return self.parameter.ds_persist and self.parameter.ds_status is AVAILABLE and not self.sharded.is_outdated()

    @outside_modes
    def gathered_data(self) -> Tensor | None:
        return self._data_if(self.is_lent())

    def _data_if(self, is_whole: bool) -> Tensor | None:
        """Another thread, or the code that a signal has interrupted, may be about to release it."""
        data = self.parameter.data if is_whole else self.own_data()
        return data if is_whole and data.numel() == self.sharded.size else None

    # Reading

    @outside_modes
    def read(self, device: torch.device | None = None, dtype: torch.dtype | None = None) -> Tensor:
        """Its values, which the caller must not change. They have the parameter's own device and dtype by default."""
        if (values := self._data_if(self.is_whole_here())) is None:
            values = self._from_shards()
        return readback.to_device(values.to(dtype or self.dtype()), device or self.device())

    def _from_shards(self) -> Tensor:
        if not self.sharded.size:
            return self.own_data().new_empty(self.parameter.ds_shape)
        if self.is_unpatched:
            self._insist("read", "Where the patch is off, all ranks have to touch the same weights.")
        elif self.sharded.is_quantized():
            self._insist("read", "Its shards are quantized, so all ranks have to read it together.")
        elif not peers.all_read(self.channel(), self.sharded.group, self.sharded.index):
            return self._fetch_alone()
        return self._all_gather()

    def _fetch_alone(self) -> Tensor:
        try:
            rows = self.channel().fetch(self.sharded.index)
        except ChannelError as error:
            kept = self.sharded.cached
            if kept is not None and not (self.sharded.is_shard_written() or self.channel().progress.is_torn):
                return kept  # The others may have ended. A call on this rank alone would use this copy too.
            raise Zero3CkptError(
                f"This rank read {self.name} alone, and could not get the other ranks' shards: {error}. A read by "
                "one rank works between steps, while all ranks are alive."
            ) from error
        return self._from_bytes(torch.frombuffer(rows, dtype=torch.uint8))

    def _all_gather(self) -> Tensor:
        sharded = self.sharded
        if sharded.is_quantized():
            return self._dequantize()
        Streams().wait_for_shards()
        if sharded.is_on_nvme():
            self._finish_gather()
            self.parameter.nvme_swapper.synchronize_reads()
        with sharded.shard_in_memory():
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
        with self.channel().progress.no_change:
            whole = self._begin_write()
            try:
                yield whole
            except Exception:
                self._compare_with_other_ranks(whole, has_raised=True)
                raise
            self._compare_with_other_ranks(whole, has_raised=False)
            self._store(whole)

    def _all_ranks_write(self) -> bool:
        if not self.channel().wait_for_step("change"):
            raise Zero3CkptError(
                f"A thread changed {self.name} while another's step did not end. Change it afterwards."
            )
        with self.channel().progress.no_change:
            if self.channel().progress.is_changing():
                raise Zero3CkptError(
                    f"Your code changed {self.name} inside the optimizer's step, as a hook may. ZeRO-3 is rewriting "
                    "its shards there. Make the change after engine.step() has returned."
                )
        if not modifier_block.depth:
            self._insist("change", _WRITE_REMEDY)
            return True
        # Loaders let rank 0 initialise a whole model here, and count on that to miss what they have not gathered.
        if modifier_block.is_alone or not peers.try_to_meet(self.channel(), self._topic("change")).has_met():
            modifier_block.is_alone = True
            warnings.warn(
                "One rank changed a weight inside a GatheredParameters that does not list it. That change is lost.",
                Zero3CkptWarning,
                stacklevel=1,
            )
        return not modifier_block.is_alone

    def _insist(self, verb: str, remedy: str) -> None:
        try:
            peers.insist(self.channel(), self._topic(verb), remedy)
        except RankMismatchError as error:
            self.refusal = str(error)
            raise

    def _topic(self, verb: str) -> str:
        return f"{verb} {self.name} (number {self.sharded.index})"

    @outside_modes
    def _begin_write(self) -> Tensor:
        self._finish_gather()
        self.sharded.casts.take_back_lone_cast()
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
        highest, lowest_negated, any_has_raised = agree(sharded.group, checksum, -checksum, has_raised)
        if any_has_raised and not has_raised:
            raise Zero3CkptError(f"A change to {self.name} raised on another rank, so it keeps its values.")
        if highest != -lowest_negated and not any_has_raised:
            bits.copy_from_first_rank(whole, sharded.group)

    @outside_modes
    def _store(self, whole: Tensor) -> None:
        sharded = self.sharded
        if sharded.is_quantized():
            raise Zero3CkptError(
                f"Your code changed {self.name}, whose shards are quantized and cannot take that. It keeps its "
                "values. Make the change before the shards are quantized, or turn their quantization off."
            )
        streams = Streams()
        with self.channel().progress.changing_shards():
            streams.synchronize()  # Other streams may still be reading the shard or the gathered copy.
            sharded.overwrite(whole)
            streams.synchronize()


def weights_of(parameters: Iterable[Tensor]) -> list[WeightAccess]:
    return [vars(parameter)[ACCESS] for parameter in parameters if ACCESS in vars(parameter)]


def channels_of(weights: Iterable[WeightAccess]) -> list[Channel]:
    return list(dict.fromkeys(weight.channel() for weight in weights))


def refusal_of_a_new_shape(weight: WeightAccess, shape: torch.Size) -> Zero3CkptError:
    return Zero3CkptError(
        f"Your code gave {weight.name} another shape, {tuple(shape)}, which its shards cannot take. No weight has "
        "changed. Resize it before it is sharded, or give its module a new parameter before deepspeed.initialize."
    )
