"""Draws reports' timelines."""

import os

from zero3_ckpt._errors import Zero3CkptError
from zero3_ckpt.diagnostics._report import Report


def plot(reports: list[Report], path: str | os.PathLike[str]) -> None:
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
    for report in reports:
        # Runs differ in their number of samples, so each phase is stretched to one half of the chart.
        count = len(report.timeline)
        turn = count if report.backward_starts_at is None else report.backward_starts_at
        progress = [i / turn if i < turn else 1 + (i - turn) / (count - turn) for i in range(count)]
        label = f"{'patched' if report.patched else 'stock'}, rank {report.rank}"
        axes.plot(progress, [size / scale for size in report.timeline], drawstyle="steps-post", label=label)
    axes.axhline(model / scale, color="gray", linestyle="--", linewidth=1, label="the whole model")
    axes.axvline(1, color="lightgray", linewidth=1)
    axes.set_xticks([0.5, 1.5], ["forward", "backward"])
    axes.tick_params(axis="x", length=0)
    axes.set(xlim=(0, 2), ylim=(0, 1.08 * model / scale), ylabel=f"gathered parameters ({unit})", title="One step")
    axes.legend(loc="center left")
    try:
        figure.savefig(path, dpi=110)
    except (OSError, ValueError) as error:
        raise Zero3CkptError(f"The plot cannot be written to {path}: {error}") from None
