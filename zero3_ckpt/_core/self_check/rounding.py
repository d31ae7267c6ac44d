"""Says how much of a reduction's error its rounding can explain.

On two ranks, a gradient may be off by about 0.002% of its norm in float32, 0.5% in fp16 and 4% in bf16. That grows with
the square root of the number of ranks. In a simulated ring, NCCL's errors pass that allowance from about 512 ranks in
bf16, and from about 128 in fp16 with small gradients.
"""

import enum
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

_FINEST_ROUNDING = 2e-6  # The sketches themselves are sums in float32.
_SMALLEST_ELEMENT = 1e-18  # The square of a smaller one is zero in float32.


class Verdict(enum.Enum):
    """Whether the shards got the average of the gradients."""

    RIGHT = enum.auto()
    IMPRECISE = enum.auto()  # They did not, but a right sum over this many ranks can be as far off.
    WRONG = enum.auto()


@dataclass(frozen=True)
class Reduction:
    """What one backward did with a weight's gradient. A sketch is a sum over the ranks, and ends in a squared norm."""

    sent: Sequence[float]  # The sketch of the gradients.
    before: Sequence[float]  # Those of the optimizer's shards.
    after: Sequence[float]
    additions: float  # How many gradients a rank added up, on average.
    ranks: int
    elements: int
    communication_dtype: torch.dtype
    other_dtypes: Sequence[torch.dtype]  # Those in which the gradient is computed and accumulated.

    def verdict(self) -> Verdict:
        dtypes = [self.communication_dtype, *self.other_dtypes]
        if not all(map(math.isfinite, [*self.sent, *self.before])):
            return Verdict.RIGHT  # Autograd's gradient has overflowed, which is the loss scaler's business.
        if not all(map(math.isfinite, self.after)):
            # In fp16 a sum of finite gradients can overflow.
            return Verdict.RIGHT if torch.float16 in dtypes else Verdict.WRONG
        average = [total / self.ranks for total in self.sent[:-1]]
        added = [after - before for before, after in zip(self.before[:-1], self.after[:-1], strict=True)]
        error = math.dist(added, average)
        size = math.sqrt(self.sent[-1] / self.ranks**2 + self.before[-1] + self.after[-1])
        allowed = self._scattered_error(dtypes, size)
        if error <= allowed:
            return Verdict.RIGHT
        allowed += self._ring_error(size + math.hypot(*average))
        return Verdict.IMPRECISE if error <= allowed else Verdict.WRONG

    def _scattered_error(self, dtypes: list[torch.dtype], size: float) -> float:
        """Each addition rounds. Those errors mostly cancel, except where many small gradients meet one large sum."""
        formats = [torch.finfo(dtype) for dtype in dtypes]
        roundings = 3 * math.sqrt(self.ranks + self.additions + 2) + self.additions
        relative = max(_FINEST_ROUNDING, *[info.eps / 2 for info in formats])
        absolute = max(_SMALLEST_ELEMENT, *[info.smallest_normal * info.eps for info in formats])
        return roundings * (relative * size + absolute * math.sqrt(self.elements))

    def _ring_error(self, size: float) -> float:
        """NCCL's ring rounds the sum at each rank. Where the ranks' gradients agree, all round in the same direction.

        The sum is half finished on average. Each term is also rounded once, which matters among the subnormal numbers.
        """
        info = torch.finfo(self.communication_dtype)
        of_sum = info.eps / 2 * size / 2
        of_terms = info.smallest_normal * info.eps * math.sqrt(self.elements) * max(self.additions, 1)
        return self.ranks * (of_sum + of_terms)
