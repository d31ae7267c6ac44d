"""The `zero3-ckpt` command."""

import argparse
import math
import os
import sys
from pathlib import Path

import zero3_ckpt
from zero3_ckpt._errors import Zero3CkptError


def _seconds(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise ValueError(text)
    return float(text)


def _count(text: str) -> int:
    if not 0 < int(text) < 2**31:
        raise ValueError(text)
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="zero3-ckpt", description="Patch, check and inspect DeepSpeed ZeRO-3 jobs.")
    parser.add_argument("--version", action="version", version=f"zero3_ckpt {zero3_ckpt.__version__}")
    actions = parser.add_subparsers(dest="action", required=True)
    run = actions.add_parser("run", help="run a command with the patch in each of its Python processes")
    run.add_argument("--watch", type=Path, metavar="DIR", help="write a report for each rank into DIR")
    run.add_argument("--check-ranks", action="store_true", help="stop when ranks take different branches")
    run.add_argument("--rank-timeout", type=_seconds, metavar="SECONDS", help="how long a rank waits for others")
    run.add_argument("--uneven-ranks", action="store_true", help="train ranks that call different modules")
    run.add_argument("command", nargs=argparse.REMAINDER, metavar="COMMAND...")
    actions.add_parser("check", help="test this installation, stock and patched, on two ranks")
    report = actions.add_parser("report", help="print or plot saved reports")
    report.add_argument("files", type=Path, nargs="+", metavar="FILE", help="a report, or a folder of them")
    report.add_argument("--plot", type=Path, metavar="OUT", help="also draw them on one chart")
    question = report.add_mutually_exclusive_group()
    question.add_argument("--budget", metavar="SIZE", help="print settings that gather at most this much, as in 2GiB")
    question.add_argument("--device-memory", metavar="SIZE", help="fit the whole job into one device, as in 24GiB")
    report.add_argument("--config", type=Path, metavar="IN", help="the job's DeepSpeed config, for --device-memory")
    report.add_argument("--write", type=Path, metavar="OUT", help="write that config with the fitting values")
    report.add_argument("--overwrite", action="store_true", help="let --write replace the file given to --config")
    report.add_argument("--ranks", type=_count, metavar="N", help="answer for this many ranks")
    report.add_argument("--ranks-per-node", type=_count, metavar="N", help="answer for nodes of this many ranks")
    return parser


def main() -> int:
    parser = _parser()
    arguments = parser.parse_args()
    try:
        if arguments.action == "run":
            from zero3_ckpt.diagnostics._command.run import run

            command = arguments.command[1:] if arguments.command[:1] == ["--"] else arguments.command
            if not command:
                parser.error("run needs a command, as in: zero3-ckpt run deepspeed train.py")
            if arguments.rank_timeout and not (arguments.check_ranks or arguments.uneven_ranks):
                parser.error("--rank-timeout needs --check-ranks or --uneven-ranks")
            rank_timeout = arguments.rank_timeout or (60.0 if arguments.check_ranks else None)
            run(command, arguments.watch, rank_timeout, arguments.uneven_ranks)
        if arguments.action == "check":
            from zero3_ckpt.diagnostics._command.check import check

            return check()
        from zero3_ckpt.diagnostics._command.show import show

        job_options = (arguments.config, arguments.write, arguments.ranks, arguments.ranks_per_node)
        if arguments.device_memory is None and any(job_options):
            parser.error("--config, --write, --ranks and --ranks-per-node need --device-memory")
        if arguments.write and not arguments.config:
            parser.error("--write needs --config, the file to start from")
        sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
        show(arguments)
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python would flush again at exit.
        print("zero3-ckpt: the output was closed before all of it was written.", file=sys.stderr)
        return 1
    except Zero3CkptError as error:
        print(f"zero3-ckpt: {error}", file=sys.stderr)
        return 1
    return 0
