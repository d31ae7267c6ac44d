"""Forwards that change a weight, or its cast, as masks, pruning and quantizers do."""

import functools

import pytest
import torch
from torch import nn

import zero3_ckpt
from tests.support import ranks
from tests.support.faults import checked_steps
from tests.support.jobs import OFFLOAD, SETTINGS, WIDTH, Job, assert_like_plain, stack, weights
from tests.support.models import checkpointed
from tests.support.ranks import on_ranks, spread
from tests.support.training import device

pytestmark = pytest.mark.core


class Masked(nn.Linear):
    is_on = True

    def forward(self, x):
        if self.is_on:
            self.weight.data *= torch.ones_like(self.weight).tril()
        return x @ self.weight.t() + self.bias


class Replaced(Masked):
    def forward(self, x):
        if self.is_on:
            self.weight.data = self.weight.data.tril()
        return nn.functional.linear(x, self.weight, self.bias)


class Clamped(Masked):
    def forward(self, x):
        if self.is_on:
            with torch.no_grad():
                self.weight.clamp_(-0.2, 0.2)
        return x @ self.weight


class RoundedCast(Masked):
    def forward(self, x):
        weight = self.weight.double()
        if self.is_on:
            weight.data.mul_(8).round_().div_(8)
        return (x.double() @ weight).float() + self.bias


class Shuffled(Masked):
    """Every sum over its values stays as it was."""

    def forward(self, x):
        if self.is_on:
            self.weight.data.copy_(self.weight.data.unflatten(0, (2, -1)).roll(1, 1).flatten(0, 1))
        return x @ self.weight.t() + self.bias


def set_edits(engine, is_on):
    for block in engine.module:
        block[0].is_on = is_on


def editing(job, layer, first_step, on_error=None):
    engine = job.engine(stack(layer=layer))
    for step in range(4):
        set_edits(engine, step >= first_step)
        before = weights(engine)
        try:
            job.train(engine, 1)
        except zero3_ckpt.Zero3CkptError as error:
            if on_error is None:
                raise
            on_error.append(str(error))
            torch.testing.assert_close(weights(engine), before, atol=0, rtol=0)
            job.train(engine, 1)
    return weights(engine)


@pytest.mark.parametrize(("layer", "setting"), spread([Masked, Replaced, Clamped, RoundedCast, Shuffled], SETTINGS))
@on_ranks
def test_an_edit_from_the_first_step(layer, setting):
    assert_like_plain(functools.partial(editing, layer=layer, first_step=0), SETTINGS[setting])


@pytest.mark.parametrize(
    ("layer", "setting"), spread([Masked, Replaced, Clamped, RoundedCast, Shuffled], ["lean", "prefetch", "roomy"])
)
@on_ranks
def test_an_edit_that_starts_later(layer, setting):
    assert_like_plain(functools.partial(editing, layer=layer, first_step=2), SETTINGS[setting])


@on_ranks
def test_a_late_edit_that_backward_cannot_follow_stops_the_step_which_can_be_repeated():
    errors = []
    assert_like_plain(functools.partial(editing, layer=Masked, first_step=2, on_error=errors), OFFLOAD)
    is_out_of_reach = device().type != "cpu"  # A CPU rank's offloaded shard is at hand.
    assert ["no weight has changed" in error for error in errors] == [True] * is_out_of_reach


@on_ranks
def test_an_embedding_with_max_norm():
    def program(job):
        engine = job.engine(nn.Sequential(nn.Embedding(4, WIDTH, max_norm=1.0), stack()))
        tokens = torch.arange(4, device=job.batch(0).device)
        job.train(engine, loss=lambda step: (engine(tokens) * job.batch(step, 4, WIDTH)).mean())
        return weights(engine)

    assert_like_plain(program)


@pytest.mark.parametrize("size", [2, 1])
def test_a_late_edit_in_bf16_reaches_the_master_copy(size):
    ranks.run(edit_late_in_bf16, size=size)


def edit_late_in_bf16():
    found = Job(bf16={"enabled": True}).run(functools.partial(editing, layer=Masked, first_step=2))
    assert found["0.0.0.weight"].triu(1).abs().max() < 0.02 < found["0.0.0.weight"].abs().max()


@pytest.mark.parametrize("first", ["reference_pass", "reentrant_checkpoint"])
@on_ranks
def test_a_late_edit_of_a_kept_weight_that_is_first_made_without_gradients(first):
    def program(job):
        engine = job.engine(stack(layer=Masked))
        for step in range(4):
            set_edits(engine, step >= 2)
            if first == "reference_pass":
                with torch.no_grad():
                    engine(job.batch(step))
            mode = "off" if first == "reference_pass" else "reentrant"
            engine.backward(checkpointed(mode, engine.module, job.batch(step).requires_grad_()).pow(2).mean())
            engine.step()
        return weights(engine)

    assert_like_plain(program, SETTINGS["roomy"])


@pytest.mark.parametrize("release", ["empty_partition_cache", "GatheredParameters"])
@on_ranks
def test_a_late_edit_of_a_kept_weight_that_is_released_before_backward(release):
    def program(job):
        engine = job.engine(stack(layer=Masked))
        for step in range(4):
            set_edits(engine, step >= 2)
            loss = engine(job.batch(step)).pow(2).mean()
            if release == "GatheredParameters":
                with job.gathered(engine.module.parameters()):
                    pass
            elif not job.is_plain:
                engine.empty_partition_cache()
            engine.backward(loss)
            engine.step()
        return weights(engine)

    assert_like_plain(program, SETTINGS["roomy"])


