"""Decides whether a new engine can be patched. It is patched wholly or not at all."""

import warnings
from contextlib import ExitStack

from torch import nn

import zero3_ckpt
from zero3_ckpt import _log
from zero3_ckpt._access import unclaimed
from zero3_ckpt._channel.channel import open_channel
from zero3_ckpt._compat import engines, module_tree
from zero3_ckpt._core.blocks import describe_blocks
from zero3_ckpt._core.param import is_sharded
from zero3_ckpt._engine import preflight
from zero3_ckpt._engine.patched import PatchedEngine
from zero3_ckpt._errors import Zero3CkptError, Zero3CkptWarning
from zero3_ckpt._frameworks import libraries
from zero3_ckpt._model import build
from zero3_ckpt._optimizer.choice import choose
from zero3_ckpt._switches import Options
from zero3_ckpt._uneven import connect as uneven

_DATA_PARALLEL = (
    "A ZeRO-3 model cannot run inside nn.DataParallel: its parameters are sharded over processes, so there is "
    "nothing to copy to other devices. Remove the nn.DataParallel wrapper, and start one process per GPU with "
    "`deepspeed` or `torchrun`."
)


def attach(engine: engines.Engine) -> None:
    offload = engines.offload_of(engine)
    if offload is None:
        return
    unclaimed.hand_over(engine.module)
    if any(isinstance(module, nn.DataParallel) for module in module_tree.modules(engine.module)):
        engine.destroy()
        raise Zero3CkptError(_DATA_PARALLEL)
    if option := engines.unsafe_option(engine):
        _leave_stock(f"it cannot make {option} safe. Turn that off to use the patch")
        return
    if missing := engines.missing_attributes(engine):
        raise preflight.DEEPSPEED.refusal(f"its engine lacks {', '.join(missing)}")
    hooks = engines.stock_hooks(offload)
    if offload.module not in hooks or not all(found.is_complete() for found in hooks.values()):
        _leave_stock("its module hooks are not DeepSpeed's own. Remove the patch that replaces them to use this one")
        return
    options = Options.from_environment()
    open_channel(engines.process_group(engine))
    choice = None if engines.optimizer_of(engine) is None else choose(engine)
    negotiated = uneven.connect(engine) if options.uneven_ranks else None
    with ExitStack() as undo:
        try:
            state = build.state_of_engine(undo, engine, options, negotiated)
            uneven.serve_after_generation(undo, state)
            patched = PatchedEngine(undo, engine, state, options, choice)
        except Exception as error:
            cause = f"patching this engine failed ({type(error).__name__}: {error}), and was undone"
            raise preflight.DEEPSPEED.refusal(cause) from error
        patched.take_over(undo.pop_all())
    libraries.warn_of_unknown_releases()
    if engine.global_rank == 0:
        _log.info(
            f"zero3_ckpt {zero3_ckpt.__version__}: this ZeRO-3 engine is patched ({type(engine.module).__name__}). "
            f"{'' if choice is None else f'{choice.description}. '}Its blocks: {describe_blocks(state.groups.blocks)}"
        )


def refuse_data_parallel(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    """torch calls this whenever any module is given a submodule."""
    if (
        isinstance(parent, nn.DataParallel)
        and child is not None
        and any(map(is_sharded, module_tree.parameters(child)))
    ):
        raise Zero3CkptError(_DATA_PARALLEL)


def _leave_stock(reason: str) -> None:
    warnings.warn(f"zero3_ckpt leaves this engine wholly stock: {reason}.", Zero3CkptWarning, stacklevel=5)
