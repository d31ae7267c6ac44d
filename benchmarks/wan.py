"""DiffSynth's real Wan-Animate-2 transformer, made to run on CPU. Install it with `pip install --no-deps diffsynth`."""

import importlib
import importlib.util
import sys
import types
from pathlib import Path

import torch
from torch import nn


def _import_model_file() -> types.ModuleType:
    """Skips the packages' own `__init__` files, which import a model hub client, video codecs and torchvision."""
    root = Path(importlib.util.find_spec("diffsynth").submodule_search_locations[0])
    for name in ("diffsynth", "diffsynth.core", "diffsynth.models"):
        package = types.ModuleType(name)
        package.__path__, package.__spec__ = [str(root.parent / name.replace(".", "/"))], None
        sys.modules.setdefault(name, package)
    return importlib.import_module("diffsynth.models.wan_animate_2_dit")


dit = _import_model_file()
_attention = dit.attention_forward


def _dense_attention(*tensors, use_flex=False, attn_mask=None, score_mod=None, **patterns):
    """Flex attention has no backward on CPU."""
    return _attention(*tensors, compatibility_mode=True, **patterns)


dit.attention_forward = _dense_attention
dit.WanAnimate2Transformer.create_mask = lambda *_: None


class WanAnimate2(nn.Module):
    """Computes a loss on a random video of two frames. Each block serves the reference and then the video."""

    def __init__(self, checkpointing: bool, side: int = 4, **sizes: object) -> None:
        super().__init__()
        self.checkpointing, self.side = checkpointing, side
        self.dit = dit.WanAnimate2Transformer(text_len=4, **sizes)

    def forward(self, like: torch.Tensor, *_: torch.Tensor) -> torch.Tensor:
        def noise(*shape: int) -> torch.Tensor:
            return torch.randn(shape, device=like.device).to(like.dtype)

        def branch(frames: int, suffix: str) -> dict[str, object]:
            size = (frames, self.side, self.side)
            inputs = {"x": [noise(16, *size)], "y": [noise(20, *size)], "seq_len": frames * self.side**2 // 4}
            inputs |= {"context": [noise(3, self.dit.text_dim)], "clip_fea": noise(1, 2, 1280)}
            return {name + suffix: value for name, value in inputs.items()}

        (video,) = self.dit.forward_origin(
            **branch(2, ""), **branch(1, "_ref"), t=noise(1), origin_len=1, origin_area=(8 * self.side,) * 2,
            use_gradient_checkpointing=self.checkpointing,
        )  # fmt: skip
        return video.pow(2).mean()
