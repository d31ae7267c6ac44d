"""A pytest plugin that runs the stage 3 cases of DeepSpeed's own tests on CPU ranks. Each rank imports it too."""

import json
import multiprocessing
import os

import deepspeed
import torch

import zero3_ckpt.patch  # noqa: F401
from tests.support.ranks import complete_the_cpu_accelerator

complete_the_cpu_accelerator(deepspeed)
multiprocessing.set_forkserver_preload([__name__])
_construct_ddp = torch.nn.parallel.DistributedDataParallel.__init__
torch.nn.parallel.DistributedDataParallel.__init__ = lambda self, module, **_: _construct_ddp(self, module)


def pytest_collection_modifyitems(items):
    def stages(item):
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        return [value for name, value in parameters.items() if "stage" in name and isinstance(value, int)]

    items[:] = [item for item in items if set(stages(item)) <= {3}]


def pytest_runtest_logreport(report):
    if report.when == "call" or not report.passed:
        with open(os.environ["OUTCOMES"], "a") as file:
            print(json.dumps([report.nodeid, report.outcome]), file=file)
