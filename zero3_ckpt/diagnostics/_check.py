"""`zero3-ckpt check`: prints the versions, starts two ranks of `_faults`, and judges what they found."""

import json
import os
import platform
import socket
import subprocess
import sys
import tempfile
import time
from importlib import metadata
from pathlib import Path
from typing import Any

import zero3_ckpt
from zero3_ckpt._errors import Zero3CkptError
from zero3_ckpt._patching import preflight

TIMEOUT = 600


def check() -> int:
    print(f"zero3_ckpt {zero3_ckpt.__version__}, Python {platform.python_version()}, {platform.platform()}")
    try:
        print(f"DeepSpeed {metadata.version('deepspeed')}, torch {metadata.version('torch')}", flush=True)
    except metadata.PackageNotFoundError as error:
        raise Zero3CkptError(f"{error.name} is not installed. Install {preflight.SUPPORTED}.") from None
    for name in sorted(name for name in os.environ if name.startswith("ZERO3_CKPT")):
        print(f"{name}={os.environ[name]} is set here, and ignored by this check")
    tested = preflight.check()
    verdict = "Supported" if tested else "Newer than tested, with the same internals"
    print(f"{verdict}: {preflight.SUPPORTED}", flush=True)
    found = _train()
    print(f"Trained on two ranks: {found['accelerator']}\n\n{'fault':<44}{'stock':<32}patched")
    for fault, (stock, patched) in found["faults"].items():
        print(f"{fault:<44}{stock or 'absent':<32}{patched or 'absent'}")
    on_stock, left = (sum(bool(outcomes[side]) for outcomes in found["faults"].values()) for side in (0, 1))
    if left:
        print(f"\nFAILED: {left} of these remain with the patch. Do not train with it here; please report this output.")
    else:
        print(f"\nOK: stock has {on_stock} of these {len(found['faults'])} faults here, and the patch removes them.")
    return int(left > 0)


def _train() -> dict[str, Any]:
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        port = listener.getsockname()[1]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("ZERO3_CKPT")}
    environment.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), WORLD_SIZE="2", LOCAL_SIZE="2")
    environment.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo" if sys.platform == "linux" else "lo0")
    with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("w") as log:
        result = Path(folder, "result.json")
        command = [sys.executable, "-m", "zero3_ckpt.diagnostics._faults", str(result)]
        ranks = [subprocess.Popen(command, env={**environment, "RANK": r}, stdout=log, stderr=log) for r in "01"]
        deadline = time.monotonic() + TIMEOUT
        try:
            while None in (codes := [rank.poll() for rank in ranks]) and not any(codes) and time.monotonic() < deadline:
                time.sleep(0.1)
        finally:
            for rank in ranks:
                rank.kill()
                rank.wait()
        if not result.exists():
            what = "failed" if any(codes) else f"did not finish in {TIMEOUT} s"
            raise Zero3CkptError(f"The two ranks {what}. Their last output:\n{Path(log.name).read_text()[-3000:]}")
        return json.loads(result.read_text())
