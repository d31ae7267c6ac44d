"""`zero3-ckpt report --device-memory`: its prediction against measured peaks, and the config that it writes."""

import contextlib
import dataclasses
import gc
import json
import math
import re

import pytest
import torch

import zero3_ckpt
from tests.support import commands, ranks
from tests.support.training import (
    device,
    engine_for,
    make_config,
    peak_bytes,
    stock,
    stock_defaults,
    without_lasting_hpz,
)
from zero3_ckpt.diagnostics._fit.search import Job
from zero3_ckpt.diagnostics._report.measurements import REUSE

WIDTH, LAYERS, VOCABULARY = 512, 8, 2000
OFFLOAD = {"offload_optimizer": {"device": "cpu"}}  # The optimizer's step then does not set the peak.


def build(family, tuning):
    import peft
    import transformers

    sizes = {"vocab_size": VOCABULARY, "hidden_size": WIDTH, "num_hidden_layers": LAYERS, "num_attention_heads": 4}
    kind, more = {
        "llama": (transformers.AutoModelForCausalLM, {"intermediate_size": 4 * WIDTH, "use_cache": False}),
        "bert": (transformers.AutoModelForMaskedLM, {"intermediate_size": 4 * WIDTH}),
        "t5": (transformers.AutoModelForSeq2SeqLM, {"d_ff": 4 * WIDTH, "decoder_start_token_id": 0}),
    }[family]
    model = kind.from_config(transformers.AutoConfig.for_model(family, **sizes, **more))
    if tuning == "lora":
        model.gradient_checkpointing_enable({"use_reentrant": False})
        peft.inject_adapter_in_model(peft.LoraConfig(r=4, target_modules="all-linear"), model)
    return model.train()


def adam(model):
    return torch.optim.AdamW([parameter for parameter in model.parameters() if parameter.requires_grad])


def step(engine, tokens):
    ids = torch.randint(VOCABULARY, (2, tokens), device=device())
    engine.backward(engine(input_ids=ids, labels=ids).loss)
    engine.step()


def watched(family, tuning, tokens, is_patched=True):
    gc.collect()
    with contextlib.nullcontext() if is_patched else stock():
        zero = {**stock_defaults(), "stage3_param_persistence_threshold": 10 * WIDTH}
        with engine_for(build(family, tuning), zero, adam) as engine, zero3_ckpt.watch(engine) as report:
            for _ in range(2):
                step(engine, tokens)
    return report


def measured(family, tuning, tokens, settings):
    """Every tensor on the device before the first step, and the allocator's peak above that in three steps."""
    gc.collect()
    with without_lasting_hpz(), engine_for(build(family, tuning), settings, adam) as engine:
        if device().type == "cuda":
            torch.cuda.reset_peak_memory_stats()
            for _ in range(3):
                step(engine, tokens)
            return torch.cuda.memory_stats()["active_bytes.all.peak"]
        storages = [
            item.untyped_storage() for item in gc.get_objects() if type(item) in (torch.Tensor, torch.nn.Parameter)
        ]
        before = sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())
        del storages
        # The profiler misses the release of what it has not seen allocated, so it starts before any weight is kept.
        return before + peak_bytes(lambda: [step(engine, tokens) for _ in range(3)])


def choices(job):
    """The settings for a roomy device, for one that holds a part of the model, and for the two tightest kinds."""

    def fit(peak):
        return job.fit(math.ceil((peak + job._reserve(0)) / 0.95) + 1)

    roomy = fit(2**40)
    frugal = job._frugal()
    two_blocks = job._with_prefetch(1, job.peak(roomy)) | {REUSE: 0}
    # The cache takes only a part of what is free, so the second device has no room for the whole model.
    found = [roomy, fit(1.3 * job.peak(roomy)), fit(job.peak(two_blocks)), frugal]
    return [settings for index, settings in enumerate(found) if settings not in found[:index]]


@pytest.mark.parametrize(
    ("family", "tuning", "tokens", "is_patched"),
    [
        ("llama", "full", 16, True),
        *ranks.slow(("llama", "full", 64, False), ("llama", "lora", 128, True), ("llama", "lora", 128, False)),
        *ranks.slow(("bert", "full", 64, True), ("bert", "lora", 128, False)),
        *ranks.slow(("t5", "full", 32, False), ("t5", "lora", 128, True)),
    ],
)
def test_the_prediction_is_within_15_percent_and_never_under(family, tuning, tokens, is_patched):
    (report,) = ranks.run(watched, family, tuning, tokens, is_patched, size=ranks.SIMULATED)
    job, ratios = Job.of([[report]], None, None), []
    for settings in choices(job):
        (peak,) = ranks.run(measured, family, tuning, tokens, settings, size=ranks.SIMULATED)
        ratios.append(job.peak(settings) / peak)
    print(f"{family}, {tuning}: predicted over measured is {min(ratios):.2f} to {max(ratios):.2f}")
    assert ratios and all(1 <= ratio <= 1.15 for ratio in ratios), ratios


