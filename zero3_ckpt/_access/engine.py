"""Guards a patched engine's parameters. The wrappers of the engine's methods call this."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from zero3_ckpt._access import guard, peers, process
from zero3_ckpt._access.weight import channels_of, weights_of
from zero3_ckpt._channel.channel import Channel, channel_of
from zero3_ckpt._compat import engines, module_tree
from zero3_ckpt._core.state import ModelState
from zero3_ckpt._core.streams import Streams
from zero3_ckpt._model.scope import Code, is_deepspeed, scope
from zero3_ckpt._patches import patch

_EVERY_RANK = (
    "Each rank holds its own shards, so call engine.save_checkpoint, save_16bit_model or load_checkpoint on every "
    "rank, and not under `if rank == 0`. The same goes for accelerate's save_state and get_state_dict, and for a "
    "trainer's save."
)


@contextmanager
def building_an_engine(model: nn.Module | None, arguments: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """An engine's constructor sees the parameters as on stock, and moves their shards. Yields its keyword arguments."""
    channels = [] if model is None else channels_of(weights_of(module_tree.parameters(model)))
    for channel in channels:
        channel.progress.note_event()
    with peers.changing_shards(channels), scope(Code.DEEPSPEED):
        yield _with_users_view(arguments, channels) if channels else arguments


def _with_users_view(arguments: dict[str, Any], channels: list[Channel]) -> dict[str, Any]:
    """An optimizer's factory and a generator of parameters run the user's code, before any shard has moved."""

    @contextmanager
    def as_user() -> Iterator[None]:
        with ExitStack() as undo, scope(Code.USER):
            for channel in channels:
                undo.enter_context(channel.progress.pausing_change())
            yield

    def listed_on_first_use(parameters: Iterator[Any]) -> Iterator[Any]:
        with as_user():
            listed = list(parameters)
        yield from listed

    arguments = dict(arguments)
    if isinstance(parameters := arguments.get("model_parameters"), Iterator):
        arguments["model_parameters"] = listed_on_first_use(parameters)
    for group in parameters if isinstance(parameters, list | tuple) else ():
        if isinstance(group, dict) and isinstance(group.get("params"), Iterator):
            group["params"] = listed_on_first_use(group["params"])
    if callable(optimizer := arguments.get("optimizer")) and not isinstance(optimizer, Optimizer):
        arguments["optimizer"] = as_user()(optimizer)
    return arguments


def unguard(model: nn.Module) -> None:
    """Call this when a stock engine has taken the model."""
    for weight in weights_of(module_tree.as_deepspeed_sees(model)):
        guard.unguard(weight.parameter)


def _save_own_weights(
    module: nn.Module, save: Callable[..., None], destination: dict[str, Any], prefix: str, keep_vars: bool
) -> None:
    """`detach` lets other threads run, and one may release or step a weight meanwhile. `.data` lets none run."""
    save(destination, prefix, keep_vars)
    for name, parameter in module._parameters.items():
        saved = destination.get(prefix + name)
        if parameter is None or type(saved) is not Tensor or is_deepspeed():
            continue
        if saved.shape != getattr(parameter, "ds_shape", saved.shape):
            destination[prefix + name] = parameter.data


def _as_on_stock(flatten: Callable[[], None]) -> None:
    """`flatten_parameters` returns early for empty weights. With lazy views it would gather each in every forward."""
    with scope(Code.DEEPSPEED):
        flatten()


class GuardedEngine:
    """The guarded parameters of one engine, and the ranks that share them."""

    def __init__(self, undo: ExitStack, engine: engines.Engine, state: ModelState) -> None:
        process.keep_patches()
        self._sharded = state.weights
        self._weights = [guard.guard(weight.parameter) for weight in state.weights]
        self._sets_of_ranks = [channel.ranks for channel in channels_of(self._weights)]
        state.prefetcher.cache.all_ranks_come = self._all_ranks_check_the_cache
        for module in filter(module_tree.own_parameters, module_tree.modules(state.model)):
            patch(undo, module, "module._save_to_state_dict", partial(_save_own_weights, module))
            if isinstance(module, nn.RNNBase):
                patch(undo, module, "rnn.flatten_parameters", _as_on_stock)
        if engines.dtype_in_config(engine) is not None:
            for weight in self._weights:
                weight.dtype_fixed_by.add(self)
                undo.callback(weight.dtype_fixed_by.remove, self)
        with self.changing_shards():
            state.streams.synchronize()  # DeepSpeed has just moved the shards into its flat buffers.

    def all_ranks_come_to(self, topic: str, remedy: str = _EVERY_RANK) -> None:
        """Call this before a save, which would hang alone, and a load, which changes what a slower rank may read."""
        for ranks in self._sets_of_ranks:
            peers.insist(channel_of(ranks), topic, remedy, also_on_stock=True)

    def do_all_ranks_come_to(self, topic: str, also_on_stock: bool = False) -> bool:
        return all(
            peers.try_to_meet(channel_of(ranks), topic, also_on_stock).has_met() for ranks in self._sets_of_ranks
        )

    @contextmanager
    def changing_shards(self, has_begun: bool = True) -> Iterator[None]:
        """Surrounds DeepSpeed's load, and its step, which calls `change_begins` once all ranks have agreed to it."""
        with peers.changing_shards(map(channel_of, self._sets_of_ranks), has_begun), scope(Code.DEEPSPEED):
            yield
            self.restore_casts()
        for weight in guard.addressed.intersection(self._weights) if guard.addressed else ():
            guard.addressed.discard(weight)
            weight.addressed_view = None

    def change_begins(self) -> None:
        for ranks in self._sets_of_ranks:
            channel_of(ranks).progress.has_begun_change = True

    def restore_casts(self) -> None:
        """The optimizer has pointed the trained shards at its flat buffers. See [Note: casts]."""
        if cast := [weight for weight in self._sharded if weight.casts.lasting is not None]:
            for weight in cast:
                weight.casts.restore(weight.optimizers())
            Streams().synchronize()

    def _all_ranks_check_the_cache(self, purpose: str) -> bool:
        return self.do_all_ranks_come_to(f"check what it has kept of a model, and to {purpose} that")
