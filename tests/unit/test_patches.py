"""Replacing attributes of classes and objects, and putting them back."""

from contextlib import ExitStack

import torch.distributed as dist
from torch import nn

from zero3_ckpt._patches import patch_item


def test_a_class_of_torchs_c_extension():
    """Up to torch 2.11, its metaclass refuses `type.__setattr__`."""
    barrier = vars(dist.ProcessGroup)["barrier"]
    with ExitStack() as undo:
        patch_item(undo, dist.ProcessGroup, "ProcessGroup.barrier", print)
        patch_item(undo, dist.ProcessGroup, "ProcessGroup.novel", print)
        assert dist.ProcessGroup.barrier is dist.ProcessGroup.novel is print
    assert vars(dist.ProcessGroup)["barrier"] is barrier and not hasattr(dist.ProcessGroup, "novel")


def test_a_module_does_not_register_what_is_put_on_it():
    module = nn.Identity()
    with ExitStack() as undo:
        patch_item(undo, module, "module.inner", nn.Identity())
        assert "inner" in vars(module) and not module._modules
    assert not hasattr(module, "inner")
