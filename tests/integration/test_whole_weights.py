"""Plain PyTorch code on ZeRO-3 parameters, with the import alone and inside `whole_weights()`."""

import contextlib
import copy
import functools
import io
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.checkpoint import checkpoint

import zero3_ckpt
from tests.support import commands, ranks, training
from tests.support.jobs import PREFETCH, SETTINGS, WIDTH, Job, assert_like_plain, our_warnings, stack, weights
from tests.support.ranks import on_ranks, spread
from tests.support.training import Meter, gathered, peak_bytes, stock, uneven_ranks
from zero3_ckpt import whole_weights


def shapes_and_reads(job):
    engine = job.engine(stack())
    job.train(engine, 2)
    with whole_weights():
        found = {name: p.norm().detach() * p.numel() * p.shape[0] for name, p in engine.module.named_parameters()}
        found["vector"] = nn.utils.parameters_to_vector(engine.module.parameters()).detach()
    return found


def edits_of_every_kind(job):
    engine = job.engine(model := stack(4))
    for _ in range(2):
        job.train(engine, 1)
        with whole_weights(), torch.no_grad():
            model[0][0].weight.clamp_(-0.2, 0.2)
            model[1][0].weight.data = model[1][0].weight.data.t()
            model[2][0].weight[0] = 0
            model[3][0].bias.data.add_(0.1)
            torch._foreach_mul_(list(model.parameters()), 0.9)
    job.train(engine, 1)
    return weights(engine)


def views_that_are_written_later(job):
    engine = job.engine(model := stack(6))
    job.train(engine, 1)
    with whole_weights():
        views = list(model.state_dict().values())
        views[0].mul_(0.5)
        model[0][0].weight.data.add_(0.1)
        views[0].mul_(2)
        while views:
            views.pop().neg_()
            model[3][0].weight.data.add_(0.01)
    job.train(engine, 1)
    return weights(engine)


def best_state_and_back(job):
    engine = job.engine(model := stack())
    job.train(engine, 2)
    with whole_weights():
        best = copy.deepcopy(model.state_dict())
    job.train(engine, 2)
    with whole_weights():
        model.load_state_dict(best)
    job.train(engine, 1)
    return {**best, **weights(engine)}


def snapshot_that_gets_an_engine(job):
    engine = job.engine(stack())
    job.train(engine, 2)
    with whole_weights():
        snapshot = copy.deepcopy(engine.module)
    assert not any(m._forward_hooks or m._forward_pre_hooks or hasattr(m, "ds_id") for m in snapshot.modules())
    snapshot(job.batch(0)).sum().backward()
    snapshot.zero_grad()
    second = job.engine(snapshot)
    job.train(second, 2)
    job.train(engine, 1)
    return weights(engine, second)


def penalties(job):
    engine = job.engine(model := stack())

    def loss(step):
        with whole_weights():
            before = (job.batch(step) @ model[1][0].weight.t()).sin().mean()
        fit = engine(job.batch(step)).pow(2).mean()
        with whole_weights():
            after = nn.functional.linear(job.batch(step), model[2][0].weight).pow(2).mean()
            return before + fit + after + 0.1 * sum(p.pow(2).sum() for p in model.parameters())

    job.train(engine, loss=loss)
    return weights(engine)


class Momentum(nn.Module):
    def __init__(self):
        super().__init__()
        self.online, self.target = stack(), stack().requires_grad_(False)

    def forward(self, x):
        x = self.online[0](x)
        with whole_weights():
            for online, target in zip(self.online, self.target, strict=True):
                target[0].weight.data = 0.9 * target[0].weight.data + 0.1 * online[0].weight.data
                target[0].bias.data.lerp_(online[0].bias.data, 0.1)
        return self.online(x) - self.target(x.flip(0))


def momentum_inside_forward(job):
    engine = job.engine(Momentum())
    job.train(engine, 4)
    return weights(engine)


class PenaltyInRegion(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = stack()

    def region(self, x):
        with whole_weights():
            x = x @ self.blocks[2][0].weight
        return self.blocks[1](x)

    def forward(self, x):
        for is_reentrant in (False, True):
            x = checkpoint(self.region, self.blocks[0](x), use_reentrant=is_reentrant)
        return self.blocks[2](x)


def under_checkpoints(job):
    engine = job.engine(PenaltyInRegion())
    job.train(engine)
    return weights(engine)


def a_whole_loop_over_two_engines(job):
    student, teacher = job.engine(stack()), job.engine(stack().requires_grad_(False))
    with whole_weights():
        state = student.module.state_dict()
        for _ in range(3):
            job.train(student, 1, lambda step: (student(job.batch(step)) - teacher(job.batch(step + 1))).pow(2).mean())
            with torch.no_grad(), whole_weights():
                torch._foreach_lerp_(list(teacher.module.parameters()), list(student.module.parameters()), 0.3)
            student.module[0][0].weight.data.mul_(0.9)
            with job.gathered([student.module[0][0].weight], modifier_rank=0):
                if dist.get_rank() == 0 or job.is_plain:
                    student.module[0][0].weight.data[0] = 0
    assert len(state) == 6
    return weights(student, teacher)


def torchs_averaged_model(job):
    engine = job.engine(model := stack())
    with whole_weights():
        averages = [AveragedModel(model), AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.5))]
    for _ in range(3):
        job.train(engine, 1)
        with whole_weights():
            for average in averages:
                average.update_parameters(model)
    return weights(*averages)


