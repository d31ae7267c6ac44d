"""Small blocks, and ways to wire them. Every block has a weight of its own that backward has to read.

That weight is not used through F.linear: ZeRO's version of it regathers, and would hide an early release.
"""

from collections import namedtuple
from dataclasses import dataclass

import deepspeed
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

MODES = ("off", "reentrant", "nonreentrant")
Pair = namedtuple("Pair", "value note")


@dataclass(slots=True)
class Box:
    value: torch.Tensor


def checkpointed(mode, function, *args, **options):
    if mode == "off":
        return function(*args)
    if mode == "deepspeed":
        return deepspeed.checkpointing.checkpoint(function, *args)
    if mode == "deepspeed_nonreentrant":
        return deepspeed.checkpointing.non_reentrant_checkpoint(function, *args)
    return checkpoint(function, *args, use_reentrant=mode == "reentrant", **options)


class Block(nn.Module):
    """`drive` calls a block the way that it expects. `frozen` leaves only the adapter to train."""

    def __init__(self, width, frozen):
        super().__init__()
        self.table = nn.Parameter(torch.randn(width, width) / width**0.5)
        self.linear = nn.Linear(width, width)
        self.add_parts(width)
        self.requires_grad_(not frozen)
        self.adapter = nn.Linear(width, 1, bias=False)

    def add_parts(self, width):
        pass

    def forward(self, x):
        return 0.7 * x + 0.5 * self.linear(torch.tanh(x @ self.table)) + 0.1 * self.adapter(x)

    def drive(self, x):
        return self(x)


class Keyword(Block):
    def drive(self, x):
        return self(x=x)


class Containers(Block):
    def forward(self, inputs):
        return {"result": [Box(super().forward(inputs.value["x"]))], "count": 1}

    def drive(self, x):
        return self(Pair({"x": x}, "text"))["result"][0].value


class Boxed(Block):
    def forward(self, box):
        return Box(super().forward(box.value))

    def drive(self, x):
        return self(Box(x)).value


class UnusedInput(Block):
    def forward(self, x, unused):
        return super().forward(x)

    def drive(self, x):
        return self(x, x.sin())


class Context(Block):
    """Projects data that needs no gradient: frozen, `context` is recomputed but never differentiated."""

    def add_parts(self, width):
        self.context = nn.Linear(width, width)

    def forward(self, x):
        return super().forward(x + 0.1 * self.context(torch.ones_like(x)))


class DroppedOutput(Block):
    def forward(self, x):
        return Pair(super().forward(x), super().forward(x.flip(0)))

    def drive(self, x):
        return self(x).value


class Dropout(Block):
    def forward(self, x):
        return nn.functional.dropout(super().forward(x), 0.3, self.training)


class InPlace(Block):
    """Returns a view, which the caller then changes."""

    def forward(self, x):
        return (super().forward(x) @ self.table).view(-1)

    def drive(self, x):
        return self(x).mul_(0.8).view_as(x)


class Attribute(Block):
    """Leaves a second result on itself, computed after its output, as a router's auxiliary loss is."""

    def forward(self, x):
        output = super().forward(x)
        self.auxiliary = x @ self.table
        return output

    def drive(self, x):
        return self(x) + 0.1 * vars(self).pop("auxiliary")


class Cache(Block):
    """Returns nothing: its result leaves through an argument."""

    def forward(self, x, cache):
        cache["x"] = super().forward(x) @ self.table

    def drive(self, x):
        cache = {}
        self(x, cache)
        return cache["x"]


class Borrower(Block):
    """Reads a child's weight before and after calling that child."""

    def forward(self, x):
        weight = self.linear.weight
        return super().forward(x) + 0.1 * (x @ weight) * self.linear.bias


class Lender(nn.Linear):
    def forward(self, x):
        return x @ self.weight, self.bias


class ReturnedBias(Block):
    def add_parts(self, width):
        self.lender = Lender(width, width)

    def forward(self, x):
        product, bias = self.lender(x)
        return super().forward(x + product * bias)


class Recursive(Block):
    def forward(self, x, again=True):
        return super().forward(self(x, again=False) if again else x)


class Normed(Block):
    def add_parts(self, width):
        self.norm = nn.LayerNorm(width)
        self.conv = nn.Conv1d(1, 1, 3, padding=1)

    def forward(self, x):
        return super().forward(x + self.conv(self.norm(x)[:, None]).relu_()[:, 0])


class Positions(Block):
    """Adds a table to a batch of one. Its gradient is then a view of the activation's."""

    def add_parts(self, width):
        self.positions = nn.Parameter(0.1 * torch.randn(3, width))

    def forward(self, x):
        return super().forward((x[None] + self.positions[None])[0])


class Views(Block):
    def add_parts(self, width):
        self.gains = nn.Parameter(1 + 0.1 * torch.randn(2 * width))

    def forward(self, x):
        scale, shift = self.gains.chunk(2)
        return super().forward(x * scale.expand_as(x) + 0.1 * shift[None] + 0.1 * self.table.t()[:3])


class GlobalPenalty(Block):
    """Like `Attribute`, but its second result leaves through a global."""

    penalties = []

    def forward(self, x):
        output = super().forward(x)
        self.penalties.append(self.table.pow(2).mean())
        return output

    def drive(self, x):
        return self(x) + 0.1 * self.penalties.pop()


BLOCKS = {
    cls.__name__: cls
    for cls in (
        Block, Keyword, Containers, Boxed, UnusedInput, Context, DroppedOutput, Dropout, InPlace, Attribute, Cache,
        Borrower, ReturnedBias, Recursive, Normed, Positions, Views, GlobalPenalty,
    )
}  # fmt: skip


def size(module):
    return sum(getattr(p, "ds_numel", p.numel()) for p in module.parameters())


def single(model, a, b):
    return model.tower(a).pow(2).mean()


def siamese(model, a, b):
    return (model.tower(a) - model.tower(b)).pow(2).mean()


def alternating(model, a, b):
    x, y = model.stem(a), model.stem(b)
    for block in model.blocks:
        y = model.region(block.drive, y)
        x = model.region(block.drive, x + 0.2 * y)
    return x.pow(2).mean()


def both_in_one_region(model, a, b):
    x, y = model.stem(a), model.stem(b)
    for block in model.blocks:
        x, y = model.region(lambda x, y, block=block: (block.drive(x), block.drive(y)), x, y)
    return (x * y).mean()


def dead_branch(model, a, b):
    return (model.tower(a) * model.tower(b).detach()).mean()


def features(model, a, b):
    return model.tower(a)


class Model(nn.Module):
    step = micro = rank = 0  # set by the training loop

    def __init__(self, wiring=siamese, mode="off", frozen=False, block=Block, depth=4, width=16):
        super().__init__()
        torch.manual_seed(0)
        self.wiring, self.mode = wiring, mode
        self.stem = nn.Linear(4, width)
        self.blocks = nn.ModuleList(block(width, frozen) for _ in range(depth))
        self.block_size = size(self.blocks[0])

    def region(self, function, *args):
        return checkpointed(self.mode, function, *args)

    def tower(self, data):
        x = self.stem(data)
        for block in self.blocks:
            x = self.region(block.drive, x)
        return x

    def forward(self, a, b):
        return self.wiring(self, a, b)
