"""Runs train.py four times under the deepspeed launcher, and compares stock with patched."""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import zero3_ckpt

LAUNCH = Path(__file__).resolve().parent.parent / "launch"


def row(checkpointing: str, patched: bool) -> str:
    environment = {**os.environ, "ZERO3_CKPT": str(int(patched)), "RANKS": "2", "DS_ACCELERATOR": "cpu"}
    with tempfile.TemporaryDirectory() as folder:
        saved = Path(folder, "report.json")
        command = [LAUNCH / "deepspeed.sh", "--checkpointing", checkpointing, "--report", saved]
        run = subprocess.run(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        if run.returncode == 0:
            report = zero3_ckpt.Report.load(saved)
            peak = f"{report.backward_peak_bytes / 2**10:.0f} KiB, {report.backward_peak_share:.0%} of the model"
            return f"{peak:<32}{'  '.join(re.findall(r'loss ([0-9.]+)', run.stdout))}"
    crash = re.findall(r"^\[rank\d\]: (\w+Error)", run.stdout, re.MULTILINE)
    if patched or checkpointing != "reentrant" or not crash:
        sys.exit(f"The run failed:\n{run.stdout[-4000:]}")
    return f"crashes in backward: {crash[0]}"


print("12 blocks, each called for two branches, on two CPU ranks\n")
print(f"{'checkpointing':<15}{'engine':<9}{'gathered in backward, at peak':<32}losses")
for checkpointing in ("nonreentrant", "reentrant"):
    for patched in (False, True):
        print(f"{checkpointing:<15}{'patched' if patched else 'stock':<9}{row(checkpointing, patched)}", flush=True)