PROGRAMS = [
    shapes_and_reads, edits_of_every_kind, views_that_are_written_later, best_state_and_back, penalties,
    snapshot_that_gets_an_engine, momentum_inside_forward, under_checkpoints, a_whole_loop_over_two_engines,
    torchs_averaged_model,
]  # fmt: skip


@pytest.mark.core
@pytest.mark.parametrize(("program", "setting"), spread(PROGRAMS, SETTINGS))
@on_ranks
def test_it_does_what_plain_pytorch_does(program, setting):
    with our_warnings() as messages:
        assert_like_plain(program, SETTINGS[setting])
    assert messages == []


@pytest.mark.core
@pytest.mark.parametrize(("program", "setting"), spread(PROGRAMS[::-1], SETTINGS))
@on_ranks
def test_the_import_alone_does_the_same(program, setting):
    with our_warnings() as messages, mock.patch(f"{__name__}.whole_weights", contextlib.nullcontext):
        assert_like_plain(program, SETTINGS[setting])
    assert messages == []


@pytest.mark.parametrize("program", [edits_of_every_kind, momentum_inside_forward, best_state_and_back, penalties])
@on_ranks
def test_with_the_patch_off(program):
    with stock():
        assert_like_plain(program, {**SETTINGS["roomy"], "offload_optimizer": {"device": "cpu"}})


@pytest.mark.parametrize("program", [edits_of_every_kind, views_that_are_written_later, penalties])
def test_on_one_rank(program):
    ranks.run(assert_like_plain, program, size=1)


@on_ranks
def test_parameters_are_saved_as_plain_ones():
    def program(job):
        engine, file = job.engine(stack()), io.BytesIO()
        job.train(engine, 1)
        with whole_weights():
            torch.save(dict(engine.module.named_parameters()), file)
        return torch.load(io.BytesIO(file.getvalue()), weights_only=True)

    assert_like_plain(program, SETTINGS["roomy"])


def test_without_deepspeed():
    code, output = commands.python(
        "import sys, zero3_ckpt\nwith zero3_ckpt.whole_weights(): assert 'torch' not in sys.modules"
    )
    assert code == 0, output


@pytest.mark.core
@on_ranks
@uneven_ranks()
def test_with_uneven_ranks():
    def program(job):
        engine = job.engine(model := Momentum())
        for step in range(3):
            with torch.no_grad():
                for _ in range(dist.get_rank()):
                    model.target[step](job.batch(step))
            with whole_weights():
                model.target[step][0].weight.data.mul_(0.5)
            job.train(engine, 1, lambda step: engine(model.online[dist.get_rank()](job.batch(step))).pow(2).mean())
        return weights(engine)

    assert_like_plain(program, PREFETCH)


@on_ranks
def test_diffusers_ema_model():
    from diffusers.training_utils import EMAModel

    def program(job, foreach):
        engine, found = job.engine(model := stack()), {}
        with whole_weights():
            average = EMAModel(model.parameters(), decay=0.5, foreach=foreach)
        for step in range(3):
            job.train(engine, 1)
            with whole_weights():
                average.step(model.parameters())
                average.store(model.parameters())
                average.copy_to(model.parameters())
            with torch.no_grad():
                found[str(step)] = engine(job.batch(0))
            with whole_weights():
                average.restore(model.parameters())
        return {**found, **weights(engine)}

    for foreach in (False, True):
        assert_like_plain(functools.partial(program, foreach=foreach), SETTINGS["roomy"])


@pytest.mark.core
@pytest.mark.parametrize("how", ["whole_weights", "GatheredParameters"])
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@on_ranks
def test_an_edit_reaches_the_master_copy_and_a_checkpoint_and_rounds_nothing_else(how, precision, tmp_path):
    def program(job):
        engine = job.engine(model := stack())
        job.train(engine, 2)
        expected, weight = training.weights_of(model), model[1][0].weight
        expected["1.0.weight"][::2] = 0
        with whole_weights() if how == "whole_weights" else job.gathered([weight], modifier_rank=0):
            weight.data[::2] = 0
        engine.save_checkpoint(tmp_path)
        resumed = job.engine(stack())
        resumed.load_checkpoint(tmp_path)
        for found in (engine, resumed):
            torch.testing.assert_close(training.weights_of(found.module), expected, atol=0, rtol=0)

    options = {"enabled": True, **({"initial_scale_power": 4} if precision == "fp16" else {})}
    for zero in ({}, SETTINGS["offload"]):
        Job(False, zero, **{precision: options}).run(program)


