import os

import hypothesis

from tests.support import ranks

os.environ.update(ranks.ENVIRONMENT)

SEEDED = {"deadline": None, "database": None, "suppress_health_check": list(hypothesis.HealthCheck)}
hypothesis.settings.register_profile("quick", max_examples=40, derandomize=True, **SEEDED)
hypothesis.settings.register_profile("long", max_examples=2000, derandomize=False, **SEEDED)
hypothesis.settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="add the slow tests, such as every library job and NVMe")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--all"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("slow")])
        items[:] = [item for item in items if not item.get_closest_marker("slow")]


def pytest_sessionfinish():
    ranks.close_pools()
