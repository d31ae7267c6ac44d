"""A script gathers and releases weights through the methods that DeepSpeed puts on each parameter."""

import pytest
import torch

from tests.support.jobs import PREFETCH, SETTINGS, assert_like_plain, stack, weights
from tests.support.ranks import on_ranks
from tests.support.training import stock

ZERO = {"lean": {}, "roomy": SETTINGS["roomy"], "all_reduce": {"stage3_use_all_reduce_for_fetch_params": True}}


def read_and_halve(job, matrices):
    if not job.is_plain:
        matrices[0].all_gather_coalesced(set(matrices)).wait()
        assert {matrix.ds_status.name for matrix in matrices} == {"AVAILABLE"}
    before = torch.stack([matrix.data for matrix in matrices])
    for matrix in matrices:
        matrix.data.mul_(0.5)
    if not job.is_plain:
        matrices[0].partition(matrices, has_been_updated=True)
    return before


@pytest.mark.parametrize("setting", ZERO)
@pytest.mark.parametrize("count", [1, 3])
@on_ranks
def test_all_gather_coalesced_works_before_initialize_and_between_steps(count, setting):
    def program(job):
        with job.init():
            model = stack()
        matrices = [block[0].weight for block in model[:count]]
        initial = read_and_halve(job, matrices)
        engine = job.engine(model)
        job.train(engine)
        trained = read_and_halve(job, matrices)
        job.train(engine)
        return {"initial": initial, "trained": trained, **weights(engine)}

    assert_like_plain(program, ZERO[setting])


@on_ranks
def test_a_stock_engine_prefetches_through_deepspeeds_own_method():
    def program(job):
        with job.init():
            model = stack()
        with stock():
            engine = job.engine(model)
            job.train(engine)
        assert job.is_plain or model[0][0].weight.all_gather_coalesced.__module__.startswith("deepspeed.")
        return weights(engine)

    assert_like_plain(program, PREFETCH)
