# Sourced. `prepare FILE` makes and enters .venv, with the pinned packages of launch/FILE and this checkout.
cd "$(dirname "${BASH_SOURCE[0]}")/.."
# Compiling every installed module takes minutes, so each is compiled on its first import, and kept.
unset PYTHONDONTWRITEBYTECODE

install_packages() {
  DS_BUILD_OPS=0 pip install --no-compile -r "launch/$1" -e . || return
  # Only its model code is used, which needs none of its many requirements.
  [ "$1" != requirements-test.txt ] || pip install --no-compile --no-deps diffsynth==2.1.12
}

prepare() {
  local stamp=.venv/installed-$1 python=${PYTHON:-python3} wanted
  wanted=$(cat setup.py launch/environment.sh launch/requirements*.txt | cksum)
  if [ ! -x .venv/bin/pip ]; then
    if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
      echo "This script's pinned packages need Python 3.11 or newer, and $python is $("$python" --version 2>&1)." >&2
      echo "Name a newer one, as in: PYTHON=python3.12 $0" >&2
      return 1
    fi
    "$python" -m venv .venv
  fi
  source .venv/bin/activate
  if [ "$(cat "$stamp" 2>/dev/null)" != "$wanted" ]; then
    echo "Installing into .venv; only the first run does this." >&2
    if ! install_packages "$1" >.venv/install.log 2>&1; then
      tail -n 30 .venv/install.log >&2
      return 1
    fi
    echo "$wanted" >"$stamp"
  fi
}
