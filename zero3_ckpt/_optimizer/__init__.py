"""Gives the optimizer what it would get in plain PyTorch. `docs/gradients.md` describes the result."""

from contextlib import ExitStack

from zero3_ckpt._compat.engines import Engine
from zero3_ckpt._core.collectives import Collectives
from zero3_ckpt._core.gradients.reducer import Reducer
from zero3_ckpt._optimizer import clipping, direct_backward, shape_probe
from zero3_ckpt._optimizer.gradient_shards import GradientShards
from zero3_ckpt._optimizer.groups import GroupLayout, record_given_groups
from zero3_ckpt._optimizer.update import Update

__all__ = ["attach", "record_given_groups"]


def attach(undo: ExitStack, engine: Engine, reducer: Reducer, collectives: Collectives) -> tuple[Update, GroupLayout]:
    """Patches an engine that has an optimizer, until `undo` is closed. Its steps and loads go through the results."""
    shape_probe.warn_if_shapes_matter(engine)
    layout = GroupLayout(undo, engine)
    clipping.include(undo, GradientShards(engine, reducer, collectives))
    direct_backward.divide_at_the_loss(undo, engine)
    return Update(undo, engine, reducer), layout
