"""Resuming on another number of ranks, from checkpoints that stock DeepSpeed wrote."""

import shutil
import zipfile
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import deepspeed
import pytest
import torch
import torch.distributed as dist

import zero3_ckpt
from tests.support import ranks, resuming, training
from tests.support.ranks import slow, spread
from tests.support.resuming import STEPS, Setup

TAG = f"global_step{STEPS}"
CPU = {"device": "cpu"}
BF16 = {"bf16": {"enabled": True}}
UNIVERSAL = {"checkpoint": {"load_universal": True}}
# Without a large epsilon, Adam turns the rounding of a gradient near zero into a whole step.
ADAM = Setup(options={"eps": 1e-3})
SETUPS = {
    "adam": ADAM,
    "sub_groups": replace(ADAM, zero={"sub_group_size": 20}),
    "bf16": replace(ADAM, config=BF16),
    "fp16": replace(ADAM, config={"fp16": {"enabled": True, "initial_scale_power": 4, "loss_scale_window": 2}}),
    "offload": replace(ADAM, zero={"offload_optimizer": CPU, "offload_param": CPU}),
    "persistent": replace(ADAM, zero=training.stock_defaults()),
    "amsgrad": Setup(options={"eps": 1e-3, "amsgrad": True}),
    "momentum": Setup("SGD", {"momentum": 0.9}),
    "stateless": Setup("SGD"),
    "older_format": replace(ADAM, config={"checkpoint": {"checkpoint_serialization": False}}),
}


def save(setup, folder, size=2, **options):
    return ranks.run(resuming.save, replace(setup, is_stock=True), folder, size=size, **options)[0]


def assert_same(actual, expected, kinds=None):
    kinds = kinds or list(expected)
    torch.testing.assert_close({k: actual[k] for k in kinds}, {k: expected[k] for k in kinds}, rtol=0, atol=0)


def assert_resumes(setup, folder, size, saved, unbroken, **options):
    is_16_bit = {"bf16", "fp16"} & setup.config.keys()
    for _, loaded, trained in ranks.run(resuming.resume, setup, folder, size=size, **options):
        assert_same(loaded, saved)
        torch.testing.assert_close(trained["masters"], unbroken["masters"], rtol=0, atol=5e-4 if is_16_bit else 1e-6)
        assert_same(trained, unbroken, ["rest", "buffers"])


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    return folder, *save(ADAM, folder)


@pytest.fixture
def folder(original, tmp_path):
    """A copy of the checkpoint of two ranks, which a test may damage."""
    return shutil.copytree(original[0], tmp_path / "copy")


@pytest.mark.core
@pytest.mark.parametrize("size", [1, 2, 3])
def test_it_follows_plain_pytorch_and_leaves_the_files_alone(original, size):
    folder, saved, unbroken = original
    before = contents(folder)
    assert_resumes(ADAM, folder, size, saved, unbroken)
    assert contents(folder) == before
    plain = {name: weight.double().numpy() for name, weight in resuming.plain_weights(ADAM).items()}
    torch.testing.assert_close(unbroken["weights"], plain, rtol=0, atol=1e-5)


@pytest.mark.parametrize("name", ["bf16", *slow(*sorted(SETUPS.keys() - {"bf16"}))])
@pytest.mark.parametrize(("saved_size", "size"), [(3, 2), *slow((1, 3))])
def test_every_state_is_restored_exactly(name, saved_size, size, tmp_path):
    assert_resumes(SETUPS[name], tmp_path, size, *save(SETUPS[name], tmp_path, saved_size))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["bf16", "offload"])
def test_on_the_second_device(name, tmp_path):
    states = save(SETUPS[name], tmp_path, size=1)
    assert_resumes(SETUPS[name], tmp_path, 2, *states, on_second_device=True)
    next(tmp_path.glob("*/*optim_states.pt")).unlink()
    for message in ranks.run(resuming.refusal, SETUPS[name], tmp_path, on_second_device=True):
        assert "is missing" in message


@pytest.mark.parametrize(
    "changes", [{"groups": ADAM.groups[::-1]}, {"zero": {"sub_group_size": 20}}], ids=["group_order", "sub_groups"]
)
def test_the_same_ranks_may_be_cut_differently(original, changes):
    folder, saved, unbroken = original
    assert_resumes(replace(ADAM, **changes), folder, 2, saved, unbroken)


