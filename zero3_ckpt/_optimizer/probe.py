"""Finds the cheapest placement under which an optimizer computes what it does on whole tensors.

It trains copies of the optimizer on small stand-ins for its parameters: once plainly, and then as each rank of a small
job would. A placement is exact if the ranks reach the plain weights, and agree on all that belongs to no parameter.
Shards also need a step that `elementwise.py` finds nothing in, and owners one in which no tensor affects another.
"""

import math
import random
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, redirect_stdout
from dataclasses import dataclass
from functools import partial
from io import StringIO
from typing import Any

import numpy
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode

from zero3_ckpt._compat import engines, torch_internals
from zero3_ckpt._core.placement import Placement
from zero3_ckpt._optimizer import records
from zero3_ckpt._optimizer.copies import copy_optimizer
from zero3_ckpt._optimizer.elementwise import noting_whole_uses
from zero3_ckpt._optimizer.members import State, disown, is_elementwise, is_scalar, optimizers_in, tables_of
from zero3_ckpt._optimizer.state_views import is_whole

# The size of the gradients in each step, which reach any threshold for clipping. Lookahead acts every fifth or sixth.
_GRADIENT_SCALES = (1, 1, 0.01, 30, 1, 1, 1, 0.001, 1, 30, 1, 1)
_IDLE_STEPS = (0, 4, 5)  # The last stand-in has no gradient in these.
_MOST_ELEMENTS = 2**14  # 8-bit optimizers leave tensors of fewer than 4,096 elements alone.
_FEW_ELEMENTS = 64
_MOST_SAMPLES = 16
_LEAST_RATE = 0.01  # The user's may still be zero, at the start of a warm-up.
# Layer-wise decay makes many groups that differ only in these. They are of one kind.
_NOT_OPTIONS = ("params", "param_names", "lr", "initial_lr")

Part = Callable[[int, Tensor], Tensor | None]  # What one rank holds of the stand-in with this index, if anything.


@dataclass(frozen=True)
class Finding:
    """The placement, and why the cheaper ones will not do."""

    placement: Placement
    reason: str
    state_bytes_each: float = 8  # For each element of a parameter.


@dataclass
class _Result:
    """How one rank has ended."""

    values: list[Tensor]
    states: list[list[State]]  # For each stand-in, those in all tables.
    shared: Any
    whole_uses: list[str]


def probe(optimizer: Optimizer, trained: list[Any], device: torch.device) -> Finding:
    """Neither the optimizer nor the program's random numbers are touched."""
    with _apart_from_the_program(device):
        sample = _sample_of(optimizer, set(trained))
        deep = _Trial(optimizer, trained, sample, _MOST_ELEMENTS, device, _GRADIENT_SCALES)
        # An optimizer may keep a list of the parameters that it treats apart, or work on pairs of them.
        everyone = [parameter for parameter in trained if _shape_of(parameter).numel()]
        wide = _Trial(optimizer, trained, everyone, _FEW_ELEMENTS, device, _GRADIENT_SCALES[:2], raises_decay=True)
        try:
            plain = {trial: trial.run(lambda index, whole: whole, is_watched=True) for trial in (deep, wide)}
        except Exception as error:
            return Finding(Placement.REPLICAS, f"a copy of it could not be tried ({type(error).__name__}: {error})")
        if all(map(torch.equal, plain[deep].values, deep.first_values)):
            return Finding(Placement.REPLICAS, "a copy of it changed no weight")
        tensors = [value for value in _pytree.tree_leaves(plain[deep].states) if isinstance(value, Tensor)]
        bytes_each = sum(tensor.nbytes for tensor in tensors) / sum(values.numel() for values in plain[deep].values)
        if all(_succeeds(trial.is_exact_on_shards, result) for trial, result in plain.items()):
            return Finding(Placement.SHARDS, "it treats each element alone", bytes_each)
        if hasattr(optimizer, "eval"):
            return Finding(Placement.REPLICAS, "it needs whole tensors, also between steps", bytes_each)
        if all(_succeeds(trial.is_exact_on_owners, result) for trial, result in plain.items()):
            return Finding(Placement.OWNERS, "it needs whole tensors", bytes_each)
        return Finding(Placement.REPLICAS, "it looks at several parameters together", bytes_each)


def _succeeds(check: Callable[[_Result], bool], plain: _Result) -> bool:
    try:
        return check(plain)
    except Exception:
        return False