class FrozenMask(nn.Module):
    """Calls its frozen layer, and from the third call on also changes that layer's weight, before or after."""

    def __init__(self, is_before, part=lambda weight: weight):
        super().__init__()
        self.trained = nn.Linear(WIDTH, WIDTH)
        self.frozen = nn.Linear(WIDTH, WIDTH).requires_grad_(False)
        self.is_before = is_before
        self.part = part
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        weight = self.part(self.frozen.weight)
        if self.is_before and self.calls > 2:
            weight.data.mul_(0.5)
        x = self.frozen(self.trained(x))
        if not self.is_before and self.calls > 2:
            weight.data.mul_(0.5)
        return x


@pytest.mark.second_device
@pytest.mark.parametrize(("is_before", "setting"), spread([True, False], SETTINGS))
@on_ranks
def test_a_late_edit_of_a_frozen_weight(is_before, setting):
    def program(job):
        engine = job.engine(nn.Sequential(FrozenMask(is_before), FrozenMask(is_before)))
        job.train(engine, 4)
        return weights(engine)

    with checked_steps("0"):
        assert_like_plain(program, SETTINGS[setting])


@pytest.mark.parametrize("setting", ["lean", "roomy"])
@on_ranks
def test_a_late_edit_through_the_data_of_a_frozen_weights_view(setting):
    def program(job):
        parts = [lambda weight: weight[0], lambda weight: weight.detach().t()[1]]
        engine = job.engine(nn.Sequential(*(FrozenMask(True, part) for part in parts)))
        job.train(engine, 4)
        return weights(engine)

    with checked_steps("0"):
        assert_like_plain(program, SETTINGS[setting])


class MomentumTowers(nn.Module):
    """From the third call on, it averages the query tower's shards into those of the key tower, and then calls that."""

    def __init__(self):
        super().__init__()
        self.query = stack()
        self.key = stack().requires_grad_(False)
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        query = self.query(x)
        if self.calls > 2:
            for key, latest in zip(self.key.parameters(), self.query.parameters(), strict=True):
                getattr(key, "ds_tensor", key).data.lerp_(getattr(latest, "ds_tensor", latest).data, 0.3)
        # A weight that was gathered before the write has its old values, so the loss must not depend on them.
        return query + 0 * self.key(x)


@pytest.mark.parametrize("setting", SETTINGS)
@on_ranks
def test_a_forwards_write_to_a_frozen_shard_outlasts_the_copy_that_was_gathered_before_it(setting):
    def program(job):
        engine = job.engine(MomentumTowers())
        job.train(engine, 5)
        return weights(engine)

    with checked_steps("0"):
        assert_like_plain(program, {**SETTINGS[setting], "stage3_param_persistence_threshold": 0})


class StartsPlain(nn.Module):
    """In its first step, what it saves for backward happens to equal a cast of its weight."""

    def __init__(self, start, change):
        super().__init__()
        self.weight, self.change = nn.Parameter(start(WIDTH, WIDTH)), change

    def forward(self, x):
        return x + (x.double() @ self.change(self.weight)).float()


@on_ranks
def test_a_function_of_a_weight_is_not_taken_for_its_cast():
    def program(job):
        layers = [
            StartsPlain(torch.eye, lambda weight: weight.t().contiguous().double()),
            StartsPlain(torch.zeros, lambda weight: weight.tanh().double()),
            StartsPlain(torch.zeros, lambda weight: weight.t().to(torch.double, memory_format=torch.contiguous_format)),
        ]
        engine = job.engine(nn.Sequential(stack(1), *layers))
        job.train(engine, 4)
        return weights(engine)

    assert_like_plain(program)


@pytest.mark.second_device
@on_ranks
def test_what_has_equalled_a_frozen_weights_cast_may_stop_doing_so():
    def program(job):
        scales = [1]
        layers = [StartsPlain(torch.randn, lambda weight: weight.double() * scales[-1]) for _ in range(4)]
        engine = job.engine(nn.Sequential(stack(1), nn.Sequential(*layers).requires_grad_(False)))
        for scale in (1, 1, 0.5, 1):
            scales.append(scale)
            job.train(engine, 1, lambda step: engine(job.batch(step)).tanh().mean())
        return weights(engine)

    assert_like_plain(program, tolerance=1e-4)


class LosesADimension(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(1))

    def forward(self, x):
        self.gain.data = self.gain.data.clamp(max=0.9).reshape(())
        return x * self.gain


@on_ranks
def test_a_forward_may_assign_a_scalar_to_a_weight_of_one_element():
    def program(job):
        job.train(engine := job.engine(nn.Sequential(stack(1), LosesADimension())))
        return {name: value.reshape(-1) for name, value in weights(engine).items()}

    assert_like_plain(program)


@on_ranks
def test_flatten_parameters_finds_released_weights_alike_and_so_returns_early():
    class Lstm(nn.LSTM):
        def flatten_parameters(self):
            """On CUDA, torch's own begins with this test."""
            self.are_alike = len({weight.data_ptr() for weight in self._flat_weights}) == 1

    def program(job):
        job.engine(lstm := Lstm(WIDTH, WIDTH))
        lstm.flatten_parameters()
        assert lstm.are_alike

    Job().run(program)
