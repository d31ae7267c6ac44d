"""Mends diffusers' `EMAModel`, which uses DeepSpeed under ZeRO-3 but imports it only if the config came first."""

from contextlib import ExitStack
from typing import Any

import deepspeed

from zero3_ckpt._patches import patch_item

MODULE = "diffusers.training_utils"
CLASS = "EMAModel"
RELEASES = LOSS = ""
EXPECTED: dict[str, list[str]] = {}  # An unused import harms no release.


def wrap(undo: ExitStack, module: Any) -> None:
    patch_item(undo, module, "training_utils.deepspeed", deepspeed)
