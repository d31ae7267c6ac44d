"""Models that have nothing to do with ZeRO-3, in a process that has an engine."""

import io

import pytest
import torch
from torch import nn

from tests.support.jobs import WIDTH, Job, stack
from tests.support.ranks import on_ranks
from tests.support.training import device, torch_linear

pytestmark = pytest.mark.core
CONVERSIONS = {
    "fx": lambda model, x: torch.fx.symbolic_trace(model),
    "compiled_cast": lambda model, x: torch.compile(lambda x: model.to(x.dtype)(x), backend="eager"),
    # Older releases of torch cannot trace DeepSpeed's own `linear` whole.
    "compile": lambda model, x: torch.compile(model, backend="eager", fullgraph=torch.__version__ >= "2.13"),
}
if hasattr(torch.jit, "script"):  # torch 2.16 has no TorchScript.
    CONVERSIONS["script"] = lambda model, x: saved(torch.jit.script(model))
    CONVERSIONS["trace"] = lambda model, x: saved(torch.jit.trace(model, x))


def saved(scripted):
    torch.jit.save(scripted, io.BytesIO())
    return scripted


@pytest.mark.parametrize("conversion", CONVERSIONS)
@on_ranks(size=1, fresh=True)  # TorchScript remembers each class that it has compiled.
def test_linear_layers_can_be_converted(conversion):
    def program(job):
        with job.init():  # This gives the whole process DeepSpeed's `linear`.
            sharded = stack()
        job.train(job.engine(sharded), 1)
        model = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 3, bias=False)).to(device())

        def results(call):
            output = call(job.batch(1))
            return output, torch.autograd.grad(output.sum(), list(model.parameters()))

        converted = results(CONVERSIONS[conversion](model, job.batch(0)))
        with torch_linear():
            torch.testing.assert_close(converted, results(model))

    Job().run(program)
