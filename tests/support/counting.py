"""Runs a script and prints the bytes in its collectives, counted below every engine. Usage: counting.py SCRIPT ..."""

import os
import runpy
import sys

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Bytes(TorchDispatchMode):
    total = calls = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "c10d":
            self.calls += 1
            self.total += max(sum(t.nbytes for t in tree_leaves(part) if torch.is_tensor(t)) for part in args)
        return operator(*args, **(kwargs or {}))


if __name__ == "__main__":
    sys.argv = [word for word in sys.argv[1:] if not word.startswith("--local_rank")]
    sys.path[0] = os.path.dirname(sys.argv[0])
    with Bytes() as sent:
        runpy.run_path(sys.argv[0], run_name="__main__")
    print(f"rank {os.environ['RANK']} sent {sent.total} bytes", flush=True)
