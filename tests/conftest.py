import os

import hypothesis
import pytest

from tests.support import ranks, second_device, selection

os.environ.update(ranks.ENVIRONMENT)

# Shrinking is off, because each failing attempt costs new ranks.
SEEDED = {
    "deadline": None,
    "database": None,
    "phases": [hypothesis.Phase.generate],
    "suppress_health_check": list(hypothesis.HealthCheck),
}
hypothesis.settings.register_profile("quick", max_examples=12, derandomize=True, **SEEDED)
hypothesis.settings.register_profile("long", max_examples=2000, derandomize=False, **SEEDED)
hypothesis.settings.register_profile("medium", max_examples=200, derandomize=False, **SEEDED)
hypothesis.settings.load_profile("quick")


class FailuresAtOnce:
    """pytest keeps tracebacks for its summary, which a run that is cut short never prints."""

    def pytest_runtest_logreport(self, report):
        if report.failed:
            print(f"\n{report.longreprtext}", flush=True)


def pytest_addoption(parser):
    parser.addoption("--report-failures-at-once", action="store_true", help="print each traceback as it comes")
    parser.addoption("--all", action="store_true", help="add the slow tests, such as every library job and NVMe")
    parser.addoption("--quick", action="store_true", help="only unit tests, and a case of each core test and feature")
    parser.addoption("--rest", type=int, metavar="TURN", help="what CI runs after --quick; TURN picks the slow cases")
    parser.addoption("--part", type=selection.parse_slice, metavar="K/N", help="only the Kth of N parts of any choice")
    parser.addoption("--second-device", action="store_true", help="run the ranks on an emulated device, not the CPU")
    parser.addoption("--backend", choices=["nccl", "gloo"], help="how GPU ranks talk, even if they share one GPU")
    parser.addoption("--rank-timeout", type=float, default=ranks.Pool.timeout, help="seconds until ranks count as hung")


def pytest_configure(config):
    if config.getoption("--report-failures-at-once"):
        config.pluginmanager.register(FailuresAtOnce())
    ranks.Pool.backend, ranks.Pool.timeout = config.getoption("--backend"), config.getoption("--rank-timeout")
    ranks.Pool.second_device = config.getoption("--second-device")
    if ranks.Pool.second_device and not second_device.IS_AVAILABLE:
        raise pytest.UsageError(f"--second-device needs a newer torch: {second_device.UNAVAILABLE}.")


def pytest_make_collect_report(collector):
    # Both the collection and the fork server take seconds to import DeepSpeed, so they do that side by side.
    # pytest captures output while it collects a module, and the ranks inherit that from the server.
    if isinstance(collector, pytest.Module) and collector.path.parent.name == "integration":
        ranks.start_fork_server()


def pytest_itemcollected(item):
    if selection.is_in_second_device_core(item):
        item.add_marker(pytest.mark.second_device)


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config, items):
    for item in selection.features(items):
        item.add_marker(pytest.mark.feature)
    yield  # The choice below is made from what -k and -m have left.
    if config.getoption("--quick"):
        wanted = selection.quick(items)
    elif config.getoption("--rest") is not None:
        wanted = selection.rest(items, config.getoption("--rest"))
    else:
        wanted = {item for item in items if config.getoption("--all") or not selection.is_slow(item)}
    chosen = [item for item in items if item in wanted]
    if config.getoption("--part"):
        chosen = selection.take_slice(chosen, *config.getoption("--part"))
    config.hook.pytest_deselected(items=[item for item in items if item not in chosen])
    items[:] = chosen
    for item in items:
        if item.get_closest_marker("gpu") and (ranks.Pool.second_device or not ranks.gpu_count()):
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture(autouse=True)
def self_check(request, monkeypatch):
    """`ranks.run` passes the variable on. If whoever started the tests has set it, it holds for all of them."""
    if ranks.SELF_CHECK not in os.environ and selection.checks_every_step(request.node.nodeid):
        monkeypatch.setenv(ranks.SELF_CHECK, "all")


def pytest_sessionfinish():
    ranks.close_pools()
