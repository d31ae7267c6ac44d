"""Spares the host DeepSpeed's several kernels for each parameter's norm, during which the GPU would be idle."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

_MOST_JOINED = 2**24  # DeepSpeed copies each piece to float64.


def with_joined_shards(
    norm: Callable[..., Any], gradients: list[Tensor], params: list[Any], *args: Any, **kw: Any
) -> Any:
    """Gradients' shards lie end to end in one buffer. Without model parallelism, a run of them can count as one."""
    firsts: list[Tensor] = []
    sizes: list[int] = []
    base = None
    end = 0
    for gradient in gradients:
        offset = int(gradient.storage_offset())
        size = gradient.shape[0]
        if base is not None and gradient._base is base and offset == end and sizes[-1] + size <= _MOST_JOINED:
            sizes[-1] += size
        else:
            base = gradient._base
            firsts.append(gradient)
            sizes.append(size)
        end = offset + size
    runs = [first.as_strided((size,), (1,)) for first, size in zip(firsts, sizes, strict=True)]
    return norm(runs, params[: len(runs)], *args, **kw)
