"""The user's code finds a whole weight, or gets an error, whoever runs it. In a pass, it is an ordinary tensor."""

import copy
import faulthandler
import io
import pickle
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest import mock

import deepspeed
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.attention.flex_attention import flex_attention
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.checkpoint import checkpoint
from torch.utils.dlpack import to_dlpack

import zero3_ckpt
from tests.support.jobs import ROOMY, SETTINGS, WIDTH, Job, assert_like_plain, assert_like_stock, stack, weights
from tests.support.ranks import on_ranks, spread
from tests.support.training import make_config
from zero3_ckpt._core import bits
from zero3_ckpt._core.param import ShardedParam

pytestmark = pytest.mark.core


def on_a_thread(function):
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function).result()


@pytest.mark.parametrize(("who", "setting"), spread(["a_thread", "a_hook"], ["roomy", "lean"]))
@on_ranks(timeout=60)
def test_a_save_in_the_middle_of_backward(who, setting):
    def program(job):
        engine, saved = job.engine(model := stack()), []
        job.train(engine, 2)

        def copy_state():
            saved.append(copy.deepcopy(model.state_dict()))

        def hook_output(module, args, output):
            output.register_hook(lambda _: on_a_thread(copy_state) if who == "a_thread" else copy_state())

        if dist.get_rank() == 0:
            model[1].register_forward_hook(hook_output)
        job.train(engine, 1)
        return saved, weights(engine)

    assert_like_plain(program, SETTINGS[setting])


@pytest.mark.parametrize("is_set_early", [False, True])
@on_ranks(fresh=True, timeout=60)
def test_a_signal_handler_reads_whole_weights_or_is_refused_whatever_it_interrupts(is_set_early):
    found = []

    def handler(*_):
        try:
            assert model[2][0].weight.shape == (WIDTH, WIDTH)
            found.append(all(value.clone().shape[0] == WIDTH for value in model.state_dict().values()))
        except zero3_ckpt.Zero3CkptError:
            found.append("refused")

    def interrupt(frame, event, argument):
        places = ("to_sharded", "to_gathered", "hide", "partition_grads", "zero_grad", "_configure_optimizer")
        if event == "return" and frame.f_code.co_name in places:
            signal.raise_signal(signal.SIGUSR2)

    def program(job):
        engine = job.engine(model)
        if not is_set_early:
            signal.signal(signal.SIGUSR2, handler)
        assert signal.getsignal(signal.SIGUSR2) is handler
        sys.setprofile(interrupt if dist.get_rank() == 0 else None)
        job.train(engine, 2)
        job.engine(model)
        sys.setprofile(None)
        assert set(found) == {True, "refused"} or dist.get_rank()

    model = stack()
    if is_set_early:
        signal.signal(signal.SIGUSR2, handler)
    Job().run(program)


@on_ranks(timeout=60)
def test_a_hook_inside_the_step_reads_whole_weights_and_may_not_write():
    def program(job):
        engine, norms = job.engine(model := stack()), []

        def hook(*_):
            norms.append(model[0][0].weight.detach().norm())
            if not job.is_plain:
                with pytest.raises(zero3_ckpt.Zero3CkptError, match="after engine.step"):
                    model[0][0].weight.data.zero_()

        with register_optimizer_step_pre_hook(hook):  # An optimizer's own hooks run outside it.
            job.train(engine)
        return norms, weights(engine)

    assert_like_plain(program)


@pytest.mark.filterwarnings("ignore:To copy construct")
@on_ranks
def test_constructors_that_take_a_tensors_memory():
    def program(job):
        with job.init():
            model = stack()
        weight, bias = model[0][0].weight, model[0][0].bias
        assert torch.as_tensor(weight) is weight
        made = [
            torch.tensor(weight),
            torch.tensor(data=weight),
            torch.from_dlpack(torch.to_dlpack(weight.detach())),
            torch.tensor([bias.data[0], bias.data[1]]),
            torch.tensor([[1.0, bias[1]]], device="cpu"),
            torch.FloatTensor([bias.data[0], bias.data[1]]),
            torch.as_tensor(weight, dtype=torch.float64),
            torch.asarray(weight, copy=True),
            torch.from_dlpack(torch.utils.dlpack.to_dlpack(weight.data)),
        ]
        return [tensor.detach() for tensor in made]

    assert_like_plain(program)


@on_ranks(fresh=True)
def test_an_earlier_import_of_to_dlpack_raises_and_does_not_crash():
    def program(job):
        with pytest.raises(RuntimeError):
            torch.from_dlpack(to_dlpack(job.engine(stack()).module[0][0].weight.data)).sum()

    Job().run(program)


