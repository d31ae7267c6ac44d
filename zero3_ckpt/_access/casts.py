"""Makes a change of a sharded parameter's dtype last.

[Note: casts]
A cast that every rank makes is passed on to the shards. A trained weight keeps its float32 master. Its shard leaves the
optimizer's flat buffer, which has one dtype, and is made again from the master whenever the optimizer has put it back.
Views that were taken before keep the old values, as in plain PyTorch.

Any other cast *passes*: it holds for reads until the weight is next gathered. That is so if one rank casts alone, as it
may to save in another dtype, inside a forward, and where DeepSpeed decides the shards' dtype.
"""

import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import nn

from zero3_ckpt._access import peers, views
from zero3_ckpt._access.weight import ACCESS, WeightAccess, channels_of
from zero3_ckpt._channel.channel import Channel
from zero3_ckpt._compat import engines, module_tree
from zero3_ckpt._compat.torch_internals import get_data, outside_modes, set_data
from zero3_ckpt._core.dtypes import LASTING
from zero3_ckpt._core.param import RECORD, ShardedParam, is_sharded, weight_of
from zero3_ckpt._core.streams import Streams
from zero3_ckpt._errors import Zero3CkptWarning

_FIXED_DTYPE = (
    "Your code cast a sharded weight whose dtype DeepSpeed decides, because the config enables bf16 or fp16, the shard "
    "is quantized or on NVMe, or the new dtype is no float of 16 bits or more. Reads and saves get the new dtype until "
    "the weight is next gathered, which goes back to the old one. To compute in another dtype, change the config."
)
_NOBODY_CAME = (
    "This rank cast a sharded weight, and waited five minutes for the others to do the same or to go on. So the cast "
    "holds only until the weight is next gathered. If all ranks cast, put a barrier before that. If one does, have the "
    "others wait for it in a barrier."
)
_SHARD_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)  # Every backend can send these.


@contextmanager
def following(weights: Iterable[WeightAccess]) -> Iterator[None]:
    """Surrounds code that may change the dtype of released parameters, on this rank or on all."""
    before = {weight: weight.own_data() for weight in weights if _is_idle(weight) and not weight.is_lent()}
    yield
    changed = [weight for weight, data in before.items() if weight.dtype() != data.dtype]
    by_channel: dict[Channel, dict[WeightAccess, torch.dtype]] = defaultdict(dict)
    for weight in changed:
        weight.sharded.was_cast()
        if _has_to_follow(weight):
            by_channel[weight.channel()][weight] = weight.dtype()
        elif weight.dtype() != weight.parameter.ds_tensor.dtype:
            warnings.warn(_FIXED_DTYPE, Zero3CkptWarning, stacklevel=1)
    for channel, wanted in by_channel.items():
        first, dtype = next(iter(wanted.items()))
        topic = f"cast {len(wanted)} weights from number {first.sharded.index} to {dtype}"
        outcome = peers.try_to_meet(channel, topic)
        if outcome.has_met():
            for weight in wanted:
                views.part_from(weight, before[weight] if weight.is_whole_here() else None)
            peers.insist(channel, "cast its shards", "None has changed.")  # A rank may still be reading the old ones.
            _cast_shards(wanted)
            continue
        for weight, dtype in wanted.items():
            weight.sharded.casts.cast_alone(dtype, before[weight])
        if outcome.has_timed_out:
            warnings.warn(_NOBODY_CAME, Zero3CkptWarning, stacklevel=1)


def follow_gathered(weights: Iterable[WeightAccess]) -> None:
    """Call this on all ranks before DeepSpeed stores weights that the user's code has gathered and changed."""
    if cast := {weight: weight.dtype() for weight in weights if _is_idle(weight) and _has_to_follow(weight)}:
        for weight in cast:
            views.part_from(weight, weight.own_data())
        _cast_shards(cast)


@contextmanager
def through_sharding(module: nn.Module) -> Iterator[None]:
    """Surrounds the sharding of a new module's own parameters, for which `zero.Init` may give them its dtype.

    A constructor that ends in `self.to(dtype)` has cast its children for good, and these have to match them.
    """
    own = {parameter: parameter.dtype for parameter in module_tree.own_parameters(module) if not is_sharded(parameter)}
    yield
    converted = {vars(p)[ACCESS]: dtype for p, dtype in own.items() if ACCESS in vars(p) and p.dtype != dtype}
    if converted:
        lasting = {weight.casts.lasting for weight in _records(module_tree.parameters(module))}
        _cast_shards({weight: dtype for weight, dtype in converted.items() if dtype in lasting})


@outside_modes
def prepare_for_engine(engine: engines.Engine, model: nn.Module) -> None:
    """Takes casts back if the config has a dtype. If it has none, the trained shards need a common one for now."""
    parameters = list(module_tree.parameters(model))
    weights = [weight for weight in _records(parameters) if weight.can_be_cast()]
    cast = [weight for weight in weights if weight.casts.lasting is not None]
    if not cast:
        return
    if (fixed := engines.dtype_in_config(engine)) is not None:
        # DeepSpeed leaves the other shards as `zero.Init` made them, even if that is not the config's dtype.
        others = {weight.parameter.ds_tensor.dtype for weight in weights if weight.casts.lasting is None}
        others_are_fixed = others.intersection(_SHARD_DTYPES) <= {fixed}
        for weight in cast:
            weight.cast_shard(fixed if others_are_fixed else weight.casts.original)
            weight.casts.forget()  # DeepSpeed may go on to keep it in float32.
        return
    trained = [parameter for parameter in parameters if parameter.requires_grad]
    if len({parameter.dtype for parameter in trained}) > 1:
        for parameter in trained:
            _widen_for_optimizer(parameter)


def _widen_for_optimizer(parameter: nn.Parameter) -> None:
    """Casts it to float32 until the engine restores its cast, whether it is sharded already or is about to be."""
    dtype = parameter.dtype
    if not is_sharded(parameter):
        vars(parameter)[LASTING] = dtype
        set_data(parameter, get_data(parameter).float())
    elif (weight := weight_of(parameter)).can_be_cast():
        weight.cast_shard(torch.float32)
        weight.casts.lasting = dtype


def _records(parameters: Iterable[nn.Parameter]) -> list[ShardedParam]:
    return [vars(parameter)[RECORD] for parameter in parameters if RECORD in vars(parameter)]


def _is_idle(weight: WeightAccess) -> bool:
    return not weight.is_unpatched and not any(state.is_busy() for state in weight.states())


def _has_to_follow(weight: WeightAccess) -> bool:
    """Whether its shard has another dtype than the parameter, and can take the parameter's."""
    if weight.dtype_fixed_by or weight.dtype() not in _SHARD_DTYPES or not weight.sharded.can_be_cast():
        return False
    return weight.dtype() != weight.parameter.ds_tensor.dtype


def _cast_shards(wanted: dict[WeightAccess, torch.dtype]) -> None:
    streams = Streams()
    with peers.changing_shards(channels_of(wanted)):
        streams.synchronize()  # Other streams may still be reading the old shards.
        for weight, dtype in wanted.items():
            weight.sharded.cast_shard(dtype)
        streams.synchronize()
