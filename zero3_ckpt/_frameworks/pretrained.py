"""Lets one rank load a transformers model alone, as a script's validation on the main process does.

Once transformers knows of a ZeRO-3 config, it builds each model under `zero.Init`, which needs all ranks. So a load
first asks for them. If they have gone on to something else, this rank gets an ordinary, whole model.
"""

import functools
import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from zero3_ckpt._access import peers
from zero3_ckpt._channel.channel import channel_of_all_ranks
from zero3_ckpt._patches import patch_item

MODULE = "transformers.modeling_utils"
CLASS = "PreTrainedModel"
RELEASES = "4.49 to 5.27"
# Each name in that module, with the parameters that it has to have.
EXPECTED: dict[str, list[str]] = {
    "PreTrainedModel.from_pretrained.__func__": [],
    "is_deepspeed_zero3_enabled": [],
}
LOSS = "from_pretrained hangs unless all ranks call it, as on stock DeepSpeed"


def wrap(undo: ExitStack, module: Any) -> None:
    load = _alone_if_need_be(module.PreTrainedModel.from_pretrained.__func__, module.is_deepspeed_zero3_enabled)
    patch_item(undo, module.PreTrainedModel, "PreTrainedModel.from_pretrained", classmethod(load))


def _alone_if_need_be(from_pretrained: Callable[..., Any], uses_zero3: Callable[[], bool]) -> Callable[..., Any]:
    @functools.wraps(from_pretrained)
    def load(cls: type, /, *args: Any, **kwargs: Any) -> Any:
        with ExitStack() as undo:
            if uses_zero3() and _is_alone(cls):
                integration = sys.modules["transformers.integrations.deepspeed"]
                patch_item(undo, integration, "transformers._hf_deepspeed_config_weak_ref", None)
            return from_pretrained(cls, *args, **kwargs)

    return load


def _is_alone(cls: type) -> bool:
    channel = channel_of_all_ranks()
    if channel is None or not channel.has_others or not peers.runs_the_model(channel):
        return False
    if not channel.context.states and channel.context.is_current():
        return False  # Without a patched engine, the ranks are still setting up, and may be far apart.
    outcome = peers.try_to_meet(channel, f"load a pretrained {cls.__name__}")
    return not (outcome.has_met() or outcome.has_lost_contact)
