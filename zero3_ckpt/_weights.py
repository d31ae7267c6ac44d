"""What the patch knows about one parameter."""

from dataclasses import dataclass
from typing import Any


@dataclass(eq=False, slots=True, repr=False)
class Weight:
    parameter: Any  # An nn.Parameter with DeepSpeed's attributes. Its data is empty unless it is gathered.
    name: str
    index: int  # This is the same on every rank.
    size: int  # The number of elements when gathered.
    # Whatever needs it gathered now. This is DeepSpeed's own set, so DeepSpeed will not free a held weight either.
    holders: set[Any]
    block: int | None = None  # Its place in the model's main stack of blocks, if it is in one.
    reduced_by_call: bool = False  # Its gradient is reduced as each call's backward ends, not after the last.
    gathered_by_user: bool = False  # As inside GatheredParameters. The schedule then leaves it alone.

    @property
    def persistent(self) -> bool:
        """Small parameters stay gathered between calls. A later engine on the same model may mark more."""
        return self.parameter.ds_persist

    def __repr__(self) -> str:
        return f"<{self.name}>"
