"""Trains a small LLaVA on batches of which only some have an image, with no dummy image for the others.

SCRIPT=examples/mixed_batches.py zero3-ckpt run --uneven-ranks launch/deepspeed.sh
"""

import deepspeed
import torch
import transformers

import zero3_ckpt.patch  # noqa: F401

VOCABULARY, IMAGE_TOKEN = 32, 3


def small_llava() -> transformers.LlavaForConditionalGeneration:
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 3, "num_attention_heads": 2}
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(**sizes, image_size=4, patch_size=4),
        text_config=transformers.LlamaConfig(**sizes, vocab_size=VOCABULARY, initializer_range=0.1),
        image_token_index=IMAGE_TOKEN,
        image_seq_length=1,
    )
    return transformers.LlavaForConditionalGeneration(config)


def make_batch(has_image: bool, device: torch.device) -> dict[str, torch.Tensor]:
    """Replace this with your own data."""
    tokens = torch.randint(IMAGE_TOKEN + 1, VOCABULARY, (4, 6), device=device)
    if not has_image:
        return {"input_ids": tokens, "labels": tokens}
    tokens[:, 0] = IMAGE_TOKEN
    return {"input_ids": tokens, "labels": tokens, "pixel_values": torch.randn(4, 3, 4, 4, device=device)}


def main() -> None:
    from ranks import default_config, join_ranks

    join_ranks()
    torch.manual_seed(0)
    model = small_llava()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=default_config())
    for step in range(4):
        has_image = (step + engine.global_rank) % 2 == 0
        loss = engine(**make_batch(has_image, engine.device)).loss
        engine.backward(loss)
        engine.step()
        print(f"step {step}, rank {engine.global_rank}, image {has_image}: loss {loss.item():.4f}", flush=True)
    torch.distributed.barrier()


if __name__ == "__main__":
    main()
