"""The trial that chooses an optimizer's placement."""

import copy
import random
import threading

import numpy
import pytest
import torch
from torch import nn

from tests.support import optimizers
from zero3_ckpt._core.placement import Placement, owners_of
from zero3_ckpt._optimizer.probe import probe


def placement_of(make):
    model = nn.Sequential(nn.Linear(6, 5), nn.Linear(5, 4))
    optimizer = make(model)
    before = copy.deepcopy((optimizer.state_dict(), model.state_dict()))
    finding = probe(optimizer, list(model.parameters()), torch.device("cpu"))
    assert repr(optimizer.state_dict()) == repr(before[0])
    torch.testing.assert_close(model.state_dict(), before[1], atol=0, rtol=0)
    return finding.placement.value


@pytest.mark.parametrize("name", [*optimizers.OWN, *optimizers.TORCHS])
def test_it_finds_the_cheapest_placement_and_changes_nothing(name):
    make, expected = optimizers.ALL[name]
    assert placement_of(make) == ("shards" if expected == "flat" else expected)


def test_the_trainers_options_for_embeddings_do_not_cost_replicas(monkeypatch):
    from bitsandbytes.optim import GlobalOptimManager

    make = optimizers.of("bitsandbytes.optim.AdamW8bit", lr=0.01, eps=1e-2, min_8bit_size=16)
    override = (nn.Embedding(4, 4), "weight", {"optim_bits": 32})
    monkeypatch.setattr(GlobalOptimManager.get_instance(), "module_weight_config_triple", [override])
    assert placement_of(make) == "owners"


def projects_only_at_a_right_angle(parameters):
    for p in parameters:
        if (p * p.grad).sum() == 0:
            p.mul_(0.5)


def treats_only_large_tensors_apart(parameters):
    for p in parameters:
        if p.shape[0] > 1000:
            p.sub_(p.mean(0))


def decays_faintly_by_all_gradients(parameters):
    mean = float(sum(p.grad.abs().mean() for p in parameters))
    for p in parameters:
        p.mul_(1 - 1e-7 * min(mean, 5))


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        (projects_only_at_a_right_angle, "owners"),
        (treats_only_large_tensors_apart, "owners"),
        (decays_faintly_by_all_gradients, "replicas"),
    ],
)
def test_it_sees_what_hardly_shows_in_the_results(rule, expected):
    class WithARule(torch.optim.SGD):
        @torch.no_grad()
        def step(self):
            rule([p for p in self.param_groups[0]["params"] if p.grad is not None])
            super().step()

    assert placement_of(lambda model: WithARule(model.parameters())) == expected


@pytest.mark.parametrize("special", range(6))
def test_it_sees_a_rule_for_any_one_parameter_that_is_known_by_its_id(special):
    class NormalisesOne(torch.optim.SGD):
        def step(self):
            for p in self.param_groups[0]["params"]:
                if id(p) in self.special and p.grad is not None:
                    p.grad /= p.grad.norm()
            super().step()

    parameters = [nn.Parameter(torch.ones(2, 2 + index)) for index in range(6)]
    optimizer = NormalisesOne(parameters)
    optimizer.special = {id(parameters[special])}
    assert probe(optimizer, parameters, torch.device("cpu")).placement is Placement.OWNERS


def test_an_attribute_that_cannot_be_copied_costs_nothing():
    def make(model):
        optimizer = torch.optim.SGD(model.parameters())
        optimizer.names, optimizer.lock = model.named_parameters(), threading.Lock()
        return optimizer

    assert placement_of(make) == "shards"


def test_it_does_not_use_up_a_schedule_in_a_closure():
    class Scheduled(torch.optim.SGD):
        def step(self):
            self.param_groups[0]["lr"] = self.rate()
            super().step()

    def make(model):
        optimizer = Scheduled(model.parameters())
        optimizer.rate = lambda: rates.pop()
        return optimizer

    rates = [0.1] * 100
    assert placement_of(make) == "shards"
    assert len(rates) == 100


def test_a_statistic_of_all_gradients_in_an_attribute_needs_replicas():
    class Watching(torch.optim.SGD):
        def step(self):
            self.norm = sum(float(p.grad.norm()) for p in self.param_groups[0]["params"] if p.grad is not None)
            super().step()

    assert placement_of(lambda model: Watching(model.parameters())) == "replicas"


def test_a_rule_for_one_pair_of_parameters_needs_replicas():
    class CouplesTwo(torch.optim.SGD):
        def step(self):
            first, second = self.param_groups[0]["params"][:2]
            if first.grad is not None and second.grad is not None:
                first.grad *= second.grad.norm()
            super().step()

    parameters = [nn.Parameter(torch.ones(2, 2 + index)) for index in range(6)]
    assert probe(CouplesTwo(parameters), parameters, torch.device("cpu")).placement is Placement.REPLICAS


def test_it_needs_no_constructor():
    class NeedsAnArgument(torch.optim.SGD):
        def __init__(self, params, required):
            super().__init__(params)

    assert placement_of(lambda model: NeedsAnArgument(model.parameters(), 1)) == "shards"


def test_an_optimizer_that_cannot_be_tried_gets_whole_tensors_everywhere():
    class HoldsTheModel(torch.optim.SGD):
        def __init__(self, model):
            super().__init__(model.parameters())
            self.model = model

    assert placement_of(HoldsTheModel) == Placement.REPLICAS.value


def test_it_draws_none_of_the_programs_random_numbers():
    class Noisy(torch.optim.SGD):
        def step(self):
            self.noise = draw()
            super().step()

    def draw():
        return random.random(), numpy.random.rand(), torch.rand(()).item()

    def seed():
        random.seed(0), numpy.random.seed(0), torch.manual_seed(0)

    parameter = nn.Parameter(torch.ones(2, 2))
    seed()
    expected = draw()
    seed()
    probe(Noisy([parameter]), [parameter], torch.device("cpu"))
    assert draw() == expected


@pytest.mark.parametrize("ranks", [1, 3, 8, 64])
def test_no_owner_has_more_than_its_share_and_the_largest_tensor(ranks):
    sizes = [random.Random(seed).choice([1, 40, 900, 3000]) for seed in range(100)] + [20_000]
    loads = [0] * ranks
    for size, owner in zip(sizes, owners_of(sizes, ranks), strict=True):
        loads[owner] += size
    assert max(loads) <= sum(sizes) / ranks + max(sizes)
