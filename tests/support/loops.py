"""Ways to drive a model that returns features. `model` is an engine, or a plain module."""

import threading

import torch


def bare(model):
    return getattr(model, "module", model)


def once(model, backward, a, b):
    backward(model(a, b).pow(2).mean())


def two_calls(model, backward, a, b):
    backward((model(a, b) - model(b, a)).pow(2).mean())


def reference_first(model, backward, a, b):
    with torch.no_grad():
        reference = model(b, a)
    backward((model(a, b) - reference).pow(2).mean())


def reference_last(model, backward, a, b):
    policy = model(a, b)
    with torch.no_grad():
        reference = model(b, a)
    backward((policy - reference).pow(2).mean())


def two_graphs(model, backward, a, b):
    losses = [model(a, b).pow(2).mean(), model(b, a).sin().mean()]
    for loss in losses:
        backward(loss)


def retained(model, backward, a, b):
    output = model(a, b)
    backward(output.pow(2).mean(), retain_graph=True)
    backward(output.sin().mean())


def outside_the_root(model, backward, a, b):
    """Never calls the engine."""
    backward(bare(model).forward(a, b).pow(2).mean())


def cached(model, backward, a, b):
    """A cached contrastive loss: a leaf, whose hook runs the real forwards and backwards."""
    with torch.no_grad():
        embeddings = [model(a, b), model(b, a)]
    loss = (embeddings[0].requires_grad_() * embeddings[1].requires_grad_()).mean()
    slopes = torch.autograd.grad(loss, embeddings)

    def replay(scale):
        with torch.enable_grad():
            for inputs, slope in zip([(a, b), (b, a)], slopes, strict=True):
                (model(*inputs) * slope * scale).sum().backward()

    leaf = loss.detach().requires_grad_()
    leaf.register_hook(replay)
    backward(leaf)


def penalty(model, backward, a, b):
    loss = model(a.requires_grad_(), b).pow(2).mean()
    (slope,) = torch.autograd.grad(loss, a, create_graph=True)
    backward(loss + 3 * slope.pow(2).sum())


def penalty_alone(model, backward, a, b):
    """The second backward enters each call in its middle, never through its output."""
    (slope,) = torch.autograd.grad(model(a.requires_grad_(), b).sum(), a, create_graph=True)
    backward(slope.pow(2).mean())


def on_thread(function, *args, **kwargs):
    errors = []

    def run():
        try:
            function(*args, **kwargs)
        except BaseException as error:
            errors.append(error)

    thread = threading.Thread(target=run)
    thread.start()
    thread.join()
    if errors:
        raise errors[0]


def other_thread(model, backward, a, b):
    """As on a GPU, where the device's thread runs backward and numbers recomputed nodes from its own counter."""
    two_calls(model, lambda loss: on_thread(backward, loss), a, b)


BACKWARDS = {two_graphs: 2, retained: 2}
SECOND_ORDER = (penalty, penalty_alone)
FIRST_ORDER = (
    once,
    two_calls,
    reference_first,
    reference_last,
    two_graphs,
    retained,
    outside_the_root,
    cached,
    other_thread,
)
