"""Random training scripts: one or two engines, and what a script does with them, in any order.

`programs.py` varies the model's graph. This varies what surrounds it.
"""

import contextlib
from dataclasses import dataclass

import torch
import torch.distributed as dist
from hypothesis import strategies as st
from torch import nn
from torch.distributed.nn import functional

import zero3_ckpt
from tests.support import training
from tests.support.jobs import PREFETCH, SETTINGS, WIDTH, own_part, weights
from tests.support.models import checkpointed

DEPTH = 3
TRUNK = DEPTH  # In a path, this is the frozen block that the engines may share.
HALF_FITS = {**PREFETCH, "stage3_max_live_parameters": 220, "stage3_max_reuse_distance": 150}
ZERO = [
    *SETTINGS.values(),
    HALF_FITS,
    {"reduce_bucket_size": 1},
    {"reduce_bucket_size": 10},
    {**HALF_FITS, "reduce_bucket_size": 80},
]


@dataclass
class Script:
    zero: dict
    second: str  # The second engine is "trained" or "frozen".
    shares_trunk: bool
    mode: str  # The kind of checkpoint around each block.
    micro_batches: int
    batch_size: int
    keeps_gradients: bool  # Hooks keep each gradient, and the script reads them after backward.
    optimizer: str  # The name of a function in `training.py`.
    actions: list  # Each is the name of a method of `Player`, and its arguments.


@st.composite
def scripts(draw, uneven=False):
    engine, block = st.integers(0, 1), st.integers(0, TRUNK)
    path = st.lists(block, min_size=1, max_size=4)
    # A route has legs with a collective between each two, and each leg has a path for either rank.
    leg = st.tuples(path, path) if uneven else path.map(lambda same: (same, same))
    route = st.lists(leg, min_size=1, max_size=3)
    failure = st.tuples(st.integers(0, 1), st.sampled_from(["forward", "backward"]), path, path, st.booleans())
    train = st.tuples(
        st.just("train"),
        engine,
        route,
        st.sampled_from(["alone", "twice", "with_reference", "through_both", "after_generation", "asynchronous"]),
        st.one_of(st.none(), st.none(), failure) if uneven else st.none(),
    )
    others = [
        st.tuples(st.just("generate"), engine, leg, st.integers(1, 5), st.integers(0, 2 * uneven)),
        st.tuples(st.sampled_from(["average", "read"]), st.sampled_from(["gathered", "whole_weights"]), block),
        st.tuples(st.just("empty_cache"), engine),
        st.tuples(st.just("freeze_or_thaw"), engine, st.integers(0, DEPTH - 1)),
        st.tuples(st.just("write_frozen"), st.sampled_from(["shard", "one_shard", "if_missing"]), engine, path),
        st.tuples(st.just("borrow"), engine, path),
        *[st.tuples(st.just("start_masking"), engine, block)] * (not uneven),  # Plain ranks would drift apart.
    ]
    return Script(
        zero=draw(st.sampled_from(ZERO)),
        second=draw(st.sampled_from(["trained", "frozen"])),
        shares_trunk=draw(st.booleans()),
        mode=draw(st.sampled_from(["off", "nonreentrant", "reentrant"])),
        micro_batches=draw(st.integers(1, 2)),
        batch_size=draw(st.sampled_from([1, 3])),
        keeps_gradients=draw(st.booleans()),
        optimizer=draw(st.sampled_from(["sgd", "adamw"])),
        actions=[*draw(st.lists(st.one_of(train, st.one_of(others)), min_size=2, max_size=6)), draw(train)],
    )


class Maskable(nn.Linear):
    is_masked = False

    def forward(self, x):
        if self.is_masked:
            self.weight.data *= torch.ones_like(self.weight).tril()
        return super().forward(x)


class Offset(nn.Module):
    """At batch size 1, its parameter's gradient is a view of the activation's."""

    def __init__(self):
        super().__init__()
        self.offset = nn.Parameter(0.1 * torch.randn(WIDTH))

    def forward(self, x):
        return x + self.offset[None]


def new_block():
    return nn.Sequential(Maskable(WIDTH, WIDTH), Offset(), nn.Tanh())


class Routed(nn.Module):
    """A path lists blocks by index, and functions to apply between them."""

    def __init__(self, trunk, mode):
        super().__init__()
        self.mode, self.blocks = mode, nn.ModuleList([*(new_block() for _ in range(DEPTH)), trunk])

    def forward(self, x, *path):
        for item in path:
            x = x + 0.5 * checkpointed(self.mode, self.blocks[item], x) if isinstance(item, int) else item(x)
        return x


class Failure(Exception):
    pass


def fail(_):
    raise Failure


def fail_in_backward(x):
    x = x.clone()
    x.register_hook(fail)
    return x


def mix_ranks(x):
    return (x + functional.all_reduce(x)) / (1 + dist.get_world_size())


