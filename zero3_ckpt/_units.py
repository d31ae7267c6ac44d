"""Works out which weights each module's calls need."""

from collections.abc import Collection
from typing import Any

from torch import nn

from zero3_ckpt._errors import Zero3CkptError
from zero3_ckpt._lifetime.records import NO_PARTS, Part, Unit
from zero3_ckpt._tables import Table, own_parameters
from zero3_ckpt._weights import Weight, is_sharded, weight_of


class Units:
    def __init__(self, model: nn.Module, blocks: Collection[nn.Module], by_call: Collection[Weight]) -> None:
        """`by_call` has the weights that a call holds even if they are persistent, to reduce their gradients."""
        self._model, self.blocks, self._by_call = model, set(blocks), by_call
        self.allows_plain_parameters = False  # Under an engine they would silently go untrained.
        self._units: dict[nn.Module, Unit] = {}

    def of(self, module: Any) -> Unit:
        stamp = (Table.generation, *module._external_params)
        if module not in self._units or self._units[module].stamp != stamp:
            self._units[module] = self._make(module, stamp)
        return self._units[module]

    def held_of(self, weights: Collection[Weight]) -> list[Weight]:
        return [weight for weight in weights if weight in self._by_call or not weight.parameter.ds_persist]

    def _make(self, module: Any, stamp: object) -> Unit:
        parameters, parts = own_parameters(module), NO_PARTS
        if module.__dict__.get("_z3_leaf"):
            parameters = list(module.parameters())  # DeepSpeed has put no hooks inside it.
        elif module in self.blocks:
            inside = {inner: own_parameters(inner) for inner in module.modules() if inner is not module}
            # A module with a parameter that is not sharded is left to raise if it is called.
            inside = {inner: own for inner, own in inside.items() if all(map(is_sharded, own))}
            parameters += [parameter for own in inside.values() for parameter in own]
            parts = {inner: _part(inner, own) for inner, own in inside.items()}
        parameters += module._external_params.values()
        if self.allows_plain_parameters:
            parameters = list(filter(is_sharded, parameters))
        weights = dict.fromkeys(map(self._weight_of, parameters))
        return Unit(self.held_of(weights), weights, parts, stamp)

    def _weight_of(self, parameter: Any) -> Weight:
        if not is_sharded(parameter):
            name = next((name for name, other in self._model.named_parameters() if other is parameter), "A parameter")
            raise Zero3CkptError(
                f"{name} was replaced or added after deepspeed.initialize, so ZeRO-3 neither shards nor trains "
                "it. Create it before initialize. To change a weight's values, copy into it inside "
                "`with zero3_ckpt.whole_weights():`."
            )
        return weight_of(parameter)


def _part(module: nn.Module, own: list[Any]) -> Part:
    vars(module).setdefault("ds_grads_remaining", 0)  # A module that was attached late has none.
    is_torchs = type(module).__module__.startswith("torch.nn.")
    has_weights = next(module.parameters(), None) is not None
    return Part(bool(own), has_weights, not is_torchs and not all(parameter.ds_persist for parameter in own))
