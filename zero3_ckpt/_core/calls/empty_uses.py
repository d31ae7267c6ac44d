"""Explains a backward that failed because the loss used a parameter while it was empty."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from zero3_ckpt._compat import torch_internals
from zero3_ckpt._core.calls import graph
from zero3_ckpt._core.param import ShardedParam
from zero3_ckpt._errors import ungathered_use

# How torch words a mismatch between an empty tensor and a gathered one.
_SYMPTOMS = ("[0]", "(0)")


def explain(loss: Any, error: RuntimeError, weights: Iterable[ShardedParam]) -> None:
    """Raises an error that names the weights, if the failure is of that kind."""
    if not isinstance(loss, Tensor) or not any(symptom in str(error) for symptom in _SYMPTOMS):
        return
    names = {id(weight.parameter): weight.name for weight in weights if not weight.parameter.ds_persist}
    suspects = {
        names[id(leaf)]: None
        for node in graph.walk([loss.grad_fn], 0, torch_internals.ACCUMULATE_GRAD, {})
        for child, _ in node.next_functions
        if id(leaf := graph.leaf_of(child)) in names and torch_internals.has_at_most_one_element(node)
    }
    if suspects:
        raise ungathered_use(list(suspects)) from error