class Player:
    """Plays a script. `trace` gets what each action computed, and the weights after it."""

    def __init__(self, job, script):
        self.job, self.script, self.trace, self._batches = job, script, [], 0
        trunks = [new_block().requires_grad_(False) for _ in range(2)]
        self.models = [Routed(trunks[0], script.mode), Routed(trunks[not script.shares_trunk], script.mode)]
        if script.second == "frozen":
            self.models[1].requires_grad_(False)
        optimizer = getattr(training, script.optimizer)
        self.engines = [job.engine(model, optimizer, script.micro_batches) for model in self.models]
        self._kept = []
        for parameter in self.models[0].parameters():
            if script.keeps_gradients and parameter.requires_grad:
                parameter.register_hook(self._keep)

    def _keep(self, gradient):
        if gradient is not None:
            self._kept.append((gradient.detach(), gradient.clone()))

    def _check_kept_gradients(self):
        """Autograd itself adds to a first gradient in place when a reentrant checkpoint brings a second."""
        if not self.job.is_plain and self.script.mode != "reentrant":
            assert all(torch.equal(kept, copy) for kept, copy in self._kept)
        self._kept.clear()

    def play(self):
        self.trace.append({"weights": weights(*self.models)})
        for name, *arguments in self.script.actions:
            result = getattr(self, name)(*arguments)
            self.trace.append({"result": result, "weights": weights(*self.models)})

    def batch(self):
        self._batches += 1
        return self.job.batch(self._batches, self.script.batch_size, WIDTH).requires_grad_()

    def train(self, index, route, kind, failure):
        both_train = self.script.second == "trained"
        engine, other = self.engines[index and both_train], self.engines[not (index and both_train)]
        path = [item for leg in route for item in (mix_ranks, *leg[dist.get_rank()])][1:]
        for micro_batch in range(self.script.micro_batches):
            if failure and micro_batch == self.script.micro_batches - 1:
                self._fail_alone(engine, *failure)
            engine.backward(self._output(engine, other, path, kind).tanh().pow(2).mean())
            self._check_kept_gradients()
            engine.step()
            if kind == "through_both" and both_train:
                other.step()

    def _output(self, engine, other, path, kind):
        x, started = self.batch(), []
        if kind == "after_generation":
            x = x + self._generated(engine, path, 4)
        if kind == "asynchronous":
            scale = x.detach().abs().mean()
            start = lambda y: started.append(dist.all_reduce(scale, async_op=True)) or y  # noqa: E731
            path = [start, *path]
        output = engine(other(x, *path) if kind == "through_both" else x, *path)
        if kind == "twice":
            return output * engine(self.batch(), *path)
        if kind == "with_reference":
            return output - 0.5 * self._generated(other, path, 1)
        return started[0].wait() and output * scale if started else output

    def _fail_alone(self, engine, rank, where, before, after, clears):
        if rank == dist.get_rank() and not self.job.is_plain:
            with contextlib.suppress(Failure):
                path = [*before, fail if where == "forward" else fail_in_backward, *after]
                engine.backward(engine(self.job.batch(0).requires_grad_(), *path).mean())
            if clears:
                engine.zero_grad()

    @torch.no_grad()
    def _generated(self, engine, path, tokens):
        x = self.batch()
        for _ in range(tokens):
            x = engine.module(x, *path).tanh()
        return x

    def generate(self, index, leg, tokens, more_for_each_rank):
        rank, sums = dist.get_rank(), [None] * dist.get_world_size()
        text = self._generated(self.engines[index], leg[rank], tokens + rank * more_for_each_rank)
        dist.all_gather_object(sums, text.sum().item())
        return torch.tensor(sums)

    def _access(self, how, block, **options):
        parameters = dict.fromkeys(p for model in self.models for p in model.blocks[block].parameters())
        return zero3_ckpt.whole_weights() if how == "whole_weights" else self.job.gathered(parameters, **options)

    def average(self, how, block):
        with self._access(how, block, modifier_rank=0):
            for source, target in zip(*(model.blocks[block].parameters() for model in self.models), strict=True):
                target.data.lerp_(source.data, 0.5)
                source.data.mul_(0.9)

    def read(self, how, block):
        with self._access(how, block):
            return torch.stack([p.detach().norm() for model in self.models for p in model.blocks[block].parameters()])

    def write_frozen(self, how, index, path):
        """The write comes between two runs of calls, so that what is kept would be stale."""
        self._generated(self.engines[index], [TRUNK, *path], 4)
        weight = self.models[index].blocks[TRUNK][0].weight
        if how == "if_missing":
            is_missing = not self.job.is_plain and weight.ds_status.name == "NOT_AVAILABLE"
            with self.job.gathered([weight] if is_missing else [], modifier_rank=0):
                weight.data.mul_(0.8)
        else:
            for rank in range(1 if how == "one_shard" else dist.get_world_size()):
                if self.job.is_plain or rank == dist.get_rank():
                    own_part(weight, rank).mul_(0.8)
        return self._generated(self.engines[index], [TRUNK, *path], 2)

    def borrow(self, index, path):
        model = self.models[index]
        with self.job.gathered(model.parameters()):
            trained = {name: value.clone() for name, value in model.state_dict().items()}
            model.load_state_dict({name: 0.5 * value for name, value in trained.items()})
            output = self._generated(self.engines[index], path, 1)
            model.load_state_dict(trained)
        return output

    def freeze_or_thaw(self, index, block):
        layer = self.models[index and self.script.second == "trained"].blocks[block][0]
        layer.requires_grad_(not layer.weight.requires_grad)

    def empty_cache(self, index):
        if not self.job.is_plain:
            self.engines[index].empty_partition_cache()

    def start_masking(self, index, block):
        """An edit that starts late is noticed in a call with gradients. docs/weights.md has that limit."""
        self.models[index].blocks[block][0].is_masked = True
        self.train(index, [([block], [block])], "through_both", None)
