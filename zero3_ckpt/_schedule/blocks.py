"""Finds a model's blocks: the modules whose weights are gathered and reduced together.

A *stack* is the children of a container such as nn.ModuleList, or sibling modules of one class. Its members are the
layers, unless a member consists mostly of stacks that repeat more often than it does itself. That tells a layer
from one of two towers, and from a UNet's stage, which has no sibling of its size.
"""

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterator

from torch import nn

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)
_ALIKE = 1.1  # Layers of one stack may differ by this factor, as when the first has a position bias.


def find_blocks(model: nn.Module, most_elements: int) -> tuple[list[nn.Module], int]:
    """Returns the blocks, and the size of a large layer, whether or not that is too large for one block."""
    sizes = {module: _size(module) for module in model.modules()}
    stacks = list(_layers_by_parent(model, sizes))
    blocks = [block for layers in stacks for layer in layers for block in _split(layer, sizes, most_elements)]
    # A layer's size repeats in its stack. A vocabulary, which can outweigh many layers, is larger than its siblings.
    repeated = [min(heapq.nlargest(2, [sizes[layer] for layer in layers])) for layers in stacks]
    return list(dict.fromkeys(blocks)), max(repeated, default=0) or max(_size(m, recurse=False) for m in sizes)


def larger_than(model: nn.Module, elements: int) -> list[nn.Module]:
    return [module for module in model.modules() if _size(module) > elements]


def _size(module: nn.Module, recurse: bool = True) -> int:
    return sum([getattr(parameter, "ds_numel", 0) for parameter in module.parameters(recurse)])


def _is_callable(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward


def _layers_by_parent(
    module: nn.Module, sizes: dict[nn.Module, int], is_layer: bool = False
) -> Iterator[list[nn.Module]]:
    """A layer without a forward only holds its children, which are the layers in its place."""
    repeats = {member: count for stack in _stacks(module, sizes) for member, count in _repeats(stack, sizes)}
    layers = []
    for child in filter(sizes.get, module.children()):
        counts = is_layer or (child in repeats and not _is_made_of_layers(child, repeats[child], sizes))
        if counts and _is_callable(child):
            layers.append(child)
        else:
            yield from _layers_by_parent(child, sizes, counts)
    if layers:
        yield layers


def _split(layer: nn.Module, sizes: dict[nn.Module, int], most_elements: int) -> list[nn.Module]:
    if _is_callable(layer) and sizes[layer] <= most_elements:
        return [layer]
    return [block for child in layer.children() for block in _split(child, sizes, most_elements)]


def _stacks(module: nn.Module, sizes: dict[nn.Module, int]) -> Iterator[list[nn.Module]]:
    children = [child for child in module.children() if sizes[child]]
    if isinstance(module, _CONTAINERS):
        yield children
        return
    by_class = defaultdict(list)
    for child in children:
        if not isinstance(child, (nn.ModuleList, nn.ModuleDict)):
            by_class[type(child)].append(child)
    yield from (siblings for siblings in by_class.values() if len(siblings) > 1)


def _repeats(stack: list[nn.Module], sizes: dict[nn.Module, int]) -> list[tuple[nn.Module, int]]:
    """Each member, with the number of members that have about its size."""
    counts = Counter(sizes[member] for member in stack)
    alike = {size: sum(counts[other] for other in counts if 1 / _ALIKE <= other / size <= _ALIKE) for size in counts}
    return [(member, alike[sizes[member]]) for member in stack]


def _is_made_of_layers(module: nn.Module, repeats: int, sizes: dict[nn.Module, int]) -> bool:
    # An embedding and a head can outweigh all of a tower's layers, so no weight counts for more than the third largest.
    largest = heapq.nlargest(3, [getattr(parameter, "ds_numel", 0) for parameter in module.parameters()])
    excess = sum(size - largest[-1] for size in largest)
    return 2 * _size_in_stacks(module, repeats, sizes) > sizes[module] - excess


def _most_parts(parent: nn.Module, stack: list[nn.Module]) -> int:
    """A layer's own projections and sublayers are siblings too. Up to this many are not taken for layers."""
    if not isinstance(parent, _CONTAINERS):
        return 4  # Attention has this many projections.
    is_one_layer_repeated = len({type(member) for member in stack}) == 1 and bool(stack[0]._modules)
    return 1 if is_one_layer_repeated else 2


def _size_in_stacks(module: nn.Module, length: int, sizes: dict[nn.Module, int]) -> int:
    """The elements inside the module that are in stacks of more than this length. Experts are not run in turn."""
    if "expert" in type(module).__name__.lower():
        return 0
    longer = [stack for stack in _stacks(module, sizes) if len(stack) > max(length, _most_parts(module, stack))]
    members = {member for stack in longer for member in stack}
    return sum(
        sizes[child] if child in members else _size_in_stacks(child, length, sizes)
        for name, child in module.named_children()
        if "expert" not in name.lower()
    )
