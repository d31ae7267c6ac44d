"""What a save writes, what it leaves alone, and how it fails."""

import errno
import os
import resource
import shutil
import signal
import time
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from unittest import mock

import deepspeed
import pytest
import torch
import torch.distributed as dist
from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

import zero3_ckpt
from tests.support import jobs, ranks, resuming, training
from tests.support.ranks import slow
from tests.support.resuming import STEPS, Setup
from zero3_ckpt._channel import network

ADAM = Setup()
ASYNCHRONOUS = replace(ADAM, config={"checkpoint": {"writer": {"type": "python", "decoupled": True}}})
FILE = "last/zero_pp_rank_1_mp_rank_00_{}_states.pt"


def listing(folder):
    dist.barrier()
    found = {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}
    dist.barrier()
    return found


def assert_loads(folder, expected, setup=ADAM, **options):
    with setup.engine(seed=1) as engine:
        _, client_state = engine.load_checkpoint(folder, **options)
        torch.testing.assert_close(resuming.snapshot(engine), expected, rtol=0, atol=0)
        return client_state


@contextmanager
def no_room():
    """The kernel refuses to let a file grow, as on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2000, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


def last_bytes_lost():
    def save(contents, path, save=torch.save, **options):
        save(contents, path, **options)
        os.truncate(path, os.path.getsize(path) - 30)

    return mock.patch("torch.save", save)


def quota_reached():
    return mock.patch("torch.save", side_effect=OSError(errno.EDQUOT, "Disk quota exceeded"))


@ranks.on_ranks
@pytest.mark.parametrize("fault", [no_room, last_bytes_lost, quota_reached])
def test_a_failed_save_raises_on_every_rank_and_changes_nothing(fault, tmp_path):
    with ADAM.engine(seed=0) as engine:
        engine.save_checkpoint(tmp_path, "last")
        before = listing(tmp_path)
        resuming.train(engine)
        for tag in ("last", "new"):
            failure = pytest.raises(zero3_ckpt.Zero3CkptError, match="was not saved.*Rank 1 reports")
            with failure as raised, fault() if dist.get_rank() == 1 else nullcontext():
                engine.save_checkpoint(tmp_path, tag)
            assert isinstance(raised.value, OSError) and listing(tmp_path) == before
        resuming.train(engine)
        engine.save_checkpoint(tmp_path, "last")
        saved = resuming.snapshot(engine)
    assert_loads(tmp_path, saved)


@ranks.on_ranks
@pytest.mark.parametrize("tag", ["last", "", "a/b", "../beside", 7])
def test_the_folder_is_as_stock_leaves_it(tag, tmp_path):
    names = {}
    for is_stock in (True, False):
        folder = tmp_path / str(is_stock) / "saved"
        with replace(ADAM, is_stock=is_stock).engine(seed=0) as engine:
            for _ in range(2):
                resuming.train(engine)
                engine.save_checkpoint(folder, tag)
            saved = resuming.snapshot(engine)
        names[is_stock] = {path.relative_to(folder.parent): path.stat().st_mode for path in listing(folder.parent)}
        assert (folder / "latest").read_text() == str(tag)
    assert names[False] == names[True]
    assert_loads(folder, saved, replace(ADAM, is_stock=True))


def save(folder, setup=ADAM):
    with setup.engine(seed=0) as engine:
        resuming.train(engine)
        engine.save_checkpoint(folder, "last")
        return resuming.snapshot(engine)


def test_a_save_on_fewer_ranks_deletes_the_old_files_and_no_others(tmp_path):
    ranks.run(save, tmp_path, replace(ADAM, config={"bf16": {"enabled": True}}))
    names = ("last/zero_pp_rank_1_rng.pt", "last/more/a.pt", ".zero3_ckpt-unfinished-notes")
    own = [tmp_path / name for name in names]
    for path in own:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    (saved,) = ranks.run(save, tmp_path, size=1)
    assert [path.read_text() for path in own] == ["mine"] * 3
    assert len(list(tmp_path.glob("last/*_states.pt"))) == 2
    joined = get_fp32_state_dict_from_zero_checkpoint(tmp_path)
    torch.testing.assert_close(
        {name: joined[name].detach().double().numpy() for name in saved["masters"]}, saved["masters"]
    )


def test_the_files_of_an_engine_of_another_stage_stay(tmp_path):
    (tmp_path / "last").mkdir()
    names = ("mp_rank_00_model_states.pt", "bf16_zero_pp_rank_0_mp_rank_00_optim_states.pt")
    for name in names:
        (tmp_path / "last" / name).write_text("stage 2")
    ranks.run(save, tmp_path)
    assert [(tmp_path / "last" / name).read_text() for name in names] == ["stage 2"] * 2


@pytest.mark.slow
def test_it_converts_to_a_universal_checkpoint(tmp_path):
    saved = ranks.run(save, tmp_path)[0]
    ranks.run(resuming.convert, tmp_path, "last", size=1)
    ranks.run(assert_loads_universal, tmp_path, saved, size=3)


def assert_loads_universal(folder, saved):
    assert_loads(folder, saved, replace(ADAM, config={"checkpoint": {"load_universal": True}}))


@pytest.mark.parametrize("size", [2, *slow(1, 3)])
@pytest.mark.parametrize("kind", ["model", "optim"])
def test_a_file_of_another_run_is_refused_although_the_counters_agree(kind, size, tmp_path):
    for name in "ab":
        ranks.run(save, tmp_path / name, Setup("SGD", {"momentum": 0.9 if name == "a" else 0.5}))
    shutil.copy(tmp_path / "a" / FILE.format(kind), tmp_path / "b" / FILE.format(kind))
    for message in ranks.run(resuming.refusal, Setup("SGD"), tmp_path / "b", size=size):
        assert f"{FILE.format(kind)} does not belong" in message


@ranks.on_ranks
def test_a_file_without_checksums_loads(tmp_path):
    torch.serialization.set_crc32_options(False)
    try:
        saved = save(tmp_path)
    finally:
        torch.serialization.set_crc32_options(True)
    assert_loads(tmp_path, saved)


def load_and_save_the_clients_state(source, destination, is_stock):
    with replace(ADAM, is_stock=is_stock).engine(seed=1) as engine:
        _, client_state = engine.load_checkpoint(source)
        # Newer releases of DeepSpeed refuse one of the keys that they have handed back.
        client_state = {key: value for key, value in client_state.items() if "parallel_dim" not in key}
        engine.save_checkpoint(destination, client_state=client_state)


@pytest.mark.parametrize(("is_stock", "size"), [(True, 2), (False, 1)])
def test_the_loaded_client_state_may_be_saved_again(is_stock, size, tmp_path):
    """DeepSpeed's tutorial does so, and that state has DeepSpeed's own tables of the earlier save."""
    saved = ranks.run(save, tmp_path / "a")[0]
    ranks.run(load_and_save_the_clients_state, tmp_path / "a", tmp_path / "b", is_stock, size=size)
    for _, loaded, _ in ranks.run(resuming.resume, ADAM, tmp_path / "b", size=size):
        torch.testing.assert_close(loaded["weights"], saved["weights"], rtol=0, atol=0)


def with_biases_in_no_optimizer(folder, setup, loads, **options):
    with setup.engine(seed=int(loads)) as engine:
        resuming.train(engine)
        (engine.load_checkpoint if loads else engine.save_checkpoint)(folder, **options)
        weights = resuming.snapshot(engine)["weights"]
        return {name: value for name, value in weights.items() if not name.startswith("layers.0")}


@pytest.mark.parametrize("excludes_frozen", [False, True])
@pytest.mark.parametrize("zero", [{}, *slow(training.stock_defaults())], ids=["lean", "persistent"])
def test_a_trainable_parameter_in_no_optimizer_is_saved(excludes_frozen, zero, tmp_path):
    setup = Setup(groups=(("weight", "gain"),), zero=zero)
    run = with_biases_in_no_optimizer
    saved = ranks.run(run, tmp_path, setup, False, exclude_frozen_parameters=excludes_frozen)[0]
    for size in (2, 1):
        for loaded in ranks.run(run, tmp_path, setup, True, load_module_strict=not excludes_frozen, size=size):
            torch.testing.assert_close(loaded, saved, rtol=0, atol=0)
    on_stock = ranks.run(run, tmp_path, replace(setup, is_stock=True), True, load_module_strict=not excludes_frozen)[0]
    assert (on_stock["layers.1.weight"] == saved["layers.1.weight"]).all()
    if not excludes_frozen:
        assert (
            get_fp32_state_dict_from_zero_checkpoint(tmp_path)["head.bias"].detach().numpy() == saved["head.bias"]
        ).all()


@ranks.on_ranks
@pytest.mark.parametrize("options", [{}, {"load_module_only": True}], ids=["by_stock", "cut_anew"])
def test_a_layer_that_another_engine_trains_is_left_to_that_one(options, tmp_path):
    with ADAM.engine(seed=0) as engine:
        head = torch.nn.Linear(7, 1)
        critic = torch.nn.Sequential(engine.module.layers[2], head)
        optimizer = torch.optim.Adam(head.parameters())
        other = deepspeed.initialize(model=critic, optimizer=optimizer, config=training.make_config({}))[0]
        other.save_checkpoint(tmp_path)
        resuming.train(engine)
        trained = critic[0].weight.detach().clone()
        other.load_checkpoint(tmp_path, **options)
        assert torch.equal(critic[0].weight.detach(), trained)
        other.destroy()


def on_nvme(folder, kind, **changes):
    zero = {kind: {"device": "nvme", "nvme_path": str(folder)}, "sub_group_size": 2**20}
    return Setup(width=1024, zero=zero, config={"aio": {"block_size": 2**16}}, **changes)


@pytest.mark.slow
def test_nvme_files_are_replaced_and_checked(tmp_path):
    setup = on_nvme(tmp_path, "offload_optimizer")
    ranks.run(save, tmp_path / "saved", setup)
    (saved,) = ranks.run(save, tmp_path / "saved", setup, size=1)
    assert [path.name for path in tmp_path.glob("saved/last/offloaded_tensors/*")] == ["rank00"]
    ((_, loaded, _),) = ranks.run(resuming.resume, replace(setup, zero={}), tmp_path / "saved", size=1)
    torch.testing.assert_close(loaded, saved, rtol=0, atol=0)
    path = min(tmp_path.glob("saved/last/offloaded_tensors/*/*.swp"))
    with path.open("r+b") as file:
        file.write(b"damage")
    assert f"{path} is cut off, damaged" in ranks.run(resuming.refusal, setup, tmp_path / "saved", size=1)[0]


@pytest.mark.slow
@pytest.mark.parametrize("kinds", [["optimizer"], ["param"], ["optimizer", "param"]], ids="_and_".join)
def test_a_job_on_nvme_resumes_exactly_on_the_same_ranks(kinds, tmp_path):
    """One layer is frozen, the biases are too small to be swapped out, and the new engine has no states yet."""
    setup = on_nvme(tmp_path, "offload_optimizer")
    zero = {f"offload_{kind}": {"device": "nvme", "nvme_path": str(tmp_path)} for kind in kinds}
    if "param" in kinds:
        zero["offload_param"] |= {"max_in_cpu": 0, "buffer_size": 2**21, "buffer_count": 12}
    setup = replace(setup, zero=zero | {"sub_group_size": 2**19})
    saved, unbroken = ranks.run(resuming.save, setup, tmp_path / "saved", fresh=True)[0]
    _, loaded, resumed = ranks.run(resuming.resume, setup, tmp_path / "saved", fresh=True)[0]
    torch.testing.assert_close(loaded, saved, rtol=0, atol=0)
    torch.testing.assert_close(resumed, unbroken, rtol=0, atol=0)


@pytest.mark.slow
@ranks.on_ranks(fresh=True, timeout=60)
def test_a_failed_copy_of_the_nvme_files_raises_on_every_rank(tmp_path):
    setup = on_nvme(tmp_path, "offload_optimizer")
    with setup.engine(seed=0) as engine:
        resuming.train(engine)
        fault = mock.patch("shutil.copyfile", side_effect=OSError(errno.ENOSPC, "No space left on device"))
        with pytest.raises(OSError, match=r"\.swp"), fault if dist.get_rank() == 1 else nullcontext():
            engine.save_checkpoint(tmp_path / "saved")
        resuming.train(engine)
    assert not listing(tmp_path / "saved")


@pytest.mark.slow
@ranks.on_ranks(fresh=True, timeout=120)
@pytest.mark.parametrize("is_decoupled", [False, True])
def test_deepspeeds_other_writers_outlive_a_failed_save(is_decoupled, tmp_path):
    os.environ.update(CROSS_SIZE="1", CROSS_RANK="0")
    setup = replace(ADAM, config={"checkpoint": {"writer": {"type": "python", "decoupled": is_decoupled}}})

    def save_without_room(engine):
        writer = engine.checkpoint_engine.ckpt_process.pid if is_decoupled else os.getpid()
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        if dist.get_rank() == 1:
            resource.prlimit(writer, resource.RLIMIT_FSIZE, (2000, limits[1]))
        try:
            engine.save_checkpoint(tmp_path, "failed")
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    with setup.engine(seed=0) as engine:
        with pytest.raises((OSError, RuntimeError)):
            save_without_room(engine)
            engine.load_checkpoint(tmp_path)
        resuming.train(engine)
        saved = resuming.snapshot(engine)
        engine.save_checkpoint(tmp_path, "last")
        resuming.train(engine)
        engine.load_checkpoint(tmp_path)
        torch.testing.assert_close(resuming.snapshot(engine), saved, rtol=0, atol=0)
        with pytest.raises((OSError, RuntimeError)):
            save_without_room(engine)
            engine.destroy()
    assert_loads(tmp_path, saved)


def save_asynchronously(folder, then):
    os.environ.update(CROSS_SIZE="1", CROSS_RANK="0")
    with ASYNCHRONOUS.engine(seed=0) as engine:
        engine.save_checkpoint(folder, "first")
        resuming.train(engine)
        assert (folder / "latest").read_text() == "first"
        saved = resuming.snapshot(engine)
        engine.save_checkpoint(folder, "last")
        assert sorted(path.name for path in folder.iterdir() if path.is_dir()) == ["first", "last"]
        engine.module.shift.add_(1)
        if then == "wait":
            while (folder / "latest").read_text() != "last":
                time.sleep(0.05)
        elif then == "step":
            resuming.train(engine)
            assert (folder / "latest").read_text() == "last"
        elif then == "save":
            engine.save_checkpoint(folder, "other", save_latest=False)
    assert not list(folder.rglob(".*"))
    assert_loads(folder, saved, replace(ADAM, is_stock=True))


@pytest.mark.slow
@pytest.mark.parametrize("then", ["wait", "step", "save", "destroy"])
def test_an_asynchronous_save_is_published_whatever_follows(then, tmp_path):
    ranks.run(save_asynchronously, tmp_path, then, fresh=True)


@pytest.mark.slow
@ranks.on_ranks(fresh=True)
def test_an_asynchronous_save_needs_no_channel(tmp_path):
    with mock.patch.object(network, "connect", return_value=None), pytest.warns(match="cannot connect"):
        save_asynchronously(tmp_path, "step")


@ranks.on_ranks
def test_a_lone_save_that_meets_another_replaces_nothing(tmp_path):
    with ADAM.engine(seed=0) as engine:
        engine.save_checkpoint(tmp_path, "last")
        before = listing(tmp_path)
        with pytest.raises(zero3_ckpt.Zero3CkptError, match="on every rank, with the same folder and tag"):
            engine.save_checkpoint(tmp_path, "best" if dist.get_rank() == 0 else "last")
        assert listing(tmp_path).items() - before.items() <= {(tmp_path / "best", False)}


@ranks.on_ranks
def test_ranks_that_save_over_different_checkpoints_replace_neither(tmp_path):
    with ADAM.engine(seed=0) as engine:
        for folder in ("best", "last"):
            engine.save_checkpoint(tmp_path / folder, "checkpoint")
        before = listing(tmp_path)
        with pytest.raises(zero3_ckpt.Zero3CkptError, match="on every rank, with the same folder and tag"):
            engine.save_checkpoint(tmp_path / ("best" if dist.get_rank() == 0 else "last"), "checkpoint")
        assert listing(tmp_path) == before


@ranks.on_ranks
def test_each_node_may_save_over_its_copy_of_the_whole_checkpoint(tmp_path):
    own = tmp_path / f"node{dist.get_rank()}"
    with ADAM.engine(seed=0) as engine:
        engine.save_checkpoint(tmp_path / "downloaded", "last")
        shutil.copytree(tmp_path / "downloaded", own)
        resuming.train(engine)
        engine.save_checkpoint(own, "last")
        saved = resuming.snapshot(engine)
    shutil.copytree(own, tmp_path / "uploaded", dirs_exist_ok=True)
    dist.barrier()
    assert_loads(tmp_path / "uploaded", saved)


@ranks.on_ranks
def test_a_wrapper_on_the_class_sees_the_finished_checkpoint(tmp_path):
    seen = []

    def save_and_list(engine, save_dir, tag, save=deepspeed.DeepSpeedEngine.save_checkpoint):
        save(engine, save_dir, tag)
        seen.extend(os.listdir(save_dir / tag))

    with mock.patch.object(deepspeed.DeepSpeedEngine, "save_checkpoint", save_and_list):
        save(tmp_path)
    assert len(seen) == 4


@ranks.on_ranks
def test_a_replaced_torch_save_that_writes_later_gets_the_final_paths(tmp_path):
    with ADAM.engine(seed=0) as engine:
        with (
            mock.patch("torch.save") as deferred,
            pytest.warns(zero3_ckpt.Zero3CkptWarning, match="not all or nothing"),
        ):
            engine.save_checkpoint(tmp_path, "last")
        assert [os.path.dirname(call.args[1]) for call in deferred.call_args_list[-2:]] == [str(tmp_path / "last")] * 2


@ranks.on_ranks
def test_a_replaced_torch_save_may_leave_its_file_open(tmp_path):
    unwritten = []

    def begin(contents, path, **options):
        unwritten.append((contents, open(path, "wb")))  # noqa: SIM115

    with ADAM.engine(seed=0) as engine:
        resuming.train(engine)
        with mock.patch("torch.save", begin), pytest.warns(zero3_ckpt.Zero3CkptWarning, match="not all or nothing"):
            engine.save_checkpoint(tmp_path, "last")
        for contents, file in unwritten:
            with file:
                torch.save(contents, file)
        saved = resuming.snapshot(engine)
    assert_loads(tmp_path, saved)


@ranks.on_ranks
def test_a_running_save_of_another_engine_is_left_alone(tmp_path):
    with ADAM.engine(seed=0) as engine, ADAM.engine(seed=2) as other:
        resuming.train(engine)

        def copy_and_save_the_other(*args):
            other.save_checkpoint(tmp_path, "other")

        with mock.patch.object(engine, "_create_zero_checkpoint_files", copy_and_save_the_other):
            engine.save_checkpoint(tmp_path, "last")
        saved = resuming.snapshot(engine)
    assert_loads(tmp_path, saved)


def save_alone(folder, others):
    """Returns rank 0's error. It then does what the others are waiting in, so that the ranks can be used again."""
    message = None
    with ADAM.engine(seed=0) as engine:
        resuming.train(engine)
        if dist.get_rank() == 0:
            with pytest.raises(zero3_ckpt.RankMismatchError) as raised:
                engine.save_checkpoint(folder)
            message = str(raised.value)
        if others == "wait":
            dist.barrier()
        resuming.train(engine)
        engine.save_checkpoint(folder)
    return message


