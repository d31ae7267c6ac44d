"""Copies an optimizer, with stand-ins in place of its parameters.

`deepcopy` would drop an optimizer's attributes, and its constructor may need more than its `defaults`.
"""

import io
import pickle
import threading
from collections import OrderedDict
from types import BuiltinFunctionType, CellType, FunctionType, GeneratorType, ModuleType
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from zero3_ckpt._optimizer.members import optimizers_in

# These cannot be copied, so the copy shares them.
_SHARED = (type, ModuleType, io.IOBase, dist.ProcessGroup, type(threading.Lock()), type(threading.RLock()))


def copy_optimizer(outermost: Optimizer, replacements: dict[int, Any]) -> Optimizer:
    """`replacements` has what the copy gets for some objects, by their `id`."""
    originals = optimizers_in(outermost)
    copies = [object.__new__(type(original)) for original in originals]
    replacements = replacements | dict(zip(map(id, originals), copies, strict=True))
    file = io.BytesIO()
    writer = _Writer(file, replacements)
    writer.dump([_attributes_of(original) for original in originals])
    file.seek(0)
    for new, attributes in zip(copies, _Reader(file, writer.set_aside).load(), strict=True):
        vars(new).update(attributes)
    return copies[0]


def _attributes_of(optimizer: Optimizer) -> dict[str, Any]:
    """A wrapper of a method, such as a scheduler's, would lead to the original. So might a hook."""
    attributes = {}
    for name, value in vars(optimizer).items():
        if not callable(getattr(type(optimizer), name, None)):
            attributes[name] = OrderedDict() if name.startswith("_optimizer_") and name.endswith("_hooks") else value
    return attributes


class _Writer(pickle.Pickler):
    """Sets aside what is replaced or shared."""

    def __init__(self, file: io.BytesIO, replacements: dict[int, Any]) -> None:
        super().__init__(file)
        self._replacements = replacements
        self.set_aside: list[Any] = []

    def persistent_id(self, value: Any) -> int | None:
        if isinstance(value, nn.Module):
            raise TypeError("it holds a module")
        if id(value) in self._replacements:
            self.set_aside.append(self._replacements[id(value)])
        elif type(value) is int and value in self._replacements:  # It knows a parameter by its `id`.
            self.set_aside.append(id(self._replacements[value]))
        elif isinstance(value, GeneratorType):
            self.set_aside.append(iter(()))  # The copy must not use up the original's.
        elif _only_asks_for_32_bits(value):
            self.set_aside.append(blank := object.__new__(type(value)))
            blank.initialize()
        elif isinstance(value, _SHARED) or _is_function_without_state(value):
            self.set_aside.append(value)
        else:
            return None
        return len(self.set_aside) - 1

    def reducer_override(self, value: Any) -> Any:
        """A closure gets copies of its variables, since it may change them, as a schedule that counts does."""
        if not isinstance(value, FunctionType):
            return NotImplemented

        self._replacements[id(value.__code__)] = value  # This has the parts that the copy shares.
        return _with_variables, (value.__code__, [cell.cell_contents for cell in value.__closure__ or ()])


def _only_asks_for_32_bits(value: Any) -> bool:
    """Whether it is bitsandbytes' table of options by module, as the Trainer fills it for each embedding."""
    if type(value).__name__ != "GlobalOptimManager" or value.uses_config_override:
        return False
    return all(options == {"optim_bits": 32} for _, _, options in value.module_weight_config_triple)


def _is_function_without_state(value: Any) -> bool:
    if isinstance(value, BuiltinFunctionType):  # Older releases of pybind11 make kernels that cannot be pickled.
        return type(value.__self__).__name__ == "PyCapsule"
    return isinstance(value, FunctionType) and not value.__closure__


def _with_variables(original: FunctionType, variables: list[Any]) -> FunctionType:
    cells = tuple(map(CellType, variables))
    function = FunctionType(original.__code__, original.__globals__, None, original.__defaults__, cells)
    function.__kwdefaults__ = original.__kwdefaults__
    return function


class _Reader(pickle.Unpickler):
    """Puts those back."""

    def __init__(self, file: io.BytesIO, set_aside: list[Any]) -> None:
        super().__init__(file)
        self._set_aside = set_aside

    def persistent_load(self, index: int) -> Any:
        return self._set_aside[index]
