"""Finds a model's blocks: the modules whose weights are gathered and reduced together.

The search goes down from the root, and stops at each *layer*:

1. A module that the model declares is a layer. It is one of DeepSpeed's leaf modules, or its class is listed in the
   `_no_split_modules` of a module around it, as transformers and diffusers do.
2. Otherwise, the members of the outermost lists are the layers. A list is a container such as nn.ModuleList, or many
   sibling modules of one class.

The search goes on inside a tower or a UNet's stage, which has few copies beside it and holds layers of its own.
A layer is one block, unless it is too large or has no forward. Then its children are the blocks.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from torch import nn

from zero3_ckpt._compat import module_tree

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)
# Twelve layers of 64 experts have the same structure as two towers of 64 layers. Only the outer count tells them apart.
_MOST_TOWERS = 3
# Attention has four projections of one class, so only more siblings than that make a list without a container.
_MOST_PROJECTIONS = 4


def find_blocks(model: nn.Module, most_elements: int) -> tuple[list[nn.Module], int]:
    """Returns the blocks, and the size of a large layer, whether or not that is too large for one block."""
    layers_by_parent = list(_find_layers(model, _declared_modules(model)))
    blocks: list[nn.Module] = []
    for layers in layers_by_parent:
        for layer in layers:
            blocks.extend(_split(layer, most_elements))
    return list(dict.fromkeys(blocks)), _layer_size(model, layers_by_parent)


def describe_blocks(blocks: Iterable[nn.Module]) -> str:
    """Counts the blocks of each class for the log, as in "32 LlamaDecoderLayer, 24 CLIPEncoderLayer"."""
    counts = Counter(type(block).__name__ for block in blocks)
    return ", ".join(f"{count} {name}" for name, count in counts.most_common()) or "none"


def larger_than(model: nn.Module, elements: int) -> list[nn.Module]:
    return [module for module in module_tree.modules(model) if _size(module) > elements]


def _declared_modules(model: nn.Module) -> set[nn.Module]:
    """The modules whose class is in the `_no_split_modules` of a module around them."""
    declared: set[nn.Module] = set()
    for owner in module_tree.modules(model):
        if names := getattr(owner, "_no_split_modules", None):
            declared.update(
                inner for inner in module_tree.modules(owner) if inner is not owner and type(inner).__name__ in names
            )
    return declared


def _find_layers(parent: nn.Module, declared: set[nn.Module]) -> Iterator[list[nn.Module]]:
    """Yields the layers below this module, in one list for each module that has some among its children."""
    layers = []
    for siblings in _children_by_class(parent):
        # The most common size counts for all, because a first layer often differs from the others.
        copies = max(Counter(_size(sibling) for sibling in siblings).values())
        for child in siblings:
            if _is_leaf(child):
                is_layer = True
            elif child in declared:
                # `_no_split_modules` was made to place modules on devices, and some models list a whole tower in it.
                is_layer = copies > 1 or not _holds_layers(child, copies, declared)
            elif not _is_list(parent, siblings):
                is_layer = False
            elif copies > _MOST_TOWERS:
                # Other models list only their attention, which is too small a part of a layer to take its place.
                is_layer = 2 * _declared_size(child, declared) <= _size(child)
            else:
                is_layer = not _holds_layers(child, copies, declared)
            if is_layer:
                layers.append(child)
            else:
                yield from _find_layers(child, declared)
    if layers:
        yield layers


def _is_list(parent: nn.Module, siblings: list[nn.Module]) -> bool:
    return isinstance(parent, _CONTAINERS) or len(siblings) > _MOST_PROJECTIONS


def _holds_layers(module: nn.Module, copies: int, declared: set[nn.Module]) -> bool:
    """Whether the module holds declared modules, or a list that has more members than the module has copies."""
    return _declared_size(module, declared) > 0 or _longest_list(module) > copies


def _declared_size(module: nn.Module, declared: set[nn.Module]) -> int:
    return sum(_size(child) if child in declared else _declared_size(child, declared) for child in _children(module))


def _longest_list(module: nn.Module) -> int:
    longest = 0
    for siblings in _children_by_class(module):
        # A pair of childless modules is a part of one layer, as in nn.Sequential(Linear, GELU, Linear).
        if _is_list(module, siblings) and (len(siblings) > 2 or _children(siblings[0])):
            longest = max(longest, len(siblings))
        for child in siblings:
            longest = max(longest, _longest_list(child))
    return longest


def _split(layer: nn.Module, most_elements: int) -> Iterator[nn.Module]:
    has_forward = type(layer).forward is not nn.Module.forward
    if has_forward and _size(layer) <= most_elements:
        yield layer
    else:
        for child in _children(layer):
            yield from _split(child, most_elements)


def _layer_size(model: nn.Module, layers_by_parent: list[list[nn.Module]]) -> int:
    """Leaves out the largest of each set of siblings, which may be an embedding that outweighs many layers."""
    sizes = [sorted(_size(layer) for layer in layers) for layers in layers_by_parent]
    if repeated := [siblings[-2] for siblings in sizes if len(siblings) > 1]:
        return max(repeated)
    if sizes:
        return max(siblings[0] for siblings in sizes)
    return max(_elements(module_tree.own_parameters(module)) for module in module_tree.modules(model))


def _children_by_class(module: nn.Module) -> list[list[nn.Module]]:
    by_class = defaultdict(list)
    for child in _children(module):
        by_class[type(child)].append(child)
    return list(by_class.values())


def _children(module: nn.Module) -> list[nn.Module]:
    """The children that have weights. A leaf module shows none, because DeepSpeed puts no hooks inside it."""
    if _is_leaf(module):
        return []
    return [child for child in module_tree.children(module) if _size(child) > 0]


def _is_leaf(module: nn.Module) -> bool:
    return bool(vars(module).get("_z3_leaf"))


def _size(module: nn.Module) -> int:
    return _elements(module_tree.parameters(module))


def _elements(parameters: Iterable[nn.Parameter]) -> int:
    return sum(getattr(parameter, "ds_numel", 0) for parameter in parameters)
