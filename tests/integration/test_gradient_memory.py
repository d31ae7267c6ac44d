"""A gradient from autograd is not the patch's to change. An activation or a hook may have the same memory."""

import pytest
import torch
from torch import nn

from tests.support.jobs import ROOMY, WIDTH, assert_like_plain, assert_like_stock, stack, weights
from tests.support.ranks import on_ranks

pytestmark = [pytest.mark.core, pytest.mark.second_device]
# With this bucket each matrix is reduced alone. The predivide factor sends it through DeepSpeed's own reduction.
ALONE = {**ROOMY, "reduce_bucket_size": WIDTH * WIDTH}
REDUCTIONS = {
    "own": ({}, {}),
    "deepspeeds": ({"contiguous_gradients": False, "reduce_scatter": False}, {"gradient_predivide_factor": 2.0}),
}


class Positions(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(0.1 * torch.randn(WIDTH, WIDTH))

    def forward(self, x):
        return x + self.table[None]


@pytest.mark.parametrize("calls", [1, 2])
@pytest.mark.parametrize("reduction", REDUCTIONS)
@on_ranks
def test_a_table_that_is_added_at_batch_size_one(reduction, calls):
    def program(job):
        engine = job.engine(nn.Sequential(nn.Linear(WIDTH, WIDTH), Positions(), *stack()))

        def loss(step):
            return sum(engine(job.batch(step + call, 1, WIDTH, WIDTH)).pow(2).mean() for call in range(calls))

        job.train(engine, loss=loss)
        return weights(engine)

    zero, config = REDUCTIONS[reduction]
    assert_like_plain(program, {**ALONE, **zero}, **config)


@pytest.mark.parametrize("reduction", REDUCTIONS)
@on_ranks
def test_a_hook_that_keeps_gradients(reduction):
    def program(job):
        engine, kept = job.engine(stack(layer=lambda *sizes: nn.Linear(*sizes, bias=False))), {}
        for name, parameter in engine.module.named_parameters():
            parameter.register_hook(lambda gradient, name=name: kept.update({name: gradient.detach()}))
        job.train(engine, 1)
        return kept

    zero, config = REDUCTIONS[reduction]
    assert_like_plain(program, {**ALONE, **zero}, **config)


class DoubledInPlace(torch.autograd.Function):
    """Its backward overwrites the incoming gradient, as fused kernels do."""

    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, gradient):
        gradient.data.mul_(2)
        return gradient


class Fused(nn.Linear):
    def forward(self, x):
        return DoubledInPlace.apply(super().forward(x))


@on_ranks
def test_a_kernel_that_overwrites_the_gradient_which_a_table_shares():
    def program(job):
        engine = job.engine(nn.Sequential(Fused(WIDTH, WIDTH), Positions(), *stack()))
        job.train(engine, loss=lambda step: engine(job.batch(step, 1, WIDTH, WIDTH)).pow(2).mean())
        return weights(engine)

    assert_like_stock(program, {**ROOMY, "reduce_bucket_size": 10_000})
