"""Trains a model under ZeRO-3 and in plain PyTorch, and measures what ZeRO-3 gathered."""

import contextlib
import copy
import itertools
import os
from dataclasses import dataclass, field
from unittest import mock

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus
from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_grad

import zero3_ckpt
from tests.support.ranks import release
from zero3_ckpt._core.gathers.gatherer import Gatherer
from zero3_ckpt._core.gradients.reducer import Reducer
from zero3_ckpt._model.parameters import states_of
from zero3_ckpt.diagnostics import _probes

LEARNING_RATE = 0.1
TOLERANCE = 1e-3  # of the parameter's own update
# With prefetch, reuse or persistence on, a small model stays gathered by design.
KEEP_NOTHING = {
    "stage": 3,
    "stage3_param_persistence_threshold": 0,
    "stage3_max_reuse_distance": 0,
    "stage3_prefetch_bucket_size": 0,
    "reduce_bucket_size": 2000,
}
_ADAMW = {"lr": 0.02, "eps": 1e-2, "weight_decay": 0.5}
DEEPSPEEDS_ADAMW = {"type": "AdamW", "params": _ADAMW}  # This is `adamw` as a config gives it.
_TORCH_LINEAR = torch._C._nn.linear


def device():
    return torch.device(deepspeed.get_accelerator().current_device_name())


def make_config(zero=None, **config):
    return {
        "train_micro_batch_size_per_gpu": 3,
        "gradient_clipping": 0.0,
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        "timers": {"throughput": {"enabled": False}},  # It would synchronize a GPU at every forward, and hide races.
        "zero_optimization": {**KEEP_NOTHING, **(zero or {})},
        **config,
    }


def sgd(model):
    return torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=LEARNING_RATE)


def adamw(model, **options):
    """The large epsilon keeps a gradient that is only rounding from becoming a whole step."""
    return torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], **_ADAMW, **options)


@contextlib.contextmanager
def stock():
    zero3_ckpt.uninstall()
    try:
        with _probes.without_cpu_staging():
            yield
    finally:
        zero3_ckpt.install()


def without_lasting_hpz():
    """DeepSpeed keeps hpZ's process group in a global, which would turn hpZ on for every later engine."""
    return mock.patch.object(deepspeed.utils.groups, "_ZERO_PARAM_INTRA_PARALLEL_GROUP", None)


def uneven_ranks():
    return mock.patch.dict(os.environ, ZERO3_CKPT_UNEVEN_RANKS="1")


@contextlib.contextmanager
def engine_for(model, zero=None, optimizer=sgd, **config):
    engine = deepspeed.initialize(model=model, optimizer=optimizer(model), config=make_config(zero, **config))[0]
    try:
        yield engine
    finally:
        if release() < (0, 17) and not engine.zero_contiguous_gradients():
            # Stock 0.16 crashes in destroy() here, because it deletes a buffer that it never made.
            vars(engine.optimizer)["_DeepSpeedZeroOptimizer_Stage3__ipg_bucket_flat_buffer"] = None
        engine.destroy()


@contextlib.contextmanager
def torch_linear():
    """ZeRO-3 swaps F.linear for the whole process."""
    swapped, torch.nn.functional.linear = torch.nn.functional.linear, _TORCH_LINEAR
    try:
        yield
    finally:
        torch.nn.functional.linear = swapped


def batch(step, rank=None, dtype=torch.float32):
    torch.manual_seed(100 * step + (dist.get_rank() if rank is None else rank))  # fixes the dropout masks too
    return [torch.randn(3, 4, device=device()).to(dtype) for _ in range(2)]


def own_rank():
    """The rank whose batch this is, read from its seed. So it also works where one process plays every rank."""
    return torch.initial_seed() % 100


def stock_defaults():
    return {
        "stage3_param_persistence_threshold": 100_000,
        "stage3_max_reuse_distance": 10**9,
        "stage3_prefetch_bucket_size": 50_000_000,
        "reduce_bucket_size": 500_000,
    }


def one_backward(model, backward, a, b):
    backward(model(a, b))


def take_steps(engine, count=1, first=0):
    for step in range(first, first + count):
        engine.backward(engine(*batch(step)))
        engine.step()


def is_gathered(parameter):
    """This includes a weight that the patch keeps out of sight between calls."""
    is_kept = getattr(getattr(parameter, "_zero3_ckpt", None), "cached", None) is not None
    return is_kept or parameter.ds_status is not ZeroParamStatus.NOT_AVAILABLE


def gathered(parameters):
    return sum(p.ds_numel for p in parameters if is_gathered(p) and not (p.ds_persist or p.is_external_param))


def weights_of(model):
    weights = {}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            weights[name] = safe_get_full_fp32_param(parameter).to(device())
    return weights


def peak_bytes(function):
    """The most bytes that torch's allocator has handed out while the function runs, above those at its start."""
    if device().type == "cuda":
        function()  # cuBLAS takes a workspace of 32 MiB the first time that a thread or a stream uses it.
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        function()
        # Active bytes include what has been freed but still waits for a stream.
        return torch.cuda.memory_stats()["active_bytes.all.peak"] - before
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        function()
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
    return max(itertools.accumulate((event.nbytes() for event in events if event.name() == "[memory]"), initial=0))


def observe(model, kind, callback):
    """Passes the parameters of each "gather" or "reduce" to the callback once it has started, stock or patched."""

    def observing(function):
        def run(parameters, *args, **kwargs):
            result = function(parameters, *args, **kwargs)
            callback(list(parameters))
            return result

        return run

    first = next(model.parameters())
    if states_of(first):
        for parameter in model.parameters():
            vars(parameter).setdefault(f"{kind}_observers", []).append(callback)
    elif kind == "gather":
        for parameter in model.parameters():
            parameter.all_gather_coalesced = observing(parameter.all_gather_coalesced)
    else:
        name = "_DeepSpeedZeroOptimizer_Stage3__avg_scatter_grads"
        setattr(first._z3_optimizer, name, observing(getattr(first._z3_optimizer, name)))


