"""What only a GPU can get wrong. A stream is made to lag, so that a missing wait shows.

Without a GPU these run on the second device, where nothing lags. That shows only that the tests themselves work.
"""

import contextlib
import time
from unittest import mock

import deepspeed
import pytest
import torch
import torch.distributed as dist

from tests.support import faults, loops, models, ranks
from tests.support.jobs import PREFETCH, ROOMY, Job, assert_like_plain, stack
from tests.support.models import Block, Model, features
from tests.support.ranks import on_ranks
from tests.support.training import device, train
from zero3_ckpt._access.weight import WeightAccess

IS_REHEARSAL = not ranks.gpu_count()
CPU = {"device": "cpu"}
LAG_CYCLES = 5_000_000
OVERLAP = {"overlap_comm": True, "stage3_prefetch_bucket_size": 600, "stage3_param_persistence_threshold": 16}


def stall(*_, cycles=LAG_CYCLES):
    if device().type == "cuda":
        torch.cuda._sleep(cycles)


def stall_before(owner, name, cycles=LAG_CYCLES):
    original = getattr(owner, name)

    def late(*args, **kwargs):
        stall(cycles=cycles)
        return original(*args, **kwargs)

    setattr(owner, name, late)


def compute_lags(engine):
    def after_forward(module, inputs, output):
        stall()
        if output.requires_grad:
            output.register_hook(stall)

    for block in engine.module.blocks:
        block.linear.register_forward_hook(after_forward)


def gather_lags(engine, cycles=LAG_CYCLES):
    """The stall comes on the gather's stream, before the shards are read."""
    streams = engine._zero3_ckpt.state.streams
    gathering = streams.gathering

    @contextlib.contextmanager
    def late():
        with gathering():
            stall(cycles=cycles)
            yield

    streams.gathering = late


def reduction_lags(engine):
    streams = engine._zero3_ckpt.state.streams
    reducing = streams.reducing

    @contextlib.contextmanager
    def late(*buffers):
        with reducing(*buffers):
            stall()
            yield

    streams.reducing = late


def update_lags(engine):
    step_sub_group = engine.optimizer._optimizer_step

    def late(*args, **kwargs):
        step_sub_group(*args, **kwargs)
        stall(cycles=200_000_000)

    engine.optimizer._optimizer_step = late


# A lone rank gathers without copying, so only its reductions can race.
LAGS = [(lag, 2) for lag in (compute_lags, gather_lags, reduction_lags, update_lags)] + [(reduction_lags, 1)]


@pytest.mark.parametrize(("lag", "size"), LAGS)
@pytest.mark.parametrize(("wiring", "mode"), [(models.alternating, "reentrant"), (models.siamese, "nonreentrant")])
def test_a_lagging_stream(wiring, mode, lag, size):
    ranks.run(train_with_lag, wiring, mode, lag, size=size, on_second_device=IS_REHEARSAL)


RACES = {
    "missing_wait": lambda: mock.patch("torch.cuda.Stream.wait_stream"),
    "planted": lambda: faults.spoiling("reduce", faults.halve),
}


@pytest.mark.parametrize("race", [pytest.param("missing_wait", marks=pytest.mark.gpu), "planted"])
@on_ranks(fresh=True, on_second_device=IS_REHEARSAL)
def test_a_race_does_show_in_the_weights(race):
    """If a missing wait does not, the lags are too short for this GPU, and the other tests here prove little."""
    # The self-check would stop the job before the weights could be compared.
    with faults.checked_steps("0"), RACES[race](), pytest.raises(AssertionError, match="Outcome"):
        train_with_lag(models.siamese, "off", compute_lags)


def train_with_lag(wiring, mode, lag):
    for threshold in (16, 0):
        zero = {**OVERLAP, "reduce_bucket_size": 600, "stage3_param_persistence_threshold": threshold}
        train(Model(wiring, mode, depth=2), zero=zero, prepare=lag).assert_right()


@on_ranks(on_second_device=IS_REHEARSAL)
def test_an_offloaded_optimizer_waits_for_the_zeros_of_a_skipped_block():
    def skipping(model, a, b):
        return model.blocks[model.step % 2](model.stem(a)).pow(2).mean()

    def prepare(engine):
        if not hasattr(engine.optimizer, "_fill_missing_grad_partitions"):  # which a wrapper here would turn off
            stall_before(engine.optimizer, "partition_grads")

    train(Model(skipping, depth=2), zero={**OVERLAP, "offload_optimizer": CPU}, prepare=prepare).assert_right()


