"""The sizes that the policies of one model go by."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Sizes:
    """All are in elements. The first four come from DeepSpeed's settings, and the rest from the model's blocks."""

    prefetches: bool
    max_live: int  # The most that may be gathered at once, unless the block in use and the next one need more.
    max_kept: int  # The most that may be kept or gathered early, beside those two.
    reuse_distance: int
    gather_bucket: int  # Consecutive calls are gathered together up to this size.
    reduce_bucket: int  # Gradients wait for each other until they reach this size.
    unsplit_gradients: int  # A model with no more trained elements than this is reduced once, when backward ends.
    reduced_last: int  # Persistent weights outside blocks are reduced when backward ends, up to this size.
    recurrence: int  # A weight that is called again within this distance may be part of a recurrence.
    large_scope: int  # A module or checkpoint of more than this size does not hold a weight for its whole length.
    scratch: int  # Comparisons, checksums and gathers for other ranks work on this much at a time.

    @classmethod
    def choose(cls, block: int, prefetch: int, live: int, reuse_distance: int, reduce_bucket: int = 0) -> "Sizes":
        """`block` is the size of the model's usual block. The others are DeepSpeed's settings of similar names."""
        return cls(
            prefetches=prefetch > 0,
            max_live=live,
            # Without prefetch, a training forward can rely on each weight being read only when its module is called.
            max_kept=min(live, reuse_distance) if prefetch else 0,
            reuse_distance=reuse_distance,
            gather_bucket=min(block, live // 2),
            reduce_bucket=max(1, min(reduce_bucket, block // 2)),
            unsplit_gradients=reduce_bucket,
            reduced_last=block,
            recurrence=2 * block,
            large_scope=2 * block,
            scratch=block,
        )
