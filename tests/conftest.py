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
    parser.addoption("--nccl", action="store_true", help="use NCCL, not gloo, even for ranks that share a GPU")


def pytest_configure(config):
    ranks.Pool.nccl_on_a_shared_gpu = config.getoption("--nccl")


def pytest_collection_modifyitems(config, items):
    wanted = {"slow": config.getoption("--all"), "gpu": ranks.gpu_count()}
    left_out = {item for item in items for mark in item.iter_markers() if not wanted.get(mark.name, True)}
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]


def pytest_sessionfinish():
    ranks.close_pools()
