"""The recipes of frameworks that pin their own libraries. `nox -s frameworks` gives each an environment."""

import os
import re
import sys

import pytest

import zero3_ckpt
from tests.support import commands
from tests.support.ranks import free_port

CPU = {"DS_ACCELERATOR": "cpu", "CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "0"}


def check(folder, *words, **variables):
    """Runs a recipe stock and patched, with nothing but variables to tell them apart."""
    losses = {}
    for is_patched in (True, False):
        reports = folder / str(is_patched)
        switches = {"ZERO3_CKPT_AUTO": "1", "ZERO3_CKPT": str(int(is_patched)), "ZERO3_CKPT_WATCH": str(reports)}
        code, output = commands.command(*words, timeout=900, **{**CPU, **switches, **variables})
        assert code == 0, output[-8000:]
        report = max(map(zero3_ckpt.Report.load, reports.glob("rank0*.json")), key=lambda report: report.steps)
        assert (report.patched, report.steps) == (is_patched, 3) and not (is_patched and report.leaked_bytes), report
        print(report)
        losses[is_patched] = commands.logged(output)
    assert losses[True][-1] < losses[True][0] and losses[True] == pytest.approx(losses[False], rel=1e-2), losses


def test_swift(tmp_path):
    words = ["swift", "rlhf", "examples/swift/dpo_lora.yaml", "--external_plugins", "examples/swift/cpu_ranks.py"]
    words += ["--use_cpu", "true", "--ddp_backend", "gloo"]
    check(tmp_path, *words, "--bf16", "false", "--fp16", "false", USE_HF="1", NPROC_PER_NODE="2")


def test_ray(tmp_path):
    on_loopback = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
    check(tmp_path, "python", "examples/ray_actors.py", **on_loopback)


def test_lightning(tmp_path):
    """It saves `last.ckpt` after each step. The resumed job has to go on as the unbroken one did."""

    def losses(folder, steps):
        words = ["torchrun", "--nproc-per-node", "2", "--master-addr", "127.0.0.1", "--master-port", free_port()]
        words += ["tests/frameworks/lightning_job.py", tmp_path / folder, steps]
        code, output = commands.command(*map(str, words), **CPU, PYTHONPATH=os.pathsep.join(["examples", *sys.path]))
        assert code == 0, output[-8000:]
        return re.findall(r"step \d+: loss \S+", output)

    unbroken = losses("unbroken", 4)
    assert len(unbroken) == 4 and losses("broken", 2) + losses("broken", 4) == unbroken
