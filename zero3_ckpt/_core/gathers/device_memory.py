"""Measures what the job needs of this rank's device without a cache.

[Note: the device's memory]
The allocator's peak counter belongs to the user, so it is only read. When it has moved, it shows the peak since the
last reading. When it has not, it is only an upper bound, which an earlier step with a larger cache may have set.

A measurement comes too late for a batch that is far longer than the earlier ones. So a call whose inputs are the
largest yet is expected to need more memory in proportion. In training that holds until the step has ended.
"""

import math
from contextlib import ExitStack
from typing import Protocol

import torch
from deepspeed.accelerator import get_accelerator

from zero3_ckpt._core.gathers.room import room_for_caches


class Claim(Protocol):
    """One model's cache."""

    def bytes_wanted(self) -> float:
        """What its limits allow."""

    def bytes_in_use(self) -> float:
        """What it has gathered now."""

    def is_relied_on(self) -> bool:
        """Whether it would keep that even if there were no room."""


class DeviceMemory:
    """Owns the measurements that the caches of all engines in this process share. All figures are in bytes."""

    _current: "DeviceMemory | None" = None

    def __init__(self) -> None:
        self.claims: list[Claim] = []
        self.capacity = 0.0
        self._total = 0
        self._has_new_engine = False
        self.held = 0.0  # Between steps.
        self.transient = 0.0  # The most that a step has added to that.
        self._saved_for_backward = 0.0  # The most that a step had added when a backward began.
        self._expected = 0.0  # What this step may add, if that is more than any has.
        self._last_peak = 0
        self._most_cached = 0.0  # Since the last reading.

    @classmethod
    def shared(cls) -> "DeviceMemory":
        """The measurements start afresh once every engine has been destroyed."""
        if cls._current is None or not cls._current.claims:
            cls._current = cls()
        return cls._current

    def add(self, undo: ExitStack, claim: Claim) -> None:
        self._has_new_engine = True
        self.claims.append(claim)
        undo.callback(self.claims.remove, claim)

    def is_wanted(self) -> bool:
        return any(claim.bytes_wanted() for claim in self.claims)

    def is_measured(self) -> bool:
        return self._expected != math.inf

    def expect_growth(self, factor: float) -> None:
        """The running step may need this many times the memory of any other. That is infinite if nothing is known."""
        if factor == math.inf:
            self._expected = math.inf
        elif factor > 1:
            self._expected = factor * max(self.transient, self._expected)

    def measure(self, is_between_steps: bool = False) -> float:
        """Returns what the job has allocated now, without the caches."""
        accelerator = get_accelerator()
        cached = self._cached()
        in_use = accelerator.memory_allocated() - cached
        peak = accelerator.max_memory_allocated()
        held = self.held
        if is_between_steps or self._has_new_engine:
            self._has_new_engine = False
            self.capacity = self._read_capacity()
            self.held = in_use
        # What a step leaves behind, as the first does with the optimizer's states, must not count twice.
        added = peak - max(held, self.held) - max(cached, self._most_cached)
        if peak == self._last_peak:
            added = min(added, self._expected)
        self.transient = max(self.transient, added, in_use - self.held)
        self._last_peak = peak
        self._most_cached = cached
        return in_use

    def backward_begins(self) -> None:
        """Reading the allocator takes the host a while, so only a step that may need more is followed closely."""
        if self._expected:
            self._saved_for_backward = max(self._saved_for_backward, self.measure() - self.held)
        self._most_cached = max(self._most_cached, self._cached())

    def step_begins(self) -> None:
        if self._expected:
            self.measure()

    def step_ended(self) -> None:
        self.measure(is_between_steps=True)
        self._expected = 0

    def share(self, asking: Claim, growth: float) -> float:
        """The part of what it wants that each cache can have, from 0 to 1. `growth` holds for the next call alone."""
        is_known = self.is_measured() and growth != math.inf
        transient = max(growth * self.transient, self._expected) if is_known else None
        staying = sum(claim.bytes_in_use() for claim in self.claims if claim is not asking and claim.is_relied_on())
        room = room_for_caches(self.capacity, self.held + staying, transient)
        wanted = sum(claim.bytes_wanted() for claim in self.claims)
        return 1 if wanted <= room else room / wanted

    def could_train_with(self, gathered: float) -> bool:
        """Whether this much would fit beside the activations that a backward needs."""
        return self.held + self._saved_for_backward + gathered <= self.capacity

    def _cached(self) -> float:
        return sum(claim.bytes_in_use() for claim in self.claims)

    def _read_capacity(self) -> float:
        """The most that this process could allocate, which leaves out what other processes and the driver have."""
        accelerator = get_accelerator()
        if accelerator.device_name() == "cuda":
            # Without pynvml, DeepSpeed would count the memory of other processes as available.
            available, total = torch.cuda.mem_get_info()
            self._total = int(total * torch.cuda.get_per_process_memory_fraction())
        else:
            available = accelerator.available_memory()
            self._total = self._total or accelerator.total_memory()
        return min(self._total, available + accelerator.memory_reserved())
