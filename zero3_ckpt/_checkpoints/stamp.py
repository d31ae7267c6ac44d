"""Tells whether files come from different saves.

The patch gives each save an id. It counts if the optimizer's files have it: stock DeepSpeed hands a model file's id
back as part of the client's state, which a loop may save again. Other checkpoints have only their counters.

DeepSpeed writes the caller's `client_state` over its own entries of a model file, so any of them may hold anything, on
all ranks or on one. No single entry therefore counts against a checkpoint. The optimizer's files are DeepSpeed's alone.
"""

from typing import Any, NamedTuple

from torch import Tensor

from zero3_ckpt._checkpoints import record

UNKNOWN = -1


def count_in(states: dict[str, Any], key: str) -> int:
    """The entry, if it can be one of DeepSpeed's counts."""
    value = states.get(key)
    return value if type(value) is int and 0 <= value < 2**62 else UNKNOWN


def save_id_in(contents: dict[str, Any]) -> int:
    return count_in(record.of(contents), "save_id")


class Stamp(NamedTuple):
    """Which save it was, and how far the job had come when one rank wrote its files."""

    global_steps: int = UNKNOWN
    global_samples: int = UNKNOWN
    optimizer_steps: int = UNKNOWN
    save_id: int = UNKNOWN

    @classmethod
    def of(cls, model_states: dict[str, Any], optimizer_file: dict[str, Any]) -> "Stamp":
        optimizer_states = optimizer_file.get("optimizer_state_dict", {})
        sub_groups = optimizer_states.get("optimizer_state_dict", {}).get("state", {}).values()
        steps = [state.get("step") for state in sub_groups if isinstance(state, dict)]
        counts = [int(step) for step in steps if type(step) is int or (isinstance(step, Tensor) and step.numel() == 1)]
        counters = count_in(model_states, "global_steps"), count_in(model_states, "global_samples")
        return cls(*counters, sum(counts), save_id_in(optimizer_file))

    def is_of_another_save(self, other: "Stamp") -> bool:
        if self.save_id != UNKNOWN or other.save_id != UNKNOWN:
            return self.save_id != other.save_id
        return self.has_other_counters(other) or self.optimizer_steps != other.optimizer_steps

    def has_other_counters(self, other: "Stamp") -> bool:
        """Between two saves both of the engine's counters grow, the samples by a whole batch for each step."""
        if UNKNOWN in (self.global_steps, self.global_samples, other.global_steps, other.global_samples):
            return False
        steps, samples = other.global_steps - self.global_steps, other.global_samples - self.global_samples
        return steps * samples > 0 and samples % steps == 0
