"""Stand-ins for unit tests of the logic that needs no ranks."""

import itertools
from types import SimpleNamespace
from unittest import mock

from zero3_ckpt._core.param import AVAILABLE, NOT_AVAILABLE, ShardedParam
from zero3_ckpt._core.weight_records import EditRecord

_indices = itertools.count()


class FakeParameter:
    pass


class FakeWeight:
    gathered_by_user = False
    running_passes = 0
    take_back = ShardedParam.take_back
    cached = None
    trained_by = ("an optimizer",)

    def __init__(self, name, size=10, parameter=None):
        self.name, self.size, self.index, self.holders = name, size, next(_indices), set()
        self.parameter = FakeParameter() if parameter is None else parameter
        self.parameter.ds_persist, self.parameter.ds_status = False, NOT_AVAILABLE
        self.parameter.is_external_param = False
        self.edits = EditRecord()
        self.plain_class = self.idle_class = type(self.parameter)


def fake_collectives(gatherer):
    return SimpleNamespace(gatherer=gatherer, start_gather=gatherer.start, ranks_call_alike=True)


def fake_cache(sizes, size):
    """The device has room for all that the limits allow, and the model never settles."""
    events = dict.fromkeys(["check", "forward_ended", "backward_begins", "doubt"], lambda *_: None)
    room = {"limit": sizes.max_kept, "holds_whole": size <= sizes.max_kept}
    return SimpleNamespace(is_on=True, is_settled=False, live_size=0, **room, **events)


class FakeGatherer:
    """`log` gets the names in each all-gather, and `peak` the most elements that were gathered at once."""

    def __init__(self):
        self.log, self.gathered, self.peak = [], set(), 0
        self.observer = mock.Mock()

    def start(self, weights):
        self.log.append("".join(weight.name for weight in weights))
        for weight in weights:
            weight.parameter.ds_status = AVAILABLE
        self.gathered.update(weights)
        self.peak = max(self.peak, sum(weight.size for weight in self.gathered))

    def free(self, weights):
        for weight in weights:
            weight.parameter.ds_status, weight.cached = NOT_AVAILABLE, None
        self.gathered.difference_update(weights)

    def hide(self, weights):
        for weight in weights:
            weight.parameter.ds_status, weight.cached = NOT_AVAILABLE, weight.name

    def reveal(self, weights):
        revealed = [weight for weight in weights if weight.cached is not None]
        for weight in revealed:
            weight.parameter.ds_status, weight.cached = AVAILABLE, None
        return revealed

    def wait(self, weights):
        assert self.gathered.issuperset(weights)

    def wait_for_all(self):
        pass

    def read_ahead(self, weights):
        return weights
