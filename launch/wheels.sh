#!/usr/bin/env bash
# Usage: launch/wheels.sh FOLDER [PYTHON_VERSION]
# Fills FOLDER with what launch/gpu-check.sh needs on an x86-64 Linux machine that has torch and no network.
set -euo pipefail
mkdir -p "${1:?Give a folder for the wheels, as in: launch/wheels.sh output/wheels 3.12}"
FOLDER=$(cd "$1" && pwd)
source "$(dirname "$0")/environment.sh"
prepare requirements-test.txt
# DeepSpeed is published as source. Without its compiled ops, it builds into a wheel for any platform.
DS_BUILD_OPS=0 pip wheel --quiet --no-deps --no-build-isolation -w "$FOLDER" -c launch/requirements.txt deepspeed
pip download --quiet --only-binary=:all: --python-version "${2:-3.12}" -d "$FOLDER" \
  --platform manylinux_2_28_x86_64 --platform manylinux2014_x86_64 -c <(grep -h == launch/requirements*.txt) \
  einops hjson hypothesis msgpack ninja packaging psutil py-cpuinfo pydantic pytest tqdm wrapt
du -sh "$FOLDER"
