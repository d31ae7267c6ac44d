"""torch's clipping functions, on gradients that are in the optimizer's shards."""

import math

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.utils import clip_grad_norm_, clip_grad_value_, clip_grads_with_norm_, get_total_norm

import zero3_ckpt
from tests.support.ddp import Branching, assert_like_ddp
from tests.support.jobs import OFFLOAD, ROOMY, WIDTH, Job, stack, weights
from tests.support.ranks import gpu_count, on_ranks
from tests.support.training import DEEPSPEEDS_ADAMW, Meter, adamw, device, peak_bytes, sgd, uneven_ranks

pytestmark = pytest.mark.core


def clip_in_two_calls(model):
    norm = get_total_norm([parameter.grad for parameter in model.parameters() if parameter.grad is not None], 1)
    clip_grads_with_norm_(model.parameters(), 0.1, norm)
    return norm.cpu()


# These functions were imported by name before any engine existed.
CLIPS = [
    lambda model: clip_grad_norm_(model.parameters(), 0.1),
    lambda model: clip_grad_norm_(model.parameters(), math.inf),
    lambda model: clip_grad_norm_(model.blocks[1].parameters(), max_norm=0.1, norm_type=1, foreach=False),
    lambda model: clip_grad_norm_(model.gain, 0.01, 3, error_if_nonfinite=True),
    lambda model: clip_grad_norm_(model.parameters(), 0.1, "inf"),
    lambda model: clip_grad_norm_(model.parameters(), 1e-5, -math.inf),
    lambda model: clip_grad_value_(model.parameters(), 0.05),
    lambda model: clip_grads_with_norm_(model.parameters(), 1, torch.tensor(4.0)),
    clip_in_two_calls,
]


def clip_in_turn(job, micro_batches=1, optimizer=sgd, clips=CLIPS):
    model, norms = Branching(), []
    engine = job.engine(model, optimizer, micro_batches)
    for step, clip in enumerate(clips):
        batch = job.batch(step).to(model.gain.dtype)
        engine.backward(engine(batch).float().pow(2).mean() * 3)
        norms.append(clip(model))
        engine.step()
    return weights(model), norms


@pytest.mark.parametrize("zero", [ROOMY, OFFLOAD], ids=["roomy", "offload"])
@on_ranks
def test_every_kind_of_clipping_matches_ddp(zero):
    assert_like_ddp(clip_in_turn, zero)
    assert_like_ddp(lambda job: clip_in_turn(job, micro_batches=2), zero, gradient_clipping=0.15)


@pytest.mark.slow
@on_ranks
def test_clipping_with_uneven_ranks():
    with uneven_ranks():
        assert_like_ddp(clip_in_turn)


@on_ranks
def test_the_norm_includes_parameters_that_are_not_in_the_optimizer():
    def only_blocks(model):
        return sgd(model.blocks[1:])

    assert_like_ddp(lambda job: clip_in_turn(job, optimizer=only_blocks, clips=CLIPS[:3]))


@on_ranks
def test_one_call_clips_two_engines_and_an_ordinary_tensor():
    def program(job):
        engines, ordinary = [job.engine(stack()), job.engine(stack())], nn.Parameter(torch.ones(3, device=device()))
        for engine in engines:
            engine.backward(engine(job.batch(0)).sum())
        ordinary.sum().backward()
        norm = clip_grad_norm_([ordinary, *engines[0].module.parameters(), *engines[1].module.parameters()], 0.1)
        for engine in engines:
            engine.step()
        return norm, ordinary.grad, weights(*engines), clip_grad_norm_(engines[0].module.parameters(), 0.1).item()

    assert_like_ddp(program)


@on_ranks
def test_the_loss_scale_is_taken_out_and_an_overflow_still_skips_the_step():
    fp16 = {"enabled": True, "initial_scale_power": 8}
    clips = [CLIPS[0], CLIPS[6]]
    expected = Job().run(lambda job: clip_in_turn(job, clips=clips))
    actual = Job(fp16=fp16).run(lambda job: clip_in_turn(job, clips=clips))
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=3e-3)  # This is float16's rounding.

    def overflow(job):
        model = Branching()
        engine, before = job.engine(model), weights(model)
        model.gain.register_hook(lambda gradient: torch.full_like(gradient, math.inf))
        for clip in clips:
            engine.backward(engine(job.batch(0).half()).float().mean())
            with pytest.raises(RuntimeError, match="non-finite"):
                clip_grad_norm_(model.parameters(), 1, error_if_nonfinite=True)
            clip(model)
            engine.step()
        assert engine.skipped_steps == 2
        torch.testing.assert_close(weights(model), before, atol=0, rtol=0)

    Job(fp16=fp16).run(overflow)


@pytest.mark.slow
@on_ranks(fresh=True)
def test_a_rank_that_clips_alone_raises_and_no_weight_changes():
    def program(job):
        engine = job.engine(stack())
        before = weights(engine)
        engine.backward(engine(job.batch(0)).sum())
        if dist.get_rank() == 0:
            clip_grad_norm_(engine.module.parameters(), 1)
            with pytest.raises(zero3_ckpt.RankMismatchError, match="store changes to 6 gradients"):
                engine.step()
            engine.optimizer.zero_grad()
        with pytest.raises(zero3_ckpt.RankMismatchError, match="discarded different things"):
            engine.step()
        torch.testing.assert_close(weights(engine), before, atol=0, rtol=0)

    Job().run(program)


@on_ranks
def test_one_rank_may_log_the_norm_by_clipping_to_infinity():
    def program(job):
        engine = job.engine(stack())
        engine.backward(engine(job.batch(0)).sum())
        norm = clip_grad_norm_(engine.module.parameters(), float("inf")) if dist.get_rank() == 0 else None
        engine.step()
        return weights(engine), norm

    assert_like_ddp(program)


@on_ranks
def test_clipping_gathers_nothing_and_copies_no_gradient():
    def program(job):
        width = 32 * WIDTH
        engine = job.engine(stack(4, lambda *_: nn.Linear(width, width)))
        engine.backward(engine(job.batch(0, 3, width)).sum())
        meter = Meter(engine.module)
        assert peak_bytes(lambda: clip_grad_norm_(engine.module.parameters(), 0.1)) < width * width
        assert meter.gathers == 0

    Job().run(program)


@pytest.mark.slow
@on_ranks(on_second_device=not gpu_count(), timeout=1500)  # It compiles DeepSpeed's ops.
def test_clipping_with_a_part_of_the_optimizer_on_the_host():
    def program(job):
        model, norms = Branching(), []
        zero = {"offload_optimizer": {"device": "cpu", "ratio": 0.5}, "sub_group_size": 50}
        engine = job.engine(model, adamw) if job.is_plain else job.engine_from_config(model, zero, DEEPSPEEDS_ADAMW)
        batch = torch.randn(3, WIDTH).to(device())  # DDP cannot run on the second device, so the ranks share a batch.
        for clip in CLIPS:
            engine.backward(engine(batch).pow(2).mean() * 3)
            norms.append(clip(model))
            engine.step()
        return weights(model), norms

    (expected_weights, expected_norms), (found_weights, found_norms) = Job(True).run(program), Job().run(program)
    torch.testing.assert_close(found_weights, expected_weights, atol=1e-5, rtol=0)
    torch.testing.assert_close(found_norms, expected_norms, atol=1e-5, rtol=1e-4)
