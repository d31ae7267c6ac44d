"""`zero3-ckpt report`: prints saved reports, with the ranks of one engine in one table."""

import json
import sys
from collections import defaultdict
from pathlib import Path

from zero3_ckpt._errors import Zero3CkptError
from zero3_ckpt.diagnostics._report import Report
from zero3_ckpt.diagnostics._run import RUN_MARKER
from zero3_ckpt.diagnostics._sizes import parse_size, show_size


def show(files: list[Path], plot: Path | None, budget: str | None) -> None:
    budget_bytes = None if budget is None else parse_size(budget)
    reports = {path: Report.load(path) for file in files for path in (_in_folder(file) if file.is_dir() else [file])}
    engines: dict[tuple[Path, int, bool, int], dict[Path, Report]] = defaultdict(dict)
    for path, report in reports.items():
        # Two files for one rank are two runs, however alike.
        key = (path.parent, report.engine, report.patched)
        run = 0
        while any(other.rank == report.rank for other in engines[(*key, run)].values()):
            run += 1
        engines[(*key, run)][path] = report
    if budget_bytes is None:
        print("\n\n".join(_describe(ranks) for ranks in engines.values()))
    else:
        for ranks in engines.values():
            path = max(ranks, key=lambda path: sum(ranks[path].needed_at_once.values()))
            print(f"For zero_optimization, with the patch on, from {path}:", file=sys.stderr)
            print(json.dumps(ranks[path].suggest(budget_bytes), indent=2))
    if plot is not None:
        first, *others = reports.values()
        first.plot(plot, *others)


def _in_folder(folder: Path) -> list[Path]:
    paths, marker = sorted(folder.glob("*.json")), folder / RUN_MARKER
    started = marker.stat().st_mtime_ns if marker.exists() else 0
    current = [path for path in paths if not path.exists() or path.stat().st_mtime_ns >= started]
    if older := len(paths) - len(current):
        print(f"Left out {older} files in {folder} from before its latest run. Name a file to see it.", file=sys.stderr)
    if not current:
        raise Zero3CkptError(f"{folder} holds no reports. The job has to create a ZeRO-3 engine under --watch.")
    return current


def _describe(ranks: dict[Path, Report]) -> str:
    def badness(path: Path) -> tuple[int, bool, int]:
        report = ranks[path]
        return report.leaked_bytes, not report.completed, max(report.forward_peak_bytes, report.backward_peak_bytes)

    worst = max(ranks, key=badness)
    if len(ranks) == 1:
        return f"{worst}\n{ranks[worst]}"
    lines = [f"{'rank':>4}{'steps':>7}{'forward':>12}{'backward':>12}{'leaked':>12}{'gradients':>12}  file"]
    for path, report in sorted(ranks.items(), key=lambda item: item[1].rank):
        sizes = (report.forward_peak_bytes, report.backward_peak_bytes, report.leaked_bytes, report.gradient_peak_bytes)
        cells = "".join(f"{show_size(size):>12}" for size in sizes)
        lines.append(f"{report.rank:>4}{report.steps:>7}{cells}  {path}{'' if report.completed else ' (unfinished)'}")
    return "\n".join([*lines, "", f"The worst is {worst}", str(ranks[worst])])
