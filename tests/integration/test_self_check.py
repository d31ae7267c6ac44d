"""The self-check stops a job that has a fault below the patch, before any weight changes.

Half of the other tests run with all steps checked, and so show that it raises no false alarm.
"""

import contextlib
import functools
import logging
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from deepspeed.utils import safe_get_full_grad, safe_set_full_grad
from torch import nn

import zero3_ckpt
from tests.support import faults, ranks
from tests.support.faults import checked_steps, spoiling
from tests.support.jobs import OFFLOAD, PREFETCH, ROOMY, WIDTH, Job, assert_like_plain, our_warnings, stack, weights
from tests.support.ranks import on_ranks, spread
from tests.support.training import device, peak_bytes, uneven_ranks
from zero3_ckpt._compat import torch_internals
from zero3_ckpt._core import bits
from zero3_ckpt._core.gathers import stale
from zero3_ckpt._core.gradients.reducer import Reducer
from zero3_ckpt._core.self_check import checker
from zero3_ckpt._core.self_check import gradients as gradient_check

pytestmark = pytest.mark.core
ZERO = {**PREFETCH, "reduce_bucket_size": WIDTH * WIDTH}
BF16 = {"bf16": {"enabled": True}}
FP16 = {"fp16": {"enabled": True, "initial_scale_power": 4}}
# Each has ZeRO's options, the engine's, and a context in which to make the engine.
SETUPS = {
    "fp32": (ZERO, {}, contextlib.nullcontext),
    "bf16": (ZERO, BF16, contextlib.nullcontext),
    "fp16": (ZERO, FP16, contextlib.nullcontext),
    "offload": ({**ZERO, **OFFLOAD}, BF16, contextlib.nullcontext),
    "uneven": (ZERO, {}, uneven_ranks),
}
BAD_GATHER = r"an all-gather of \d\.0\.(weight|bias) did not give"
BAD_GRADIENT = r"did not get the average of the gradients that autograd computed for \d\.0\.(weight|bias)"
FAULTS = {
    "one_bit": (lambda: spoiling("gather", faults.flip_one_bit, nth=2), BAD_GATHER),
    "swapped_in_forward": (lambda: spoiling("gather", faults.swap_halves, nth=2), BAD_GATHER),
    "swapped_in_backward": (
        lambda: spoiling("gather", faults.swap_halves, when=torch_internals.in_backward),
        BAD_GATHER,
    ),
    "never_reduced": (lambda: spoiling("reduce", nn.init.zeros_), BAD_GRADIENT),
    "halved": (lambda: spoiling("reduce", faults.halve, nth=2), BAD_GRADIENT),
    "reduced_to_the_wrong_places": (lambda: spoiling("reduce", faults.swap_halves), BAD_GRADIENT),
}


@contextlib.contextmanager
def stopped(engines, finding):
    before = weights(*engines)
    with pytest.raises(zero3_ckpt.Zero3CkptError, match=f"self-check.*{finding}.*Please report this"):
        yield
    torch.testing.assert_close(weights(*engines), before, atol=0, rtol=0, equal_nan=True)


@contextlib.contextmanager
def log_lines():
    lines = []
    with mock.patch.object(logging.getLogger("zero3_ckpt"), "info", lines.append):
        yield lines
    lines[:] = [line for line in lines if "self-check" in line]


@pytest.mark.second_device
@pytest.mark.parametrize(("fault", "setup"), spread(FAULTS, SETUPS))
@on_ranks
def test_a_fault_stops_the_step_on_every_rank_by_default(fault, setup):
    (plant, finding), (zero, config, context) = FAULTS[fault], SETUPS[setup]

    def program(job):
        with checked_steps(None), context():
            engine = job.engine(stack(6))
        job.train(engine, 1)
        with plant(), stopped([engine], finding):
            job.train(engine, 1)
        with stopped([engine], finding):
            job.train(engine, 1)

    Job(False, zero, **config).run(program)


@on_ranks
def test_a_fault_in_one_of_many_micro_batches():
    def program(job):
        engine = job.engine(stack(), micro_batches=16)
        with spoiling("reduce", nn.init.zeros_, nth=20), stopped([engine], BAD_GRADIENT):
            job.train(engine, 16)

    Job(False, ZERO, **BF16).run(program)


@on_ranks
def test_a_reduction_that_makes_nans_of_finite_gradients():
    def program(job):
        engine = job.engine(stack())
        with spoiling("reduce", faults.fill_with_nan), stopped([engine], BAD_GRADIENT):
            job.train(engine, 1)

    Job(False, ZERO, **BF16).run(program)


