"""One rank fails, stalls or ends alone. The ranks then take the same right step, or all raise before it."""

import contextlib
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

import zero3_ckpt
from tests.support import commands, ranks
from tests.support.jobs import PREFETCH, Job, assert_like_plain, weights
from tests.support.paths import Paths
from tests.support.ranks import on_ranks
from tests.support.training import uneven_ranks


def fail_in_backward(x):
    x = x.clone()
    x.register_hook(lambda _: 1 / 0)
    return x


def retrying(job, failing_path, clears=False):
    engine = job.engine(Paths(), micro_batches=2)
    for micro_batch in range(4):
        if micro_batch == 1 and dist.get_rank() == 0 and not job.is_plain:
            with contextlib.suppress(ZeroDivisionError):
                engine.backward(engine(job.batch(9), *failing_path).pow(2).mean())
            if clears:
                engine.zero_grad()
        engine.backward(engine(job.batch(micro_batch), 0, 1, 2).pow(2).mean())
        engine.step()
    return weights(engine)


@pytest.mark.parametrize("path", [(0, 1, lambda _: 1 / 0), (0, 1, fail_in_backward)], ids=["forward", "backward"])
def test_with_the_option_a_retry_that_loses_nothing_is_right(path):
    ranks.run(retry_alone, in_backward=path[-1] is fail_in_backward, is_uneven=True)


def test_without_the_option_a_retry_that_needs_the_same_collectives_is_right():
    ranks.run(retry_alone, in_backward=False, is_uneven=False)


def retry_alone(in_backward, is_uneven):
    path = (0, 1, fail_in_backward if in_backward else lambda _: 1 / 0)
    with uneven_ranks() if is_uneven else contextlib.nullcontext():
        zero = PREFETCH if is_uneven else {"stage3_param_persistence_threshold": 10**6}
        assert_like_plain(lambda job: retrying(job, path), zero)


@pytest.mark.core
@pytest.mark.parametrize("case", ["discards_earlier_micro_batches", "was_partly_reduced"])
@on_ranks(fresh=True)
@uneven_ranks()
def test_with_the_option_a_retry_that_loses_gradients_stops_every_rank(case):
    def program(job):
        path = (0, fail_in_backward, 1, 2, 3, 4) if case == "was_partly_reduced" else (0, 1, fail_in_backward)
        with pytest.raises(zero3_ckpt.RankMismatchError, match="failed alone"):
            retrying(job, path, clears=case != "was_partly_reduced")
        torch.manual_seed(0)
        torch.testing.assert_close(weights(job.engines[0]), weights(Paths().to(job.batch(0).device)))

    Job(False, {"reduce_bucket_size": 10}).run(program)


def run_job(*arguments, **variables):
    """Returns each rank's output. A launcher would end the second rank as soon as the first had ended."""
    script, port = commands.ROOT / "tests/support/faulty_job.py", str(ranks.free_port())
    variables |= {"WORLD_SIZE": "2", "LOCAL_SIZE": "2", "MASTER_PORT": port, "DS_ACCELERATOR": "cpu"}

    def run(rank):
        return commands.command(sys.executable, script, *arguments, RANK=rank, LOCAL_RANK=rank, **variables)[1]

    with ThreadPoolExecutor() as threads:
        return list(threads.map(run, "01"))


def test_without_the_option_a_lone_retry_stops_every_rank():
    for output in run_job("retries"):
        assert "RankMismatchError: A forward or backward raised on rank 1 while rank 0 went on" in output, output
        assert "finished step 0" in output and "finished step 1" not in output, output


@pytest.mark.slow
def test_a_long_wait_is_explained_once():
    waiting, other = run_job("diverges")
    assert waiting.count("rank 0 has waited 1 s for rank 1") == 1 and "has waited" not in other, waiting + other
    assert "an all-gather of" in waiting and "ZERO3_CKPT_UNEVEN_RANKS=1" in waiting, waiting


@pytest.mark.slow
def test_ranks_that_pause_together_are_left_in_peace():
    for output in run_job("is_slow"):
        assert "finished\n" in output and "has waited" not in output, output


@pytest.mark.parametrize("option", ranks.slow("1", "0"), ids=["uneven_ranks", "guard"])
def test_a_timeout_on_a_file_store_names_the_rank(option, tmp_path):
    output, _ = run_job("stalls", tmp_path / "store", ZERO3_CKPT_UNEVEN_RANKS=option)
    assert "RankMismatchError" in output and "  rank 1 " in output and "finished step 1" not in output, output


@pytest.mark.slow
def test_a_rank_that_ends_first_serves_the_others():
    for output in run_job("evaluates_longer", ZERO3_CKPT_UNEVEN_RANKS="1"):
        assert "finished\n" in output and "Error" not in output, output
