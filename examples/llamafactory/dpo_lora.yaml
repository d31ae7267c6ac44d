# DPO with LoRA in LlamaFactory. docs/recipes.md has the command.
model_name_or_path: distilbert/distilgpt2
stage: dpo
do_train: true
finetuning_type: lora
deepspeed: ds_configs/auto/zero3.json
dataset_dir: examples/llamafactory
dataset: capitals
template: default
cutoff_len: 32
output_dir: output/llamafactory
overwrite_output_dir: true
per_device_train_batch_size: 2
gradient_accumulation_steps: 1
learning_rate: 5.0e-4
max_steps: 4
logging_steps: 1
report_to: none
