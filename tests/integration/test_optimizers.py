"""Any optimizer computes what it does under data parallelism, and keeps the user's parameters."""

import copy
import os
from types import MethodType
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from deepspeed.utils import safe_get_full_optimizer_state

import zero3_ckpt
from tests.support import optimizers, ranks
from tests.support.ddp import Branching
from tests.support.jobs import (
    OFFLOAD,
    ROOMY,
    WIDTH,
    Job,
    assert_like_plain,
    assert_like_stock,
    our_warnings,
    stack,
    weights,
)
from tests.support.optimizers import ALL, PUBLISHED, TORCHS
from tests.support.ranks import on_ranks, slow, spread
from tests.support.training import adamw, device, stock, torch_linear, uneven_ranks, weights_of
from zero3_ckpt._engine.patched import PatchedEngine
from zero3_ckpt._optimizer import choice

pytestmark = pytest.mark.core

ONE_OF_EACH = ["adafactor", "one_step_size", "warms_up"]
SKIPPED = [(1,), (), (0, 1), (1,), ()]  # The blocks whose branch is idle in each step.
# Muon rounds its momentum to bfloat16, and SOAP's eigenvectors turn with the last bit of a sum.
ROUGH = {"muon": 1e-3, "soap": 1e-3}


def placement_of(engine):
    return PatchedEngine.of(engine).optimizer_state.placement.value


def train(job, engine, steps=range(5), batch=None):
    for step in steps:
        inputs = (batch or job.batch)(step).to(engine.module.gain.dtype)
        engine.backward(engine(inputs, SKIPPED[step % 5]).float().pow(2).mean())
        engine.step()


def shared_batch(step):
    """With one batch for all ranks, a job's course does not depend on their number or on how they add."""
    return torch.randn(8, WIDTH, generator=torch.Generator().manual_seed(step)).to(device())


def assert_trains_like_plain(name, zero=None, micro_batches=1):
    make, placement = ALL[name]

    def program(job):
        engine = job.engine(Branching(), make, micro_batches)
        assert job.is_plain or placement_of(engine) == placement
        train(job, engine, range(5 * micro_batches))
        return weights(engine)

    with our_warnings() as messages:
        assert_like_plain(program, zero, ROUGH.get(name, 1e-5))
    assert not messages


@pytest.mark.second_device
@pytest.mark.parametrize("name", ONE_OF_EACH)
@on_ranks
def test_each_placement_matches_plain_pytorch(name):
    assert_trains_like_plain(name)
    assert_trains_like_plain(name, ROOMY, micro_batches=2)
    assert_trains_like_plain(name, {**OFFLOAD, "sub_group_size": 40})


@on_ranks
def test_all_of_torchs_optimizers_match_plain_pytorch():
    for name in (*TORCHS, "muon"):
        assert_trains_like_plain(name)


@pytest.mark.parametrize("name", slow(*PUBLISHED))
@on_ranks
def test_published_optimizers_match_plain_pytorch(name):
    assert_trains_like_plain(name)
    assert_trains_like_plain(name, OFFLOAD)


@pytest.mark.parametrize("name", slow(*ONE_OF_EACH, "prodigy", "eight_bit"))
@on_ranks(size=3)
def test_three_ranks(name):
    assert_trains_like_plain(name)


@pytest.mark.parametrize("name", slow(*ONE_OF_EACH))
@on_ranks
def test_uneven_ranks(name):
    def program(job):
        engine = job.engine(Branching(), ALL[name][0])
        for step in range(3):
            blocks = engine.module.blocks
            loss = engine(job.batch(step), SKIPPED[step + dist.get_rank()]).pow(2).mean()
            engine.backward(loss + blocks[0](job.batch(9), True).mean() if dist.get_rank() else loss)
            engine.step()
        return weights(engine)

    with uneven_ranks():
        assert_like_plain(program)


