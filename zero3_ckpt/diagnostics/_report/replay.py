"""Works out which weights a recorded step acquires and reduces on a patched engine. It needs no torch."""

from dataclasses import dataclass, field

from zero3_ckpt._core.gathers.record import BACKWARD, RETURN, Pass, Use
from zero3_ckpt._core.gradients.pending import PendingReductions
from zero3_ckpt._core.sized import size_of
from zero3_ckpt._core.sizes import Sizes
from zero3_ckpt._errors import Zero3CkptError
from zero3_ckpt.diagnostics._report.measurements import BUCKET, LIVE, PERSISTENCE, PREFETCH, REUSE, Settings
from zero3_ckpt.diagnostics._report.order import Action, Order, SavedPass


@dataclass(eq=False)
class RecordedWeight:
    """Stands in for a `ShardedParam` in the training path's own plans."""

    index: int
    size: int
    bytes_each: int
    gradient_bytes_each: int
    is_persistent: bool
    parameter = None

    @property
    def trained_by(self) -> tuple[str, ...]:
        return ("the optimizer",) if self.gradient_bytes_each else ()


@dataclass
class _OpenScope:
    """A call or a checkpoint that a pass is inside of."""

    action: Action
    is_in_block: bool  # It is a block or a part of one, so the calls inside it gather nothing.
    weights: list[RecordedWeight] = field(default_factory=list)


class ReplayedPass:
    """One forward or backward under given settings. `Replay` makes it."""

    def __init__(self, saved: SavedPass, replay: "Replay") -> None:
        self._replay = replay
        self._stack: list[_OpenScope] = []
        self._uses: list[Use[RecordedWeight]] = []
        self._pending = PendingReductions(replay.trained, replay.sizes)
        self.held_before: list[set[RecordedWeight]] = []  # For each use, what open calls hold already.
        self.reduced: list[RecordedWeight] = []  # A weight is listed once for each of its reductions.
        self.backward_calls: list[int] = []  # The indices of their modules.
        for depth, action, module in saved["events"]:
            self._close_down_to(depth)
            if depth == 0 and self._uses and not saved["is_backward"]:
                self._acquire(RETURN)
            self._open(Action(action), module)
        self._close_down_to(0)
        self._acquire(RETURN)
        if saved["is_backward"]:
            self._pending.leave_for_the_end(replay.reduced_last)
            self.reduced += self._pending.backward_ended()
        kind = BACKWARD if saved["is_backward"] else replay.kinds[saved["events"][0][-1]]
        self.record = Pass(kind, tuple(self._uses), replay.sizes.gather_bucket)
        # For each bucket, what open calls hold at its first use.
        self.held_by_bucket: list[set[RecordedWeight]] = [set() for _ in self.record.buckets]
        for held, index in reversed(list(zip(self.held_before, self.record.bucket_indices, strict=True))):
            self.held_by_bucket[index] = held

    def _open(self, action: Action, module: int) -> None:
        stack = self._stack
        scope = _OpenScope(action, is_in_block=bool(stack) and stack[-1].is_in_block)
        if action is not Action.CHECKPOINT and not scope.is_in_block:
            weights, scope.is_in_block = self._replay.group_of(module)
            if use := tuple(weight for weight in weights if not weight.is_persistent):
                self._acquire(use)
            holder = scope
            if action is Action.RECOMPUTATION:
                holder = [outer for outer in stack if outer.action is Action.CHECKPOINT][-1]
            holder.weights += weights
            if action is Action.BACKWARD and weights:
                self.backward_calls.append(module)
                self.reduced += self._pending.call_opening(weights)
        stack.append(scope)

    def _acquire(self, use: Use[RecordedWeight]) -> None:
        self._uses.append(use)
        self.held_before.append({w for scope in self._stack for w in scope.weights if not w.is_persistent})

    def _close_down_to(self, depth: int) -> None:
        while len(self._stack) > depth:
            scope = self._stack.pop()
            if scope.action is Action.BACKWARD and scope.weights:
                trained = [w for w in scope.weights if w.trained_by and w not in self._replay.reduced_last]
                self._pending.call_closed(scope.weights, trained)

    def most_needed_bytes(self) -> int:
        """The most that is gathered with prefetch on, whatever the limits: what calls hold, a bucket and the next."""
        buckets = self.record.buckets
        most = 0
        for held, index in zip(self.held_before, self.record.bucket_indices, strict=True):
            needed = held.union(*(bucket.weights for bucket in buckets[index : index + 2]))
            most = max(most, sum(weight.size * weight.bytes_each for weight in needed))
        return most


class Replay:
    """Owns the weights and passes of one recorded step under given settings. The advice and `_traffic` read it."""

    def __init__(self, order: Order, settings: Settings) -> None:
        self._modules = order["modules"]
        self.kinds = [object() for _ in self._modules]  # Each stands for a module that a forward may start with.
        self._largest_block = settings[LIVE] if settings[PREFETCH] else 0
        self.sizes = Sizes.choose(
            order["layer_size"], settings[PREFETCH], settings[LIVE], settings[REUSE], settings.get(BUCKET, 0)
        )
        self.weights = [
            RecordedWeight(
                index,
                saved["elements"],
                saved["bytes_each"],
                saved["gradient_bytes_each"],
                is_persistent=saved["elements"] <= settings[PERSISTENCE],
            )
            for index, saved in enumerate(order["weights"])
        ]
        self.trained = [weight for weight in self.weights if weight.trained_by]
        try:
            self.reduced_last = self._persistent_outside_blocks()
            self.distinct_passes = [ReplayedPass(saved, self) for saved in order["distinct_passes"]]
            self.passes = [self.distinct_passes[index] for index in order["passes"]]
        except (IndexError, ValueError):
            raise Zero3CkptError(
                "This report is damaged: its order of calls is invalid. Watch the job again."
            ) from None

    def group_of(self, module: int) -> tuple[list[RecordedWeight], bool]:
        """The weights that a call of the module holds, and whether the module is a block."""
        saved = self._modules[module]
        as_block = [self.weights[index] for index in saved["as_block"]]
        own = [self.weights[index] for index in saved["own"]]
        if as_block and size_of(as_block) <= self._largest_block:
            return list(dict.fromkeys([*as_block, *own])), True
        return own, False

    def ends_in_one_simple_backward(self) -> bool:
        """Whether the step has a single backward, which comes last and passes through each module once."""
        calls = [one_pass.backward_calls for one_pass in self.passes]
        return bool(calls and calls[-1]) and not any(calls[:-1]) and len(set(calls[-1])) == len(calls[-1])

    def _persistent_outside_blocks(self) -> set[RecordedWeight]:
        """These are reduced once, when backward ends."""
        found = {weight for weight in self.trained if weight.is_persistent}
        for weights, is_block in map(self.group_of, range(len(self._modules))):
            if is_block and not all(weight.is_persistent for weight in weights):
                found.difference_update(weights)
        return found
