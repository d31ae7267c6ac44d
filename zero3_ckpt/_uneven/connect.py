"""Connects an engine to the other ranks' engines, for `ZERO3_CKPT_UNEVEN_RANKS=1`."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from zero3_ckpt._channel.channel import open_channel
from zero3_ckpt._compat import engines
from zero3_ckpt._core.hpz.nodes import can_take_over
from zero3_ckpt._core.param import weights_in
from zero3_ckpt._core.state import ModelState
from zero3_ckpt._errors import Zero3CkptError
from zero3_ckpt._patches import patch
from zero3_ckpt._switches import UNEVEN_RANKS
from zero3_ckpt._uneven.collectives import NegotiatedCollectives
from zero3_ckpt._uneven.negotiation import Negotiation

_negotiations: dict[tuple[int, ...], Negotiation] = {}


def connect(engine: engines.Engine) -> Callable[..., NegotiatedCollectives]:
    """Raises, with the engine untouched, unless it can train uneven ranks and all ranks have asked for that."""
    parameter = engines.first_sharded(engine.module)
    has_hpz = parameter.ds_zero_param_process_group is not None
    has_stock_hpz = has_hpz and not can_take_over(weights_in(engine.module), engines.may_quantize(engine))
    if has_stock_hpz or parameter.nvme_swapper is not None:
        raise Zero3CkptError(
            f"{UNEVEN_RANKS}=1 does not work with parameters on NVMe, or with hpZ where weights are quantized, "
            "autocast by DeepSpeed or sharded over some of the ranks. What a rank has at hand there depends on the "
            "modules that it called. Offload to the CPU, or remove zero_hpz_partition_size."
        )
    channel = open_channel(engines.process_group(engine))
    known = _negotiations.get(channel.ranks)
    if known is None or known.channel is not channel or known.failure is not None:
        _negotiations[channel.ranks] = Negotiation(channel)
    return partial(NegotiatedCollectives, _negotiations[channel.ranks])


def set_timeout(ranks: tuple[int, ...], seconds: float) -> None:
    _negotiations[ranks].set_timeout(seconds)


def serve_after_generation(undo: ExitStack, state: ModelState) -> None:
    """A rank whose sequences end early has to serve the others until theirs have ended too."""
    collectives = state.collectives
    if not isinstance(collectives, NegotiatedCollectives) or not callable(getattr(type(state.model), "generate", None)):
        return

    def generate(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        calls_before = collectives.calls_ended
        result = original(*args, **kwargs)
        if collectives.calls_ended > calls_before:  # With ZeRO's hooks off, generation needs no other rank.
            collectives.loop_ended()
        return result

    patch(undo, state.model, "model.generate", generate)