def _report_to_observers(owner, name, kind):
    method = getattr(owner, name)

    def run(self, weights, *args, **kwargs):
        method(self, weights, *args, **kwargs)
        for callback in vars(weights[0].parameter).get(f"{kind}_observers", ()):
            callback([weight.parameter for weight in weights])

    setattr(owner, name, run)


_report_to_observers(Gatherer, "start", "gather")
_report_to_observers(Reducer, "reduce", "reduce")


class Meter:
    """Samples after every gather, which is the only time that the amount gathered can rise."""

    def __init__(self, model):
        self.parameters = list(model.parameters())
        self.peak = self.forward_peak = self.left = self.traffic = self.gathers = 0
        observe(model, "gather", self._sample)

    def _sample(self, parameters):
        self.gathers += 1
        self.traffic += sum(p.ds_numel for p in parameters)
        if torch._C._current_graph_task_id() != -1:
            self.peak = max(self.peak, gathered(self.parameters))
        else:
            self.forward_peak = max(self.forward_peak, gathered(self.parameters))


def distance(expected, actual, start):
    """The worst parameter's error, over its update. The floor is for float32 rounding of a weight that barely moves."""
    assert expected.keys() == actual.keys()
    errors = [
        (expected[name] - actual[name]).abs().max()
        / ((expected[name] - start[name]).abs().max() + 2e-3 * expected[name].abs().max() + 1e-9)
        for name in expected
    ]
    return torch.stack(errors).max().item()


def gradient_distance(model, expected):
    """The worst error in the optimizer's gradients, over the largest gradient."""
    actual = {name: safe_get_full_grad(p).to(device()) for name, p in model.named_parameters() if p.requires_grad}
    scale = max((gradient.abs().max().item() for gradient in expected.values()), default=0) + 1e-9
    return max((expected.get(name, 0) - gradient).abs().max().item() / scale for name, gradient in actual.items())


def trainable(model):
    return {name: p.detach().clone() for name, p in model.named_parameters() if p.requires_grad}


def train_plainly(model, loop, steps, micro_batches, backwards, clip, make_optimizer=sgd, before_step=None):
    """One process plays every rank. Returns each step's gradients and the last weights."""
    optimizer, gradients = make_optimizer(model), []
    share = dist.get_world_size() * micro_batches * backwards
    with torch_linear():
        for step in range(steps):
            model.step = step
            for micro in range(step * micro_batches, (step + 1) * micro_batches):
                for rank in range(dist.get_world_size()):
                    model.rank, model.micro = rank, micro
                    loop(model, lambda loss, **options: (loss / share).backward(**options), *batch(micro, rank))
            gradients.append({n: p.grad.clone() for n, p in model.named_parameters() if p.grad is not None})
            if before_step:
                before_step(model)
            if clip:
                torch.nn.utils.clip_grad_norm_(model.parameters(), clip)
            optimizer.step()
            optimizer.zero_grad()
    return gradients, trainable(model)


@dataclass
class Outcome:
    """Sizes are in elements. `traffic`, in whole models, and `gathers` are the last step's."""

    error: float
    gradient_error: float
    peak: int
    forward_peak: int
    left: int
    traffic: float
    gathers: int
    weights: dict = field(repr=False)

    def assert_right(self):
        assert self.error <= TOLERANCE, self
        assert self.gradient_error <= TOLERANCE, self

    def assert_flat(self, bound):
        self.assert_right()
        assert 0 < self.peak <= bound and 0 < self.forward_peak <= bound, (self, bound)
        assert self.left == 0, self


def train(
    model, loop=one_backward, *, steps=3, micro_batches=1, backwards=1, direct=False, dtype=torch.float32,
    prepare=None, zero=None, optimizer=sgd, before_step=None, **config
):  # fmt: skip
    """`loop` makes `backwards` backward calls. `direct` uses loss.backward(), and `prepare` gets the new engine."""
    model.to(device())
    start = trainable(model)
    clip = config.get("gradient_clipping")
    plain = copy.deepcopy(model)
    gradients, expected = train_plainly(plain, loop, steps, micro_batches, backwards, clip, optimizer, before_step)
    gradient_errors = []
    with engine_for(model, zero, optimizer, gradient_accumulation_steps=micro_batches * backwards, **config) as engine:
        if prepare:
            prepare(engine)
        meter = Meter(model)

        def backward(loss, **options):
            loss.backward(**options) if direct else engine.backward(loss, **options)
            meter.left = max(meter.left, gathered(meter.parameters))
            if model.step == steps - 1 and engine.is_gradient_accumulation_boundary():
                gradient_errors.append(gradient_distance(model, gradients[model.step]))
            if before_step and engine.is_gradient_accumulation_boundary():
                before_step(model)
            engine.step()

        for step in range(steps):
            model.step, model.rank = step, dist.get_rank()
            meter.traffic = meter.gathers = 0
            for micro in range(step * micro_batches, (step + 1) * micro_batches):
                model.micro = micro
                loop(engine, backward, *batch(micro, dtype=dtype))
        weights = weights_of(model)
    return Outcome(
        error=distance(expected, weights, start),
        gradient_error=max(gradient_errors),
        peak=meter.peak,
        forward_peak=meter.forward_peak,
        left=meter.left,
        traffic=meter.traffic / sum(p.ds_numel for p in model.parameters()),
        gathers=meter.gathers,
        weights=weights,
    )
