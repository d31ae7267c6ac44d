# DPO with LoRA in axolotl. docs/recipes.md has the command.
base_model: HuggingFaceTB/SmolLM2-135M-Instruct
rl: dpo
adapter: lora
lora_r: 8
lora_alpha: 16
lora_target_linear: true
datasets:
  - path: examples/llamafactory/capitals.jsonl
    ds_type: json
    split: train
    type: chatml.prompt_pairs
deepspeed: ds_configs/auto/zero3.json
output_dir: output/axolotl
dataset_prepared_path: output/axolotl/prepared
sequence_len: 64
micro_batch_size: 2
gradient_accumulation_steps: 1
optimizer: adamw_torch
learning_rate: 5.0e-4
max_steps: 3
logging_steps: 1
bf16: false
seed: 0
