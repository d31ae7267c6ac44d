"""What zero_grad() does to gradients that are already reduced."""

import warnings

import pytest
import torch

import zero3_ckpt
from tests.support import jobs, loops, models
from tests.support.models import Model, features
from tests.support.ranks import on_ranks
from tests.support.training import batch, device, engine_for, sgd, stock, torch_linear, trainable, weights_of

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


def clearing_before_the_step(engine, a, b):
    engine.backward(engine(a, b))
    engine.zero_grad()


@pytest.mark.parametrize(
    ("loop", "steps", "warns"),
    [(clearing_first, 1, False), (clearing_first, 2, True), (clearing_before_the_step, 1, True)],
)
@on_ranks
def test_loops_that_work_on_stock_keep_their_results(loop, steps, warns):
    with stock():
        expected, _ = final_weights(loop, gradient_accumulation_steps=steps)
    weights, messages = final_weights(loop, gradient_accumulation_steps=steps)
    torch.testing.assert_close(weights, expected)
    assert ["engine.optimizer.zero_grad()" in message for message in messages] == [True] * warns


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
