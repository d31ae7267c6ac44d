"""Models that are changed after deepspeed.initialize."""

import pytest
import torch
from deepspeed.runtime.zero.parameter_offload import ZeROOrderedDict
from torch import nn
from torch.nn.utils import parametrize

from tests.support.jobs import PREFETCH, ROOMY, WIDTH, Job, assert_like_plain, stack, weights
from tests.support.models import checkpointed
from tests.support.ranks import on_ranks, spread
from tests.support.training import Meter
from zero3_ckpt._model.parameters import states_of

pytestmark = pytest.mark.core


class Extensible(nn.Module):
    """Its forward ends with `extra`, which a test sets later."""

    def __init__(self, inner):
        super().__init__()
        self.inner, self.extra = inner, lambda x: x

    def forward(self, x):
        return self.extra(self.inner(x))


class HalfCheckpointed(nn.ModuleList):
    def forward(self, x):
        for index, block in enumerate(self):
            x = checkpointed("nonreentrant", block, x) if index % 2 else block(x)
        return x


class Doubled(nn.Module):
    def forward(self, weight):
        return 2 * weight


def build():
    return Extensible(HalfCheckpointed(map(Extensible, stack(4))))


def sharded_stack(job, depth=1):
    with job.init():
        model = stack(depth)
    return model.requires_grad_(False)


def call_a_module(job, host):
    host.extra = sharded_stack(job)


def read_a_weight(job, host):
    host.late = sharded_stack(job)
    host.extra = lambda x: x @ host.late[0][0].weight + host.late[0][0].bias.sum()


def call_and_read(job, host):
    host.late = sharded_stack(job)
    host.extra = lambda x: host.late(x) @ host.late[0][0].weight


def call_and_read_an_engine(job, host):
    host.late = job.engine(stack(1).requires_grad_(False))
    host.extra = lambda x: host.late(x) @ host.late.module[0][0].weight


def add_a_parameter(job, host):
    host.shift = sharded_stack(job)[0][0].bias
    host.extra = lambda x: x + host.shift.sum()


def parametrize_a_weight(job, host):
    layer = next(module for module in host.modules() if isinstance(module, nn.Linear))
    parametrize.register_parametrization(layer, "weight", Doubled(), unsafe=True)


CHANGES = [call_a_module, read_a_weight, call_and_read, call_and_read_an_engine, add_a_parameter, parametrize_a_weight]


@pytest.mark.parametrize(("change", "steps_before"), spread(CHANGES, [0, 2]))
@on_ranks
def test_what_is_attached_is_gathered(change, steps_before):
    def program(job):
        model = build()
        engine, trained = job.engine(model), nn.ParameterList(model.parameters())
        job.train(engine, steps_before)
        for host in (model, model.inner[1], model.inner[2]):
            change(job, host)
        job.train(engine)
        return weights(trained)

    for zero in ({}, PREFETCH, ROOMY):
        assert_like_plain(program, zero)


@on_ranks
def test_generation_through_a_block_that_has_a_new_part():
    def program(job):
        engine = job.engine(build())
        job.train(engine, 1)
        engine.module.inner[1].extra = nn.Sequential(nn.Identity(), sharded_stack(job))
        job.train(engine, 1)
        with torch.no_grad():
            return {f"token {token}": engine(job.batch(token)) for token in range(5)}

    assert_like_plain(program, ROOMY)


@on_ranks
def test_an_attached_teacher_is_gathered_block_by_block():
    def program(job):
        engine = job.engine(build())
        teacher = engine.module.extra = sharded_stack(job, depth=8)
        job.train(engine, 1)
        meter = Meter(teacher)
        job.train(engine, 2)
        assert 0 < max(meter.peak, meter.forward_peak) <= 2 * (WIDTH * WIDTH + WIDTH)

    Job(False, PREFETCH).run(program)


@on_ranks
def test_a_destroyed_engine_leaves_nothing_on_what_was_attached():
    def program(job):
        engine = job.engine(build())
        read_a_weight(job, engine.module)
        job.train(engine, 1)
        return engine.module.late[0][0]

    layer = Job(False, PREFETCH).run(program)
    assert type(layer._parameters) is ZeROOrderedDict and not states_of(layer.weight)
