"""Ranks call the same modules and differ in everything else. Their collectives have to be the same."""

import deepspeed
import pytest
import torch
from deepspeed.utils import set_z3_leaf_modules
from torch import nn

from tests.support import loops, models
from tests.support.collectives import train_alike
from tests.support.models import MODES, Block, Model, features
from tests.support.ranks import on_ranks
from tests.support.training import own_rank, stock_defaults

pytestmark = pytest.mark.core
every_mode = pytest.mark.parametrize("mode", MODES)
SMALL_BUCKET = {"reduce_bucket_size": 300}


class EndsInAChild(Block):
    def forward(self, x):
        y = self.linear(torch.tanh(x @ self.table) + self.adapter(x))
        return y.clamp(-1e4, 1e4) if own_rank() else y


@every_mode
@on_ranks
def test_an_operation_after_a_childs_output(mode):
    train_alike(Model(mode=mode, block=EndsInAChild, depth=2), zero=SMALL_BUCKET)


class PassesThrough(Block):
    def forward(self, x):
        return x if own_rank() else x + torch.tanh(x @ self.table)


@every_mode
@pytest.mark.parametrize("leaf", [False, True], ids=["plain", "leaf"])
@on_ranks
def test_a_module_that_returns_its_input(leaf, mode):
    def wiring(model, a, b):
        x = model.stem(a)
        for block in model.blocks:
            x = model.region(lambda x, block=block: block(x).sin(), x)
        return x.pow(2).mean()

    for frozen in (False, True):
        model = Model(wiring, mode, frozen, block=PassesThrough, depth=2)
        if leaf:
            set_z3_leaf_modules(model, [PassesThrough])
        train_alike(model, zero=SMALL_BUCKET)


@every_mode
@on_ranks
def test_gradient_hooks_on_one_rank(mode):
    seen = []

    def prepare(engine):
        for parameter in engine.parameters() if engine.global_rank == 0 else ():
            parameter.register_hook(seen.append)

    train_alike(Model(mode=mode, depth=2), zero=SMALL_BUCKET, prepare=prepare)
    assert bool(seen) == (torch.distributed.get_rank() == 0)


@pytest.mark.parametrize("grad", [False, True], ids=["no_grad", "grad"])
@on_ranks
def test_one_rank_alone_evaluates_a_persistent_model(grad):
    def loop(model, backward, a, b):
        if loops.bare(model).step >= 2 and own_rank() == 0:
            model.eval()
            with torch.set_grad_enabled(grad):
                model(b, a)
            model.train()
        backward(model(a, b))

    train_alike(Model(depth=3), loop, steps=5, zero={**stock_defaults(), **SMALL_BUCKET})


@every_mode
@on_ranks
def test_one_rank_builds_a_graph_for_the_reference_and_drops_it(mode):
    def loop(model, backward, a, b):
        model.train(own_rank() == 0)
        with torch.set_grad_enabled(own_rank() == 0):
            reference = model(b, a).detach()
        model.train()
        backward((model(a, b) - reference).pow(2).mean())

    train_alike(
        Model(features, mode, depth=3), loop, steps=4, zero={"stage3_prefetch_bucket_size": 600, **SMALL_BUCKET}
    )


@on_ranks
def test_one_rank_logs_a_weight_that_all_have_gathered():
    def logging(model, a, b):
        for parameter in model.parameters():
            with deepspeed.zero.GatheredParameters(parameter):
                if own_rank() == 0:
                    assert parameter.norm() > 0
        return models.single(model, a, b)

    train_alike(Model(logging, depth=2))


@on_ranks
def test_ranks_that_call_different_persistent_heads():
    model = Model(lambda model, a, b: model.heads[own_rank()](model.tower(a)).pow(2).mean(), depth=2)
    model.heads = nn.ModuleList(nn.Linear(16, 1) for _ in range(2))
    train_alike(model, zero={"stage3_param_persistence_threshold": 16})
