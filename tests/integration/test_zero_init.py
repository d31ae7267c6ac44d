"""Constructors under `zero.Init`, and models from there that never get an engine."""

import copy
import gc
import weakref

import deepspeed
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.utils import parametrizations

from tests.support import training
from tests.support.jobs import SETTINGS, WIDTH, Job, assert_like_plain, our_warnings, stack, weights
from tests.support.ranks import on_ranks
from tests.support.training import gathered, stock

pytestmark = pytest.mark.core


class Parent(nn.Sequential):
    def __init__(self):
        super().__init__(*stack(), nn.Linear(WIDTH, WIDTH))
        nn.init.orthogonal_(self[0][0].weight)
        self[3].bias.data.fill_(0.5)
        self[1].load_state_dict(self[2].state_dict())
        self.apply(lambda module: module[0].weight.data.mul_(0.9) if type(module) is nn.Sequential else None)
        assert self(torch.ones(1, WIDTH)).shape == (1, self[3].weight.shape[0])


def factory(*sizes):
    layer = nn.Linear(*sizes)
    layer.weight.data.normal_(std=0.3)
    return layer


BUILDERS = {
    "parent": Parent,
    "factory": lambda: stack(layer=factory),
    "weight_norm": lambda: stack(layer=lambda *sizes: parametrizations.weight_norm(nn.Linear(*sizes))),
    "old_weight_norm": lambda: stack(layer=lambda *sizes: nn.utils.weight_norm(nn.Linear(*sizes))),
    "cloned": lambda: nn.TransformerEncoder(nn.TransformerEncoderLayer(WIDTH, 2, WIDTH, 0.0), 3),
}


@pytest.mark.parametrize("builder", BUILDERS)
@on_ranks
def test_constructors_see_real_weights_and_rank_zeros_count(builder):
    def program(job):
        torch.manual_seed(0 if job.is_plain else dist.get_rank())
        with job.init():
            model = BUILDERS[builder]()
        # DeepSpeed shards a parameter that is added to a finished module only in `initialize`.
        whole = [name for name, parameter in model.named_parameters() if not hasattr(parameter, "ds_id")]
        assert job.is_plain or all(name.endswith(("weight_g", "weight_v")) for name in whole)
        engine = job.engine(model)
        job.train(engine, loss=lambda step: (engine(job.batch(step)) * job.batch(step + 1)).mean())
        return weights(engine)

    with our_warnings() as messages:
        assert_like_plain(program)
    assert messages == []


@on_ranks
def test_no_weight_stays_whole_while_a_parent_initialises_them():
    job, peaks = Job(), []
    with job.init():
        model = stack(16)
        for parameter in model.parameters():
            nn.init.normal_(parameter)
            peaks.append(gathered(model.parameters()))
    assert max(peaks) == 0


@on_ranks
def test_a_rank_that_acts_alone_starts_no_collective():
    def alone(model):
        if dist.get_rank() == 0:
            repr([model, *model.parameters(), model.state_dict(), [p.shape for p in model.parameters()]])

    def program(job):
        with job.init():
            model = stack()
            alone(model)
            with job.gathered(model[0].parameters(), modifier_rank=0):
                if dist.get_rank() == 0 or job.is_plain:
                    model[0][0].weight.data.zero_()
                    model[1][0].weight.norm()
        alone(model)
        with job.gathered(model.parameters()):
            if dist.get_rank() == 0:
                model(job.batch(0))
                copy.deepcopy(model)(job.batch(0))
        engine = job.engine(model)
        alone(model)
        job.train(engine)
        return weights(engine)

    assert_like_plain(program)


