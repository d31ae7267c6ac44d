"""Sets FSDP2 up as an expert would by hand, for the same limit on gathered elements that ZeRO-3 is given."""

from torch import nn
from torch.distributed.fsdp import fully_shard


def shard_tuned(model: nn.Module, units: list[nn.Module], limit: int, **options: object) -> None:
    """`units` are the modules that are gathered apart, in the order of their calls. `options` are for `fully_shard`.

    Some units stay gathered from forward to backward, and their frozen weights are not sharded at all. While those
    compute, the next sharded unit is gathered.
    """
    kept = _units_to_keep(units, limit)
    unsharded = {parameter for unit in kept for parameter in unit.parameters() if not parameter.requires_grad}
    for module in (*units, model):
        # Backward begins with the last unit, so releasing that one would save nothing.
        stays = module in kept or module is units[-1] or module is model
        fully_shard(module, reshard_after_forward=not stays, ignored_params=unsharded, **options)
    # Backward never reaches a frozen embedding.
    in_backward = [unit for unit in units if not isinstance(unit, nn.Embedding) or unit.weight.requires_grad][::-1]
    for index, unit in enumerate(units):
        unit.set_modules_to_forward_prefetch(_through_first_sharded(units[index + 1 :], kept))
    for index, unit in enumerate(in_backward):
        # An empty list would bring back the default, which prefetches the embedding.
        unit.set_modules_to_backward_prefetch(_through_first_sharded(in_backward[index + 1 :], kept) or [unit])


def _units_to_keep(units: list[nn.Module], limit: int) -> list[nn.Module]:
    """As many blocks as fit beside the unit in use and the next one. They are spread evenly, to hide the gathers."""
    sizes = [sum(parameter.numel() for parameter in unit.parameters()) for unit in units]
    if sum(sizes) <= limit:
        return units
    block_size = sizes[len(units) // 2]
    blocks = [unit for unit, size in zip(units, sizes, strict=True) if size == block_size][::-1]
    count = min(len(blocks), max(0, (limit - max(sizes) - block_size) // block_size))
    return [blocks[index * len(blocks) // count] for index in range(count)]


def _through_first_sharded(ahead: list[nn.Module], kept: list[nn.Module]) -> list[nn.Module]:
    for index, unit in enumerate(ahead):
        if unit not in kept:
            return ahead[: index + 1]
    return ahead[:1]
