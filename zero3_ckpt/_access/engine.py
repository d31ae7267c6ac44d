"""Guards a patched engine's parameters. The wrappers of the engine's methods call this."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn
from torch.optim import Optimizer

from zero3_ckpt._access import guard, peers, process
from zero3_ckpt._access.weight import channels_of, weights_of
from zero3_ckpt._channel.channel import channel_of
from zero3_ckpt._compat import engines, module_tree
from zero3_ckpt._core.state import ModelState
from zero3_ckpt._core.streams import Streams
from zero3_ckpt._model.scope import Code, outside_deepspeed, scope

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
        yield _with_true_shapes(arguments) if channels else arguments


def _with_true_shapes(arguments: dict[str, Any]) -> dict[str, Any]:
    """Two of them may run the user's code inside the constructor, which often chooses parameters by their shapes."""

    def listed_on_first_use(parameters: Iterator[Any]) -> Iterator[Any]:
        with outside_deepspeed():
            listed = list(parameters)
        yield from listed

    arguments = dict(arguments)
    if isinstance(parameters := arguments.get("model_parameters"), Iterator):
        arguments["model_parameters"] = listed_on_first_use(parameters)
    if callable(optimizer := arguments.get("optimizer")) and not isinstance(optimizer, Optimizer):
        arguments["optimizer"] = outside_deepspeed()(optimizer)
    return arguments


def unguard(model: nn.Module) -> None:
    """Call this when a stock engine has taken the model."""
    for weight in weights_of(module_tree.as_deepspeed_sees(model)):
        guard.unguard(weight.parameter)


class GuardedEngine:
    """The guarded parameters of one engine, and the ranks that share them."""

    def __init__(self, undo: ExitStack, engine: engines.Engine, state: ModelState) -> None:
        process.keep_patches()
        self._sharded = state.weights
        self._weights = [guard.guard(weight.parameter) for weight in state.weights]
        self._sets_of_ranks = [channel.ranks for channel in channels_of(self._weights)]
        state.prefetcher.cache.all_ranks_come = self._all_ranks_check_the_cache
        if engines.dtype_in_config(engine) is not None:
            for weight in self._weights:
                weight.dtype_fixed_by.add(self)
                undo.callback(weight.dtype_fixed_by.remove, self)
        with self.changing_shards():
            state.streams.synchronize()  # DeepSpeed has just moved the shards into its flat buffers.

    def all_ranks_come_to(self, topic: str) -> None:
        """Call this before a save, which would hang alone, and a load, which changes what a slower rank may read."""
        for ranks in self._sets_of_ranks:
            peers.insist(channel_of(ranks), topic, _EVERY_RANK, also_on_stock=True)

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
        topic = f"check what it has kept of a model, and to {purpose} that"
        return all(peers.try_to_meet(channel_of(ranks), topic).has_met() for ranks in self._sets_of_ranks)
