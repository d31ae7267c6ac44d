"""What zero_grad() does to gradients that are already reduced."""

import warnings

import pytest
import torch

import zero3_ckpt
from tests.support import jobs, loops, models
from tests.support.models import Model, features
from tests.support.ranks import on_ranks
from tests.support.training import adamw, batch, device, engine_for, sgd, stock, torch_linear, trainable, weights_of

pytestmark = pytest.mark.core


@pytest.mark.parametrize("direct", [False, True], ids=["engine.backward", "loss.backward"])
@pytest.mark.parametrize("through", ["engine", "module", "client_optimizer"])
@on_ranks
def test_a_gan_trains_like_plain_pytorch(through, direct):
    def train_gan(generator, critic, backward, step, clear):
        for index in range(3):
            real, noise = batch(index, rank=0)
            backward(generator, critic(generator(noise, None)[:, :4], None).mean())
            step(generator)
            clear(critic)
            fake = generator(noise, None)[:, :4].detach()
            backward(critic, critic(real, None).mean() - critic(fake, None).mean())
            step(critic)
            clear(generator)

    def pair():
        return [Model(features, depth=1).to(device()) for _ in range(2)]

    def clear(engine):
        {"engine": engine, "module": engine.module, "client_optimizer": engine.basic_optimizer}[through].zero_grad()

    plain, sharded = pair(), pair()
    with torch_linear():
        train_gan(*plain, lambda _, loss: loss.backward(), lambda model: sgd(model).step(), Model.zero_grad)
    with engine_for(sharded[0]) as generator, engine_for(sharded[1]) as critic:
        backward = (lambda _, loss: loss.backward()) if direct else (lambda engine, loss: engine.backward(loss))
        train_gan(generator, critic, backward, lambda engine: engine.step(), clear)
        torch.testing.assert_close([weights_of(model) for model in sharded], [trainable(model) for model in plain])


def final_weights(loop, **config):
    model = Model(models.single, depth=1)
    with warnings.catch_warnings(record=True) as caught, engine_for(model, **config) as engine:
        warnings.simplefilter("always")
        for step in range(4):
            loop(engine, *batch(step))
            engine.step()
        weights = weights_of(loops.bare(engine))
    return weights, [str(warning.message) for warning in caught if warning.category is zero3_ckpt.Zero3CkptWarning]


@on_ranks
def test_a_gradient_that_a_later_backward_follows_is_discarded():
    def probing(engine, a, b):
        engine(b, a).backward()
        engine.zero_grad()
        engine.backward(engine(a, b))

    expected, _ = final_weights(lambda engine, a, b: engine.backward(engine(a, b)))
    weights, messages = final_weights(probing)
    torch.testing.assert_close(weights, expected)
    assert not messages


def clearing_first(engine, a, b):
    loss = engine(a, b)
    engine.zero_grad()
    engine.backward(loss)


@pytest.mark.parametrize(("steps", "warns"), [(1, False), (2, True)])
@on_ranks
def test_a_loop_that_clears_first_keeps_its_result_from_stock(steps, warns):
    with stock():
        expected, _ = final_weights(clearing_first, gradient_accumulation_steps=steps)
    weights, messages = final_weights(clearing_first, gradient_accumulation_steps=steps)
    torch.testing.assert_close(weights, expected)
    assert ["engine.optimizer.zero_grad()" in message for message in messages] == [True] * warns


def drop_batches(job, dropped, micro_batches=1, set_to_none=True):
    engine = job.engine(jobs.stack(), adamw, micro_batches)
    for index in range(4 * micro_batches):
        engine.backward(engine(job.batch(index)).pow(2).mean())
        if (index + 1) / micro_batches - 1 in dropped:
            engine.module.zero_grad(set_to_none)
            assert all(p.grad is None if set_to_none else not p.grad.any() for p in engine.module.parameters())
        engine.step()
    return jobs.weights(engine)


@pytest.mark.parametrize("zero", [{}, jobs.OFFLOAD], ids=["lean", "offload"])
@on_ranks
def test_a_bad_batch_can_be_dropped_before_the_step(zero):
    jobs.assert_like_plain(lambda job: drop_batches(job, [0, 1, 3]), zero)
    jobs.assert_like_plain(lambda job: drop_batches(job, [1], micro_batches=2), zero)
    jobs.assert_like_plain(lambda job: drop_batches(job, [1], set_to_none=False), zero)


@pytest.mark.parametrize("set_to_none", [True, False])
@on_ranks
def test_a_loop_that_drops_each_of_its_first_batches_is_told_which_call_to_remove(set_to_none):
    with pytest.raises(zero3_ckpt.Zero3CkptError, match=r"zero_grad\(\) at .*test_zero_grad.py:\d+ has discarded"):
        jobs.Job().run(lambda job: drop_batches(job, [0, 1, 2], set_to_none=set_to_none))


@on_ranks
def test_zeroing_by_hand_between_micro_batches_keeps_its_result_from_stock():
    def program(job):
        engine = job.engine(torch.nn.Sequential(jobs.stack()), adamw, micro_batches=2)
        for index in range(4):
            engine.module[0].zero_grad(set_to_none=False)
            engine.backward(engine(job.batch(index)).pow(2).mean())
            engine.step()
        return jobs.weights(engine)

    with jobs.our_warnings() as messages:
        jobs.assert_like_stock(program)
    assert ["between two micro-batches" in message for message in messages] == [True]


class BackwardInForward(torch.autograd.Function):
    """As DeepSpeed's TiledFusedLogitsLoss does, it differentiates the head at once, and keeps the input's gradient."""

    @staticmethod
    def forward(context, head, x):
        x = x.detach().requires_grad_()
        with torch.enable_grad():
            loss = head(x).pow(2).mean()
        loss.backward()
        context.save_for_backward(x.grad)
        return loss.detach()

    @staticmethod
    def backward(context, gradient):
        return None, context.saved_tensors[0] * gradient


@on_ranks
def test_a_gradient_from_inside_forward_outlasts_zero_grad_as_on_stock():
    class Fused(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.head = jobs.stack(2), jobs.stack(1)

        def forward(self, x):
            return BackwardInForward.apply(self.head, self.body(x))

    def program(job):
        engine = job.engine(Fused())
        for step in range(3):
            loss = engine(job.batch(step))
            if not job.is_plain:
                engine.zero_grad()
            engine.backward(loss)
            engine.step()
        return jobs.weights(engine)

    with jobs.our_warnings() as messages:
        jobs.assert_like_plain(program)
    assert ["were kept" in message for message in messages] == [True]