def under_vmap(model, x):
    return torch.vmap(lambda row: row * model.norm.weight)(x)


def from_parameters(model, x):
    return torch.vmap(lambda row: row * next(model.norm.parameters()))(x)


def after_its_own_call(model, x):
    weight = model.layers[0][0].weight
    return torch.vmap(lambda row: row @ weight)(model.layers[0](x))


def compiled_whole(model, x):
    return torch.compile(lambda x: (x * model.norm.weight).tanh(), backend="aot_eager", fullgraph=True)(x)


def in_flex_attention(model, x):
    slopes, keys = model.norm.weight, x.detach()[None, None]
    with torch.no_grad():
        attended = flex_attention(keys, keys, keys, lambda score, batch, head, query, key: score * slopes[key])
    return x + attended[0, 0]


def recomputed(model, x):
    return checkpoint(under_vmap, model, x, use_reentrant=True)


class Parent(nn.Module):
    def __init__(self, use):
        super().__init__()
        self.layers, self.norm, self.use = stack(), nn.LayerNorm(WIDTH), use

    def forward(self, x):
        return self.use(self, self.layers(x))


@pytest.mark.parametrize(
    "use", [under_vmap, from_parameters, after_its_own_call, compiled_whole, in_flex_attention, recomputed]
)
@on_ranks
def test_a_parent_uses_its_childs_weight_as_an_ordinary_tensor(use):
    def program(job):
        job.train(engine := job.engine(Parent(use)))
        return weights(engine)

    assert_like_plain(program, ROOMY)


@pytest.mark.parametrize("is_frozen", [False, True])
@on_ranks
def test_a_parents_late_edit_of_a_persistent_weight_lasts(is_frozen):
    def program(job):
        def edit(model, x):
            with job.gathered([model.norm.weight]):
                x = x + model.norm.weight.detach()
            if is_editing:
                next(model.norm.parameters())[:3].data.mul_(0.5)
            return model.norm(x)

        model = Parent(edit)
        model.norm.requires_grad_(not is_frozen)
        engine = job.engine(model)
        for is_editing in (False, True):  # noqa: B007
            job.train(engine, 2)
        return weights(engine)

    assert_like_plain(program, ROOMY)


@on_ranks(timeout=60)
def test_another_thread_reads_with_gradients_and_leaves_the_parameter_alone():
    def program(job):
        engine = job.engine(model := stack())

        def loss(step):
            with mock.patch.object(ShardedParam, "with_its_shape") as reshaping:
                penalty = on_a_thread(lambda: model[1][0].weight.pow(2).sum())
            assert not reshaping.called
            return penalty + engine(job.batch(step)).pow(2).mean()

        job.train(engine, loss=loss)
        return weights(engine)

    assert_like_plain(program)


@on_ranks
def test_a_parameter_that_is_lent_can_be_pickled():
    def program(job):
        job.engine(model := stack())
        with job.gathered(model.parameters()):
            torch.save(dict(model.named_parameters()), file := io.BytesIO())
        return torch.load(io.BytesIO(file.getvalue()))

    assert_like_plain(program)


@on_ranks
def test_an_edit_of_a_persistent_weight_outlasts_its_engine():
    def program(job):
        engine = job.engine(model := Parent(lambda model, x: x * model.norm.weight.data.mul_(0.5)))
        engine(job.batch(0))
        if not job.is_plain:
            job.engines.pop().destroy()
        return weights(model)

    assert_like_plain(program, ROOMY)


@on_ranks(size=1, fresh=True)
def test_a_handler_that_faulthandler_calls_keeps_both_effects(tmp_path):
    received = []
    signal.signal(signal.SIGUSR2, lambda *_: received.append(True))
    with (tmp_path / "stacks").open("w") as stacks:
        faulthandler.register(signal.SIGUSR2, stacks, chain=True)
        Job().run(lambda job: job.engine(stack()))
        signal.raise_signal(signal.SIGUSR2)
    assert received and "most recent call first" in (tmp_path / "stacks").read_text()


@on_ranks
def test_a_view_of_a_persistent_weight_from_a_forward_follows_later_steps():
    def program(job):
        views = []

        def average(model, x):
            views.extend([] if views else [model.norm.weight.data, model.norm.bias.data])
            views[1].lerp_(views[0], 0.5)
            return model.norm(x)

        engine = job.engine(model := Parent(average))
        job.train(engine)
        with job.gathered([model.norm.weight], modifier_rank=0):
            model.norm.weight.data.mul_(0.5)
        job.train(engine)
        return [view.clone() for view in views], weights(engine)

    assert_like_plain(program, ROOMY)


