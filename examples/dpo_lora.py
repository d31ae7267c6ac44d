"""DPO with LoRA, from a pretrained model to a merged one: SCRIPT=examples/dpo_lora.py launch/deepspeed.sh"""

import argparse
from pathlib import Path

from datasets import Dataset
from peft import LoraConfig
from ranks import default_config, join_ranks, on_cpu
from transformers import AutoModelForCausalLM, AutoTokenizer, set_seed
from trl import DPOConfig, DPOTrainer

import zero3_ckpt.patch  # noqa: F401

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="distilbert/distilgpt2")
parser.add_argument("--output", default="output/dpo_lora")
parser.add_argument("--steps", type=int, default=4)
parser.add_argument("--resume", metavar="CHECKPOINT", help="go on from this folder, as in OUTPUT/checkpoint-2")
parser.add_argument("--local_rank", help=argparse.SUPPRESS)
arguments = parser.parse_args()
join_ranks()

# Replace this with your own preferences.
capitals = {"France": "Paris", "Japan": "Tokyo", "Kenya": "Nairobi", "Peru": "Lima"}
capitals |= {"Italy": "Rome", "Egypt": "Cairo", "Norway": "Oslo", "Cuba": "Havana"}
preferences = Dataset.from_list(
    [
        {"prompt": f"The capital of {c} is", "chosen": f" {city}.", "rejected": " unknown."}
        for c, city in capitals.items()
    ]
)
tokenizer = AutoTokenizer.from_pretrained(arguments.model)
tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
config = default_config()

# These come first, because they make from_pretrained build the model under zero.Init, so that it is never whole.
settings = DPOConfig(
    arguments.output,
    deepspeed=config,
    use_cpu=on_cpu(),
    bf16=config.endswith("bf16.json"),
    fp16=config.endswith("fp16.json"),
    per_device_train_batch_size=4,  # The DeepSpeed config has the same.
    learning_rate=5e-4,
    max_steps=arguments.steps,
    activation_checkpointing=True,
    activation_checkpointing_kwargs={"use_reentrant": True},
    logging_steps=1,
    eval_strategy="steps",
    eval_steps=2,
    save_steps=2,
    report_to=[],
)
set_seed(0)
trainer = DPOTrainer(
    AutoModelForCausalLM.from_pretrained(arguments.model),
    args=settings,
    train_dataset=preferences,
    eval_dataset=preferences,
    processing_class=tokenizer,
    peft_config=LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM"),
)
trainer.train(resume_from_checkpoint=arguments.resume)
trainer.save_model()

trainer.model.merge_and_unload().save_pretrained(Path(arguments.output, "merged"))