@pytest.mark.parametrize("kind", ["frozen", "evaluated", "without_engine", "frozen_and_uneven", "evaluated_and_uneven"])
@on_ranks
def test_a_model_that_never_steps_returns_no_wrong_output(kind):
    def program(job):
        with checked_steps(None), uneven_ranks() if "uneven" in kind else contextlib.nullcontext():
            with job.init():
                model = stack().requires_grad_("evaluated" in kind)
            call = model if kind == "without_engine" else job.engine(model)
            with torch.no_grad():
                call(job.batch(0))
                with spoiling("gather", faults.flip_one_bit), stopped([model], BAD_GATHER):
                    call(job.batch(1))

    Job(False, ZERO).run(program)


@on_ranks
def test_a_fault_in_the_backward_through_a_frozen_engine_stops_the_one_that_trains():
    def program(job):
        engine, critic = job.engine(stack(), zero=ROOMY), job.engine(stack().requires_grad_(False))
        with spoiling("gather", faults.flip_one_bit, when=torch_internals.in_backward), stopped([engine], BAD_GATHER):
            job.train(engine, 1, lambda step: critic(engine(job.batch(step))).sum())

    Job(False, ZERO).run(program)


@pytest.mark.parametrize("value", [None, "all"])
@on_ranks
def test_an_engine_that_runs_backwards_and_never_steps(value):
    def program(job):
        with checked_steps(value):
            sound, faulty = job.engine(stack()), job.engine(stack())

        def differentiate(engine):
            for step in range(8):
                engine.backward(engine(job.batch(step)).sum())

        with mock.patch.object(checker, "MOST_BACKWARDS", 3):
            differentiate(sound)
            assert sound._zero3_ckpt.state.collectives.self_check.weights.is_on == (value == "all")
            with spoiling("reduce", faults.halve), stopped([faulty], BAD_GRADIENT):
                differentiate(faulty)

    Job(False, ZERO).run(program)


# These three take back a fix for a fault that a release had.


@on_ranks
def test_it_catches_a_gradient_that_is_divided_in_place():
    pack = Reducer._pack

    def in_place(reducer, batch, dtype):
        if len(batch) > 1:
            return pack(reducer, batch, dtype)
        return reducer._take(batch)[0].view(batch[0].ranks, -1)

    def program(job):
        engine = job.engine(stack(layer=lambda *sizes: nn.Conv1d(*sizes, 1, bias=False)))
        with mock.patch.object(Reducer, "_pack", in_place), stopped([engine], r"changed the gradient of \d\.0\.weight"):
            job.train(engine, 1, lambda step: engine(job.batch(step, 1, WIDTH, 2)).sum())

    Job(False, ZERO).run(program)


class Packed(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Parameter(torch.arange(-64, 0).to(torch.int16).view(torch.bfloat16), requires_grad=False)

    def forward(self, x):
        return x + self.words.view(torch.uint8)[0]


@on_ranks(on_second_device=True)
def test_it_catches_packed_weights_that_are_copied_as_floats():
    def as_floats(vectors, out):
        torch._foreach_copy_(out.split_with_sizes([len(vector) for vector in vectors]), vectors)

    def program(job):
        engine = job.engine(nn.Sequential(*stack(), Packed()))
        with mock.patch.object(bits, "join", as_floats), stopped([engine], r"all-gather of 3\.words"):
            job.train(engine, 1)

    Job(False, ZERO, **BF16).run(program)


@on_ranks
def test_it_catches_a_stale_cache():
    def program(job):
        student, teacher = job.engine(stack()), job.engine(stack().requires_grad_(False))
        teacher(job.batch(0))
        teacher.module[1][0].weight.ds_tensor.data.mul_(0.9)
        with mock.patch.object(stale, "is_stale", lambda *_: False), stopped([student], r"1\.0\.weight that is older"):
            job.train(student, 1, lambda step: (student(job.batch(step)) - teacher(job.batch(step))).pow(2).mean())

    Job(False, ROOMY).run(program)


@on_ranks
def test_it_catches_a_kept_copy_that_is_overwritten():
    def program(job):
        engine = job.engine(stack())
        loss = engine(job.batch(0)).sum()
        engine.module[1][0].weight._zero3_ckpt.cached[-1 - dist.get_rank() * (WIDTH - 1)] = 0  # It is another's slice.
        with stopped([engine], r"copy of 1\.0\.weight changed between"):
            job.train(engine, 1, lambda _: loss)

    Job(False, ROOMY).run(program)


@on_ranks
def test_it_catches_a_gradient_that_is_changed_after_autograd_handed_it_over():
    def program(job):
        engine, kept = job.engine(model := stack(layer=lambda *sizes: nn.Linear(*sizes, bias=False))), []
        model[2][0].weight.register_hook(lambda gradient: kept.append(gradient.detach()))

        def double_what_was_kept(_):
            kept.pop().mul_(2)

        model[0][0].weight.register_hook(double_what_was_kept)
        with stopped([engine], r"2\.0\.weight.*changed in place after autograd"):
            job.train(engine, 1)

    Job(False, ROOMY).run(program)


# What a loop may rightly do


def scale_in_place(parameter):
    parameter.grad.data.mul_(0.5)


def replace(parameter):
    parameter.grad = parameter.grad.clamp(-0.01, 0.01)


def scale_the_last_layers(model):
    def scale(_):
        model[2][0].weight.grad.mul_(0.5)

    model[0][0].weight.register_hook(scale)


HOOKS = {
    "tensor": lambda model: [p.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01)) for p in model.parameters()],
    "in_place": lambda model: [p.register_post_accumulate_grad_hook(scale_in_place) for p in model.parameters()],
    "replacing": lambda model: [p.register_post_accumulate_grad_hook(replace) for p in model.parameters()],
    "of_another_weight": scale_the_last_layers,
}


