"""Loops that put other values into a model for validation, and then restore its own."""

import copy

import pytest
import torch
from torch import nn

import zero3_ckpt
from tests.support import training
from tests.support.jobs import OFFLOAD, ROOMY, Job, assert_like_plain, our_warnings, stack, weights
from tests.support.ranks import on_ranks, spread

pytestmark = [pytest.mark.core, pytest.mark.second_device]
BF16 = {"bf16": {"enabled": True}}


@torch.no_grad()
def evaluate(job, engine):
    return engine(job.batch(50).to(next(engine.module.parameters()).dtype))


def slow_adam(model):
    return torch.optim.AdamW(model.parameters(), lr=1e-5)


@pytest.mark.parametrize(
    ("how", "zero"), spread(["GatheredParameters", "whole_weights"], [ROOMY, {}, {**ROOMY, **OFFLOAD}])
)
@on_ranks
def test_an_average_that_is_swapped_in_and_out_costs_the_masters_nothing(how, zero, tmp_path):
    def put(job, parameters, values):
        with zero3_ckpt.whole_weights() if how == "whole_weights" else job.gathered(parameters, modifier_rank=0):
            replaced = [parameter.data.clone() for parameter in parameters]
            for parameter, value in zip(parameters, values, strict=True):
                parameter.data.copy_(value)
        return replaced

    def masters_after_training(validates):
        def program(job):
            model = stack()
            average = {name: (0.9 * p.detach()).bfloat16().float() for name, p in model.named_parameters()}
            engine, parameters = job.engine(model, slow_adam), list(model.parameters())
            for _ in range(2):
                job.train(engine, 2)
                if validates:
                    trained = put(job, parameters, average.values())
                    evaluate(job, engine)
                    # Whoever reads or saves the masters meanwhile gets the average.
                    torch.testing.assert_close(training.weights_of(model), average, check_device=False)
                    engine.save_checkpoint(tmp_path)
                    put(job, parameters, trained)
            return training.weights_of(model)

        return Job(False, zero, **BF16).run(program)

    torch.testing.assert_close(masters_after_training(True), masters_after_training(False), atol=0, rtol=0)


@on_ranks(fresh=True)
def test_weights_that_are_borrowed_inside_one_gather():
    def program(job):
        engine, other = job.engine(stack()), stack().state_dict()
        job.train(engine, 2)
        with job.gathered(engine.module.parameters()):
            trained = copy.deepcopy(engine.module.state_dict())
            engine.module.load_state_dict(other)
            borrowed = evaluate(job, engine)
            engine.module.load_state_dict(trained)
        job.train(engine, 2)
        return borrowed, weights(engine)

    with our_warnings() as messages:
        assert_like_plain(program, ROOMY)
    assert messages == []


@pytest.mark.parametrize("restores_through_data", [False, True])
@on_ranks
def test_persistent_weights_that_are_borrowed_without_a_gather(restores_through_data):
    def program(job):
        engine = job.engine(stack())
        biases = [block[0].bias for block in engine.module]
        for step in range(3):
            engine.backward(engine(job.batch(step)).pow(2).mean())
            trained = [bias.detach().clone() for bias in biases]
            for bias in biases:
                nn.init.ones_(bias)
            evaluate(job, engine)
            with torch.no_grad():
                for bias, values in zip(biases, trained, strict=True):
                    (bias.data if restores_through_data else bias).copy_(values)
            engine.step()
        return weights(engine)

    assert_like_plain(program, ROOMY)


@on_ranks(fresh=True)
def test_loading_the_best_checkpoint_at_the_end_loses_no_write(tmp_path):
    def program(job):
        engine = job.engine(stack())
        job.train(engine, 1)
        engine.save_checkpoint(tmp_path)
        best = weights(engine)
        job.train(engine, 1)
        engine.load_checkpoint(tmp_path)
        evaluate(job, engine)
        torch.testing.assert_close(weights(engine), best, atol=0, rtol=0)

    with our_warnings() as messages:
        Job(False, ROOMY).run(program)
    assert messages == []
