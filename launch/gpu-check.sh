#!/usr/bin/env bash
# Usage: launch/gpu-check.sh OUT [WHEELS]
# Runs the checks that need a GPU, most important first, in the current environment and within eight minutes.
# OUT/summary.txt gets a line as each stage ends, and OUT/log.txt gets all output. Without a GPU it is a rehearsal.
# WHEELS is a folder from launch/wheels.sh. Its packages go into a temporary folder, and the environment stays as it is.
set -uo pipefail
mkdir -p "${1:?Give a folder for the results, as in: launch/gpu-check.sh output/gpu}" || exit
OUT=$(cd "$1" && pwd)
if [ -n "${2:-}" ]; then
  SITE=$(mktemp -d) && trap 'rm -rf "$SITE"' EXIT
  python -m pip install --quiet --no-index --no-deps --no-compile --target "$SITE" "$2"/*.whl || exit
  export PYTHONPATH=$SITE${PYTHONPATH:+:$PYTHONPATH} PATH=$PATH:$SITE/bin
fi
cd "$(dirname "$0")/.." || exit
unset PYTHONDONTWRITEBYTECODE # Every rank would compile DeepSpeed again.
export PYTHONPATH=$PWD${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1 NCCL_DEBUG=${NCCL_DEBUG:-WARN}
DEADLINE=465
status=0
: >"$OUT/summary.txt"
: >"$OUT/log.txt"

# Usage: stage NAME MOST_SECONDS SECONDS_TO_LEAVE_FOR_LATER_STAGES COMMAND...
stage() {
  local name=$1 limit=$2 left=$((DEADLINE - SECONDS - $3)) started=$SECONDS result
  shift 3
  echo "===== $name: $*" >>"$OUT/log.txt"
  if ((left < 5)); then
    result="NOT RUN, for lack of time"
  else
    # timeout signals its whole process group, so hung ranks end too.
    timeout --kill-after=3 $((limit < left ? limit : left)) "$@" >>"$OUT/log.txt" 2>&1
    case $? in
      0) result=passed ;;
      124 | 137) result="OUT OF TIME, with the results so far in log.txt" ;;
      *) result=FAILED ;;
    esac
  fi
  [ "$result" = passed ] || status=1
  echo "$name: $result ($((SECONDS - started)) s)" | tee -a "$OUT/summary.txt"
}

# Usage: has STAGE LIBRARY...
has() {
  local missing
  missing=$(python -c 'import importlib.util as u, sys; print(*(n for n in sys.argv[1:] if not u.find_spec(n)))' "${@:2}")
  [ -z "$missing" ] || echo "$1: left out, because this environment lacks $missing" | tee -a "$OUT/summary.txt"
  [ -z "$missing" ]
}

pytest=(python -m pytest -v --tb=long -p no:cacheprovider --report-failures-at-once --rank-timeout 45)
basics=tests/integration/test_basics.py
trainer=tests/integration/test_trainer.py
accelerate=tests/integration/test_accelerate.py
stage versions 30 0 python -c '
import platform, deepspeed, torch, zero3_ckpt
print("Python", platform.python_version(), *(f"{m.__name__} {m.__version__}" for m in (torch, deepspeed, zero3_ckpt)))
gpus = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
print(f"{gpus}, CUDA {torch.version.cuda}, NCCL {torch.cuda.nccl.version()}" if gpus else "NO GPU: a rehearsal")'
tail -n 2 "$OUT/log.txt" | tee -a "$OUT/summary.txt"
stage "one rank" 60 0 "${pytest[@]}" $basics -k one_rank
stage "two ranks over NCCL" 60 0 "${pytest[@]}" $basics -k two_ranks --backend nccl
stage "two ranks over gloo" 60 0 "${pytest[@]}" $basics -k two_ranks --backend gloo
# gloo makes the host wait, which would hide a race, so the rest uses NCCL.
pytest+=(--backend nccl)
stage "lagging streams and lone reads" 130 220 "${pytest[@]}" tests/integration/test_gpu.py
stage "a test of each feature: hpZ, resuming, lone reads, exit, torch's fused Adam and the rest" 200 80 \
  "${pytest[@]}" --all -m feature --ignore=$basics --ignore=$trainer --ignore=$accelerate
has "accelerate and the Trainer" transformers accelerate &&
  stage "accelerate and the Trainer" 60 50 "${pytest[@]}" -m feature $trainer $accelerate
# The tests that are marked for the second device are those in which a real device is most likely to matter.
stage "packed weights, offload and edits" 100 50 "${pytest[@]}" --quick -m second_device --ignore=$basics
stage "DeepSpeed's fused Adam, which it compiles first" 120 20 \
  "${pytest[@]}" --all "tests/integration/test_freezing.py::test_deepspeeds_own_adams_match_ddp[FusedAdam]"
grep -q "NO GPU" "$OUT/summary.txt" && WIDTH=${WIDTH:-64}
has "peaks and step times" transformers peft &&
  stage "peaks and step times" 300 0 python benchmarks/compare.py --depths 8 --width "${WIDTH:-512}" --steps 3 --jobs 1
exit $status
