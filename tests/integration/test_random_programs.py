"""Run 2,000 of each with `--hypothesis-profile long --hypothesis-seed N`."""

import contextlib

import pytest
from hypothesis import given

from tests.support import loops, ranks, training
from tests.support.collectives import train_alike
from tests.support.models import size
from tests.support.programs import CLIPS, Interpreter, Program, loop_of, programs
from tests.support.training import uneven_ranks


def check(program):
    model, loop = Interpreter(program), getattr(loops, program.loop)
    bound = program.largest_region(model) + program.uneven * max(map(size, [*model.blocks, model.head]))
    options = {"backwards": loops.BACKWARDS.get(loop, 1), "direct": program.direct, "zero": program.zero}
    options |= {"optimizer": getattr(training, program.optimizer), "before_step": CLIPS.get(program.clip)}
    with uneven_ranks() if program.uneven else contextlib.nullcontext():
        outcome = train_alike(model, loop_of(program), steps=4, **options)
    if "stage3_prefetch_bucket_size" not in program.zero:
        assert outcome.left == 0, outcome
        assert outcome.peak <= bound or loop in loops.SECOND_ORDER, (outcome, bound)


@given(programs())
def test_ranks_that_call_the_same_modules(program):
    ranks.run(check, program)


@given(programs(uneven=True))
def test_ranks_that_draw_their_own_paths(program):
    ranks.run(check, program)


def test_uneven_ranks_serve_a_detached_call_that_only_one_rank_recomputes():
    region = ("checkpoint", ("nonreentrant", {}), [("mix", 1), ("no_grad", [("gate", 1)])])
    program = Program(
        blocks=[("InPlace", False, False)], tie=False, operations=[("call", 0, 0), region], loop="once", direct=False,
        fails_in=None, zero={}, quirks={"drops_a_graph": 1}, between=None, uneven=True,
    )  # fmt: skip
    ranks.run(check, program)


@pytest.mark.parametrize(
    "detached", [("gate", 1), ("checkpoint", ("nonreentrant", {}), [("gate", 1)])], ids=["plain", "checkpointed"]
)
def test_the_root_reads_a_weight_after_a_call_that_has_a_graph_on_one_rank_only(detached):
    operations = [("checkpoint", ("nonreentrant", {}), [("call", 1, 1)]), ("no_grad", [detached]), ("borrow", 1)]
    program = Program(
        blocks=[("Views", False, False), ("Cache", True, False)], tie=False, operations=operations, loop="once",
        direct=False, fails_in=None, zero={"reduce_bucket_size": 150}, quirks={"drops_a_graph": 1}, between=None,
        uneven=False,
    )  # fmt: skip
    ranks.run(check, program)


def test_nested_checkpoints_without_early_stop_hold_one_block_in_a_backward_on_another_thread():
    inner = [("checkpoint", ("nonreentrant", {}), [("call", index, 1)]) for index in range(3)]
    operations = [("checkpoint", ("nonreentrant", {"no_early_stop": True}), [region]) for region in inner]
    program = Program(
        blocks=[("Normed", False, False)] * 3, tie=False, operations=operations, loop="other_thread", direct=False,
        fails_in=None, zero={}, quirks={}, between=None, uneven=False,
    )  # fmt: skip
    ranks.run(check, program)
