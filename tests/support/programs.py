"""Random programs: blocks, a tree of operations over two streams, a training loop and ZeRO-3 settings.

Ranks always differ in their data. With `quirks` they also differ in their graphs, hooks and modes, and with
`uneven` in the modules that they call.
"""

import contextlib
import itertools
import random
from dataclasses import dataclass

import deepspeed
import torch
from deepspeed.utils import set_z3_leaf_modules
from hypothesis import strategies as st
from torch import nn

from tests.support import loops
from tests.support.models import BLOCKS, checkpointed, size
from tests.support.training import own_rank

WIDTH = 6
CHECKPOINT_OPTIONS = {
    "reentrant": [{}],
    "deepspeed": [{}],
    "nonreentrant": [{}, {"determinism_check": "none"}, {"no_early_stop": True}],
}
SETTINGS = [
    {},
    {"reduce_bucket_size": 1},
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
    {"stage3_prefetch_bucket_size": 30, "stage3_param_persistence_threshold": WIDTH, "reduce_bucket_size": 40},
    {"stage3_prefetch_bucket_size": 30, "stage3_max_reuse_distance": 300, "reduce_bucket_size": 40},
]
QUIRKS = ["tail", "pass_through", "gradient_hooks", "output_hooks", "eval_mode", "drops_a_graph"]
# These give one rank an autograd graph of another shape.
GRAPH_QUIRKS = {"tail", "pass_through", "drops_a_graph"}

CLIPS = {
    "norm": lambda model: nn.utils.clip_grad_norm_(model.parameters(), 0.05),
    "largest": lambda model: nn.utils.clip_grad_norm_(model.parameters(), 0.01, "inf"),
    "blocks": lambda model: nn.utils.clip_grad_norm_(list(model.blocks.parameters()), 0.05, 1),
    "value": lambda model: nn.utils.clip_grad_value_(model.parameters(), 0.01),
}


@dataclass
class Program:
    blocks: list  # (kind, frozen, leaf)
    tie: bool  # the first and last blocks share a weight
    operations: list
    loop: str
    direct: bool
    fails_in: str | None  # where a batch raises, before the second step's
    zero: dict
    quirks: dict  # For the name of each quirk, the rank that has it.
    between: str | None  # What every rank does in some steps, besides training.
    uneven: bool
    optimizer: str = "sgd"  # The name of a function in `training.py`.
    frozen_in: tuple = ()  # Pairs of a step and a block that is frozen during it. The last step has none.
    clip: str | None = None  # A key of `CLIPS`.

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

        return max(size(model.stem), *map(largest, self.operations)) + size(model.head) + size(model.gate)


def operations(modes, uneven, nested):
    stream = st.integers(0, 1)
    calls = st.tuples(st.just("call"), st.integers(0, 3), stream)
    simple = st.one_of(calls, calls, calls, st.tuples(st.sampled_from(["mix", "borrow", "gate", "gate"]), stream))
    kinds = st.sampled_from([(mode, options) for mode in modes for options in CHECKPOINT_OPTIONS[mode]])

    def nest(children):
        body = st.lists(children, min_size=1, max_size=3)
        region = st.tuples(st.just("checkpoint"), kinds, body if nested else body.filter(_has_no_checkpoint))
        conditions = ["no_grad", "dropped", "odd_steps", *["first_rank", "other_ranks", "by_data"] * uneven]
        return st.one_of(region, region, st.tuples(st.sampled_from(conditions), body))

    return st.lists(st.recursive(simple, nest, max_leaves=4), min_size=1, max_size=5)


def _walk(body):
    for operation in body:
        yield operation
        if isinstance(operation[-1], list):
            yield from _walk(operation[-1])


def _has_no_checkpoint(body):
    return all(kind != "checkpoint" for kind, *_ in _walk(body))


def _has_region_of_detached_calls(body):
    regions = [item[-1] for item in _walk(body) if item[0] == "checkpoint" and item[1][0] == "nonreentrant"]
    return any(
        any(kind in ("no_grad", "dropped") for kind, *_ in _walk(region))
        and not any(kind in ("call", "gate") for kind, *_ in region)
        for region in regions
    )


@st.composite
def programs(draw, uneven=False):
    loop = draw(st.sampled_from(loops.FIRST_ORDER + loops.SECOND_ORDER))
    modes = ["reentrant", "nonreentrant", "deepspeed"]
    if loop in loops.SECOND_ORDER:
        modes = ["nonreentrant"]  # PyTorch has no reentrant form of it
    elif loop is loops.retained:
        modes.remove("deepspeed")  # it frees its inputs in the first backward
    block = st.tuples(st.sampled_from(sorted(BLOCKS)), st.booleans(), st.sampled_from([False, False, True]))
    quirks = draw(st.dictionaries(st.sampled_from(QUIRKS), st.integers(0, 1), max_size=4))
    if loop in loops.SECOND_ORDER:
        quirks.pop("pass_through", None)  # Such a call has no derivative to differentiate, so it is never reached.
    # Where a checkpoint around checkpoints starts and stops recomputing depends on the graph. The docs list that limit.
    nested = uneven or not quirks.keys() & GRAPH_QUIRKS
    program = Program(
        blocks=draw(st.lists(block, min_size=1, max_size=4)),
        tie=draw(st.booleans()),
        operations=draw(operations(modes, uneven, nested)),
        loop=loop.__name__,
        direct=loop not in loops.BACKWARDS and draw(st.booleans()),
        fails_in=None if uneven else draw(st.sampled_from([None, None, "forward", "backward"])),
        zero=draw(st.sampled_from(SETTINGS)),
        quirks=quirks,
        between=draw(st.sampled_from([None, "evaluate", "freeze", "read_weights"])),
        uneven=uneven,
        optimizer=draw(st.sampled_from(["adamw", "sgd"])),
        frozen_in=tuple(draw(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 3)), max_size=3))),
        clip=draw(st.sampled_from([None, *CLIPS])),
    )
    if not uneven and _has_region_of_detached_calls(program.operations):
        # Ranks with different graphs recompute such a region differently, on stock too. The docs list that limit.
        program.quirks = {name: rank for name, rank in quirks.items() if name not in GRAPH_QUIRKS}
    return program


