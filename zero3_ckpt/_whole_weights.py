"""The public context manager. torch and DeepSpeed are imported late, so that it runs where there are none."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager


@contextmanager
def whole_weights() -> Iterator[None]:
    """Lets plain PyTorch code read, change, copy and differentiate ZeRO-3 parameters. Every rank has to enter it.

    A parameter is gathered when the code first touches it, and is stored and released soon after. So only a few are
    whole at once, unless the code keeps them. It works between steps and inside a forward, and with the patch off.
    In a process without ZeRO-3 parameters it does nothing.

    Raises:
        RankMismatchError: Ranks touched different weights, or one of them raised alone.
    """
    zero = sys.modules.get("deepspeed.runtime.zero.partition_parameters")
    if zero is None or not zero.torch.distributed.is_initialized():
        yield
        return
    from zero3_ckpt._access.mode import GatherOnTouch
    from zero3_ckpt._access.window import Window

    with ExitStack() as undo:
        window = Window()
        GatherOnTouch(undo, window, is_implicit=False)
        undo.push(lambda kind, *_: window.flush(has_raised=kind is not None, checks_ranks=zero.Init.param_id > 0))
        yield
