"""Small seeded copies of diffusers' denoisers, each called for a preferred and a rejected sample."""

import functools

import diffusers
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.support.libraries import LAYERS, lora

HEADS = {"num_attention_heads": 2, "attention_head_dim": 12}


def wan(noise):
    if noise is None:
        return diffusers.WanTransformer3DModel(
            **HEADS, num_layers=LAYERS, in_channels=2, out_channels=2, text_dim=8, freq_dim=8, ffn_dim=48,
            rope_max_seq_len=8,
        )  # fmt: skip
    return {"hidden_states": noise(2, 2, 2, 4, 4), "encoder_hidden_states": noise(2, 3, 8)}


def flux(noise):
    if noise is None:
        return diffusers.FluxTransformer2DModel(
            **HEADS, num_layers=LAYERS // 2, num_single_layers=LAYERS // 2, in_channels=4, joint_attention_dim=8,
            pooled_projection_dim=8, axes_dims_rope=(4, 4, 4),
        )  # fmt: skip
    conditions = {"encoder_hidden_states": noise(2, 3, 8), "pooled_projections": noise(2, 8)}
    return {"hidden_states": noise(2, 4, 4), "img_ids": noise(4, 3), "txt_ids": noise(3, 3), **conditions}


def sd3(noise):
    if noise is None:
        return diffusers.SD3Transformer2DModel(
            **HEADS, num_layers=LAYERS, sample_size=4, in_channels=2, out_channels=2, joint_attention_dim=8,
            caption_projection_dim=24, pooled_projection_dim=8, pos_embed_max_size=4,
        )  # fmt: skip
    return {
        "hidden_states": noise(2, 2, 4, 4),
        "encoder_hidden_states": noise(2, 3, 8),
        "pooled_projections": noise(2, 8),
    }


def unet(noise):
    if noise is None:
        return diffusers.UNet2DConditionModel(
            block_out_channels=(4, 8, 16, 16), norm_num_groups=1, attention_head_dim=2, cross_attention_dim=8
        )
    return {"sample": noise(2, 4, 8, 8), "encoder_hidden_states": noise(2, 3, 8)}


class Denoiser(nn.Module):
    def __init__(self, family, use_lora, mode):
        super().__init__()
        torch.manual_seed(0)
        self.family, self.transformer = family, family(None)
        if use_lora:
            self.transformer.requires_grad_(False).add_adapter(lora("to_q", "to_k", "to_v"))
        if mode != "off":
            self.transformer.enable_gradient_checkpointing(
                functools.partial(checkpoint, use_reentrant=mode == "reentrant")
            )

    def loss(self, device):
        inputs = self.family(lambda *shape: torch.randn(shape, device=device))
        next(iter(inputs.values())).requires_grad_()  # Reentrant checkpoints need one such input.
        return self.transformer(**inputs, timestep=torch.ones(2, device=device)).sample.pow(2).mean()

    def forward(self, a, b):
        return self.loss(a.device) - 0.5 * self.loss(a.device)
