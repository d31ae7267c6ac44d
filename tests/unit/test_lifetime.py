"""The call lifetime alone: real autograd, and a store that really takes a parameter's data away."""

import functools
import gc
import weakref
from collections import Counter
from contextlib import ExitStack
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.support.fakes import FakeWeight
from tests.support.loops import on_thread
from zero3_ckpt._core.calls.backward import BackwardCalls
from zero3_ckpt._core.calls.forward import ForwardCalls
from zero3_ckpt._core.calls.tensors import find_tensors
from zero3_ckpt._core.gradients.grad_sync import GradSync
from zero3_ckpt._core.gradients.step_state import StepState
from zero3_ckpt._core.sizes import Sizes

pytestmark = pytest.mark.core


class Layer(nn.Module):
    def __init__(self, name, frozen=False):
        super().__init__()
        self.name = name
        self.weight = nn.Parameter(torch.randn(3, 3), requires_grad=not frozen)

    def forward(self, x):
        return (x @ self.weight).tanh()


class Shelf:
    """All that the lifetime talks to. `log` gets +name for each gather in backward and -name for each release."""

    def __init__(self, *layers, split=False):
        self.split, self.trained, self.call_counts, self.reducer = split, [], Counter(), self
        self.state = StepState()
        running, sizes = [], Sizes.choose(18, 1, 10**9, 0)
        backward = BackwardCalls(ExitStack(), running, self, self, self, self, sizes)
        self.calls = ForwardCalls(running, backward, self, self, self, edits=mock.Mock(), tails=mock.Mock())
        self.data = {layer.weight: layer.weight.data for layer in layers}
        self.log, self.delivered, self.outcomes, self.holds = [], [], [], {}
        for layer in layers:
            weight = FakeWeight(layer.name, 9, parameter=layer.weight)
            self.holds[layer.weight] = weight.holders
            layer.weight.data, layer.ds_grads_remaining = torch.empty(0), 0
            layer.register_forward_pre_hook(functools.partial(self.enter, weight))
            layer.register_forward_hook(self.leave, always_call=True)

    def enter(self, weight, module, args):
        self.calls.enter(module, args)
        self.calls.hold([weight])

    def leave(self, module, args, output):
        self.calls.leave(None if output is None else find_tensors(output))

    def acquire(self, holder, weights):
        for weight in weights:
            if not weight.holders:
                weight.parameter.data = self.data[weight.parameter]
                self.note(f"+{weight.name}")
            weight.holders.add(holder)

    def release(self, holder, weights):
        for weight in weights:
            weight.holders.remove(holder)
            if not weight.holders:
                weight.parameter.data = torch.empty(0)
                self.note(f"-{weight.name}")

    def use(self, weights):
        assert all(weight.holders for weight in weights)

    def note(self, event):
        if torch._C._current_graph_task_id() != -1:
            self.log.append(event)

    def call_returned(self, weights):
        self.call_counts.update(weights)
        return [weight for weight in weights if weight.parameter.requires_grad]

    def claims(self, weight):
        return True

    def shared_among(self, weights, counts):
        return {id(weight.parameter): weight for weight in weights if self.split and counts[weight] > 1}

    take_partial_gradients = GradSync.take_partial_gradients
    _node_ran = GradSync._node_ran

    def add_partial(self, weight, gradient):
        self.delivered.append(gradient)

    def backward_began(self, inside_forward):
        self.outcomes.append("began")

    def backward_ended(self, has_raised, inside_forward):
        self.outcomes.append("failed" if has_raised else "ended")

    def call_began(self, *_):
        pass

    call_opening = region_opening = call_closed = call_began


def data():
    return torch.ones(2, 3, requires_grad=True)


@pytest.mark.parametrize("run", [lambda function: function(), on_thread], ids=["same_thread", "other_thread"])
def test_each_call_is_released_before_the_next_is_gathered(run):
    a, b = Layer("a"), Layer("b")
    shelf = Shelf(a, b)
    run(b(a(b(a(data())))).sum().backward)
    assert shelf.log == ["+b", "-b", "+a", "-a"] * 2
    assert shelf.outcomes == ["began", "ended"]
    assert a.ds_grads_remaining == b.ds_grads_remaining == 0


def test_a_call_that_never_reaches_the_loss_is_never_gathered():
    a, b = Layer("a"), Layer("b")
    shelf = Shelf(a, b)
    x = a(data())
    b(x)
    x.sum().backward()
    assert shelf.log == ["+a", "-a"]


@pytest.mark.parametrize("frozen", [False, True])
def test_one_gather_serves_a_non_reentrant_recomputation_and_its_backward(frozen):
    a, b, c = (Layer(name, frozen) for name in "abc")
    shelf = Shelf(a, b, c)
    checkpoint(lambda x: c(b(x)), a(data()), use_reentrant=False).sum().backward()
    assert shelf.log == ["+b", "+c", "-b", "-c", "+a", "-a"]