class _Trial:
    """Takes a step for each of `scales`, with gradients for the `sample` of one optimizer's parameters."""

    def __init__(
        self,
        optimizer: Optimizer,
        trained: list[Any],
        sample: list[Any],
        most_elements: int,
        device: torch.device,
        scales: Sequence[float],
        raises_decay: bool = False,
    ) -> None:
        self._optimizer = optimizer
        self._device = device
        self._sample = sample
        sampled = set(sample)
        self._others = [parameter for parameter in trained if parameter not in sampled]
        self._scales = scales
        self._raises_decay = raises_decay
        self.first_values = []
        for index, parameter in enumerate(sample):
            scale = 0.02 if index % 2 else 1  # Rounding would hide a small step of large weights.
            self.first_values.append(scale * self._random(index, _small_shape(parameter, most_elements)))

    def is_exact_on_shards(self, plain: _Result) -> bool:
        if plain.whole_uses:
            return False
        for rank in range(2):

            def shard(index: int, whole: Tensor, rank: int = rank) -> Tensor:
                return whole.reshape(-1).tensor_split(2)[rank] if whole.numel() > 1 else whole.reshape(-1)

            found = self.run(shard)
            lengths = [len(values) for values in found.values]
            for length, by_table in zip(lengths, found.states, strict=True):
                values = [value for state in by_table for value in state.values()]
                if not all(is_scalar(value) or is_elementwise(value, length) for value in values):
                    return False
            if not self._agree(found, plain, shard):
                return False
        return True

    def is_exact_on_owners(self, plain: _Result) -> bool:
        """The third rank owns nothing."""
        for rank in range(3):

            def owned(index: int, whole: Tensor, rank: int = rank) -> Tensor | None:
                return whole if index % 2 == rank else None

            if not self._agree(self.run(owned), plain, owned):
                return False
        return all(self._ignores_the_others(plain, rank) for rank in range(2))

    def _ignores_the_others(self, plain: _Result, rank: int) -> bool:
        """The shapes stay the same, so even an effect that is as small as rounding shows."""
        found = self.run(lambda index, whole: whole if index % 2 == rank else 30 * whole)
        return all(map(torch.equal, found.values[rank::2], plain.values[rank::2]))

    def run(self, part: Part, is_watched: bool = False) -> _Result:
        whole_uses: list[str] = []
        optimizer, stand_ins = self._copy()
        sample = [stand_ins[parameter] for parameter in self._sample]
        others = [stand_ins[parameter] for parameter in self._others]
        for index, stand_in in enumerate(sample + others):
            _place(stand_in, optimizer, partial(part, index))
        for step, scale in enumerate(self._scales):
            for index, stand_in in enumerate(sample):
                shape = self.first_values[index].shape
                # Optimizers that estimate their own rate need gradients that agree from step to step.
                whole = (
                    scale * (1 + index % 16) * (self._random(100 + index, shape) + self._random(200 + step, shape) / 2)
                )
                is_idle = step in _IDLE_STEPS and 0 < index == len(sample) - 1
                stand_in.grad = None if is_idle else part(index, whole)
            with noting_whole_uses(whole_uses) if is_watched else nullcontext():
                optimizer.step()
        with records.without_states(optimizer) as tables:
            states = [[table.get(stand_in, {}) for table in tables] for stand_in in sample]
            return _Result([stand_in.detach() for stand_in in sample], states, _shared_part(optimizer), whole_uses)

    def _agree(self, found: _Result, plain: _Result, part: Part) -> bool:
        for index, (first, last) in enumerate(zip(self.first_values, plain.values, strict=True)):
            if (expected := part(index, last)) is not None:
                allowed = 1e-6 * first.abs().max() + 1e-5 * (last - first).abs().max()
                if not (found.values[index] - expected).abs().max() <= allowed:
                    return False
        return found.shared == plain.shared

    def _copy(self) -> tuple[Optimizer, dict[Any, nn.Parameter]]:
        replacements: dict[int, Any] = {}
        first_values = dict(zip(self._sample, self.first_values, strict=True))
        stand_ins = {}
        for parameter in [parameter for group in self._optimizer.param_groups for parameter in group["params"]]:
            if (values := first_values.get(parameter)) is None:
                values = torch.ones(_small_shape(parameter, _FEW_ELEMENTS), dtype=torch.float32, device=self._device)
            stand_in = stand_ins[parameter] = replacements[id(parameter)] = nn.Parameter(
                values.clone(), parameter.requires_grad
            )
            vars(stand_in).update({k: v for k, v in vars(parameter).items() if not engines.is_added_by_zero(k)})
            for table in tables_of(self._optimizer):
                for name, value in table.get(parameter, {}).items():
                    if is_whole(name, value, _shape_of(parameter)):
                        replacements[id(value)] = (
                            values.abs() if value.is_floating_point() else values.bool().to(value.dtype)
                        )
        optimizer = copy_optimizer(self._optimizer, replacements)
        for group in optimizer.param_groups:
            if group.get("lr") is not None:
                rate = max(float(group.get("initial_lr", group["lr"])), _LEAST_RATE)
                group["lr"] = torch.full_like(group["lr"], rate) if isinstance(group["lr"], Tensor) else rate
            if self._raises_decay and group.get("weight_decay") == 0:  # A schedule may, and LARS adapts only then.
                group["weight_decay"] = _LEAST_RATE
        if hasattr(optimizer, "train"):
            optimizer.train()
        return optimizer, stand_ins

    def _random(self, seed: int, shape: torch.Size) -> Tensor:
        generator = torch.Generator().manual_seed(seed)
        return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu").to(self._device)


