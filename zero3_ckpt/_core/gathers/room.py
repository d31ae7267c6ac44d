"""The rule for how much of a device the cache may take. The engine and `report --device-memory` both follow it."""

_LONGER_BATCHES = 1.5  # A batch may need this many times the memory of the largest so far.
_SHARE_OF_THE_REST = 0.5  # The remainder is left for fragmentation, and for whatever else the job may come to need.
_SHARE_BEFORE_MEASURING = 1 / 64


def room_for_caches(capacity: float, held: float, transient: float | None) -> float:
    """The bytes that all caches on a device may take together.

    `held` is what the job holds between steps, and `transient` the most that a step adds, both without a cache.
    The second is None until it has been measured.
    """
    if transient is None:
        return max(0, capacity - held) * _SHARE_BEFORE_MEASURING
    return max(0, capacity - held - _LONGER_BATCHES * transient) * _SHARE_OF_THE_REST
