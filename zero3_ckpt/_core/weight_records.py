"""What edits, hpZ and the self-check note about one weight. Each writes its own record.

A weight may belong to several engines, so its `ShardedParam` carries these. It clears what a change of state outdates.
"""

from dataclasses import dataclass

from torch import Tensor


@dataclass(slots=True)
class EditRecord:
    """See [Note: edits in forward]."""

    is_edited: bool | None = None  # Whether a forward changes it. None until a first call has shown that.
    slice_before: Tensor | None = None  # If it is persistent, this rank's part as it was gathered or last stored.
    shard_version_when_gathered: int = 0


@dataclass(slots=True)
class HpzRecord:
    """See [Note: secondary shards]."""

    secondary: Tensor | None = None  # It has a row for each node, with the shard of this rank's peer there.
    is_checked: bool = False  # This pass has compared it with the shards, and no gather has followed.


@dataclass(slots=True)
class CheckRecord:
    """See [Note: the self-check]."""

    checksums: Tensor | None = None  # What is expected of the gathered copy and of the shard.
