"""Blocks, gathers and reductions as pure logic. Each letter is a weight of ten elements."""

import pytest
import torch
from torch import nn

from tests.support.fakes import FakeGatherer, FakeWeight
from zero3_ckpt._schedule.blocks import find_blocks
from zero3_ckpt._schedule.gathers import Limits, Schedule
from zero3_ckpt._schedule.history import BACKWARD
from zero3_ckpt._schedule.reductions import Reductions

pytestmark = pytest.mark.core
NO_LIMIT = 10**9


class Layer(nn.Module):
    def __init__(self, experts=0, width=4):
        super().__init__()
        self.query, self.key, self.value = (nn.Linear(width, width) for _ in range(3))
        self.experts = nn.ModuleList(nn.Linear(4, 4) for _ in range(experts))

    def forward(self, x):
        return x


class Tower(nn.Module):
    def __init__(self, depth, **options):
        super().__init__()
        self.embedding, self.layers = nn.Embedding(3, 4), nn.ModuleList(Layer(**options) for _ in range(depth))

    def forward(self, x):
        return x


def blocks_of(model, most=NO_LIMIT):
    for parameter in model.parameters():
        parameter.ds_numel = parameter.numel()
    return find_blocks(model, most)[0]


def test_every_stack_has_blocks_and_a_tower_is_none():
    model = nn.ModuleList([Tower(6), Tower(4)])
    assert blocks_of(model) == [*model[0].layers, *model[1].layers]


def test_embeddings_do_not_set_the_size_of_a_block():
    model = Tower(3)
    model.embedding, model.positions = nn.Embedding(1000, 4), nn.Embedding(3, 4)
    assert blocks_of(model)[-1] is model.positions
    assert find_blocks(model, NO_LIMIT)[1] == sum(parameter.numel() for parameter in model.layers[0].parameters())


@pytest.mark.parametrize("most", [0, NO_LIMIT])
@pytest.mark.parametrize("kind", [nn.Embedding, nn.Linear, lambda *shape: nn.Sequential(nn.Embedding(*shape))])
def test_vocabularies_do_not_set_the_size_of_a_block(kind, most):
    model = nn.ModuleList([Tower(6), Tower(6)])
    for tower in model:
        tower.embedding, tower.positions = kind(40, 4), kind(3, 4)
    assert model[0].positions in blocks_of(model)
    layer = model[0].layers[0]
    assert find_blocks(model, most)[1] == sum(parameter.numel() for parameter in layer.parameters())


@pytest.mark.parametrize("has_head", [False, True])
def test_a_tower_is_no_block_although_its_vocabulary_outweighs_its_layers(has_head):
    model = nn.ModuleList([Tower(6), Tower(6)])
    for tower in model:
        tower.embedding, tower.head = nn.Embedding(1000, 4), nn.Linear(4, 1000, bias=False) if has_head else None
    assert blocks_of(model) == [*model[0].layers, *model[1].layers]


def test_stages_of_growing_width_are_no_blocks():
    model = nn.Sequential(*(nn.Sequential(Layer(width=width), Layer(width=width)) for width in (4, 8, 16, 32)))
    assert blocks_of(model) == [layer for stage in model for layer in stage]


def test_layers_that_differ_a_little_keep_their_branches():
    model = Tower(6)
    for layer in model.layers:
        layer.branches = nn.ModuleList(Layer() for _ in range(4))
    model.layers[0].position_bias = nn.Embedding(3, 4)
    assert blocks_of(model) == list(model.layers)


def test_experts_belong_to_their_layer():
    model = Tower(2, experts=16)
    assert blocks_of(model) == list(model.layers)


def test_a_block_that_is_too_large_splits_into_its_children():
    model = Tower(1)
    assert blocks_of(model, most=20) == [model.layers[0].query, model.layers[0].key, model.layers[0].value]


