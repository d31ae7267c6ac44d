"""What the data path tells the self-check. These classes ignore it all, and the self-check's subclasses do not."""

from collections.abc import Collection
from contextlib import AbstractContextManager, nullcontext

from torch import Tensor

from zero3_ckpt._weights import Weight


class WeightObserver:
    """Hears of gathered weights from a `Gatherer` and its schedule. An observer never changes them."""

    is_on = False

    def gathered(self, weights: Collection[Weight]) -> None:
        """An all-gather has finished. Every rank hears of the same ones."""

    def acquired(self, weights: Collection[Weight]) -> None:
        """A call is about to read these, in forward or in backward."""

    def released(self, weights: Collection[Weight]) -> None:
        """A call is done with these. Some may stay gathered for another."""


class GradientObserver:
    """Hears of gradients from a `Step` and its `Reducer`."""

    def arriving(self, weight: Weight) -> None:
        """Autograd is running the weight's AccumulateGrad node."""

    def share_added(self, weight: Weight, share: Tensor) -> None:
        """A part of the gradient has been taken off the graph, and will not pass through `.grad`."""

    def reducing(self, weights: Collection[Weight]) -> AbstractContextManager[None]:
        """Surrounds a reduction. Every rank hears of the same ones."""
        return nullcontext()

    def backward_finished(self) -> None:
        """All reductions so far have reached the optimizer's shards."""

    def dropped(self) -> None:
        """The gradients that were not yet reduced are gone."""

    def cleared(self) -> None:
        """The optimizer's shards count as zero again."""
