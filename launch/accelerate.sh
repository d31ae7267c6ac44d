#!/usr/bin/env bash
# Runs examples/train_accelerate.py (or $SCRIPT) under accelerate: on every GPU, or on two CPU ranks. RANKS=n overrides that.
set -euo pipefail
SCRIPT=${SCRIPT:-$(dirname "$0")/../examples/train_accelerate.py}
source "$(dirname "$0")/common.sh"
exec accelerate launch --config_file "$LAUNCH/accelerate.yaml" --num_processes "$RANKS" \
  --deepspeed_config_file "${CONFIG:-$LAUNCH/../ds_configs/zero3_$([ "$GPUS" -gt 0 ] && echo bf16 || echo cpu_ranks).json}" \
  --main_process_ip "$MASTER_ADDR" --main_process_port "$MASTER_PORT" "$SCRIPT" "$@"