@pytest.mark.parametrize("others", ["train", *slow("wait")])
def test_a_save_on_one_rank_alone_is_refused(others, tmp_path):
    assert "call engine.save_checkpoint" in ranks.run(save_alone, tmp_path, others, timeout=40)[0]
    assert sorted(path.name for path in tmp_path.glob("[.g]*")) == [f"global_step{2 * STEPS}"]


@ranks.on_ranks(timeout=40)
def test_a_lone_save_is_refused_when_the_others_save_the_whole_weights(tmp_path):
    with replace(ADAM, zero={"stage3_gather_16bit_weights_on_model_save": True}).engine(seed=0) as engine:
        if dist.get_rank() == 0:
            time.sleep(0.5)
            with pytest.raises(zero3_ckpt.RankMismatchError, match="call engine.save_checkpoint"):
                engine.save_checkpoint(tmp_path)
        assert engine.save_16bit_model(tmp_path)


@pytest.mark.slow
@ranks.on_ranks(size=3)
def test_a_late_rank_is_waited_for_whatever_it_has_sent(tmp_path):
    with ADAM.engine(seed=0) as engine:
        resuming.train(engine)
        if dist.get_rank() == 0:
            time.sleep(7)
            dist.send(torch.ones(1, device=engine.device), 1)
            time.sleep(1)
        elif dist.get_rank() == 1:
            dist.recv(torch.ones(1, device=engine.device), 0)
        engine.save_checkpoint(tmp_path)
        saved = resuming.snapshot(engine)
    assert_loads(tmp_path, saved)


@ranks.on_ranks
def test_one_rank_may_read_and_call_the_model_while_the_others_wait_to_save(tmp_path):
    with training.engine_for(jobs.stack()) as engine:
        if dist.get_rank() == 0:
            time.sleep(0.2)
            torch.save(engine.module.state_dict(), tmp_path / "whole.pt")
            with torch.no_grad():
                engine.module(torch.ones(jobs.WIDTH, device=engine.device))
        engine.save_checkpoint(tmp_path)
    assert (tmp_path / "latest").read_text() == "global_step0"
