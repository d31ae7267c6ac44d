"""Works out which weights each module's calls need."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any

from torch import nn

from zero3_ckpt._compat import module_tree
from zero3_ckpt._compat.direct_calls import DirectCalls
from zero3_ckpt._compat.module_tree import own_parameters
from zero3_ckpt._core.param import ShardedParam, is_sharded, weight_of, weights_in
from zero3_ckpt._errors import Zero3CkptError


@dataclass(frozen=True, slots=True)
class Part:
    """A module inside a block. Its calls are part of the block's, and gather nothing."""

    owns_weights: bool
    has_weights: bool  # It owns some, or a module inside it does.
    may_store_results: bool  # It owns sharded weights, and is not one of torch's layers, which store nothing.


class ParamGroup:
    """Owns the weights that each call of one module gathers together, and whose gradients wait for it to close.

    The group of a block has the weights of every module inside it. That of any other module has its own.
    """

    def __init__(self, weights: Iterable[ShardedParam], held: list[ShardedParam], parts: dict[nn.Module, Part]) -> None:
        self.weights = dict.fromkeys(weights)
        self.held = held  # Most persistent weights are left out, since they need no holding.
        self.parts = parts
        self.parts_with_weights = [module for module, part in parts.items() if part.owns_weights]
        self.casts: dict[object, ShardedParam | None] = {}  # Whose cast each saved tensor was in the last call.
        self.direct_calls: DirectCalls | None = None


class ParamGroups:
    """Owns the list of one model's weights, and makes the `ParamGroup` of each of its modules on first use."""

    generation = 0  # This changes whenever any module gains or loses a parameter, or one may have become persistent.

    def __init__(
        self,
        model: nn.Module,
        blocks: Collection[nn.Module],
        reduced_by_call: Collection[ShardedParam],
        allows_plain_parameters: bool,
    ) -> None:
        """A call holds the weights in `reduced_by_call` even if they are persistent, to reduce their gradients.

        Under an engine, a parameter that is not sharded would silently go untrained, so it is not allowed there.
        """
        self.weights = weights_in(model)
        self.blocks = dict.fromkeys(blocks)
        self._model = model
        self._reduced_by_call = reduced_by_call
        self._allows_plain_parameters = allows_plain_parameters
        # DeepSpeed leaves a parameter whole if its module does not list it.
        self._unlisted = {parameter for parameter in module_tree.parameters(model) if not is_sharded(parameter)}
        self._groups: dict[nn.Module, tuple[object, ParamGroup]] = {}

    @staticmethod
    def invalidate_all() -> None:
        ParamGroups.generation += 1

    def of(self, module: Any) -> ParamGroup:
        stamp = (ParamGroups.generation, *module._external_params)
        known = self._groups.get(module)
        if known is None or known[0] != stamp:
            known = self._groups[module] = (stamp, self._make(module))
        return known[1]

    def to_hold(self, weights: Iterable[ShardedParam]) -> list[ShardedParam]:
        return [weight for weight in weights if weight in self._reduced_by_call or not weight.parameter.ds_persist]

    def persistent(self) -> list[ShardedParam]:
        return [weight for weight in self.weights if weight.parameter.ds_persist]

    def expire_user_gathers(self) -> None:
        """Stock frees a weight after its module's next use. Here one that is never partitioned lasts until backward."""
        for weight in self.weights:
            if weight.gathered_by_user:
                weight.user_gather_ended()

    def _make(self, module: Any) -> ParamGroup:
        parameters = own_parameters(module)
        parts = {}
        if vars(module).get("_z3_leaf"):
            parameters = list(module_tree.parameters(module))  # DeepSpeed has put no hooks inside it.
        elif module in self.blocks:
            for inner in module_tree.modules(module):
                own = own_parameters(inner)
                # A module with a parameter that is not sharded is left to raise if it is called.
                if inner is not module and all(map(is_sharded, own)):
                    parameters += own
                    parts[inner] = _part(inner, own)
        parameters += module._external_params.values()
        if self._allows_plain_parameters:
            parameters = list(filter(is_sharded, parameters))
        else:
            parameters = [parameter for parameter in parameters if parameter not in self._unlisted]
        weights = dict.fromkeys(map(self._weight_of, parameters))
        return ParamGroup(weights, self.to_hold(weights), parts)

    def _weight_of(self, parameter: Any) -> ShardedParam:
        if not is_sharded(parameter):
            name = next(
                (name for name, other in module_tree.named_parameters(self._model) if other is parameter), "A parameter"
            )
            raise Zero3CkptError(
                f"{name} was replaced or added after deepspeed.initialize, so ZeRO-3 neither shards nor trains "
                "it. Create it before initialize. To change a weight's values, copy into it."
            )
        return weight_of(parameter)


def _part(module: nn.Module, own: list[Any]) -> Part:
    vars(module).setdefault("ds_grads_remaining", 0)  # A module that was attached late has none.
    is_torch_layer = type(module).__module__.startswith("torch.nn.")
    has_sharded = not all(parameter.ds_persist for parameter in own)
    return Part(
        owns_weights=bool(own),
        has_weights=next(module_tree.parameters(module), None) is not None,
        may_store_results=has_sharded and not is_torch_layer,
    )
