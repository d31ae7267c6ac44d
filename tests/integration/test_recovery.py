"""A batch raises, the loop catches it, and training goes on as if that batch had never been."""

import warnings
from unittest import mock

import pytest
import torch
from deepspeed.runtime.zero.parameter_offload import FWD_MODULE_STACK

import zero3_ckpt
from tests.support import loops
from tests.support.models import MODES, Block, Cache, Model
from tests.support.ranks import on_ranks, spread
from tests.support.training import batch, engine_for, gathered, is_gathered, take_steps, train, weights_of

pytestmark = pytest.mark.core
PREFETCH = {"stage3_prefetch_bucket_size": 600, "stage3_max_reuse_distance": 10**9, "reduce_bucket_size": 700}


class Faulty(Block):
    """Raises in its next forward, in its next recomputation, or in its last backward."""

    fails_in, error = None, MemoryError

    def forward(self, x):
        x = x * 1
        recomputing = torch._C._current_graph_task_id() != -1
        if self.fails_in == ("recomputation" if recomputing else "forward"):
            self.fail()
        if self.fails_in == "backward" and x.requires_grad:
            x.register_hook(self.fail)
        return super().forward(x)

    def fail(self, *_):
        raise self.error


def fail_a_batch(engine, phase, direct=False, block=1, error=MemoryError):
    faulty = engine.module.blocks[block]
    faulty.fails_in, faulty.error = phase, error
    with pytest.raises(error):
        loss = engine(*batch(99))
        loss.backward() if direct else engine.backward(loss)
    faulty.fails_in = None


def failing_at(micro_batch, fail):
    def loop(model, backward, a, b):
        if model is not loops.bare(model) and model.module.micro == micro_batch:
            fail(model)
        backward(model(a, b))

    return loop


FAILURES = [(phase, mode) for mode in MODES for phase in ("forward", "backward", "recomputation")]
FAILURES.remove(("recomputation", "off"))


@pytest.mark.parametrize(("failure", "direct"), spread(FAILURES, [False, True]), ids=str)
@on_ranks
def test_nothing_stays_held_and_the_next_step_is_right(failure, direct):
    phase, mode = failure

    def fail(engine):
        depth = len(FWD_MODULE_STACK)
        fail_a_batch(engine, phase, direct)
        assert not is_gathered(engine.module.stem.weight)  # reading it must not gather it
        assert gathered(engine.parameters()) == 0 and len(FWD_MODULE_STACK) == depth
        assert not any(p.ds_active_sub_modules for p in engine.parameters())

    model = Model(mode=mode, block=Faulty, depth=3)
    # A model that is kept whole outlasts a failed forward, as on stock.
    zero = {**PREFETCH, "stage3_max_reuse_distance": 2 * model.block_size} if phase == "forward" else PREFETCH
    train(model, failing_at(2, fail), steps=4, direct=direct, zero=zero).assert_right()


@pytest.mark.parametrize("phase", ["forward", "backward"])
@on_ranks
def test_a_keyboard_interrupt(phase):
    loop = failing_at(1, lambda engine: fail_a_batch(engine, phase, error=KeyboardInterrupt))
    model = Model(block=Faulty)
    train(model, loop).assert_flat(model.block_size)


@on_ranks
def test_a_failure_keeps_the_earlier_micro_batches_if_none_of_it_was_reduced():
    loop = failing_at(1, lambda engine: fail_a_batch(engine, "backward"))
    with warnings.catch_warnings():
        warnings.simplefilter("error", zero3_ckpt.Zero3CkptWarning)
        train(Model(block=Faulty), loop, micro_batches=2, zero={"reduce_bucket_size": 10**6}).assert_right()


@pytest.mark.parametrize("zero", [{}, {"offload_optimizer": {"device": "cpu"}}], ids=["plain", "offload"])
@on_ranks
def test_a_failure_mixed_into_earlier_micro_batches_warns_and_zero_grad_discards_it(zero):
    model = Model(block=Faulty)
    with engine_for(model, {"reduce_bucket_size": 1, **zero}, gradient_accumulation_steps=2) as engine:
        take_steps(engine, 3)
        before = weights_of(model)
        with pytest.warns(zero3_ckpt.Zero3CkptWarning, match="zero_grad"):
            fail_a_batch(engine, "backward")
        engine.zero_grad()
        engine.step()
        assert engine.global_steps == 2
        assert all(weight.equal(before[name]) for name, weight in weights_of(model).items())


@on_ranks
def test_a_retry_inside_the_except_block():
    def retry(model, backward, a, b):
        try:
            raise MemoryError
        except MemoryError:
            backward(model(a, b))

    train(Model(block=Cache), retry).assert_right()


@on_ranks
def test_running_out_of_memory_inside_a_gather():
    def fail(engine):
        failing = mock.patch("deepspeed.comm.allgather_fn", side_effect=MemoryError)
        with failing, pytest.raises(MemoryError):
            engine(*batch(99))

    train(Model(), failing_at(2, fail), steps=4, zero=PREFETCH).assert_right()


@on_ranks
def test_recovery_is_whole_when_its_warning_is_an_error():
    model = Model(block=Faulty)
    with engine_for(model, {"reduce_bucket_size": 1}, gradient_accumulation_steps=2) as engine:
        take_steps(engine)
        with warnings.catch_warnings(), pytest.raises(zero3_ckpt.Zero3CkptWarning):
            warnings.simplefilter("error", zero3_ckpt.Zero3CkptWarning)
            fail_a_batch(engine, "backward", direct=True)
            assert gathered(model.parameters()) == 0
            engine(*batch(0))
        engine.zero_grad()
        take_steps(engine)
        assert engine.global_steps == 1


@pytest.mark.parametrize("direct", [False, True], ids=["engine.backward", "loss.backward"])
@on_ranks
def test_running_out_of_memory_in_the_last_reduction(direct):
    def fail(engine):
        loss = engine(*batch(99))
        with mock.patch("deepspeed.comm.reduce_scatter_fn", side_effect=MemoryError), pytest.raises(MemoryError):
            loss.backward() if direct else engine.backward(loss)

    train(Model(), failing_at(1, fail), direct=direct, zero={"reduce_bucket_size": 10**6}).assert_right()