@pytest.mark.parametrize("logger", [0, 1])
@on_ranks(timeout=60)
def test_a_rank_that_reads_weights_alone_gets_their_values(logger):
    def program(job):
        logged = []

        def log(module):
            if dist.get_rank() == logger:
                logged.append([(p.data.nelement(), p.data.norm()) for p in module.parameters()])

        with job.init():
            model = stack()
            log(model)
            model.append(nn.Linear(WIDTH, WIDTH))
            log(model[-1])
            dist.barrier()
            log(model[0])
            dist.destroy_process_group(dist.new_group(backend="gloo"))
            if logger == 0:
                log(model)  # The other rank is about to write, and rank 0's values count.
            for parameter in model.parameters():
                parameter.data.mul_(0.5)
            if logger == 0:
                log(model)
        assert job.is_plain or gathered(model.parameters()) == 0
        job.train(job.engine(model))
        return logged, weights(model)

    assert_like_plain(program)


@on_ranks
def test_any_other_model_on_the_meta_device_gets_real_shards_as_on_stock():
    with Job().init(), torch.device("meta"):
        model = stack()
    assert all(parameter.ds_tensor.device.type == training.device().type for parameter in model.parameters())


@on_ranks
def test_a_whole_script_inside_the_block():
    def program(job):
        with job.init():
            engine = job.engine(stack(layer=factory))
            job.train(engine)
        return weights(engine)

    assert_like_plain(program, SETTINGS["roomy"])


@on_ranks
def test_a_teacher_without_an_engine_runs_in_flat_memory_and_can_get_one_later():
    def program(job):
        with job.init():
            student, teacher = stack(), stack(8)
        teacher.head = nn.Linear(WIDTH, WIDTH).to(training.device())  # It is not sharded.
        teacher.requires_grad_(False)
        engine, peaks = job.engine(student), [0]
        for block in () if job.is_plain else list(teacher)[:8]:
            block[0].register_forward_hook(lambda *_: peaks.append(gathered(list(teacher.parameters())[:16])))
        teacher[2](job.batch(0))
        job.train(engine, loss=lambda step: teacher(engine(job.batch(step))).pow(2).mean())
        assert max(peaks) <= 2 * (WIDTH**2 + WIDTH)
        second = job.engine(teacher.requires_grad_(True))
        job.train(second)
        return weights(engine, second)

    assert_like_plain(program)


@on_ranks
def test_a_dropped_teacher_is_freed():
    job = Job()
    with job.init():
        teacher = stack()
    teacher(job.batch(0))
    alive = weakref.ref(teacher)
    del teacher
    gc.collect()
    assert alive() is None


@on_ranks
def test_an_engine_has_the_same_hooks_as_without_zero_init():
    def hooks(job, context):
        with context:
            model = stack()
        job.engine(model)
        return [len(module._forward_pre_hooks) for module in model.modules()]

    assert Job().run(lambda job: hooks(job, job.init()) == hooks(job, training.device()))


@on_ranks
def test_uninstall_restores_zero_init():
    with stock():
        assert not {"patch_init_and_builtins", "unpatch_init_and_builtins"} & vars(deepspeed.zero.Init).keys()
        with Job().init():
            assert nn.Linear(2, 2).weight.numel() == 0


class Positions(nn.Linear):
    def __init__(self):
        super().__init__(WIDTH, WIDTH)
        angles = torch.arange(2000, dtype=torch.float32)[:, None] * torch.exp(-torch.arange(0.0, WIDTH, 2))
        table = torch.zeros(2000, WIDTH)
        table[:, ::2] = angles.sin()
        times = torch.arange(2000.0)
        times /= 3
        self.register_buffer("table", table)
        self.register_buffer("waves", times.cos())
        self.register_buffer("indices", torch.arange(2000.0).long())
        self.learned = nn.Parameter(torch.arange(2000.0).sin())


@on_ranks
def test_a_table_of_positions_is_computed_in_float32_and_has_the_dtype_that_it_has_on_stock():
    def build():
        with Job(bf16={"enabled": True}).init():
            return Positions()

    with stock():
        on_stock = build().state_dict()
    with training.device():
        expected = Positions().state_dict()
    found = build().state_dict()
    for name in ("table", "waves", "indices", "learned"):
        assert type(found[name].clone()) is torch.Tensor and found[name].dtype == on_stock[name].dtype
        torch.testing.assert_close(found[name].float(), expected[name].float(), atol=2**-8, rtol=0)
