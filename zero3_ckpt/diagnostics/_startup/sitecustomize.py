"""Arranges for the patch to follow `import deepspeed`, then hands over to the sitecustomize that this one hides."""

import importlib
import importlib.util
import os
import sys


def _on_import(deepspeed: object) -> None:
    from zero3_ckpt.diagnostics._run import activate

    activate()


def _start() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    if importlib.util.find_spec("wrapt") and importlib.util.find_spec("zero3_ckpt"):
        import wrapt

        wrapt.register_post_import_hook(_on_import, "deepspeed")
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
