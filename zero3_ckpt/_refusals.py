"""nn.DataParallel copies a model's parameters to other devices, and ZeRO-3's are empty shells."""

from torch import nn

from zero3_ckpt._errors import Zero3CkptError
from zero3_ckpt._internals import zero

DATA_PARALLEL = (
    "A ZeRO-3 model cannot run inside nn.DataParallel: its parameters are sharded over processes, so there is "
    "nothing to copy to other devices. Remove the nn.DataParallel wrapper, and start one process per GPU with "
    "`deepspeed` or `torchrun`."
)


def on_submodule_added(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if isinstance(parent, nn.DataParallel) and child is not None and any(map(zero.is_sharded, child.parameters())):
        raise Zero3CkptError(DATA_PARALLEL)


def has_data_parallel(model: nn.Module) -> bool:
    return any(isinstance(module, nn.DataParallel) for module in model.modules())
