# DPO with LoRA in ms-swift. docs/recipes.md has the command.
rlhf_type: dpo
model: HuggingFaceTB/SmolLM2-135M-Instruct
model_type: llama
template: chatml
tuner_type: lora
dataset: examples/swift/capitals.jsonl
deepspeed: ds_configs/auto/zero3.json
output_dir: output/swift
torch_dtype: float32
per_device_train_batch_size: 2
gradient_accumulation_steps: 1
learning_rate: 5.0e-4
max_steps: 3
logging_steps: 1
save_strategy: "no"
report_to: none
dataloader_num_workers: 0