@on_ranks
def test_a_state_dict_from_gathered_parameters_stays_at_its_step():
    def program(job):
        job.train(engine := job.engine(stack()), 2)
        with job.gathered(engine.module.parameters()):
            best = engine.module.state_dict()
        job.train(engine, 2)
        return best

    assert_like_stock(program, ROOMY)


@pytest.mark.parametrize("is_alone", [False, True])
@on_ranks
def test_rank_zeros_values_win_if_a_forward_writes_others_to_a_persistent_weight(is_alone):
    def program(job):
        def reset(model, x):
            if job.is_plain or not (is_alone and dist.get_rank()):
                model.norm.weight.data.fill_(2 if job.is_plain else 2 + dist.get_rank())
            return x

        job.train(engine := job.engine(Parent(reset)), 1)
        return weights(engine)

    assert_like_plain(program, ROOMY)


@on_ranks
def test_a_pickled_model_and_a_checkpoints_client_state_have_whole_weights(tmp_path):
    def program(job):
        engine = job.engine(model := stack())
        job.train(engine, 1)
        expected = weights(engine)["0.0.0.weight"]
        engine.save_checkpoint(tmp_path, client_state={"weight": model[0][0].weight})
        assert torch.equal(engine.load_checkpoint(tmp_path)[1]["weight"].to(expected), expected)
        for original in (model, copy.deepcopy(model)):
            assert torch.equal(pickle.loads(pickle.dumps(original))[0][0].weight.to(expected), expected)

    Job().run(program)


@pytest.mark.parametrize("chooser", ["optimizer", "model_parameters", "group"])
@on_ranks
def test_code_that_initialize_runs_chooses_parameters_by_their_true_shapes(chooser):
    def program(job):
        with job.init():
            model = stack()

        def matrices(parameters):
            assert dist.get_rank() or model[0][0].weight.norm() > 0
            yield from (parameter for parameter in parameters if parameter.ndim == 2)

        sgd = partial(torch.optim.SGD, lr=0.1)
        arguments = {
            "optimizer": {"optimizer": lambda parameters: sgd(matrices(parameters))},
            "model_parameters": {"optimizer": sgd, "model_parameters": matrices(model.parameters())},
            "group": {"optimizer": sgd, "model_parameters": [{"params": matrices(model.parameters())}]},
        }[chooser]
        engine, optimizer, *_ = deepspeed.initialize(model=model, config=make_config(), **arguments)
        assert [parameter.ds_shape for parameter in optimizer.fp16_groups[0]] == [(WIDTH, WIDTH)] * len(model)
        engine.destroy()

    Job().run(program)


@pytest.mark.parametrize("setting", ["roomy", "lean"])
@pytest.mark.parametrize("transform", ["grad", "vmap", "both"])
@on_ranks
def test_a_loss_uses_a_weight_under_a_transform(transform, setting):
    def program(job):
        engine = job.engine(model := stack())

        def scaled(x):
            return (x * model[0][0].bias).pow(2).sum()

        gradient = torch.func.grad(scaled)
        function = {"grad": gradient, "vmap": torch.vmap(scaled), "both": torch.vmap(gradient)}[transform]
        engine.backward(function(engine(job.batch(0))).sum())
        engine.step()
        return weights(engine)

    assert_like_plain(program, SETTINGS[setting])


@on_ranks
def test_a_state_dict_has_a_weight_that_is_released_while_it_is_detached():
    def program(job):
        job.engine(model := stack())
        empty = torch.empty(0)
        with job.gathered(model.parameters()), mock.patch.object(nn.Parameter, "detach", lambda _: empty):
            assert model.state_dict()["0.0.weight"].shape == (WIDTH, WIDTH)

    Job().run(program)


@on_ranks(timeout=60)
def test_an_evaluation_ends_while_a_thread_takes_one_of_its_weights():
    def program(job):
        engine = job.engine(model := stack())
        job.train(engine, 1)
        is_reading, has_ended, readings = threading.Event(), threading.Event(), []

        def slow_checksum(vector, checksum=bits.checksum):
            if threading.current_thread() is not threading.main_thread():
                is_reading.set()
                has_ended.wait(30)
            return checksum(vector)

        def start_reading(layer, _):
            readings.append(thread.submit(view.clone))
            is_reading.wait(30)

        view = model[0][0].weight.detach()
        with ThreadPoolExecutor(1) as thread, mock.patch.object(bits, "checksum", slow_checksum), torch.no_grad():
            with model[0][0].register_forward_pre_hook(start_reading):
                engine(job.batch(0))
            has_ended.set()
            assert is_reading.is_set() and torch.equal(readings[0].result(), view)

    Job().run(program)
