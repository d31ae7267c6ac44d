"""Random programs: blocks, a tree of operations over two streams, a training loop and ZeRO-3 settings."""

from dataclasses import dataclass

import torch
from deepspeed.utils import set_z3_leaf_modules
from hypothesis import strategies as st
from torch import nn

from tests.support import loops
from tests.support.models import BLOCKS, checkpointed, size

WIDTH = 6
CHECKPOINT_OPTIONS = {
    "reentrant": [{}],
    "deepspeed": [{}],
    "nonreentrant": [{}, {"determinism_check": "none"}, {"no_early_stop": True}],
}
SETTINGS = [
    {},
    {"reduce_bucket_size": 50},
    {"reduce_bucket_size": 100_000},
    {"reduce_bucket_size": 150, "reduce_scatter": False},
    {"stage3_param_persistence_threshold": WIDTH},
    {"stage3_prefetch_bucket_size": 60, "stage3_max_live_parameters": 200, "stage3_max_reuse_distance": 100},
    {
        "stage3_prefetch_bucket_size": 500,
        "stage3_max_reuse_distance": 10**9,
        "stage3_param_persistence_threshold": WIDTH,
    },
    {"offload_optimizer": {"device": "cpu"}},
]


@dataclass
class Program:
    blocks: list  # (kind, frozen, leaf)
    tie: bool  # the first and last blocks share a weight
    operations: list
    loop: str
    direct: bool
    fails_in: str | None  # where a batch raises, before the second step's
    zero: dict

    def largest_region(self, model):
        """One call outside a checkpoint counts as a region, and so does a weight that the root reads."""

        def called(operation):
            if operation[0] == "call":
                return {operation[1] % len(self.blocks)}
            return set().union(*map(called, operation[-1])) if isinstance(operation[-1], list) else set()

        def largest(operation):
            if operation[0] in ("call", "checkpoint"):
                return sum(size(model.blocks[index]) for index in called(operation))
            return max(map(largest, operation[-1])) if isinstance(operation[-1], list) else 0

        return max(size(model.stem), *map(largest, self.operations)) + size(model.head)


def operations(modes):
    stream = st.integers(0, 1)
    calls = st.tuples(st.just("call"), st.integers(0, 3), stream)
    simple = st.one_of(calls, calls, calls, st.tuples(st.sampled_from(["mix", "borrow"]), stream))
    kinds = st.sampled_from([(mode, options) for mode in modes for options in CHECKPOINT_OPTIONS[mode]])

    def nest(children):
        body = st.lists(children, min_size=1, max_size=3)
        region = st.tuples(st.just("checkpoint"), kinds, body)
        return st.one_of(region, region, st.tuples(st.sampled_from(["no_grad", "dropped", "odd_steps"]), body))

    return st.lists(st.recursive(simple, nest, max_leaves=4), min_size=1, max_size=5)


@st.composite
def programs(draw):
    loop = draw(st.sampled_from(loops.FIRST_ORDER + loops.SECOND_ORDER))
    modes = ["reentrant", "nonreentrant", "deepspeed"]
    if loop in loops.SECOND_ORDER:
        modes = ["nonreentrant"]  # PyTorch has no reentrant form of it
    elif loop is loops.retained:
        modes.remove("deepspeed")  # it frees its inputs in the first backward
    block = st.tuples(st.sampled_from(sorted(BLOCKS)), st.booleans(), st.sampled_from([False, False, True]))
    return Program(
        blocks=draw(st.lists(block, min_size=1, max_size=4)),
        tie=draw(st.booleans()),
        operations=draw(operations(modes)),
        loop=loop.__name__,
        direct=loop not in loops.BACKWARDS and draw(st.booleans()),
        fails_in=draw(st.sampled_from([None, None, "forward", "backward"])),
        zero=draw(st.sampled_from(SETTINGS)),
    )


class Failure(Exception):
    pass


def fail(*_):
    raise Failure


class Interpreter(nn.Module):
    step = 0
    fails_in = None

    def __init__(self, program):
        super().__init__()
        torch.manual_seed(0)
        self.operations = program.operations
        self.reads_head = program.loop != "outside_the_root"  # nothing gathers for a read outside every module call
        self.stem, self.head = nn.Linear(4, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.blocks = nn.ModuleList(BLOCKS[kind](WIDTH, frozen) for kind, frozen, _ in program.blocks)
        for block, (_, _, leaf) in zip(self.blocks, program.blocks, strict=True):
            if leaf:
                set_z3_leaf_modules(block, [type(block)])
        if program.tie:
            self.blocks[-1].table = self.blocks[0].table

    def forward(self, a, b):
        x, y = self.stem(a), self.stem(b)
        if self.fails_in == "backward" and y.requires_grad:
            y.register_hook(fail)
        x, y = self.run(self.operations, x, y)
        if self.fails_in == "forward":
            self.head(x[:, :1])  # the wrong shape
        return self.head(x + 0.5 * y).tanh()

    def run(self, body, *streams):
        streams = list(streams)
        for kind, *details in body:
            if kind == "call":
                index, stream = details
                streams[stream] = self.blocks[index % len(self.blocks)].drive(streams[stream]).tanh()
            elif kind == "mix":
                streams[details[0]] = streams[0] * streams[1].cos()
            elif kind == "borrow" and self.reads_head:
                streams[details[0]] = streams[details[0]] @ self.head.weight
            elif kind == "checkpoint":
                streams = list(self.region(*details, streams))
            elif kind == "no_grad":
                with torch.no_grad():
                    target = self.run(details[0], *streams)[0].clone()
                streams[1] = streams[1] + 0.3 * target
            elif kind == "dropped":
                streams[1] = streams[1] + 0.3 * self.run(details[0], *streams)[0].detach()
            elif kind == "odd_steps" and self.odd:
                streams = list(self.run(details[0], *streams))
        return tuple(streams)

    def region(self, kind, body, streams):
        mode, options = kind[0], dict(kind[1])
        with torch.utils.checkpoint.set_checkpoint_early_stop(not options.pop("no_early_stop", False)):
            return checkpointed(mode, lambda *xs: tuple(1 * x for x in self.run(body, *xs)), *streams, **options)


def loop_of(program):
    loop = getattr(loops, program.loop)

    def run(model, backward, a, b):
        net = loops.bare(model)
        net.odd = net.step % 2 == 1
        if program.fails_in and net.step == 1 and net is not model:
            random_state, net.fails_in = torch.random.fork_rng(), program.fails_in
            try:
                with random_state:
                    loop(model, backward, b.clone(), a.clone())
            except (Failure, RuntimeError) as error:
                assert isinstance(error, Failure) or "cannot be multiplied" in str(error), error
            else:
                raise AssertionError("the batch did not fail")
            net.fails_in = None
        loop(model, backward, a, b)

    return run
