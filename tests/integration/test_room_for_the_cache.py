"""The cache takes only a part of the memory that the device has free."""

import functools
import logging
import math
from unittest import mock

import deepspeed
import pytest
import torch
import torch.distributed as dist
from torch import nn

from tests.support import ranks
from tests.support.capped_device import capped_device
from tests.support.jobs import PREFETCH, Job
from tests.support.ranks import on_ranks, spread
from tests.support.training import Meter, gathered, sgd

pytestmark = pytest.mark.core
DEPTH, WIDTH = 12, 128
BLOCK = WIDTH * WIDTH
MODEL_BYTES = 4 * DEPTH * BLOCK
LIMITS = {"fits": 10**9, "half_fits": DEPTH * BLOCK // 2}
LENGTHS = {"growing": [8, 12, 18, 27, 40, 60, 90, 135], "jumping": [8, 8, 8, 135, 8, 135]}


def limited(limit):
    return {**PREFETCH, "stage3_max_live_parameters": limit, "stage3_max_reuse_distance": limit}


def sharded_model(job, is_frozen=False):
    """Only its first block is trained, as in LoRA, so that weights are kept over the step too."""
    with job.init():
        model = nn.Sequential(*(nn.Sequential(nn.Linear(WIDTH, WIDTH, bias=False), nn.Tanh()) for _ in range(DEPTH)))
    model.requires_grad_(False)[0].requires_grad_(not is_frozen)
    return model


def train_on(job, lengths, has_reference=False):
    """Returns the elements that the trained model has kept after each step."""
    engine = job.engine(sharded_model(job))
    reference = job.engine(sharded_model(job, is_frozen=True)) if has_reference else torch.zeros_like
    kept = []
    for step, length in enumerate(lengths):
        x = job.batch(step, length, WIDTH)
        target = reference(x)
        engine.backward((engine(x) - target).pow(2).mean())
        engine.step()
        kept.append(gathered(engine.module.parameters()))
    return kept


def peak_without_a_cache(zero, program):
    with capped_device() as device:
        Job(False, {**zero, "stage3_max_reuse_distance": 0}).run(program)
    return device.peak


@pytest.mark.parametrize(("lengths", "limit", "has_reference"), spread(LENGTHS, LIMITS, [False, True]))
@on_ranks(size=ranks.SIMULATED)
def test_longer_sequences_fit_wherever_they_fit_without_a_cache(lengths, limit, has_reference):
    zero = limited(LIMITS[limit])
    program = functools.partial(train_on, lengths=LENGTHS[lengths], has_reference=has_reference)
    with capped_device(peak_without_a_cache(zero, program)):
        kept = Job(False, zero).run(program)
    assert kept[1] >= BLOCK and kept[-1] == 0, kept


@on_ranks(size=ranks.SIMULATED)
def test_a_long_batch_without_gradients_fits_too():
    def program(job):
        engine, kept = job.engine(sharded_model(job, is_frozen=True)), []
        for length in (32, 32, 32, 2048):
            engine(job.batch(0, length, WIDTH))
            kept.append(gathered(engine.module.parameters()))
        return kept

    zero = limited(LIMITS["fits"])
    with capped_device(peak_without_a_cache(zero, program)):
        assert Job(False, zero).run(program) == [0, DEPTH * BLOCK, DEPTH * BLOCK, 0]


@on_ranks(size=ranks.SIMULATED)
def test_a_references_cache_makes_way_when_the_policy_is_gathered():
    def program(job):
        train_on(job, [8] * 3, has_reference=True)
        policy, reference = job.engines
        assert gathered(reference.module.parameters()) == DEPTH * BLOCK
        with job.gathered(policy.module.parameters()):
            assert gathered(reference.module.parameters()) == 0

    Job(False, limited(LIMITS["fits"])).run(program)


@on_ranks(size=ranks.SIMULATED)
def test_memory_goes_back_when_other_code_takes_it_and_the_log_says_so():
    def program(job):
        engine, kept, others = job.engine(sharded_model(job)), [], []
        for step in range(8):
            if step == 4:
                others.append(torch.empty(device.capacity - device.peak, dtype=torch.uint8))
            job.train(engine, 1, lambda step: engine(job.batch(step, 8, WIDTH)).sum())
            kept.append(gathered(engine.module.parameters()))
        return kept

    with (
        capped_device(4 * MODEL_BYTES) as device,
        mock.patch.object(logging.getLogger("zero3_ckpt"), "info") as log,
    ):
        kept = Job(False, limited(LIMITS["fits"])).run(program)
    assert kept[0] == 0 and kept[3] == (DEPTH - 1) * BLOCK and kept[-1] < kept[3] / 2, kept
    first, second = [call.args[0] for call in log.call_args_list if "the cache of" in call.args[0]]
    assert "all that its limits allow" in first and "of the 0.8 MiB that its limits allow" in second


@on_ranks
def test_all_ranks_follow_the_one_with_the_least_room():
    def program(job):
        kept = train_on(job, [8] * 4)
        return kept, [parameter.ds_tensor for parameter in job.engines[0].module.parameters()]

    zero = limited(LIMITS["fits"])
    _, expected = Job(False, {**zero, "stage3_max_reuse_distance": 0}).run(program)
    with capped_device(2 * MODEL_BYTES if dist.get_rank() == 1 else math.inf):
        kept, found = Job(False, zero).run(program)
    assert 0 < kept[-1] <= DEPTH * BLOCK / 2, kept
    torch.testing.assert_close(found, expected, atol=0, rtol=0)


@on_ranks
def test_on_a_tight_device_an_evaluation_still_keeps_the_model_as_on_stock():
    def program(job):
        engine = job.engine(sharded_model(job))
        meter = Meter(engine.module)
        for _ in range(3):
            meter.forward_peak = 0
            job.train(engine, 2, lambda step: engine(job.batch(step, 8, WIDTH)).sum())
            assert gathered(engine.module.parameters()) < DEPTH * BLOCK / 2
            assert meter.forward_peak < DEPTH * BLOCK
            with torch.no_grad():
                for step in range(1 + 2 * dist.get_rank()):
                    engine(job.batch(step, 8, WIDTH))
            assert gathered(engine.module.parameters()) == DEPTH * BLOCK

    with capped_device(1.9 * MODEL_BYTES):
        Job(False, limited(LIMITS["fits"])).run(program)


@on_ranks
def test_such_a_model_stays_while_another_engine_is_called():
    def program(job):
        train_on(job, [8] * 3, has_reference=True)
        policy, reference = job.engines
        with torch.no_grad():
            reference(policy(job.batch(0, 8, WIDTH)))
            assert gathered(policy.module.parameters()) == DEPTH * BLOCK
            if dist.get_rank() == 0:
                policy(job.batch(1, 8, WIDTH))

    with capped_device(2.8 * MODEL_BYTES):
        Job(False, limited(LIMITS["fits"])).run(program)


@pytest.mark.parametrize("has_embedding", [False, True])
@on_ranks(size=ranks.SIMULATED)
def test_without_a_cache_a_pass_holds_two_blocks_or_one_large_weight(has_embedding):
    """A block of several weights is copied out of its gather's buffer."""
    block_bytes, table_rows = 4 * 2 * BLOCK, 8 * WIDTH

    def program(job):
        with job.init():
            blocks = (nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)) for _ in range(6))
            model = nn.Sequential(nn.Embedding(table_rows if has_embedding else 2, WIDTH), nn.Sequential(*blocks))
        engine = job.engine(model.requires_grad_(False), sgd)
        held = device.peak = device.in_use
        for _ in range(3):
            engine(torch.zeros(1, dtype=torch.long, device=deepspeed.get_accelerator().current_device_name()))
        return device.peak - held

    with capped_device() as device:
        peak = Job(False, PREFETCH).run(program)
    assert peak <= (4 * table_rows * WIDTH if has_embedding else 2 * block_bytes) + block_bytes / 2