@pytest.mark.parametrize(("name", "precision", "offloads"), spread(ONE_OF_EACH, ["bf16", "fp16"], [False, True]))
@on_ranks
def test_sixteen_bits_match_float32_masters(name, precision, offloads):
    make, dtype = ALL[name][0], {"bf16": torch.bfloat16, "fp16": torch.float16}[precision]
    scale = 256 if precision == "fp16" else 1
    torch.manual_seed(0)
    model = Branching().to(device(), dtype)
    masters = copy.deepcopy(model).float()
    optimizer = make(masters)
    with torch_linear():
        for step in range(5):
            rounded = copy.deepcopy(masters).to(dtype)
            (scale * rounded(shared_batch(step).to(dtype), SKIPPED[step]).float().pow(2).mean()).backward()
            for master, parameter in zip(masters.parameters(), rounded.parameters(), strict=True):
                master.grad = None if parameter.grad is None else parameter.grad.float() / scale
            optimizer.step()

    def program(job):
        engine = job.engine(model, make)
        train(job, engine, batch=shared_batch)
        return weights_of(model)

    options = {"enabled": True, "loss_scale": scale} if precision == "fp16" else {"enabled": True}
    found = Job(False, OFFLOAD if offloads else {}, **{precision: options}).run(program)
    torch.testing.assert_close(found, dict(masters.named_parameters()), atol=1e-5, rtol=0)


@pytest.mark.parametrize("name", ["AdamW", *ONE_OF_EACH])
@on_ranks
def test_it_keeps_its_parameters_and_its_hooks_run_once(name):
    def program(job):
        model, calls = Branching().to(device()), []
        optimizer = ALL[name][0](model)
        optimizer.register_step_pre_hook(lambda *_: calls.append(0))
        optimizer.register_step_post_hook(lambda *_: model.gain.data.clamp_(max=0.9) is calls.append(1))
        train(job, job.engine(model, lambda _: optimizer), range(2))
        names = {parameter: name for name, parameter in model.named_parameters()}
        assert optimizer.state and set(optimizer.state) <= set(names)
        places = {names[p]: index for index, group in enumerate(optimizer.param_groups) for p in group["params"]}
        assert job.is_plain or calls == [0, 1, 0, 1]  # torch may run them again in a subclass's `super().step()`.
        return weights(model), places

    assert_like_plain(program, {"sub_group_size": 40})


@pytest.mark.parametrize("name", ["AdamW", "warms_up"])
@on_ranks
def test_a_sharded_state_can_be_read_and_changed_as_a_whole(name):
    def program(job):
        model = Branching().to(device())
        optimizer = ALL[name][0](model)
        engine = job.engine(model, lambda _: optimizer)
        train(job, engine, range(2))
        states = [optimizer.state[block.main.weight] for block in model.blocks]
        key = "exp_avg" if name == "AdamW" else "momentum_buffer"
        seen = states[0][key].clone()
        if not job.is_plain:
            assert torch.equal(safe_get_full_optimizer_state(model.blocks[0].main.weight, key), seen)
        states[0][key][2:] = 0
        states[1][key] = torch.ones(WIDTH, WIDTH, device=device()) / 100
        del optimizer.state[model.blocks[2].main.weight]
        train(job, engine, range(2))
        return weights(model), seen

    assert_like_plain(program)


@pytest.mark.slow
@on_ranks
def test_schedule_free_evaluates_its_average():
    def program(job):
        model = Branching()
        optimizer = ALL["schedule_free"][0](model)
        engine = job.engine(model, lambda _: optimizer)
        train(job, engine)
        optimizer.eval()
        with torch.no_grad():
            output = engine(job.batch(9))
        optimizer.train()
        train(job, engine)
        return weights(model), output

    assert_like_plain(program)


