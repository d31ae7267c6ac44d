#!/usr/bin/env bash
# Shows the leak and the crash on stock DeepSpeed, and the same runs patched. Sets itself up.
set -euo pipefail
source "$(dirname "$0")/environment.sh"
prepare requirements.txt
exec python examples/demo.py
