"""Fine-tunes a small pretrained embedder on pairs: SCRIPT=examples/siamese_embedder.py launch/deepspeed.sh"""

import argparse

import deepspeed
import torch
from pairs import PAIRS
from ranks import default_config, join_ranks
from transformers import AutoModel, AutoTokenizer

import zero3_ckpt.patch  # noqa: F401

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
parser.add_argument("--output", default="output/siamese_embedder")
parser.add_argument("--steps", type=int, default=4)
parser.add_argument("--local_rank", help=argparse.SUPPRESS)
arguments = parser.parse_args()
join_ranks()

tokenizer = AutoTokenizer.from_pretrained(arguments.model)
tower = AutoModel.from_pretrained(arguments.model).train()
tower.gradient_checkpointing_enable({"use_reentrant": True})
optimizer = torch.optim.AdamW(tower.parameters(), lr=2e-5)
engine, *_ = deepspeed.initialize(model=tower, optimizer=optimizer, config=default_config())


def embed(texts: tuple[str, ...]) -> torch.Tensor:
    tokens = tokenizer(list(texts), padding=True, return_tensors="pt").to(engine.device)
    states = engine(**tokens).last_hidden_state * tokens.attention_mask[..., None]
    return torch.nn.functional.normalize(states.sum(1).float())


size = engine.train_micro_batch_size_per_gpu()
questions, answers = zip(*(PAIRS[(engine.global_rank * size + i) % len(PAIRS)] for i in range(size)), strict=True)
for step in range(arguments.steps):
    scores = 20 * embed(questions) @ embed(answers).T
    loss = torch.nn.functional.cross_entropy(scores, torch.arange(size, device=engine.device))
    engine.backward(loss)
    engine.step()
    if engine.global_rank == 0:
        print(f"step {step}: loss {loss.item():.4f}", flush=True)
engine.save_16bit_model(arguments.output)
