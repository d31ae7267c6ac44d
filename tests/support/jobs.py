"""Runs one whole program under ZeRO-3 and under plain data parallelism, on the same ranks, and compares the results.

A program takes a `Job` and returns tensors by name. It may make several engines.
"""

import contextlib
import copy
import warnings

import deepspeed
import torch
import torch.distributed as dist
from torch import nn

import zero3_ckpt
from tests.support import training

WIDTH = 8
PREFETCH = {"stage3_prefetch_bucket_size": 1000}
# These are DeepSpeed's defaults at this scale: biases are persistent, and the model fits both limits.
ROOMY = {**PREFETCH, "stage3_param_persistence_threshold": WIDTH, "stage3_max_reuse_distance": 10**9}
OFFLOAD = {"offload_optimizer": {"device": "cpu"}, "offload_param": {"device": "cpu"}}
SETTINGS = {"lean": {}, "prefetch": PREFETCH, "roomy": ROOMY, "offload": OFFLOAD}


def stack(depth=3, layer=nn.Linear):
    return nn.Sequential(*(nn.Sequential(layer(WIDTH, WIDTH), nn.Tanh()) for _ in range(depth)))


class PlainEngine:
    """Data parallelism behind the methods of DeepSpeed's engine."""

    def __init__(self, module, optimizer, micro_batches):
        self.module, self.optimizer, self.micro_batches, self.count = module, optimizer, micro_batches, 0

    def __call__(self, *args, **kwargs):
        return self.module(*args, **kwargs)

    def backward(self, loss):
        (loss / self.micro_batches).backward()

    def step(self):
        self.count += 1
        if self.count % self.micro_batches == 0:
            for group in self.optimizer.param_groups:
                for parameter in group["params"]:
                    _average_gradient(parameter)
            self.optimizer.step()
            self.optimizer.zero_grad()


def _average_gradient(parameter):
    """As under DDP, a parameter that no rank used keeps None."""
    users = torch.tensor([float(parameter.grad is not None)], device=parameter.device)
    dist.all_reduce(users)
    if users.item():
        gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        # A gradient has its parameter's strides, and NCCL refuses a tensor that is not contiguous.
        parameter.grad = gradient.contiguous() / dist.get_world_size()
        dist.all_reduce(parameter.grad)


class Job:
    def __init__(self, is_plain=False, zero=None, **config):
        self.is_plain, self.zero, self.config, self.engines = is_plain, zero or {}, config, []

    def engine(self, model, optimizer=training.sgd, micro_batches=1, zero=None, **config):
        if not hasattr(next(model.parameters()), "ds_id"):
            model.to(training.device())
        chosen = optimizer(model) if optimizer and any(p.requires_grad for p in model.parameters()) else None
        if self.is_plain:
            return PlainEngine(model, chosen, micro_batches)
        config = training.make_config(
            {**self.zero, **(zero or {})}, gradient_accumulation_steps=micro_batches, **self.config, **config
        )
        self.engines.append(deepspeed.initialize(model=model, optimizer=chosen, config=config)[0])
        return self.engines[-1]

    def engine_from_config(self, model, zero, optimizer):
        """DeepSpeed builds the optimizer itself."""
        config = training.make_config(zero, optimizer=copy.deepcopy(optimizer))
        self.engines.append(deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)[0])
        return self.engines[-1]

    def init(self):
        if self.is_plain:
            return training.device()
        return deepspeed.zero.Init(config_dict_or_path=training.make_config(self.zero, **self.config))

    def gathered(self, parameters, **options):
        return deepspeed.zero.GatheredParameters(list(parameters), enabled=not self.is_plain, **options)

    def batch(self, step, *shape):
        generator = torch.Generator().manual_seed(100 * step + dist.get_rank())
        return torch.randn(shape or (3, WIDTH), generator=generator, device="cpu").to(training.device())

    def train(self, engine, steps=3, loss=None):
        dtype = next(engine.module.parameters()).dtype
        for step in range(steps):
            engine.backward(loss(step) if loss else engine(self.batch(step).to(dtype)).float().pow(2).mean())
            engine.step()

    def run(self, program):
        torch.manual_seed(0)
        try:
            with training.torch_linear() if self.is_plain else contextlib.nullcontext():
                return program(self)
        finally:
            for engine in reversed(self.engines):
                engine.destroy()


def weights(*models):
    """Joins the shards itself, so that the result depends on no gather of the patch's."""
    found = {}
    for index, model in enumerate(models):
        for name, parameter in getattr(model, "module", model).named_parameters():
            if hasattr(parameter, "ds_tensor"):
                own = parameter.ds_tensor.detach().to(training.device(), copy=True)
                shards = [torch.empty_like(own) for _ in range(dist.get_world_size())]
                dist.all_gather(shards, own)
                value = torch.cat(shards)[: parameter.ds_numel].view(parameter.ds_shape)
            else:
                value = parameter.detach().clone()
            found[f"{index}.{name}"] = value.float()
    return found


def own_part(parameter, rank):
    """The elements that this rank's shard stands for, in a plain parameter or in a sharded one on that rank."""
    if hasattr(parameter, "ds_tensor"):
        return parameter.ds_tensor.data
    return parameter.data.view(-1).chunk(dist.get_world_size())[rank]


def assert_like_plain(program, zero=None, tolerance=1e-5, **config):
    expected = Job(is_plain=True).run(program)
    torch.testing.assert_close(Job(False, zero, **config).run(program), expected, atol=tolerance, rtol=0)


def assert_like_stock(program, zero=None, tolerance=1e-5, **config):
    with training.stock():
        expected = Job(False, zero, **config).run(program)
    torch.testing.assert_close(Job(False, zero, **config).run(program), expected, atol=tolerance, rtol=0)


@contextlib.contextmanager
def our_warnings():
    """Yields a list that holds their texts once the block has ended."""
    messages = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield messages
    messages += [str(warning.message) for warning in caught if warning.category is zero3_ckpt.Zero3CkptWarning]


def on_nvme(folder):
    nvme = {"device": "nvme", "nvme_path": str(folder)}
    return {
        "offload_param": {**nvme, "max_in_cpu": 0, "buffer_count": 5, "buffer_size": 2**20},
        "offload_optimizer": nvme,
        "sub_group_size": 2**20,
        "reduce_bucket_size": 2**20,
        "stage3_prefetch_bucket_size": 2**20,
    }