@pytest.mark.slow
def test_stock_loads_what_a_resumed_job_saves(original, tmp_path):
    folder, saved, unbroken = original
    ranks.run(load_and_save, folder, tmp_path, size=3)
    assert_resumes(replace(ADAM, is_stock=True), tmp_path, 3, saved, unbroken)


def load_and_save(source, destination):
    with ADAM.engine(seed=1) as engine:
        path, client_state = engine.load_checkpoint(source)
        engine.save_checkpoint(destination)
        resuming.train(engine)
        return Path(path).name, client_state["note"].item()


def test_saving_over_a_checkpoint_of_more_ranks(original, folder):
    stale = {path: data for path, data in contents(folder).items() if "pp_rank_1" in path.name}
    assert ranks.run(load_and_save, folder, folder, size=1) == [("zero_pp_rank_0_mp_rank_00_model_states.pt", 0)]
    assert len(stale) == 2 and not any(map(Path.exists, stale))
    for path, data in stale.items():
        path.write_bytes(data)  # Stock leaves them there, and they must not count.
    assert_resumes(ADAM, folder, 2, *original[1:])


@pytest.mark.core
@pytest.mark.parametrize("options", [{"load_module_only": True}, {"load_optimizer_states": False}], ids=str)
@pytest.mark.parametrize("size", [2, *slow(3)])
def test_weights_only(original, folder, options, size):
    (folder / "latest").write_text("another_tag")
    for before, loaded, _ in ranks.run(resuming.resume, ADAM, folder, tag=TAG, size=size, **options):
        assert_same(loaded, original[1], ["weights", "masters", "buffers"])
        assert_same(loaded, before, ["states", "rest"] if "load_module_only" in options else ["states"])


@pytest.mark.parametrize("changes", [{"frozen": 2}, {"has_extra_layer": True}], ids=str)
def test_weights_only_into_a_changed_model(original, changes):
    folder, saved, _ = original
    options = {"load_module_only": True, "load_module_strict": False}
    for before, loaded, _ in ranks.run(resuming.resume, replace(ADAM, **changes), folder, **options):
        assert_same(loaded, {"weights": before["weights"] | saved["weights"]})


def load_without_an_optimizer(folder):
    model = ADAM.build(seed=1)[0]
    with training.engine_for(model, training.stock_defaults(), optimizer=lambda model: None) as engine, torch.no_grad():
        inputs = resuming.batch(0, ADAM.width).to(engine.device)
        engine(inputs)
        engine.load_checkpoint(folder, load_module_only=True)
        return engine(inputs).item()


def test_an_engine_without_an_optimizer(original):
    folder, saved, _ = original
    model = ADAM.build(seed=1)[0]
    values = saved["weights"] | saved["buffers"] | {"head.weight": saved["weights"]["layers.1.weight"]}
    model.load_state_dict({name: torch.tensor(value) for name, value in values.items()})
    expected = model(resuming.batch(0, ADAM.width)).item()
    assert ranks.run(load_without_an_optimizer, folder, size=3) == pytest.approx([expected] * 3, rel=1e-5)


def test_frozen_weights_that_were_left_out_keep_their_values(tmp_path):
    saved, _ = save(ADAM, tmp_path, exclude_frozen_parameters=True)
    assert "layers.0.weight" in ranks.run(resuming.refusal, ADAM, tmp_path, size=1)[0]
    ((before, loaded, _),) = ranks.run(resuming.resume, ADAM, tmp_path, load_module_strict=False, size=1)
    assert_same(loaded, saved | {"weights": before["weights"] | saved["masters"]})


@pytest.mark.slow
@pytest.mark.parametrize(("name", "size"), [("sub_groups", 3), ("bf16", 1), ("adam", 2)])
def test_a_universal_checkpoint(name, size, tmp_path):
    setup = SETUPS[name]
    states = save(setup, tmp_path)
    ranks.run(resuming.convert, tmp_path, TAG, size=1)
    shutil.rmtree(tmp_path / TAG)
    universal = replace(setup, config=setup.config | UNIVERSAL)
    assert_resumes(universal, tmp_path, size, *states)
    flip_a_bit(tmp_path / f"{TAG}_universal/zero/gain/exp_avg.pt")
    assert "exp_avg.pt is cut off, damaged" in ranks.run(resuming.refusal, universal, tmp_path, size=size)[0]
    (tmp_path / f"{TAG}_universal/zero/gain/exp_avg.pt").unlink()
    for message in ranks.run(resuming.refusal, universal, tmp_path, size=size):
        assert "exp_avg.pt is missing" in message


