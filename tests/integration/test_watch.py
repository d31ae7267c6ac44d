"""The residency report."""

import contextlib
import dataclasses
import gc
import json
import re

import deepspeed
import pytest
import torch

import zero3_ckpt
from tests.support import commands, jobs, loops, models, ranks
from tests.support.models import BLOCKS, Keyword, Model, features
from tests.support.ranks import on_ranks
from tests.support.training import (
    Meter,
    batch,
    engine_for,
    make_config,
    stock,
    stock_defaults,
    take_steps,
    torch_linear,
    weights_of,
)
from zero3_ckpt.diagnostics._report import advice
from zero3_ckpt.diagnostics._watching.timeline import MOST_POINTS


@pytest.fixture(scope="module", autouse=True)
def new_ranks():
    """On CPU the watcher asks malloc for its total, which is ten times slower on the heap that earlier tests leave."""
    ranks.close_pools()


def watched(model, zero=None, steps=3):
    with engine_for(model, zero) as engine:
        meter = Meter(model)
        with zero3_ckpt.watch(engine) as report:
            take_steps(engine, steps)
    return report, meter


def before_and_after():
    with stock():
        before = watched(Model(block=Keyword, depth=8))[0]
    return before, watched(Model(block=Keyword, depth=8))[0]


@pytest.fixture(scope="module")
def reports():
    return ranks.run(before_and_after)[0]


def test_stock_names_the_leaking_modules_and_patched_none(reports):
    before, after = reports
    assert {"blocks.3", "blocks.7"} <= set(before.leaking_modules) and "blocks." in str(before)
    assert before.verdict.startswith("Leak") and "import zero3_ckpt.patch" in before.next_step
    assert not before.patched and after.patched
    assert after.leaking_modules == {} and after.verdict.startswith("No leak")
    assert after.backward_peak_share < 0.15 < 0.4 < before.backward_peak_share
    assert str(after).splitlines()[-1].startswith("Next:") and after.steps == 3


@pytest.mark.parametrize("mode", ["nonreentrant", *ranks.slow("off", "reentrant")])
@on_ranks
def test_no_false_leak_and_the_true_peak_on_patched_engines(mode):
    for index, block in enumerate(BLOCKS.values()):
        report, meter = watched(Model(mode=mode, frozen=index % 2, block=block, depth=2), steps=1)
        assert report.leaking_modules == {}, (block, report.leaking_modules)
        if block is not models.ReturnedBias:  # the meter leaves returned parameters out
            assert report.backward_peak_bytes == 4 * meter.peak, block
            assert report.forward_peak_bytes == 4 * meter.forward_peak, block


@on_ranks
def test_no_false_leak_on_stock():
    with stock():
        assert watched(Model(models.single))[0].leaking_modules == {}


@pytest.mark.parametrize("patched", [False, True])
@on_ranks
def test_watching_changes_no_result_and_leaves_nothing_behind(patched):
    (zero3_ckpt.install if patched else zero3_ckpt.uninstall)()
    model, twin = Model(), Model()
    with engine_for(model) as engine, engine_for(twin) as unwatched:
        hooks = len(model._forward_hooks)
        with zero3_ckpt.watch(engine):
            take_steps(engine, 3)
        take_steps(unwatched, 3)
        torch.testing.assert_close(weights_of(model), weights_of(twin), rtol=0, atol=0)
        assert len(model._forward_hooks) == hooks


@on_ranks
def test_what_settings_keep_is_told_apart():
    keeping = {"stage3_max_reuse_distance": 10**9, "stage3_prefetch_bucket_size": 1}  # Reuse needs prefetch on.
    reuse = watched(Model(), {**keeping, "stage3_param_persistence_threshold": 16})[0]
    assert reuse.backward_peak_share == 1 and reuse.leaked_bytes == 0
    assert reuse.kept_bytes["stage3_param_persistence_threshold"] == 4 * (16 + 4 * 32)
    assert reuse.kept_bytes["stage3_max_reuse_distance"] > reuse.model_bytes / 2
    assert "by design" in reuse.verdict and "stage3_max_reuse_distance" in reuse.next_step
    prefetch = watched(Model(depth=3), {"stage3_prefetch_bucket_size": 600})[0]
    assert prefetch.kept_bytes["stage3_prefetch_bucket_size"] > 0
    assert "stage3_max_live_parameters" in prefetch.next_step


@on_ranks
def test_waiting_gradients():
    with stock():
        before = watched(Model(mode="nonreentrant", depth=12), {"reduce_bucket_size": 300})[0]
    after = watched(Model(mode="nonreentrant", depth=12), {"reduce_bucket_size": 300})[0]
    assert before.gradient_peak_bytes > 0.8 * before.model_bytes
    assert 0 < after.gradient_peak_bytes < 0.1 * after.model_bytes


