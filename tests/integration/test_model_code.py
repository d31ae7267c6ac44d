"""What models and loops in the field do with their weights: each is right, or gets a clear message."""

import deepspeed
import pytest
import torch
from torch import nn

import zero3_ckpt
from tests.support import loops, models
from tests.support.jobs import PREFETCH, assert_like_plain, stack, weights
from tests.support.models import MODES, Block, Model, features
from tests.support.ranks import on_ranks, spread
from tests.support.training import device, engine_for, take_steps, train
from zero3_ckpt._compat.torch_internals import CAN_INSPECT_SAVED_TENSORS

pytestmark = pytest.mark.core


class HookReadsWeight(Block):
    def forward(self, x):
        y = super().forward(x)
        if y.requires_grad:
            y.register_hook(lambda gradient: gradient / (1 + self.table.detach().norm()))
        return y


class QueryIntoFrozen(Block):
    def add_parts(self, width):
        self.query, self.project = nn.Parameter(torch.randn(3, width)), nn.Linear(width, width)

    def __init__(self, width, frozen):
        super().__init__(width, frozen)
        self.project.requires_grad_(False)

    def forward(self, x):
        return super().forward(self.project(self.query) + x)


class CachedReference(Block):
    def forward(self, x):
        if "cached" not in vars(self):
            self.cached = [self.linear.weight]
        return x + 0.3 * torch.tanh(x @ self.table) @ self.cached[0] + self.adapter(x)


class StashesAView(Block):
    def forward(self, x):
        hidden = x @ self.table
        with torch.no_grad():
            self.first_row = hidden[0]
        return super().forward(hidden.add_(x))


@pytest.mark.parametrize(
    ("block", "mode"), spread([HookReadsWeight, QueryIntoFrozen, CachedReference, StashesAView], MODES)
)
@on_ranks
def test_blocks(block, mode):
    train(Model(mode=mode, block=block, depth=2)).assert_right()


@on_ranks
def test_a_shared_block_that_is_frozen_before_backward():
    def loop(model, backward, a, b):
        block, loss = loops.bare(model).blocks[1], model(a, b)
        block.requires_grad_(False)
        backward(loss)
        block.requires_grad_(True)
        backward(model(b, 2 * a))

    train(Model(depth=2), loop, backwards=2).assert_right()


@pytest.mark.parametrize("mode", ["off", "nonreentrant"])
@on_ranks
def test_autograd_grad_is_not_divided_by_the_accumulation_steps(mode):
    def adversarial(model, backward, a, b):
        (slope,) = torch.autograd.grad(model(a.requires_grad_(), b), a)
        backward(model((a + 10 * slope).detach(), b))

    train(Model(mode=mode, depth=2), adversarial, micro_batches=2).assert_right()


@pytest.mark.skipif(not CAN_INSPECT_SAVED_TENSORS, reason="needs torch 2.8")
@pytest.mark.parametrize("mode", MODES)
@on_ranks
def test_a_penalty_on_weights_that_are_gathered_for_the_moment(mode):
    def penalised(model, a, b):
        loss = models.single(model, a, b)
        for parameter in model.parameters():
            with deepspeed.zero.GatheredParameters(parameter):
                loss = loss + 0.05 * parameter.pow(2).sum()
        return loss

    model = Model(penalised, mode, depth=3)
    train(model).assert_flat(model.block_size)


@on_ranks
def test_forward_mode_differentiation():
    class Products(Block):
        def forward(self, x):
            return torch.tanh(x @ self.table)

    plain, model = (Model(features, block=Products, depth=2).to(device()) for _ in range(2))
    x = torch.ones(3, 16, device=device())
    expected = torch.func.jvp(plain.blocks[0], (x,), (x,))
    with engine_for(model):
        torch.testing.assert_close(torch.func.jvp(model.blocks[0], (x,), (x,)), expected)


@on_ranks
def test_a_replaced_parameter_is_named():
    model = Model(depth=2)
    with engine_for(model) as engine:
        original, model.blocks[1].table = model.blocks[1].table, nn.Parameter(torch.ones(16, 16, device=device()))
        with pytest.raises(zero3_ckpt.Zero3CkptError, match=r"blocks\.1\.table was replaced"):
            take_steps(engine)
        model.blocks[1].table = original
        take_steps(engine)


class EmptyMarkers(nn.Module):
    """Models keep such parameters to tell their device, or for a feature of size zero."""

    def __init__(self):
        super().__init__()
        self.first, self.second = (nn.Parameter(torch.empty(0), requires_grad=False) for _ in range(2))

    def forward(self, x):
        return x + self.first.sum() + self.second.sum()


@pytest.mark.second_device
@on_ranks
def test_a_module_with_nothing_but_empty_parameters():
    def program(job):
        engine = job.engine(nn.Sequential(EmptyMarkers(), *stack()))
        job.train(engine)
        return weights(engine.module[1:])

    assert_like_plain(program, PREFETCH)
