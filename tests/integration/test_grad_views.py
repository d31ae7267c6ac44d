"""Between backward and the step, `.grad` is what it is under DDP."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from deepspeed import utils

import zero3_ckpt
from tests.support import ranks
from tests.support.ddp import Branching, DdpJob, assert_like_ddp
from tests.support.jobs import OFFLOAD, ROOMY, WIDTH, Job, assert_like_stock, stack, weights
from tests.support.optimizers import ALL
from tests.support.ranks import on_ranks, slow
from tests.support.training import adamw, device, uneven_ranks
from zero3_ckpt._access.expressions import Stored

pytestmark = pytest.mark.core


def gradients_of(model):
    return {name: parameter.grad for name, parameter in model.named_parameters() if parameter.grad is not None}


def log_statistics(model):
    return {name: [g.norm(), g.abs().max(), g.mean(), g.isnan().any()] for name, g in gradients_of(model).items()}


def scale(model):
    for gradient in gradients_of(model).values():
        gradient.data.mul_(0.5).clamp_(-0.05, 0.05)


def assign_a_multiple(model):
    model.blocks[0].main.weight.grad = model.blocks[0].main.weight.grad * 3 + model.blocks[1].main.weight.grad


def mask_rows(model):
    model.blocks[0].main.weight.grad[:-2] = 0


def remove_one(model):
    model.blocks[1].main.bias.grad = None


def assign_to_an_idle_one(model):
    assert model.blocks[2].branch.grad is None
    model.blocks[2].branch.grad = torch.linspace(-1, 1, WIDTH - 1, device=device()).to(model.gain.dtype)


def centre_rows(model):
    gradient = model.blocks[0].main.weight.grad
    gradient -= gradient.mean(1, keepdim=True)


def zero_and_refill_one(model):
    model.zero_grad(set_to_none=False)
    model.gain.grad.add_(0.5)


def keep_past_the_step(model):
    return gradients_of(model), model.gain.grad * 2


def copy_on_the_last_rank(model):
    if dist.get_rank() == dist.get_world_size() - 1:
        return {name: [gradient.cpu().clone(), gradient.norm()] for name, gradient in gradients_of(model).items()}


def keep_on_one_rank_and_scale_on_all(model):
    doubled = model.blocks[0].main.weight.grad * 2 if dist.get_rank() == 0 else None
    scale(model)
    return doubled


WITHOUT_TRAFFIC = [log_statistics, scale, assign_a_multiple, mask_rows, remove_one, assign_to_an_idle_one]
USES = [
    *WITHOUT_TRAFFIC,
    zero_and_refill_one,
    centre_rows,
    keep_past_the_step,
    copy_on_the_last_rank,
    keep_on_one_rank_and_scale_on_all,
]


def use_in_turn(job, uses=USES, micro_batches=1, optimizer=adamw):
    model, results = Branching(), []
    engine = job.engine(model, optimizer, micro_batches)
    for step, use in enumerate(uses):
        for micro in range(micro_batches):
            engine.backward(engine(job.batch(10 * step + micro).to(model.gain.dtype), [2]).float().pow(2).mean())
            if micro == micro_batches - 1:
                results.append(use(model))
            engine.step()
        assert not gradients_of(model)
    return weights(model), results


@pytest.mark.parametrize("zero", [{}, ROOMY, OFFLOAD], ids=["lean", "roomy", "offload"])
@on_ranks
def test_every_use_matches_ddp(zero):
    assert_like_ddp(use_in_turn, zero)
    assert_like_ddp(lambda job: use_in_turn(job, micro_batches=2), zero, gradient_clipping=0.15)


@pytest.mark.parametrize("name", slow("adafactor", "warms_up"))
@on_ranks(size=3)
def test_on_three_ranks_with_another_placement(name):
    assert_like_ddp(lambda job: use_in_turn(job, optimizer=ALL[name][0]))


@pytest.mark.slow
@on_ranks
def test_with_uneven_ranks():
    with uneven_ranks():
        assert_like_ddp(use_in_turn)


def results_of_every_use(zero):
    return torch.utils._pytree.tree_map_only(
        torch.Tensor, lambda t: t.cpu().clone().numpy(), Job(False, zero).run(use_in_turn)
    )


@pytest.mark.parametrize("zero", slow({}, OFFLOAD), ids=["lean", "offload"])
def test_the_second_device_gives_the_hosts_results(zero):
    """DDP cannot run there."""
    found = ranks.run(results_of_every_use, zero, on_second_device=True)
    torch.testing.assert_close(found, ranks.run(results_of_every_use, zero), atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize(("precision", "tolerance"), [("fp16", 2e-3), *slow(("bf16", 2e-2))])
@on_ranks
def test_in_sixteen_bits_without_the_loss_scale(precision, tolerance):
    """The tolerance is the dtype's rounding."""
    options = {"enabled": True, "initial_scale_power": 8} if precision == "fp16" else {"enabled": True}
    found = Job(**{precision: options}).run(use_in_turn)
    torch.testing.assert_close(found, DdpJob().run(use_in_turn), atol=tolerance, rtol=tolerance, check_dtype=False)


@on_ranks
def test_norms_and_elementwise_changes_gather_no_gradient():
    with mock.patch.object(Stored, "whole", autospec=True, side_effect=Stored.whole) as gather:
        Job().run(lambda job: use_in_turn(job, WITHOUT_TRAFFIC))
        assert gather.call_count == 0
        Job().run(lambda job: use_in_turn(job, [centre_rows]))
        assert gather.call_count > 0


@on_ranks
def test_a_gradient_of_another_shape_is_refused():
    def assign_a_shard(model):
        with pytest.raises(zero3_ckpt.Zero3CkptError, match="safe_set_local_grad"):
            model.blocks[0].main.weight.grad = torch.zeros(WIDTH * WIDTH // 2, device=device())

    Job().run(lambda job: use_in_turn(job, [assign_a_shard]))


@pytest.mark.parametrize("precision", [{"bf16": {"enabled": True}}, {"fp16": {"enabled": True, "loss_scale": 64}}])
@on_ranks
def test_deepspeeds_own_accessors_mean_what_they_do_on_stock(precision):
    def program(job):
        engine = job.engine(model := stack())
        weight = model[0][0].weight
        engine.backward(engine(job.batch(0).to(weight.dtype)).float().pow(2).mean())
        before = utils.safe_get_full_grad(weight).neg_()  # This changes only a copy.
        utils.safe_set_full_grad(weight, 2 * utils.safe_get_full_grad(weight).flatten())
        if hasattr(utils, "safe_update_full_grad_vectorized"):
            utils.safe_update_full_grad_vectorized([weight], lambda gradient, _: gradient + 1)
        after = utils.safe_get_full_grad(weight)
        if weight.grad is not None:
            torch.testing.assert_close(weight.grad.float().norm() * engine.optimizer.loss_scale, after.norm())
        engine.step()
        return {"before": before, "after": after, **weights(engine)}

    assert_like_stock(program, tolerance=0, **precision)