@pytest.mark.parametrize("hook", HOOKS)
@on_ranks
def test_hooks_may_change_gradients(hook):
    def program(job):
        engine = job.engine(stack())
        HOOKS[hook](engine.module)
        job.train(engine)
        return weights(engine)

    assert_like_plain(program, ROOMY)


@on_ranks
def test_a_loop_may_change_the_shards_between_backwards_and_before_the_step():
    def program(job):
        engine = job.engine(stack(), micro_batches=2)
        for step in range(4):
            engine.backward(engine(job.batch(step)).pow(2).mean())
            for parameter in engine.module.parameters():
                if job.is_plain:
                    parameter.grad.mul_(0.5)
                else:
                    safe_set_full_grad(parameter, 0.5 * safe_get_full_grad(parameter))
            engine.step()
        return weights(engine)

    assert_like_plain(program, ZERO)


@on_ranks
def test_steps_that_overflow_raise_no_alarm_and_do_not_count():
    def program(job):
        with checked_steps("1"):
            engine = job.engine(stack())
        job.train(engine, 2, lambda step: engine(job.batch(step).half()).float().sum() * 1e9)
        assert engine.skipped_steps == 2
        with spoiling("reduce", faults.halve), stopped([engine], BAD_GRADIENT):
            job.train(engine, 1)

    Job(False, ZERO, **FP16).run(program)


def train_long(job):
    engine = job.engine(stack(4), functools.partial(adam, lr=0.01), micro_batches=2)
    with log_lines() as lines:
        job.train(engine, 400, lambda step: (engine(job.batch(step).bfloat16()).float() - 0.5).pow(2).mean())
    return engine.global_steps, len(lines)


def adam(model, lr):
    return torch.optim.AdamW(model.parameters(), lr=lr)


def run_long():
    with checked_steps("all"):
        return Job(False, ZERO, **BF16).run(train_long)


@pytest.mark.slow
def test_200_steps_of_bf16_on_three_ranks_raise_no_alarm():
    assert ranks.run(run_long, size=3) == [(200, 1), (200, 0), (200, 0)]


# Which steps are checked, and what that costs


@pytest.mark.parametrize(
    ("value", "checked"), [(None, [0, 1, 4, 9]), ("0", []), ("3", [0, 1, 2, 4, 9]), ("all", list(range(10)))]
)
@on_ranks
def test_the_variable_sets_the_steps(value, checked):
    def program(job):
        with checked_steps(value):
            engine = job.engine(stack(1))
        check, found = engine._zero3_ckpt.state.collectives.self_check, []
        with mock.patch.object(checker, "INTERVAL", 5), log_lines() as lines:
            for step in range(10):
                found += [step] * (check.weights.is_on and check.gradients.is_on)
                job.train(engine, 1)
        assert found == checked
        assert len(lines) == (bool(checked) and dist.get_rank() == 0)
        assert all(f"passed on {device().type}" in line and f"over {dist.get_backend()}" in line for line in lines)

    Job(False, ZERO).run(program)


