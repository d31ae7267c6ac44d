"""Empty and wholly frozen parameter groups."""

import deepspeed
import pytest
import torch
from torch.optim.lr_scheduler import LambdaLR

from tests.support.ddp import assert_like_ddp
from tests.support.jobs import OFFLOAD, Job, stack, weights
from tests.support.ranks import on_ranks
from tests.support.training import make_config, stock

pytestmark = pytest.mark.core


def with_gaps(model, kind=torch.optim.AdamW):
    """The groups are: empty, frozen, trained, empty, trained and empty. Each has its own learning rate."""
    model[0].requires_grad_(False)
    members = [[], model[0].parameters(), model[1].parameters(), [], model[2].parameters(), []]
    return kind([{"params": group, "lr": 0.01 * (1 + index)} for index, group in enumerate(members)], eps=1e-2)


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.Adagrad])
@on_ranks
def test_each_group_keeps_its_own_options_and_schedule(kind):
    def program(job):
        model = stack().to(job.batch(0).device)
        optimizer = with_gaps(model, kind)
        scheduler = LambdaLR(optimizer, [lambda step, index=index: 1 / (1 + index * step) for index in range(6)])
        engine = job.engine(model, lambda _: optimizer)
        for _ in range(3):
            job.train(engine, 1)
            scheduler.step()
        return weights(model), scheduler.get_last_lr()

    for zero in ({}, OFFLOAD):
        assert_like_ddp(program, zero)


@on_ranks
def test_checkpoints_with_such_groups_pass_between_patched_and_stock_runs(tmp_path):
    def resume(job, source, target):
        engine = job.engine(stack(), with_gaps)
        if source:
            engine.load_checkpoint(tmp_path / source)
        else:
            job.train(engine, 2)
        engine.save_checkpoint(tmp_path / target)
        job.train(engine, 2)
        return weights(engine)

    expected = Job().run(lambda job: resume(job, None, "patched"))
    with stock():
        Job().run(lambda job: resume(job, "patched", "stock"))
    torch.testing.assert_close(Job().run(lambda job: resume(job, "stock", "again")), expected, atol=0, rtol=0)


@on_ranks
def test_a_scheduler_that_deepspeed_makes_sees_the_groups_that_it_does_on_stock():
    model = stack()
    engine, *_, scheduler = deepspeed.initialize(
        model=model,
        optimizer=with_gaps(model),
        lr_scheduler=lambda optimizer: LambdaLR(optimizer, lambda step: 0.5**step),
        config=make_config(),
    )
    Job().train(engine, 1)
    assert scheduler.get_last_lr() == pytest.approx([0.01, 0.015, 0.025])
    engine.destroy()
