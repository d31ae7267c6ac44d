"""Makes the methods that the user's code calls on its own optimizer do what they do under DDP."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from types import MethodType
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from zero3_ckpt._access.engine import GuardedEngine
from zero3_ckpt._compat import engines
from zero3_ckpt._core.param import ShardedParam
from zero3_ckpt._core.placement import Placement
from zero3_ckpt._core.state import ModelState
from zero3_ckpt._core.streams import Streams
from zero3_ckpt._errors import Zero3CkptError
from zero3_ckpt._optimizer.members import optimizers_in
from zero3_ckpt._optimizer.state import OptimizerState
from zero3_ckpt._patches import patch, patch_item


class StepMethod:
    """Stands in for the optimizer's `step`. A direct call only tells `on_direct_call`, since the engine steps."""

    def __init__(self, undo: ExitStack, engine: engines.Engine, on_direct_call: Callable[[], None]) -> None:
        self._zero = engine.optimizer
        optimizer = self._optimizer = engine.basic_optimizer
        original = optimizer.step
        self._is_open = False
        self._waiting: list[Callable[[], Any]] = []

        @functools.wraps(original)
        def step(_: Any, *args: Any, **kwargs: Any) -> Any:
            if self._is_open:
                return original(*args, **kwargs)
            closure = kwargs.get("closure", args[0] if args else None)
            loss = closure() if callable(closure) else None
            if self._waiting:
                self._take_past_wrappers(self._waiting.pop())
            else:
                on_direct_call()
            return loss

        self._method = MethodType(step, optimizer)  # A scheduler that is made later expects a method.
        patch_item(undo, optimizer, "client_optimizer.step", self._method)
        undo.callback(setattr, self, "_is_open", True)  # Such a scheduler keeps the method after the engine's end.

    def take(self, take_step: Callable[[], Any]) -> Any:
        """Code that has wrapped `step` since `initialize` runs around the engine's step, and so sees whole tensors."""
        if vars(self._optimizer).get("step") is self._method:
            return self._take(take_step)
        self._waiting = [take_step]
        try:
            self._optimizer.step()
            if self._waiting:
                self._zero.zero_grad()  # The wrapper has dropped this batch.
        finally:
            self._waiting = []

    @torch.compiler.disable  # The wrapper may be torch.compile itself.
    def _take_past_wrappers(self, take_step: Callable[[], Any]) -> None:
        wrapper = self._optimizer.step
        self._optimizer.step = self._method
        try:
            self._take(take_step)
        finally:
            self._optimizer.step = wrapper

    def _take(self, take_step: Callable[[], Any]) -> Any:
        self._is_open = True
        try:
            return take_step()
        finally:
            self._is_open = False


class OtherMethods:
    """`state_dict`, `load_state_dict`, and the `eval` and `train` of schedule-free optimizers."""

    def __init__(
        self, undo: ExitStack, engine: engines.Engine, model: ModelState, state: OptimizerState, guarded: GuardedEngine
    ) -> None:
        self._engine = engine
        self._model = model
        self._state = state
        self._guarded = guarded
        self._mode: str | None = None  # The one of `eval` and `train` that was called last.
        self._loading: dict[int, dict[str, Any]] = {}
        optimizer = engine.basic_optimizer
        for inner in optimizers_in(optimizer):
            if hasattr(inner, "_optimizer_state_dict_pre_hooks"):  # Some wrappers skip torch's constructor.
                undo.callback(inner.register_state_dict_pre_hook(self._refuse_a_part).remove)
                undo.callback(inner.register_load_state_dict_pre_hook(self._load_begins).remove)
                undo.callback(inner.register_load_state_dict_post_hook(self._restore_precision).remove)
        zero = engine.optimizer
        differs_from_masters = zero.offload_optimizer or zero.dtype != zero.fp32_partitioned_groups_flat[0].dtype
        if differs_from_masters and all(callable(getattr(type(optimizer), name, None)) for name in ("eval", "train")):
            patch(undo, optimizer, "client_optimizer.eval", functools.partial(self._switch, "eval"))
            patch(undo, optimizer, "client_optimizer.train", functools.partial(self._switch, "train"))

    def _refuse_a_part(self, optimizer: Optimizer) -> None:
        if self._state.shows_only_a_part():
            raise Zero3CkptError(
                f"This rank has the state of {type(optimizer).__name__} only for the tensors that it owns, so its "
                "state_dict() would lack the others. Save with engine.save_checkpoint on every rank, or set "
                "ZERO3_CKPT_PLACEMENT=replicas, with which each rank holds all of it."
            )

    def _load_begins(self, optimizer: Optimizer, state_dict: dict[str, Any]) -> None:
        self._loading[id(optimizer)] = state_dict
        self._mode = None

    def _restore_precision(self, optimizer: Optimizer) -> None:
        """torch has rounded each state to its parameter's 16 bits, although it belongs to a float32 master."""
        state_dict = self._loading.pop(id(optimizer))
        for saved_group, group in zip(state_dict["param_groups"], optimizer.param_groups, strict=True):
            for index, parameter in zip(saved_group["params"], group["params"], strict=True):
                state = optimizer.state.get(parameter, {})
                for name, saved in state_dict["state"].get(index, {}).items():
                    loaded = state.get(name)
                    if isinstance(saved, Tensor) and isinstance(loaded, Tensor) and loaded.itemsize < saved.itemsize:
                        state[name] = saved.clone()

    def _switch(self, mode: str, method: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """These mix weights with states, so they get the masters. Trainer calls `train` in every step."""
        is_repeated = mode == self._mode and not (args or kwargs)
        if is_repeated or self._state.placement is Placement.FLAT or self._state.is_hidden:
            method(*args, **kwargs)
            return
        self._guarded.all_ranks_come_to(
            f"call its optimizer's {mode}()", "It changes weights, so call it on all ranks."
        )
        self._mode = None
        self._change_masters(functools.partial(method, *args, **kwargs))
        self._mode = None if args or kwargs else mode

    def _change_masters(self, change: Callable[[], None]) -> None:
        zero, state = self._engine.optimizer, self._state
        with state.changing(), self._guarded.changing_shards():
            engines.offload_of(self._engine).partition_all_parameters()  # type: ignore[union-attr]
            assert self._model.shard_writes is not None
            self._model.shard_writes.update_masters()
            state.mover().lend(zero.fp32_partitioned_groups_flat, {}, change)
            for sub_group in range(len(zero.fp16_groups)):
                zero._reassign_or_swap_out_partitioned_parameters(sub_group)
            ShardedParam.stepped([member.weight for member in state.members])
            Streams().synchronize()
            self._model.masters_copied_to_shards()
