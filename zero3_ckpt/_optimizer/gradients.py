"""Shows a trained parameter's gradient in `.grad`, as under DDP: averaged, and without the loss scale."""

import itertools
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from deepspeed.runtime.utils import is_model_parallel_parameter
from torch import Tensor

from zero3_ckpt._access.sharded import ShardedTensors
from zero3_ckpt._access.sharded_views import ShardedView
from zero3_ckpt._access.weight import weights_of
from zero3_ckpt._channel.channel import open_channel
from zero3_ckpt._compat import engines, releases, torch_internals
from zero3_ckpt._compat.torch_internals import outside_modes
from zero3_ckpt._core import readback
from zero3_ckpt._core.context import agree
from zero3_ckpt._core.gradients.step import GradientViews, Overflow, Step
from zero3_ckpt._core.gradients.step_state import Contents
from zero3_ckpt._core.param import ShardedParam, weight_of
from zero3_ckpt._core.state import ModelState
from zero3_ckpt._errors import Zero3CkptError
from zero3_ckpt._optimizer.gradient_shards import GradientShards
from zero3_ckpt._optimizer.left_out import LeftOutGradients
from zero3_ckpt._patches import patch


class Gradients(ShardedTensors, GradientViews):
    """One engine's gradients. The guard asks it for `.grad`, and its `Step` says when the shards change."""

    noun = "gradients"

    def __init__(self, undo: ExitStack, engine: engines.Engine, state: ModelState, step: Step) -> None:
        super().__init__(engines.process_group(engine))
        self._device = torch.device(engines.device())  # Another thread may have another current device.
        optimizer = self._optimizer = engine.optimizer
        self._state = state
        self._step = step
        self._reducer = step.grad_sync.reducer
        self._shards = GradientShards(optimizer)
        self._left_out = LeftOutGradients(state.weights, self._channel, self._shards)
        # Before 0.20, DeepSpeed's Muon keeps the finished update in the gradient's place.
        hides_muon = releases.needs_whole_gradients(optimizer)
        self._weights = [w for w in self._reducer.dtypes if w.size and not (hides_muon and _uses_muon(w))]
        self._keys = {weight: str(place) for place, weight in enumerate(self._weights)}
        self._assigned: dict[ShardedParam, Tensor | None] = {}
        self._computed_here: set[ShardedParam] = set()  # As of the last backward, since another rank may ask later.
        self._computed_anywhere: set[ShardedParam] | None = None
        self._reductions = 0
        self._are_losses_finite: list[Tensor] = []  # Under a loss scale, this has a flag for each backward of the step.
        self._zeroing_call: str | None = None  # This names the call for which `fill_with_zeros` has run.
        self._may_be_repaired = False  # DeepSpeed's own setters, unlike a change to `.grad`, can end an overflow.
        self._norms: dict[float, dict[str, Tensor]] = {}
        # Tensor parallelism splits some parameters over ranks that share no shards.
        world: Any = dist.group.WORLD
        self._norm_group = self._group if optimizer.model_parallel_group is None else world
        open_channel(self._norm_group)
        step.views = self
        for access in weights_of(weight.parameter for weight in state.weights):
            access.gradients.append(self)
            undo.callback(access.gradients.remove, self)
        undo.callback(self._views.clear)
        patch(undo, optimizer, "optimizer.get_fp32_grad_for_param", self._read_through_deepspeed)
        patch(undo, optimizer, "optimizer.get_local_fp32_grad_for_param", self._read_through_deepspeed)
        patch(undo, optimizer, "optimizer.set_fp32_grad_for_param", self._set_through_deepspeed)
        patch(undo, optimizer, "optimizer.set_local_grad_for_param", self._set_through_deepspeed)
        if hasattr(optimizer, "update_fp32_grad_for_param_vectorized"):
            patch(undo, optimizer, "optimizer.update_fp32_grad_for_param_vectorized", self._update_through_deepspeed)

    # What the guard calls

    def get(self, weight: ShardedParam) -> Tensor | None:
        if not self._is_shown():
            return None
        if weight not in self._keys:
            self._left_out.average_if_one_of_them(weight)
            return None
        if weight in self._assigned:
            return self._assigned[weight]
        if self._step.is_discarding() or not self._has_gradient(weight):
            return None
        return self.view(self._keys[weight], weight, self._shards.dtype(weight), self._device)

    def assign(self, weight: ShardedParam, gradient: Tensor | None) -> bool:
        if not self._is_shown() or weight not in self._keys:
            return False
        key = self._keys[weight]
        if gradient is not None and gradient is self._views.get(key):
            return True
        if gradient is not None and gradient.shape != weight.parameter.ds_shape:
            raise Zero3CkptError(
                f"{weight.name} has the shape {tuple(weight.parameter.ds_shape)}, and cannot take a gradient of the "
                f"shape {tuple(gradient.shape)}. To set this rank's shard, use deepspeed.utils.safe_set_local_grad."
            )
        if gradient is not None and self._step.is_discarding():
            self._step.discard()
        self.let_go(key)
        self._assigned[weight] = gradient
        if gradient is None and weight not in self._reducer.reduced:
            del self._assigned[weight]
        return gradient is not None  # None also goes to the parameter, so that every engine hears of it.

    def fill_with_zeros(self, call: str) -> bool:
        """Does a `zero_grad(set_to_none=False)` after the step's last backward. Returns False at any other time."""
        if not self._is_shown() or self._step.state.contents is not Contents.WHOLE_BATCH or self._step.is_discarding():
            return False
        for weight in self._weights:
            if (gradient := self.get(weight)) is not None:
                gradient.zero_()
        self._zeroing_call = call
        return True

    def _is_shown(self) -> bool:
        """A hook in backward gets autograd's own gradient, which is this rank's alone, as under DDP."""
        is_busy = torch_internals.in_backward() or self._state.is_busy() or self._channel.progress.is_changing()
        return not is_busy and self._step.has_finished_gradients()

    def _has_gradient(self, weight: ShardedParam) -> bool:
        """A module may have been called and left the weight unused, on this rank or on all."""
        if weight in self._reducer.computed or weight not in self._reducer.reduced:
            return weight in self._reducer.computed
        if self._computed_anywhere is None:
            flags = readback.to_python(self.rows(self._group, "computed").amax(0))
            self._computed_anywhere = set(itertools.compress(self._weights, flags))
        return weight in self._computed_anywhere

    # Where the shards are

    def weight_of(self, key: str) -> ShardedParam:
        return self._weights[int(key)]

    def shard(self, key: str, on_host: bool = False) -> Tensor:
        return self._shards.read(self.weight_of(key), on_host)

    def write(self, values: Iterable[tuple[str, Tensor]]) -> None:
        new_values = {self.weight_of(key): shard for key, shard in values}
        removed = [weight for weight in new_values if self._assigned.get(weight, weight) is None]
        had_one = {weight for weight in new_values if weight in self._reducer.reduced}.difference(removed)
        if self._zeroing_call:
            had_one.clear()  # An overflow is gone with the old values.
        self._reducer.expect_assignment(list(new_values))
        self._state.streams.finish_reductions()
        self._shards.write([item for item in new_values.items() if item[0] in had_one], keeps_overflow=True)
        self._shards.write([item for item in new_values.items() if item[0] not in had_one], keeps_overflow=False)
        self._reducer.computed.difference_update(removed)
        self._reducer.reduced.difference_update(removed)
        for known in self._norms.values():
            for weight in new_values:
                known.pop(self._keys[weight], None)

    def serve(self, what: str, *arguments: Any, on_host: bool = False) -> Tensor | None:
        if what == "norms":
            return self._shards.norms(self._weights, arguments[0], on_host)
        if what == "computed":
            return torch.tensor([w in self._computed_here for w in self._weights], dtype=torch.uint8, device="cpu")
        return super().serve(what, *arguments, on_host=on_host)

    def norm(self, key: str, order: float) -> Tensor | None:
        """A loop that asks for one norm asks for all, so the ranks exchange all at once."""
        if order not in self._norms:
            rows = self.rows(self._norm_group, "norms", order)
            norms = torch.linalg.vector_norm(rows, order, dim=0)
            if self._norm_group is not self._group:
                of_own_part = torch.linalg.vector_norm(rows[list(self._channel.ranks)], order, dim=0)
                is_split = [is_model_parallel_parameter(weight.parameter) for weight in self._weights]
                norms = torch.where(torch.tensor(is_split, device=rows.device), norms, of_own_part)
            self._norms[order] = dict(zip(self._keys.values(), norms.to(engines.device()).unbind(), strict=True))
        return self._norms[order].get(key)

    # When they change

    def store_changes(self) -> None:
        """Every rank has to call this."""
        if not (self._views or self._assigned):
            return
        if self._has_removed_all():
            self._assigned.clear()
            self._step.zero_grad("setting every `.grad` to None")
            return
        new_values = self.changes()
        if self.will_be_skipped():  # Changes cannot matter now, and one rank may have made them alone.
            if self._has_zeroed_all(new_values):
                self._step.zero_grad("zeroing every `.grad`")
            self.cleared()
            return
        new_values.update({self._keys[weight]: self._values_of(weight) for weight in self._assigned})
        if self._has_zeroed_all(new_values):
            call = self._zeroing_call = self._zeroing_call or "zeroing every `.grad`"
            if self._step.state.contents is Contents.WHOLE_BATCH:
                self._step.zeroed_by = call
            else:
                new_values.clear()
                self.cleared()
                self._step.zero_grad(call)
        if new_values:
            self.store(new_values)
            self._assigned.clear()
        self._zeroing_call = None

    def will_be_skipped(self) -> bool:
        """Whether the step is certain to find an overflow. See [Note: overflows]."""
        return self._step.overflow is not None and not self._may_be_repaired

    def has_changes(self) -> bool:
        return bool(self._assigned or self.changes())

    def drop_changes_if_they_are(self, version: int, changes: dict[str, Any]) -> bool:
        """Returns whether they were. Every rank has to call this."""
        present = self.changes()
        is_same = present.keys() == changes.keys() and all(present[key] is changes[key] for key in changes)
        if version != self.version or self._assigned or not is_same:
            return False
        for key in changes:
            self.let_go(key)
        return True

    def _has_removed_all(self) -> bool:
        """That is a `zero_grad()`, such as that of a module around the engine, and the same rules hold for it."""
        if not self._assigned or any(gradient is not None for gradient in self._assigned.values()):
            return False
        return not any(self._has_gradient(weight) for weight in self._weights if weight not in self._assigned)

    def _has_zeroed_all(self, new_values: dict[str, Any]) -> bool:
        """That is one too, with `set_to_none=False`."""
        if self._assigned or not new_values or not all(values.is_zeroed for values in new_values.values()):
            return False
        return not any(self._has_gradient(weight) for weight, key in self._keys.items() if key not in new_values)

    @outside_modes
    def _values_of(self, weight: ShardedParam) -> Any:
        gradient: Any = self._assigned[weight]
        if gradient is None:
            return torch.zeros((), device=engines.device()).expand(weight.size)
        is_lazy = isinstance(gradient, ShardedView) and gradient.is_lazy_whole()
        if is_lazy and gradient.source.sharded.group is weight.group:
            return gradient.source.values
        return gradient.to_dense() if type(gradient) is Tensor else gradient.clone()

    def before_backward(self) -> None:
        self.store_changes()
        self._left_out.before_backward()
        if self._stored:
            self.outdate()

    def backward_finished(self) -> None:
        self._computed_here = set(self._reducer.computed)
        self._computed_anywhere = None
        self._norms.clear()
        self._left_out.backward_finished()
        if self._reductions != self._reducer.count:
            self._reductions = self._reducer.count
            self.version += 1

    @outside_modes
    def note_loss(self, loss: Any) -> None:
        if self._shards.is_scaled and isinstance(loss, Tensor):
            self._are_losses_finite.append(loss.detach().isfinite().all())

    @outside_modes
    def find_overflow(self, even_without_a_scale: bool = False) -> Overflow | None:
        if not (self._shards.is_scaled or even_without_a_scale):
            return None
        self._state.streams.finish_reductions()
        has_overflowed = not self._shards.are_finite()
        is_loss_bad = not all(map(readback.to_python, self._are_losses_finite))
        any_has_overflowed, any_loss_is_bad = agree(self._norm_group, has_overflowed, is_loss_bad)
        if not any_has_overflowed:
            return None
        return Overflow.OF_THE_LOSS if any_loss_is_bad else Overflow.OF_THE_SCALE

    def cleared(self) -> None:
        self._are_losses_finite.clear()
        self._may_be_repaired = False
        self._assigned.clear()
        self._zeroing_call = None
        self._norms.clear()
        for key in list(self._views):
            self.let_go(key)
        if self._stored:
            self.outdate()

    def _read_through_deepspeed(self, read: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.store_changes()
        return read(*args, **kwargs)

    def _set_through_deepspeed(self, set_gradient: Callable[..., None], value: Tensor, param: Any) -> None:
        """`safe_set_full_grad` and `safe_set_local_grad` stand for an assignment to `.grad`."""
        self._change_through_deepspeed(partial(set_gradient, value, param), [param])

    def _update_through_deepspeed(self, update: Callable[..., None], function: Any, parameters: list[Any]) -> None:
        self._change_through_deepspeed(partial(update, function, parameters), parameters)

    def _change_through_deepspeed(self, change: Callable[[], None], parameters: list[Any]) -> None:
        self.store_changes()
        if self._stored:
            self.outdate()
        change()
        self._may_be_repaired = True
        self._norms.clear()
        changed = [weight_of(parameter) for parameter in parameters if parameter.requires_grad]
        self._reducer.computed.update(changed)
        self._reducer.reduced.update(changed)


def _uses_muon(weight: ShardedParam) -> bool:
    return getattr(weight.parameter, "use_muon", False)