def flip_a_bit(path):
    """It changes a tensor's value, so the file still loads."""
    with zipfile.ZipFile(path) as archive:
        values = max((archive.read(name) for name in archive.namelist() if "/data/" in name), key=len)
    data = bytearray(path.read_bytes())
    data[data.index(values)] ^= 1
    path.write_bytes(data)


def cut_off(path):
    path.write_bytes(path.read_bytes()[:-100])


@pytest.mark.parametrize("size", [2, *slow(1, 3)])
@pytest.mark.parametrize(
    ("kind", "damage", "cause"),
    [
        ("optim", Path.unlink, "is missing"),
        ("model", cut_off, "is cut off"),
        ("optim", flip_a_bit, "is cut off, damaged"),
        *slow(("model", Path.unlink, "is missing"), ("optim", cut_off, "is cut off")),
        *slow(("model", flip_a_bit, "is cut off, damaged")),
    ],
)
def test_a_damaged_file_is_named_on_every_rank(folder, kind, damage, cause, size):
    path = folder / TAG / f"zero_pp_rank_1_mp_rank_00_{kind}_states.pt"
    damage(path)
    for message in ranks.run(resuming.refusal, ADAM, folder, size=size):
        assert f"{path} {cause}" in message


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["model", "optim"])
def test_a_file_of_another_save_is_refused(folder, kind, tmp_path):
    save(ADAM, tmp_path, size=3)
    name = f"{TAG}/zero_pp_rank_1_mp_rank_00_{kind}_states.pt"
    shutil.copy(tmp_path / name, folder / name)
    assert f"{name} does not belong" in ranks.run(resuming.refusal, ADAM, folder, size=1)[0]


@pytest.mark.parametrize("size", [2, *slow(3)])
@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"width": 8}, "another model: its layers.1.weight has the shape (7, 7), not (8, 8)"),
        ({"has_extra_layer": True}, "another model: it lacks layers.4.weight"),
        ({"frozen": 2}, "layers.0.weight is trained now"),
        ({"groups": (("weight", "bias", "gain"),)}, "the checkpoint has them in two"),
    ],
    ids=["shape", "extra_layer", "thawed", "groups"],
)
def test_another_job_is_refused(original, changes, cause, size):
    for message in ranks.run(resuming.refusal, replace(ADAM, **changes), original[0], size=size):
        assert cause in message


@pytest.mark.parametrize(("optimizer", "key"), [("BlockwiseSGD", "scales"), *slow(("NormedSGD", "norm"))])
def test_state_that_cannot_be_cut_anew_still_loads_on_the_same_ranks(optimizer, key, tmp_path):
    ranks.run(save_without_a_snapshot, Setup(optimizer), tmp_path)
    for message in ranks.run(load_and_report, Setup(optimizer), tmp_path, size=3):
        assert f"state '{key}' cannot be cut anew" in message
    assert ranks.run(load_and_report, Setup(optimizer), tmp_path, size=3, load_optimizer_states=False) == [STEPS] * 3
    for message in ranks.run(load_and_report, Setup(optimizer), tmp_path):
        assert "so the job goes on as it was saved" in message


def save_without_a_snapshot(setup, folder):
    with replace(setup, is_stock=True).engine(seed=0) as engine:
        resuming.train(engine)
        engine.save_checkpoint(folder)


def load_and_report(setup, folder, **options):
    """Returns the step that was reached, or the error. `folder` may have a place for the rank."""
    with setup.engine(seed=1) as engine:
        try:
            engine.load_checkpoint(str(folder).format(rank=dist.get_rank()), **options)
        except (zero3_ckpt.Zero3CkptError, zero3_ckpt.Zero3CkptWarning) as error:
            return str(error)
        return engine.global_steps


