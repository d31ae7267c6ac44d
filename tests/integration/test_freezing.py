"""Parameters that are frozen, unfrozen, unused or added in mid-run."""

import functools

import pytest
import torch
import torch.distributed as dist
from deepspeed.utils import safe_get_full_optimizer_state, safe_set_local_grad
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import zero3_ckpt
from tests.support import ranks
from tests.support.ddp import Branching, assert_like_ddp
from tests.support.jobs import OFFLOAD, PREFETCH, ROOMY, SETTINGS, WIDTH, Job, stack, weights
from tests.support.programs import CLIPS
from tests.support.ranks import on_ranks, release, slow
from tests.support.training import DEEPSPEEDS_ADAMW, adamw, stock

pytestmark = pytest.mark.core

OPTIMIZERS = {
    "adamw": adamw,
    "fused": lambda model: torch.optim.AdamW(model.parameters(), lr=0.02, eps=1e-2, fused=True),
    "momentum": lambda model: torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, dampening=0.5, weight_decay=0.1),
    "decay": lambda model: torch.optim.SGD(model.parameters(), 0.1, weight_decay=0.1),
    "nadam": lambda model: torch.optim.NAdam(model.parameters(), lr=0.02, eps=1e-2),
    "adagrad": lambda model: torch.optim.Adagrad(model.parameters(), 0.02, lr_decay=0.5, weight_decay=0.1, eps=1e-2),
    "rprop": lambda model: torch.optim.Rprop(model.parameters()),
}
# These are the blocks that are frozen in each step. The last block sits out the first steps, before it has any state.
SCHEDULE = [{2}, {2}, {0, 2}, {0}, set(), {0, 1, 2}, {1}, set()]


def follow_schedule(job, engine, schedule=SCHEDULE):
    for frozen in schedule:
        for index, block in enumerate(engine.module.blocks):
            block.requires_grad_(index not in frozen)
        job.train(engine, 1)
    return weights(engine)


@pytest.mark.parametrize("name", ["adamw", "momentum", *slow("fused", "decay", "nadam", "adagrad", "rprop")])
@on_ranks
def test_frozen_layers_rest_and_train_again(name):
    for zero in (ROOMY, OFFLOAD, {"sub_group_size": 50}):
        assert_like_ddp(lambda job: follow_schedule(job, job.engine(Branching(), OPTIMIZERS[name])), zero)


@pytest.mark.second_device
@on_ranks
def test_offload_changes_neither_freezing_nor_clipping():
    def program(job):
        engine = job.engine(Branching(), adamw)
        follow_schedule(job, engine, SCHEDULE[:4])
        engine.backward(engine(job.batch(0)).sum())
        norm = nn.utils.clip_grad_norm_(engine.module.parameters(), 0.1)
        engine.step()
        return {"norm": norm, **weights(engine)}

    torch.testing.assert_close(Job(False, OFFLOAD).run(program), Job(False, PREFETCH).run(program))


def assert_rests_with_its_state(job, engine, key):
    resting = engine.module[1][0].weight

    def after(steps, is_frozen):
        resting.requires_grad_(not is_frozen)
        job.train(engine, steps)
        resting.requires_grad_(True)  # DeepSpeed returns no state for a frozen parameter.
        found = weights(engine)
        return found["0.1.0.weight"], safe_get_full_optimizer_state(resting, key).clone(), found["0.2.0.weight"]

    before, frozen, thawed = after(2, False), after(2, True), after(1, False)
    assert list(map(torch.equal, before, frozen)) == [True, True, False]
    assert list(map(torch.equal, frozen, thawed)) == [False, False, False]


@on_ranks
def test_a_frozen_layer_keeps_its_bits_and_its_state_in_bfloat16():
    Job(bf16={"enabled": True}).run(lambda job: assert_rests_with_its_state(job, job.engine(stack(), adamw), "exp_avg"))


