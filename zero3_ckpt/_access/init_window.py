"""The window of `zero.Init`, in which one rank may touch a weight alone.

A script did not ask for gathers there, so it may well log a weight on rank 0 only. Before a rank gathers, it therefore
makes a request, and every rank carries out all requests. A rank that has none answers the others before each of its
collectives, and at the end of the block. Where ranks then hold different values, rank 0's win, as they do for the
parameters that DeepSpeed broadcasts.
"""

import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch.distributed as dist

from zero3_ckpt._access.window import Window
from zero3_ckpt._compat import process_groups, torch_internals
from zero3_ckpt._core.param import ShardedParam
from zero3_ckpt._core.ranks.log import MODULUS
from zero3_ckpt._patching.patches import patch

PARAMETERS: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()  # All sharded ones, by index.
_FLUSH = -1  # In a request, this asks for everything to be stored and released.


class InitWindow(Window):
    """Holds the same weights on every rank, whichever ranks touch them."""

    def __init__(self, undo: ExitStack) -> None:
        super().__init__()
        self._thread = threading.get_ident()
        self._is_serving = False
        process_groups.listen(undo, self._before_collective)
        patch(undo, dist.distributed_c10d, "distributed_c10d._new_group_with_tag", self._new_group)

    def hold(self, weights: Sequence[ShardedParam]) -> None:
        if self._not_held(weights):
            PARAMETERS.update({weight.index: weight.parameter for weight in weights})
            self._request([weight.index for weight in weights])

    def flush(self, has_raised: bool = False, checks_ranks: bool = False) -> None:
        if self._held:
            self._request([_FLUSH])
        self._store_lent()

    def close(self, has_raised: bool) -> None:
        """A rank that has raised does not wait for the others to finish."""
        self.flush()
        if not has_raised:
            self._answer_others()
            self._store_lent()

    def _before_collective(self, group: int, ranks: list[int], name: str) -> None:
        if not self._is_serving and len(ranks) == dist.get_world_size() and threading.get_ident() == self._thread:
            self._answer_others()

    def _new_group(self, new_group: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Making a group waits for the other ranks too."""
        if not kwargs.get("use_local_synchronization") and threading.get_ident() == self._thread:
            self._answer_others()
        return new_group(*args, **kwargs)

    def _answer_others(self) -> None:
        while self._failure is None and self._request([]):
            pass

    @torch_internals.outside_modes
    def _request(self, own: list[int]) -> bool:
        """Carries out the requests of all ranks, and returns whether there were any."""
        self._is_serving = True
        try:
            requested = self._requests_of_all(own)
            if _FLUSH in requested:
                super().flush()
            parameters = [PARAMETERS.get(index) for index in requested if index != _FLUSH]
            # If this rank lacks one of them, the ranks find out that they differ before they gather.
            super().hold([self.weight_of(parameter) for parameter in parameters if parameter is not None])
        finally:
            self._is_serving = False
        return bool(requested)

    def _requests_of_all(self, own: list[int]) -> list[int]:
        summary = hash(tuple(own)) % MODULUS
        highest, lowest_negated = self._rank_check.highest(summary, -summary)
        if highest == -lowest_negated:
            return own
        requests: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(requests, own)
        return sorted(set().union(*requests))