@pytest.mark.slow
@pytest.mark.parametrize("tuning", ["full", "lora"])
def test_the_prediction_with_hpz_is_never_under(tuning):
    (report,) = ranks.run(watched, "llama", tuning, 16, size=ranks.SIMULATED)
    job = Job.of([[report]], None, None, ranks_per_node=4)
    settings = job.fit(job.peak(job.fit(2**40)) * 3 // 4)
    (peak,) = ranks.run(measured, "llama", tuning, 16, settings, size=ranks.SIMULATED)
    print(f"llama, {tuning}, hpZ: predicted over measured is {job.peak(settings) / peak:.2f}")
    assert settings["zero_hpz_partition_size"] == 4 and peak <= job.peak(settings)


@pytest.fixture(scope="module")
def report():
    return ranks.run(watched, "llama", "full", 16, size=ranks.SIMULATED)[0]


@pytest.fixture
def ask(report, tmp_path):
    """Runs the command on the report, with a copy of a ready config in which one more entry is automatic."""
    config = json.loads((commands.ROOT / "ds_configs/auto/zero3.json").read_text())
    config["zero_optimization"]["stage3_param_persistence_threshold"] = "auto"
    (tmp_path / "in.json").write_text(json.dumps(config))

    def run(size, *options, **changes):
        dataclasses.replace(report, **changes).save(tmp_path / "reports/rank0.json")
        return commands.zero3_ckpt("report", "reports", "--device-memory", size, *options, cwd=tmp_path)

    return run


def test_it_writes_the_users_config_with_the_fitting_values(ask, tmp_path):
    before = (tmp_path / "in.json").read_text()
    code, output = ask("350MiB", "--config", "in.json", "--write", "out.json")
    assert code == 0 and all(row in output for row in ("gradient shards", "optimizer states", "activations")), output
    given, written = json.loads(before), json.loads((tmp_path / "out.json").read_text())
    zero, fitted = given.pop("zero_optimization"), written.pop("zero_optimization")
    assert written == given and list(fitted) == list(zero) and fitted["stage3_param_persistence_threshold"] == "auto"
    assert 0 < fitted["stage3_max_reuse_distance"] == fitted["stage3_max_live_parameters"] < 30_000_000
    assert re.search(r"as watched +as below\n  by each rank +[\d.]+ MiB +[\d.]+ MiB", output), output
    code, output = ask("200MiB", "--config", "in.json", "--write", tmp_path / "in.json")
    assert code == 1 and "--overwrite" in output and (tmp_path / "in.json").read_text() == before
    assert ask("350MiB", "--config", "in.json", "--write", "in.json", "--overwrite")[0] == 0
    assert (tmp_path / "in.json").read_text() == (tmp_path / "out.json").read_text()


def test_more_memory_never_sends_more(report):
    job = Job.of([[report]], None, None)
    sent = [job.traffic(settings).by_each_rank for settings in choices(job)]
    assert sent == sorted(sent) and sent[0] < sent[1] < sent[-1]


def test_the_limits_leave_the_room_that_the_cache_leaves(report):
    job, device = Job.of([[report]], None, None), 350 * 2**20
    whole, fitted = job.fit(2**40), job.fit(device)
    assert job.peak(whole) < 0.95 * device and job.granted(fitted, device) == fitted
    assert job.granted(whole, device)[REUSE] == pytest.approx(fitted[REUSE], rel=0.01) and fitted[REUSE] > 0
    assert job.peak(fitted) < (device + job.peak({**fitted, REUSE: 0})) / 2


def test_a_job_that_spans_nodes_gets_hpz_where_that_fits(ask, report, tmp_path):
    options = ["--ranks", "16", "--config", "in.json", "--write", "out.json"]

    def hpz_ranks():
        return json.loads((tmp_path / "out.json").read_text())["zero_optimization"].get("zero_hpz_partition_size")

    code, output = ask("1GiB", *options)
    assert code == 0 and hpz_ranks() is None and "each node" not in output, output
    code, output = ask("1GiB", *options, "--ranks-per-node", "4")
    assert code == 0 and hpz_ranks() == 4 and "by each node of 4 ranks" in output, output
    assert ask("1GiB", *options, footprint={**report.footprint, "ranks_per_node": 2})[0] == 0 and hpz_ranks() == 2
    assert ask("170MiB", *options, "--ranks-per-node", "2")[0] == 0 and hpz_ranks() is None
    code, output = ask("1GiB", *options, "--ranks-per-node", "5")
    assert code == 1 and "do not fill nodes of 5" in output, output


def test_a_report_without_an_order_of_calls_gets_settings_and_a_damaged_one_an_error(ask, report):
    older = {
        key: value
        for key, value in report.footprint.items()
        if key not in ("ranks_per_node", "hpz_ranks", "has_plain_shards", "uses_gloo")
    }
    code, output = ask("250MiB", order=None, footprint=older)
    assert code == 0 and "no record of a whole step" in output and "stage3_max_live_parameters" in output, output
    code, output = ask("250MiB", order={**report.order, "modules": []})
    assert code == 1 and "damaged" in output and "Traceback" not in output, output


def test_the_command_needs_no_torch(ask, tmp_path):
    (tmp_path / "hidden").mkdir()
    (tmp_path / "hidden/torch.py").write_text("raise ImportError('torch is hidden')")
    assert ask("200MiB")[0] == 0
    path = f"{tmp_path / 'hidden'}:{commands.ROOT}"
    code, output = commands.zero3_ckpt("report", tmp_path / "reports", "--device-memory", "200MiB", PYTHONPATH=path)
    assert code == 0 and "by each rank" in output, output


def test_where_nothing_fits_it_says_what_would(ask, tmp_path):
    code, output = ask("90MiB", "--config", "in.json", "--write", "out.json")
    assert code == 1 and "Offload: set offload_optimizer to" in output and not (tmp_path / "out.json").exists(), output
    enough = re.search(r"More ranks: (\d+) are enough", output)[1]
    assert ask("90MiB", "--ranks", enough)[0] == 0 and ask("90MiB", "--ranks", int(enough) // 2)[0] == 1
    (tmp_path / "in.json").write_text('{"zero_optimization": {"stage": 3, "offload_optimizer": {"device": "cpu"}}}')
    assert ask("90MiB", "--config", "in.json")[0] == 0


def test_prefetch_goes_off_last_and_an_automatic_one_is_named(report):
    job = Job.of([[report]], {"zero_optimization": {"stage": 3, **OFFLOAD}}, None)
    size = math.ceil((job.peak(job._frugal()) + job._reserve(0)) / 0.95) + 1
    assert job.fit(size)["stage3_prefetch_bucket_size"] == 0 < job.fit(4 * size)["stage3_prefetch_bucket_size"]
    config = {"zero_optimization": {"stage": 3, "stage3_prefetch_bucket_size": "auto", **OFFLOAD}}
    with pytest.raises(zero3_ckpt.Zero3CkptError, match='set stage3_prefetch_bucket_size to 0, in place of "auto"'):
        Job.of([[report]], config, None).fit(size)


def test_a_report_of_a_crash_says_what_it_lacks_and_spends_nothing(ask, report, tmp_path):
    crash = {"completed": False, "steps": 0, "backward_peak_bytes": 0, "backward_starts_at": None}
    code, output = ask("24GiB", "--plot", "chart.png", **crash)
    assert code == 0 and "No backward was seen" in output and '"stage3_max_live_parameters": 0' in output, output
    assert (tmp_path / "chart.png").exists()
    with pytest.raises(zero3_ckpt.Zero3CkptError, match="No backward was seen"):
        dataclasses.replace(report, **crash).suggest(report.footprint["block"] - 1)


@pytest.mark.parametrize("name", ["report_format_1.json", "report_format_1_release_0_2.json"])
def test_an_older_report_opens_and_says_what_it_lacks(name):
    path = commands.ROOT / "tests/data" / name
    assert commands.zero3_ckpt("report", path, "--budget", "1MiB")[0] == 0
    code, output = commands.zero3_ckpt("report", path, "--device-memory", "24GiB")
    assert code == 1 and "no figures for activations" in output and "Watch the job again" in output, output


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"zero_optimization": {"stage": 2}}', '"stage": 3'),
        ('{"zero_optimization": {"stage": 3', "not a valid config"),
        ('{"zero_optimization": {"stage": 3, "stage": 3}}', "'stage' twice"),
    ],
)
def test_a_bad_config_gets_its_cause_named(ask, tmp_path, text, cause):
    (tmp_path / "in.json").write_text(text)
    code, output = ask("24GiB", "--config", "in.json")
    assert code == 1 and cause in output and "Traceback" not in output, output


