"""What the training path tells the diagnostics. An observer changes no weight or gradient."""

from collections.abc import Sequence

from zero3_ckpt._core.param import ShardedParam


class Observer:
    """Hears of one model's collectives and gradients. The diagnostics add one with `ModelState.observe`."""

    def before_gather(self, weights: Sequence[ShardedParam]) -> None:
        """An all-gather is about to start."""

    def before_reduction(self, weights: Sequence[ShardedParam]) -> None:
        """A reduce-scatter is about to start."""

    def gradients_pending(self, weights: Sequence[ShardedParam]) -> None:
        """A call has closed, and these gradients now wait for their reduction."""
