"""Builds the core's objects for one model, from the bottom up."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch import nn

from zero3_ckpt._compat import engines, process_groups, releases
from zero3_ckpt._core.blocks import find_blocks
from zero3_ckpt._core.collectives import Collectives
from zero3_ckpt._core.context import CommContext
from zero3_ckpt._core.gathers.cache import Cache
from zero3_ckpt._core.gathers.device_memory import DeviceMemory
from zero3_ckpt._core.gathers.gatherer import Gatherer
from zero3_ckpt._core.gathers.prefetcher import Prefetcher
from zero3_ckpt._core.gradients.grad_sync import GradSync
from zero3_ckpt._core.gradients.reducer import Reducer
from zero3_ckpt._core.gradients.step import Step
from zero3_ckpt._core.hpz.gatherer import TwoLevelGatherer
from zero3_ckpt._core.hpz.nodes import nodes_for
from zero3_ckpt._core.hpz.reducer import TwoLevelReducer
from zero3_ckpt._core.param import ShardedParam, weights_in
from zero3_ckpt._core.self_check.checker import SelfCheck
from zero3_ckpt._core.sizes import Sizes
from zero3_ckpt._core.state import ModelState
from zero3_ckpt._core.streams import Streams
from zero3_ckpt._switches import Options, first_checked_steps

_DEFAULT_LIVE = 10**9  # This is DeepSpeed's default for stage3_max_live_parameters.


def state_of_engine(
    undo: ExitStack, engine: engines.Engine, options: Options, negotiated: Callable[..., Collectives] | None
) -> ModelState:
    """If the ranks may call different modules, `negotiated` makes the `Collectives` for that."""
    offload: engines.Offload = engines.offload_of(engine)
    optimizer = engines.optimizer_of(engine)
    model = offload.module
    weights = weights_in(model)
    quantizes = offload.zero_quantized_weights
    is_sequential = releases.gathers_sequentially(engine)

    prefetch = 0 if is_sequential else int(engine.zero_prefetch_bucket_size())
    live = int(engine.zero_max_live_parameters())
    # Uneven ranks would keep different weights, and a quantized copy cannot be compared with its shards.
    may_keep = negotiated is None and not quantizes
    reuse_distance = int(engine.zero_max_reuse_distance()) if may_keep else 0
    blocks, block_size = find_blocks(model, live if prefetch else 0)
    reduce_bucket = 0 if optimizer is None else int(optimizer.reduce_bucket_size)
    sizes = Sizes.choose(block_size, prefetch, live, reuse_distance, reduce_bucket)

    group = engines.process_group(engine)
    context = CommContext.of(group)
    rank_check = context.new_rank_check(group)
    streams = Streams(None if optimizer is None else optimizer.reduce_and_partition_stream)
    check = SelfCheck(
        options.first_checked_steps, model, weights, sizes.scratch, streams, rank_check, optimizer, quantizes
    )
    reducer = None
    nodes = nodes_for(weights, engines.may_quantize(engine))
    for used in [group] if nodes is None else [group, nodes.inside, nodes.across]:
        process_groups.extend_timeout(used)
    if nodes is None:
        gatherer = Gatherer(streams, rank_check, check.weights, _swapper_of(weights), quantizes, is_sequential)
        if check.gradients is not None:
            reducer = Reducer(optimizer, streams, rank_check, check.gradients)
    else:
        is_uneven = negotiated is not None
        gatherer = TwoLevelGatherer(streams, rank_check, check.weights, nodes, weights, sizes, is_sequential, is_uneven)
        if check.gradients is not None:
            reducer = TwoLevelReducer(optimizer, streams, rank_check, check.gradients, nodes)
    if negotiated is None:
        collectives = Collectives(gatherer, reducer, check)
    else:
        collectives = negotiated(undo, weights, sizes, gatherer, reducer, check)

    step = None
    if reducer is not None:
        grad_sync = GradSync(undo, reducer, collectives, sizes, _in_sharded_blocks(blocks), options.eager_reduce)
        step = Step(engine, grad_sync, collectives)
    memory = DeviceMemory.shared()
    cache = Cache(model, weights, sizes, gatherer, memory, optimizer)
    memory.add(undo, cache)
    prefetcher = Prefetcher(collectives, cache, sizes, weights, context.prefetchers)
    state = ModelState(undo, model, blocks, sizes, collectives, prefetcher, step, context.states)
    context.add_engine(undo, state)
    return state


def state_without_engine(undo: ExitStack, model: nn.Module) -> ModelState:
    """Such a model has the block in use and the next one gathered, and keeps nothing."""
    weights = weights_in(model)
    blocks, block_size = find_blocks(model, _DEFAULT_LIVE)
    sizes = Sizes.choose(block_size, prefetch=1, live=_DEFAULT_LIVE, reuse_distance=0)
    rank_check = CommContext.of(weights[0].group).new_rank_check(weights[0].group)
    streams = Streams()
    check = SelfCheck(first_checked_steps(), model, weights, sizes.scratch, streams, rank_check)
    nodes = nodes_for(weights)
    if nodes is None:
        gatherer = Gatherer(streams, rank_check, check.weights, _swapper_of(weights))
    else:
        gatherer = TwoLevelGatherer(streams, rank_check, check.weights, nodes, weights, sizes)
    collectives = Collectives(gatherer, None, check)
    cache = Cache(model, weights, sizes, gatherer, DeviceMemory())
    prefetcher = Prefetcher(collectives, cache, sizes, weights, siblings=())
    return ModelState(undo, model, blocks, sizes, collectives, prefetcher, step=None, siblings=None)


def _swapper_of(weights: list[ShardedParam]) -> Any:
    """DeepSpeed's object that reads shards from NVMe, if any lie there."""
    return next((weight.parameter.nvme_swapper for weight in weights if weight.parameter.nvme_swapper), None)


def _in_sharded_blocks(blocks: list[nn.Module]) -> set[ShardedParam]:
    """The weights of those blocks that have to be gathered, which are the ones that are not wholly persistent."""
    found = set()
    for weights in map(weights_in, blocks):
        if not all(weight.parameter.ds_persist for weight in weights):
            found.update(weights)
    return found
