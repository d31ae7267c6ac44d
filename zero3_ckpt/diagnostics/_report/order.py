"""The order in which one step calls modules, as a report saves it. It does not depend on the engine's settings."""

from enum import IntEnum

from typing_extensions import TypedDict  # Before Python 3.12, pydantic cannot validate the one in `typing`.

from zero3_ckpt.diagnostics._report.report_file import Figure


class Action(IntEnum):
    """What begins at one event of a pass."""

    FORWARD = 0  # A module's forward.
    BACKWARD = 1  # The backward of one call.
    CHECKPOINT = 2  # The backward of a non-reentrant checkpoint. The event's module means nothing.
    RECOMPUTATION = 3  # A call that the checkpoint around it will make again, and so holds the weights of.


class SavedWeight(TypedDict):
    """One parameter."""

    elements: Figure
    bytes_each: Figure
    gradient_bytes_each: Figure  # As it is sent. This is 0 for a frozen weight.


class SavedModule(TypedDict):
    """The weights that a module's calls need, as indices into the order's `weights`."""

    own: list[Figure]
    as_block: list[Figure]  # Its weights and its children's, if it is a block under some live limit.


class SavedPass(TypedDict):
    """One forward or backward."""

    is_backward: bool
    # Each event is a depth, an `Action` and an index into the order's `modules`. It ends those that are as deep.
    events: list[list[Figure]]


class Order(TypedDict):
    """One optimizer step, or one call of an engine that has no optimizer. `OrderRecorder` makes it."""

    weights: list[SavedWeight]
    modules: list[SavedModule]
    layer_size: Figure  # The size of the model's usual block, in elements.
    distinct_passes: list[SavedPass]
    passes: list[Figure]  # Indices into `distinct_passes`.
    times_seen: Figure  # The number of such steps or calls that were watched.
