"""Models that have nothing to do with ZeRO-3, in a process that has an engine."""

import pytest
import torch
from torch import nn

from tests.support.jobs import WIDTH, assert_like_plain, stack
from tests.support.ranks import on_ranks
from tests.support.training import device

pytestmark = pytest.mark.core
CONVERSIONS = {
    "script": lambda model, x: torch.jit.script(model),
    "trace": lambda model, x: torch.jit.trace(model, x),
    "fx": lambda model, x: torch.fx.symbolic_trace(model),
    "compile": lambda model, x: torch.compile(model, backend="eager", fullgraph=True),
}


@pytest.mark.parametrize("conversion", CONVERSIONS)
@on_ranks(size=1)
def test_linear_layers_can_be_converted(conversion):
    def program(job):
        job.train(job.engine(stack()), 1)
        model = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 3, bias=False)).to(device())
        output = CONVERSIONS[conversion](model, job.batch(0))(job.batch(1))
        output.sum().backward()
        return output.detach(), [parameter.grad for parameter in model.parameters()]

    assert_like_plain(program)
