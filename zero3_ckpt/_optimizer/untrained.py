"""Stops a step that would silently pass over a parameter which the user expects it to train.

DeepSpeed lays out its master weights, gradients and checkpoints once, for the parameters that are trainable when the
engine is built. It cannot train one that is unfrozen, or given to the optimizer, later.
"""

from collections.abc import Callable
from contextlib import ExitStack
from operator import attrgetter
from typing import Any

from zero3_ckpt._compat import engines, module_tree
from zero3_ckpt._core.context import agree
from zero3_ckpt._errors import Zero3CkptError
from zero3_ckpt._optimizer.groups import given_groups
from zero3_ckpt._patches import patch

_requires_grad = attrgetter("requires_grad")


class UntrainedParameters:
    """The parameters that one engine's optimizer was given and DeepSpeed does not train. `Update` checks them."""

    def __init__(self, undo: ExitStack, engine: engines.Engine) -> None:
        self._engine = engine
        optimizer = engine.optimizer
        trained = {id(parameter) for sub_group in optimizer.fp16_groups for parameter in sub_group}
        given = [parameter for members in given_groups(engine).members for parameter in members]
        self._frozen_at_start = [
            parameter for parameter in given if id(parameter) not in trained and parameter.ds_numel
        ]
        self._added: list[engines.Parameter] = []
        patch(undo, engine.basic_optimizer, "client_optimizer.add_param_group", self._add_param_group)

    def check(self) -> None:
        """Raises on every rank if the step would leave out a gradient. Nothing has been changed by then."""
        if any(map(_requires_grad, self._frozen_at_start)):
            self._check_unfrozen()
        # Between steps, DeepSpeed keeps every group's list empty.
        appended = [parameter for group in self._engine.basic_optimizer.param_groups for parameter in group["params"]]
        if appended or self._added:
            self._check_added([*appended, *self._added])

    def _add_param_group(self, add_param_group: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """Saving a checkpoint empties the new group too, so its members are noted at once."""
        add_param_group(*args, **kwargs)
        self._added += self._engine.basic_optimizer.param_groups[-1]["params"]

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

    def _check_added(self, parameters: list[engines.Parameter]) -> None:
        for parameter in parameters:
            if parameter.requires_grad:
                raise Zero3CkptError(
                    f"{self._name_of(parameter)} was given to the optimizer after deepspeed.initialize, so ZeRO-3 "
                    "cannot train it. No weight has changed. Make it a trainable part of the model, and give it to "
                    "the optimizer, before deepspeed.initialize. It stays where it is for as long as you then keep "
                    "it frozen or do not use it."
                )

    def _name_of(self, parameter: engines.Parameter) -> str:
        names = {id(candidate): name for name, candidate in module_tree.named_parameters(self._engine.module)}
        return names.get(id(parameter), "A parameter outside the model")