@on_ranks
def test_its_memory_is_bounded():
    zero = {"stage3_param_persistence_threshold": 10**6}
    with engine_for(Model(features, depth=2), zero) as engine, zero3_ckpt.watch(engine) as report:
        with torch.no_grad():
            for _ in range(400):
                engine(*batch(0))
        counts = []
        for _ in range(2):
            for _ in range(20):
                loops.once(engine, engine.backward, *batch(0))
                engine.step()
            gc.collect()
            counts.append(len(gc.get_objects()))
    assert counts[1] - counts[0] < 20 and 0 < len(report.timeline) <= MOST_POINTS


def watch_without_an_optimizer(patched, with_backward):
    """The backward is one that passes through a frozen reward model, on its way to the model that is trained."""

    def program(job):
        engine = job.engine(jobs.stack(8).requires_grad_(not with_backward), optimizer=None)
        zero3_ckpt.check_ranks(engine)
        with zero3_ckpt.watch(engine) as report, torch.set_grad_enabled(with_backward):
            for step in range(2):
                output = engine(job.batch(step).requires_grad_())
                if with_backward:
                    output.sum().backward()
        return report

    with contextlib.nullcontext() if patched else stock():
        return jobs.Job().run(program)


@pytest.mark.parametrize(("patched", "with_backward"), [(False, False), (True, False), (True, True)])
def test_an_engine_without_an_optimizer(patched, with_backward, tmp_path):
    report = ranks.run(watch_without_an_optimizer, patched, with_backward)[0]
    assert 0 < report.forward_peak_share < 0.5 and bool(report.backward_peak_bytes) == with_backward
    assert report.completed and report.verdict.startswith("No leak.") and not report.gradient_peak_bytes
    assert "training step" not in str(report) and "Unknown" not in str(report), report
    report.save(tmp_path / "rank0.json")
    for option in ("--budget", "--device-memory"):
        code, output = commands.zero3_ckpt("report", tmp_path, option, "24GiB")
        assert code == 0 and "was seen" not in output and '"stage3_max_live_parameters": 0' not in output, output


@pytest.mark.parametrize("kind", ["leak", "no_leak", "nothing_ran"])
def test_a_crash_is_mentioned_whatever_else_was_found(kind, reports, tmp_path):
    report = dataclasses.replace(reports[kind != "leak"], completed=False)
    if kind == "nothing_ran":
        report = dataclasses.replace(report, forward_peak_bytes=0, backward_peak_bytes=0, needed_at_once={}, holders={})
    report.save(tmp_path / "rank0.json")
    for options in ([], ["--budget", "1GiB"], ["--device-memory", "24GiB"]):
        output = commands.zero3_ckpt("report", tmp_path, *options)[1]
        assert "Unfinished: the run crashed" in output and "Traceback" not in output, output


@on_ranks
def test_the_error_that_ends_a_watch_is_named():
    with engine_for(Model()) as engine, pytest.raises(ValueError), zero3_ckpt.watch(engine) as report:
        raise ValueError("the batch is empty\nand a second line")
    assert "Unfinished: the run crashed (ValueError: the batch is empty)" in report.verdict


@on_ranks
def test_it_says_what_it_got():
    with pytest.raises(zero3_ckpt.Zero3CkptError, match="type Model"), zero3_ckpt.watch(Model()):
        pass
    with engine_for(Model(), {"stage": 2}) as engine, pytest.raises(zero3_ckpt.Zero3CkptError, match="stage 2"):
        zero3_ckpt.watch(engine).__enter__()


def test_reports_are_saved_printed_and_plotted(reports, tmp_path):
    for name, report in zip(("before", "after"), reports, strict=True):
        report.save(tmp_path / f"{name}.json")
        assert zero3_ckpt.Report.load(tmp_path / f"{name}.json") == report
    code, output = commands.zero3_ckpt("report", tmp_path, "--plot", tmp_path / "chart.png")
    assert code == 0 and all(str(report) in output for report in reports), output
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")


