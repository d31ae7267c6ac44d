#!/usr/bin/env bash
# Runs the tests as launch/test.sh does, and reports the lines and branches that no process ran, the ranks included.
set -euo pipefail
source "$(dirname "$0")/environment.sh"
prepare requirements-test.txt
# The path is absolute, because some tests start commands in other folders.
export COVERAGE_FILE=$PWD/output/coverage/data
coverage erase
status=0
coverage run -m pytest "$@" || status=$?
coverage combine --quiet
coverage report
coverage html --directory output/coverage/html
exit $status
