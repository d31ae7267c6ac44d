"""Reports each read of a parameter, so that a module can use weights that are not its own."""

import itertools
import operator
from collections import OrderedDict
from contextlib import ExitStack
from typing import Any

import torch
from deepspeed.runtime.zero.parameter_offload import ZeROOrderedDict
from torch import nn
from torch.compiler import is_dynamo_compiling

from zero3_ckpt._deepspeed import engines, user_gathers
from zero3_ckpt._weights import NOT_AVAILABLE, RECORD, is_sharded, weight_of

_children_of, _values_of = operator.attrgetter("_modules"), operator.methodcaller("values")
_changes = itertools.count(1)
_item_of = OrderedDict.__getitem__


class Table(ZeROOrderedDict):
    """A module's `_parameters`. Whichever engine is running hears of each read.

    A read by a background thread is left alone. `_readers.py` says why.
    """

    generation = 0  # This changes whenever any table does.

    def __getitem__(self, key: str) -> Any:
        parameter: Any = _item_of(self, key)
        if is_dynamo_compiling():
            if getattr(parameter, "ds_status", None) is NOT_AVAILABLE:
                _read_outside_the_compiler(self, key)
            return parameter
        if parameter is not None and RECORD in parameter.__dict__:
            weight = parameter.__dict__[RECORD]
            for runtime in weight.runtimes[::-1]:
                for call in runtime.running[-1:]:
                    needs_gather = weight not in call.readable or parameter.ds_status is NOT_AVAILABLE
                    if needs_gather and runtime.readers.include_this_thread():
                        runtime.read(weight)
                    return parameter
        return super().__getitem__(key) if self._in_forward else parameter

    def __setitem__(self, key: str, value: Any) -> None:
        forget_units()
        super().__setitem__(key, value)

    def __delitem__(self, key: str) -> None:
        forget_units()
        super().__delitem__(key)

    def items(self) -> Any:
        # Code that loops over parameters() gathers only what is NOT_AVAILABLE, and would read this as empty.
        for parameter in () if is_dynamo_compiling() else self.values():
            weight = None if parameter is None else parameter.__dict__.get(RECORD)
            if weight is not None and (in_flight := weight.gather) is not None:
                gatherer, gather = in_flight
                if gatherer.was_started_by_this_thread(gather):
                    gatherer.wait([weight])
        return super().items()


_read_outside_the_compiler = torch.compiler.disable(Table.__getitem__)


def forget_units() -> None:
    Table.generation = next(_changes)


def own_parameters(module: nn.Module) -> list[Any]:
    return [parameter for parameter in module._parameters.values() if parameter is not None]


class Tables:
    """Keeps a `Table` on every module of a runtime's model, including those that are attached to it later.

    A late module gets no hooks. As on stock, its weights are held by the call that reads them.
    """

    def __init__(self, undo: ExitStack, runtime: Any) -> None:
        self._runtime, self._undo = runtime, undo.enter_context(ExitStack())
        self._modules: dict[nn.Module, None] = {}
        self._undo.callback(self._restore)
        for weight in runtime.weights:
            user_gathers.adopt(self._undo, weight, runtime)
        self._install(list(runtime.model.modules()))

    def refresh(self) -> None:
        """Call this before each forward. It runs no Python code for each module unless the model has changed."""
        if self._generation != Table.generation or self._children != self._list_children():
            self._install([module for module in self._runtime.model.modules() if not engines.has_stock_hooks(module)])

    def _list_children(self) -> list[Any]:
        return list(itertools.chain.from_iterable(map(_values_of, map(_children_of, self._modules))))

    def _install(self, modules: list[nn.Module]) -> None:
        self._modules = dict.fromkeys(modules)
        for module in modules:
            table = module._parameters
            if type(table) is ZeROOrderedDict:
                table.__class__ = Table
            elif type(table) in (dict, OrderedDict):
                vars(module)["_parameters"] = Table(module, table)
            for weight in map(weight_of, filter(is_sharded, own_parameters(module))):
                if self._runtime not in weight.runtimes:
                    user_gathers.adopt(self._undo, weight, self._runtime, is_late=True)
        self._generation, self._children = Table.generation, self._list_children()

    def _restore(self) -> None:
        for module in self._modules:
            is_in_use = any(weight_of(p).runtimes for p in own_parameters(module) if is_sharded(p))
            if type(module._parameters) is Table and not is_in_use:
                module._parameters.__class__ = ZeROOrderedDict