def _place(stand_in: nn.Parameter, optimizer: Optimizer, part: Callable[[Tensor], Tensor | None]) -> None:
    """Does to a stand-in, and to the state that the constructor has made for it, what an engine would do."""
    own = part(stand_in.detach())
    for table in tables_of(optimizer):
        if own is None:
            disown(table, stand_in)
        for name, value in (state := table.get(stand_in, {})).items():
            if is_whole(name, value, stand_in.shape):
                state[name] = part(value)
    torch_internals.set_data(stand_in, stand_in.new_empty(0) if own is None else own.clone())


def _sample_of(optimizer: Optimizer, trained: set[Any]) -> list[Any]:
    """The largest of each kind, and one of middling size. The largest may be an embedding, which is treated apart."""
    kinds = defaultdict(list)
    tables = tables_of(optimizer)
    for group in optimizer.param_groups:
        options = repr({key: value for key, value in group.items() if key not in _NOT_OPTIONS})
        for parameter in group["params"]:
            if parameter in trained and _shape_of(parameter).numel():
                states = [table.get(parameter, {}) for table in tables]
                flags = tuple(value for state in states for value in state.values() if isinstance(value, bool | str))
                kinds[options, flags, len(_shape_of(parameter))].append(parameter)
    by_size = [sorted(alike, key=lambda parameter: -_shape_of(parameter).numel()) for alike in kinds.values()]
    seconds = [alike[len(alike) // 2] for alike in by_size if len(alike) > 1]
    return [alike[0] for alike in by_size] + seconds[: max(1, _MOST_SAMPLES - len(by_size))]


def _shape_of(parameter: Any) -> torch.Size:
    return parameter.ds_shape if hasattr(parameter, "ds_shape") else parameter.shape


def _small_shape(parameter: Any, most_elements: int) -> torch.Size:
    shape = list(_shape_of(parameter))
    while math.prod(shape) > most_elements:
        shape[shape.index(max(shape))] //= 2
    return torch.Size(shape)


def _shared_part(optimizer: Optimizer) -> str:
    """Call this while the parameters' states are out of their tables."""
    try:
        shared = optimizer.state_dict()
    except Exception:
        shared = {"groups": [{**group, "params": None} for group in optimizer.param_groups]}  # It cannot be saved.
    attributes = _pytree.tree_leaves([vars(inner) for inner in optimizers_in(optimizer)])
    numbers = [value for value in attributes if type(value) in (Tensor, int, float)]
    return repr(_pytree.tree_map_only(Tensor, Tensor.tolist, (shared, numbers)))


class _WithoutCollectives(TorchDispatchMode):
    """A trial that raised on one rank would leave the others waiting in the optimizer's own collective."""

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "c10d" in operator.namespace:
            raise RuntimeError("it uses collectives")
        return operator(*args, **(kwargs or {}))


@contextmanager
def _apart_from_the_program(device: torch.device) -> Iterator[None]:
    with ExitStack() as undo:
        undo.enter_context(torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type))
        undo.callback(random.setstate, random.getstate())
        undo.callback(numpy.random.set_state, numpy.random.get_state())
        undo.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        undo.enter_context(redirect_stdout(StringIO()))
        undo.enter_context(torch.compiler.set_stance("force_eager"))
        undo.enter_context(_WithoutCollectives())
        yield
