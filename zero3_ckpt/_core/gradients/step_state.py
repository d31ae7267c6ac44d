"""The state of an engine between two optimizer steps, as tables of transitions. Nothing here touches a tensor."""

from enum import Enum, auto


class Phase(Enum):
    """Which backward is running."""

    IDLE = auto()
    MANAGED = auto()  # This engine's `backward`, which scales the loss and asks for the last reduction.
    DIRECT = auto()  # Any other, such as `loss.backward()` or another engine's.
    FLUSH_DEFERRED = auto()  # Still direct. DeepSpeed has asked for the last reduction, but calls are open.
    FAILED = auto()  # A direct one raised. Its gradients are dropped when the engine is next used.


class Contents(Enum):
    """Which gradients the engine holds."""

    NOTHING = auto()
    UNFINISHED = auto()  # Those of a backward that DeepSpeed has not finished. A step now is an error.
    FROM_FORWARD = auto()  # Those of a backward inside a forward, as in a tiled loss. The next backward finishes them.
    MICRO_BATCHES = auto()  # Those of finished backwards. DeepSpeed expects more micro-batches.
    WHOLE_BATCH = auto()  # The same, and the next thing that DeepSpeed expects is the optimizer's step.
    FOREIGN = auto()  # Another engine's backward passed through this model, as a generator's does through a critic.
    FIRST_FAILED = auto()  # None, because the step's first backward raised.
    LATER_FAILED = auto()  # Those of earlier backwards, and whatever a backward that raised had already reduced.


class Event(Enum):
    """What may change the phase or the contents."""

    MANAGED_BEGAN = auto()
    DIRECT_BEGAN = auto()
    FLUSH_REQUESTED = auto()
    RAISED = auto()
    ENDED = auto()

    GRADIENTS_EXPECTED = auto()  # The backward that begins may write to `.grad`, unlike `torch.autograd.grad`.
    REDUCTION_NEEDED = auto()  # A gradient has arrived, or this rank has to send zeros in place of one.
    ENDED_INSIDE_FORWARD = auto()
    MICRO_BATCH_FINISHED = auto()
    BATCH_FINISHED = auto()
    FOREIGN_FINISHED = auto()
    FIRST_DROPPED = auto()  # The gradients of a backward that raised were dropped, and there were no others.
    LATER_DROPPED = auto()
    MICRO_STEP = auto()  # `engine.step()` shows that the user counts the gradients as this engine's.
    CLEARED = auto()


class ZeroGrad(Enum):
    """What the user's `zero_grad()` does. On stock it leaves the reduced shards alone, and loops rely on that."""

    IGNORE = auto()
    SET_ASIDE = auto()  # Keeps the gradients, where clearing `.grad` cannot reach them.
    DISCARD = auto()
    DEFER = auto()  # What the loop does next will show what it meant.


NOT_REDUCED = (Contents.UNFINISHED, Contents.FROM_FORWARD)

# For each event, the state before it and the state after it. A state that is not listed stays as it is.
PHASES: dict[Event, dict[Phase, Phase]] = {
    Event.MANAGED_BEGAN: dict.fromkeys(Phase, Phase.MANAGED),
    Event.DIRECT_BEGAN: {Phase.IDLE: Phase.DIRECT},
    Event.FLUSH_REQUESTED: {Phase.DIRECT: Phase.FLUSH_DEFERRED},
    # A managed backward is not listed, because `engine.backward` catches the error and cleans up at once.
    Event.RAISED: dict.fromkeys([Phase.IDLE, Phase.DIRECT, Phase.FLUSH_DEFERRED], Phase.FAILED),
    Event.ENDED: dict.fromkeys(Phase, Phase.IDLE),
}
CONTENTS: dict[Event, dict[Contents, Contents]] = {
    Event.GRADIENTS_EXPECTED: {Contents.FIRST_FAILED: Contents.NOTHING, Contents.LATER_FAILED: Contents.MICRO_BATCHES},
    Event.REDUCTION_NEEDED: dict.fromkeys(Contents, Contents.UNFINISHED),
    Event.ENDED_INSIDE_FORWARD: {Contents.UNFINISHED: Contents.FROM_FORWARD},
    Event.MICRO_BATCH_FINISHED: dict.fromkeys(NOT_REDUCED, Contents.MICRO_BATCHES),
    Event.BATCH_FINISHED: dict.fromkeys(NOT_REDUCED, Contents.WHOLE_BATCH),
    Event.FOREIGN_FINISHED: dict.fromkeys([Contents.MICRO_BATCHES, Contents.WHOLE_BATCH], Contents.FOREIGN),
    Event.FIRST_DROPPED: dict.fromkeys(Contents, Contents.FIRST_FAILED),
    Event.LATER_DROPPED: dict.fromkeys(Contents, Contents.LATER_FAILED),
    Event.MICRO_STEP: {Contents.FOREIGN: Contents.MICRO_BATCHES},
    Event.CLEARED: dict.fromkeys(Contents, Contents.NOTHING),
}
ZERO_GRAD: dict[Contents, ZeroGrad] = {
    Contents.NOTHING: ZeroGrad.IGNORE,
    Contents.UNFINISHED: ZeroGrad.DISCARD,
    Contents.FROM_FORWARD: ZeroGrad.SET_ASIDE,
    Contents.MICRO_BATCHES: ZeroGrad.DEFER,
    Contents.WHOLE_BATCH: ZeroGrad.DEFER,
    Contents.FOREIGN: ZeroGrad.DISCARD,
    Contents.FIRST_FAILED: ZeroGrad.DISCARD,
    Contents.LATER_FAILED: ZeroGrad.DISCARD,
}


class StepState:
    """One engine's place in those tables. `Step` and `GradSync` report events, and only `apply` changes the state."""

    def __init__(self) -> None:
        self.phase = Phase.IDLE
        self.contents = Contents.NOTHING

    def apply(self, event: Event) -> None:
        if event in PHASES:
            self.phase = PHASES[event].get(self.phase, self.phase)
        else:
            self.contents = CONTENTS[event].get(self.contents, self.contents)
