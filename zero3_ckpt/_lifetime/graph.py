"""Searches in autograd's graph."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

from torch import Tensor

from zero3_ckpt import _torch
from zero3_ckpt._lifetime.records import Shares
from zero3_ckpt._torch import Node
from zero3_ckpt._weights import Weight


def exits(tensors: Iterable[Tensor | None], start: int) -> list[Node]:
    """The nodes, numbered `start` or higher, at which gradients for these tensors arrive."""
    nodes: dict[Node, None] = {}
    for tensor in tensors:
        if tensor is None or not tensor.requires_grad:
            continue
        # Changing a view in place drops its node, and sends the gradient straight to the node of its base.
        base = _torch.base_of(tensor)
        for candidate in (tensor,) if base is tensor else (tensor, base):
            try:
                node = candidate.grad_fn
            except RuntimeError:
                continue  # A view made under no_grad has no usable node once its base has changed.
            if node is not None and _torch.sequence_number(node) >= start:
                nodes[node] = None
    return list(nodes)


def walk(roots: Iterable[Node], start: int, end: int, seen: set[int]) -> Iterator[Node]:
    """The roots and the nodes behind them, as long as their sequence numbers are in range and not yet `seen`."""
    stack = list(roots)
    while stack:
        node = stack.pop()
        if node is not None and start <= (number := _torch.sequence_number(node)) < end and number not in seen:
            seen.add(number)
            yield node
            stack += [child for child, _ in node.next_functions]


def leaf_of(node: Node) -> Tensor | None:
    """The tensor whose `.grad` the node fills, if it is an AccumulateGrad node."""
    return getattr(node, "variable", None) if node is not None and node.name().endswith("AccumulateGrad") else None


def divert(node: Node, shares: Shares, on_share: Callable[[Tensor | None], None]) -> list[Any]:
    """Has the node add its gradients for these weights to `shares`, in place of passing them on. Returns handles."""
    edges = [
        (index, weight)
        for index, (child, _) in enumerate(node.next_functions)
        if (leaf := leaf_of(child)) is not None
        for weight in shares
        if weight.parameter is leaf
    ]
    return [node.register_hook(partial(_take_shares, shares, edges, on_share))] if edges else []


def _take_shares(
    shares: Shares,
    edges: list[tuple[int, Weight]],
    on_share: Callable[[Tensor | None], None],
    gradients: tuple[Tensor | None, ...],
    _: Any,
) -> tuple[Tensor | None, ...]:
    passed_on = list(gradients)
    for index, weight in edges:
        if (gradient := passed_on[index]) is not None:
            earlier = shares[weight]
            on_share(earlier)
            shares[weight] = gradient if earlier is None else earlier + gradient
            passed_on[index] = None
    return tuple(passed_on)
