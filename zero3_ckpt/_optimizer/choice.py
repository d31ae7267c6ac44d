"""Chooses the placement of a new engine's optimizer, and makes sure that it fits the memory."""

import os
from dataclasses import dataclass

import psutil
import torch
from deepspeed.accelerator import get_accelerator
from deepspeed.runtime.zero.utils import is_zero_supported_optimizer
from torch import optim

from zero3_ckpt._compat import engines
from zero3_ckpt._core.context import agree
from zero3_ckpt._core.placement import Placement, owners_of
from zero3_ckpt._errors import Zero3CkptError
from zero3_ckpt._optimizer.groups import given_groups, with_members
from zero3_ckpt._optimizer.members import optimizers_in
from zero3_ckpt._optimizer.probe import Finding, probe

VARIABLE = "ZERO3_CKPT_PLACEMENT"
# These treat each element alone, and keep nothing outside a parameter's state. A subclass may do anything.
_TORCHS_ELEMENTWISE = (
    optim.Adadelta, optim.Adagrad, optim.Adam, optim.AdamW, optim.Adamax, optim.ASGD, optim.NAdam, optim.RAdam,
    optim.RMSprop, optim.Rprop, optim.SGD,
)  # fmt: skip
_DEEPSPEEDS_ELEMENTWISE = ("deepspeed.ops.adam", "deepspeed.ops.adagrad", "deepspeed.ops.lion")
_WAYS_TO_TENSORS = {"grad", "data", "param_groups", "parameters", "named_parameters"}
_DESCRIPTIONS = {
    Placement.FLAT: "flat shards",
    Placement.SHARDS: "each parameter's shard",
    Placement.OWNERS: "whole tensors, each on one rank",
    Placement.REPLICAS: "whole tensors, on every rank",
}


@dataclass(frozen=True)
class Choice:
    """What `OptimizerState` needs to know, and a sentence for the log."""

    placement: Placement
    shows_flat_state: bool
    description: str


def choose(engine: engines.Engine) -> Choice:
    """Every rank has to call this. It raises on all or none, and changes nothing."""
    zero, optimizer = engine.optimizer, engine.basic_optimizer
    is_known = _is_known_to_suit_flat_shards(engine)
    if (wanted := _wanted()) is not None and not (is_known and _needs_flat_shards(engine)):
        finding = Finding(wanted, f"{VARIABLE} says so")
    elif not is_known and _has_foreign_code_in_its_step(optimizer):
        finding = Finding(Placement.REPLICAS, "code around its step uses weights or gradients")
    elif is_known:
        finding = Finding(Placement.FLAT, "")
    else:
        with with_members(optimizer, given_groups(engine).members):
            trained = [parameter for sub_group in zero.fp16_groups for parameter in sub_group]
            finding = probe(optimizer, trained, zero.fp32_partitioned_groups_flat[0].device)
    placement = finding.placement
    if placement is not Placement.FLAT:  # Trials may end differently on different devices.
        order = list(Placement)
        (highest,) = agree(engines.process_group(engine), order.index(placement))
        placement = order[highest]
    if zero.swap_optimizer and placement is Placement.SHARDS:
        _refuse_if_it_needs_its_parameters(optimizer)
        placement = Placement.FLAT  # DeepSpeed can swap only a flat state.
    description = f"{type(optimizer).__name__} steps {_DESCRIPTIONS[placement]} (placement {placement.value!r})"
    description += f", because {finding.reason}" if finding.reason else ""
    if placement in (Placement.OWNERS, Placement.REPLICAS):
        _check_memory(engine, placement, finding.state_bytes_each, description)
    is_in_one_table = not (zero.swap_optimizer or _uses_muon(engine) or len(engines.torch_optimizers(zero)) > 1)
    return Choice(placement, is_known and is_in_one_table, description)


def _refuse_if_it_needs_its_parameters(optimizer: optim.Optimizer) -> None:
    """On flat shards, a schedule-free `eval()` finds no state, and a wrapper loses its own when a layer is unused."""
    if callable(getattr(optimizer, "eval", None)) or len(optimizers_in(optimizer)) > 1:
        raise Zero3CkptError(
            f"{type(optimizer).__name__} needs a state for each parameter, which cannot be on NVMe. Offload the "
            f"optimizer to the CPU, or use AdamW. To step it as on stock all the same, set {VARIABLE}=flat."
        )


