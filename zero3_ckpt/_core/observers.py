"""What the training path tells those who watch it: the self-check and the diagnostics.

These classes ignore it all, and a subclass overrides what it wants to hear of. It changes no weight or gradient.
"""

from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager, nullcontext

from torch import Tensor

from zero3_ckpt._core.param import ShardedParam


class Observer:
    """Hears of one model's collectives and gradients. The diagnostics add one with `ModelState.observe`."""

    def before_gather(self, weights: Sequence[ShardedParam]) -> None:
        """An all-gather is about to start."""

    def before_reduction(self, weights: Sequence[ShardedParam]) -> None:
        """A reduce-scatter is about to start."""

    def gradients_pending(self, weights: Sequence[ShardedParam]) -> None:
        """A call has closed, and these gradients now wait for their reduction."""


class WeightObserver:
    """Hears of gathered weights from a `Gatherer` and a `Prefetcher`. The self-check has the only subclass."""

    def gathered(self, weights: Collection[ShardedParam]) -> None:
        """An all-gather has finished. Every rank hears of the same ones."""

    def acquired(self, weights: Collection[ShardedParam]) -> None:
        """A call is about to read these, in forward or in backward."""

    def released(self, weights: Collection[ShardedParam]) -> None:
        """A call is done with these. Some may stay gathered for another."""

    def used_alone(self, weights: Collection[ShardedParam]) -> None:
        """This replaces the last two for a call that needs no other rank, and so could tell none of a fault."""


class GradientObserver:
    """Hears of gradients on their way from autograd to the shards. The self-check has the only subclass."""

    def arriving(self, weight: ShardedParam) -> None:
        """Autograd is running the weight's AccumulateGrad node."""

    def partial_added(self, weight: ShardedParam, gradient: Tensor) -> None:
        """A partial gradient has been taken off the graph, and will not pass through `.grad`."""

    def reducing(self, weights: Collection[ShardedParam]) -> AbstractContextManager[None]:
        """Surrounds a reduction. Every rank hears of the same ones."""
        return nullcontext()

    def backward_finished(self) -> None:
        """All reductions so far have reached the optimizer's shards."""

    def dropped(self) -> None:
        """The gradients that were not yet reduced are gone."""

    def cleared(self) -> None:
        """The optimizer's shards count as zero again."""
