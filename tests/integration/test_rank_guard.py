"""Ranks that diverge all raise, before any weight changes."""

import os
from unittest import mock

import deepspeed
import pytest
import torch
import torch.distributed as dist

import zero3_ckpt
from tests.support import models
from tests.support.models import Model
from tests.support.ranks import on_ranks
from tests.support.training import batch, engine_for, make_config, take_steps, train

PREFETCH = {"stage3_prefetch_bucket_size": 600, "stage3_max_reuse_distance": 600}


def shards(model):
    return [parameter.ds_tensor.tolist() for parameter in model.parameters()]


def diverging_at(step):
    def wiring(model, a, b):
        return model.blocks[1 + (model.step >= step) * dist.get_rank()](model.stem(a)).pow(2).mean()

    return wiring


@on_ranks
def test_ranks_that_agree_train_as_ever():
    train(Model(mode="reentrant"), zero=PREFETCH, prepare=zero3_ckpt.check_ranks).assert_right()


@pytest.mark.core
@pytest.mark.parametrize("patched", [False, True])
@pytest.mark.parametrize(("step", "threshold"), [(0, 0), (3, 0), (3, 10**6)])
@on_ranks
def test_ranks_on_different_blocks_both_name_both(step, threshold, patched):
    (zero3_ckpt.install if patched else zero3_ckpt.uninstall)()
    model = Model(diverging_at(step))
    with engine_for(model, {**PREFETCH, "stage3_param_persistence_threshold": threshold}) as engine:
        zero3_ckpt.check_ranks(engine)
        take_steps(engine, step)
        model.step, before = step, shards(model)
        with pytest.raises(zero3_ckpt.RankMismatchError, match=r"(?s)rank 0 .*blocks\.1\n.*rank 1 .*blocks\.2\n.*leaf"):
            take_steps(engine)
        with pytest.raises(zero3_ckpt.RankMismatchError):
            engine.step()
        assert shards(model) == before


@pytest.mark.core
@on_ranks
def test_without_the_guard_the_digest_stops_the_step():
    model = Model(diverging_at(2))
    with engine_for(model) as engine:
        take_steps(engine, 2)
        model.step, before = 2, shards(model)
        with pytest.raises(zero3_ckpt.RankMismatchError, match="--check-ranks.*ZERO3_CKPT_UNEVEN_RANKS"):
            take_steps(engine)
        with pytest.raises(zero3_ckpt.RankMismatchError):
            engine.step()
        assert shards(model) == before


@on_ranks
def test_the_digest_covers_a_reference_engine():
    reference = deepspeed.initialize(model=Model(diverging_at(0)), config=make_config())[0]
    with engine_for(Model()) as engine:
        with torch.no_grad(), pytest.raises(zero3_ckpt.RankMismatchError, match="outputs are wrong"):
            reference(*batch(0))
        with pytest.raises(zero3_ckpt.RankMismatchError):
            take_steps(engine)
    reference.destroy()


@pytest.mark.core
@pytest.mark.parametrize("self_check", ["0", "all"])
@pytest.mark.parametrize("how", ["no_grad", "eval"])
@on_ranks
def test_ranks_that_part_in_an_evaluation_get_no_outputs(how, self_check):
    model = Model(diverging_at(2))
    with mock.patch.dict(os.environ, ZERO3_CKPT_SELF_CHECK=self_check), engine_for(model) as engine:
        take_steps(engine, 2)
        model.step = 2
        model.train(how != "eval")
        with torch.set_grad_enabled(how != "no_grad"), pytest.raises(zero3_ckpt.RankMismatchError):
            engine(*batch(0))


@pytest.mark.core
@on_ranks
def test_after_a_mismatch_no_engine_steps_but_a_new_one():
    with engine_for(Model()) as first, engine_for(Model(diverging_at(0))) as second:
        before = shards(first), shards(second)
        for engine in (second, first):
            engine.backward(engine(*batch(0)))
        for engine in (first, second):
            with pytest.raises(zero3_ckpt.RankMismatchError):
                engine.step()
        assert (shards(first), shards(second)) == before
        train(Model()).assert_right()


@on_ranks
def test_stock_ranks_that_reduce_different_gradients():
    class Optional(models.Block):
        def forward(self, x):
            return self.linear(x @ self.table if dist.get_rank() else x)

    zero3_ckpt.uninstall()
    with engine_for(Model(models.single, block=Optional, depth=1)) as engine:
        zero3_ckpt.check_ranks(engine)
        with pytest.raises(zero3_ckpt.RankMismatchError, match=r"rank 1 is about to reduce .*blocks\.0\.table"):
            take_steps(engine)


@on_ranks
def test_a_rank_that_goes_on_without_the_others():
    with engine_for(Model()) as engine:
        zero3_ckpt.check_ranks(engine, timeout=2)
        loss = engine(*batch(0))
        if dist.get_rank() == 1:
            dist.barrier()
        with pytest.raises(zero3_ckpt.RankMismatchError, match="rank 1 has gone on without the others"):
            engine.backward(loss)
        if dist.get_rank() == 0:
            dist.barrier()


@on_ranks(fresh=True)  # Only one rank counts this engine, so later jobs on these ranks would be out of step.
def test_only_some_ranks_patched():
    if dist.get_rank() == 1:
        zero3_ckpt.uninstall()
    with engine_for(Model()) as engine, pytest.raises(zero3_ckpt.RankMismatchError, match="(?s)is patched.*is stock"):
        zero3_ckpt.check_ranks(engine)


def test_it_says_what_it_got():
    with pytest.raises(zero3_ckpt.Zero3CkptError, match="type Linear"):
        zero3_ckpt.check_ranks(torch.nn.Linear(1, 1))
