"""A forward or backward fails, and the loop has all ranks skip that batch."""

from contextlib import suppress
from functools import partial

import deepspeed
import pytest
import torch
import torch.distributed as dist
from deepspeed.utils import safe_set_full_grad
from torch import nn

from tests.support.faults import checked_steps
from tests.support.jobs import PREFETCH, ROOMY, WIDTH, Job, assert_like_plain, assert_like_stock, stack, weights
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


def has_overflowed(model):
    return any(p.grad is not None and not p.grad.isfinite().all() for p in model.parameters())


@pytest.mark.parametrize("sets_to_none", [True, False])
@pytest.mark.parametrize("skips_the_step", [True, False])
@on_ranks
def test_the_loss_scale_falls_although_the_loop_discards_each_overflow(skips_the_step, sets_to_none):
    def program(job):
        engine = job.engine(model := stack())
        for step in range(10):
            engine.backward(engine(job.batch(step).half()).float().pow(2).sum())
            if is_bad := has_overflowed(model):
                model.zero_grad(sets_to_none)
            if not (is_bad and skips_the_step):
                engine.step()
        return weights(engine), engine.optimizer.loss_scale

    assert_like_stock(program, tolerance=1e-3, fp16={"enabled": True, "initial_scale_power": 19, "hysteresis": 1})


@pytest.mark.skipif(not hasattr(deepspeed.DeepSpeedEngine, "torch_autocast_enabled"), reason="no such option yet")
@on_ranks(fresh=True)  # Older releases keep this autocast on for all later engines.
def test_the_scale_of_deepspeeds_autocast_falls_too():
    def program(job):
        engine = job.engine(model := stack())
        scaler = engine.optimizer.torch_autocast_gradscaler
        for step in range(3):
            engine.backward(engine(job.batch(step)).float().sum() * 1e6)
            assert has_overflowed(model) and scaler.get_scale() == 2 ** (16 - step)
            model.zero_grad()

    Job(torch_autocast={"enabled": True, "dtype": "float16"}).run(program)


@pytest.mark.parametrize(
    "guard",
    [
        "one_rank_zeroes",
        "one_rank_fills_with_zeros",
        "all_remove_the_bad_ones",
        "one_rank_logs",
        "one_rank_asks_the_optimizer",
    ],
)
@on_ranks(timeout=60)
def test_the_step_sees_an_overflow_whatever_the_loop_has_cleared(guard):
    def program(job):
        engine = job.engine(model := stack())
        for step in range(5):
            is_bad = step < 3 and dist.get_rank() == 1
            engine.backward(engine(job.batch(step).half()).float().pow(2).sum() * (torch.nan if is_bad else 1))
            if guard == "all_remove_the_bad_ones":
                for parameter in list(model.parameters())[1:] if step < 3 else ():
                    parameter.grad = None
            elif guard == "one_rank_logs":
                torch.nn.utils.clip_grad_norm_(model.parameters() if dist.get_rank() == 0 else [], torch.inf)
            elif is_bad and guard == "one_rank_asks_the_optimizer":
                engine.optimizer.zero_grad()
            elif is_bad:
                model.zero_grad(set_to_none=guard == "one_rank_zeroes")
            engine.step()
        return weights(engine), engine.optimizer.loss_scale, engine.skipped_steps

    assert_like_stock(program, tolerance=1e-3, fp16={"enabled": True, "initial_scale_power": 8, "hysteresis": 1})


@on_ranks
def test_a_change_counts_once_deepspeeds_setter_has_repaired_an_overflow():
    def program(job, halves_through_grad):
        engine = job.engine(model := stack())
        engine.backward(engine(job.batch(0).half()).sum() * torch.inf)
        value = 16.0 if halves_through_grad else 8.0
        for parameter in model.parameters():
            safe_set_full_grad(parameter, torch.full(parameter.ds_shape, value, device=device()))
        for parameter in model.parameters() if halves_through_grad else ():
            parameter.grad.mul_(0.5)
        engine.step()
        assert engine.skipped_steps == 0
        return weights(engine)

    found, expected = (
        Job(fp16={"enabled": True, "initial_scale_power": 4}).run(partial(program, halves_through_grad=halves))
        for halves in (True, False)
    )
    torch.testing.assert_close(found, expected)


@on_ranks
def test_an_overflow_does_not_lower_the_scale_of_a_checkpoint_that_is_loaded_after_it(tmp_path):
    def program(job):
        engine = job.engine(stack())
        engine.save_checkpoint(tmp_path)
        engine.backward(engine(job.batch(0).half()).float().sum() * 1e6)
        engine.optimizer.zero_grad()
        engine.load_checkpoint(tmp_path)
        engine.backward(engine(job.batch(1).half()).sum())
        engine.step()
        assert engine.optimizer.loss_scale == 16 and engine.skipped_steps == 0

    Job(fp16={"enabled": True, "initial_scale_power": 4, "hysteresis": 1}).run(program)


@on_ranks
def test_an_overflow_does_not_linger_in_a_layer_that_the_next_batch_leaves_out():
    def program(job):
        engine = job.engine(model := stack())
        engine.backward(engine(job.batch(0).half()).sum() * torch.inf)
        model.zero_grad()
        model[0].requires_grad_(False)
        engine.backward(engine(job.batch(1).half()).sum())
        assert not engine._zero3_ckpt.state.step.overflow
        engine.step()
        assert not engine.optimizer.overflow

    Job(fp16={"enabled": True, "initial_scale_power": 4}).run(program)


@on_ranks
def test_dropping_a_batch_whose_loss_is_not_finite_leaves_the_scale_alone():
    def program(job):
        engine = job.engine(stack())
        for step in range(4):
            engine.backward(engine(job.batch(step).half()).sum() * (torch.nan if dist.get_rank() else 1))
            engine.optimizer.zero_grad()
        assert engine.optimizer.loss_scale == 16

    Job(fp16={"enabled": True, "initial_scale_power": 4}).run(program)
