"""Prints the blocks that the patch chooses in real architectures. They are built on the meta device, with no weights.

The last column says whether the choice stays the same when the model's `_no_split_modules` is hidden.
"""

import argparse
import sys
from collections.abc import Callable
from functools import partial

import diffusers
import peft
import torch
import transformers
from torch import nn

from zero3_ckpt._core.blocks import describe_blocks, find_blocks

TRANSFORMERS = [
    *("llama", "gpt2", "gemma3_text", "mamba", "bert", "xlm-roberta", "modernbert", "albert", "t5", "mt5"),
    *("mixtral", "qwen3_moe", "deepseek_v3", "jamba", "switch_transformers"),
    *("clip", "siglip", "llava", "qwen2_5_vl", "whisper", "wav2vec2"),
    *("vit", "swin", "convnext", "resnet"),
]
DIFFUSERS = [
    "UNet2DConditionModel",
    "UNetSpatioTemporalConditionModel",
    "ControlNetModel",
    "AutoencoderKLWan",
    "SD3Transformer2DModel",
    "FluxTransformer2DModel",
    "WanTransformer3DModel",
    "HunyuanVideoTransformer3DModel",
]


def from_transformers(model_type: str) -> nn.Module:
    return transformers.AutoModel.from_config(transformers.AutoConfig.for_model(model_type))


def with_lora(model_type: str) -> nn.Module:
    return peft.get_peft_model(from_transformers(model_type), peft.LoraConfig(target_modules="all-linear"))


def two_towers(model_type: str) -> nn.Module:
    return nn.ModuleList([from_transformers(model_type), from_transformers(model_type)])


MODELS: dict[str, Callable[[], nn.Module]] = {
    **{name: partial(from_transformers, name) for name in TRANSFORMERS},
    **{name: getattr(diffusers, name) for name in DIFFUSERS},
    **{f"{name}+lora": partial(with_lora, name) for name in ("llama", "t5", "clip")},
    **{f"{name}+{name}": partial(two_towers, name) for name in ("bert", "mt5")},
}


def size_of(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def row(name: str) -> str:
    with torch.device("meta"):
        model = MODELS[name]()
    for parameter in model.parameters():
        parameter.ds_numel = parameter.numel()
    blocks, layer_size = find_blocks(model, sys.maxsize)
    for module in model.modules():
        module._no_split_modules = None
    is_same = set(find_blocks(model, sys.maxsize)[0]) == set(blocks)
    sizes = (size_of(model), layer_size, max(map(size_of, blocks), default=0))
    cells = [name, *(f"{size / 1e6:.1f}" for size in sizes), describe_blocks(blocks), "same" if is_same else "differs"]
    return f"| {' | '.join(cells)} |"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS), metavar="NAME")
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()
    print("| Model | Million parameters | In a layer | In the largest block | Blocks | Undeclared |")
    print("|---|--:|--:|--:|---|---|")
    for name in arguments.models:
        print(row(name), flush=True)
