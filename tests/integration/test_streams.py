"""DeepSpeed's stream code under a fake GPU: the patch has no race, and each of its waits is needed."""

import itertools
from unittest import mock

import deepspeed
import pytest
import torch

import zero3_ckpt
from tests.support import models, optimizers, ranks
from tests.support.faults import checked_steps
from tests.support.models import Model
from tests.support.ranks import on_ranks, release, slow, spread
from tests.support.stream_patterns import PATTERNS, SETTINGS, WIDTH, ZERO, side_tower, unordered_accesses
from tests.support.training import adamw, batch, engine_for, make_config, sgd

pytestmark = pytest.mark.skipif(ranks.gpu_count() > 0, reason="the fake GPU needs DS_ACCELERATOR=cpu")


CASES = [
    ("fp32", "side_layer"), ("fp32", "side_tower"), ("fp32", "peeking"), ("fp32", "editing"), ("fp32", "failing"),
    ("one_weight", "reentrant"), ("fp16", "skipping"), ("offload", "skipping"), ("fast_leaves", "siamese"),
    ("uneven", "by_rank"), ("fp32", "side_part"), ("fp32", "side_persistent"), ("fp32", "two_streams_in_turn"),
    ("keep_all", "side_tower"), ("keep_all", "side_layer"), ("keep_part", "side_tower"),
]  # fmt: skip
CASES += slow(*(case for case in itertools.product(SETTINGS, PATTERNS) if case not in CASES and (case[1] != "by_rank")))


@pytest.mark.core
@pytest.mark.parametrize(("setting", "pattern"), CASES)
@on_ranks
def test_nothing_is_unordered(setting, pattern):
    reports = unordered_accesses(setting, pattern)
    assert not reports, reports


@pytest.mark.parametrize(
    ("setting", "pattern"),
    [("keep_all", "side_tower"), ("fp32", "side_layer"), ("offload", "skipping"), *slow(("uneven", "by_rank"))],
)
@on_ranks
def test_nothing_is_unordered_in_a_checked_step(setting, pattern):
    reports = unordered_accesses(setting, pattern, "all")
    assert not reports, reports


NEEDED_FOR = {
    "gathering": ("fp32", "single"),
    "use": ("keep_all", "side_tower"),
    "weights_written": ("keep_all", "side_tower"),
    "mark_in_use": ("offload", "single"),
    "synchronize": ("fp32", "side_persistent"),
    "shards_written": ("fp32", "two_streams_in_turn"),
    "wait_for_shards": ("fp32", "two_streams_in_turn"),
    "gradient_written": ("fp32", "side_layer"),
    "wait_for_gradients": ("fp32", "side_layer"),
    "end_reduction": ("fp32", "single"),
}


def without(wait):
    from zero3_ckpt._core.streams import Streams

    def unordered(streams):
        return deepspeed.get_accelerator().stream(streams._gather_stream)

    def dropping(streams):
        streams._reductions.clear()

    return mock.patch.object(
        Streams, wait, {"gathering": unordered, "end_reduction": dropping}.get(wait, lambda *_: None)
    )


@pytest.mark.parametrize("wait", NEEDED_FOR)
@on_ranks
def test_the_checker_objects_without_each_wait(wait):
    with without(wait):
        assert unordered_accesses(*NEEDED_FOR[wait])


@pytest.mark.core
@on_ranks
def test_older_releases_need_the_wait_after_missing_gradients():
    with without("finish_reductions"):
        assert bool(unordered_accesses("fp32", "skipping")) == (release() < (0, 20))


@pytest.mark.parametrize("job", ["resumed", "without_optimizer"])
@on_ranks
def test_the_first_gather_waits_for_the_shards(job, tmp_path):
    from tests.support.fake_gpu import device
    from tests.support.fake_gpu.checker import CHECKER

    model, zero = Model(models.single, frozen=True, width=WIDTH), {**ZERO, "stage3_param_persistence_threshold": 0}
    with device.fake_gpu(), device.Kernels():
        if job == "resumed":
            engine = deepspeed.initialize(model=model, optimizer=sgd(model), config=make_config(zero))[0]
            engine.save_checkpoint(tmp_path)
            engine.load_checkpoint(tmp_path)
        else:
            engine = deepspeed.initialize(model=model, config=make_config(zero))[0]
        CHECKER.reports = set()
        engine(*batch(0))
        engine.destroy()
    assert CHECKER.reports == set()


