"""A rank is killed before each file operation of a save in turn, and the folder always has one whole checkpoint."""

import itertools
import os
import shutil
import signal
import sys
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

from tests.support import ranks, resuming
from tests.support.resuming import STEPS, Setup
from zero3_ckpt._checkpoints.staging import Staging

SETUP = Setup()
CHANGES = ("os.mkdir", "os.rename", "os.remove", "os.rmdir", "os.chmod", "os.utime")
SLICES = 4


def folder_of(root, has_own_disk):
    return root / str(dist.get_rank() if has_own_disk else 0)


def save_first(root, has_own_disk):
    """Returns the states that the first save and the second should hold."""
    with SETUP.engine(seed=0) as engine:
        resuming.train(engine)
        engine.save_checkpoint(folder_of(root, has_own_disk), "last")
        first = resuming.snapshot(engine)
        (folder_of(root, has_own_disk) / "last/notes.txt").write_text("mine")
        resuming.train(engine)
        return {STEPS: first, 2 * STEPS: resuming.snapshot(engine)}


def save_and_die(root, has_own_disk, tag, victim, fatal):
    """Rank 0 comes first, and so owns a shared staging folder. `victim` dies at its operation number `fatal`."""
    operations = itertools.count()
    is_saving = False

    def operate():
        number = next(operations)
        if number == 0 and dist.get_rank() == 1:
            time.sleep(0.05)
        if number == fatal and dist.get_rank() == victim:
            os.kill(os.getpid(), signal.SIGKILL)

    def audit(event, arguments):
        if is_saving and (event in CHANGES or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR))):
            operate()

    def save_in_two_halves(contents, path, save=torch.save, **options):
        operate()
        save(contents, path, **options)
        os.truncate(path, 1000)
        operate()
        save(contents, path, **options)

    sys.addaudithook(audit)
    with SETUP.engine(seed=0) as engine, mock.patch("torch.save", save_in_two_halves):
        resuming.train(engine)
        resuming.train(engine)
        is_saving = True
        try:
            engine.save_checkpoint(folder_of(root, has_own_disk), tag)
        except RuntimeError:
            signal.pause()  # The other rank has died. The test now kills this one, as a launcher would.
        is_saving = False


def listing(root):
    return {path: path.is_file() and path.read_bytes() for path in root.rglob("*")}


def load(root, has_own_disk, states, setup=SETUP):
    """Returns the step of the checkpoint, having seen that all of it is from that step."""
    with setup.engine(seed=1) as engine:
        path, _ = engine.load_checkpoint(folder_of(root, has_own_disk))
        torch.testing.assert_close(resuming.snapshot(engine), states[engine.global_steps], rtol=0, atol=0)
        assert Path(path).parent.parent == folder_of(root, has_own_disk)
        return engine.global_steps


def save_under_another_tag(root, has_own_disk):
    with SETUP.engine(seed=1) as engine:
        engine.save_checkpoint(folder_of(root, has_own_disk), "next", save_latest=False)


def assert_stock_finds_no_mixture(folder, states):
    """It may find files missing."""
    with suppress(FileNotFoundError, ValueError, RuntimeError):
        found = get_fp32_state_dict_from_zero_checkpoint(folder)
        wanted = [state["masters"] for state in states.values()]
        assert any(all((found[name].detach().numpy() == value).all() for name, value in one.items()) for one in wanted)


@pytest.mark.slow
@pytest.mark.parametrize("first", range(SLICES))
@pytest.mark.parametrize("victim", [0, 1])
@pytest.mark.parametrize("tag", ["last", "new"])
@pytest.mark.parametrize("has_own_disk", [False, True], ids=["one_disk", "a_disk_each"])
def test_a_kill_leaves_one_whole_checkpoint(has_own_disk, tag, victim, first, tmp_path):
    states = ranks.run(save_first, tmp_path / "first", has_own_disk)[0]
    steps = []
    for fatal in itertools.count(first, SLICES):
        root = shutil.copytree(tmp_path / "first", tmp_path / f"killed_at_{fatal}")
        with suppress(EOFError):
            ranks.run(save_and_die, root, has_own_disk, tag, victim, fatal, fresh=True)
            assert (
                ranks.run(load, root, has_own_disk, states, replace(SETUP, is_stock=not has_own_disk))
                == [2 * STEPS] * 2
            )
            break
        left = listing(root)
        step, other_step = ranks.run(load, root, has_own_disk, states)
        assert step == other_step and listing(root) == left
        if not has_own_disk:
            assert ranks.run(load, root, False, states, size=1) == [step]
            assert_stock_finds_no_mixture(root / "0", states)
        steps.append(step)

        ranks.run(save_under_another_tag, root, has_own_disk)
        step = ranks.run(load, root, has_own_disk, states)[0]
        assert step == steps[-1] or (tag == "new" and step > steps[-1])  # It has finished what the kill interrupted.
        assert (root / "0/new").exists() == (tag == "new" and step == 2 * STEPS)
        assert not list(root.glob("*/.*")) and (root / "0/last/notes.txt").read_text() == "mine"
        if not has_own_disk:
            assert ranks.run(load, root, False, states, replace(SETUP, is_stock=True)) == [step, step]
    assert steps == sorted(steps) and steps[0] == STEPS and (tag == "new" or steps[-1] == 2 * STEPS)


