"""Gathers a model's persistent weights again after a write to their shards.

They stay gathered until a step, and for good in a model that takes none, such as an average of another model.
"""

from operator import attrgetter

from zero3_ckpt._compat.torch_internals import outside_modes
from zero3_ckpt._core.calls.edits import Edits
from zero3_ckpt._core.collectives import Collectives
from zero3_ckpt._core.gathers import stale
from zero3_ckpt._core.gathers.cache import Cache
from zero3_ckpt._core.param import AVAILABLE, ShardedParam
from zero3_ckpt._errors import RankMismatchError

_SHARD_VERSION = attrgetter("parameter.ds_tensor._version")
_VERSION_WHEN_GATHERED = attrgetter("edits.shard_version_when_gathered")


class PersistentWeights:
    """A shard's version tells a rank that it has written, even if that left its own values as they were."""

    def __init__(self, collectives: Collectives, edits: Edits, cache: Cache, scratch: int) -> None:
        self._collectives = collectives
        self._edits = edits
        self._cache = cache
        self._scratch = scratch

    @outside_modes
    def drop_if_outdated(self, persistent: list[ShardedParam]) -> None:
        """Drops them all, because ranks may have written to different ones, and have to gather the same."""
        if list(map(_SHARD_VERSION, persistent)) == list(map(_VERSION_WHEN_GATHERED, persistent)):
            return
        idle = [weight for weight in persistent if _is_gathered_and_idle(weight)]
        outdated = [weight for weight in idle if weight.is_outdated()]
        if not outdated:
            return
        # Uneven ranks serve each other's gathers, so they need not agree first.
        if not self._collectives.ranks_call_alike or self._cache.all_ranks_come("gather"):
            self._edits.store_persistent(idle)
            self._collectives.gatherer.free_even_if_held(idle)
            return
        if stale.is_stale(outdated, self._scratch):
            raise RankMismatchError(
                f"This rank wrote to the shard (`ds_tensor`) of {outdated[0].name} and then used the model, and "
                "another rank did not do both. That weight stays gathered, so the other rank has the old values. "
                "Call `engine.empty_partition_cache()` on every rank after the write."
            )
        for weight in outdated:
            weight.note_shard_version()


def _is_gathered_and_idle(weight: ShardedParam) -> bool:
    is_in_use = weight.holders or weight.running_passes or weight.gathered_by_user
    return weight.parameter.ds_status is AVAILABLE and not is_in_use