def test_on_the_same_ranks_each_needs_only_its_own_files(original, tmp_path):
    for rank in range(2):
        shutil.copytree(original[0], tmp_path / str(rank), ignore=shutil.ignore_patterns(f"*pp_rank_{1 - rank}_*"))
    assert ranks.run(load_and_report, ADAM, tmp_path / "{rank}") == [STEPS] * 2
    (tmp_path / "1/latest").unlink()
    for message in ranks.run(load_and_report, ADAM, tmp_path / "{rank}"):
        assert "the ranks find different ones" in message


def test_no_checkpoint(tmp_path):
    assert ranks.run(load_and_report, ADAM, tmp_path) == [0, 0]
    assert "There is no checkpoint at" in ranks.run(load_and_report, ADAM, tmp_path, tag="absent")[0]


def test_a_latest_file_from_an_editor(folder):
    (folder / "latest").write_bytes(f"\ufeff{TAG}\r\n".encode())
    assert ranks.run(load_and_report, ADAM, folder) == [STEPS] * 2


def test_a_changed_global_batch_size_is_reported(original):
    setup = replace(ADAM, config={"train_micro_batch_size_per_gpu": 3})
    for message in ranks.run(load_and_report, setup, original[0], size=3):
        assert "global batch size has changed from 6 on 2 ranks to 9 on 3" in message


@ranks.on_ranks
def test_parameters_that_stock_did_not_save_are_reported(tmp_path):
    def optimizer(model):
        return torch.optim.SGD([model.weight])

    with training.stock(), training.engine_for(torch.nn.Linear(4, 4), optimizer=optimizer) as engine:
        engine.save_checkpoint(tmp_path)
    warns = pytest.warns(zero3_ckpt.Zero3CkptWarning, match="no values for 1 of the parameters, such as bias")
    with training.engine_for(torch.nn.Linear(4, 4), optimizer=optimizer) as engine, warns:
        engine.load_checkpoint(tmp_path)


def freeze_for_a_while(folder, resumes, stays_frozen):
    """One layer misses the steps before the save, so its step count is behind that of its sub-group."""
    with ADAM.engine(seed=int(resumes)) as engine:
        layer = engine.module.layers[2]
        if resumes:
            layer.requires_grad_(not stays_frozen)
            engine.load_checkpoint(folder)
        else:
            resuming.train(engine)
            layer.requires_grad_(False)
            resuming.train(engine)
            engine.save_checkpoint(folder)
            layer.requires_grad_(not stays_frozen)
        resuming.train(engine)
        layer.requires_grad_(True)
        resuming.train(engine)
        return resuming.snapshot(engine)["masters"]


@pytest.mark.slow
@pytest.mark.parametrize("stays_frozen", [False, True])
def test_a_layer_that_was_frozen_in_mid_run(stays_frozen, tmp_path):
    unbroken = ranks.run(freeze_for_a_while, tmp_path, False, stays_frozen)[0]
    for size in (2, 3):
        resumed = ranks.run(freeze_for_a_while, tmp_path, True, stays_frozen, size=size)[0]
        torch.testing.assert_close(resumed, unbroken, rtol=0, atol=1e-6)