def interrupt(folder, step):
    """Leaves a save of step 6 over one of step 3, as a kill before that step of publishing would."""
    with SETUP.engine(seed=0) as engine:
        resuming.train(engine)
        engine.save_checkpoint(folder, "last")
        resuming.train(engine)
        with mock.patch.object(Staging, step, side_effect=OSError), pytest.raises(OSError, match="still loads"):
            engine.save_checkpoint(folder, "last")
    dist.barrier()


def saved_step(folder):
    with SETUP.engine(seed=1) as engine:
        engine.load_checkpoint(folder)
        return engine.global_steps


@ranks.on_ranks
@pytest.mark.parametrize("step", ["remove_predecessors", "move_files"])
def test_a_later_save_of_stock_outranks_an_interrupted_one(step, tmp_path):
    interrupt(tmp_path / "0", step)
    assert saved_step(tmp_path / "0") == 2 * STEPS
    with replace(SETUP, is_stock=True).engine(seed=0) as engine:
        for _ in range(3):
            resuming.train(engine)
        engine.save_checkpoint(tmp_path / "0", "last")
    assert saved_step(tmp_path / "0") == 3 * STEPS
    save_under_another_tag(tmp_path, has_own_disk=False)
    assert saved_step(tmp_path / "0") == 3 * STEPS and not list(tmp_path.glob("0/.*"))


def test_a_deleted_tag_stays_deleted(tmp_path):
    ranks.run(interrupt, tmp_path / "0", "move_files")
    shutil.rmtree(tmp_path / "0/last")
    ranks.run(save_under_another_tag, tmp_path, False)
    assert not (tmp_path / "0/last").exists()


@pytest.mark.parametrize("first_gone", ["moving", "whole", "plan.json", "1.json"])
def test_the_empty_staging_folder_may_go_in_any_order(first_gone, tmp_path):
    ranks.run(interrupt, tmp_path / "0", "remove")
    next(tmp_path.glob(f"0/.*/{first_gone}")).unlink()
    assert ranks.run(saved_step, tmp_path / "0") == [2 * STEPS] * 2
    ranks.run(save_under_another_tag, tmp_path, False)
    assert ranks.run(saved_step, tmp_path / "0") == [2 * STEPS] * 2


@ranks.on_ranks
def test_a_load_does_not_mind_that_a_running_save_removes_its_staging_folder(tmp_path):
    interrupt(tmp_path, "remove")
    (staging,) = tmp_path.glob(".*")
    dist.barrier()

    def remove_and_list(path, scandir=os.scandir):
        if dist.get_rank() == 1 and not isinstance(path, int) and Path(path).parent.parent == staging:
            shutil.rmtree(staging, ignore_errors=True)
        return scandir(path)

    with mock.patch("os.scandir", remove_and_list):
        assert saved_step(tmp_path) == 2 * STEPS


def interrupt_in_the_background(folder):
    os.environ.update(CROSS_SIZE="1", CROSS_RANK="0")
    with Setup(config={"checkpoint": {"writer": {"type": "python", "decoupled": True}}}).engine(seed=0) as engine:
        engine.save_checkpoint(folder, "last")
        resuming.train(engine)
        with mock.patch.object(Staging, "move_files", side_effect=OSError), pytest.raises(OSError, match="still loads"):
            engine.save_checkpoint(folder, "last")
            engine.destroy()


@pytest.mark.slow
def test_an_interrupted_asynchronous_save_is_found_and_finished(tmp_path):
    ranks.run(interrupt_in_the_background, tmp_path / "0", fresh=True)
    shutil.copytree(tmp_path / "0/last", tmp_path / "0/copy")
    copied = listing(tmp_path / "0/copy")
    assert ranks.run(saved_step, tmp_path / "0") == [STEPS] * 2
    ranks.run(save_under_another_tag, tmp_path, False)
    assert ranks.run(saved_step, tmp_path / "0") == [STEPS] * 2
    assert not list(tmp_path.glob("0/last/.*")) and listing(tmp_path / "0/copy") == copied