@on_ranks(on_second_device=IS_REHEARSAL)
def test_gathered_parameters_waits_for_a_prefetch():
    def peeking(model, a, b):
        x = model.stem(a)
        table = model.blocks[0]._parameters.get("table")
        with deepspeed.zero.GatheredParameters(table):
            scale = table.detach().abs().mean()
        return (scale * model.blocks[1](model.blocks[0](x))).pow(2).mean()

    def prepare(engine):
        gather_lags(engine, cycles=50_000_000)

    zero = {**OVERLAP, "offload_param": CPU, "offload_optimizer": CPU}
    train(Model(peeking, depth=2), steps=5, zero=zero, prepare=prepare).assert_right()


def through_the_cpu(x, seconds):
    """Backward takes that long to come back to the GPU."""
    on_cpu = x.cpu().sin()
    if on_cpu.requires_grad:
        on_cpu.register_hook(lambda _: time.sleep(seconds))
    return on_cpu.to(x.device)


class PartlyOnCpu(Block):
    def forward(self, x):
        return super().forward(x + through_the_cpu(x @ self.table, 0.02))


@pytest.mark.parametrize("direct", [False, True], ids=["engine.backward", "loss.backward"])
@on_ranks(timeout=60, on_second_device=IS_REHEARSAL)
def test_a_block_with_a_part_on_the_cpu(direct):
    model = Model(block=PartlyOnCpu, depth=2)
    train(model, direct=direct).assert_flat(model.block_size)


@pytest.mark.parametrize("direct", [False, True], ids=["engine.backward", "loss.backward"])
@on_ranks(timeout=60, on_second_device=IS_REHEARSAL)
def test_ranks_agree_on_the_order_however_long_their_cpu_takes(direct):
    def loop(model, backward, a, b):
        first, second = model(a, b), model(b, a)
        backward((first - through_the_cpu(second, 0.015 * loops.bare(model).rank)).pow(2).mean())

    model = Model(features, depth=6)
    train(model, loop, direct=direct).assert_flat(model.block_size)


@pytest.mark.parametrize("read", ["norm", "clone"])
@on_ranks(fresh=True, on_second_device=IS_REHEARSAL)
def test_a_rank_reads_a_gradient_alone_while_the_others_step(read):
    """In a fresh process, CUDA has yet to load any kernel that the serving thread might launch."""

    def program(job):
        engine, found = job.engine(stack()), []
        for step in range(2):
            engine.backward(engine(job.batch(step).bfloat16()).float().pow(2).mean())
            if dist.get_rank() == 0 or job.reads_together:
                found.append(getattr(engine.module[1][0].weight.grad, read)())
            engine.step()
        return found

    def run(reads_together):
        job = Job(bf16={"enabled": True})
        job.reads_together = reads_together
        return job.run(program)

    alone, together = run(False), run(True)
    torch.testing.assert_close(alone, together if dist.get_rank() == 0 else [])


@on_ranks(on_second_device=IS_REHEARSAL)
def test_an_evaluation_on_a_side_stream_writes_no_weight():
    def program(job):
        engine, accelerator = job.engine(stack()), deepspeed.get_accelerator()
        batch, stream = job.batch(0), accelerator.Stream()
        with torch.no_grad(), mock.patch.object(WeightAccess, "_store", side_effect=AssertionError):
            expected = [engine(batch) for _ in range(2)][-1]
            stream.wait_stream(accelerator.current_stream())
            with accelerator.stream(stream):
                found = engine(batch)
                engine.module[0][0].weight.data.record_stream(stream)
            accelerator.synchronize()
        torch.testing.assert_close(found, expected)

    Job(zero={**ROOMY, "stage3_param_persistence_threshold": 0}).run(program)


@pytest.mark.parametrize("place", ["forward", "backward"])
@on_ranks(fresh=True, on_second_device=IS_REHEARSAL)
def test_a_rank_reads_a_weight_alone_while_the_others_train_on(place):
    """The others have then queued a collective that waits for the reader, and whatever comes behind it."""

    def program(job):
        engine, found = job.engine(stack()), []

        def read_before(next_place):
            if next_place == place and dist.get_rank() == 0:
                found.append(engine.module[1][0].weight.sum())

        for step in range(4):
            read_before("forward")
            loss = engine(job.batch(step)).pow(2).mean()
            read_before("backward")
            engine.backward(loss)
            engine.step()
        return [value.detach() for value in found]

    assert_like_plain(program, PREFETCH)
