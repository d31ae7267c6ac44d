"""Spares the host DeepSpeed's several kernels for each parameter's norm, during which the GPU would be idle."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

_MOST_JOINED = 2**24  # DeepSpeed copies each piece to float64.


def with_joined_shards(
    norm: Callable[..., Any], gradients: list[Tensor], params: list[Any], *args: Any, **kw: Any
) -> Any:
    """Gradients' shards lie end to end in one buffer. Without model parallelism, a run of them can count as one."""
    pieces: list[tuple[Tensor, int]] = []
    first = gradients[0]
    start = 0
    end = 0
    for gradient in gradients:
        offset = int(gradient.storage_offset())
        size = gradient.shape[0]
        is_next = gradient._base is not None and gradient._base is first._base and offset == end
        if pieces and is_next and end + size - start <= _MOST_JOINED:
            end += size
            pieces[-1] = (first, end - start)
        else:
            first = gradient
            start = offset
            end = offset + size
            pieces.append((first, size))
    return norm([first.as_strided((size,), (1,)) for first, size in pieces], params[: len(pieces)], *args, **kw)