@pytest.mark.slow
@pytest.mark.skipif(release() < (0, 20), reason="the momentum of Muon is in the optimizer's state from DeepSpeed 0.20")
@pytest.mark.parametrize("zero", [{}, {"offload_optimizer": {"device": "cpu"}}], ids=["device", "offload"])
@on_ranks
def test_a_frozen_layer_keeps_muons_momentum(zero):
    def program(job):
        muon = {"type": "muon", "params": {"lr": 0.02, "weight_decay": 0.1, "torch_adam": True}}
        engine = job.engine_from_config(stack(), {"reduce_scatter": False, **zero}, muon)
        assert_rests_with_its_state(job, engine, "momentum_buffer")

    with torch._dynamo.config.patch(disable=True):
        Job().run(program)


@pytest.mark.slow
@pytest.mark.parametrize("offloaded", [0, 0.5, 1], ids=["FusedAdam", "both", "CPUAdam"])
@on_ranks(timeout=1500)  # It compiles DeepSpeed's ops.
def test_deepspeeds_own_adams_match_ddp(offloaded):
    def program(job):
        if job.is_plain:
            return follow_schedule(job, job.engine(Branching(), adamw))
        zero = {"offload_optimizer": {"device": "cpu", "ratio": offloaded}, "sub_group_size": 50} if offloaded else {}
        return follow_schedule(job, job.engine_from_config(Branching(), zero, DEEPSPEEDS_ADAMW))

    assert_like_ddp(program)


@on_ranks
def test_torchs_fused_adam_matches_ddp():
    assert_like_ddp(lambda job: follow_schedule(job, job.engine(Branching(), functools.partial(adamw, fused=True))))


@pytest.mark.slow
@on_ranks(fresh=True, timeout=1500)  # It compiles DeepSpeed's ops, and needs libaio.
def test_freezing_and_clipping_with_the_optimizer_on_nvme(tmp_path):
    def program(job):
        model, norms = stack(3, lambda *_: nn.Linear(1024, 1024)), []
        engine = job.engine(model, adamw)
        for step, frozen in enumerate(SCHEDULE[1:5]):
            for index, block in enumerate(model):
                block.requires_grad_(index not in frozen)
            engine.backward(engine(job.batch(step, 3, 1024)).pow(2).sum())
            norms.append(nn.utils.clip_grad_norm_(model.parameters(), 1).item())
            engine.step()
        return weights(model), norms

    zero = {"offload_optimizer": {"device": "nvme", "nvme_path": str(tmp_path)}, "sub_group_size": 2**20}
    assert_like_ddp(program, zero, aio={"block_size": 2**16})


@on_ranks
def test_a_parameter_trains_if_any_rank_or_micro_batch_gave_it_a_gradient():
    def program(job):
        model = Branching()
        engine = job.engine(model, adamw, micro_batches=2)
        for step in range(8):
            model.blocks[0].main.requires_grad_(step % 2 == 0)
            skipped = {1} if dist.get_rank() == 0 else {1, 2}
            engine.backward(engine(job.batch(step), skipped if step > 1 else ()).pow(2).mean())
            engine.step()
        return weights(model)

    for zero in (PREFETCH, {**PREFETCH, **OFFLOAD}):
        assert_like_ddp(program, zero)


@on_ranks
def test_a_gradient_that_the_loop_sets_counts():
    def program(job):
        model = Branching()
        engine, unused = job.engine(model, adamw), model.blocks[0].branch
        engine.backward(engine(job.batch(0), {0}).pow(2).mean())
        gradient = job.batch(0, WIDTH - 1).fill_(1)
        if job.is_plain:
            unused.grad = gradient
        else:
            safe_set_local_grad(unused, torch.ones_like(unused.ds_tensor))
        engine.step()
        return weights(model)

    assert_like_ddp(program)


