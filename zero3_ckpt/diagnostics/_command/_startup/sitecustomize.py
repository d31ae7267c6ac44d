"""Installs the patch at start-up where Python does not read `zero3_ckpt_auto.pth`.

`zero3-ckpt run` puts this folder first on PYTHONPATH. That hides any other sitecustomize, so this one imports it too.
"""

import importlib
import importlib.util
import os
import sys


def _start() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    if importlib.util.find_spec("wrapt") and importlib.util.find_spec("zero3_ckpt"):
        os.environ["ZERO3_CKPT_AUTO"] = "1"  # DeepSpeed's launcher passes only PYTHONPATH to other nodes.
        importlib.import_module("zero3_ckpt._auto")
    elif importlib.util.find_spec("deepspeed"):
        sys.stderr.write("zero3-ckpt: " + sys.executable + " lacks zero3_ckpt and runs stock. Install it there.\n")
    this = sys.modules.pop("sitecustomize")
    try:
        if importlib.util.find_spec("sitecustomize"):
            importlib.import_module("sitecustomize")
    finally:
        sys.modules.setdefault("sitecustomize", this)


if __name__ == "sitecustomize":
    _start()
