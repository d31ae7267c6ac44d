"""Sums, accumulation, and what the eager reduction saves and costs."""

import functools
import os
from unittest import mock

import deepspeed
import pytest
import torch

import zero3_ckpt
from tests.support import collectives, loops, models
from tests.support.models import MODES, Model, features
from tests.support.ranks import on_ranks, run, spread
from tests.support.training import batch, engine_for, stock, train

OFFLOAD = {"offload_optimizer": {"device": "cpu"}}
REDUCTIONS = [{}, {"reduce_scatter": False}, {"contiguous_gradients": False}, OFFLOAD]


@pytest.mark.core
@pytest.mark.parametrize(("zero", "bucket"), spread(REDUCTIONS, [1, 300, 700, 10**6]), ids=str)
@on_ranks
def test_several_gradients_are_summed_whatever_the_bucket(zero, bucket):
    model = Model(models.alternating, "reentrant", depth=2)
    train(model, zero={"reduce_bucket_size": bucket, **zero}, micro_batches=2).assert_right()


@pytest.mark.core
@pytest.mark.parametrize("loop", [loops.cached, loops.outside_the_root, loops.retained])
@on_ranks
def test_accumulation_scales_every_path_once(loop):
    backwards = loops.BACKWARDS.get(loop, 1)
    train(Model(features, "reentrant", depth=2), loop, micro_batches=2, backwards=backwards).assert_right()


@pytest.mark.core
@on_ranks
def test_loss_backward_under_accumulation_is_right_or_refused():
    def both(model, a, b):
        output = model.tower(a) * model.tower(b)
        return output.pow(2).mean(), output

    def loop(model, backward, a, b):
        loss, output = model(a, b)
        backward(loss + output.mean())

    with engine_for(Model()) as engine:
        scales_it = hasattr(engine, "scale")
    if scales_it:
        train(Model(both), loop, micro_batches=2, direct=True).assert_right()
    else:
        with pytest.raises(zero3_ckpt.Zero3CkptError, match="engine.backward"):
            train(Model(both), loop, micro_batches=2, direct=True)


@pytest.mark.core
@on_ranks
def test_a_backward_that_deepspeed_cannot_scale_is_refused():
    with pytest.raises(zero3_ckpt.Zero3CkptError, match="engine.backward"):
        train(Model(features), loops.outside_the_root, micro_batches=2, direct=True)


def reduced_elements(wiring, switch, **options):
    sizes, original = [], deepspeed.comm.reduce_scatter_fn

    def counting(output, tensor, **options):
        sizes.append(tensor.numel())
        return original(output, tensor, **options)

    model = Model(wiring, depth=6)
    with (
        mock.patch.dict(os.environ, ZERO3_CKPT_EAGER_REDUCE=switch),
        mock.patch.object(deepspeed.comm, "reduce_scatter_fn", counting),
    ):
        train(model, steps=1, **options).assert_right()
    return sum(sizes) / models.size(model)


@pytest.mark.parametrize(
    ("wiring", "switch", "expected"), [(models.single, "1", 1), (models.siamese, "1", 2), (models.siamese, "0", 1)]
)
def test_reduce_traffic(wiring, switch, expected):
    assert run(reduced_elements, wiring, switch) == [expected] * 2


@pytest.mark.core
@pytest.mark.parametrize("direct", [False, True], ids=["engine.backward", "loss.backward"])
def test_calls_that_fit_one_bucket_are_reduced_once(direct):
    """So that they round as on stock."""
    assert run(reduced_elements, models.siamese, "1", direct=direct, zero={"reduce_bucket_size": 10**6}) == [1, 1]


@on_ranks
def test_a_users_hook_on_a_shared_parameter_sees_the_whole_gradient():
    def clamping(model, backward, a, b):
        loss = model(a, b)
        handles = [p.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01)) for p in model.parameters()]
        backward(loss)
        for handle in handles:
            handle.remove()

    def unscaled(model, backward, a, b):  # the reference divides its loss by the ranks before the clamp
        if hasattr(model, "module"):
            return clamping(model, backward, a, b)
        before = [p.grad for p in model.parameters()]
        model.zero_grad()
        clamping(model, torch.Tensor.backward, a, b)
        for parameter, earlier in zip(model.parameters(), before, strict=True):
            parameter.grad = parameter.grad / 2 + (0 if earlier is None else earlier)

    train(Model(), unscaled).assert_right()


@on_ranks
def test_autograd_grad_of_a_shared_parameter_is_whole():
    plain, model = Model().to(batch(0)[0].device), Model()
    (expected,) = torch.autograd.grad(plain(*batch(0)), plain.blocks[1].table)
    with engine_for(model) as engine:
        (actual,) = torch.autograd.grad(engine(*batch(0)), model.blocks[1].table)
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("mode", MODES)
@on_ranks
def test_a_backward_inside_forward(mode):
    """As tiled losses do: part of the gradient is made before the engine's backward begins."""

    def tiled(model, a, b):
        scale = 1 if hasattr(model, "ds_id") else 0.5  # the reference averages over ranks in its own backward
        (scale * model.tower(b).sin().mean()).backward()
        return model.tower(a).pow(2).mean()

    train(Model(tiled, mode, depth=2), zero={"reduce_bucket_size": 10**6}).assert_right()


@pytest.mark.parametrize("cells", [1, 2])
@on_ranks
def test_a_recurrence_is_not_reduced_at_every_call(cells):
    def recurrent(model, a, b):
        x = model.stem(a)
        for _ in range(40):
            for block in model.blocks:
                x = block(x).tanh()
        return x.pow(2).mean()

    def reductions():
        log = []
        prepare = functools.partial(collectives.record, log=log)
        train(Model(recurrent, depth=cells), steps=1, zero={"reduce_bucket_size": 10}, prepare=prepare).assert_right()
        return sum(kind == "reduce" for kind, _ in log)

    with stock():
        on_stock = reductions()
    assert reductions() <= 3 * on_stock
