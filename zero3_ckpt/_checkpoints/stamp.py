"""Tells whether files come from different saves.

DeepSpeed writes the caller's `client_state` over its own entries of a model file, so any of them may hold anything, on
all ranks or on one. No single entry therefore counts against a checkpoint. The optimizer's files are DeepSpeed's alone.
"""

from typing import Any, NamedTuple

from torch import Tensor

UNKNOWN = -1


def count_in(states: dict[str, Any], key: str) -> int:
    """The entry, if it can be one of DeepSpeed's counts."""
    value = states.get(key)
    return value if type(value) is int and 0 <= value < 2**62 else UNKNOWN


class Stamp(NamedTuple):
    """How far the job had come when one rank wrote its files."""

    global_steps: int = UNKNOWN
    global_samples: int = UNKNOWN
    optimizer_steps: int = UNKNOWN

    @classmethod
    def of(cls, model_states: dict[str, Any], optimizer_states: dict[str, Any]) -> "Stamp":
        sub_groups = optimizer_states.get("optimizer_state_dict", {}).get("state", {}).values()
        steps = [state.get("step") for state in sub_groups if isinstance(state, dict)]
        counts = [int(step) for step in steps if type(step) is int or (isinstance(step, Tensor) and step.numel() == 1)]
        return cls(count_in(model_states, "global_steps"), count_in(model_states, "global_samples"), sum(counts))

    def has_other_counters(self, other: "Stamp") -> bool:
        """Between two saves both of the engine's counters grow, the samples by a whole batch for each step."""
        if UNKNOWN in (self.global_steps, self.global_samples, other.global_steps, other.global_samples):
            return False
        steps, samples = other.global_steps - self.global_steps, other.global_samples - self.global_samples
        return steps * samples > 0 and samples % steps == 0

    def has_other_optimizer_steps(self, other: "Stamp") -> bool:
        return self.optimizer_steps != other.optimizer_steps
