"""Models that use streams of their own, and a run of one under the checker for unordered accesses."""

import contextlib
import os
from unittest import mock

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.utils import set_z3_leaf_modules

from tests.support import models
from tests.support.faults import checked_steps
from tests.support.models import Block, Model, features
from tests.support.training import batch, engine_for

CPU, WIDTH = {"device": "cpu"}, 8
ZERO = {
    "overlap_comm": True, "reduce_bucket_size": 200, "stage3_prefetch_bucket_size": 100,
    "stage3_param_persistence_threshold": WIDTH,
}  # fmt: skip
SETTINGS = {  # ZeRO's options, and the engine's.
    "fp32": ({}, {}),
    "none_persistent": ({"stage3_param_persistence_threshold": 0}, {}),
    "keep_all": ({"reduce_bucket_size": 5000, "stage3_max_reuse_distance": 10**9}, {}),
    "keep_part": ({"stage3_max_reuse_distance": 3 * WIDTH**2}, {}),
    "tiny_bucket": ({"reduce_bucket_size": 20, "stage3_prefetch_bucket_size": 0}, {}),
    "one_weight": ({"reduce_bucket_size": WIDTH**2}, {}),
    "all_reduce": ({"reduce_scatter": False, "contiguous_gradients": False}, {}),
    "bf16": ({}, {"bf16": {"enabled": True}, "gradient_accumulation_steps": 2, "gradient_clipping": 1.0}),
    "fp16": ({}, {"fp16": {"enabled": True, "initial_scale_power": 4}}),
    "offload": ({"offload_optimizer": CPU, "offload_param": CPU}, {}),
    "fast_leaves": ({"stage3_module_granularity_threshold": 1}, {}),
    "uneven": ({}, {}),
}


def beside(function, x, other):
    """Runs the function on a stream of its own, with the waits that correct user code has."""
    from tests.support.fake_gpu.streams import COMPUTE, SIDE, on_stream

    SIDE.wait_stream(COMPUTE)
    x.record_stream(SIDE)
    with on_stream(SIDE):
        first = function(x)
    second = other()
    COMPUTE.wait_stream(SIDE)
    first.record_stream(COMPUTE)
    return (first + second).pow(2).mean()


def side_layer(model, a, b):
    x = model.stem(a)
    return beside(model.blocks[0], x, lambda: model.blocks[2](model.blocks[1](x)))


def side_tower(model, a, b):
    return beside(model.tower, a, lambda: model.tower(b))


class PartBeside(Block):
    def forward(self, x):
        loss = beside(self.linear, x, lambda: torch.tanh(x @ self.table))
        return x * loss + self.adapter(x)


def side_persistent(model, a, b):
    """The stream does not wait for the default one, on which persistent weights are gathered."""
    from tests.support.fake_gpu.streams import COMPUTE, SIDE, on_stream

    if not model.stem.bias.ds_persist:
        SIDE.wait_stream(COMPUTE)  # A sharded weight needs this wait on stock too.
    with on_stream(SIDE):
        x = model.stem.bias.new_ones(3, WIDTH) * model.stem.bias.detach()
    COMPUTE.wait_stream(SIDE)
    x.record_stream(COMPUTE)
    return model.blocks[0](x + model.stem(a)).pow(2).mean()


def two_streams_in_turn(model, a, b):
    """Each call writes back to the shards, which the other stream's call then gathers."""
    x = model.stem(a)
    return beside(model.blocks[0], x, lambda: model.blocks[0](model.blocks[2](model.blocks[1](x))))


def skipping(model, a, b):
    return model.blocks[model.step % 3](model.stem(a)).pow(2).mean()


def by_rank(model, a, b):
    x = model.blocks[(model.step + dist.get_rank()) % 3](model.stem(a))
    return model.blocks[1](x).pow(2).mean()


def peeking(model, a, b):
    """Reads a weight that is being prefetched."""
    x, table = model.stem(a), model.blocks[0]._parameters.get("table")
    with deepspeed.zero.GatheredParameters(table):
        scale = table.detach().abs().mean()
    return (scale * model.blocks[1](model.blocks[0](x))).pow(2).mean()


def editing(model, a, b):
    table = model.blocks[0]._parameters.get("table")
    with deepspeed.zero.GatheredParameters(table, modifier_rank=0), torch.no_grad():
        table.mul_(0.9)
    return models.single(model, a, b)


def failing(model, a, b):
    if model.step == 1:
        a.requires_grad_().register_hook(lambda _: 1 / 0)
    return models.alternating(model, a, b)


PATTERNS = {
    "single": (models.single, "off"), "siamese": (models.siamese, "nonreentrant"),
    "reentrant": (models.alternating, "reentrant"), "two_calls": (features, "off"), "side_layer": (side_layer, "off"),
    "side_tower": (side_tower, "off"), "skipping": (skipping, "off"), "peeking": (peeking, "off"),
    "editing": (editing, "off"), "failing": (failing, "reentrant"), "by_rank": (by_rank, "off"),
    "side_part": (models.single, "off", False, PartBeside), "side_persistent": (side_persistent, "off"),
    "two_streams_in_turn": (two_streams_in_turn, "off"),
}  # fmt: skip


def unordered_accesses(setting, pattern, self_check="0"):
    """The self-check has waits of its own, which could hide a missing one."""
    from tests.support.fake_gpu import device
    from tests.support.fake_gpu.checker import CHECKER
    from tests.support.fake_gpu.streams import AUTOGRAD

    (zero, config), model = SETTINGS[setting], Model(*PATTERNS[pattern], depth=3, width=WIDTH)
    if "leaves" in setting:
        set_z3_leaf_modules(model, [Block])
    switch = mock.patch.dict(os.environ, ZERO3_CKPT_UNEVEN_RANKS=str(int(setting == "uneven")))
    with switch, checked_steps(self_check), device.fake_gpu(), engine_for(model, {**ZERO, **zero}, **config) as engine:
        device.mark_what_is_offloaded(engine.optimizer)
        deepspeed.get_accelerator().synchronize()
        CHECKER.reports, CHECKER.busy_streams = set(), set()
        with device.Kernels():
            for model.step in range(3 * engine.gradient_accumulation_steps()):
                AUTOGRAD.reset()
                a, b = batch(model.step, dtype=model.stem.bias.dtype)
                loss = (engine(a, b) - engine(b, a)).pow(2).mean() if pattern == "two_calls" else engine(a, b)
                AUTOGRAD.follow(loss)
                with contextlib.suppress(ZeroDivisionError):
                    engine.backward(loss)
                    engine.step()
    assert {"compute", "gather", "reduce"} <= CHECKER.busy_streams
    return CHECKER.reports
