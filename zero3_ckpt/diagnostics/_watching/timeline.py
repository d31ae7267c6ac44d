"""The gathered bytes through one step, in bounded memory."""

MOST_POINTS = 2000


class Timeline:
    """The samples that `watch` takes during one step, for the report's chart.

    When there are `MOST_POINTS` points, each pair of neighbours is replaced with the larger one, so no peak is lost.
    """

    def __init__(self) -> None:
        self.points: list[int] = []
        self.backward_starts_at: int | None = None
        self._stride = 1  # The number of samples that one point stands for.
        self._samples = 0

    def add(self, size: int, in_backward: bool) -> None:
        if self._samples % self._stride:
            self.points[-1] = max(self.points[-1], size)
        else:
            if len(self.points) == MOST_POINTS:
                self.points = list(map(max, self.points[::2], self.points[1::2]))
                if self.backward_starts_at is not None:
                    self.backward_starts_at //= 2
                self._stride *= 2
            self.points.append(size)
        self._samples += 1
        if in_backward and self.backward_starts_at is None:
            self.backward_starts_at = len(self.points) - 1
