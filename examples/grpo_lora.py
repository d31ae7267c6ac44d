"""GRPO with LoRA on a small pretrained model: SCRIPT=examples/grpo_lora.py launch/deepspeed.sh"""

import argparse
import json

from datasets import Dataset
from peft import LoraConfig
from ranks import CONFIGS, join_ranks, on_cpu
from transformers import AutoModelForCausalLM, AutoTokenizer, set_seed
from trl import GRPOConfig, GRPOTrainer

import zero3_ckpt.patch  # noqa: F401

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="distilbert/distilgpt2")
parser.add_argument("--output", default="output/grpo_lora")
parser.add_argument("--limit", type=float, default=1e8, help="how many parameters may stay gathered")
parser.add_argument("--local_rank", help=argparse.SUPPRESS)
arguments = parser.parse_args()
join_ranks()


def reward(completions: list[str], **_: object) -> list[float]:
    """Replace this with your own. It likes long words."""
    return [len(text) / (1 + len(text.split())) for text in completions]


config = json.loads((CONFIGS / "auto/zero3.json").read_text())
config["zero_optimization"].update(
    stage3_max_live_parameters=arguments.limit, stage3_max_reuse_distance=arguments.limit
)
settings = GRPOConfig(
    arguments.output,
    deepspeed=config,
    ds3_gather_for_generation=False,  # TRL would gather the whole model, whatever the limits.
    use_cpu=on_cpu(),
    bf16=not on_cpu(),
    per_device_train_batch_size=4,
    num_generations=4,
    max_completion_length=8,
    beta=0.05,
    learning_rate=5e-4,
    max_steps=3,
    activation_checkpointing=False,
    logging_steps=1,
    save_strategy="no",
    report_to=[],
)
tokenizer = AutoTokenizer.from_pretrained(arguments.model, padding_side="left")
tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
set_seed(0)
trainer = GRPOTrainer(
    AutoModelForCausalLM.from_pretrained(arguments.model),
    reward,
    settings,
    train_dataset=Dataset.from_dict({"prompt": [f"The {thing} is" for thing in ("sea", "sky", "road", "town") * 2]}),
    processing_class=tokenizer,
    peft_config=LoraConfig(r=8, target_modules=["c_attn"], task_type="CAUSAL_LM"),
)
trainer.train()
trainer.save_model()
