"""Searches in autograd's graph."""

from collections.abc import Iterable

from torch import Tensor

from zero3_ckpt._compat import torch_internals
from zero3_ckpt._compat.torch_internals import AccumulateGrad, Node


def exits(tensors: Iterable[Tensor | None], start: int) -> list[Node]:
    """The nodes, numbered `start` or higher, at which gradients for these tensors arrive."""
    nodes: dict[Node, None] = {}
    for tensor in tensors:
        if tensor is None or not tensor.requires_grad:
            continue
        # Changing a view in place drops its node, and sends the gradient straight to the node of its base.
        candidates = [tensor] if tensor._base is None else [tensor, tensor._base]
        for candidate in candidates:
            try:
                node = candidate.grad_fn
            except RuntimeError:
                continue  # A view made under no_grad has no usable node once its base has changed.
            if node is not None and node._sequence_nr() >= start:
                nodes[node] = None
    return list(nodes)


def has_later_nodes(output: Tensor) -> bool:
    """Whether nodes were made after the one that made this tensor. Backward would run those first."""
    if not output.requires_grad:
        return False
    try:
        node = output.grad_fn
    except RuntimeError:
        return False  # It is a view that was made under no_grad.
    return node is not None and node._sequence_nr() + 1 != torch_internals.next_sequence_number()


def walk(roots: Iterable[Node], start: int, end: int, seen: dict[Node, None]) -> list[Node]:
    """The roots and the nodes behind them, as long as their numbers are in range. It skips and extends `seen`."""
    seen[None] = None  # This stands in an edge to an input that needs no gradient.
    seen_before = len(seen)
    numbers = range(start, end)
    edges = [(root, 0) for root in roots]
    for node, _ in edges:
        if node not in seen and node._sequence_nr() in numbers:
            seen[node] = None
            edges += node.next_functions
    return list(seen)[seen_before:]


def leaf_of(node: Node) -> Tensor | None:
    """The tensor whose `.grad` the node fills, if it is an AccumulateGrad node."""
    return node.variable if isinstance(node, AccumulateGrad) else None