@on_ranks
def test_a_long_evaluation_is_checked_at_first_and_then_now_and_again():
    def program(job):
        with checked_steps(None):
            engine = job.engine(stack(1).requires_grad_(False))
        check, found = engine._zero3_ckpt.state.collectives.self_check, []
        with mock.patch.multiple(checker, INTERVAL=5, MOST_CALLS_IN_A_ROW=2), log_lines() as lines:
            for call in range(10):
                found += [call] * check.weights.is_on
                engine(job.batch(call))
        assert found == [0, 1, 4, 9] and len(lines) == (dist.get_rank() == 0)

    Job(False, ROOMY).run(program)


@on_ranks
def test_a_bad_value_names_the_variable():
    with checked_steps("often"), pytest.raises(zero3_ckpt.Zero3CkptError, match="ZERO3_CKPT_SELF_CHECK='often'"):
        Job().run(lambda job: job.engine(stack()))


@on_ranks
def test_the_line_says_what_was_not_compared():
    def program(job):
        engine = job.engine(stack())
        with log_lines() as lines:
            job.train(engine, 1)
        assert dist.get_rank() or "6 are not compared" in lines[0]

    Job(False, {**ZERO, "reduce_scatter": False}, gradient_predivide_factor=2.0).run(program)


@on_ranks(size=1)
def test_a_checked_step_needs_less_than_one_more_block():
    width = 256

    def peak(job, value):
        with checked_steps(value):
            engine = job.engine(nn.Sequential(*(nn.Linear(width, width) for _ in range(6))))

        def backward():
            engine.backward(engine(job.batch(0, 1, width).bfloat16()).sum())

        backward()
        engine.step()
        return peak_bytes(backward)

    unchecked, checked = (Job(False, ZERO, **BF16).run(functools.partial(peak, value=value)) for value in ("0", "all"))
    assert unchecked < checked <= unchecked + 2 * width**2


@on_ranks
def test_a_long_recurrence_in_bf16_raises_no_alarm():
    def program(job):
        model = nn.Sequential(nn.Linear(WIDTH, WIDTH))
        model.forward = lambda x: sum(model[0](x).float() for _ in range(600))
        engine = job.engine(model)
        job.train(engine, 1, lambda step: engine(job.batch(step).bfloat16()).mean())
        assert engine.global_steps == 1

    Job(False, ROOMY, **BF16).run(program)


@on_ranks
def test_the_rounding_of_a_long_ring_is_named_once_and_training_goes_on():
    """Both ranks have the same batch, and each stands for 512 ranks."""
    copies, build = 512, gradient_check.Reduction

    def reduce_scatter(output, rows, group):
        gradient = rows.view(2, -1)[dist.get_rank()] * 2
        output.copy_(faults.ring_average(gradient.expand(2 * copies, -1)))

    def on_many_ranks(sent, *sketches, ranks, **others):
        return build([copies * value for value in sent], *sketches, ranks=copies * ranks, **others)

    def program(job):
        engine, batch = job.engine(stack()), torch.ones(3, WIDTH, dtype=torch.bfloat16, device=device())
        job.train(engine, 2, loss=lambda step: engine(batch).pow(2).mean())
        assert engine.global_steps == 2

    long_ring = mock.patch("deepspeed.comm.reduce_scatter_fn", reduce_scatter)
    with long_ring, mock.patch.object(gradient_check, "Reduction", on_many_ranks), our_warnings() as messages:
        Job(False, ZERO, **BF16).run(program)
    assert len(messages) == (dist.get_rank() == 0)
    assert all("ranks in torch.bfloat16" in text and "communication_data_type" in text for text in messages)


@on_ranks
def test_a_checked_step_stores_weights_in_the_same_way_as_any_other():
    def operators_that_store(job):
        engine, names = job.engine(stack()), []
        job.train(engine, 2)
        after_call = engine._zero3_ckpt.state.edits.after_call

        def profiled(snapshot):
            with torch.autograd.profiler.profile() as profile:
                after_call(snapshot)
            names.extend(event.name for event in profile.function_events if event.name.startswith("aten::"))

        engine._zero3_ckpt.state.edits.after_call = profiled
        job.train(engine, 1)
        return names

    found = []
    for value in ("all", "0"):
        with checked_steps(value):
            found.append(Job(False, ZERO).run(operators_that_store))
    assert found[0] == found[1] != []
