"""Makes torch's clipping functions act on ZeRO-3's gradients, which are in the optimizer's shards and not in `.grad`.

torch itself clips whatever does have a `.grad`, and the same is then done to the shards.
"""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from types import GeneratorType
from typing import Any

import torch
from torch import Tensor
from torch.nn import utils

from zero3_ckpt._compat import engines
from zero3_ckpt._core import readback
from zero3_ckpt._core.param import ShardedParam, is_sharded, weight_of
from zero3_ckpt._optimizer import norms
from zero3_ckpt._optimizer.gradient_shards import GradientShards
from zero3_ckpt._patches import Shared, patch_decorated

Parameters = Tensor | Iterable[Tensor]
_EPSILON = 1e-6  # torch adds this to the norm before it divides.
_ORDER = "_zero3_ckpt_order"  # This attribute marks a norm that was taken of no tensors, and holds its order.
_engines: list[GradientShards] = []


def include(undo: ExitStack, shards: GradientShards) -> None:
    """Lets the clipping functions reach these shards until `undo` is closed."""
    _engines.append(shards)
    undo.callback(_engines.remove, shards)
    _TORCH_FUNCTIONS.share(undo)


def _patch_torch(undo: ExitStack) -> None:
    # Scripts import these by name, often before the patch is installed.
    patch_decorated(undo, utils.clip_grad, "clip_grad.clip_grad_norm_", _clip_grad_norm)
    patch_decorated(undo, utils.clip_grad, "clip_grad._get_total_norm", _get_total_norm)
    patch_decorated(undo, utils.clip_grad, "clip_grad._clip_grads_with_norm_", _clip_grads_with_norm)
    patch_decorated(undo, utils.clip_grad, "clip_grad.clip_grad_value_", _clip_grad_value)


_TORCH_FUNCTIONS = Shared(_patch_torch)


def _clip_grad_norm(
    clip: Callable[..., Tensor],
    parameters: Parameters,
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    is_generator = isinstance(parameters, GeneratorType)  # torch warns if that is empty.
    parameters = _as_list(parameters)
    held = _held_in_shards(parameters)
    if not held:
        unchanged = (parameter for parameter in parameters) if is_generator else parameters
        return clip(unchanged, max_norm, norm_type, error_if_nonfinite, foreach)
    total = _total_norm(parameters, held, float(norm_type))
    if error_if_nonfinite:
        # This raises torch's own error.
        utils.get_total_norm([readback.to_host(total)], norm_type, error_if_nonfinite=True)
    utils.clip_grads_with_norm_(parameters, max_norm, total, foreach)
    return total


def _get_total_norm(
    get_norm: Callable[..., Tensor], tensors: Parameters, norm_type: float = 2.0, *args: Any, **kwargs: Any
) -> Tensor:
    """A loop that collects each `.grad` that is not None finds none. Only its next call says whose norm it wants."""
    tensors = _as_list(tensors)
    total = get_norm(tensors, norm_type, *args, **kwargs)
    if not tensors:
        setattr(total, _ORDER, float(norm_type))
    return total


def _clip_grads_with_norm(
    clip: Callable[..., None], parameters: Parameters, max_norm: float, total_norm: Tensor, foreach: bool | None = None
) -> None:
    parameters = _as_list(parameters)
    held = _held_in_shards(parameters)
    if held and hasattr(total_norm, _ORDER):
        total = _total_norm(parameters, held, vars(total_norm).pop(_ORDER))
        total_norm.copy_(readback.to_device(total, total_norm.device))
    clip(parameters, max_norm, total_norm, foreach)
    for shards, weights in held.items():
        # An overflow stays one, since infinity times zero is NaN. So the loss scaler still skips the step.
        factor = torch.clamp(float(max_norm) / (total_norm + _EPSILON), max=1.0)
        shards.change(weights, partial(_multiply, factor))


def _clip_grad_value(
    clip: Callable[..., None], parameters: Parameters, clip_value: float, foreach: bool | None = None
) -> None:
    parameters = _as_list(parameters)
    held = _held_in_shards(parameters)
    if not held or any(parameter.grad is not None for parameter in parameters):
        clip(parameters, clip_value, foreach)
    for shards, weights in held.items():
        scale = shards.loss_scale()
        keeps_overflow = scale != 1 or shards.optimizer.dtype == torch.float16
        shards.change(weights, partial(_clamp, float(clip_value) * scale, keeps_overflow))


def _as_list(parameters: Parameters) -> list[Tensor]:
    return [parameters] if isinstance(parameters, Tensor) else list(parameters)


def _held_in_shards(parameters: list[Tensor]) -> dict[GradientShards, list[ShardedParam]]:
    """For each engine, those of the parameters whose gradients it holds, in an order on which ranks agree."""
    weights = _weights_among(parameters)
    held = {shards: list(filter(shards.holds, weights)) for shards in _engines}
    return {shards: found for shards, found in held.items() if found}


def _weights_among(parameters: list[Tensor]) -> list[ShardedParam]:
    weights = {weight_of(parameter) for parameter in parameters if is_sharded(parameter)}
    return sorted(weights, key=lambda weight: weight.index)


def _total_norm(parameters: list[Tensor], held: dict[GradientShards, list[ShardedParam]], order: float) -> Tensor:
    found = [norms.of_trained(shards, weights, order) for shards, weights in held.items()]
    loss_scale = next(iter(held)).loss_scale()
    for weight in _weights_among(parameters):
        if weight.parameter.requires_grad and weight.size and not any(weight in shards.trained for shards in _engines):
            found.append(norms.of_left_out(weight, order, loss_scale))
    for parameter in parameters:
        if not is_sharded(parameter) and parameter.grad is not None:
            norm = torch.linalg.vector_norm(parameter.grad, order)
            found.append(norm.to(engines.device(), torch.float64).reshape(1))
    return torch.linalg.vector_norm(torch.cat(found), order).float()


def _multiply(factor: Tensor, shards: list[Tensor]) -> None:
    torch._foreach_mul_(shards, readback.to_device(factor, shards[0].device).reshape(()))


def _clamp(limit: float, keeps_overflow: bool, shards: list[Tensor]) -> None:
    for shard in shards:
        if keeps_overflow:
            shard.masked_fill_(shard.isinf(), torch.nan)  # Clamping leaves a NaN, so the loss scaler still sees it.
        most = min(limit, torch.finfo(shard.dtype).max)
        shard.clamp_(-most, most)
