"""The callback for transformers' Trainer. Nothing else in the package imports transformers."""

from contextlib import ExitStack
from typing import Any

from transformers import TrainerCallback

from zero3_ckpt._patches import patch
from zero3_ckpt.diagnostics._report.report import Report
from zero3_ckpt.diagnostics._watching.watcher import Watcher

_LOGGED = ("forward_peak_bytes", "backward_peak_bytes", "gradient_peak_bytes", "leaked_bytes")


class PeakCallback(TrainerCallback):
    """Adds ZeRO-3's peaks to a Trainer's logs, and so to TensorBoard or W&B.

    Use it as `trainer.add_callback(zero3_ckpt.PeakCallback(trainer))`. It logs `zero3/forward_peak_bytes`,
    `zero3/backward_peak_bytes`, `zero3/gradient_peak_bytes` and `zero3/leaked_bytes`.

    Args:
        trainer: The Trainer, or a subclass such as TRL's. It has to use ZeRO-3, patched or not.
        steps: How many optimizer steps to watch. Watching slows a step, so later logs repeat the peaks of these.

    Attributes:
        report: The `Report`, once training has begun.
    """

    def __init__(self, trainer: Any, steps: int = 5) -> None:
        self._trainer = trainer
        self._steps = steps
        self._watcher: Watcher | None = None
        self._undo = ExitStack()
        self.report: Report | None = None

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self._undo.close()
        self._watcher = Watcher(self._trainer.model_wrapped)
        self.report = self._watcher.report
        self._undo.callback(self._watcher.stop)
        # The loggers are callbacks that run before this one, so `on_log` would be too late to reach them.
        patch(self._undo, self._trainer, "trainer.log", self._log)

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        if self._watcher is not None and self._watcher.report.steps >= self._steps:
            self._watcher.stop()

    def on_train_end(self, *args: Any, **kwargs: Any) -> None:
        self._undo.close()

    def _log(self, log: Any, logs: dict[str, float], *args: Any, **kwargs: Any) -> Any:
        if "loss" in logs:
            logs.update({f"zero3/{name}": getattr(self.report, name) for name in _LOGGED})
        return log(logs, *args, **kwargs)
