"""Graphs with a CPU part and a device part, on a real autograd device thread, and the user's own threads."""

import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from deepspeed.accelerator import get_accelerator

from tests.support import loops, models, ranks
from tests.support.jobs import PREFETCH, assert_like_plain, stack, weights
from tests.support.models import Block, Model, features
from tests.support.ranks import on_ranks
from tests.support.training import batch, engine_for, observe, take_steps, train

needs_a_python_backend = pytest.mark.skipif(
    ranks.gpu_count() > 0 or not hasattr(torch.utils.backend_registration, "_setup_privateuseone_for_python_backend"),
    reason="test_gpu.py covers a GPU, and older torch cannot fake a device",
)
is_multithreaded = torch.autograd.is_multithreading_enabled


@needs_a_python_backend
@on_ranks(fresh=True)
def test_ranks_agree_on_the_order_however_long_their_device_takes():
    from tests.support import device_thread
    from tests.support.device_thread import through_the_device, uses_the_device_thread

    class PartlyOnDevice(Block):
        def forward(self, x):
            return super().forward(x + through_the_device(x @ self.table, 0.005))

    def loop(model, backward, a, b):
        first, second = model(a, b), model(b, a)
        with torch.inference_mode():
            model(a.clone(), b.clone())
        device_thread.backward_threads.clear()
        backward((first - through_the_device(second, 0.03 * dist.get_rank())).pow(2).mean())
        assert model is loops.bare(model) or device_thread.backward_threads == {threading.get_ident()}

    assert uses_the_device_thread()
    for direct in (False, True):
        for block in (Block, PartlyOnDevice):
            model = Model(features, block=block, depth=3)
            train(model, loop, direct=direct).assert_flat(model.block_size)
    assert uses_the_device_thread()


@pytest.mark.core
@pytest.mark.parametrize("direct", [False, True], ids=["engine.backward", "loss.backward"])
@on_ranks(fresh=True, size=1)
def test_the_claim_lasts_from_a_training_forward_to_the_step(direct):
    seen = []
    with engine_for(Model()) as engine:
        with torch.no_grad():
            engine(*batch(0))
        assert is_multithreaded()
        loss = engine(*batch(0))
        loss.register_hook(lambda _: seen.append(is_multithreaded()))
        loss.backward() if direct else loops.on_thread(engine.backward, loss)
        engine.step()
        assert seen == [False] and is_multithreaded()


@on_ranks(fresh=True, size=1)
def test_the_claim_survives_another_engine_and_inference_mode():
    with engine_for(Model()) as engine:
        with engine_for(Model()) as other:
            other(*batch(0))
            loss = engine(*batch(0))
            take_steps(other)
            assert not is_multithreaded()
        with torch.inference_mode():
            engine(*batch(0))
        assert not is_multithreaded()
        loss.backward()
    assert is_multithreaded()


@pytest.mark.core
@on_ranks(timeout=60)
def test_another_thread_that_asks_for_the_device_starts_and_finishes_no_gather():
    def program(job):
        engine = job.engine(model := stack(4))

        def statuses():
            return [getattr(block[0]._parameters.get("weight"), "ds_status", None) for block in model]

        def ask():
            before = statuses()
            assert {parameter.device for parameter in model.parameters()} == {model[-1][0].weight.device}
            assert statuses() == before

        with ThreadPoolExecutor(1) as background:
            background.submit(int).result()  # This starts its thread.
            if dist.get_rank() == 0:
                model[0][1].register_forward_pre_hook(lambda *_: background.submit(ask).result())
            job.train(engine)
        return weights(engine)

    assert_like_plain(program, PREFETCH)


@pytest.mark.core
@on_ranks(timeout=60)
def test_a_worker_that_a_forward_has_started_gets_the_weights_that_it_reads():
    def program(job):
        model = stack()
        with ThreadPoolExecutor(1) as worker:
            model.forward = lambda x: model[0](x) * worker.submit(lambda: model[2][0].weight.detach().norm()).result()
            job.train(job.engine(model))
        return weights(model)

    assert_like_plain(program, PREFETCH)


@pytest.mark.skipif(ranks.gpu_count() > 0, reason="the fake GPU needs DS_ACCELERATOR=cpu")
@on_ranks
def test_a_forward_on_a_new_thread_uses_the_ranks_device():
    from tests.support.fake_gpu import device

    current = threading.local()  # As on CUDA, each thread starts on the first device.
    seen = []

    def evaluate():
        with torch.no_grad():
            engine(*batch(0))

    with device.fake_gpu():
        devices = {
            "current_device": lambda: getattr(current, "index", "the first"),
            "set_device": lambda index: setattr(current, "index", index),
        }
        with mock.patch.multiple(get_accelerator(), **devices), engine_for(Model(models.single)) as engine:
            observe(engine.module, "gather", lambda _: seen.append(get_accelerator().current_device()))
            with ThreadPoolExecutor(1) as pool:
                pool.submit(evaluate).result()
    assert set(seen) == {current.index}