@pytest.mark.slow
def test_one_try_takes_a_job_that_dies_under_a_memory_cap_to_one_that_fits(tmp_path):
    config = make_config({**stock_defaults(), "reduce_bucket_size": 10**6})
    (tmp_path / "in.json").write_text(json.dumps(config))
    job = {"SCRIPT": str(commands.ROOT / "tests/support/capped_job.py"), "DS_ACCELERATOR": "cpu", "RANKS": "2"}
    job["MALLOC_MMAP_THRESHOLD_"] = "65536"  # Otherwise glibc keeps freed tensors, and they count against the cap.
    launcher = commands.ROOT / "launch/torchrun.sh"
    code, output = commands.zero3_ckpt(
        "run", "--watch", "reports", launcher, "in.json", "600", cwd=tmp_path, ZERO3_CKPT="0", **job
    )
    assert code != 0 and "can't allocate memory" in output, output
    words = ["report", "reports", "--device-memory", "600MiB", "--config", "in.json", "--write", "out.json"]
    code, output = commands.zero3_ckpt(*words, cwd=tmp_path)
    assert code == 0, output
    predicted = re.search(r"predicted peak of a training step +([\d.]+) MiB", output)[1]
    assert float(predicted) < 600
    code, output = commands.zero3_ckpt("run", launcher, "out.json", predicted, cwd=tmp_path, **job)
    assert code == 0 and output.count("finished step 5") == 2, output