def _wanted() -> Placement | None:
    value = os.environ.get(VARIABLE, "").strip().lower()
    try:
        return Placement(value) if value else None
    except ValueError:
        names = ", ".join(placement.value for placement in Placement)
        raise Zero3CkptError(f"{VARIABLE}={value!r} is no placement. Set it to one of {names}, or unset it.") from None


def _needs_flat_shards(engine: engines.Engine) -> bool:
    """DeepSpeed's step has ways of its own for these, and builds a new Adagrad for its flat masters."""
    optimizer = engine.basic_optimizer
    is_deepspeeds = any(cls.__module__.startswith(_DEEPSPEEDS_ELEMENTWISE) for cls in type(optimizer).__mro__)
    return is_deepspeeds or _uses_muon(engine) or isinstance(optimizer, optim.Adagrad)


def _is_known_to_suit_flat_shards(engine: engines.Engine) -> bool:
    optimizer = engine.basic_optimizer
    is_elementwise = type(optimizer) in _TORCHS_ELEMENTWISE or is_zero_supported_optimizer(optimizer)
    return _needs_flat_shards(engine) or (is_elementwise and not _has_foreign_code_in_its_step(optimizer))


def _has_foreign_code_in_its_step(outermost: optim.Optimizer) -> bool:
    """The outermost optimizer's hooks do not count, since they run outside the engine's step."""
    optimizers = optimizers_in(outermost)
    tables = ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks")
    own_tables = [getattr(outermost, name, None) for name in tables]
    inner_tables = [getattr(inner, name, None) for inner in optimizers[1:] for name in tables]
    has_inner_hooks = any(table and table not in own_tables for table in inner_tables)
    return has_inner_hooks or any(map(_has_wrapper_that_uses_tensors, optimizers))


def _has_wrapper_that_uses_tensors(optimizer: optim.Optimizer) -> bool:
    """Schedulers, timers and profilers wrap `step` too, and must not cost the memory of replicas."""
    step = vars(optimizer).get("step")
    while step is not None and getattr(step, "__func__", step) is not type(optimizer).step:
        if (code := getattr(step, "__code__", None)) and not _WAYS_TO_TENSORS.isdisjoint(code.co_names):
            return True
        step = getattr(step, "__wrapped__", None)
    return False


def _uses_muon(engine: engines.Engine) -> bool:
    return getattr(engine.optimizer, "use_muon", False)


def _check_memory(engine: engines.Engine, placement: Placement, state_bytes_each: float, description: str) -> None:
    zero = engine.optimizer
    override = f"If it does treat each element alone, set {VARIABLE}=flat, with which it steps as on stock."
    if zero.swap_optimizer:
        raise Zero3CkptError(
            f"{description}. Its state cannot be on NVMe. Offload the optimizer to the CPU, or use AdamW. {override}"
        )
    group = engines.process_group(engine)
    sizes = [parameter.ds_numel for sub_group in zero.fp16_groups for parameter in sub_group]
    elements = sum(sizes)
    if placement is Placement.OWNERS:
        owners = owners_of(sizes, group.size())
        elements = sum(size for size, owner in zip(sizes, owners, strict=True) if owner == group.rank())
    master = zero.fp32_partitioned_groups_flat[0]
    needed = int(elements * (2 * master.itemsize + state_bytes_each))  # A master, a gradient and the state.
    free = _free_memory(master.device)
    (most_missing,) = agree(group, needed - free)
    if most_missing > 0:
        needed, free = agree(group, *((needed, free) if needed - free == most_missing else (0, 0)))
        fewer = "Use more ranks, train" if placement is Placement.OWNERS else "Train"
        raise Zero3CkptError(
            f"{description}. For that a rank needs {needed / 2**30:.2f} GiB of {master.device.type} memory, and has "
            f"{free / 2**30:.2f} GiB free. {fewer} fewer parameters, as with LoRA, offload the optimizer to a host "
            f"with more room, or use AdamW. {override}"
        )


def _free_memory(device: torch.device) -> int:
    accelerator = get_accelerator()
    if device.type == "cpu":
        ranks_on_node = int(os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("LOCAL_SIZE") or 1)
        return psutil.virtual_memory().available // ranks_on_node
    return accelerator.total_memory() - accelerator.memory_allocated()
