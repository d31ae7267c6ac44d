"""`zero3-ckpt check`: prints the versions, starts two ranks of `_faults`, and judges what they found."""

import json
import os
import platform
import subprocess
import sys
import tempfile
from importlib import metadata
from pathlib import Path
from typing import Any

import zero3_ckpt
from zero3_ckpt._engine import preflight
from zero3_ckpt._errors import Zero3CkptError

TIMEOUT = 600
_TORCHRUN = [
    sys.executable,
    "-m",
    "torch.distributed.run",
    "--standalone",
    "--local-addr=127.0.0.1",
    "--nproc-per-node=2",
]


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
    on_stock = sum(1 for stock, _ in found["faults"].values() if stock)
    left = sum(1 for _, patched in found["faults"].values() if patched)
    if left:
        print(f"\nFAILED: {left} of these remain with the patch. Do not train with it here; please report this output.")
    else:
        print(f"\nOK: stock has {on_stock} of these {len(found['faults'])} faults here, and the patch removes them.")
    return int(left > 0)


def _train() -> dict[str, Any]:
    environment = {name: value for name, value in os.environ.items() if not name.startswith("ZERO3_CKPT")}
    environment["LOCAL_SIZE"] = "2"  # DeepSpeed's CPU accelerator takes its number of devices from this.
    environment["OMP_NUM_THREADS"] = "1"
    environment["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    with tempfile.TemporaryDirectory() as folder, Path(folder, "launcher.log").open("w") as log:
        result = Path(folder, "result.json")
        command = [
            *_TORCHRUN,
            f"--log-dir={folder}",
            "--redirects=2",  # Each rank's errors go to a file of its own, where the launcher's cannot bury them.
            "--module",
            "zero3_ckpt.diagnostics._command.faults",
            str(result),
        ]
        with subprocess.Popen(command, env=environment, stdout=log, stderr=log) as launcher:
            try:
                launcher.wait(TIMEOUT)
                ending = "failed"
            except subprocess.TimeoutExpired:
                ending = f"did not finish in {TIMEOUT} s"
            finally:
                launcher.terminate()  # Unlike kill(), this lets the launcher end its ranks.
        if not result.exists():
            logs = sorted(Path(folder).rglob("stderr.log")) or [Path(log.name)]
            output = "\n".join(path.read_text(errors="replace")[-2000:] for path in logs)
            raise Zero3CkptError(f"The two ranks {ending}. Their last output:\n{output}")
        return json.loads(result.read_text())
