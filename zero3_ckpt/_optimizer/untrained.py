"""Stops a step that would silently pass over a parameter which the user expects it to train.

DeepSpeed lays out its master weights, gradients and checkpoints once, for the parameters that are trainable when the
engine is built. It cannot train one that is unfrozen, or given to the optimizer, later.
"""

import itertools
from operator import attrgetter

from zero3_ckpt._compat import engines, module_tree
from zero3_ckpt._core.context import agree
from zero3_ckpt._core.param import ShardedParam, weight_of
from zero3_ckpt._errors import Zero3CkptError
from zero3_ckpt._optimizer.groups import given_groups

_requires_grad = attrgetter("requires_grad")


class UntrainedParameters:
    """The parameters that one engine's optimizer was given and DeepSpeed does not train. `Update` checks them."""

    def __init__(self, engine: engines.Engine) -> None:
        self._engine = engine
        self._trained = {
            id(parameter): parameter for sub_group in engine.optimizer.fp16_groups for parameter in sub_group
        }
        given = [parameter for members in given_groups(engine).members for parameter in members]
        self._frozen_at_start = [p for p in given if id(p) not in self._trained and p.ds_numel]
        self._groups_at_start = self._ids_in_groups()
        self.removed: set[ShardedParam] = set()  # The user's code has taken these out of the groups.

    def check(self) -> None:
        """Raises on every rank if the step would leave out a gradient. Nothing has been changed by then."""
        if any(map(_requires_grad, self._frozen_at_start)):
            self._check_unfrozen()
        self.removed = set()
        if (groups := self._ids_in_groups()) != self._groups_at_start:
            self._check_added()
            present = set(itertools.chain(*groups))
            self.removed = {weight_of(parameter) for key, parameter in self._trained.items() if key not in present}

    def _ids_in_groups(self) -> list[list[int]]:
        return [list(map(id, group["params"])) for group in self._engine.optimizer.optimizer.param_groups]

    def _check_unfrozen(self) -> None:
        """Code that toggles whole models may unfreeze a parameter that no loss reaches, which does no harm."""
        has_gradient = [parameter.requires_grad and parameter.grad is not None for parameter in self._frozen_at_start]
        flags = agree(engines.process_group(self._engine), *has_gradient)
        if any(flags):
            name = self._name_of(self._frozen_at_start[flags.index(1)])
            raise Zero3CkptError(
                f"{name} has a gradient, but it was frozen during deepspeed.initialize, so ZeRO-3 cannot train it. "
                "No weight has changed. Leave it trainable until deepspeed.initialize has returned, and freeze it "
                "then: it stays where it is until you unfreeze it. If it should never be trained, keep it frozen, or "
                "leave it out of the optimizer."
            )

    def _check_added(self) -> None:
        groups = self._engine.optimizer.optimizer.param_groups
        for group, ids in itertools.zip_longest(groups, self._groups_at_start, fillvalue=()):
            at_start = set(ids)
            added = [parameter for parameter in (group["params"] if group else ()) if id(parameter) not in at_start]
            for parameter in filter(_requires_grad, added):
                raise Zero3CkptError(
                    f"{self._name_of(parameter)} was given to the optimizer after deepspeed.initialize, or moved to "
                    "another of its groups, so ZeRO-3 "
                    "cannot train it. No weight has changed. Make it a trainable part of the model, and give it to "
                    "the optimizer, before deepspeed.initialize. It stays where it is for as long as you then keep "
                    "it frozen or do not use it."
                )

    def _name_of(self, parameter: engines.Parameter) -> str:
        names = {id(candidate): name for name, candidate in module_tree.named_parameters(self._engine.module)}
        return names.get(id(parameter), "A parameter outside the model")
