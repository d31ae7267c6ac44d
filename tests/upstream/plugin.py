"""A pytest plugin that runs the stage 3 cases of DeepSpeed's own tests on CPU ranks. Each rank imports it too."""

import json
import multiprocessing
import os

import deepspeed
import pytest
import torch

import zero3_ckpt.patch  # noqa: F401
from tests.support.ranks import complete_the_cpu_accelerator

complete_the_cpu_accelerator(deepspeed)
multiprocessing.set_forkserver_preload([__name__])
_construct_ddp = torch.nn.parallel.DistributedDataParallel.__init__
torch.nn.parallel.DistributedDataParallel.__init__ = lambda self, module, **_: _construct_ddp(self, module)
# The tests gather a scalar, which gloo takes only as a vector.
_all_gather = deepspeed.comm.all_gather_into_tensor
deepspeed.comm.all_gather_into_tensor = lambda out, own, *a, **k: _all_gather(out, torch.atleast_1d(own), *a, **k)


@pytest.hookimpl(trylast=True)  # DeepSpeed's own markers deselect first.
def pytest_collection_modifyitems(items):
    def stages(item):
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        return [value for name, value in parameters.items() if "stage" in name and isinstance(value, int)]

    items[:] = [item for item in items if set(stages(item)) <= {3} and "nvme" not in item.name]
    for item in items:
        record(item.nodeid, "not run")  # A test that hangs ends the session, with the exit code of a mere failure.


def pytest_runtest_logreport(report):
    if report.when == "call" or not report.passed:
        record(report.nodeid, report.outcome)


def record(test, outcome):
    with open(os.environ["OUTCOMES"], "a") as file:
        print(json.dumps([test, outcome]), file=file)