@pytest.mark.parametrize("zero", slow(ROOMY, OFFLOAD), ids=["roomy", "offload"])
@on_ranks
def test_schedule_free_switches_the_masters_of_sixteen_bit_weights(zero):
    def program(job, evaluates):
        model = Branching()
        optimizer = ALL["schedule_free"][0](model)
        engine = job.engine(model, lambda _: optimizer)
        train(job, engine)
        trained = weights_of(model)
        if evaluates:
            optimizer.eval()
            beta = optimizer.param_groups[0]["betas"][0]
            for name, parameter in model.named_parameters():
                average = trained[name].lerp(optimizer.state[parameter]["z"].clone().to(device()), 1 - 1 / beta)
                torch.testing.assert_close(parameter.detach().clone(), average.bfloat16())
            optimizer.train()
        return weights_of(model)

    expected = Job(False, zero, bf16={"enabled": True}).run(lambda job: program(job, evaluates=False))
    found = Job(False, zero, bf16={"enabled": True}).run(lambda job: program(job, evaluates=True))
    torch.testing.assert_close(found, expected, atol=1e-6, rtol=0)


@pytest.mark.parametrize("name", ["AdamW", "warms_up", "one_step_size"])
@on_ranks
def test_its_own_load_keeps_float32_states_of_sixteen_bit_weights(name):
    def program(job, reloads):
        engine = job.engine(Branching(), ALL[name][0])
        train(job, engine)
        if reloads:
            engine.client_optimizer.load_state_dict(copy.deepcopy(engine.client_optimizer.state_dict()))
        train(job, engine)
        return weights_of(engine.module)

    expected = Job(bf16={"enabled": True}).run(lambda job: program(job, reloads=False))
    found = Job(bf16={"enabled": True}).run(lambda job: program(job, reloads=True))
    torch.testing.assert_close(found, expected, atol=0, rtol=0)


@on_ranks
def test_a_state_dict_that_would_lack_other_owners_states_is_refused():
    def program(job):
        engine = job.engine(Branching(), ALL["adafactor"][0])
        train(job, engine, range(1))
        with pytest.raises(zero3_ckpt.Zero3CkptError, match="engine.save_checkpoint"):
            engine.client_optimizer.state_dict()

    Job().run(program)


def clip_in_the_step(optimizer, model):
    original = optimizer.step

    def step(_):
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        original()
        model.blocks[0].main.weight.data[0] = 0

    optimizer.step = MethodType(step, optimizer)


@pytest.mark.parametrize("name", ["AdamW", "adafactor"])
@pytest.mark.parametrize("is_early", [True, False])
@on_ranks
def test_code_around_its_step_sees_whole_tensors(name, is_early):
    def program(job):
        model = Branching().to(device())
        optimizer = ALL[name][0](model)
        if is_early:
            clip_in_the_step(optimizer, model)
            torch.optim.lr_scheduler.ConstantLR(optimizer)
        engine = job.engine(model, lambda _: optimizer)
        if not is_early:
            clip_in_the_step(optimizer, model)
        train(job, engine)
        return weights(model)

    assert_like_plain(program)


@on_ranks
def test_an_optimizer_with_a_later_scheduler_steps_again_after_its_engine():
    model = Branching().to(device())
    optimizer = adamw(model)
    Job().run(lambda job: (job.engine(model, lambda _: optimizer), torch.optim.lr_scheduler.ConstantLR(optimizer)))
    plain = torch.nn.Parameter(torch.ones(2))
    plain.grad = torch.ones(2)
    optimizer.param_groups[0]["params"] = [plain]
    optimizer.step()
    assert (plain < 1).all()


@on_ranks
def test_the_optimizer_of_a_live_engine_is_refused():
    def program(job):
        engine = job.engine(Branching(), adamw)
        if not job.is_plain:
            with pytest.raises(zero3_ckpt.Zero3CkptError, match="belongs to an earlier engine"):
                job.engine(engine.module, lambda _: engine.client_optimizer)
        train(job, engine)
        return weights(engine)

    assert_like_plain(program)


