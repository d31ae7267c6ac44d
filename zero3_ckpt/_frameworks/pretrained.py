"""Lets one rank load a transformers model or generate alone, as a script's validation on the main process does.

Once transformers knows of a ZeRO-3 config, it builds each model under `zero.Init`, and has the ranks agree on
each generated token. Both need all ranks, so this asks for them first. If they have gone on to something else, this
rank does as it would without that config.
"""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from importlib import import_module
from typing import Any

from zero3_ckpt._access import peers
from zero3_ckpt._channel.channel import channel_of_all_ranks
from zero3_ckpt._patches import patch, patch_item

MODULE = "transformers.modeling_utils"
CLASS = "PreTrainedModel"
RELEASES = "4.49 to 5.27"
# Each name in that module, with the parameters that it has to have.
EXPECTED: dict[str, list[str]] = {
    "PreTrainedModel.from_pretrained.__func__": [],
    "PreTrainedModel._from_config.__func__": [],
    "is_deepspeed_zero3_enabled": [],
}
LOSS = "from_pretrained and generate hang unless all ranks call them, as on stock DeepSpeed"


def wrap(undo: ExitStack, module: Any) -> None:
    base, uses_zero3 = module.PreTrainedModel, module.is_deepspeed_zero3_enabled
    patch_item(undo, base, "PreTrainedModel.from_pretrained", _alone_if_need_be(base.from_pretrained, uses_zero3))
    patch_item(undo, base, "PreTrainedModel._from_config", _alone_if_need_be(base._from_config, uses_zero3))
    generate = functools.partial(_generate, uses_zero3)
    patch(undo, import_module("transformers.generation.utils").GenerationMixin, "GenerationMixin.generate", generate)


def _generate(
    uses_zero3: Callable[[], bool], generate: Callable[..., Any], _: Any, /, *args: Any, **kwargs: Any
) -> Any:
    is_default = kwargs.get("synced_gpus") is None and len(args) <= 5  # It is the sixth argument.
    if is_default and uses_zero3() and _is_alone("generate"):
        kwargs["synced_gpus"] = False
    return generate(*args, **kwargs)


def _alone_if_need_be(class_method: Any, uses_zero3: Callable[[], bool]) -> Any:
    @functools.wraps(class_method.__func__)
    def load(cls: type, /, *args: Any, **kwargs: Any) -> Any:
        with ExitStack() as undo:
            if uses_zero3() and _is_alone(f"make a {cls.__name__}"):
                integration = import_module("transformers.integrations.deepspeed")
                patch_item(undo, integration, "transformers._hf_deepspeed_config_weak_ref", None)
            return class_method.__func__(cls, *args, **kwargs)

    return classmethod(load)


def _is_alone(topic: str) -> bool:
    channel = channel_of_all_ranks()
    if channel is None or not channel.has_others or not peers.runs_the_model(channel):
        return False
    outcome = peers.try_to_meet(channel, topic, also_on_stock=True)
    is_alone = not (outcome.has_met() or outcome.has_lost_contact or outcome.has_timed_out)
    channel.progress.may_be_alone |= is_alone
    return is_alone