def test_a_report_of_format_1_still_opens():
    report = zero3_ckpt.Report.load(commands.ROOT / "tests/data/report_format_1.json")
    assert report.backward_peak_share > 0.9 and "blocks.11.up" in report.leaking_modules
    assert report.completed and report.suggest(report.model_bytes // 4)["stage3_max_live_parameters"] > 0


@pytest.mark.parametrize(
    ("patched", "mode"), [(False, "nonreentrant"), *ranks.slow((True, "off"), (True, "reentrant"))]
)
@on_ranks
def test_suggested_settings_meet_their_budget_at_the_first_try(patched, mode):
    with contextlib.nullcontext() if patched else stock():
        report = watched(Model(models.single, mode, depth=16), stock_defaults(), steps=2)[0]
    assert report.backward_peak_share == 1
    with pytest.raises(zero3_ckpt.Zero3CkptError, match=r"smallest that can be met is \d+ .*blocks\.") as caught:
        report.suggest(100)
    smallest = int(re.search(r"is (\d+) bytes", str(caught.value))[1])
    for budget in (report.model_bytes // 4, smallest):
        after = watched(Model(models.single, mode, depth=16), report.suggest(budget))[0]
        assert budget / 3 < max(after.forward_peak_bytes, after.backward_peak_bytes) <= budget
    assert max(after.forward_peak_bytes, after.backward_peak_bytes) == smallest


def pairs_and_a_large_head(model, a, b):
    """A checkpoint of two blocks is in use while the largest module is gathered ahead."""
    x = model.stem(a)
    for first, second in zip(model.blocks[::2], model.blocks[1::2], strict=True):
        x = model.region(lambda x, first=first, second=second: second(first(x)), x)
    return model.second_head(model.head(x)[:, :16]).pow(2).mean()


def peaks_under_budgets(mode, with_order):
    def build():
        model = Model(pairs_and_a_large_head, mode, depth=8)
        model.head, model.second_head = torch.nn.Linear(16, 60), torch.nn.Linear(16, 50)
        return model

    with stock():
        report = watched(build(), steps=1)[0]
    report = dataclasses.replace(report, order=report.order if with_order else None)
    found = []
    for budget in range(advice.smallest_budget(report), report.model_bytes * 3 // 4, 1600):
        settings = report.suggest(budget)
        with engine_for(build(), settings) as engine:
            meter = Meter(engine.module)
            take_steps(engine, 3)
        found.append((budget, 4 * meter.peak, settings["stage3_prefetch_bucket_size"] > 0))
    return found


@pytest.mark.parametrize(
    ("mode", "with_order"), [("nonreentrant", True), *ranks.slow(("off", True), ("nonreentrant", False))]
)
def test_a_budget_without_room_for_two_blocks_turns_prefetch_off(mode, with_order):
    (found,) = ranks.run(peaks_under_budgets, mode, with_order, size=ranks.SIMULATED)
    assert all(peak <= budget for budget, peak, _ in found), found
    assert not found[0][2] and found[-1][2]


@pytest.mark.parametrize("budget", ["400KiB", "0.4 mb", "400k", "409600"])
def test_a_budget_is_taken_as_people_type_it(budget):
    code, output = commands.zero3_ckpt("report", commands.ROOT / "tests/data/report_format_1.json", "--budget", budget)
    assert (
        code == 0
        and 30_000
        < json.loads(output[output.index("{") :].rpartition("}")[0] + "}")["stage3_max_live_parameters"]
        < 35_000
    )


@pytest.mark.parametrize("budget", ["1,5 GB", "2 gigs", "-1"])
def test_an_unclear_budget_is_refused(budget):
    code, output = commands.zero3_ckpt("report", "none.json", f"--budget={budget}")
    assert code == 1 and "is not a size" in output


@on_ranks
def test_weights_that_autograd_keeps_and_inherited_persistence_are_reported():
    with stock(), torch_linear():
        model = Model(models.single)
        deepspeed.initialize(model=model, config=make_config({"stage3_param_persistence_threshold": 16}))[0].destroy()
        with engine_for(model) as engine, torch_linear(), zero3_ckpt.watch(engine) as report:
            take_steps(engine)
    assert report.saved_by_autograd_bytes >= 4 * 4 * 16**2 and "Yes: autograd keeps" in str(report)
    assert report.inherited_persistent_bytes == 4 * (16 + 4 * 32) and "No leak" not in report.verdict


DAMAGE = {
    "is empty": lambda text: "",
    "cut-off": lambda text: text[:-20],
    "not JSON": lambda text: "loss,step",
    "not a zero3_ckpt report": lambda text: '{"bf16": {}}',
    "newer format version 2": lambda text: json.dumps({**json.loads(text), "format_version": 2}),
    "'steps' holds": lambda text: json.dumps({**json.loads(text), "steps": "three"}),
    "'model_bytes' holds 1000": lambda text: json.dumps({**json.loads(text), "model_bytes": 10**400}),
    "'rank' holds -1": lambda text: json.dumps({**json.loads(text), "rank": -1}),
    "larger than 32 MiB": lambda text: text + " " * 2**25,
    "'timeline' is missing": lambda text: text.replace('"timeline"', '"other"'),
}


@pytest.mark.parametrize("cause", [*DAMAGE, "No such file"])
def test_a_bad_file_gets_its_cause_named(cause, tmp_path):
    path = tmp_path / "report.json"
    if cause in DAMAGE:
        path.write_text(DAMAGE[cause]((commands.ROOT / "tests/data/report_format_1.json").read_text()))
    code, output = commands.zero3_ckpt("report", path)
    assert code == 1 and cause in output and str(path) in output and "Traceback" not in output, output
