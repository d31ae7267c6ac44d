"""Receives gradients from autograd, and has them reduced as backward leaves the calls that made them.

A gradient arrives in one of two ways.
- If one call uses the weight, autograd puts the gradient into `.grad`.
- If several calls use it, autograd would hold their sum at full size until the earliest of them. So hooks on each
  call's nodes take that call's *partial gradient* off the graph, and hand it to the `Reducer`.

Either way, the reduction becomes pending when the call closes. See [Note: when gradients are reduced].
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import Tensor
from torch.utils.hooks import RemovableHandle

from zero3_ckpt._compat import releases, torch_internals
from zero3_ckpt._compat.torch_internals import AccumulateGrad, Node
from zero3_ckpt._core.collectives import Collectives
from zero3_ckpt._core.gradients.pending import PendingReductions
from zero3_ckpt._core.gradients.reducer import Reducer, zeros_for
from zero3_ckpt._core.gradients.step_state import Contents, Event, Phase, StepState
from zero3_ckpt._core.param import AVAILABLE, ShardedParam
from zero3_ckpt._core.sizes import Sizes
from zero3_ckpt._errors import Zero3CkptError

_OWN_HOOKS = 2  # Each engine that trains a parameter puts this many gradient hooks on it.
Gradients = tuple[Tensor | None, ...]


class GradSync:
    """Follows one optimizer's gradients through a backward. `BackwardCalls` tells it when calls open and close."""

    def __init__(
        self,
        undo: ExitStack,
        reducer: Reducer,
        collectives: Collectives,
        sizes: Sizes,
        in_blocks: Collection[ShardedParam],
        eager_reduce: bool,
    ) -> None:
        """Without `eager_reduce`, a shared weight is reduced only once, when the last of its calls has closed."""
        self.state = StepState()
        self.reducer = reducer
        self.trained = list(reducer.dtypes)
        self._collectives = collectives
        self._streams = collectives.gatherer.streams
        self._pending = PendingReductions(self.trained, sizes)
        self._reduced_last = _small_and_persistent(self.trained, in_blocks, sizes.reduced_last)
        self.reduced_by_call = set(self.trained) - self._reduced_last
        self.waits_for_last_call = not eager_reduce or releases.needs_whole_gradients(reducer.optimizer)
        self._calls_left: Counter[ShardedParam] = Counter()  # These are counted only if it waits for the last call.
        # The calls of each weight that wait for the next backward. Ranks may differ in this.
        self.call_counts: Counter[ShardedParam] = Counter()
        for weight in self.trained:
            weight.trained_by[self.state] = reducer.optimizer
            undo.callback(weight.trained_by.pop, self.state)
            undo.enter_context(weight.parameter.register_post_accumulate_grad_hook(partial(self.arrived, weight)))

    # Forward

    def call_began(self, weights: Sequence[ShardedParam]) -> None:
        """Hears of a call that may have a backward, unless it is a recomputation."""
        if self.waits_for_last_call:
            self._calls_left.update(weights)

    def call_returned(self, weights: Sequence[ShardedParam]) -> list[ShardedParam]:
        """Counts a call that backward can reach, and returns those of its weights that are reduced when it closes."""
        trained = [weight for weight in weights if weight in self.reduced_by_call and weight.parameter.requires_grad]
        self.call_counts.update(trained)
        return trained

    def forget_calls(self) -> None:
        """The calls so far keep the old counts, since `retain_graph` may bring them another backward."""
        self.call_counts = Counter()

    # Calls in backward

    def call_opening(self, weights: Sequence[ShardedParam]) -> None:
        may_reduce = not releases.is_coalescing(self.reducer.optimizer)
        self._reduce(self._pending.call_opening(weights, may_reduce))

    def region_opening(self, last_use: Sequence[ShardedParam]) -> None:
        """A checkpoint's last call is about to open, so its weights wait for that."""
        self.call_opening(last_use)
        self._pending.call_closed(last_use, ())

    def call_closed(self, weights: Sequence[ShardedParam], trained: Sequence[ShardedParam]) -> None:
        if trained:
            self.state.apply(Event.REDUCTION_NEEDED)
        if self.waits_for_last_call:
            self._calls_left.subtract(trained)
            self._pending.leave_for_the_end(weight for weight in trained if self._calls_left[weight] > 0)
            trained = [weight for weight in trained if self._calls_left[weight] <= 0]
        for observer in self._collectives.observers:
            observer.gradients_pending(trained)
        self._pending.call_closed(weights, trained)

    def claims(self, weight: ShardedParam) -> bool:
        """Whether its gradient is this engine's. Of several that train it, the one whose backward is running wins."""
        if len(weight.trained_by) > 1 and max(reversed(weight.trained_by), key=_urgency) is not self.state:
            return False
        return weight.parameter.requires_grad  # Autograd gives no gradient to one that was frozen after its forward.

    # Partial gradients

    def shared_among(self, weights: Iterable[ShardedParam], counts: Counter[ShardedParam]) -> dict[int, ShardedParam]:
        """Those whose partial gradients are to be taken off the graph, by the ids of their parameters.

        A user's hook has to see the whole gradient. A rank with such a hook sends zeros until the weight's last call.
        """
        if self.waits_for_last_call:
            return {}
        return {
            id(weight.parameter): weight
            for weight in weights
            if counts[weight] > 1
            and torch_internals.gradient_hook_count(weight.parameter) <= _OWN_HOOKS * len(weight.trained_by)
        }

    def take_partial_gradients(self, nodes: Iterable[Node], shared: dict[int, ShardedParam]) -> list[RemovableHandle]:
        """Has the nodes hand over their gradients for these weights, in place of passing them on."""
        edges_of: dict[Node, list[tuple[int, ShardedParam]]] = defaultdict(list)
        for node in nodes:
            for index, (child, _) in enumerate(node.next_functions):
                if type(child) is not AccumulateGrad or id(child.variable) not in shared:
                    continue
                # A hook on the weight's AccumulateGrad node has to see the whole gradient too.
                if not torch_internals.has_node_hooks(child):
                    edges_of[node].append((index, shared[id(child.variable)]))
        return [node.register_hook(partial(self._node_ran, edges)) for node, edges in edges_of.items()]

    @torch_internals.never_compile
    def _node_ran(self, edges: list[tuple[int, ShardedParam]], computed: Gradients, incoming: Gradients) -> Gradients:
        if self.state.contents is not Contents.UNFINISHED:
            self.state.apply(Event.REDUCTION_NEEDED)
        passed_on = list(computed)
        # A node such as an addition passes its gradient on as it is, and a later kernel may overwrite that.
        in_use = [
            gradient.untyped_storage() for gradient in incoming if gradient is not None and not gradient.is_sparse
        ]
        for index, weight in edges:
            if (gradient := passed_on[index]) is not None:
                self.reducer.add_partial(weight, gradient.clone() if gradient.untyped_storage() in in_use else gradient)
                passed_on[index] = None
        return tuple(passed_on)

    # Gradients that go through `.grad`

    def accepts(self, weight: ShardedParam, gradient: Tensor) -> bool:
        """Whether a gradient that is about to be accumulated is for this engine's optimizer."""
        if not self.claims(weight) or torch_internals.in_autograd_grad():
            return False
        if gradient.shape != weight.parameter.ds_shape:
            raise Zero3CkptError(
                f"The loss uses {weight.name} where ZeRO-3 had not gathered it, through code that bypasses torch's "
                "operators, such as a custom autograd function. Pass `weight.clone()` to that code, or run it in a "
                "forward."
            )
        return True

    def arriving(self, weight: ShardedParam, gradient: Tensor) -> Tensor | None:
        """Prepares `.grad` for an accepted gradient. Returns a copy if autograd is to use that in its place."""
        parameter = weight.parameter
        self.reducer.observer.arriving(weight)
        if parameter.grad is not None:
            self._streams.wait_for_gradients([parameter.grad])
        elif parameter.ds_status is not AVAILABLE:
            # No open call holds it. Autograd would shape the gradient like the empty parameter, unless it can add.
            weight.set_grad(zeros_for(weight))
        elif torch_internals.is_view_of_a_live_tensor(gradient):
            # It would wait in `.grad` while it is an activation's gradient too, which fused kernels overwrite.
            return gradient.clone()
        return None

    @torch_internals.never_compile
    def arrived(self, weight: ShardedParam, parameter: Any) -> None:
        """Autograd calls this after it has written `.grad`."""
        if parameter.grad is None or not self.claims(weight):
            return
        self._streams.gradient_written()
        if self.state.contents is not Contents.UNFINISHED:
            self.state.apply(Event.REDUCTION_NEEDED)
        if weight in self._reduced_last or (self.waits_for_last_call and self._calls_left[weight] > 0):
            self._pending.leave_for_the_end([weight])
        else:
            self._pending.gradient_arrived(weight)

    # The end of backward

    def reduce_the_rest(self) -> None:
        self._pending.leave_for_the_end(self._reduced_last)
        self._reduce(self._pending.backward_ended())
        self._calls_left.clear()

    def drop_unreduced(self) -> None:
        self._pending.reset()
        self.reducer.drop()
        self._calls_left.clear()

    def _reduce(self, weights: list[ShardedParam]) -> None:
        if weights:
            self._collectives.reduce(weights)


def _small_and_persistent(
    weights: Iterable[ShardedParam], in_blocks: Collection[ShardedParam], room: int
) -> set[ShardedParam]:
    """Persistent weights outside blocks are reduced when backward ends, so that their calls cost almost nothing."""
    chosen = set()
    for weight in weights:
        if weight.parameter.ds_persist and weight not in in_blocks and weight.size <= room:
            chosen.add(weight)
            room -= weight.size
    return chosen


def _urgency(state: StepState) -> tuple[bool, bool]:
    return state.phase is Phase.MANAGED, state.phase is not Phase.IDLE
