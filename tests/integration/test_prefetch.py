"""How much is gathered, and how early."""

import deepspeed
import pytest
import torch
from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus

from tests.support import loops, models
from tests.support.models import Model, features
from tests.support.ranks import on_ranks, spread
from tests.support.training import (
    Meter,
    batch,
    engine_for,
    gathered,
    is_gathered,
    make_config,
    stock,
    take_steps,
    train,
    weights_of,
)

PREFETCH = {"stage3_prefetch_bucket_size": 600, "stage3_max_live_parameters": 1500, "stage3_max_reuse_distance": 600}


@pytest.mark.core
@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize(("wiring", "expected"), [(models.single, 2), (models.siamese, 4)])
@on_ranks
def test_a_recomputation_shares_its_gather_with_backward(wiring, expected, frozen):
    assert train(Model(wiring, "nonreentrant", frozen)).traffic == expected


@pytest.mark.core
@pytest.mark.parametrize("loop", [loops.two_calls, loops.reference_first, loops.reference_last, loops.cached])
@on_ranks
def test_several_engine_calls_keep_their_prefetch_within_the_limit(loop):
    model, early = Model(features, "nonreentrant", depth=10), []

    def prepare(engine):
        for block in model.blocks:
            block.register_forward_pre_hook(lambda b, _: early.append(is_gathered(b.linear._parameters.get("weight"))))

    outcome = train(model, loop, steps=4, zero=PREFETCH, prepare=prepare)
    outcome.assert_right()
    assert all(early[-len(early) // 4 :])
    assert max(outcome.peak, outcome.forward_peak) <= PREFETCH["stage3_max_live_parameters"] + model.block_size


@pytest.mark.core
@on_ranks
def test_a_pattern_that_changes_between_steps():
    order = [loops.two_calls] * 3 + [loops.once, loops.reference_first, loops.cached] + [loops.two_calls] * 3

    def changing(model, *arguments):
        order[loops.bare(model).step](model, *arguments)

    train(Model(features, "nonreentrant"), changing, steps=len(order), zero=PREFETCH).assert_right()


@on_ranks
def test_gathered_parameters_between_two_engine_calls_meets_the_prefetch():
    def peeking(model, backward, a, b):
        with torch.no_grad():
            reference = model(b, a)
        stem = loops.bare(model).stem
        with deepspeed.zero.GatheredParameters(stem.weight):
            scale = stem.weight.detach().abs().mean()
        backward((model(a, b) - scale * reference).pow(2).mean())

    train(Model(features), peeking, steps=5, zero={"stage3_prefetch_bucket_size": 2000}).assert_right()


@pytest.mark.parametrize(("context", "threshold"), spread([torch.no_grad, torch.inference_mode], [0, 100]))
@on_ranks
def test_evaluation_between_steps_behaves_as_on_stock(context, threshold):
    def evaluate(context, batches_first):
        model, results = Model(models.single, depth=10), []
        with engine_for(model, {**PREFETCH, "stage3_param_persistence_threshold": threshold}) as engine:
            meter = Meter(model)
            for step, batches in enumerate([batches_first, 5]):
                engine.eval()
                with context():
                    for _ in range(batches):
                        results.append(engine(*batch(9)).item())
                engine.train()
                take_steps(engine, 3, 3 * step)
        return results, meter.forward_peak

    with stock():
        expected, _ = evaluate(torch.no_grad, 1)  # after inference_mode, stock cannot train on what it kept
        # Training comes first here: before 0.20, stock goes on using the first trace's choice of what to release.
        _, stock_peak = evaluate(torch.no_grad, 0)
    results, peak = evaluate(context, 1)
    assert results == expected
    # What is kept must not creep up from batch to batch.
    assert peak <= max(stock_peak, PREFETCH["stage3_max_live_parameters"] + Model().block_size)


@pytest.mark.core
@pytest.mark.parametrize(("loop", "calls"), [(loops.once, 1), (loops.two_calls, 2)])
@on_ranks
def test_one_gather_for_each_block_and_direction_and_two_blocks_live(loop, calls):
    model = Model(features, "nonreentrant", depth=8)
    outcome = train(model, loop, zero={"stage3_prefetch_bucket_size": 1})
    outcome.assert_flat(2 * model.block_size)
    assert outcome.gathers == 2 * calls * (8 + 1)


@on_ranks
def test_there_is_room_for_the_next_block_but_no_more_under_a_lower_limit():
    model = Model(models.single, depth=4)
    zero = {"stage3_max_live_parameters": model.block_size + 40, "stage3_max_reuse_distance": 10**9}
    outcome = train(model, zero={"stage3_prefetch_bucket_size": 10**6, **zero})
    outcome.assert_flat(2 * model.block_size)
    assert outcome.peak == 2 * model.block_size


@pytest.mark.core
@on_ranks
def test_no_weight_is_in_flight_when_control_returns():
    def stopping_early(model, a, b):
        return model.blocks[0](model.stem(a)) if not model.training else model.tower(a)

    def loop(model, backward, a, b):
        loops.two_calls(model, backward, a, b)
        model.eval()
        with torch.no_grad():
            model(a, b)
        if model is not loops.bare(model):
            assert {parameter.ds_status for parameter in model.parameters()} == {ZeroParamStatus.NOT_AVAILABLE}
            assert gathered(model.parameters()) <= PREFETCH["stage3_max_reuse_distance"]
        model.train()

    train(Model(stopping_early), loop, steps=4, zero=PREFETCH).assert_right()


@on_ranks
def test_a_loop_over_parameters_inside_forward_finds_none_in_flight():
    def reading(model, a, b):
        x = model.blocks[0](model.stem(a))
        for parameter in model.blocks[1].parameters():
            is_absent = hasattr(parameter, "ds_id") and not is_gathered(parameter)
            with deepspeed.zero.GatheredParameters([parameter] if is_absent else []):
                x = x + parameter.detach().mean()
        return model.blocks[1](x).pow(2).mean()

    train(Model(reading), steps=4, zero=PREFETCH).assert_right()


@on_ranks
def test_two_engines_on_one_model():
    """TRL makes an engine without an optimizer to precompute reference scores, and then trains the same model."""
    model = Model(models.single, "nonreentrant")
    with engine_for(Model(models.single, "nonreentrant"), PREFETCH) as alone:
        take_steps(alone, 4)
        expected = weights_of(alone.module)
    scorer = deepspeed.initialize(model=model, config=make_config(PREFETCH))[0]
    with torch.no_grad():
        scorer(*batch(0)), scorer(*batch(1))
    with engine_for(model, PREFETCH) as engine:
        take_steps(engine, 4)
        torch.testing.assert_close(weights_of(model), expected)
