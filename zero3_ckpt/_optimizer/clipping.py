"""Clips gradients for a framework, and keeps the config's `gradient_clipping` from repeating that."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from zero3_ckpt._access.sharded_views import ShardedView
from zero3_ckpt._compat import engines, releases
from zero3_ckpt._core import readback
from zero3_ckpt._core.param import is_sharded
from zero3_ckpt._core.ranks.log import Collective
from zero3_ckpt._core.ranks.rank_check import RankCheck
from zero3_ckpt._optimizer.gradients import Gradients
from zero3_ckpt._patches import patch_item


class Clipping:
    """One engine's clipping.

    `clip` only extends the lazy views in `.grad`. If nothing else changes them, DeepSpeed's step does the scaling, in
    float32 and in a pass that it makes anyway.
    """

    def __init__(self, optimizer: engines.Optimizer, gradients: Gradients, rank_check: RankCheck) -> None:
        self._zero = optimizer
        self._rank_check = rank_check
        self._gradients = gradients
        self._trained = engines.trained_parameters(self._zero)
        self.is_config_a_default = False  # The user has not put a number there.
        self.ignores_a_default = False  # The script is written for DDP, so it asks for any clipping that it wants.
        self._norm: Tensor | None = None  # From before the first clipping since the last backward.
        self._limits: list[float] = []  # Those that this step's whole gradient has been clipped to.
        self._has_clipped = False
        self._only_change: tuple[int, dict[str, Any]] | None = None

    def sees_all_gradients(self) -> bool:
        return not releases.needs_whole_gradients(self._zero)

    def norm(self) -> Tensor:
        """What DeepSpeed would report after the step."""
        return _total_norm(_gradients_of(self._trained), 2.0) if self._norm is None else self._norm

    def clip(self, parameters: list[Tensor], limit: float, order: float) -> Tensor:
        """Does what `torch.nn.utils.clip_grad_norm_` does."""
        gradients = _gradients_of(parameters)
        with self._gradients.read_by_all_ranks():
            norm = _total_norm(gradients, order)
        sharded = [gradient for gradient in gradients if isinstance(gradient, ShardedView)]
        # This goes by the parameters, because one outside the engine may have a gradient on only some ranks.
        has_others = any(parameter.requires_grad and not is_sharded(parameter) for parameter in parameters)
        has_all = set(map(id, gradients)) == set(map(id, _gradients_of(self._trained)))
        is_whole = order == 2 and has_all and not has_others
        if is_whole and self._norm is None:
            self._norm = norm
        if limit == math.inf or self._gradients.will_be_skipped():
            return norm
        if sharded and has_others:
            norm = self._highest(norm)
        self._has_clipped |= bool(sharded)
        if is_whole:
            self._limits.append(limit)
        if readback.to_python(norm) <= limit:
            return norm
        was_unchanged = not self._gradients.has_changes()
        factor = limit / (norm + 1e-6)
        for gradient in gradients:
            gradient.mul_(factor.to(gradient.device))
        if is_whole and was_unchanged and limit > 0:
            self._only_change = self._gradients.version, self._gradients.changes()
        return norm

    def _highest(self, norm: Tensor) -> Tensor:
        """A gradient outside the engine may differ between ranks, but all have to scale their shards alike."""
        (bits,) = self._rank_check.agree(readback.to_python(norm.float().view(torch.int32)))
        return torch.tensor(bits, dtype=torch.int32, device=norm.device).view(torch.float32)

    def forget(self) -> None:
        """Call this when gradients are added."""
        self._norm = None
        self._limits = []
        self._has_clipped = False
        self._only_change = None

    @contextmanager
    def for_step(self) -> Iterator[None]:
        """Surrounds the step, from before the changes to `.grad` are stored."""
        configured = self._zero.clip_grad
        limit = usual = 0.0 if self.is_config_a_default and self.ignores_a_default else configured
        if usual in self._limits or (self.is_config_a_default and self._has_clipped):
            limit = 0.0
        if self._only_change is not None and self._gradients.drop_changes_if_they_are(*self._only_change):
            limit = min(limit or math.inf, *self._limits)
        if limit != usual and self._limits != [usual]:
            self._rank_check.note(Collective.CLIP)
        norm = self._norm
        self.forget()
        with ExitStack() as undo:
            if limit != configured:
                patch_item(undo, self._zero, "optimizer.clip_grad", limit)
            yield
        if norm is not None:
            self._zero._global_grad_norm = norm


def _gradients_of(parameters: list[Tensor]) -> list[Tensor]:
    return [gradient for parameter in parameters if (gradient := parameter.grad) is not None]


@torch.no_grad()
def _total_norm(gradients: list[Tensor], order: float) -> Tensor:
    """Under DDP with mixed precision it has 32 bits too."""
    norms = [torch.zeros((), device=engines.device())] if not gradients else []
    for gradient in gradients:
        dtype = torch.promote_types(gradient.dtype, torch.float32)
        norms.append(torch.linalg.vector_norm(gradient, order, dtype=dtype).to(engines.device()))
    return torch.linalg.vector_norm(torch.stack(norms), order)
