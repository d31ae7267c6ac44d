"""`loss.backward()` under accumulation, and a backward that comes after a later step."""

import pytest
import torch

from tests.support.jobs import OFFLOAD, ROOMY, Job, assert_like_plain, stack, weights
from tests.support.ranks import on_ranks, release
from tests.support.training import adamw

needs_loss_backward = pytest.mark.skipif(
    release() < (0, 18, 3), reason="DeepSpeed has no loss.backward() before 0.18.3"
)


@needs_loss_backward
@pytest.mark.parametrize("how", ["scalar", "given_gradient", "after_a_new_batch_size"])
@on_ranks
def test_a_loss_on_features_is_divided_by_the_accumulation_steps(how):
    def program(job):
        models, features = [stack(), stack()], []
        is_set_later = how == "after_a_new_batch_size" and not job.is_plain
        first, second = (job.engine(model, micro_batches=1 if is_set_later else 2) for model in models)
        for engine in (first, second) if is_set_later else ():
            engine.set_train_batch_size(2 * engine.train_batch_size())
        models[0][0].register_forward_hook(lambda module, inputs, output: features.append(output))
        for step in range(4):
            losses = second(first(job.batch(step))).pow(2).mean(0) + features.pop().pow(2).mean(0)
            if job.is_plain:
                first.backward(losses.sum())
            elif how == "given_gradient":
                torch.autograd.backward([losses], [torch.ones_like(losses)])
            else:
                losses.sum().backward()
            first.step()
            second.step()
        return weights(*models)

    assert_like_plain(program, ROOMY)


@needs_loss_backward
@pytest.mark.parametrize("steps", [(1, 2), (4, 2)])
@on_ranks
def test_one_loss_through_engines_that_accumulate_over_different_numbers_of_steps(steps):
    def program(job):
        first, second = (job.engine(stack(), micro_batches=count) for count in steps)
        if job.is_plain:
            for engine in (first, second):
                for parameter in engine.module.parameters():
                    parameter.register_hook(lambda gradient, count=engine.micro_batches: gradient / count)
        for step in range(4):
            second(first(job.batch(step))).pow(2).sum().backward()
            first.step()
            second.step()
        return weights(first, second)

    assert_like_plain(program, ROOMY)


@on_ranks
def test_a_backward_that_passes_no_engine_is_not_divided():
    def program(job):
        job.train(job.engine(stack(), micro_batches=2), 1)
        ordinary = torch.ones(2, requires_grad=True)
        ordinary.sum().backward()
        assert ordinary.grad.tolist() == [1, 1]

    original = torch.autograd.backward
    Job().run(program)
    assert torch.autograd.backward is original


@pytest.mark.parametrize(
    "zero", [{}, OFFLOAD, {"stage3_param_persistence_threshold": 1000}], ids=["lean", "offload", "persistent"]
)
@on_ranks
def test_a_backward_that_needs_weights_from_before_a_step_raises_and_training_goes_on(zero):
    def program(job):
        engine = job.engine(stack())
        early = engine(job.batch(9)).sum()
        job.train(engine, 1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            engine.backward(early)
        engine.module.zero_grad()
        job.train(engine, 2)
        return weights(engine)

    assert_like_plain(program, zero)


@pytest.mark.parametrize("why", ["saves_no_weight", "was_frozen"])
@on_ranks
def test_a_backward_that_needs_no_changed_weight_works_after_a_step(why):
    def program(job):
        model = stack(1 if why == "saves_no_weight" else 3)
        engine = job.engine(model, adamw)
        model[1:].requires_grad_(False)
        early = engine(job.batch(9)).sum()
        job.train(engine, 1)
        engine.backward(early)
        engine.step()
        return weights(model)

    for zero in ({}, ROOMY):
        assert_like_plain(program, zero)