@pytest.mark.parametrize("early_stop", [False, True])
@pytest.mark.parametrize("tail", [lambda x: x, torch.sin, torch.neg], ids=["none", "saving", "not_saving"])
def test_a_regions_gathers_do_not_depend_on_where_its_recomputation_starts_or_stops(tail, early_stop):
    a, b, c = (Layer(name) for name in "abc")
    shelf = Shelf(a, b, c)
    with torch.utils.checkpoint.set_checkpoint_early_stop(early_stop):
        loss = checkpoint(lambda x: tail((a(x), b(x), c(x))[1]), data(), use_reentrant=False).sum()
    loss.backward()
    assert shelf.log == ["+a", "+b", "+c", "-a", "-b", "-c"]


def test_what_is_recomputed_but_not_differentiated_goes_with_its_region():
    a, b, c = Layer("a"), Layer("b", frozen=True), Layer("c")
    shelf = Shelf(a, b, c)
    checkpoint(lambda x: c(x + b(x).detach()), a(data()), use_reentrant=False).sum().backward()
    assert shelf.log == ["+b", "+c", "-b", "-c", "+a", "-a"]


def test_what_is_recomputed_but_not_differentiated_goes_before_a_reentrant_region():
    a, b = Layer("a"), Layer("b")
    shelf = Shelf(a, b)
    x = checkpoint(a, data(), use_reentrant=True)
    checkpoint(lambda x: (x + b(x).detach()).sin(), x, use_reentrant=False).sum().backward()
    assert shelf.log == ["+b", "-b", "+a", "-a", "+a", "-a"]


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_recomputation_on_another_thread_does_not_take_its_inputs_for_its_own(reentrant):
    """The forward thread's numbers are higher than any that the new thread gives out."""
    a, b, c = Layer("a"), Layer("b"), Layer("c")
    shelf = Shelf(a, b, c)
    for _ in range(100):
        outside = data().sin()
    loss = checkpoint(lambda x: x * b(outside) * c(outside), a(data()), use_reentrant=reentrant).sum()
    on_thread(loss.backward)
    gathers = ["+b", "+c", "+c", "+b", "+a"] if reentrant else ["+b", "+c", "+a"]
    assert [event for event in shelf.log if event.startswith("+")] == gathers


def test_a_reentrant_recomputation_holds_one_call_at_a_time():
    a, b = Layer("a"), Layer("b")
    shelf = Shelf(a, b)
    checkpoint(lambda x: b(a(x)), data(), use_reentrant=True).sum().backward()
    assert shelf.log == ["+a", "-a", "+b", "-b", "+b", "-b", "+a", "-a"]
    assert shelf.outcomes == ["began", "ended"]


def test_each_call_delivers_its_share_of_a_shared_gradient():
    a, b = Layer("a"), Layer("b")
    (expected,) = torch.autograd.grad(a(b(a(data()))).sum(), a.weight)
    shelf = Shelf(a, b, split=True)
    a(b(a(data()))).sum().backward()
    assert len(shelf.delivered) == 2 and a.weight.grad is None
    assert b.weight.grad is not None  # called once, so left alone
    torch.testing.assert_close(sum(shelf.delivered), expected)


def test_autograd_grad_gets_a_shared_gradient_whole():
    a = Layer("a")
    (expected,) = torch.autograd.grad(a(a(data())).sum(), a.weight)
    shelf = Shelf(a, split=True)
    torch.testing.assert_close(torch.autograd.grad(a(a(data())).sum(), a.weight)[0], expected)
    assert not shelf.delivered


def test_a_graph_built_on_two_threads():
    """The later nodes have the lower numbers, so backward does not run in falling order."""
    a, b = Layer("a"), Layer("b")

    def loss():
        x, found = a(data()), []
        on_thread(lambda: found.append(b(a(x))))
        return (found[0] * b(x)).sum()

    expected = torch.autograd.grad(loss(), [a.weight, b.weight])
    shelf = Shelf(a, b)
    loss().backward()
    torch.testing.assert_close((a.weight.grad, b.weight.grad), expected)
    assert not any(shelf.holds.values())


def test_a_backward_that_raises_releases_at_once():
    a = Layer("a")
    shelf = Shelf(a)
    x = data() * 2
    x.register_hook(lambda gradient: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        a(x).sum().backward()
    assert shelf.outcomes == ["began", "failed"]
    assert not shelf.holds[a.weight] and a.ds_grads_remaining == 0


def test_a_dropped_graph_is_freed_without_the_garbage_collector():
    a = Layer("a")
    Shelf(a)
    gc.disable()
    try:
        x = data()
        alive = weakref.ref(x)
        a(x)
        del x
        assert alive() is None
    finally:
        gc.enable()
