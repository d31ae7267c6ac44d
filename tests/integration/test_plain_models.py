"""Models that have nothing to do with ZeRO-3, in a process that has an engine."""

import copy
import io
import pickle
import warnings

import pytest
import torch
from torch import nn

import zero3_ckpt
from tests.support.jobs import WIDTH, Job, stack
from tests.support.ranks import on_ranks, slow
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


class Constructing(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(()))

    def forward(self, x):
        x = x * self.scale.detach()
        return x * torch.tensor([x.shape[0], 2]).sum() + torch.as_tensor([1.0]) + x


TREATMENTS = {
    "copy": lambda module, args: copy.deepcopy(module),
    "pickle": lambda module, args: pickle.loads(pickle.dumps(module)),
    "cast": lambda module, args: copy.deepcopy(module).double().float(),
    "script": lambda module, args: torch.jit.script(module),
    "export": lambda module, args: torch.export.export(module, args).module(),
    "compile": lambda module, args: torch.compile(module, backend="eager", fullgraph=True),
}


def outcome(function, *args):
    """Whatever fails in torch itself may fail."""
    torch.manual_seed(0)
    torch.compiler.reset()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return function(*args)
    except Exception:
        return None


def assert_unchanged_by_an_engine(outcomes):
    """The rank must not have had a sharded parameter yet."""
    zero3_ckpt.uninstall()
    before = outcomes()
    zero3_ckpt.install()

    def program(job):
        job.train(job.engine(stack()), 1)
        with torch_linear():  # DeepSpeed replaces it for every model. The test above covers that.
            torch.testing.assert_close(outcomes(), before, atol=0, rtol=0, equal_nan=True)

    Job().run(program)
    return before


@pytest.mark.parametrize("treatment", ["copy", *slow(*list(TREATMENTS)[1:])])
@on_ranks(size=1, fresh=True, timeout=900)
def test_torchs_table_of_modules(treatment):
    from torch.testing._internal.common_modules import module_db

    def treated(entry):
        sample = entry.module_inputs_func(entry, "cpu", torch.float32, requires_grad=False, training=False)[0]
        module = entry.module_cls(*sample.constructor_input.args, **sample.constructor_input.kwargs).eval()
        args = tuple(sample.forward_input.args)
        return TREATMENTS[treatment](module, args)(*args, **sample.forward_input.kwargs)

    found = assert_unchanged_by_an_engine(lambda: {entry.name: outcome(treated, entry) for entry in module_db})
    assert sum(torch.is_tensor(output) for output in found.values()) > 50 or not hasattr(torch.jit, "script")


@pytest.mark.slow
@on_ranks(size=1, fresh=True, timeout=900)
def test_torchs_table_of_operators():
    from torch.testing._internal.common_methods_invocations import op_db

    def applied(entry):
        sample = next(iter(entry.sample_inputs("cpu", torch.float32)))
        first = nn.Parameter(sample.input, requires_grad=False) if torch.is_tensor(sample.input) else sample.input
        return entry(first, *sample.args, **sample.kwargs)

    # The others return memory that was never written.
    entries = [entry for entry in op_db if not any(word in entry.name for word in ("empty", "resize"))]
    found = assert_unchanged_by_an_engine(lambda: {entry.full_name: outcome(applied, entry) for entry in entries})
    assert sum(torch.is_tensor(output) for output in found.values()) > 500


@pytest.mark.parametrize("is_used_before", [False, *slow(True)])
@on_ranks(size=1, fresh=True)
def test_torchs_constructors_can_be_traced_and_pickled(is_used_before):
    """torch builds its tables of functions on first use, and so has either its own or the wrappers in them."""
    x = torch.ones(3, 2, device="cpu")
    treatments = [treat for name, treat in TREATMENTS.items() if name != "script" or hasattr(torch.jit, "script")]

    def check(_=None):
        for treat in treatments:
            torch.compiler.reset()
            torch.testing.assert_close(treat(Constructing(), (x,))(x), 7 * x)
        exported = torch.export.export(Constructing(), (x,), dynamic_shapes=[{0: torch.export.Dim("rows")}])
        torch.testing.assert_close(exported.module()(x[:2]), 6 * x[:2])
        assert pickle.loads(pickle.dumps(torch.tensor)) == copy.deepcopy(torch.tensor)
        with torch.device("meta"):
            assert torch.tensor(1).is_meta and torch.as_tensor([1]).is_meta

    if is_used_before:
        zero3_ckpt.uninstall()
        check()
        zero3_ckpt.install()
    Job().run(lambda job: check(job.engine(stack())))


@pytest.mark.slow
@on_ranks(size=1)
def test_a_compiled_optimizer_may_use_data_after_a_graph_break():
    def step():
        parameter = nn.Parameter(torch.ones(3, 3))
        parameter.grad = torch.ones(3, 3)
        torch.compile(Prodigy([parameter]).step, backend="eager")()
        return parameter.detach()

    def program(job):
        job.train(job.engine(stack()), 1)
        return step()

    from prodigyopt import Prodigy

    assert (Job().run(program) < 1).all()


@on_ranks
def test_the_data_of_a_subclass_that_forwards_its_attributes():
    class Forwarding(torch.Tensor):
        def __getattr__(self, name):
            return getattr(self.data, name)

    def program(job):
        job.engine(stack())
        assert torch.ones(2).as_subclass(Forwarding).data.sum() == 2

    Job().run(program)
