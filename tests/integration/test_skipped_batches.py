"""A forward or backward fails, and the loop has all ranks skip that batch."""

from contextlib import suppress

import pytest
import torch
import torch.distributed as dist
from torch import nn

from tests.support.faults import checked_steps
from tests.support.jobs import PREFETCH, ROOMY, WIDTH, assert_like_plain, stack, weights
from tests.support.ranks import on_ranks, slow
from tests.support.training import device

SETTINGS = {"lean": {}, "fits": ROOMY, "keeps_the_last": {**PREFETCH, "stage3_max_reuse_distance": 100}}


def train_and_skip(job, engine, steps, bad_step):
    """The model divides by its second argument, which is zero on rank 1 in the bad step."""
    for step in range(steps):
        has_failed = torch.zeros((), device=device())
        try:
            loss = engine(job.batch(step), 0 if (step, dist.get_rank()) == (bad_step, 1) else 1)
        except ZeroDivisionError:
            has_failed += 1
        dist.all_reduce(has_failed)
        if not has_failed:
            engine.backward(loss)
            engine.step()


@pytest.mark.parametrize(
    ("setting", "bad_step", "self_check"),
    [("fits", 0, "all"), ("keeps_the_last", 2, "0"), ("keeps_the_last", 0, "all"), *slow(("lean", 1, "all"))],
)
@on_ranks(timeout=60)
def test_the_job_goes_on_to_the_right_weights(setting, bad_step, self_check):
    def program(job):
        model = stack(4)
        blocks = nn.Sequential(*model).forward
        model.pooler = nn.Linear(WIDTH, WIDTH)  # No forward uses it.
        model.forward = lambda x, divisor: blocks(x).pow(2).mean() * (1 / divisor)
        with checked_steps(self_check):
            engine = job.engine(model)
        train_and_skip(job, engine, steps=4, bad_step=bad_step)
        return weights(engine)

    assert_like_plain(program, SETTINGS[setting])


class TwoLayers(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return self.second(self.first(x))


@on_ranks
def test_a_partial_gradient_of_a_failed_backward_does_not_reach_the_next_step():
    def program(job):
        model = nn.Sequential(TwoLayers(), TwoLayers())
        engine = job.engine(model)

        def fail(module, args, output):
            output.register_hook(lambda _: 1 / 0)

        with model[1].first.register_forward_hook(fail), pytest.raises(ZeroDivisionError):
            (engine(job.batch(0)) * engine(job.batch(1))).sum().backward()
        model.zero_grad()
        job.train(engine, 1)
        return weights(engine)

    assert_like_plain(program, PREFETCH)


@on_ranks(timeout=45)
def test_a_failed_call_that_gathered_nothing_waits_for_no_check():
    def program(job):
        model = stack()
        blocks = nn.Sequential(*model).forward
        model.forward = lambda x, divisor: blocks(x).pow(2).mean() * (1 / divisor)
        with checked_steps("0"):
            engine = job.engine(model, micro_batches=2)
        train_and_skip(job, engine, steps=7, bad_step=5)
        return weights(engine)

    assert_like_plain(program, ROOMY)


@on_ranks(timeout=45)
def test_a_rank_fails_before_a_collective_of_the_forwards_own_and_makes_up_for_it():
    def count_failures(has_failed):
        failures = torch.tensor(float(has_failed), device=device())
        dist.all_reduce(failures)
        if failures:
            raise OverflowError("Some rank has failed.")

    def program(job):
        model = stack()
        blocks = nn.Sequential(*model).forward

        def forward(x, divisor):
            loss = blocks(x).pow(2).mean() * (1 / divisor)
            count_failures(False)
            return loss

        model.forward = forward
        engine = job.engine(model)
        for step in range(3):
            with suppress(OverflowError):
                try:
                    loss = engine(job.batch(step), 0 if (step, dist.get_rank()) == (1, 1) else 1)
                except ZeroDivisionError:
                    count_failures(True)
                engine.backward(loss)
                engine.step()
        return weights(engine)

    assert_like_plain(program)
