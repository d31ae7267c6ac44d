"""A job ends, and starts again, as it does on stock. Its ranks leave through Python's own shutdown."""

import contextlib
import os
import signal
import subprocess
import sys

import pytest
import torch.distributed as dist

from tests.support import commands, ranks
from tests.support.ranks import slow

LIMIT = 90  # In seconds. Only a rank that hangs comes near it.


@contextlib.contextmanager
def started(*arguments, **variables):
    variables |= {"WORLD_SIZE": "2", "LOCAL_SIZE": "2", "MASTER_PORT": str(ranks.free_port()), "DS_ACCELERATOR": "cpu"}
    processes = [
        subprocess.Popen(
            [sys.executable, "-m", "tests.support.life_job", *arguments],
            env=os.environ | variables | {"RANK": rank},
            cwd=commands.ROOT,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )
        for rank in "01"
    ]
    try:
        yield processes
    finally:
        for process in processes:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.communicate()


def assert_right(*arguments, **variables):
    with started(*arguments, **variables) as processes:
        outputs = [process.communicate(timeout=LIMIT)[0] for process in processes]
    assert [process.returncode for process in processes] == [0, 0] and "is right: True" in outputs[0], outputs


@pytest.mark.parametrize(
    ("scenario", "statement", "code"),
    [
        ("fails", "raise SystemExit(3)", 3),
        ("fails_in_a_child", "1 / 0", 1),
        *slow(("fails_and_destroys_at_exit", "1 / 0", 1), ("fails", "exit(4)", 4)),
        *slow(("fails", "sys.exit('no data')", 1), ("fails", "quit(2)", 2), ("fails_in_a_child", "sys.exit(1)", 1)),
    ],
)
def test_a_rank_that_fails_ends_while_the_other_is_busy(scenario, statement, code):
    with started(scenario, statement) as (_, failing):
        output, _ = failing.communicate(timeout=LIMIT)
    assert failing.returncode == code, output


@pytest.mark.parametrize("statement", slow("raise SystemExit(0)", "sys.exit()", "pass"))
def test_a_rank_that_has_finished_serves_a_last_save(statement):
    assert_right("saves_last", statement)


@pytest.mark.slow
def test_a_child_of_multiprocessing_lets_its_threads_finish_a_save():
    assert_right("saves_last_on_a_thread_of_a_child")


@pytest.mark.slow
def test_a_rank_that_was_forked_in_an_except_block_has_not_failed():
    assert_right("saves_last_in_a_retry")


@pytest.mark.slow
def test_a_rank_that_has_finished_ends_once_its_parent_joins_it():
    assert_right("joins_the_other_rank")


@pytest.mark.slow
def test_a_rank_that_has_finished_ends_if_the_other_is_an_idle_worker():
    assert_right("stops_its_workers_in_turn")


@pytest.mark.slow
def test_a_rank_that_has_destroyed_its_group_ends_if_the_other_waits_on_a_handle():
    assert_right("destroys_its_group_while_the_other_waits")


@pytest.mark.slow
def test_a_daemon_thread_that_reads_weights_does_not_abort_the_exit():
    assert_right("reads_on_a_daemon_thread")


@pytest.mark.slow
def test_a_rank_that_has_finished_ends_if_the_other_waits_for_it_to_destroy_the_group():
    assert_right("destroys_alone")


@pytest.mark.slow
def test_a_rank_that_has_destroyed_its_group_stays_while_the_other_does_so():
    assert_right("saves_after_a_slow_destruction")


@pytest.mark.parametrize("debug", slow("OFF", "DETAIL"))
def test_the_checks_between_ranks_wait_as_long_as_the_program_has_allowed(debug):
    assert_right("has_a_long_timeout", MASTER_ADDR="127.0.0.1", TORCH_DISTRIBUTED_DEBUG=debug)


@pytest.mark.slow
def test_a_rank_that_has_finished_does_not_wait_for_a_dead_ranks_child():
    assert_right("leaves_a_worker_behind")


@pytest.mark.slow
def test_a_save_beside_a_stuck_rank_raises_at_the_programs_timeout(tmp_path):
    with started("saves_beside_a_stuck_rank", str(tmp_path), MASTER_ADDR="127.0.0.1") as (_, saving):
        output, _ = saving.communicate(timeout=LIMIT)
    assert "has not come within 15 s" in output


@pytest.mark.slow
def test_a_rank_that_repeats_a_batch_alone_raises_in_place_of_hanging():
    with started("repeats_a_batch_alone") as (_, repeating):
        output, _ = repeating.communicate(timeout=LIMIT)
    assert "RankMismatchError: A forward or backward raised on rank 1" in output


@pytest.mark.slow
def test_a_model_that_stays_gathered_can_be_read_after_the_other_rank_has_gone():
    assert_right("saves_what_it_has_kept")


@pytest.mark.slow
def test_a_job_that_ends_right_after_an_asynchronous_save_has_its_checkpoint(tmp_path):
    assert_right("ends_with_an_asynchronous_save", str(tmp_path))
    assert (tmp_path / "latest").read_text() == "last"


def test_uneven_ranks_serve_a_last_validation_before_they_destroy_their_group():
    assert_right("validates_last", ZERO3_CKPT_UNEVEN_RANKS="1")


@pytest.mark.parametrize("is_uneven", slow("0", "1"))
def test_a_second_process_group_on_the_same_port_works_and_leaks_nothing(is_uneven):
    assert_right("sweeps", ZERO3_CKPT_UNEVEN_RANKS=is_uneven)


@pytest.mark.slow
def test_a_restart_after_a_crash_inside_initialize():
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    with started("restarts", "first", STORE_PORT=str(store.port)) as processes:
        for process in processes:
            process.communicate(timeout=LIMIT)
        assert processes[1].returncode == 1
    assert_right("restarts", "second", STORE_PORT=str(store.port))
