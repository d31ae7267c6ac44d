"""Reports each read of a parameter, so that a module can use weights that are not its own."""

import operator
from collections import OrderedDict
from contextlib import ExitStack
from typing import Any

import torch
from deepspeed.runtime.zero.parameter_offload import ZeROOrderedDict
from torch import nn
from torch.compiler import is_dynamo_compiling

from zero3_ckpt._compat import engines, module_tree
from zero3_ckpt._compat.module_tree import own_parameters
from zero3_ckpt._core.param import NOT_AVAILABLE, is_sharded, weight_of
from zero3_ckpt._core.param_group import ParamGroups
from zero3_ckpt._core.state import ModelState
from zero3_ckpt._model import parameters
from zero3_ckpt._model.parameters import ATTACHMENT
from zero3_ckpt._model.scope import is_signal_handler
from zero3_ckpt._patches import patch_item

_plain_getitem = OrderedDict.__getitem__


class Table(ZeROOrderedDict):
    """A module's `_parameters`. Whichever model is running hears of each read.

    A read by a background thread or a signal handler is left to the guard. `readers.py` says why.
    """

    def __getitem__(self, key: str) -> Any:
        if is_dynamo_compiling():
            parameter: Any = super(ZeROOrderedDict, self).__getitem__(key)  # It cannot trace the quicker way below.
            if getattr(parameter, "ds_status", None) is NOT_AVAILABLE:
                _read_outside_the_compiler(self, key)
            return parameter
        parameter = _plain_getitem(self, key)
        attachment = getattr(parameter, ATTACHMENT, None)
        if attachment is not None:
            for state in attachment.states:
                if state.running:
                    weight = attachment.weight
                    is_at_hand = weight in state.running[-1].readable and parameter.ds_status is not NOT_AVAILABLE
                    if not is_at_hand and state.readers.include_this_thread() and not is_signal_handler():
                        state.read(weight)
                    return parameter
            for state in attachment.states:
                state.read_outside_a_call()
        return super().__getitem__(key) if self._in_forward else parameter

    def __setitem__(self, key: str, value: Any) -> None:
        ParamGroups.invalidate_all()
        super().__setitem__(key, value)

    def __delitem__(self, key: str) -> None:
        ParamGroups.invalidate_all()
        super().__delitem__(key)


_read_outside_the_compiler = torch.compiler.disable(Table.__getitem__)


class Tables:
    """Keeps a `Table` on every module of a model, including those that are attached to it later.

    A late module gets no hooks. As on stock, its weights are held by the call that reads them.
    """

    def __init__(self, undo: ExitStack, state: ModelState) -> None:
        self._state = state
        self._modules: list[nn.Module] = []
        self._undo = undo.enter_context(ExitStack())
        self._undo.callback(self._restore)
        for weight in state.weights:
            parameters.attach(self._undo, weight, state)
        self._install(list(module_tree.modules(state.model)))

    def refresh(self) -> None:
        """Call this before each forward. It runs no Python code for each module unless the model has changed."""
        if self._generation != ParamGroups.generation or self._children != self._tables_of_children():
            self._install(
                [module for module in module_tree.modules(self._state.model) if not engines.has_stock_hooks(module)]
            )

    def _tables_of_children(self) -> list[Any]:
        return list(map(operator.attrgetter("_modules"), self._modules))

    def _install(self, modules: list[nn.Module]) -> None:
        self._modules = modules
        for module in modules:
            table = module._parameters
            if type(table) is ZeROOrderedDict:
                patch_item(None, table, "ZeROOrderedDict.__class__", Table)
            elif type(table) in (dict, OrderedDict):
                patch_item(None, module, "module._parameters", Table(module, table))
            for parameter in filter(is_sharded, own_parameters(module)):
                if self._state not in parameters.states_of(parameter):
                    parameters.attach(self._undo, weight_of(parameter), self._state, is_late=True)
        self._generation = ParamGroups.generation
        self._children = [dict(table) for table in self._tables_of_children()]

    def _restore(self) -> None:
        """A table stays for as long as another patched model has one of its parameters."""
        for module in self._modules:
            if type(module._parameters) is Table and not any(map(parameters.states_of, own_parameters(module))):
                patch_item(None, module._parameters, "ZeROOrderedDict.__class__", ZeROOrderedDict)
