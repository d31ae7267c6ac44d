"""Runs commands as a user would, with this checkout importable."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

from tests.support import ranks

ROOT = Path(__file__).resolve().parents[2]
# A launcher gives each rank a GPU of its own, so a machine with fewer than two runs two ranks on its CPU.
TWO_RANKS = {"RANKS": "2", **({"DS_ACCELERATOR": "cpu", "CUDA_VISIBLE_DEVICES": ""} if ranks.gpu_count() < 2 else {})}
LAUNCHER = ROOT / "launch/torchrun.sh"  # It starts several seconds sooner than DeepSpeed's own, which some tests use.


def environment(**variables):
    path = os.pathsep.join(filter(None, [variables.pop("PYTHONPATH", ""), str(ROOT), os.environ.get("PYTHONPATH")]))
    programs = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    return {**os.environ, "PYTHONPATH": path, "PATH": programs, "MASTER_PORT": str(ranks.free_port()), **variables}


def command(*words, cwd=ROOT, timeout=ranks.TIMEOUT, **variables):
    """Returns the exit code, and stdout with stderr. A hang ends the command's whole process group."""
    with subprocess.Popen(
        list(map(str, words)), env=environment(**variables), cwd=cwd, text=True, start_new_session=True,
        stdout=subprocess.PIPE, stderr=subprocess.STDOUT,
    ) as process:  # fmt: skip
        try:
            output = process.communicate(timeout=timeout)[0]
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            raise TimeoutError(process.communicate()[0]) from None
    return process.returncode, output


def python(source, **variables):
    return command(sys.executable, "-c", source, **variables)


def zero3_ckpt(*words, **options):
    return command(sys.executable, "-m", "zero3_ckpt", *words, **options)


def logged(output, name="loss"):
    """The values that a script or a Trainer printed under this name."""
    return [float(value) for value in re.findall(rf"(?:'{name}': '?|: {name} )([-+0-9.e]+)", output)]
