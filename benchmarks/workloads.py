"""The jobs that the benchmarks train: real architectures with random weights."""

import math
from dataclasses import dataclass

import peft
import torch
import transformers
from torch import nn


@dataclass(frozen=True)
class Job:
    calls: int  # How often the model is called for one backward. DPO and embedding towers call it twice.
    lora: bool
    checkpointing: bool
    depth: int
    width: int
    tokens: int = 4

    @property
    def label(self) -> str:
        tuning, calls = "LoRA" if self.lora else "full", "once" if self.calls == 1 else "twice"
        return f"{tuning}, called {calls}{', checkpointed' * self.checkpointing}"

    def with_adapters(self, model: nn.Module, targets: list[str]) -> nn.Module:
        if self.lora:
            peft.inject_adapter_in_model(peft.LoraConfig(r=max(1, self.width // 512), target_modules=targets), model)
        return model.train()


@dataclass(frozen=True)
class Llama(Job):
    """It has Llama 3 8B's proportions, which at width 4096 and depth 32 make it that model."""

    vocabulary: int = 256

    def build(self) -> tuple[nn.Module, list[nn.Module]]:
        """Also returns the modules that FSDP2 gathers apart, in the order of their calls."""
        heads = max(4, self.width // 128)
        config = transformers.LlamaConfig(
            vocab_size=self.vocabulary, hidden_size=self.width, intermediate_size=7 * self.width // 2,
            num_hidden_layers=self.depth, num_attention_heads=heads, num_key_value_heads=heads // 4, use_cache=False,
        )  # fmt: skip
        model = transformers.LlamaForCausalLM(config)
        if self.checkpointing:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        targets = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")]
        return self.with_adapters(model, targets), [model.model.embed_tokens, *model.model.layers, model.lm_head]

    def loss(self, model: nn.Module, device: torch.device, dtype: torch.dtype) -> torch.Tensor:
        batches = torch.randint(self.vocabulary, (self.calls, 1, self.tokens), device=device)
        return sum(model(input_ids=tokens).logits.float().pow(2).mean() for tokens in batches)


@dataclass(frozen=True)
class Wan(Job):
    """At width 5120 its blocks are those of Wan-Animate-2, which has 40."""

    def build(self) -> tuple[nn.Module, list[nn.Module]]:
        from wan import WanAnimate2

        sizes = {"dim": self.width, "ffn_dim": 27 * self.width // 10, "num_heads": self.width // 128}
        model = WanAnimate2(self.checkpointing, side=2 * math.isqrt(self.tokens // 2), num_layers=self.depth, **sizes)
        return self.with_adapters(model, ["q", "k", "v", "o", "ffn.0", "ffn.2"]), list(model.dit.blocks)

    def loss(self, model: nn.Module, device: torch.device, dtype: torch.dtype) -> torch.Tensor:
        return model(torch.empty(0, device=device, dtype=dtype))
