"""Optimizers of every kind, each with the placement that it should get. Each is made from a model."""

import importlib

from torch import optim


def two_groups(model):
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return [{"params": [p for p in trained if p.dim() == 2]}, {"params": [p for p in trained if p.dim() != 2]}]


class Combined(optim.Optimizer):
    """Several optimizers behind one, which is how Muon is used beside AdamW."""

    def __init__(self, *parts):
        self.parts = parts
        super().__init__([group for part in parts for group in part.param_groups], {})
        for part in parts:
            part.state = self.state

    def step(self, closure=None):
        for part in self.parts:
            part.step()

    def load_state_dict(self, state_dict):
        super().load_state_dict(state_dict)
        for part, group in zip(self.parts, self.param_groups, strict=True):
            part.state, part.param_groups = self.state, [group]


class OneStepSize(optim.SGD):
    """Like Prodigy, it takes one step size from the gradients of all parameters."""

    def step(self, closure=None):
        gradients = [p.grad for group in self.param_groups for p in group["params"] if p.grad is not None]
        for group in self.param_groups:
            group["lr"] = 0.5 / float(sum(gradient.abs().sum() for gradient in gradients))
        super().step()


class WarmsUp(optim.SGD):
    """It treats each element alone, and counts its steps in its groups."""

    def step(self, closure=None):
        for group in self.param_groups:
            group["count"] = group.get("count", 0) + 1
            group["lr"] = 0.02 * group["count"]
        super().step()


class CountsBesideItsStates(optim.SGD):
    """As MADGRAD does."""

    def step(self, closure=None):
        shared = self.state["shared"]
        shared["count"] = shared.get("count", 0) + 1
        for group in self.param_groups:
            group["lr"] = 0.02 * shared["count"]
        super().step()


class FlagsItsMatrices(optim.SGD):
    """Like Moonlight's Muon, it notes in each state which rule applies, and looks that up for every parameter."""

    def __init__(self, groups, **options):
        super().__init__(groups, **options)
        for p in (p for group in self.param_groups for p in group["params"]):
            self.state[p]["is_matrix"] = p.dim() == 2

    def step(self, closure=None):
        for p in (p for group in self.param_groups for p in group["params"]):
            if self.state[p]["is_matrix"] and p.grad is not None:
                p.grad /= p.grad.norm()
        super().step()


def muon(model):
    matrices, others = two_groups(model)
    return Combined(optim.Muon(matrices["params"], lr=0.02), optim.AdamW(others["params"], lr=0.01, eps=1e-2))


def of(kind, **options):
    """`kind` is a class, or its full name if its package may be missing."""

    def make(model):
        if isinstance(kind, type):
            return kind(two_groups(model), **options)
        package, _, name = kind.rpartition(".")
        optimizer = getattr(importlib.import_module(package), name)(two_groups(model), **options)
        if hasattr(optimizer, "train"):
            optimizer.train()
        return optimizer

    return make


def lookahead(make_inner):
    return lambda model: importlib.import_module("pytorch_optimizer").Lookahead(make_inner(model), k=2)


OWN = {
    "adafactor": (of(optim.Adafactor, lr=0.02), "owners"),
    "one_step_size": (of(OneStepSize, momentum=0.9), "replicas"),
    "warms_up": (of(WarmsUp, momentum=0.9), "shards"),
    "counts": (of(CountsBesideItsStates, momentum=0.9), "shards"),
    "flags": (of(FlagsItsMatrices, lr=0.02, momentum=0.9), "owners"),
    "muon": (muon, "owners"),
}
TORCHS = {
    "SGD": (of(optim.SGD, lr=0.1, momentum=0.9), "flat"),
    **{name: (of(getattr(optim, name)), "flat") for name in ("ASGD", "Adadelta", "Rprop")},
    **{
        name: (of(getattr(optim, name), lr=0.01, eps=1e-2), "flat")
        for name in ("Adagrad", "Adam", "AdamW", "Adamax", "NAdam", "RAdam", "RMSprop")
    },
}
PUBLISHED = {
    "prodigy": (of("prodigyopt.Prodigy", d0=1e-3, eps=1e-3), "replicas"),
    "schedule_free": (of("schedulefree.AdamWScheduleFree", lr=0.01, eps=1e-2), "shards"),
    "came": (of("came_pytorch.CAME", lr=0.01), "owners"),
    "lion": (of("lion_pytorch.Lion", lr=0.01), "shards"),
    "lamb": (of("pytorch_optimizer.Lamb", lr=0.01, eps=1e-2), "owners"),
    "soap": (of("pytorch_optimizer.SOAP", lr=0.01, eps=1e-2), "owners"),
    "lookahead": (lookahead(TORCHS["Adam"][0]), "shards"),
    "lookahead_adafactor": (lookahead(OWN["adafactor"][0]), "owners"),
    "eight_bit": (of("bitsandbytes.optim.AdamW8bit", lr=0.01, eps=1e-2, min_8bit_size=32), "owners"),
    "nested_states": (of("bitsandbytes.optim.AdamW32bit", lr=0.01, eps=1e-2), "shards"),
    "transformers_adafactor": (of("transformers.Adafactor", lr=0.02, relative_step=False), "owners"),
}
ALL = OWN | TORCHS | PUBLISHED
