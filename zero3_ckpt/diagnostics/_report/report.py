"""What `watch` found: the figures and their table. Needs neither torch nor DeepSpeed."""

from __future__ import annotations

import dataclasses
import json
import os
import typing
from dataclasses import dataclass
from pathlib import Path

from zero3_ckpt.diagnostics._report import advice, report_file
from zero3_ckpt.diagnostics._report.files import write_atomically
from zero3_ckpt.diagnostics._report.measurements import (
    FIRST_OPTIONAL_FIELD,
    IN_USE,
    LEAKED,
    LIVE,
    PERSISTENCE,
    PREFETCH,
    REUSE,
    Measurements,
)
from zero3_ckpt.diagnostics._report.plot import plot
from zero3_ckpt.diagnostics._report.report_file import FORMAT, FORMAT_VERSION
from zero3_ckpt.diagnostics._report.sizes import largest, show_size


@dataclass
class Report(Measurements):
    """What `watch` measured of one engine on one rank, with the verdict and the advice that follow from it.

    Peaks are the highest over all watched steps. Attributes that an older file lacks get their defaults.

    Attributes:
        forward_peak_bytes, backward_peak_bytes: The most parameters gathered at once, in flight included.
        forward_peak_share, backward_peak_share: The same, over `model_bytes`.
        gradient_peak_bytes: Full-size gradients in the reduce bucket or held by autograd. The latter are inferred:
            they are those of modules that backward has passed, and that have not arrived.
        device_peak_bytes: The device's allocated peak, or None on CPU.
        holders: Bytes by reason and then by module name, at the backward peak, or in forward if no backward ran. A
            reason is "in use", "leaked" or a setting's key.
        kept_bytes: What each setting kept at that peak. `stage3_max_live_parameters` bounds the entry for
            `stage3_prefetch_bucket_size`.
        leaking_modules, leaked_bytes: The worst leak, by module name and in all. It counts parameters that are held
            for a module whose backward is not running.
        needed_at_once: The most that has to be gathered together whatever the settings, in bytes by module name.
        saved_by_autograd_bytes: Released weights that a saved view kept alive at the end of forward. Saved casts are
            not seen.
        inherited_persistent_bytes: What an earlier engine on the same model made persistent, above this engine's
            threshold.
        completed: False if the run raised, was killed or is still going.
        error: The type and first line of the error that ended the run, if that is known, and otherwise empty.
        has_optimizer: False for an engine that never steps, such as a reference model's.
        footprint, order: What `--device-memory` predicts from. Their layout is private.
        verdict, next_step: The last two lines of the printed table.
        timeline, backward_starts_at: Gathered bytes through the step with the highest peak, in at most 2,000 points,
            and the index where backward begins.
        patched, rank, engine, steps, settings, reduce_bucket_bytes: The run that was watched.
        model_class, model_parameters, model_bytes: Its model.
        tensor_sizes, bytes_of_each_size, bytes_per_element: The sizes of the parameters, from which `suggest` picks a
            persistence threshold.
    """

    @property
    def forward_peak_share(self) -> float:
        return advice.share(self, self.forward_peak_bytes)

    @property
    def backward_peak_share(self) -> float:
        return advice.share(self, self.backward_peak_bytes)

    @property
    def verdict(self) -> str:
        return advice.judge(self)[0]

    @property
    def next_step(self) -> str:
        return advice.judge(self)[1]

    def __str__(self) -> str:
        rows = [
            self._row("gathered in forward", self.forward_peak_bytes),
            self._row("gathered in backward", self.backward_peak_bytes),
        ]
        for reason in (IN_USE, REUSE, PREFETCH, PERSISTENCE):
            if modules := self.holders.get(reason):
                label = reason if reason == IN_USE else f"kept by {reason}"
                rows.append(self._row(f"  {label}", sum(modules.values()), largest(modules)))
        if PREFETCH in self.holders:
            ahead = f"one block, and further within {LIVE}" if self.patched else f"up to {LIVE}"
            rows.append(f"    (prefetch runs ahead {ahead})")
        rows.append(self._row(f"  {LEAKED}", self.leaked_bytes, largest(self.leaking_modules)))
        rows.append(self._row("full-size gradients waiting", self.gradient_peak_bytes))
        if self.saved_by_autograd_bytes:
            rows.append(self._row("released, but kept alive by autograd", self.saved_by_autograd_bytes))
        if self.device_peak_bytes is not None:
            rows.append(f"{'allocated on the device':<46}{show_size(self.device_peak_bytes):>10}")
        kind = "patched" if self.patched else "stock"
        steps = f"{self.steps} steps" if self.has_optimizer else "no optimizer"
        model = f"{self.model_class or 'model'} of {show_size(self.model_bytes)}"
        title = f"ZeRO-3 peaks on rank {self.rank}, engine {self.engine}: {kind} engine, {steps}, {model}"
        need = f"Needs the patch? {advice.need_for_patch(self)}"
        return "\n".join([title, *rows, need, f"Verdict: {self.verdict}", f"Next: {self.next_step}"])

    def suggest(self, budget_bytes: float) -> dict[str, int]:
        """Finds settings that keep the gathered parameters of a patched engine within a budget.

        Args:
            budget_bytes: The most that may be gathered on one rank. Activations and gradients are not part of it.

        Returns:
            Four entries for the config's `zero_optimization`. Set them all together. They turn prefetch off if
            the budget has no room for it.

        Raises:
            Zero3CkptError: No settings meet the budget. The message has the smallest budget that can be met, and
                the modules that set it.
        """
        return advice.suggest(self, budget_bytes)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the report as JSON. A process that is killed meanwhile leaves the earlier file whole.

        Args:
            path: The file. Missing folders are created.

        Raises:
            OSError: The file cannot be written.
        """
        target = Path(path)
        target.parent.mkdir(parents=True, exist_ok=True)
        saved = {"format": FORMAT, "format_version": FORMAT_VERSION, **dataclasses.asdict(self)}
        write_atomically(target, json.dumps(saved))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Report:
        """Reads a report that this or an earlier release saved.

        Args:
            path: A file of at most 32 MiB.

        Raises:
            Zero3CkptError: The file is unreadable, damaged, too large or no report. The message says which.
        """
        types = typing.get_type_hints(cls, include_extras=True)
        names = list(types)
        required = names[: names.index(FIRST_OPTIONAL_FIELD)]
        return cls(**report_file.read(Path(path), types, required))

    def plot(self, path: str | os.PathLike[str], *others: Report) -> None:
        """Draws the gathered memory over a step.

        Args:
            path: The image file. Its suffix picks the format.
            *others: More reports to draw on the same chart.

        Raises:
            Zero3CkptError: matplotlib is missing, a report is empty, or the file cannot be written.
        """
        plot([self, *others], path)

    def _row(self, label: str, size: int, modules: str = "") -> str:
        return f"{label:<46}{show_size(size):>10}{advice.share(self, size):>6.0%}  {modules}".rstrip()
