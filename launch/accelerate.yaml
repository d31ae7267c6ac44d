compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
deepspeed_config:
  deepspeed_config_file: ds_configs/zero3_bf16.json
  zero3_init_flag: false
num_machines: 1
num_processes: 2
machine_rank: 0
rdzv_backend: static
same_network: true
