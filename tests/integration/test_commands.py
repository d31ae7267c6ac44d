"""The `zero3-ckpt` command, the launchers and the wheel, each really started."""

import re
import signal
import subprocess
import sys

import pytest

import zero3_ckpt
from tests.support import commands
from tests.support.commands import LAUNCHER, ROOT, TWO_RANKS
from tests.support.ranks import slow

JOB = ROOT / "tests/support/foreign_job.py"


def run_job(*options, arguments=(), **variables):
    return commands.zero3_ckpt("run", *options, LAUNCHER, *arguments, SCRIPT=str(JOB), **TWO_RANKS, **variables)


@pytest.mark.slow
def test_run_reports_a_script_that_crashes_on_stock(tmp_path):
    code, output = run_job("--watch", tmp_path, ZERO3_CKPT="0")
    assert code != 0 and "AssertionError" in output and "finished step" not in output, output
    for rank in range(2):
        crashed = zero3_ckpt.Report.load(tmp_path / f"rank{rank}.json")
        assert (crashed.patched, crashed.steps, crashed.rank) == (False, 0, rank) and crashed.backward_peak_bytes
        assert not crashed.completed and "No leak" not in str(crashed)


@pytest.mark.slow
def test_run_finishes_that_script_and_reports_it(tmp_path):
    code, output = run_job("--watch", tmp_path / "patched", "--check-ranks")
    assert code == 0 and output.count("finished step 1") == 2 and "no ZeRO-3 engine" not in output, output
    for rank in range(2):
        finished = zero3_ckpt.Report.load(tmp_path / f"patched/rank{rank}.json")
        assert (finished.patched, finished.steps, finished.rank, finished.completed) == (True, 2, rank, True)
    code, output = commands.zero3_ckpt("report", tmp_path / "patched")
    assert output.count("ZeRO-3 peaks") == 1 and "rank1.json" in output and "The worst is" in output, output
    commands.zero3_ckpt("run", "--watch", tmp_path / "patched", "true")
    code, output = commands.zero3_ckpt("report", tmp_path / "patched")
    assert code == 1 and "Left out 2 files" in output, output


