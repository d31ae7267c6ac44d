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


@on_ranks(fresh=True)
def test_a_perturbation_that_is_subtracted_again_costs_a_master_only_what_it_costs_the_weight():
    def program(job):
        engine = job.engine(model := stack(), slow_adam)
        job.train(engine, 3)
        before = training.weights_of(model)
        terms = [0.05 * torch.randn(p.ds_shape).to(training.device(), p.dtype) for p in model.parameters()]
        for sign in (1, -1):
            with job.gathered(model.parameters(), modifier_rank=0):
                for parameter, term in zip(model.parameters(), terms, strict=True):
                    parameter.data.add_(term, alpha=sign)
        masters = training.weights_of(model).values()
        for old, master, term in zip(before.values(), masters, terms, strict=True):
            weight = old.bfloat16() + term - term
            is_back = weight == old.bfloat16()
            assert is_back.any() and torch.equal(master, torch.where(is_back, old, weight))
        with job.gathered(model.parameters()), torch.no_grad():
            for parameter, term in zip(model.parameters(), terms, strict=True):
                parameter.add_(term).sub_(term)

    with our_warnings() as messages:
        Job(False, ROOMY, **BF16).run(program)
    assert messages == []


@pytest.mark.parametrize("config", [BF16, {"fp16": {"enabled": True, "initial_scale_power": 4}}], ids=["bf16", "fp16"])
@on_ranks
def test_a_second_edit_brings_no_old_value_back(config):
    def program(job):
        model = stack()
        layer = model[2][0]
        nn.init.normal_(layer.weight, std=1e-4)
        engine = job.engine(model)
        job.train(engine, 1, lambda step: 0 * engine(job.batch(step).to(layer.weight.dtype)).sum())
        layer.reset_parameters()
        nn.init.zeros_(layer.weight)
        job.train(engine, 1, lambda step: 0 * engine(job.batch(step).to(layer.weight.dtype)).sum())
        assert not weights(layer)["0.weight"].any()

    Job(False, ROOMY, **config).run(program)


@on_ranks
def test_an_edit_that_is_taken_back_through_the_shards():
    def masters_after_training(validates):
        def program(job):
            engine = job.engine(model := stack(), slow_adam)
            job.train(engine, 2)
            if validates:
                saved = [parameter.ds_tensor.clone() for parameter in model.parameters()]
                with job.gathered(model.parameters(), modifier_rank=0):
                    for parameter in model.parameters():
                        parameter.data.mul_(0.5)
                for parameter, shard in zip(model.parameters(), saved, strict=True):
                    parameter.ds_tensor.copy_(shard)
            job.train(engine, 1)
            return training.weights_of(model)

        return Job(False, ROOMY, **BF16).run(program)

    torch.testing.assert_close(masters_after_training(True), masters_after_training(False), atol=0, rtol=0)


@on_ranks
def test_a_clamp_of_a_persistent_weight_does_not_undo_a_later_write_to_its_shard():
    def program(job):
        engine = job.engine(stack().requires_grad_(False))
        bias = engine.module[0][0].bias
        evaluate(job, engine)
        bias.clamp_(-10, 10)
        evaluate(job, engine)
        getattr(bias, "ds_tensor", bias).data.add_(1)
        if not job.is_plain:
            engine.empty_partition_cache()
        return evaluate(job, engine), weights(engine)

    assert_like_plain(program, ROOMY)


@on_ranks(fresh=True)
def test_a_gather_whose_first_parameter_has_no_engine():
    def program(job):
        with job.init():
            average, model = stack(), stack()
        engine = job.engine(model)
        job.train(engine, 1)
        with job.gathered([*average.parameters(), *model.parameters()], modifier_rank=0), torch.no_grad():
            for target, source in zip(model.parameters(), average.parameters(), strict=True):
                target.copy_(source)
        job.train(engine, 1)
        return weights(engine)

    with our_warnings() as messages:
        assert_like_plain(program, {**ROOMY, **OFFLOAD})
    assert messages == []
