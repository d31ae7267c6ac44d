#!/usr/bin/env bash
# Runs examples/train.py (or $SCRIPT) under mpiexec, with mpi4py: on every GPU, or on two CPU ranks. RANKS=n overrides that.
set -euo pipefail
source "$(dirname "$0")/common.sh"
exec mpiexec -n "$RANKS" python "$SCRIPT" "$@"
