"""Searches in autograd's graph."""

from collections.abc import Callable, Iterable
from functools import partial

from torch import Tensor
from torch.utils.hooks import RemovableHandle

from zero3_ckpt import _torch
from zero3_ckpt._torch import AccumulateGrad, Node
from zero3_ckpt._weights import Weight


def exits(tensors: Iterable[Tensor | None], start: int) -> list[Node]:
    """The nodes, numbered `start` or higher, at which gradients for these tensors arrive."""
    nodes: dict[Node, None] = {}
    for tensor in tensors:
        if tensor is None or not tensor.requires_grad:
            continue
        # Changing a view in place drops its node, and sends the gradient straight to the node of its base.
        for candidate in (tensor,) if tensor._base is None else (tensor, tensor._base):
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
    return node is not None and node._sequence_nr() + 1 != _torch.next_sequence_number()


def walk(roots: Iterable[Node], start: int, end: int, seen: dict[int, None]) -> list[tuple[int, Node]]:
    """The roots and the nodes behind them with their sequence numbers, as long as those are in range and not `seen`."""
    found, queue = [], [(root, 0) for root in roots]
    for node, _ in queue:
        if node is not None and start <= (number := node._sequence_nr()) < end and number not in seen:
            seen[number] = None
            found += [(number, node)]
            queue += node.next_functions
    return found


def leaf_of(node: Node) -> Tensor | None:
    """The tensor whose `.grad` the node fills, if it is an AccumulateGrad node."""
    return node.variable if node.__class__ is AccumulateGrad else None


def divert(
    nodes: Iterable[Node], weights: dict[int, Weight], add_share: Callable[[Weight, Tensor], None]
) -> list[RemovableHandle]:
    """Has the nodes hand over their gradients for these weights, given by id, in place of passing them on."""
    handles = []
    for node in nodes:
        edges = []
        for index, (child, _) in enumerate(node.next_functions):
            # A hook on the weight's AccumulateGrad node has to see the whole gradient.
            if child.__class__ is AccumulateGrad and id(child.variable) in weights and not _torch.has_node_hooks(child):
                edges.append((index, weights[id(child.variable)]))
        if edges:
            handles.append(node.register_hook(partial(_take_shares, edges, add_share)))
    return handles


def _take_shares(
    edges: list[tuple[int, Weight]],
    add_share: Callable[[Weight, Tensor], None],
    gradients: tuple[Tensor | None, ...],
    incoming: tuple[Tensor | None, ...],
) -> tuple[Tensor | None, ...]:
    passed_on = list(gradients)
    # A node such as an addition passes its gradient on as it is, and a later kernel may overwrite that.
    shared = [g.untyped_storage() for g in incoming if g is not None and not g.is_sparse]
    for index, weight in edges:
        if (gradient := passed_on[index]) is not None:
            add_share(weight, gradient.clone() if gradient.untyped_storage() in shared else gradient)
            passed_on[index] = None
    return tuple(passed_on)
