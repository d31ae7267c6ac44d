"""Reads autograd's graph."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

from torch import Tensor, nn

from zero3_ckpt._internals import autograd
from zero3_ckpt._internals.autograd import Node

Sums = dict[nn.Parameter, Tensor | None]


def entries(tensors: Iterable[Tensor | None], start: int) -> list[Node]:
    """The nodes, numbered `start` or higher, through which a gradient for these tensors enters."""
    nodes: dict[Node, None] = {}
    for tensor in tensors:
        if tensor is not None and tensor.requires_grad:
            # Changing a view in place drops its node, and sends the gradient straight to its base's.
            base = autograd.base_of(tensor)
            for node in (tensor.grad_fn, None if base is None else base.grad_fn):
                if node is not None and autograd.number(node) >= start:
                    nodes[node] = None
    return list(nodes)


def walk(start: int, end: int, seen: set[int]) -> Iterator[Node]:
    """The running node and those that follow it, as long as their numbers are in range and not yet `seen`."""
    stack = [autograd.current_node()]
    while stack:
        node = stack.pop()
        if node is not None and start <= (number := autograd.number(node)) < end and number not in seen:
            seen.add(number)
            yield node
            stack.extend(child for child, _ in node.next_functions)


def divert(node: Node, sums: Sums) -> list[Any]:
    """Has the node add its gradients for these parameters to `sums`, in place of passing them on. Returns handles."""
    edges = [
        (index, child.variable)
        for index, (child, _) in enumerate(node.next_functions)
        if child is not None and autograd.number(child) == autograd.ACCUMULATOR_NUMBER and child.variable in sums
    ]
    return [node.register_hook(partial(_take, sums, edges))] if edges else []


def _take(sums: Sums, edges: list[tuple[int, Any]], gradients: tuple[Tensor | None, ...], _: Any) -> Any:
    left = list(gradients)
    for index, parameter in edges:
        if (gradient := left[index]) is not None:
            earlier = sums[parameter]
            sums[parameter] = gradient if earlier is None else earlier + gradient
            left[index] = None
    return tuple(left)