@pytest.mark.slow
@pytest.mark.parametrize("setting", ["fp32", "keep_all", "offload"])
@on_ranks
def test_reading_and_editing_whole_weights(setting):
    from tests.support.fake_gpu import device
    from tests.support.fake_gpu.checker import CHECKER
    from tests.support.fake_gpu.streams import AUTOGRAD

    (zero, config), model = SETTINGS[setting], Model(side_tower, depth=3, width=WIDTH)
    with device.fake_gpu(), engine_for(model, {**ZERO, **zero}, **config) as engine:
        device.mark_what_is_offloaded(engine.optimizer)
        deepspeed.get_accelerator().synchronize()
        CHECKER.reports = set()
        with device.Kernels():
            for model.step in range(3):
                AUTOGRAD.reset()
                loss = engine(*batch(model.step))
                with zero3_ckpt.whole_weights():
                    loss = loss + sum(parameter.pow(2).mean() for parameter in model.parameters())
                AUTOGRAD.follow(loss)
                engine.backward(loss)
                engine.step()
                with zero3_ckpt.whole_weights(), torch.no_grad():
                    for parameter in model.parameters():
                        parameter.clamp_(-0.3, 0.3)
                    model.load_state_dict(model.state_dict())
                with deepspeed.zero.GatheredParameters(model.stem.weight, modifier_rank=0), torch.no_grad():
                    model.stem.weight.mul_(0.9)
    assert CHECKER.reports == set()


def unordered_accesses_with_clipping_and_freezing(setting, optimizer=adamw):
    from tests.support.fake_gpu import device
    from tests.support.fake_gpu.checker import CHECKER
    from tests.support.fake_gpu.streams import AUTOGRAD

    zero, config = SETTINGS[setting]
    model = Model(side_tower, depth=3, width=WIDTH)
    with checked_steps("0"), device.fake_gpu(), engine_for(model, {**ZERO, **zero}, optimizer, **config) as engine:
        device.mark_what_is_offloaded(engine.optimizer)
        deepspeed.get_accelerator().synchronize()
        CHECKER.reports = set()
        with device.Kernels():
            for model.step in range(4):
                AUTOGRAD.reset()
                model.blocks[1].requires_grad_(model.step != 2)
                loss = engine(*batch(model.step, dtype=model.stem.bias.dtype))
                AUTOGRAD.follow(loss)
                engine.backward(loss)
                torch.nn.utils.clip_grad_norm_(model.parameters(), 0.01)
                torch.nn.utils.clip_grad_value_(model.parameters(), 0.001)
                gradient = model.stem.weight.grad
                gradient[0] = 0
                gradient -= gradient.mean(1, keepdim=True)
                model.stem.bias.grad = torch.ones_like(model.stem.bias.grad)
                engine.step()
    return CHECKER.reports


@pytest.mark.parametrize("setting", ["fp16", *slow("fp32", "keep_part", "bf16", "offload")])
@on_ranks
def test_clipping_and_freezing(setting):
    reports = unordered_accesses_with_clipping_and_freezing(setting)
    assert not reports, reports


@pytest.mark.parametrize(("name", "setting"), spread(["adafactor", "one_step_size", "warms_up"], ["fp16", "offload"]))
@on_ranks
def test_each_placement_of_the_optimizer(name, setting):
    reports = unordered_accesses_with_clipping_and_freezing(setting, optimizers.ALL[name][0])
    assert not reports, reports


@on_ranks
def test_a_swap_buffer_on_the_gpu_is_recycled_only_after_its_gather():
    """GPUDirect Storage needs a GPU, so a mock stands in for the swapper."""
    from tests.support.fake_gpu import device
    from zero3_ckpt._core.gathers.swap_buffers import SwapBuffers

    weight, events = mock.Mock(is_on_nvme=lambda: True), mock.Mock(use_gds=True)
    with (
        device.fake_gpu(),
        mock.patch.object(type(deepspeed.get_accelerator().current_stream()), "synchronize", events.wait),
    ):
        SwapBuffers(events).release([weight])
    assert [name for name, *_ in events.method_calls] == ["wait", "remove_partition_and_release_buffers"]
