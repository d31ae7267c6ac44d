"""Between calls, a loop sees and can change just what it could if nothing were kept."""

import functools

import pytest
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.support import ranks
from tests.support.faults import checked_steps
from tests.support.jobs import OFFLOAD, PREFETCH, ROOMY, Job, assert_like_plain, stack, weights
from tests.support.ranks import on_ranks, spread
from tests.support.shard_writes import (
    MATRIX,
    evaluate,
    gathering_only_what_is_missing,
    matrices,
    on_the_last_rank_alone,
    through_the_shard,
    through_the_shards_data,
)
from tests.support.training import Meter, gathered

pytestmark = [pytest.mark.core, pytest.mark.second_device]
KEEPING = {
    "all": ROOMY,
    "all_offloaded": {**ROOMY, **OFFLOAD},
    "half": {**PREFETCH, "stage3_max_live_parameters": 5 * MATRIX, "stage3_max_reuse_distance": 5 * MATRIX},
}


WRITES = [through_the_shard, through_the_shards_data, on_the_last_rank_alone, gathering_only_what_is_missing]


def written_between_calls(job, write):
    engine, found = job.engine(matrices().requires_grad_(False)), []
    for written in (engine.module[:1], engine.module[1:]):
        evaluate(job, engine)
        assert job.is_plain or gathered(engine.module.parameters()) >= MATRIX
        for parameter in written.parameters():
            write(job, parameter)
        found.append(evaluate(job, engine))
    return found, weights(engine)


@pytest.mark.parametrize(("write", "setting"), spread(WRITES, KEEPING))
@on_ranks
def test_a_write_between_calls_is_seen(write, setting):
    assert_like_plain(functools.partial(written_between_calls, write=write), KEEPING[setting])


@pytest.mark.parametrize("size", [1, 3])
def test_on_other_numbers_of_ranks(size):
    ranks.run(check_write_on_the_last_rank, size=size)


def check_write_on_the_last_rank():
    assert_like_plain(functools.partial(written_between_calls, write=on_the_last_rank_alone), ROOMY)


@pytest.mark.parametrize("setting", ["all", "all_offloaded"])
@on_ranks
def test_a_write_between_forward_and_backward_is_seen(setting):
    def program(job):
        model = matrices()
        model[1:].requires_grad_(False)
        engine = job.engine(model)

        def loss(step):
            output = engine(job.batch(step))
            through_the_shards_data(job, model[-1][0].weight)
            return output.sum()

        job.train(engine, loss=loss)
        return weights(engine)

    assert_like_plain(program, KEEPING[setting])


@on_ranks
def test_a_recomputation_from_what_was_kept_for_backward_does_not_undo_a_write():
    def program(job):
        model = matrices()
        model[1:].requires_grad_(False)
        model.forward = lambda x: functools.reduce(lambda x, b: checkpoint(b, x, use_reentrant=True), model, x)
        with checked_steps("0"):
            engine = job.engine(model)
        for step in range(3):
            output = engine(job.batch(step).requires_grad_())
            through_the_shards_data(job, model[-1][0].weight)
            engine.backward(output.sum())
            engine.step()
        return weights(model[-1])

    assert_like_plain(program, KEEPING["half"])


@on_ranks
def test_kept_weights_look_released_and_are_not_gathered_again():
    def program(job):
        engine = job.engine(matrices())
        evaluate(job, engine)
        meter = Meter(engine.module)
        assert all(p.ds_status.name == "NOT_AVAILABLE" for p in engine.module.parameters())
        evaluate(job, engine)
        assert meter.traffic == 0

    Job(False, ROOMY).run(program)


@on_ranks
def test_engines_that_share_a_trunk_share_what_is_kept_of_it():
    def program(job):
        trunk = matrices().requires_grad_(False)
        first, second = (job.engine(nn.Sequential(trunk, stack(1))) for _ in range(2))
        evaluate(job, first)
        meter = Meter(trunk)
        evaluate(job, second)
        assert meter.traffic <= MATRIX

    Job(False, ROOMY).run(program)


@pytest.mark.parametrize("write", [through_the_shards_data, gathering_only_what_is_missing])
@on_ranks
def test_without_prefetch_a_write_in_the_middle_of_a_forward_is_seen(write):
    def program(job):
        model = nn.Sequential(stack(1), matrices().requires_grad_(False))

        def update_the_second_tower(*_):
            for parameter in model[1].parameters():
                write(job, parameter)

        engine = job.engine(model, micro_batches=2)
        model[0].register_forward_hook(update_the_second_tower)
        job.train(engine, 4)
        return weights(engine)

    assert_like_plain(program, {**ROOMY, "stage3_prefetch_bucket_size": 0})
