"""What must not wait for what on a GPU. The fake one knows the order of all work, so nothing here is timed."""

import deepspeed
import pytest

from tests.support import ranks
from tests.support.jobs import OFFLOAD, PREFETCH
from tests.support.launches import is_after, launches_of
from tests.support.ranks import on_ranks
from tests.support.training import batch, observe, take_steps

pytestmark = [
    pytest.mark.core,
    pytest.mark.skipif(ranks.gpu_count() > 0, reason="the fake GPU needs DS_ACCELERATOR=cpu"),
]
ZERO = {**PREFETCH, "overlap_comm": True, "reduce_bucket_size": 100}
AUTOCAST = {"enabled": True, "dtype": "bfloat16", "lower_precision_safe_modules": ["torch.nn.Linear"]}
needs_autocast = pytest.mark.skipif(
    not hasattr(deepspeed.DeepSpeedEngine, "torch_autocast_enabled"), reason="no such option yet"
)


@on_ranks
def test_no_collective_is_asynchronous():
    """For such a one, torch 2.6 holds its buffers back from the allocator until the device has caught up."""
    with launches_of(ZERO) as (engine, launches):
        take_steps(engine)
    assert {launch.stream.name for launch in launches} == {"compute", "gather", "reduce"}


@needs_autocast
@on_ranks
def test_computation_waits_for_no_reduction_that_has_just_begun():
    from tests.support.fake_gpu.streams import COMPUTE

    waits = []

    def reduced(parameters):
        packed = [launch for launch in launches if launch.stream.name == "reduce"]
        if len({getattr(parameter, "comm_dtype", None) for parameter in parameters}) > 1:
            waits.append(any(is_after(COMPUTE, launch) for launch in packed))
        launches.clear()

    with launches_of(ZERO, torch_autocast=AUTOCAST) as (engine, launches):
        observe(engine.module, "reduce", reduced)
        take_steps(engine)
    assert waits and not any(waits)


@pytest.mark.parametrize("config", [{}, pytest.param({"torch_autocast": AUTOCAST}, marks=needs_autocast)], ids=str)
@on_ranks
def test_an_upload_does_not_wait_for_computation_and_the_host_stays_close(config):
    """An upload from unpinned memory blocks the host until its stream has caught up."""
    with launches_of({**ZERO, **OFFLOAD}, **config) as (engine, launches):
        engine(*batch(0))
    computed = sum(launch.stream.name == "compute" for launch in launches)
    uploads = [launch for launch in launches if launch.is_upload]
    for upload in uploads[len(uploads) // 2 :]:
        assert upload.stream.name != "compute"
        assert 0 < upload.unfinished < computed / 2
    assert uploads


@on_ranks
def test_the_self_check_adds_no_wait_of_the_host_before_the_step():
    from tests.support.fake_gpu.streams import HOST

    def collectives_waited_for(value):
        with launches_of(ZERO, value, depth=4) as (engine, launches):
            # DeepSpeed itself waits for the last reduction, so this looks at the moment before that.
            a, b = batch(1)
            finished = []
            a.requires_grad_().register_hook(lambda _: finished.extend(old for old in launches if is_after(HOST, old)))
            engine.backward(engine(a, b))
        return len(launches), [launch.stream.name for launch in finished if launch.stream.name != "compute"]

    unchecked, waited_unchecked = collectives_waited_for("0")
    checked, waited_checked = collectives_waited_for("all")
    assert checked > unchecked
    assert waited_checked == waited_unchecked
    assert "reduce" not in waited_checked


@on_ranks
def test_nothing_is_queued_behind_the_first_collective_of_a_pass():
    """Another rank may be reading alone. `test_gpu.py` shows the hang that this prevents."""
    from tests.support.fake_gpu.streams import HOST

    def first_gather(parameters):
        if not waited:
            waited.append(all(is_after(HOST, launch) for launch in launches if launch.stream.name == "gather"))

    with launches_of(ZERO) as (engine, launches):
        observe(engine.module, "gather", first_gather)
        waited = []
        loss = engine(*batch(0))
        in_forward, waited = waited, []
        engine.backward(loss)
    assert in_forward == waited == [True]
