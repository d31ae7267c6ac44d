"""Guards a patched engine's parameters, and lets the engine's own methods see them as on stock."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from zero3_ckpt._access import guard, process
from zero3_ckpt._access.meetings import CALL
from zero3_ckpt._access.weight import WeightAccess, changing_shards
from zero3_ckpt._compat import engines
from zero3_ckpt._core.param import set_idle_classes
from zero3_ckpt._core.state import ModelState
from zero3_ckpt._core.streams import Streams
from zero3_ckpt._errors import RankMismatchError
from zero3_ckpt._patching.patches import patch

_LONE_SAVE = (
    "This rank began to save, and another rank did not. Each rank holds its own shards, so call "
    "engine.save_checkpoint or save_16bit_model on every rank, and not under `if rank == 0`. The same goes for "
    "accelerate's save_state and get_state_dict, and for a trainer's save."
)


class GuardedEngine:
    """Owns the wrappers round one engine's methods. `attach` makes it last, so that they are the outermost."""

    def __init__(self, undo: ExitStack, engine: engines.Engine, state: ModelState) -> None:
        process.keep_patches()
        weights = state.weights
        self._sharded = weights
        self._is_unguarded = False
        self._ranks_call_alike = state.collectives.ranks_call_alike
        guarded = [guard.guard(weight.parameter) for weight in weights]
        self._weights = set(guarded)
        self._plain_classes = [weight.plain_class for weight in weights]
        self._guarded_classes = [weight.idle_class for weight in weights]
        # These have one weight for each set of ranks.
        self._one_of_each: list[WeightAccess] = list({weight.peers: weight for weight in guarded}.values())
        state.prefetcher.cache.all_ranks_come = self._all_ranks_check_the_cache
        if engines.dtype_in_config(engine) is not None:
            for weight in guarded:
                weight.dtype_fixed_by.add(self)
                undo.callback(weight.dtype_fixed_by.remove, self)
        with changing_shards(self._one_of_each):
            self._restore_casts()  # DeepSpeed has just moved the shards into its flat buffers.
        patch(undo, engine, "engine.save_checkpoint", partial(self._save, "a checkpoint"))
        patch(undo, engine, "engine.load_checkpoint", self._load)
        patch(undo, engine, "engine.module_state_dict", self._run)
        patch(undo, engine, "engine.load_module_state_dict", self._run)
        patch(undo, engine, "engine._zero3_consolidated_16bit_state_dict", partial(self._save, "whole weights"))
        if (optimizer := engines.optimizer_of(engine)) is not None:
            patch(undo, engine, "engine.backward", self._backward)
            patch(undo, engine, "engine.step", self._step)
            patch(undo, optimizer, "optimizer.step", self._change)
            patch(undo, optimizer, "optimizer.offload_states", self._run)
            patch(undo, optimizer, "optimizer.reload_states", self._reload)

    def _all_ranks_check_the_cache(self, purpose: str) -> bool:
        topic = f"{CALL} for a check of the cache, to {purpose} a model"
        return all(weight.peers.all_come_to(topic) for weight in self._one_of_each)

    def _backward(self, backward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self._unguarded():
            for weight in guard.recently_used:
                if not weight.is_unpatched:
                    guard.guard(weight.parameter)
            return backward(*args, **kwargs)

    def _step(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        for weight in self._weights.intersection(guard.recently_used):
            guard.recently_used.discard(weight)
            weight.addressed_view = None
        with self._unguarded():
            return step(*args, **kwargs)

    @contextmanager
    def _unguarded(self) -> Iterator[None]:
        """Backward and the step look at each parameter many times, and would pay for its guard each time."""
        if self._is_unguarded:
            yield
            return
        self._is_unguarded = True
        set_idle_classes(self._sharded, self._plain_classes)
        try:
            yield
        finally:
            set_idle_classes(self._sharded, self._guarded_classes)
            self._is_unguarded = False

    def _run(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with guard.as_on_stock():
            return method(*args, **kwargs)

    def _change(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with changing_shards(self._one_of_each), guard.as_on_stock():
            result = method(*args, **kwargs)
            self._restore_casts()
        return result

    def _reload(self, reload: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = self._run(reload, *args, **kwargs)
        self._restore_casts()
        return result

    def _restore_casts(self) -> None:
        """The optimizer has pointed the trained shards at its flat buffers. See [Note: casts]."""
        if cast := [weight for weight in self._sharded if weight.cast_to is not None]:
            for weight in cast:
                weight.restore_cast()
            Streams().synchronize()

    def _save(self, what: str, save: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Uneven ranks announce each collective, and so notice by themselves that one of them is alone."""
        if self._ranks_call_alike and not all(weight.peers.all_come_to_save(what) for weight in self._one_of_each):
            raise RankMismatchError(_LONE_SAVE)
        try:
            return self._run(save, *args, **kwargs)
        except RankMismatchError as error:
            raise RankMismatchError(f"{_LONE_SAVE} {error}") from error

    def _load(self, load: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Loading starts with no collective, so it would change shards that a slower rank is still reading."""
        for weight in self._one_of_each:
            weight.serve_uneven_ranks()
            if not weight.peers.all_come_to("load a checkpoint"):
                raise RankMismatchError(
                    "This rank began to load a checkpoint alone. Call each load, and each save, on every rank."
                )
        return self._change(load, *args, **kwargs)
