"""DeepSpeed's private names for engines, modules and module hooks."""

from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

from deepspeed import DeepSpeedHybridEngine
from deepspeed.runtime.zero import parameter_offload
from deepspeed.runtime.zero.parameter_offload import DeepSpeedZeRoOffload, ZeROOrderedDict
from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3
from deepspeed.runtime.zero.utils import apply_to_tensors_only
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.utils.hooks import RemovableHandle

from zero3_ckpt._internals import autograd
from zero3_ckpt._wrapping import wrap

# DeepSpeed ships no types.
Engine = Any
Optimizer = Any
Offload = Any

map_tensors: Callable[[Callable[[Tensor], Tensor], Any], Any] = apply_to_tensors_only  # keeps ds_param_alias

_STOCK_HOOK_HOMES = (parameter_offload.__name__, "deepspeed.utils.nvtx")
_ENGINE_HOOKS = ("module_forward_pre_hook", "module_forward_post_hook")


def is_sharded(tensor: Any) -> bool:
    return hasattr(tensor, "ds_id")


def stands_for_parameter(tensor: Tensor) -> bool:
    return hasattr(tensor, "ds_id") or hasattr(tensor, "ds_param_alias")


def module_stack() -> list[nn.Module]:
    return parameter_offload.FWD_MODULE_STACK


def _is_stock_hook(hook: Any) -> bool:
    return getattr(hook, "__module__", None) in _STOCK_HOOK_HOMES


def stock_models() -> list[nn.Module]:
    """The models of live ZeRO-3 engines that are not patched."""
    return [model for model in module_stack() if any(map(_is_stock_hook, autograd.forward_hooks(model)[1].values()))]


def offload_of(engine: Engine) -> Offload | None:
    """What gathers the engine's parameters, or None below stage 3. It stands in for a missing optimizer."""
    found = getattr(engine.optimizer, "parameter_offload", engine.optimizer)
    return found if isinstance(found, DeepSpeedZeRoOffload) else None


def optimizer_of(engine: Engine) -> Optimizer | None:
    return engine.optimizer if isinstance(engine.optimizer, DeepSpeedZeroOptimizer_Stage3) else None


def unsafe_option(engine: Engine) -> str | None:
    """Names what takes over the gathers or reductions that the patch has to steer."""
    optimizer = optimizer_of(engine)
    if getattr(offload_of(engine), "zenflow", False):
        return "ZenFlow"
    if hasattr(engine, "is_deepcompile_enabled") and engine.is_deepcompile_enabled():
        return "DeepCompile"
    if isinstance(engine, DeepSpeedHybridEngine):
        return "the hybrid engine"
    if getattr(optimizer, "autoep_folding_tp_group", None) is not None:
        return "AutoEP folding"
    if optimizer is not None and type(optimizer) is not DeepSpeedZeroOptimizer_Stage3:
        return type(optimizer).__name__  # MiCS, SuperOffload, Reflow
    return None


def missing_attributes(offload: Offload) -> list[str]:
    wanted = [(offload, "forward_hooks"), (offload, "backward_hooks"), (offload.module, "_external_params")]
    return [name for owner, name in wanted if not hasattr(owner, name)]


class StockHooks:
    """The four hooks that DeepSpeed puts on a module, once for each parent that the module has."""

    def __init__(self) -> None:
        self.before: list[RemovableHandle] = []
        self.after: list[RemovableHandle] = []
        self.backward: list[RemovableHandle] = []

    def is_complete(self) -> bool:
        return 2 * len(self.before) == 2 * len(self.after) == len(self.backward) > 0


def stock_hooks(offload: Offload) -> dict[nn.Module, StockHooks]:
    """DeepSpeed's own hooks by module. Hooks that other libraries keep in the same lists are left out."""
    found: dict[nn.Module, StockHooks] = defaultdict(StockHooks)
    forward = {handle.id: handle for handle in offload.forward_hooks}
    backward = {handle.id: handle for handle in offload.backward_hooks}
    for module in offload.module.modules():
        for is_after, table in enumerate(autograd.forward_hooks(module)):
            for key in (key for key, hook in table.items() if _is_stock_hook(hook)):
                if key in forward:
                    (found[module].after if is_after else found[module].before).append(forward[key])
                elif key in backward:
                    found[module].backward.append(backward[key])
    return found


def is_hooked(offload: Offload) -> bool:
    """False while generation code has the hooks off."""
    before = autograd.forward_hooks(offload.module)[0]
    return any(handle.id in before for handle in reversed(offload.forward_hooks))


def after_hooks_return(undo: ExitStack, offload: Offload, callback: Callable[[], None]) -> None:
    """Generation code removes the hooks and registers new ones."""

    def register(original: Callable[..., Any], module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        result = original(module, *args, **kwargs)
        if not args and not kwargs:  # the recursion passes its counter on
            callback()
        return result

    wrap(undo, offload, "_register_deepspeed_module", register)


def _parameter_tables(model: nn.Module) -> Iterator[Any]:
    return (module._parameters for module in model.modules() if isinstance(module._parameters, ZeROOrderedDict))


def intercept_reads(undo: ExitStack, model: nn.Module, on_read: Callable[[nn.Parameter], bool]) -> None:
    """Reports each `module.weight`. Where `on_read` returns False, DeepSpeed's own getter decides."""

    class Parameters(ZeROOrderedDict):
        def __getitem__(self, key: str) -> Any:
            if not is_compiling():
                parameter: Any = OrderedDict.__getitem__(self, key)
                if parameter is None or (hasattr(parameter, "ds_id") and on_read(parameter)):
                    return parameter
            return super().__getitem__(key)

    for table in _parameter_tables(model):
        undo.callback(setattr, table, "__class__", type(table))
        table.__class__ = Parameters


def leave_forward(model: nn.Module) -> None:
    """After a forward that raised, stock goes on gathering every parameter that is read."""
    for table in _parameter_tables(model):
        table._in_forward = False


def drop_references(engine: Engine, offload: Offload) -> None:
    """What keeps a destroyed engine alive on releases before 0.20."""
    if not hasattr(offload, "_has_fwd_stack_entry") and offload.module in module_stack():
        module_stack().remove(offload.module)
    for handle in filter(None, (getattr(engine, name, None) for name in _ENGINE_HOOKS)):
        handle.remove()
    before = autograd.forward_hooks(offload.module)[0]
    if not hasattr(offload, "fwd_pre_hook"):
        for key in [key for key, hook in before.items() if _is_stock_hook(hook)]:
            del before[key]
    for parameter in offload.module.parameters():
        if getattr(parameter, "_z3_optimizer", None) is engine.optimizer:
            parameter._z3_optimizer = None
    coordinator = type(offload.get_param_coordinator())
    cached = getattr(coordinator, "_PartitionedParameterCoordinator__params_to_release", None)
    for cell in getattr(cached, "__closure__", None) or ():
        if hasattr(cell.cell_contents, "cache_clear"):
            cell.cell_contents.cache_clear()
