"""A job that saves and resumes. Every rank has the same batch, so its course does not depend on their number."""

import contextlib
import sys
import warnings
from dataclasses import dataclass, field
from unittest import mock

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state
from torch import nn

import zero3_ckpt
from tests.support import training

STEPS = 3


class Network(nn.Module):
    """It has a frozen layer, a tied weight, a buffer, sizes that need padding, and a weight smaller than the job."""

    def __init__(self, width, frozen, has_extra_layer):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(4))
        self.head = nn.Linear(width, width)
        self.head.weight = self.layers[1].weight
        self.gain = nn.Parameter(torch.rand(()) + 0.5)
        self.register_buffer("shift", torch.randn(width))
        self.layers[frozen].requires_grad_(False)
        if has_extra_layer:
            self.layers.append(nn.Linear(width, width))

    def forward(self, inputs):
        self.shift.add_(0.125)
        for layer in self.layers:
            inputs = layer(inputs + self.shift.to(inputs.dtype)).tanh()
        return (self.head(inputs) * self.gain).float().pow(2).mean()


class BlockwiseSGD(torch.optim.SGD):
    """Like an 8-bit optimizer, it keeps one scale for each block of elements."""

    def step(self):
        for parameter in (parameter for group in self.param_groups for parameter in group["params"]):
            self.state[parameter]["scales"] = parameter.detach()[::4].clone()
        super().step()


class NormedSGD(torch.optim.SGD):
    """It keeps a scalar that describes the whole shard."""

    def step(self):
        for parameter in (parameter for group in self.param_groups for parameter in group["params"]):
            self.state[parameter]["norm"] = parameter.detach().norm()
        super().step()


@dataclass(frozen=True)
class Setup:
    optimizer: str = "AdamW"
    options: dict = field(default_factory=dict)
    zero: dict = field(default_factory=dict)
    config: dict = field(default_factory=dict)
    width: int = 7
    frozen: int = 0
    has_extra_layer: bool = False
    groups: tuple = (("weight",), ("bias", "gain"))
    is_stock: bool = False

    def build(self, seed):
        torch.manual_seed(seed)
        model = Network(self.width, self.frozen, self.has_extra_layer)
        groups = []
        for endings in self.groups:
            members = [p for name, p in model.named_parameters() if p.requires_grad and name.endswith(endings)]
            settings = {"lr": 0.01, "weight_decay": 0.1} if "weight" in endings else {"lr": 0.003, "weight_decay": 0.0}
            groups.append({"params": members, **settings})
        kind = globals().get(self.optimizer) or getattr(torch.optim, self.optimizer)
        optimizer = kind(groups, **self.options)
        return model, optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.8**step)

    @contextlib.contextmanager
    def engine(self, seed):
        model, optimizer, scheduler = self.build(seed)
        batch = {"train_micro_batch_size_per_gpu": 6 // dist.get_world_size()}
        config = training.make_config(self.zero, **batch | self.config)
        with training.stock() if self.is_stock else contextlib.nullcontext(), warnings.catch_warnings():
            engine = deepspeed.initialize(model=model, optimizer=optimizer, lr_scheduler=scheduler, config=config)[0]
            warnings.simplefilter("error", zero3_ckpt.Zero3CkptWarning)
            try:
                yield engine
            finally:
                engine.destroy()


def batch(step, width):
    return torch.randn(3, width, generator=torch.Generator().manual_seed(step))


def train(engine):
    inputs = {"device": engine.device, "dtype": engine.module.gain.dtype}
    for step in range(engine.global_steps, engine.global_steps + STEPS):
        engine.backward(engine(batch(step, len(engine.module.shift)).to(**inputs)))
        engine.step()


def plain_weights(setup):
    """The weights of plain PyTorch after both legs."""
    model, optimizer, scheduler = setup.build(seed=0)
    for step in range(2 * STEPS):
        model(batch(step, setup.width)).backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
    return {name: parameter.detach() for name, parameter in model.named_parameters()}


def snapshot(engine):
    """All that a resumed job depends on, whole. It is NumPy, so that it can leave the rank."""
    zero = engine.optimizer
    weights, masters, states = {}, {}, {}
    for name, parameter in engine.module.named_parameters():
        with deepspeed.zero.GatheredParameters(parameter):
            weights[name] = parameter.detach().clone()
    for master, sub_group in zip(zero.fp32_partitioned_groups_flat, zero.fp16_groups, strict=True):
        for parameter in sub_group:
            name = engine.param_names[parameter]
            masters[name] = safe_get_full_fp32_param(parameter)
            own = zero.optimizer.state.get(master) or zero.optimizer.state.get(parameter, {})
            for key, value in list(own.items()):
                is_scalar = not torch.is_tensor(value) or value.dim() == 0
                state = torch.as_tensor(value) if is_scalar else safe_get_full_optimizer_state(parameter, key)
                states[f"{name}.{key}"] = state
    groups = sorted((group["lr"], group["weight_decay"]) for group in zero.optimizer.param_groups)
    progress = [engine.global_steps, engine.global_samples, engine.skipped_steps, engine.lr_scheduler.last_epoch]
    rest = {"groups": torch.tensor(groups), "progress": torch.tensor(progress), "scale": torch.tensor(zero.loss_scale)}
    parts = {"weights": weights, "buffers": {"shift": engine.module.shift}}
    parts |= {"masters": masters, "states": states, "rest": rest}
    return {
        kind: {name: value.detach().cpu().double().numpy() for name, value in part.items()}
        for kind, part in parts.items()
    }


def save(setup, folder, **options):
    """Returns the state that was saved, and that of the unbroken run."""
    with setup.engine(seed=0) as engine:
        train(engine)
        engine.save_checkpoint(folder, client_state={"note": torch.tensor([dist.get_rank()])}, **options)
        saved = snapshot(engine)
        train(engine)
        return saved, snapshot(engine)


def resume(setup, folder, **options):
    """Returns the state before the load, after it, and after training on."""
    with setup.engine(seed=1) as engine:
        before = snapshot(engine)
        engine.load_checkpoint(folder, **options)
        loaded = snapshot(engine)
        train(engine)
        return before, loaded, snapshot(engine)


def refusal(setup, folder, **options):
    """Returns the error's text, having seen that nothing was loaded and that the engine still trains."""
    with setup.engine(seed=1) as engine:
        before = snapshot(engine)
        try:
            engine.load_checkpoint(folder, **options)
        except zero3_ckpt.Zero3CkptError as error:
            torch.testing.assert_close(snapshot(engine), before, rtol=0, atol=0)
            train(engine)
            return str(error)
    raise AssertionError("the checkpoint was loaded")


def convert(folder, tag):
    """Makes a universal checkpoint with DeepSpeed's own tool."""
    from deepspeed.checkpoint import ds_to_universal

    words = ["ds_to_universal", "--input_folder", f"{folder}/{tag}", "--output_folder", f"{folder}/{tag}_universal"]
    with mock.patch.object(sys, "argv", [*words, "--num_extract_workers", "1", "--num_merge_workers", "1"]):
        ds_to_universal.main(ds_to_universal.parse_arguments())
