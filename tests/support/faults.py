"""Plants faults below the patch, as a GPU or its libraries might have them."""

import contextlib
import itertools
import os
from unittest import mock

import torch
import torch.distributed as dist
from deepspeed import comm


def checked_steps(value):
    """Sets the self-check's variable, or unsets it for None."""
    return mock.patch.dict(os.environ, ZERO3_CKPT_SELF_CHECK=value or "")


def flip_one_bit(output):
    last_byte = output.view(torch.uint8)[-1:]
    last_byte ^= torch.ones_like(last_byte)


def swap_halves(output):
    output.copy_(output.roll(len(output) // 2))


def halve(output):
    output.div_(2)


def fill_with_nan(output):
    output.fill_(torch.nan)


@contextlib.contextmanager
def spoiling(collective, spoil, nth=1, when=lambda: True):
    """Spoils the last rank's result of the `nth` collective from now on for which `when()` holds."""
    name = {"gather": "allgather_fn", "reduce": "reduce_scatter_fn"}[collective]
    original, count, planted = getattr(comm, name), itertools.count(1), []

    def run(output, *args, **kwargs):
        work = original(output, *args, **kwargs)
        if when() and next(count) == nth:
            planted.append(name)
            if work is not None:
                work.wait()
            if dist.get_rank() == dist.get_world_size() - 1:
                spoil(output.view(-1))
        return work

    with mock.patch.object(comm, name, run):
        yield
    assert planted, "the fault was never planted"


def ring_average(rows):
    """Averages the ranks' rows as NCCL's ring does, which rounds the sum to their dtype at each rank."""
    total = torch.zeros_like(rows[0])
    for row in rows / len(rows):
        total += row
    return total
