"""Draws reports' timelines."""

import os
from collections.abc import Sequence
from typing import Any

from zero3_ckpt._errors import Zero3CkptError
from zero3_ckpt.diagnostics._report.measurements import Measurements


def plot(reports: Sequence[Measurements], path: str | os.PathLike[str], budget: int | None = None) -> None:
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise Zero3CkptError("Plots need matplotlib, the `plot` extra. Run `pip install matplotlib`.") from None
    if not all(report.timeline for report in reports):
        raise Zero3CkptError("A report has nothing to plot: no module ran. Watch a forward and a backward.")
    model = max(report.model_bytes for report in reports)
    unit, scale = ("GiB", 2**30) if model >= 2**30 else ("MiB", 2**20)
    figure = Figure(figsize=(8, 4), layout="constrained")
    axes = figure.subplots()
    for index, report in enumerate(reports):
        # Runs differ in their number of samples, so each phase is stretched to one half of the chart.
        count = len(report.timeline)
        backward_start = count if report.backward_starts_at is None else report.backward_starts_at
        progress = [i / backward_start for i in range(min(backward_start, count))]
        progress.extend(1 + i / (count - backward_start) for i in range(count - backward_start))
        label = f"{'patched' if report.patched else 'stock'}, rank {report.rank}"
        sizes = [size / scale for size in report.timeline]
        # Ranks often have the same line, so each is drawn thinner than the one below it.
        width = 1.2 + min(2.0 * (len(reports) - 1), 7.0) * (1 - index / max(1, len(reports) - 1))
        (line,) = axes.plot(progress, sizes, drawstyle="steps-post", linewidth=width, label=label)
        if not report.completed and not report.steps:
            style: dict[str, Any] = {"color": line.get_color(), "markersize": 9 + 2 * width, "markeredgecolor": "black"}
            axes.plot(progress[-1], sizes[-1], "X", label=f"{label}: crashed or killed", clip_on=False, **style)
    if budget is not None:
        axes.axhline(budget / scale, color="red", linestyle=":", label="the budget")
    axes.axhline(model / scale, color="gray", linestyle="--", linewidth=1, label="the whole model")
    axes.axvline(1, color="lightgray", linewidth=1)
    axes.set_xticks([0.5, 1.5], ["forward", "backward"])
    axes.tick_params(axis="x", length=0)
    top = 1.08 * max(model, budget or 0) / scale
    axes.set(xlim=(0, 2), ylim=(0, top), ylabel=f"gathered parameters ({unit})", title="One step")
    axes.legend(loc="center left")
    try:
        figure.savefig(path, dpi=110)
    except (OSError, ValueError) as error:
        raise Zero3CkptError(f"The plot cannot be written to {path}: {error}") from None
