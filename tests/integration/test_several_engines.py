"""Engines that share parameters, a gather or a loss."""

import pytest
from torch import nn

from tests.support.jobs import SETTINGS, assert_like_plain, our_warnings, stack, weights
from tests.support.ranks import on_ranks, spread
from tests.support.training import stock

pytestmark = pytest.mark.core


def synced_reference(job):
    """TRL's sync_ref_model does this."""
    policy, reference = job.engine(stack()), job.engine(stack().requires_grad_(False))
    for _ in range(2):
        job.train(policy, 2, lambda step: (policy(job.batch(step)) - reference(job.batch(step))).pow(2).mean())
        sources, targets = list(policy.module.parameters()), list(reference.module.parameters())
        with job.gathered(sources + targets, modifier_rank=0):
            for source, target in zip(sources, targets, strict=True):
                target.data.lerp_(source.data, 0.5)
    return weights(policy, reference)


def shared_trunk(job):
    trunk = stack(2).requires_grad_(False)
    first = job.engine(nn.Sequential(stack(1), trunk, stack(1)))
    second = job.engine(nn.Sequential(stack(1), trunk, stack(1)))
    for engine in (first, second) * 3:
        job.train(engine, 1)
    return weights(first, second)


def initialized_twice(job):
    model = stack(4)
    for _ in range(2):
        job.train(job.engine(model))
    return weights(model)


def trained_in_turn(job):
    """Two Trainers on one model do this. Each engine has masters of its own."""
    model = stack(4)
    first = job.engine(model)
    job.train(first)
    second = job.engine(model)
    for engine in (second, first) * 2:
        job.train(engine, 2)
    return weights(model)


def through_a_frozen_reward_model(job):
    policy = job.engine(stack(), micro_batches=2)
    reward = job.engine(stack().requires_grad_(False), micro_batches=2)
    job.train(policy, 4, lambda step: reward(policy(job.batch(step))).mean())
    return weights(policy)


PROGRAMS = [synced_reference, shared_trunk, initialized_twice, trained_in_turn, through_a_frozen_reward_model]


@pytest.mark.parametrize(("program", "setting"), spread(PROGRAMS, SETTINGS))
@on_ranks
def test_shared_parameters(program, setting):
    assert_like_plain(program, SETTINGS[setting])


@on_ranks
def test_one_gather_over_a_patched_engine_and_a_stock_one():
    def program(job):
        with stock():
            reference = job.engine(stack().requires_grad_(False))
        policy = job.engine(stack())
        for first, second in [(policy, reference), (reference, policy)]:
            job.train(policy, 2, lambda step: (policy(job.batch(step)) - reference(job.batch(step))).pow(2).mean())
            with job.gathered([*first.module.parameters(), *second.module.parameters()], modifier_rank=0):
                for source, target in zip(policy.module.parameters(), reference.module.parameters(), strict=True):
                    target.data.lerp_(source.data, 0.5)
        return weights(policy, reference)

    assert_like_plain(program, SETTINGS["roomy"])


@on_ranks
def test_one_loss_through_two_engines_keeps_every_micro_batch():
    def program(job):
        encoder, decoder = (job.engine(stack(), micro_batches=2) for _ in range(2))
        for step in range(4):
            decoder.backward(decoder(encoder(job.batch(step))).pow(2).mean())
            for engine in (encoder, decoder):
                engine.step()
                if not job.is_plain:
                    engine.zero_grad()
        return weights(encoder, decoder)

    with our_warnings() as messages:
        assert_like_plain(program, SETTINGS["prefetch"])
    assert all("were kept" in message for message in messages)
