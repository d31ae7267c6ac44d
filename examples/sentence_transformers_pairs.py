"""A small pretrained embedder under sentence-transformers' trainer. docs/recipes.md has the command."""

import argparse

from datasets import Dataset
from pairs import PAIRS
from ranks import CONFIGS, join_ranks, on_cpu
from sentence_transformers import SentenceTransformer, SentenceTransformerTrainer, SentenceTransformerTrainingArguments
from sentence_transformers.sentence_transformer.losses import (
    CachedMultipleNegativesRankingLoss,
    MultipleNegativesRankingLoss,
)

import zero3_ckpt.patch

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
parser.add_argument("--output", default="output/sentence_transformers_pairs")
parser.add_argument("--cached", action="store_true", help="use the cached loss, which allows far larger batches")
parser.add_argument("--config", default=str(CONFIGS / "auto/zero3.json"), help="leave it empty for plain DDP")
parser.add_argument("--local_rank", help=argparse.SUPPRESS)
arguments = parser.parse_args()
join_ranks()

model = SentenceTransformer(arguments.model)
trainer = SentenceTransformerTrainer(
    model,
    SentenceTransformerTrainingArguments(
        arguments.output,
        deepspeed=arguments.config or None,
        use_cpu=on_cpu(),
        per_device_train_batch_size=4,
        max_steps=4,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
    ),
    train_dataset=Dataset.from_list([{"anchor": question, "positive": answer} for question, answer in PAIRS]),
    loss=CachedMultipleNegativesRankingLoss(model, mini_batch_size=2)
    if arguments.cached
    else MultipleNegativesRankingLoss(model),
)
if arguments.config:
    trainer.add_callback(zero3_ckpt.PeakCallback(trainer))
trainer.train()
trainer.save_model()