@on_ranks
def test_a_save_leaves_a_state_with_attributes_in_place(tmp_path):
    class Paged(optimizers.WarmsUp):
        def step(self):
            assert all(state["momentum_buffer"].is_paged for state in self.state.values())
            super().step()
            for state in self.state.values():
                state["momentum_buffer"].is_paged = True

    def program(job):
        engine = job.engine(Branching(), optimizers.of(Paged, momentum=0.9))
        train(job, engine)
        if not job.is_plain:
            assert placement_of(engine) == "shards"
            engine.save_checkpoint(tmp_path)
        train(job, engine)
        return weights(engine)

    assert_like_plain(program)


@on_ranks
def test_replicas_are_gathered_in_buckets():
    with mock.patch("zero3_ckpt._optimizer.whole_tensors._BUCKET_SIZE", 20):
        assert_trains_like_plain("one_step_size", OFFLOAD)


@on_ranks
def test_a_flat_state_is_found_by_its_master_as_on_stock():
    def program(job):
        engine = job.engine(Branching(), adamw)
        job.train(engine)
        for master in engine.optimizer.fp32_partitioned_groups_flat:
            engine.client_optimizer.state[master]["exp_avg"].zero_()
        job.train(engine)
        return weights(engine)

    assert_like_stock(program)


@on_ranks
def test_an_optimizer_may_reach_the_model_past_its_groups():
    def make(model):
        class Preconditioned(torch.optim.SGD):
            def step(self):
                if (gradient := model.blocks[0].main.weight.grad) is not None:
                    gradient.copy_(gradient @ model.blocks[1].main.weight.detach())
                super().step()

        return Preconditioned(model.parameters(), lr=0.1)

    def program(job):
        engine = job.engine(Branching(), make)
        train(job, engine)
        return weights(engine)

    assert_like_plain(program)


@on_ranks
def test_a_timer_around_its_step_costs_nothing():
    def make(model):
        optimizer = adamw(model)
        original = optimizer.step
        optimizer.step = lambda: original()
        return optimizer

    assert Job().run(lambda job: placement_of(job.engine(Branching(), make))) == "flat"


@on_ranks
def test_the_users_own_entries_in_a_state_stay():
    def program(job):
        model = Branching().to(device())
        optimizer = adamw(model)
        engine = job.engine(model, lambda _: optimizer)
        train(job, engine, range(2))
        optimizer.state[model.gain]["history"] = [1.0]
        for count, block in enumerate(model.blocks):
            optimizer.state[block.main.weight]["count"] = count
        train(job, engine)
        counts = [optimizer.state[block.main.weight]["count"] for block in model.blocks]
        return weights(model), counts, optimizer.state[model.gain]["history"]

    assert_like_plain(program)


@on_ranks
def test_initialize_says_what_does_not_fit():
    model = Branching()
    free = 10**9 if dist.get_rank() == 0 else 0
    refusal = pytest.raises(zero3_ckpt.Zero3CkptError, match=r"needs whole tensors.* GiB .* GiB free\. Use more ranks")
    with mock.patch.object(choice, "_free_memory", return_value=free), refusal:
        Job().run(lambda job: job.engine(model, ALL["adafactor"][0]))


@on_ranks
def test_the_variable_chooses_the_placement():
    def program(job):
        engine = job.engine(Branching(), adamw)
        assert job.is_plain or placement_of(engine) == os.environ[choice.VARIABLE]
        train(job, engine)
        return weights(engine)

    for placement in ("shards", "owners", "replicas"):
        with mock.patch.dict(os.environ, {choice.VARIABLE: placement}):
            assert_like_plain(program)
    refusal = pytest.raises(zero3_ckpt.Zero3CkptError, match="is no placement")
    with mock.patch.dict(os.environ, {choice.VARIABLE: "whole"}), refusal:
        Job().run(program)


def train_around_a_checkpoint(name, folder, resumes):
    def program(job):
        torch.manual_seed(resumes)
        engine = job.engine(Branching(), ALL[name][0])
        if resumes:
            engine.load_checkpoint(folder)
        else:
            train(job, engine, range(3), shared_batch)
            engine.save_checkpoint(folder)
        train(job, engine, range(3, 7), shared_batch)
        return {key: value.cpu().numpy() for key, value in weights(engine).items()}

    return Job().run(program)


