"""DeepSpeed's private names for the trace: the recorded order of fetches, from which it prefetches."""

from typing import Any

from torch import nn

PRIVATE = "_PartitionedParameterCoordinator__"
_STEP, _QUEUE = PRIVATE + "step_id", PRIVATE + "param_queue"
_PASSED = PRIVATE + "most_recent_step_id_param_fetched_for"
ATTRIBUTES = (_STEP, _QUEUE, _PASSED)


class Blank(nn.Module):
    """Takes a place in the trace, for `module` if there is one, and has nothing to fetch."""

    def __init__(self, module: Any = None) -> None:
        super().__init__()
        vars(self).update(ds_id=getattr(module, "ds_id", -1), ds_external_parameters=tuple, stands_for=module)


class Trace:
    def __init__(self, coordinator: Any) -> None:
        self._coordinator, self._state = coordinator, vars(coordinator)
        self._blanks: dict[nn.Module, Blank] = {}
        self._spacer = Blank()
        self._kept: dict[tuple[nn.Module, int], bool] = {}

    def forget(self) -> None:
        if not self._coordinator.is_invalid_trace():
            self._coordinator._invalidate_trace()

    def note(self, module: nn.Module) -> None:
        """Lists a module that needs no fetch, which keeps DeepSpeed's check that all ranks call the same ones."""
        if module not in self._blanks:
            self._blanks[module] = Blank(module)
        self._advance(self._blanks[module])

    def leave_space(self) -> None:
        """The coordinator releases a prefetched parameter that the very next entry needs. So none is next."""
        self._advance(self._spacer)

    def skip_fetch(self, unit: nn.Module) -> bool:
        """Steps over a gathered unit, if nothing is left to prefetch and the fetch would do no more than that."""
        if self._state[_QUEUE] or not self._coordinator.is_complete_trace():
            return False
        self._advance(unit)
        return True

    def keeps(self, unit: nn.Module, parameters: list[Any]) -> bool:
        """Whether a release would do nothing, since the prefetcher has counted on these for a later use."""
        if not self._coordinator.is_complete_trace():
            self._kept.clear()
            return False
        passed, step = self._state[_PASSED], self._state[_STEP]
        # The first answer stands, as the coordinator's does. Otherwise each evaluation would keep a little more.
        if (unit, step) not in self._kept:
            self._kept[unit, step] = all(p.ds_persist or passed[p] > step for p in parameters)
        return self._kept[unit, step]

    def _advance(self, module: nn.Module) -> None:
        self._coordinator.trace_prologue(module)
        if self._coordinator.is_record_trace():
            self._coordinator.record_module(module)
        self._state[_STEP] += 1
