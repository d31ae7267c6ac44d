"""What stays as on stock, and what does not pile up."""

import copy
import gc
import weakref

import deepspeed
import pytest
import torch
from deepspeed.runtime.zero.parameter_offload import FWD_MODULE_STACK
from deepspeed.runtime.zero.stage3 import unwrap_model_for_generation

from tests.support import loops, models
from tests.support.models import MODES, Model, features
from tests.support.ranks import on_ranks
from tests.support.training import batch, device, engine_for, make_config, sgd, stock, take_steps, train

pytestmark = pytest.mark.core


def state_size():
    """Python objects, and the items in their lists, sets and dicts."""
    gc.collect()
    return sum(1 + (len(item) if type(item) in (list, set, dict) else 0) for item in gc.get_objects())


@pytest.mark.parametrize("loop", [loops.two_calls, loops.outside_the_root])
@on_ranks
def test_no_state_grows_from_step_to_step(loop):
    with engine_for(Model(features, "nonreentrant", frozen=True, depth=2)) as engine:
        take_steps_with(engine, loops.once, 1)
        depth = len(FWD_MODULE_STACK)
        take_steps_with(engine, loop, 6)
        before = state_size()
        take_steps_with(engine, loop, 30)
        assert state_size() - before < 30
        assert len(FWD_MODULE_STACK) == depth


def take_steps_with(engine, loop, count):
    for step in range(count):
        loop(engine, engine.backward, *batch(step))
        engine.step()


@on_ranks
def test_a_destroyed_engine_and_its_model_are_collected():
    model = Model(mode="nonreentrant", frozen=True)
    with engine_for(model) as engine:
        take_steps(engine, 3)
    engine_alive, optimizer_alive, model_alive = map(weakref.ref, (engine, engine.optimizer, model))
    del engine
    gc.collect()
    assert engine_alive() is None and optimizer_alive() is None
    del model
    gc.collect()
    assert model_alive() is None


@pytest.mark.parametrize("mode", MODES)
@on_ranks
def test_ds_grads_remaining_counts_open_calls(mode):
    model, seen = Model(models.alternating, mode), []
    with engine_for(model) as engine:
        block = model.blocks[1]
        block.linear.register_full_backward_hook(lambda *_: seen.append(block.ds_grads_remaining))
        take_steps(engine)
        assert seen == [1, 1]
        assert {module.ds_grads_remaining for module in model.modules()} == {0}


@on_ranks
def test_users_hooks_see_what_they_see_on_stock():
    def observe():
        model, seen = Model(models.single, depth=2), []

        def look(when):
            def hook(module, *values):
                tensors = [t.tolist() for value in values for t in (value if isinstance(value, tuple) else [value])]
                seen.append((when, [p.ds_status.name for p in module.parameters()], tensors))

            return hook

        def on_output(module, inputs, output):
            output.register_hook(lambda gradient: seen.append(gradient.tolist()))

        def attach(when):
            linear = model.blocks[0].linear
            linear.register_forward_pre_hook(look(f"before, {when}"))
            linear.register_forward_hook(look(f"after, {when}"))
            linear.register_full_backward_hook(look(f"backward, {when}"))
            linear.weight.register_hook(lambda gradient: seen.append(gradient.tolist()))
            linear.register_forward_hook(on_output)

        attach("early")
        with engine_for(model) as engine:
            attach("late")
            take_steps(engine, 2)
        return seen

    with stock():
        expected = observe()
    assert len(expected) == 20
    assert observe() == expected


@pytest.mark.parametrize("stage", [0, 1, 2])
@on_ranks
def test_lower_stages_are_untouched(stage):
    def final_state():
        model = Model()
        with engine_for(model, {"stage": stage}) as engine:
            for step in range(3):
                engine.backward(engine(*batch(step)))
                with torch.no_grad():  # 0.18 needs it on gloo
                    engine.step()
            return sorted(vars(engine)), [p.tolist() for p in model.parameters()]

    with stock():
        expected = final_state()
    assert final_state() == expected


@on_ranks
def test_hooks_that_are_removed_and_registered_again():
    """While they are off, each rank generates as many tokens as it likes."""

    def generating(model, backward, a, b):
        if model is not loops.bare(model):
            with unwrap_model_for_generation(model), torch.no_grad():
                for _ in range(3 + model.module.rank * model.module.step):
                    assert model.module(a, b).isfinite()
        backward(model(a, b))

    model = Model(mode="reentrant")
    train(model, generating, steps=4, zero={"stage3_param_persistence_threshold": 10**6}).assert_right()


@on_ranks
def test_a_policy_engine_with_a_reference_engine():
    plain = Model(features).to(device())
    reference = deepspeed.initialize(model=copy.deepcopy(plain), config=make_config())[0]

    def distil(model, backward, a, b):
        with torch.no_grad():
            target = (plain if model is loops.bare(model) else reference)(b, a)
        backward((model(a, b) * model(b, a) - target).pow(2).mean())

    model = Model(features, "nonreentrant")
    train(model, distil).assert_flat(model.block_size)
    reference.destroy()


@on_ranks
def test_one_loss_through_two_training_engines():
    def train_both(wrap, backward):
        first, second = wrap(Model(features, "reentrant").to(device())), wrap(Model(features).to(device()))
        for step in range(3):
            a, b = batch(step, rank=0)
            backward(first, (first(a, b) * first(b, a) - second(a, b) * second(b, a).cos()).pow(2).mean())
            for model in (first, second):
                model.optimizer.step() if model is loops.bare(model) else model.step()
                model.zero_grad()
        return [model(a, b) for model in (first, second)]

    def plainly(model):
        model.optimizer = sgd(model)
        return model

    def sharded(model):
        return deepspeed.initialize(model=model, optimizer=sgd(model), config=make_config())[0]

    expected = train_both(plainly, lambda _, loss: loss.backward())
    torch.testing.assert_close(train_both(sharded, lambda engine, loss: engine.backward(loss)), expected)


@on_ranks
def test_gathered_parameters_inside_forward():
    class Gathering(models.Block):
        def forward(self, x):
            with deepspeed.zero.GatheredParameters(self.linear.weight):
                x = x + 0.1 * x @ self.linear.weight
            return super().forward(x)

    for mode in MODES:
        model = Model(mode=mode, frozen=True, block=Gathering, depth=2)
        train(model).assert_flat(model.block_size)


@on_ranks
def test_one_rank_alone_may_read_a_persistent_parameter():
    def logging(model, a, b):
        if model.rank == 0 and model.step == 3:
            assert model.blocks[0].linear.bias.numel() == 16
        return models.siamese(model, a, b)

    zero = {"stage3_param_persistence_threshold": 16, "stage3_prefetch_bucket_size": 600}
    train(Model(logging), steps=5, zero=zero).assert_right()