def watch_reference_job(folder, ending):
    """Runs one rank with no launcher. Returns the exit code and the output."""
    words = ["run", "--watch", folder, "--check-ranks", sys.executable, ROOT / "tests/support/reference_job.py", ending]
    return commands.zero3_ckpt(*words, RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", LOCAL_SIZE="1")


@pytest.mark.slow
def test_run_watches_a_reference_engine_that_has_no_optimizer(tmp_path):
    code, output = watch_reference_job(tmp_path, "finishes")
    assert code == 0, output
    code, output = commands.zero3_ckpt("report", tmp_path)
    assert code == 0 and output.count("Verdict: No leak.") == 2 and "unfinished" not in output.lower(), output
    for option in ("--budget", "--device-memory"):
        code, output = commands.zero3_ckpt("report", tmp_path, option, "24GiB")
        assert code == 0 and "Unfinished" not in output and "was seen" not in output, output


@pytest.mark.parametrize(
    ("ending", "cause"), slow(("raises", "ValueError: the batch"), ("catches", "RuntimeError"), ("killed", "killed"))
)
def test_each_engines_report_mentions_a_crash(ending, cause, tmp_path):
    code, output = watch_reference_job(tmp_path, ending)
    assert code == 1, output
    policy, reference = (zero3_ckpt.Report.load(tmp_path / name) for name in ("rank0.json", "rank0-engine1.json"))
    assert reference.forward_peak_bytes and not policy.forward_peak_bytes, output
    for report in (policy, reference):
        assert "Unfinished" in report.verdict and cause in report.verdict, report


@pytest.mark.slow
def test_run_trains_diverging_ranks_when_asked_and_survives_an_unwritable_report(tmp_path):
    (tmp_path / "rank0.json").mkdir()
    code, output = run_job("--uneven-ranks", "--watch", tmp_path, arguments=["diverge"])
    assert code == 0 and output.count("finished step 1") == 2 and output.count("cannot write") == 1, output


@pytest.mark.slow
def test_the_example_with_mixed_batches():
    script = str(ROOT / "examples/mixed_batches.py")
    code, output = commands.zero3_ckpt(
        "run", "--uneven-ranks", ROOT / "launch/deepspeed.sh", SCRIPT=script, **TWO_RANKS
    )
    assert code == 0 and "step 3, rank 0, image False" in output and "step 3, rank 1, image True" in output, output


@pytest.mark.slow
def test_run_stops_diverging_ranks_before_their_first_step():
    code, output = run_job("--check-ranks", arguments=["diverge"])
    assert code != 0 and "finished step" not in output, output
    assert "rank 0 is about to gather blocks.0" in output and "rank 1 is about to gather blocks.1" in output, output


def test_run_passes_arguments_and_the_exit_code_and_keeps_a_sitecustomize(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("theirs = 'kept'")
    source = "import sys, sitecustomize; print(sys.argv[1:], sitecustomize.theirs, 'torch' in sys.modules); sys.exit(7)"
    found = commands.zero3_ckpt("run", sys.executable, "-c", source, "--watch", "a b", PYTHONPATH=str(tmp_path))
    no_engine = "zero3-ckpt: the command made no ZeRO-3 engine on this machine, so nothing was patched.\n"
    assert found == (7, "['--watch', 'a b'] kept False\n" + no_engine)


def test_run_passes_signals():
    source = "import signal; signal.signal(signal.SIGTERM, lambda *_: exit(9)); print(flush=True); signal.pause()"
    words = [sys.executable, "-m", "zero3_ckpt", "run", "--", sys.executable, "-c", source]
    with subprocess.Popen(words, env=commands.environment(), stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGTERM)
        assert process.wait(60) == 9


@pytest.mark.parametrize(
    ("words", "code", "message"),
    [
        ([], 2, "needs a command"),
        (["no-such-program"], 127, "no-such-program"),
        (["--watch", JOB, "true"], 1, "folder"),
    ],
)
def test_run_refuses(words, code, message):
    actual, output = commands.zero3_ckpt("run", *words)
    assert actual == code and message in output and "Traceback" not in output, output


@pytest.mark.slow
def test_check():
    code, output = commands.zero3_ckpt("check")
    assert code == 0 and "DeepSpeed 0." in output and re.search(r"OK: stock has [3-6] of these", output), output
    assert re.search(r"reduce bucket +crash \(\w+\) +absent", output), output


@pytest.mark.slow
def test_check_fails_where_the_patch_does_not_work(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import zero3_ckpt; zero3_ckpt.install = lambda: None")
    code, output = commands.zero3_ckpt("check", PYTHONPATH=str(tmp_path))
    assert code == 1 and "FAILED" in output, output


@pytest.mark.parametrize("ranks", [TWO_RANKS, pytest.param({"RANKS": "1"}, marks=pytest.mark.gpu)], ids=["two", "one"])
@pytest.mark.parametrize("launcher", slow("torchrun", "deepspeed", "accelerate", "mpiexec"))
def test_launchers(launcher, ranks):
    arguments = [] if launcher == "accelerate" else ["--checkpointing", "reentrant", "--depth", "3"]
    code, output = commands.command(ROOT / f"launch/{launcher}.sh", *arguments, **ranks)
    assert code == 0 and f"step 2 on {ranks['RANKS']} ranks" in output and "patched engine, 3 steps" in output, output


@pytest.mark.parametrize("config", slow("zero3", "zero3_cpu_offload"))
def test_auto_configs_under_accelerate(config):
    code, output = commands.command(ROOT / "launch/accelerate.sh", CONFIG=f"ds_configs/auto/{config}.json", **TWO_RANKS)
    assert code == 0 and "step 2 on 2 ranks" in output and "patched engine, 3 steps" in output, output
