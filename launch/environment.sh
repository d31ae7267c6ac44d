# Sourced. `prepare FILE` makes and enters .venv, with the pinned packages of launch/FILE and this checkout.
cd "$(dirname "${BASH_SOURCE[0]}")/.."

prepare() {
  local stamp=.venv/installed-$1 wanted
  wanted=$(cat setup.py launch/requirements*.txt | cksum)
  [ -x .venv/bin/pip ] || "${PYTHON:-python3}" -m venv .venv
  source .venv/bin/activate
  if [ "$(cat "$stamp" 2>/dev/null)" != "$wanted" ]; then
    echo "Installing into .venv; only the first run does this." >&2
    if ! DS_BUILD_OPS=0 pip install -r "launch/$1" -e . >.venv/install.log 2>&1; then
      tail -n 30 .venv/install.log >&2
      return 1
    fi
    echo "$wanted" >"$stamp"
  fi
}
