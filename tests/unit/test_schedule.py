"""Gathers and reductions as pure logic. Each letter is a weight of ten elements."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.fakes import FakeGatherer, FakeWeight, fake_cache, fake_collectives
from zero3_ckpt._core.gathers.plan import Plan
from zero3_ckpt._core.gathers.prefetcher import Prefetcher
from zero3_ckpt._core.gathers.record import BACKWARD
from zero3_ckpt._core.gradients.pending import PendingReductions
from zero3_ckpt._core.sizes import Sizes

pytestmark = pytest.mark.core
NO_LIMIT = 10**9


class Run:
    def __init__(self, prefetch=1, live=NO_LIMIT, reuse=0, frozen=False):
        self.weights, self.gatherer = {name: FakeWeight(name) for name in "abcdef"}, FakeGatherer()
        for weight in self.weights.values() if frozen else ():
            weight.trained_by = ()
        sizes = Sizes.choose(10, prefetch, live, reuse)
        collectives, cache = fake_collectives(self.gatherer), fake_cache(sizes, 10 * len(self.weights))
        self.prefetcher = Prefetcher(collectives, cache, sizes, self.weights.values(), siblings=())

    def call(self, order="abcdef", kind="model", marks_uses=False):
        """Returns what it gathered. With `marks_uses`, a capital letter shows when each weight was ready."""
        self.gatherer.log = []
        self.prefetcher.begin(kind)
        for name in order:
            self.prefetcher.acquire("call", [self.weights[name]])
            self.gatherer.log.extend([name.upper()] if marks_uses else [])
            self.prefetcher.release("call", [self.weights[name]])
        self.prefetcher.pause()
        return "".join(self.gatherer.log)

    def update(self):
        self.prefetcher.before_update([weight for weight in self.weights.values() if weight.trained_by], True)

    def step(self, order="abcdef", micro_batches=1, calls=1, **options):
        batch = [(order, "model")] * calls + [(order[::-1], BACKWARD)]
        log = [self.call(*one_pass, **options) for one_pass in batch * micro_batches]
        self.update()
        return "|".join(log)


@pytest.mark.parametrize(("prefetch", "live", "peak"), [(0, NO_LIMIT, 10), (1, NO_LIMIT, 20), (1, 19, 20)])
def test_without_reuse_the_block_in_use_and_the_next_are_gathered(prefetch, live, peak):
    run = Run(prefetch, live)
    assert [run.step() for _ in range(3)] == ["abcdef|fedcba"] * 3
    assert run.gatherer.peak == peak and not run.gatherer.gathered


def test_a_model_that_fits_is_gathered_once_in_a_step():
    run = Run(reuse=60)
    assert [run.step(micro_batches=2) for _ in range(3)] == ["abcdef|||"] * 3
    assert not run.gatherer.gathered


def test_a_frozen_model_that_fits_stays_until_it_is_released():
    run = Run(reuse=60, frozen=True)
    assert [run.step() for _ in range(3)] == ["abcdef|", "|", "|"]
    run.prefetcher.release_all()
    assert not run.gatherer.gathered


def test_a_block_that_follows_itself_stays():
    run = Run()
    run.step("abbbc")
    assert run.step("abbbc") == "abc|cba"


@pytest.mark.parametrize(("reuse", "expected"), [(10, "abcdef|edcba"), (30, "abcdef|cba")])
def test_the_last_blocks_stay_for_backward(reuse, expected):
    run = Run(live=40, reuse=reuse)
    assert [run.step() for _ in range(2)] == ["abcdef|fedcba", expected]
    assert run.gatherer.peak <= 40 and not run.gatherer.gathered


@pytest.mark.parametrize(("frozen", "expected"), [(False, "abcdef|cba|def|cba"), (True, "def|cba|def|cba")])
def test_the_first_blocks_stay_for_the_next_micro_batch_and_if_frozen_for_the_next_step(frozen, expected):
    run = Run(live=30, reuse=30, frozen=frozen)
    assert [run.step(micro_batches=2) for _ in range(3)][-1] == expected
    assert run.gatherer.peak <= 30


def test_gathers_start_as_soon_as_kept_weights_make_room():
    run = Run(live=40, reuse=40)
    assert [run.step(marks_uses=True) for _ in range(2)][-1] == "abcdAeBfCDEF|FbEaDCBA"


def test_a_frozen_embedding_is_gathered_for_the_next_step_during_backward():
    run = Run(live=40, reuse=40, frozen=True)
    run.weights["a"].size = 20
    for _ in range(3):
        forward, backward = run.call(), run.call("fedcb", BACKWARD)
        run.update()
    assert "a" not in forward and backward.endswith("a")
    assert run.gatherer.peak <= 40


def test_a_weight_that_another_engine_had_gathered_is_hidden_too():
    run = Run(reuse=60)
    run.gatherer.start([run.weights["a"]])
    run.call()
    assert all(weight.cached for weight in run.weights.values())


def test_a_wrong_prediction_leaves_nothing_gathered():
    run = Run()
    for order in ["abcdef", "abcdef", "aefb", "fa"]:
        run.step(order)
        assert not run.gatherer.gathered
    assert run.gatherer.peak <= 30


def test_generation_keeps_what_the_limits_allow():
    run = Run(live=50, reuse=30)
    assert [len(run.call()) for _ in range(5)] == [6, 6, 3, 3, 3]
    assert run.gatherer.peak <= 50


@given(
    st.lists(st.tuples(st.text("abcdef", min_size=1, max_size=8), st.integers(1, 3), st.integers(1, 10)), max_size=6),
    st.integers(20, 70),
    st.integers(0, 70),
    st.booleans(),
)
@settings(deadline=None, derandomize=True)
def test_no_loop_exceeds_the_limits(steps, live, reuse, frozen):
    run = Run(live=live, reuse=reuse, frozen=frozen)
    for order, micro_batches, calls in steps:
        for _ in range(2):
            run.step(order, micro_batches, calls)
            assert 10 * len(run.gatherer.gathered) <= (min(live, reuse) if frozen else 0)
    assert run.gatherer.peak <= min(live, reuse + 20)


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("limit", [20, 35, 50, 60])
def test_a_step_gathers_what_its_plan_says(limit, frozen):
    run = Run(live=limit, reuse=limit, frozen=frozen)
    gathered = [run.step(micro_batches=2, calls=2) for _ in range(3)][-1].replace("|", "")
    plan = Plan(run.prefetcher.history.last_step, True, Sizes.choose(10, 1, limit, limit))
    assert sum(weight.size for slot in plan.slots for weight in slot.arriving) == 10 * len(gathered)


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
