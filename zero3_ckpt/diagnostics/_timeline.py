"""The gathered bytes through one step, in bounded memory."""

MOST_POINTS = 2000


class Timeline:
    """One step's samples. When it is full, neighbours merge into their maximum."""

    def __init__(self) -> None:
        self.points: list[int] = []
        self.backward_starts_at: int | None = None
        self._stride, self._samples = 1, 0

    def add(self, size: int, in_backward: bool) -> None:
        if self._samples % self._stride:
            self.points[-1] = max(self.points[-1], size)
        else:
            if len(self.points) == MOST_POINTS:
                self.points = list(map(max, self.points[::2], self.points[1::2]))
                self.backward_starts_at = self.backward_starts_at and self.backward_starts_at // 2
                self._stride *= 2
            self.points.append(size)
        self._samples += 1
        if in_backward and self.backward_starts_at is None:
            self.backward_starts_at = len(self.points) - 1
