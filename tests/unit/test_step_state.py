"""The tables of a step's state, followed through the loops that users write."""

import pytest

from zero3_ckpt._core.gradients.step_state import (
    CONTENTS,
    PHASES,
    ZERO_GRAD,
    Contents,
    Event,
    Phase,
    StepState,
    ZeroGrad,
)

pytestmark = pytest.mark.core
MICRO_BATCH = "MANAGED_BEGAN GRADIENTS_EXPECTED REDUCTION_NEEDED FLUSH_REQUESTED MICRO_BATCH_FINISHED ENDED"
BATCH = MICRO_BATCH.replace("MICRO_BATCH", "BATCH")
DIRECT = "DIRECT_BEGAN GRADIENTS_EXPECTED REDUCTION_NEEDED"
FOREIGN = f"{DIRECT} ENDED BATCH_FINISHED FOREIGN_FINISHED"
IN_FORWARD = f"{DIRECT} ENDED ENDED_INSIDE_FORWARD"

LOOPS = {
    "a micro-batch": (MICRO_BATCH, Phase.IDLE, Contents.MICRO_BATCHES),
    "a whole batch": (f"{MICRO_BATCH} MICRO_STEP {BATCH}", Phase.IDLE, Contents.WHOLE_BATCH),
    "a step": (f"{BATCH} MICRO_STEP CLEARED", Phase.IDLE, Contents.NOTHING),
    "autograd inside engine.backward": ("MANAGED_BEGAN DIRECT_BEGAN FLUSH_REQUESTED", Phase.MANAGED, Contents.NOTHING),
    "an early flush": (f"{DIRECT} FLUSH_REQUESTED FLUSH_REQUESTED", Phase.FLUSH_DEFERRED, Contents.UNFINISHED),
    "a flush between backwards": (f"{BATCH} FLUSH_REQUESTED MICRO_BATCH_FINISHED", Phase.IDLE, Contents.WHOLE_BATCH),
    "a backward that DeepSpeed missed": (f"{DIRECT} ENDED", Phase.IDLE, Contents.UNFINISHED),
    "autograd.grad": (f"{BATCH} DIRECT_BEGAN ENDED ENDED_INSIDE_FORWARD", Phase.IDLE, Contents.WHOLE_BATCH),
    "a tiled loss": (IN_FORWARD, Phase.IDLE, Contents.FROM_FORWARD),
    "a tiled loss and its backward": (f"{IN_FORWARD} {BATCH}", Phase.IDLE, Contents.WHOLE_BATCH),
    "another engine's backward": (FOREIGN, Phase.IDLE, Contents.FOREIGN),
    "the same, and then this engine's step": (f"{FOREIGN} MICRO_STEP", Phase.IDLE, Contents.MICRO_BATCHES),
    "a direct backward raises": (f"{DIRECT} RAISED", Phase.FAILED, Contents.UNFINISHED),
    "a failure is not overlooked": (f"{DIRECT} RAISED DIRECT_BEGAN", Phase.FAILED, Contents.UNFINISHED),
    "a managed backward raises": ("MANAGED_BEGAN REDUCTION_NEEDED RAISED", Phase.MANAGED, Contents.UNFINISHED),
    "the first is tried again": (
        f"{DIRECT} RAISED ENDED FIRST_DROPPED GRADIENTS_EXPECTED",
        Phase.IDLE,
        Contents.NOTHING,
    ),
    "a later one is tried again": (
        f"{MICRO_BATCH} {DIRECT} RAISED ENDED LATER_DROPPED GRADIENTS_EXPECTED",
        Phase.IDLE,
        Contents.MICRO_BATCHES,
    ),
}


def after(events):
    state = StepState()
    for name in events.split():
        state.apply(Event[name])
    return state


@pytest.mark.parametrize("loop", LOOPS)
def test_where_each_loop_leads(loop):
    events, phase, contents = LOOPS[loop]
    state = after(events)
    assert (state.phase, state.contents) == (phase, contents)


@pytest.mark.parametrize(
    ("events", "action"),
    [
        ("", ZeroGrad.IGNORE),
        (MICRO_BATCH, ZeroGrad.DEFER),
        (BATCH, ZeroGrad.DEFER),
        (IN_FORWARD, ZeroGrad.SET_ASIDE),
        (FOREIGN, ZeroGrad.DISCARD),
        (f"{MICRO_BATCH} {DIRECT} RAISED ENDED LATER_DROPPED", ZeroGrad.DISCARD),
    ],
)
def test_what_zero_grad_does(events, action):
    assert ZERO_GRAD[after(events).contents] is action


def test_each_event_is_in_one_table_and_each_state_can_be_reached():
    assert sorted([*PHASES, *CONTENTS], key=lambda event: event.value) == list(Event)
    assert {phase for moves in PHASES.values() for phase in moves.values()} == set(Phase)
    assert {contents for moves in CONTENTS.values() for contents in moves.values()} == set(Contents) == set(ZERO_GRAD)