def run_in_two_parts(folder, resumes):
    """Even and odd ranks hold different models, as under tensor parallelism."""
    rank, size = dist.get_rank(), dist.get_world_size()
    pairs = [dist.new_group([first, first + 1]) for first in range(0, size, 2)]
    replicas = [dist.new_group(list(range(part, size, 2))) for part in range(2)]
    mpu = SimpleNamespace(
        get_model_parallel_rank=lambda: rank % 2,
        get_model_parallel_world_size=lambda: 2,
        get_model_parallel_group=lambda: pairs[rank // 2],
        get_data_parallel_rank=lambda: rank // 2,
        get_data_parallel_world_size=lambda: size // 2,
        get_data_parallel_group=lambda: replicas[rank % 2],
    )
    model, optimizer, scheduler = ADAM.build(seed=rank % 2 + 2 * resumes)
    config = training.make_config(train_micro_batch_size_per_gpu=12 // size)
    engine = deepspeed.initialize(model=model, optimizer=optimizer, lr_scheduler=scheduler, mpu=mpu, config=config)[0]
    if resumes:
        engine.load_checkpoint(folder)
    else:
        resuming.train(engine)
        engine.save_checkpoint(folder)
    return resuming.snapshot(engine)


@pytest.mark.slow
def test_tensor_parallelism_keeps_its_degree(tmp_path):
    saved = ranks.run(run_in_two_parts, tmp_path, False, fresh=True)
    for rank, loaded in enumerate(ranks.run(run_in_two_parts, tmp_path, True, size=4, fresh=True)):
        assert_same(loaded, saved[rank % 2])
    assert "saved with tensor parallelism" in ranks.run(resuming.refusal, ADAM, tmp_path)[0]


@pytest.mark.slow
@pytest.mark.parametrize("way", ["from_nvme", "to_nvme", "both"])
def test_nvme_offload(way, tmp_path):
    """This compiles DeepSpeed's ops, and needs libaio."""

    def on_nvme(name):
        (tmp_path / name).mkdir()
        zero = {"offload_optimizer": {"device": "nvme", "nvme_path": str(tmp_path / name)}, "sub_group_size": 2**20}
        return replace(in_memory, zero=zero, config={"aio": {"block_size": 2**16}})

    in_memory = replace(ADAM, width=1024)
    states = save(in_memory if way == "to_nvme" else on_nvme("first"), tmp_path, timeout=1500)
    assert_resumes(in_memory if way == "from_nvme" else on_nvme("second"), tmp_path, 1, *states, timeout=1500)


CLIENT_STATES = {
    "ds_config": {"ds_config": {"zero_optimization": {"stage": 3}}},
    "other_counters": {"global_steps": 12, "global_samples": 1000, "skipped_steps": 1},
    "zero_steps": {"global_steps": 0},
    "no_counts": {"global_steps": 0.5, "global_samples": "many"},
    "dp_world_size": {"dp_world_size": 16},
    "param_shapes": {"param_shapes": {"gain": ()}},
    "frozen_param_shapes": {"frozen_param_shapes": None},
    "the_rest": {"ds_version": 1, "buffer_names": None, "shared_params": 2, "optimizer": "AdamW", "mp_world_size": 1},
}


def save_with_client_state(folder, client_state, passing_ranks):
    with replace(ADAM, is_stock=True).engine(seed=0) as engine:
        resuming.train(engine)
        engine.save_checkpoint(folder, client_state=client_state if dist.get_rank() in passing_ranks else {})


def load_and_compare(folder, saved):
    with ADAM.engine(seed=1) as engine:
        try:
            engine.load_checkpoint(folder)
        except zero3_ckpt.Zero3CkptError as error:
            return str(error)
        engine.global_steps = engine.global_samples = 0
        assert_same(resuming.snapshot(engine), saved, ["weights", "masters", "states", "buffers"])


@pytest.mark.core
@pytest.mark.parametrize(("name", "passing_ranks"), spread(CLIENT_STATES, [(0, 1), (0,), (1,)]))
def test_the_clients_state_may_replace_deepspeeds_own_entries(original, name, passing_ranks, tmp_path):
    ranks.run(save_with_client_state, tmp_path, CLIENT_STATES[name], passing_ranks)
    assert ranks.run(load_and_compare, tmp_path, original[1]) == [None, None]
    (on_one_rank,) = ranks.run(load_and_compare, tmp_path, original[1], size=1)
    if name.endswith("shapes") and len(passing_ranks) == 2:
        assert "client_state has replaced" in on_one_rank and "Resume on 2 ranks" in on_one_rank
    else:
        assert on_one_rank is None


def save_twice(setup, first, second):
    with replace(setup, is_stock=True).engine(seed=0) as engine:
        for folder in (first, second):
            resuming.train(engine)
            engine.save_checkpoint(folder, "last", client_state={"global_steps": engine.global_steps + 1})


@pytest.mark.parametrize(("kind", "name"), [("model", "stateless"), ("optim", "adam")])
def test_a_file_of_a_later_step_is_refused(kind, name, tmp_path):
    ranks.run(save_twice, SETUPS[name], tmp_path / "0", tmp_path / "1")
    for message in ranks.run(load_and_report, SETUPS[name], tmp_path / "{rank}"):
        assert "the ranks find different ones" in message
    file = f"last/zero_pp_rank_1_mp_rank_00_{kind}_states.pt"
    shutil.copy(tmp_path / "1" / file, tmp_path / "0" / file)
    for message in ranks.run(resuming.refusal, SETUPS[name], tmp_path / "0"):
        assert f"{file} does not belong" in message
