"""Finds out whether an optimizer computes the same on ZeRO-3's flat shards as on whole tensors.

Adam treats each element alone, so it does. Adafactor, LAMB and Shampoo use a tensor's rows, columns or norm. The probe
trains two small matrices both ways with new optimizers of the user's class, and compares the results.
"""

import inspect
import random
import warnings
from contextlib import ExitStack
from typing import Any

import numpy
import torch
from deepspeed.runtime.zero.utils import is_zero_supported_optimizer
from torch import Tensor, nn

from zero3_ckpt._compat.engines import Engine
from zero3_ckpt._errors import Zero3CkptWarning

_SHAPE = (2, 8, 6)  # Two matrices.
_STEPS = 3
_LEARNING_RATE = 0.01  # The user's may still be zero, at the start of a warm-up.
_TOLERANCE = 0.01  # It is relative to the largest update, and far above rounding.


def warn_if_shapes_matter(engine: Engine) -> None:
    optimizer = engine.basic_optimizer
    if is_zero_supported_optimizer(optimizer) or getattr(engine.optimizer, "use_muon", False):
        return  # DeepSpeed has tested these, and gives its own Muon whole gradients.
    if needs_whole_tensors(optimizer, engine.optimizer.fp32_partitioned_groups_flat[0].device):
        warnings.warn(
            f"{type(optimizer).__name__} needs each parameter's shape or all of its elements, but ZeRO-3 gives it "
            "one flat shard of many parameters. It will train, but not compute what it does in plain PyTorch. Use an "
            "optimizer that treats each element alone, such as AdamW, Lion or SGD, or train without ZeRO.",
            Zero3CkptWarning,
            stacklevel=1,
        )


def needs_whole_tensors(optimizer: torch.optim.Optimizer, device: torch.device) -> bool:
    """The optimizer itself is not touched. The answer is False if the probe cannot build or run one of its class."""
    # Layer-wise decay makes many groups that differ only in their learning rates.
    distinct = {repr(options): options for options in map(_options_of, optimizer.param_groups)}
    devices = [] if device.type == "cpu" else [device]
    with torch.random.fork_rng(devices, device_type=device.type), warnings.catch_warnings(), ExitStack() as undo:
        undo.callback(random.setstate, random.getstate())
        undo.callback(numpy.random.set_state, numpy.random.get_state())
        warnings.simplefilter("ignore")
        return any(_do_results_differ(optimizer, options, device) for options in distinct.values())


def _options_of(group: dict[str, Any]) -> dict[str, Any]:
    options = {key: value for key, value in group.items() if key not in ("params", "param_names", "initial_lr")}
    if options.get("lr") is not None:
        options["lr"] = _LEARNING_RATE
    return options


def _do_results_differ(optimizer: torch.optim.Optimizer, options: dict[str, Any], device: torch.device) -> bool:
    generator = torch.Generator().manual_seed(0)
    values = torch.randn(1 + _STEPS, *_SHAPE, generator=generator, device="cpu", dtype=torch.float32).to(device)
    values[:, 1] *= 10  # A norm of both matrices then differs much from the first one's.
    try:
        whole = torch.stack(_train(optimizer, options, list(values.unbind(1))))
    except Exception:
        return False  # The class needs arguments or a closure that only the user's code has.
    try:
        flat = values.flatten(1)
        shards = [_train(optimizer, options, [shard])[0] for shard in flat.tensor_split(3, dim=1)]
    except Exception:
        return True
    error = (torch.cat(shards) - whole.flatten()).abs().max()
    return bool(error > _TOLERANCE * (whole - values[0]).abs().max())


def _train(like: torch.optim.Optimizer, options: dict[str, Any], series: list[Tensor]) -> list[Tensor]:
    """Each series is a parameter's first value, followed by its gradient in every step. Returns the last values."""
    parameters = [nn.Parameter(values[0].clone()) for values in series]
    accepted = inspect.signature(type(like)).parameters
    arguments = {key: value for key, value in like.defaults.items() if key in accepted}
    optimizer = type(like)([{**options, "params": parameters}], **arguments)
    for step in range(1, 1 + _STEPS):
        for parameter, values in zip(parameters, series, strict=True):
            parameter.grad = values[step].clone()
        optimizer.step()
    return [parameter.detach() for parameter in parameters]
