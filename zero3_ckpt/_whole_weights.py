"""The public context manager. torch and DeepSpeed are imported late, so that it runs where there are none."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager


@contextmanager
def whole_weights() -> Iterator[None]:
    """Lets plain PyTorch code read, change, copy and differentiate ZeRO-3 parameters that the patch does not guard.

    With the patch on, such code works without it. With the patch off, every rank has to enter it, and touch the same
    weights in the same order. Inside a forward, it also keeps the call from holding every weight that the block reads.
    In a process without ZeRO-3 parameters it does nothing.

    Raises:
        RankMismatchError: One rank changed a weight alone or, with the patch off, read one alone.
    """
    zero = sys.modules.get("deepspeed.runtime.zero.partition_parameters")
    if zero is None or not zero.torch.distributed.is_initialized():
        yield
        return
    from zero3_ckpt._access import whole_weights as block
    from zero3_ckpt._engine import constructors

    with ExitStack() as undo:
        constructors.WRAPPED.share(undo)
        block.begin(undo)
        yield
