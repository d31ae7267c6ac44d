"""Selective checkpoints, torch.compile, and hooks on autograd's nodes."""

import functools

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from tests.support import commands
from tests.support.jobs import SETTINGS, WIDTH, Job, assert_like_plain, stack, weights
from tests.support.ranks import on_ranks, release, slow, spread


class Selective(nn.Module):
    def __init__(self, bias):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH, bias), nn.Linear(2 * WIDTH, WIDTH, bias)

    def inner(self, x):
        return torch.tanh(x + self.down(self.up(x).sin()))

    def forward(self, x):
        products = [torch.ops.aten.mm.default, torch.ops.aten.addmm.default]
        contexts = functools.partial(create_selective_checkpoint_contexts, products)
        return checkpoint(self.inner, x, use_reentrant=False, context_fn=contexts)


@pytest.mark.core
@pytest.mark.parametrize(("bias", "setting"), spread([False, True], SETTINGS))
@on_ranks
def test_selective_checkpoints_on_sequences(bias, setting):
    def program(job):
        engine = job.engine(nn.Sequential(nn.Linear(WIDTH, WIDTH), *(Selective(bias) for _ in range(3))))
        job.train(engine, loss=lambda step: engine(job.batch(step, 2, 3, WIDTH)).pow(2).mean())
        return weights(engine)

    assert_like_plain(program, SETTINGS[setting])


COMPILED = [("engine", "aot_eager"), ("model_first", "aot_eager")]
COMPILED += slow(("engine", "inductor"), ("engine.compile", "inductor"), ("blocks_first", "aot_eager"))


@pytest.mark.parametrize(("what", "backend"), COMPILED)
@on_ranks(fresh=True, timeout=600)
def test_torch_compile(what, backend):
    def program(job):
        model, compiles = stack(), what * (not job.is_plain)
        for block in model if compiles == "blocks_first" else ():
            block.compile(backend=backend)
        engine = call = job.engine(torch.compile(model, backend=backend) if compiles == "model_first" else model)
        if compiles == "engine":
            call = torch.compile(engine, backend=backend)
        elif compiles == "engine.compile":
            engine.compile(backend=backend)
        job.train(engine, loss=lambda step: call(job.batch(step)).pow(2).mean())
        return weights(model)

    assert_like_plain(program, SETTINGS["prefetch"])


@pytest.mark.slow
@pytest.mark.skipif(release() < (0, 18, 3), reason="DeepSpeed has no loss.backward() before 0.18.3")
@on_ranks(fresh=True, timeout=600)
def test_a_compiled_step_may_call_loss_backward():
    def program(job):
        def step(x):
            engine(x).pow(2).mean().backward()
            engine.step()

        engine = job.engine(stack())
        run = step if job.is_plain else torch.compile(step, backend="aot_eager")
        for index in range(3):
            run(job.batch(index))
        return weights(engine)

    assert_like_plain(program, SETTINGS["roomy"])


@pytest.mark.slow
@on_ranks(fresh=True, timeout=600)
def test_a_compiled_loss_may_call_autograd_grad():
    def program(job):
        def adversarial_loss(x):
            (gradient,) = torch.autograd.grad(engine.module(x).sum(), x)
            return engine.module(x + 0.1 * gradient).pow(2).mean()

        engine = job.engine(stack())
        loss = adversarial_loss if job.is_plain else torch.compile(adversarial_loss, backend="aot_eager")
        job.train(engine, loss=lambda step: loss(job.batch(step).requires_grad_()))
        return weights(engine)

    assert_like_plain(program, SETTINGS["roomy"])


@on_ranks(fresh=True, timeout=600)
def test_a_compiled_loss_may_take_a_weight_outside_its_call():
    def head(x, weight):
        return nn.functional.linear(x, weight).pow(2).mean()

    def program(job):
        engine = job.engine(model := stack())
        loss = head if job.is_plain else torch.compile(head, backend="aot_eager")
        job.train(engine, loss=lambda step: loss(engine(job.batch(step)), model[0][0].weight))
        return weights(engine)

    assert_like_plain(program)


@pytest.mark.slow
@on_ranks(fresh=True, timeout=600)
def test_the_data_of_a_parameters_subclass_compiles_beside_an_engine():
    class Tagged(nn.Parameter):
        pass

    def program(job):
        job.engine(stack())
        double = torch.compile(lambda tensor: tensor.data * 2, fullgraph=True, backend="aot_eager")
        assert double(Tagged(torch.ones(2))).tolist() == [2, 2]

    Job().run(program)


@pytest.mark.core
@on_ranks
def test_a_hook_on_a_shared_weights_accumulation_node_sees_the_whole_gradient():
    def program(job):
        engine = job.engine(stack())
        weight = engine.module[1][0].weight
        with job.gathered([weight]):
            node = torch.autograd.graph.get_gradient_edge(weight).node
        node.register_prehook(lambda gradients: (gradients[0].clamp(-0.01, 0.01),))
        job.train(engine, loss=lambda step: (engine(job.batch(step)) - engine(job.batch(step + 5))).pow(2).sum())
        return weights(engine)

    assert_like_plain(program)


def test_a_checkpoint_function_that_overrides_use_reentrant():
    """ms-swift installs one."""
    code, output = commands.python("""
import torch.utils.checkpoint
original = torch.utils.checkpoint.checkpoint
torch.utils.checkpoint.checkpoint = lambda *args, use_reentrant=None, **kw: original(*args, use_reentrant=True, **kw)
from zero3_ckpt._compat import checkpoints
assert checkpoints.learn() is not None
""")
    assert code == 0, output


@pytest.mark.core
@pytest.mark.parametrize("is_checkpointed", [False, True])
@on_ranks
def test_a_whole_loop_inside_one_autocast_block_uses_no_old_cast(is_checkpointed):
    """On a GPU, stock's backward clears autocast's cache from its own thread."""

    def program(job):
        engine = job.engine(nn.Sequential(*(nn.Conv1d(WIDTH, WIDTH, 1) for _ in range(3))))
        run = functools.partial(checkpoint, engine.module, use_reentrant=True) if is_checkpointed else engine.module
        with torch.autocast(job.batch(0).device.type, torch.bfloat16, cache_enabled=not job.is_plain):
            for step in range(3):
                engine.backward(run(job.batch(step, 3, WIDTH, 1).requires_grad_()).float().pow(2).mean())
                engine.step()
        return weights(engine)

    assert_like_plain(program, {"stage3_param_persistence_threshold": 1000})
