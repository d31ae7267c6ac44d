"""Records the order of an engine's launches on the fake GPU."""

import contextlib
from dataclasses import dataclass
from unittest import mock

from tests.support import models
from tests.support.faults import checked_steps
from tests.support.models import Model
from tests.support.training import engine_for, take_steps


@dataclass
class Launch:
    stream: object
    tick: int
    is_upload: bool
    unfinished: int  # How many of the compute stream's launches an upload did not have to wait for.


def is_after(stream, launch):
    from tests.support.fake_gpu.checker import CHECKER

    return CHECKER.order.is_ordered_after(stream.id, launch.tick, launch.stream.id)


@contextlib.contextmanager
def launches_of(zero, self_check="0", depth=8, **config):
    """Yields an engine that has learnt its schedule, and a list that gets each launch from then on."""
    from tests.support.fake_gpu import device
    from tests.support.fake_gpu.checker import CHECKER
    from tests.support.fake_gpu.streams import COMPUTE

    launches, launch = [], CHECKER.launch

    def note(stream, reads, writes):
        launch(stream, reads, writes)
        from_host, to_host = (any(CHECKER.allocation(t).on_host for t in tensors) for tensors in (reads, writes))
        is_upload = from_host and not to_host
        unfinished = sum(old.stream is COMPUTE and not is_after(stream, old) for old in launches) if is_upload else 0
        launches.append(Launch(stream, CHECKER.order.current_sync_states[stream.id][stream.id], is_upload, unfinished))

    model = Model(models.single, depth=depth, width=8)
    with checked_steps(self_check), device.fake_gpu(), engine_for(model, zero, **config) as engine:
        device.mark_what_is_offloaded(engine.optimizer)
        with device.Kernels():
            take_steps(engine, 2)
            with mock.patch.object(CHECKER, "launch", note):
                yield engine, launches