@pytest.mark.parametrize(
    ("name", "size"), [*spread(ONE_OF_EACH, [1, 2, 3]), ("counts", 1), ("flags", 3), *slow(("muon", 1))]
)
def test_it_resumes_on_any_number_of_ranks(name, size, tmp_path):
    expected = ranks.run(train_around_a_checkpoint, name, tmp_path, False)[0]
    found = ranks.run(train_around_a_checkpoint, name, tmp_path, True, size=size)[0]
    torch.testing.assert_close(found, expected, atol=1e-6, rtol=0)


@pytest.mark.parametrize("name", slow(*PUBLISHED))
@pytest.mark.parametrize("size", [1, 2, 3])
def test_published_optimizers_resume(name, size, tmp_path):
    expected = ranks.run(train_around_a_checkpoint, name, tmp_path, False)[0]
    found = ranks.run(train_around_a_checkpoint, name, tmp_path, True, size=size)[0]
    torch.testing.assert_close(found, expected, atol=1e-6, rtol=0)


@pytest.mark.parametrize("name", ["warms_up", *slow("lookahead", "lion")])
@on_ranks
def test_a_checkpoint_of_shards_passes_through_stock(name, tmp_path):
    def program(job, source, target):
        engine = job.engine(Branching(), ALL[name][0])
        if source:
            engine.load_checkpoint(tmp_path / source)
        else:
            train(job, engine)
        engine.save_checkpoint(tmp_path / target)
        if target != "stock":
            train(job, engine)
        return weights(engine)

    expected = Job().run(lambda job: program(job, None, "patched"))
    with stock():
        Job().run(lambda job: program(job, "patched", "stock"))
    torch.testing.assert_close(Job().run(lambda job: program(job, "stock", "again")), expected, atol=0, rtol=0)


@pytest.mark.slow
@on_ranks
def test_stock_keeps_the_weights_of_a_layer_that_had_no_state(tmp_path):
    def program(job, resumes):
        engine = job.engine(Branching(), ALL["schedule_free"][0])
        if resumes:
            engine.load_checkpoint(tmp_path)
        job.train(engine, loss=lambda step: engine(job.batch(step), [2]).sum())
        engine.save_checkpoint(tmp_path)
        return weights(engine)["0.blocks.2.branch"]

    expected = Job().run(lambda job: program(job, resumes=False))
    with stock():
        torch.testing.assert_close(Job().run(lambda job: program(job, resumes=True)), expected)


@on_ranks
def test_a_job_whose_stored_state_is_flat_goes_on_as_it_was(tmp_path):
    def program(job, resumes):
        # This model needs no padding, which older releases leave uninitialised and a flat Adafactor would read.
        engine = job.engine(stack(), optimizers.of(torch.optim.Adafactor, lr=0.02))
        if resumes:
            engine.load_checkpoint(tmp_path)
        else:
            job.train(engine)
            engine.save_checkpoint(tmp_path)
        job.train(engine)
        return weights(engine)

    with stock():
        expected = Job().run(lambda job: program(job, resumes=False))
    with our_warnings() as messages:
        torch.testing.assert_close(Job().run(lambda job: program(job, resumes=True)), expected, atol=1e-6, rtol=0)
    assert ["goes on as it was saved" in message for message in messages] == [True]


@pytest.mark.slow
@on_ranks
def test_schedule_free_is_refused_on_nvme(tmp_path):
    def program(job):
        with pytest.raises(zero3_ckpt.Zero3CkptError, match="cannot be on NVMe"):
            job.engine(stack(), optimizers.of("schedulefree.AdamWScheduleFree", lr=0.01))

    Job(zero={"offload_optimizer": {"device": "nvme", "nvme_path": str(tmp_path)}}).run(program)
