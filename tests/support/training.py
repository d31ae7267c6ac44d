"""Trains a model under ZeRO-3 and in plain PyTorch, and measures what ZeRO-3 gathered."""

import contextlib
import copy
import ctypes
from dataclasses import dataclass, field

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_grad

import zero3_ckpt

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
_TORCH_LINEAR = torch._C._nn.linear


def device():
    return torch.device(deepspeed.get_accelerator().current_device_name())


def make_config(zero=None, **config):
    return {
        "train_micro_batch_size_per_gpu": 3,
        "gradient_clipping": 0.0,
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        "zero_optimization": {**KEEP_NOTHING, **(zero or {})},
        **config,
    }


def sgd(model):
    return torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=LEARNING_RATE)


@contextlib.contextmanager
def stock():
    zero3_ckpt.uninstall()
    try:
        yield
    finally:
        zero3_ckpt.install()


@contextlib.contextmanager
def engine_for(model, zero=None, optimizer=sgd, **config):
    engine = deepspeed.initialize(model=model, optimizer=optimizer(model), config=make_config(zero, **config))[0]
    try:
        yield engine
    finally:
        # 0.16 deletes this buffer even where the settings made none.
        vars(engine.optimizer).setdefault("_DeepSpeedZeroOptimizer_Stage3__ipg_bucket_flat_buffer", None)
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


def one_backward(model, backward, a, b):
    backward(model(a, b))


def take_steps(engine, count=1, first=0):
    for step in range(first, first + count):
        engine.backward(engine(*batch(step)))
        engine.step()


def is_gathered(parameter):
    return parameter.ds_status.name != "NOT_AVAILABLE"


def gathered(model):
    return sum(p.ds_numel for p in model.parameters() if is_gathered(p) and not (p.ds_persist or p.is_external_param))


def weights_of(model):
    weights = {}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            weights[name] = safe_get_full_fp32_param(parameter).to(device())
    return weights


class _Mallinfo(ctypes.Structure):
    _fields_ = [("counters", ctypes.c_size_t * 10)]


def allocated_bytes():
    """On a GPU, the peak since the last call."""
    if device().type == "cuda":
        peak = torch.cuda.max_memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        return peak
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = _Mallinfo
    counters = mallinfo().counters
    return counters[4] + counters[7]  # mapped, and in use in the arenas


class Meter:
    """Samples after every gather, which is the only time that the amount gathered can rise."""

    def __init__(self, model, count_bytes=False):
        self.model = model
        # Only on request: mallinfo walks the heap, which takes ever longer in a reused rank.
        self.allocated_bytes = allocated_bytes if count_bytes else lambda: 0
        self.peak = self.forward_peak = self.left = self.traffic = self.peak_bytes = 0
        for parameter in model.parameters():
            parameter.all_gather_coalesced = self._sampling(parameter.all_gather_coalesced)

    def _sampling(self, gather):
        def sample(parameters, *args, **kwargs):
            handle = gather(parameters, *args, **kwargs)
            self.traffic += sum(p.ds_numel for p in parameters)
            if torch._C._current_graph_task_id() != -1:
                self.peak = max(self.peak, gathered(self.model))
                self.peak_bytes = max(self.peak_bytes, self.allocated_bytes())
            else:
                self.forward_peak = max(self.forward_peak, gathered(self.model))
            return handle

        return sample


def distance(expected, actual, start):
    """The worst parameter's error, over its update. The floor is for float32 rounding of a weight that barely moves."""
    assert expected.keys() == actual.keys()
    errors = [
        (expected[name] - actual[name]).abs().max()
        / ((expected[name] - start[name]).abs().max() + 2e-3 * expected[name].abs().max() + 1e-9)
        for name in expected
    ]
    return torch.stack(errors).max().item()


def trainable(model):
    return {name: p.detach().clone() for name, p in model.named_parameters() if p.requires_grad}


def train_plainly(model, loop, steps, micro_batches, backwards, clip):
    """One process plays every rank. Returns each step's gradients and the last weights."""
    optimizer, gradients = sgd(model), []
    share = dist.get_world_size() * micro_batches * backwards
    with torch_linear():
        for step in range(steps):
            model.step = step
            for micro in range(step * micro_batches, (step + 1) * micro_batches):
                for rank in range(dist.get_world_size()):
                    model.rank, model.micro = rank, micro
                    loop(model, lambda loss, **options: (loss / share).backward(**options), *batch(micro, rank))
            gradients.append({n: p.grad.clone() for n, p in model.named_parameters() if p.grad is not None})
            if clip:
                torch.nn.utils.clip_grad_norm_(model.parameters(), clip)
            optimizer.step()
            optimizer.zero_grad()
    return gradients, trainable(model)


@dataclass
class Outcome:
    """Sizes are in elements. `traffic` is the last step's, in whole models."""

    error: float
    gradient_error: float
    peak: int
    forward_peak: int
    left: int
    traffic: float
    growth_bytes: int | None
    weights: dict = field(repr=False)

    def assert_right(self):
        assert self.error <= TOLERANCE, self
        assert self.gradient_error <= TOLERANCE, self

    def assert_flat(self, bound):
        self.assert_right()
        assert self.peak <= bound, (self, bound)
        assert self.left == 0, self


def train(
    model, loop=one_backward, *, steps=3, micro_batches=1, backwards=1, direct=False, check_gradients=False,
    count_bytes=False, dtype=torch.float32, prepare=None, zero=None, **config
):  # fmt: skip
    """`loop` makes `backwards` backward calls. `direct` uses loss.backward(), and `prepare` gets the new engine."""
    model.to(device())
    start = trainable(model)
    clip = config.get("gradient_clipping")
    gradients, expected = train_plainly(copy.deepcopy(model), loop, steps, micro_batches, backwards, clip)
    gradient_error = 0.0
    with engine_for(model, zero, gradient_accumulation_steps=micro_batches * backwards, **config) as engine:
        if prepare:
            prepare(engine)
        meter = Meter(model, count_bytes)

        def backward(loss, **options):
            nonlocal gradient_error
            loss.backward(**options) if direct else engine.backward(loss, **options)
            meter.left = max(meter.left, gathered(model))
            if check_gradients and engine.is_gradient_accumulation_boundary():
                actual = {n: safe_get_full_grad(p).to(device()) for n, p in model.named_parameters() if p.requires_grad}
                wanted = {n: gradients[model.step].get(n, torch.zeros_like(g)) for n, g in actual.items()}
                scale = max(gradient.abs().max().item() for gradient in wanted.values())
                gradient_error = max(
                    gradient_error, *((wanted[n] - actual[n]).abs().max().item() / scale for n in actual)
                )
            engine.step()

        for step in range(steps):
            model.step, model.rank = step, dist.get_rank()
            meter.allocated_bytes()
            meter.traffic = meter.peak_bytes = 0
            before = meter.allocated_bytes()
            for micro in range(step * micro_batches, (step + 1) * micro_batches):
                model.micro = micro
                loop(engine, backward, *batch(micro, dtype=dtype))
        weights = weights_of(model)
    return Outcome(
        error=distance(expected, weights, start),
        gradient_error=gradient_error,
        peak=meter.peak,
        forward_peak=meter.forward_peak,
        left=meter.left,
        traffic=meter.traffic / sum(p.ds_numel for p in model.parameters()),
        growth_bytes=meter.peak_bytes - before if count_bytes else None,
        weights=weights,
    )
