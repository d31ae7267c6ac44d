import os

import hypothesis
import pytest

from tests.support import ranks

os.environ.update(ranks.ENVIRONMENT)

# Shrinking is off, because each failing attempt costs new ranks.
SEEDED = {
    "deadline": None,
    "database": None,
    "phases": [hypothesis.Phase.generate],
    "suppress_health_check": list(hypothesis.HealthCheck),
}
hypothesis.settings.register_profile("quick", max_examples=20, derandomize=True, **SEEDED)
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
    parser.addoption("--backend", choices=["nccl", "gloo"], help="how GPU ranks talk, even if they share one GPU")
    parser.addoption("--rank-timeout", type=float, default=ranks.Pool.timeout, help="seconds until ranks count as hung")


def pytest_configure(config):
    if config.getoption("--report-failures-at-once"):
        config.pluginmanager.register(FailuresAtOnce())
    ranks.Pool.backend, ranks.Pool.timeout = config.getoption("--backend"), config.getoption("--rank-timeout")


def pytest_collection_modifyitems(config, items):
    slow = [item for item in items if item.get_closest_marker("slow") and not config.getoption("--all")]
    config.hook.pytest_deselected(items=slow)
    items[:] = [item for item in items if item not in slow]
    for item in items:
        if item.get_closest_marker("gpu") and not ranks.gpu_count():
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


def pytest_sessionfinish():
    ranks.close_pools()