class Failure(Exception):
    pass


def fail(*_):
    raise Failure


def has_quirk(quirks, name):
    return quirks.get(name) == own_rank()


class Gate(nn.Module):
    """Owns a weight and ends in a child, whose output some ranks change, hook or replace with the input."""

    def __init__(self, quirks):
        super().__init__()
        self.quirks, self.scale, self.inner = quirks, nn.Parameter(torch.rand(WIDTH) + 0.5), Scale(quirks)

    def forward(self, x):
        y = self.inner(x * self.scale)
        if has_quirk(self.quirks, "output_hooks") and y.requires_grad:
            y.register_hook(lambda gradient: gradient * self.scale.detach().mean())
        return y.sin() if has_quirk(self.quirks, "tail") else y


class Scale(nn.Module):
    def __init__(self, quirks):
        super().__init__()
        self.quirks, self.weight = quirks, nn.Parameter(torch.rand(WIDTH) + 0.5)

    def forward(self, x):
        return x if has_quirk(self.quirks, "pass_through") else x * self.weight


class Interpreter(nn.Module):
    step = 0
    fails_in = None

    def __init__(self, program):
        super().__init__()
        torch.manual_seed(0)
        self.operations, self.quirks = program.operations, program.quirks
        self.gate = Gate(program.quirks)
        self.reads_head = program.loop != "outside_the_root"  # nothing gathers for a read outside every module call
        self.stem, self.head = nn.Linear(4, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.blocks = nn.ModuleList(BLOCKS[kind](WIDTH, frozen) for kind, frozen, _ in program.blocks)
        for block, (_, _, leaf) in zip(self.blocks, program.blocks, strict=True):
            if leaf:
                set_z3_leaf_modules(block, [type(block)])
        if program.tie:
            self.blocks[-1].table = self.blocks[0].table
        self.trained = [[p for p in block.parameters() if p.requires_grad] for block in self.blocks]

    def freeze_only(self, indices):
        for parameter in itertools.chain(*self.trained):
            parameter.requires_grad_(True)
        for index in indices:
            for parameter in self.trained[index % len(self.blocks)]:
                parameter.requires_grad_(False)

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
            elif kind == "gate":
                streams[details[0]] = self.gate(streams[details[0]])
            elif kind == "mix":
                streams[details[0]] = streams[0] * streams[1].cos()
            elif kind == "borrow" and self.reads_head:
                streams[details[0]] = streams[details[0]] @ self.head.weight
            elif kind == "checkpoint":
                streams = list(self.region(*details, streams))
            elif kind == "no_grad":
                with torch.set_grad_enabled(torch.is_grad_enabled() and has_quirk(self.quirks, "drops_a_graph")):
                    target = self.run(details[0], *streams)[0].detach().clone()
                streams[1] = streams[1] + 0.3 * target
            elif kind == "dropped":
                streams[1] = streams[1] + 0.3 * self.run(details[0], *streams)[0].detach()
            elif self.holds(kind):
                streams = list(self.run(details[0], *streams))
        return tuple(streams)

    def holds(self, condition):
        by_data = random.Random(torch.initial_seed()).random() < 0.5  # The seed stands for the batch.
        return {
            "odd_steps": self.odd,
            "first_rank": own_rank() == 0,
            "other_ranks": own_rank() > 0,
            "by_data": by_data,
        }.get(condition)

    def region(self, kind, body, streams):
        mode, options = kind[0], dict(kind[1])
        with torch.utils.checkpoint.set_checkpoint_early_stop(not options.pop("no_early_stop", False)):
            return checkpointed(mode, lambda *xs: tuple(1 * x for x in self.run(body, *xs)), *streams, **options)


def loop_of(program):
    loop = getattr(loops, program.loop)

    def run(model, backward, a, b):
        net = loops.bare(model)
        net.odd = net.step % 2 == 1
        net.freeze_only(block for step, block in program.frozen_in if step == net.step)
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
        net.train(not has_quirk(program.quirks, "eval_mode"))
        if net.step == 2:
            _interrupt(program, model, a, b)
        with contextlib.ExitStack() as undo:
            for parameter in net.parameters() if has_quirk(program.quirks, "gradient_hooks") else ():
                if parameter.requires_grad:
                    undo.enter_context(parameter.register_hook(lambda gradient: None))
            loop(model, _freezing(net.head, backward) if program.between == "freeze" and net.odd else backward, a, b)

    return run


def _interrupt(program, model, a, b):
    if program.between == "evaluate":
        with torch.no_grad():
            for _ in range(2 + program.uneven * own_rank()):
                model(b, a)
    elif program.between == "read_weights":
        for parameter in model.parameters():
            is_absent = hasattr(parameter, "ds_id") and parameter.ds_status.name == "NOT_AVAILABLE"
            with deepspeed.zero.GatheredParameters([parameter] if is_absent else []):
                assert parameter.numel()


def _freezing(module, backward):
    def run(loss, **options):
        module.bias.requires_grad_(False)  # A checkpoint would save other tensors for a frozen weight, and raise.
        backward(loss, **options)
        module.bias.requires_grad_(True)

    return run
