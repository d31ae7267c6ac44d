#!/usr/bin/env bash
# Runs the quick tests, or else passes its arguments to pytest. Sets itself up.
set -euo pipefail
source "$(dirname "$0")/environment.sh"
prepare requirements-test.txt
exec python -m pytest "${@:---quick}"