class Run:
    def __init__(self, prefetch=1, live=NO_LIMIT, reuse=0):
        self.weights, self.gatherer = {name: FakeWeight(name) for name in "abcdef"}, FakeGatherer()
        self.schedule = Schedule(self.gatherer, Limits(prefetch, live, reuse), 10, self.weights.values())

    def call(self, order="abcdef", kind="model", has_gradients=False):
        """Returns what it gathered."""
        self.gatherer.log = []
        with torch.set_grad_enabled(has_gradients):
            self.schedule.begin(kind)
            for name in order:
                self.schedule.acquire("call", [self.weights[name]])
                self.schedule.release("call", [self.weights[name]])
            self.schedule.pause()
        return "".join(self.gatherer.log)

    def step(self, order="abcdef"):
        return self.call(order, has_gradients=True) + "|" + self.call(order[::-1], BACKWARD)


@pytest.mark.parametrize(("prefetch", "live", "peak"), [(0, NO_LIMIT, 10), (1, NO_LIMIT, 20), (1, 19, 10)])
def test_at_most_the_block_in_use_and_the_next_are_gathered(prefetch, live, peak):
    run = Run(prefetch, live)
    assert [run.step() for _ in range(3)] == ["abcdef|fedcba"] * 3
    assert run.gatherer.peak == peak and not run.gatherer.gathered


def test_a_part_of_the_next_block_is_gathered_ahead_if_two_do_not_fit():
    run = Run(live=30)
    blocks = [[run.weights[name] for name in names] for names in ("ab", "cd", "ef")]
    for _ in range(2):
        run.gatherer.log = []
        run.schedule.begin("model")
        for block in blocks:
            run.schedule.acquire("call", block)
            run.schedule.release("call", block)
        run.schedule.pause()
    assert run.gatherer.log == ["ab", "c", "d", "e", "f"]
    assert run.gatherer.peak == 30 and not run.gatherer.gathered


def test_a_model_that_fits_stays_until_it_is_released():
    run = Run(reuse=60)
    assert [run.step(), run.call(), run.step()] == ["abcdef|", "", "|"]
    run.schedule.release_all()
    assert not run.gatherer.gathered


def test_a_block_that_follows_itself_stays():
    run = Run()
    run.step("abbbc")
    assert run.step("abbbc") == "abc|cba"


def test_the_last_block_stays_for_backward_if_the_reuse_distance_allows():
    run = Run(reuse=10)
    assert [run.step() for _ in range(2)] == ["abcdef|fedcba", "abcdef|edcba"]
    assert run.gatherer.peak == 20 and not run.gatherer.gathered


def test_a_wrong_prediction_leaves_nothing_gathered():
    run = Run()
    for order in ["abcdef", "abcdef", "aefb", "fa"]:
        run.step(order)
        assert not run.gatherer.gathered
    assert run.gatherer.peak <= 30


def test_generation_keeps_what_the_limits_allow_and_training_gets_the_room_back():
    run = Run(live=50, reuse=30)
    assert [len(run.call()) for _ in range(5)] == [6, 6, 6, 3, 3]
    assert run.gatherer.peak <= 50
    run.call(has_gradients=True)
    assert len(run.gatherer.gathered) == 0


def reductions_of(order, bucket=1):
    weights, log = {name: FakeWeight(name) for name in sorted(set(order))}, []
    reductions = Reductions(lambda sent: log.append("".join(w.name for w in sent)), [*weights.values()], 10, bucket)
    for name in order:
        reductions.opening([weights[name]])
        reductions.closed([weights[name]], [weights[name]])
    reductions.finish()
    return log


@pytest.mark.parametrize(
    ("order", "bucket", "expected"),
    [
        ("cba", 1, ["c", "b", "a"]),
        ("cba", 30, ["abc"]),
        ("dcbadcba", 1, list("dcbadcba")),
        ("cbbbba", 1, ["c", "ab"]),
    ],
    ids=["by_block", "all_fit_the_bucket", "two_towers", "own_successor"],
)
def test_when_gradients_are_reduced(order, bucket, expected):
    assert reductions_of(order, bucket) == expected
