"""Makes the patch follow `import deepspeed` while ZERO3_CKPT_AUTO is on.

Python imports this at start-up, through `zero3_ckpt_auto.pth` or the sitecustomize of `zero3-ckpt run`. Other
packages may not be on `sys.path` yet, so it imports none until something looks for DeepSpeed.
"""

import importlib.util
import sys
from importlib.machinery import ModuleSpec

from zero3_ckpt._switches import AUTO, is_on


class _DeepSpeedFinder:
    """An import hook that waits for the first import of DeepSpeed, and then removes itself."""

    def find_spec(self, name: str, *_: object, **__: object) -> ModuleSpec | None:
        if name != "deepspeed":
            return None
        import wrapt

        sys.meta_path.remove(self)
        wrapt.register_post_import_hook(_on_import, name)
        return importlib.util.find_spec(name)


def _on_import(deepspeed: object) -> None:
    if is_on(AUTO, default=False):
        from zero3_ckpt.diagnostics._command.activate import activate

        activate()


sys.meta_path.insert(0, _DeepSpeedFinder())
