"""`zero3-ckpt report`: prints saved reports, with the ranks of one engine in one table."""

import json
import sys
from argparse import Namespace
from collections import defaultdict
from pathlib import Path

from zero3_ckpt._errors import Zero3CkptError
from zero3_ckpt.diagnostics._command.run import RUN_MARKER
from zero3_ckpt.diagnostics._fit import config_file, search
from zero3_ckpt.diagnostics._report import advice
from zero3_ckpt.diagnostics._report.plot import plot
from zero3_ckpt.diagnostics._report.report import Report
from zero3_ckpt.diagnostics._report.sizes import parse_size, show_size


def show(arguments: Namespace) -> None:
    budget = None if arguments.budget is None else parse_size(arguments.budget)
    device = None if arguments.device_memory is None else parse_size(arguments.device_memory)
    reports = {}
    for file in arguments.files:
        for path in _in_folder(file) if file.is_dir() else [file]:
            reports[path] = Report.load(path)
    engines = _group_by_engine(reports)
    if device is not None or budget is not None:
        # These options print no verdict, which is where a crashed run would be mentioned.
        for ending in dict.fromkeys(filter(None, map(advice.unfinished, reports.values()))):
            print(ending, file=sys.stderr)
    if device is not None:
        if len({(folder, patched, run) for folder, _, patched, run in engines}) > 1:
            raise Zero3CkptError("These reports are from several runs. Give --device-memory those of one.")
        budget = _show_fit([list(ranks.values()) for ranks in engines.values()], device, arguments)
    elif budget is not None:
        for ranks in engines.values():
            path = max(ranks, key=lambda path: sum(ranks[path].needed_at_once.values()))
            _show_budget(path, ranks[path], budget)
    else:
        print("\n\n".join(_describe(ranks) for ranks in engines.values()))
    if arguments.plot is not None:
        plot(list(reports.values()), arguments.plot, budget)


def _group_by_engine(reports: dict[Path, Report]) -> dict[tuple[Path, int, bool, int], dict[Path, Report]]:
    """Groups the ranks' reports by folder, engine number, whether the engine was patched, and run."""
    engines: dict[tuple[Path, int, bool, int], dict[Path, Report]] = defaultdict(dict)
    for path, report in reports.items():
        key = (path.parent, report.engine, report.patched)
        # A second file for the same rank must come from another run.
        run = 0
        while any(other.rank == report.rank for other in engines[(*key, run)].values()):
            run += 1
        engines[(*key, run)][path] = report
    return engines


def _show_budget(path: Path, report: Report, budget: int) -> None:
    values = report.suggest(budget)
    notes = [
        advice.unseen(report),
        "--budget counts gathered parameters alone. To fit a whole device, give its size to --device-memory.",
        f"For zero_optimization, with the patch on, from {path}:",
    ]
    print(*filter(None, notes), sep="\n", file=sys.stderr)
    print(json.dumps(values, indent=2))


def _show_fit(engines: list[list[Report]], device: int, arguments: Namespace) -> int:
    """Prints settings that fit the device, and returns the most bytes that are gathered under them."""
    config = config_file.read(arguments.config) if arguments.config else None
    is_the_input = arguments.write and arguments.write.exists() and arguments.write.samefile(arguments.config)
    if is_the_input and not arguments.overwrite:
        raise Zero3CkptError(f"--write would replace {arguments.config}. Name another file, or add --overwrite.")
    job = search.Job.of(engines, config, arguments.ranks, arguments.ranks_per_node)
    settings = job.fit(device)
    print(job.describe(settings, device))
    print(job.describe_traffic(settings, device))
    print(f"For zero_optimization, with the patch on:\n{json.dumps(job.to_write(settings), indent=2)}")
    if config is not None and arguments.write:
        config_file.write(arguments.write, config, job.to_write(settings))
        print(f"Wrote {arguments.write}.")
    return job.engines[0].gathered(settings)


def _in_folder(folder: Path) -> list[Path]:
    """The reports of the latest run that was watched into this folder."""
    paths = sorted(folder.glob("*.json"))
    marker = folder / RUN_MARKER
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
