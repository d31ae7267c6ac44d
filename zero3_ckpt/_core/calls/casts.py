"""Finds out whether a saved tensor is a cast of a weight, with no wait for the call that made it.

Only values can tell. A frozen weight's cast has no edge in the graph, a cast may be edited through `.data`, and what
equals a weight in one step, as `tanh` of zeros does, may not in the next. In a module's first call, the host waits for
that comparison. Later it keeps the tensor until the device has answered, and reads the answer two calls on.
"""

import weakref
from collections import deque
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from zero3_ckpt._compat import torch_internals
from zero3_ckpt._compat.torch_internals import Node, outside_modes
from zero3_ckpt._core import bits, readback
from zero3_ckpt._core.calls import graph
from zero3_ckpt._core.param import ShardedParam
from zero3_ckpt._core.streams import Streams

_MOST_NODES_IN_A_CAST = 4  # One is the cast, and the others are views such as a transpose.
_CALLS_IN_DOUBT = 2

Known = dict[object, ShardedParam | None]  # For each place in a module's graph, whose cast was saved there.


@dataclass(eq=False)
class Cast:
    """A saved tensor that is taken for a cast of this weight. `original` has it for as long as that is unproven."""

    weight: ShardedParam
    original: Tensor | None = None


@dataclass(slots=True)
class _Question:
    """A comparison that the device has been given."""

    cast: weakref.ref[Cast]  # The graph owns it.
    differs: Tensor
    known: Known
    place: object


class CastChecks:
    """One model's comparisons."""

    def __init__(self, streams: Streams) -> None:
        self._streams = streams
        self._of_this_call: list[_Question] = []
        self._of_earlier_calls: deque[tuple[Any, list[_Question]]] = deque()  # Each with the event that follows them.

    def identify(self, tensor: Tensor, weights: list[ShardedParam], known: Known, place: object) -> Cast | None:
        """Which of these weights the tensor's storage holds, in another dtype."""
        weights = [w for w in weights if w.parameter.dtype != tensor.dtype and w.parameter.device == tensor.device]
        if not weights or not tensor.is_floating_point():
            return None
        if (base := torch_internals.base_of(tensor)).requires_grad:
            source = _leaf_behind(base.grad_fn)
            weights = [weight for weight in weights if weight.parameter is source]
        if not weights or (place in known and known[place] is None):
            return None
        if (expected := known.get(place)) is not None and expected in weights:
            cast = Cast(expected, torch_internals.get_data(tensor))
            differs = readback.start_copy_to_host(_differs(tensor, expected))
            self._of_this_call.append(_Question(weakref.ref(cast), differs, known, place))
            return cast
        match = known[place] = next((w for w in weights if not readback.to_python(_differs(tensor, w))), None)
        return None if match is None else Cast(match)

    def call_ended(self) -> None:
        if not self._of_this_call:
            return
        self._of_earlier_calls.append((self._streams.event(), self._of_this_call))
        self._of_this_call = []
        while len(self._of_earlier_calls) > (_CALLS_IN_DOUBT if self._streams.exist else 0):
            answered, questions = self._of_earlier_calls.popleft()
            if answered is not None:
                answered.synchronize()
            for question in questions:
                _read_answer(question)


@outside_modes
def _read_answer(question: _Question) -> None:
    if readback.to_python(question.differs):
        question.known.pop(question.place, None)  # The next call compares it with every weight again.
    elif (cast := question.cast()) is not None:
        cast.original = None


@outside_modes
def _differs(cast: Tensor, weight: ShardedParam) -> Tensor:
    stored = cast.as_strided((weight.size,), (1,), 0)
    return bits.differ(stored, weight.parameter.view(-1).to(cast.dtype))


def _leaf_behind(node: Node) -> Tensor | None:
    """The tensor at the end of a short chain of one-input nodes."""
    for _ in range(_MOST_NODES_IN_A_CAST):
        if node is None or len(node.next_functions) != 1:
            break
        node = node.next_functions[0][0]
    return graph.leaf_of(node)
