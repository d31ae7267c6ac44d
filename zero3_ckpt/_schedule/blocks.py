"""Finds a model's repeated blocks, which set the size of one all-gather."""

from collections import defaultdict
from collections.abc import Callable

from torch import nn

from zero3_ckpt._weights import Weight


def label_blocks(model: nn.Module, weights_in: Callable[[nn.Module], list[Weight]]) -> list[list[Weight]]:
    """Marks each weight of the model's main stack with its block, and returns the blocks.

    A stack is a set of sibling modules of one class. The main one has the most members times elements, which
    prefers a transformer's layers both to the two towers above them and to the experts inside each. A model
    without a stack has a block for each module that has no children.
    """
    stacks = []
    for parent in model.modules():
        by_class = defaultdict(list)
        for child in parent.children():
            if weights := weights_in(child):
                by_class[type(child)].append(weights)
        stacks += [stack for stack in by_class.values() if len(stack) > 1]
    if not stacks:
        return [weights_in(module) for module in model.modules() if not any(module.children())]
    main = max(stacks, key=lambda stack: len(stack) * sum(weight.size for block in stack for weight in block))
    for index, block in enumerate(main):
        for weight in block:
            weight.block = index
    return main