@on_ranks
def test_step_counts_survive_a_checkpoint_that_stock_can_load(tmp_path):
    def first_half(job):
        engine = job.engine(Branching(), adamw)
        follow_schedule(job, engine, SCHEDULE[:3])
        engine.save_checkpoint(tmp_path)
        return weights(engine), follow_schedule(job, engine, SCHEDULE[3:])

    def second_half(job):
        engine = job.engine(Branching(), adamw)
        engine.load_checkpoint(tmp_path)
        return weights(engine), follow_schedule(job, engine, SCHEDULE[3:])

    expected = Job().run(first_half)
    torch.testing.assert_close(Job().run(second_half), expected, atol=0, rtol=0)
    with stock():
        torch.testing.assert_close(Job().run(second_half)[0], expected[0], atol=0, rtol=0)


@on_ranks
def test_unfreezing_what_was_frozen_at_the_start_is_refused_and_loses_nothing():
    def program(job, unfreezes):
        model = stack()
        model[0].requires_grad_(False)
        engine = job.engine(model, lambda model: torch.optim.SGD(model.parameters(), lr=0.1))
        model[0].requires_grad_(unfreezes)
        engine.backward(engine(job.batch(0)).sum())
        if unfreezes:
            with pytest.raises(zero3_ckpt.Zero3CkptError, match=r"0\.0\.weight has a gradient.*freeze it then"):
                engine.step()
            model[0].requires_grad_(False)
        engine.step()
        return weights(model)

    torch.testing.assert_close(Job().run(lambda job: program(job, True)), Job().run(lambda job: program(job, False)))


@on_ranks
def test_what_was_left_out_of_the_optimizer_stays_and_costs_no_state():
    def program(job):
        model = stack()
        model[0].requires_grad_(False)
        engine, before = job.engine(model, adamw), weights(model[0])
        model[0].requires_grad_(True)
        job.train(engine)
        torch.testing.assert_close(weights(model[0]), before, atol=0, rtol=0)
        assert set(engine.optimizer.state) == set(model[1:].parameters())

    Job().run(program)


@pytest.mark.parametrize("how", ["new_group", "same_group"])
@on_ranks
def test_a_parameter_that_the_optimizer_gets_later_is_refused(how):
    def program(job):
        model = stack()
        engine = job.engine(model, lambda model: torch.optim.SGD(model[:2].parameters(), lr=0.1))
        before = weights(model)
        if how == "new_group":
            engine.client_optimizer.add_param_group({"params": model[2].parameters()})
            engine.optimizer.state_dict()
        else:
            engine.client_optimizer.param_groups[0]["params"].extend(model[2].parameters())
        with pytest.raises(zero3_ckpt.Zero3CkptError, match=r"2\.0\.weight was given to the optimizer after"):
            job.train(engine, 1)
        torch.testing.assert_close(weights(model), before, atol=0, rtol=0)

    Job().run(program)


def check_history(zero, micro_batches, config_clip, history):
    def program(job):
        model, norms = Branching(), []
        engine = job.engine(model, adamw, micro_batches)
        for index, (frozen, skipped, clip) in enumerate(history):
            for place, block in enumerate(model.blocks):
                block.main.requires_grad_(place not in frozen)
            engine.backward(engine(job.batch(index).requires_grad_(), skipped[dist.get_rank()]).pow(2).mean())
            if clip and (norm := CLIPS[clip](model)) is not None:
                norms.append(norm.item())
            engine.step()
        return weights(model), norms

    assert_like_ddp(program, {**PREFETCH, **zero}, gradient_clipping=config_clip)


blocks = st.sets(st.integers(0, 2))
micro_batch = st.tuples(blocks, st.tuples(blocks, blocks), st.sampled_from([None, *CLIPS]))


@given(
    st.sampled_from([*SETTINGS.values(), {"sub_group_size": 50}]),
    st.integers(1, 2),
    st.sampled_from([0.0, 0.03]),
    st.lists(micro_batch, min_size=4, max_size=8),
)
def test_random_histories_of_freezing_and_clipping_match_ddp(zero, micro_batches, config_clip, history):
    ranks.run(check_history, zero, micro_batches, config_clip, history)
