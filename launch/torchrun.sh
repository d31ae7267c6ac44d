#!/usr/bin/env bash
# Runs examples/train.py (or $SCRIPT) under torchrun: on every GPU, or on two CPU ranks. RANKS=n overrides that.
set -euo pipefail
source "$(dirname "$0")/common.sh"
exec torchrun --nproc_per_node "$RANKS" --master_addr "$MASTER_ADDR" --master_port "$MASTER_PORT" "$SCRIPT" "$@"
