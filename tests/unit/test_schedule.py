"""Gathers and reductions as pure logic. Each letter is a weight of ten elements."""

import pytest
import torch

from tests.support.fakes import FakeGatherer, FakeWeight, fake_collectives
from zero3_ckpt._core.gathers.history import BACKWARD
from zero3_ckpt._core.gathers.prefetcher import Prefetcher
from zero3_ckpt._core.gradients.pending import PendingReductions
from zero3_ckpt._core.sizes import Sizes

pytestmark = pytest.mark.core
NO_LIMIT = 10**9


class Run:
    def __init__(self, prefetch=1, live=NO_LIMIT, reuse=0):
        self.weights, self.gatherer = {name: FakeWeight(name) for name in "abcdef"}, FakeGatherer()
        sizes = Sizes.choose(10, prefetch, live, reuse)
        self.prefetcher = Prefetcher(fake_collectives(self.gatherer), sizes, self.weights.values(), peers=())

    def call(self, order="abcdef", kind="model", has_gradients=False):
        """Returns what it gathered."""
        self.gatherer.log = []
        with torch.set_grad_enabled(has_gradients):
            self.prefetcher.begin(kind)
            for name in order:
                self.prefetcher.acquire("call", [self.weights[name]])
                self.prefetcher.release("call", [self.weights[name]])
            self.prefetcher.pause()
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
        run.prefetcher.begin("model")
        for block in blocks:
            run.prefetcher.acquire("call", block)
            run.prefetcher.release("call", block)
        run.prefetcher.pause()
    assert run.gatherer.log == ["ab", "c", "d", "e", "f"]
    assert run.gatherer.peak == 30 and not run.gatherer.gathered


def test_a_model_that_fits_stays_until_it_is_released():
    run = Run(reuse=60)
    assert [run.step(), run.call(), run.step()] == ["abcdef|", "", "|"]
    run.prefetcher.release_all()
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
    pending = PendingReductions([*weights.values()], Sizes.choose(10, 1, NO_LIMIT, 0, bucket))
    for name in order:
        log.append(pending.call_opening([weights[name]]))
        pending.call_closed([weights[name]], [weights[name]])
    log.append(pending.backward_ended())
    return ["".join(weight.name for weight in reduced) for reduced in log if reduced]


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