@pytest.mark.parametrize("differs", ["weights", "count", "exception"])
@on_ranks(timeout=60)
def test_ranks_that_write_differently_get_an_error_and_keep_their_weights(differs):
    def program(job):
        engine, rank = job.engine(model := stack()), dist.get_rank()
        job.train(engine, 1)
        before = weights(engine)
        if differs == "weights":
            with pytest.raises(zero3_ckpt.RankMismatchError, match=f"change {1 + rank}.0.weight"):
                model[1 + rank][0].weight.data.zero_()
        elif differs == "exception":
            with pytest.raises(RuntimeError, match="raised on another rank" if rank else "must match"):
                model[1][0].weight.data.add_(job.batch(0, WIDTH + 1 - rank))
        elif rank == 0:
            with pytest.raises(zero3_ckpt.RankMismatchError, match="same change on every rank"):
                model[1][0].bias.data.zero_()
        torch.testing.assert_close(weights(engine), before, atol=0, rtol=0)
        job.train(engine, 1)
        model[1][0].bias.data.zero_()
        assert not weights(engine)["0.1.0.bias"].any()

    Job(False, SETTINGS["roomy"]).run(program)


@on_ranks
def test_an_exception_keeps_the_edits_so_far_and_leaves_nothing_gathered():
    def program(job):
        engine = job.engine(model := stack())
        with contextlib.suppress(ZeroDivisionError), whole_weights():
            for index, parameter in enumerate(model.parameters()):
                parameter.data.mul_(1 / (4 - index))
        assert job.is_plain or gathered(model.parameters()) == 0
        return weights(engine)

    assert_like_plain(program)


@on_ranks
def test_random_values_come_from_rank_zero():
    def program(job):
        engine = job.engine(model := stack())
        torch.manual_seed(0 if job.is_plain else dist.get_rank())
        with whole_weights():
            nn.init.orthogonal_(model[0][0].weight)
        return weights(engine)

    assert_like_plain(program)


@pytest.mark.parametrize("use", ["foreach", "penalty"])
@on_ranks(size=ranks.SIMULATED)
def test_memory_does_not_grow_with_depth(use):
    def peak(job, depth):
        model = nn.Sequential(*(nn.Linear(128, 128, bias=False) for _ in range(depth)))
        engine, parameters = job.engine(model), list(model.parameters())

        def work():
            with whole_weights(), torch.set_grad_enabled(use == "penalty"):
                if use == "foreach":
                    return torch._foreach_mul_(parameters, 0.5)
                penalty = sum(parameter.pow(2).sum() for parameter in parameters)
            engine.backward(penalty + engine(job.batch(0, 1, 128)).sum())

        meter = Meter(model)
        return peak_bytes(work), meter.forward_peak

    shallow, deep = (Job().run(functools.partial(peak, depth=depth)) for depth in (8, 32))
    assert deep[0] < shallow[0] + 4 * 128**2 and deep[1] <= 3 * 128**2


@pytest.mark.parametrize("is_gathered", [False, True])
@on_ranks(timeout=60)
def test_a_new_shape_is_refused_and_training_goes_on(is_gathered):
    def program(job):
        engine = job.engine(model := stack())
        weight = model[1][0].weight
        if not job.is_plain:
            gathered = job.gathered([weight] if is_gathered else [], modifier_rank=0)
            with pytest.raises(zero3_ckpt.Zero3CkptError, match="another shape"), gathered:
                weight.data = weight.data.repeat(2, 1) + 1
        job.train(engine, 2)
        return weights(engine)

    assert_like_plain(program)


@on_ranks
def test_a_scalar_may_be_assigned_a_tensor_of_one_element():
    def program(job):
        model = stack()
        model.temperature = nn.Parameter(torch.tensor(5.0))
        job.engine(model)
        model.temperature.data = model.temperature.data.clamp(max=model.temperature.new_full((1,), 4))
        return model.temperature.item()

    assert_like_plain(program)


@pytest.mark.parametrize("how", ["without_modifier", "not_listed"])
@on_ranks(timeout=60)
def test_a_write_that_cannot_last_gets_a_warning(how):
    def program(job):
        engine = job.engine(model := stack())
        weight, before = model[1][0].weight, weights(engine)
        if how == "without_modifier":
            with job.gathered([weight]):
                nn.init.zeros_(weight)
        else:
            with job.gathered([model[0][0].weight], modifier_rank=0):
                if dist.get_rank() == 0:
                    nn.init.zeros_(weight)
        torch.testing.assert_close(weights(engine), before, atol=0, rtol=0)

    with our_warnings() as messages:
        Job().run(program)
    assert len(messages) == (how != "not_listed" or dist.get_rank() == 0)
    assert all("is lost" in message for message in messages)
