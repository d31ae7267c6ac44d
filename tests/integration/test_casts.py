"""A cast of a sharded model or weight lasts as in plain PyTorch, wherever the config does not fix the dtype."""

import contextlib
import io
import time
from unittest import mock

import deepspeed
import pytest
import torch
import torch.distributed as dist
from deepspeed.runtime.zero.offload_config import OffloadStateTypeEnum
from torch import nn

from tests.support import training
from tests.support.jobs import OFFLOAD, ROOMY, WIDTH, Job, assert_like_plain, our_warnings, stack, weights
from tests.support.ranks import on_ranks, spread
from zero3_ckpt._access import peers
from zero3_ckpt._access.weight import WeightAccess

pytestmark = pytest.mark.core
BF16 = {"bf16": {"enabled": True}}
SETTINGS = {"lean": {}, "roomy": ROOMY, "offload": OFFLOAD}
BF16_ROUNDING = 2**-7  # Plain PyTorch rounds the weights, which are below 1, in each step. ZeRO-3 has masters.


def with_to(job, model, dtype):
    model.to(dtype)


def with_data(job, model, dtype):
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype)


def with_apply(job, model, dtype):
    model.apply(lambda module: with_data(job, module, dtype) if isinstance(module, nn.Linear) else None)


def while_gathered(job, model, dtype):
    with job.gathered(model.parameters(), modifier_rank=0):
        model.to(dtype)


CASTS = [with_to, with_data, with_apply, while_gathered]


def sizes_of_elements(model):
    """Those that the user's code sees, and those of the memory that holds the weights."""
    return [(p.element_size(), getattr(p, "ds_tensor", p).element_size()) for p in model.parameters()]


def call(job, model, dtype):
    with torch.no_grad():
        return model(job.batch(9).to(dtype))


@pytest.mark.second_device
@pytest.mark.parametrize("cast", CASTS)
@on_ranks
def test_a_model_without_an_engine(cast):
    def program(job):
        with job.init():
            model = stack().requires_grad_(False)
        found = []
        for dtype in (torch.bfloat16, torch.float64):
            cast(job, model, dtype)
            found += [call(job, model, dtype), call(job, model, dtype), sizes_of_elements(model), weights(model)]
        return found

    assert_like_plain(program, tolerance=1e-12)


@pytest.mark.parametrize(("cast", "setting"), spread(CASTS, SETTINGS))
@on_ranks
def test_training_goes_on_in_the_new_dtype(cast, setting, tmp_path):
    def program(job):
        engine = job.engine(model := stack())
        model[0].requires_grad_(False)
        job.train(engine, 1)
        call(job, engine, torch.float32)
        cast(job, model, torch.float64)
        job.train(engine, 2)
        if not job.is_plain:
            engine.save_checkpoint(tmp_path)
            job.train(engine, 1)
            engine.load_checkpoint(tmp_path)
        found = [call(job, engine, torch.float64), sizes_of_elements(model)]
        cast(job, model, torch.float32)
        job.train(engine, 2)
        return found, sizes_of_elements(model), weights(model)

    assert_like_plain(program, SETTINGS[setting])


class Casting(nn.Linear):
    def forward(self, x):
        return super().forward(x.to(self.weight.dtype))


@pytest.mark.parametrize("is_before_initialize", [False, True])
@on_ranks
def test_one_layer_in_another_dtype_than_the_rest(is_before_initialize):
    def program(job):
        with job.init():
            model = stack(layer=Casting)
        model[0].requires_grad_(False)
        engine = None if is_before_initialize else job.engine(model)
        model[:2].bfloat16()
        engine = engine or job.engine(model)
        job.train(engine)
        return sizes_of_elements(model), weights(model)

    assert_like_plain(program, ROOMY, BF16_ROUNDING)


@on_ranks
def test_deepspeed_gathers_no_list_of_mixed_dtypes():
    """DeepSpeed 0.18 would give all of them the dtype of the first."""

    def program(job):
        with job.init():
            model = stack()
        model[1].half()
        with job.gathered(model.parameters()):
            return [parameter.detach().clone() for parameter in model.parameters()]

    def gather_one_dtype(init, parameters, *args, **kwargs):
        assert len({parameter.ds_tensor.dtype for parameter in parameters}) <= 1
        return gather(init, parameters, *args, **kwargs)

    gather = deepspeed.zero.Init._allgather_params_coalesced
    with mock.patch.object(deepspeed.zero.Init, "_allgather_params_coalesced", gather_one_dtype):
        assert_like_plain(program, tolerance=0)


@on_ranks
def test_a_cast_gathers_nothing_for_addresses_that_were_asked_for():
    def program(job):
        job.engine(model := stack())
        assert len({parameter.data_ptr() for parameter in model.parameters()}) == 6
        with mock.patch.object(WeightAccess, "read") as read:
            model.bfloat16()
        assert not read.called

    Job().run(program)


@pytest.mark.second_device
@pytest.mark.parametrize("keeping_ranks", [(0, 1), (1,)], ids=["all_ranks", "one_rank"])
@on_ranks
def test_views_from_before_a_cast_keep_the_old_values(keeping_ranks):
    def program(job):
        job.engine(model := stack().requires_grad_(False))
        backup = model.state_dict() if dist.get_rank() in keeping_ranks else {}
        model.bfloat16()
        found = [view[1:].mul_(2).clone() for view in backup.values()]
        model.float()
        if len(keeping_ranks) == 2:
            model.load_state_dict(backup)
        return found, weights(model)

    assert_like_plain(program, ROOMY, tolerance=0)


@on_ranks
def test_views_keep_their_dtype_through_a_cast_that_cannot_last():
    def program(job):
        engine = job.engine(model := stack())
        weight = model[0][0].weight
        before = weight.data
        with pytest.warns(match="whose dtype DeepSpeed decides"):
            model.float()
        meanwhile = weight.data
        assert (before[0].clone().dtype, meanwhile[0].clone().dtype) == (torch.bfloat16, torch.float32)
        call(job, engine, torch.bfloat16)
        meanwhile[0].fill_(2)
        assert torch.equal(before.float(), meanwhile) and (weight[0] == 2).all()

    Job(**BF16).run(program)


@on_ranks
def test_values_that_only_the_new_dtype_can_hold():
    def program(job):
        with Job(job.is_plain, **BF16).init():
            model = nn.Linear(WIDTH, WIDTH).bfloat16()
        nn.init.ones_(model.weight)
        backup = model.weight.data
        model.weight.data = model.weight.data.float() + 1e-4
        return model.weight.detach().clone(), backup.clone(), weights(model)["0.weight"]

    assert_like_plain(program, tolerance=0)


@on_ranks
def test_initialize_gives_a_weight_that_was_cast_the_dtype_of_the_config():
    """peft and diffusers cast adapters to float32 before `initialize`."""

    def program(job, is_cast):
        with job.init():
            model = stack()
        if is_cast:
            with_data(job, model[1], torch.float32)
        job.train(job.engine(model))
        return sizes_of_elements(model), weights(model)

    cast, uncast = (Job(**BF16).run(lambda job, is_cast=is_cast: program(job, is_cast)) for is_cast in (True, False))
    torch.testing.assert_close(cast, uncast, atol=0, rtol=0)


@pytest.mark.parametrize("config", [{}, BF16], ids=["alone", "fixed_by_the_config"])
@on_ranks
def test_a_cast_that_cannot_last_serves_a_save_and_changes_no_weight(config):
    def program(job, is_cast):
        engine = job.engine(model := stack())
        job.train(engine, 1)
        expected = weights(model)["0.1.0.weight"].half()
        if is_cast and (config or dist.get_rank() == 0):
            torch.save(model[1].half().state_dict(), file := io.BytesIO())
            torch.testing.assert_close(torch.load(io.BytesIO(file.getvalue()))["0.weight"], expected.cpu())
        dist.barrier()
        job.train(engine, 2)
        return sizes_of_elements(model), weights(model)

    with our_warnings() as messages:
        cast = Job(**config).run(lambda job: program(job, is_cast=True))
    torch.testing.assert_close(cast, Job(**config).run(lambda job: program(job, is_cast=False)), atol=0, rtol=0)
    assert any("whose dtype DeepSpeed decides" in message for message in messages) == bool(config)


@pytest.mark.parametrize("is_gathered", [False, True])
@on_ranks
def test_all_ranks_edit_after_one_has_cast_alone(is_gathered):
    def program(job):
        engine = job.engine(model := stack())
        job.train(engine, 1)
        if dist.get_rank() == 0 and not job.is_plain:
            model.half()
        dist.barrier()
        with job.gathered(model.parameters(), modifier_rank=0) if is_gathered else contextlib.nullcontext():
            for parameter in model.parameters():
                parameter.data[:1].zero_()
        job.train(engine, 1)
        return weights(model)

    assert_like_plain(program, ROOMY)


@on_ranks
def test_one_rank_casts_inside_a_gather_that_keeps_no_edit():
    def program(job):
        engine = job.engine(model := stack())
        with job.gathered(model.parameters()):
            if dist.get_rank() == 0 and not job.is_plain:
                model.half()
        job.train(engine, 2, lambda step: engine(job.batch(step)).pow(2).mean())
        return weights(model)

    assert_like_plain(program, ROOMY)


@on_ranks
def test_a_second_engine_trains_weights_that_were_cast_under_the_first():
    def program(job):
        first = job.engine(model := stack(layer=Casting))
        model[1].double()
        job.train(first, 1)
        job.train(job.engine(model), 2)
        return sizes_of_elements(model), weights(model)

    assert_like_plain(program)


@on_ranks
def test_a_cast_to_float8_leaves_shards_that_can_be_gathered():
    def program(job):
        engine = job.engine(model := stack().requires_grad_(False))
        expected = call(job, engine, torch.float32)
        with pytest.warns(match="no float of 16 bits or more"):
            model.to(torch.float8_e4m3fn)
        assert torch.equal(call(job, engine, torch.float32), expected)

    Job().run(program)


class CastsItself(nn.Sequential):
    def __init__(self):
        super().__init__(*stack())
        self.table = nn.Parameter(torch.ones(WIDTH))
        self.to(torch.bfloat16)

    def forward(self, x):
        return super().forward(x + self.table)


@on_ranks
def test_a_constructor_that_casts_its_model():
    def program(job):
        with job.init():
            model = CastsItself()
        return call(job, model, torch.bfloat16), sizes_of_elements(model)

    assert_like_plain(program)


@pytest.mark.parametrize("is_cast_back", [False, True])
@on_ranks
def test_masters_that_are_refreshed_from_the_shards_get_an_edit_after_a_cast(is_cast_back):
    def program(job):
        engine = job.engine(model := stack())
        model.double()
        if is_cast_back:
            model.float()
        nn.init.ones_(model[0][0].weight)
        if not job.is_plain:
            engine.optimizer.refresh_fp32_params()
        job.train(engine, 1)
        return weights(model)

    assert_like_plain(program)


@on_ranks
def test_an_edit_while_the_states_are_offloaded():
    def program(job):
        engine = job.engine(model := stack())
        if not job.is_plain:
            with mock.patch("deepspeed.ops.adam.fused_adam.FusedAdam", torch.optim.SGD):  # DeepSpeed insists on it.
                engine.offload_states(include=[OffloadStateTypeEnum.lp_params], pin_memory=False)
        nn.init.ones_(model[0][0].weight)
        if not job.is_plain:
            engine.reload_states()
        job.train(engine, 1)
        return weights(model)

    assert_like_plain(program)


@on_ranks
def test_a_layer_that_is_not_yet_sharded_beside_one_that_was_cast():
    def program(job):
        with Job(job.is_plain, **BF16).init():
            model = stack(layer=Casting).bfloat16()
        for parameter in model.parameters():
            nn.init.constant_(parameter, 0.125)
        model[0].float()
        model.append(head := Casting(WIDTH, WIDTH).bfloat16().to(training.device()))
        nn.init.eye_(head.weight)
        nn.init.zeros_(head.bias)
        job.train(job.engine(model), 2)
        return sizes_of_elements(model), weights(model)

    assert_like_plain(program, tolerance=BF16_ROUNDING)


@on_ranks(fresh=True)
def test_a_rank_that_casts_alone_stops_waiting_and_says_so(tmp_path):
    def program(job):
        job.engine(model := stack())
        if dist.get_rank() == 0:
            with mock.patch.object(peers, "_LONGEST_OPTIONAL_WAIT", 0.2), pytest.warns(match="waited five minutes"):
                torch.save(model.half().state_dict(), tmp_path / "weights")
            (tmp_path / "done").touch()
        while not (tmp_path / "done").exists():
            time.sleep(0.05)
        assert torch.load(tmp_path / "weights")["0.0.weight"].dtype == torch.float16

    Job().run(program)


@pytest.mark.parametrize("setting", ["roomy", "offload"])
@on_ranks
def test_a_cast_there_and_back_rounds_the_weights_for_good(setting):
    def program(job):
        engine = job.engine(model := stack())
        model.bfloat16().float()
        job.train(engine, 2)
        return weights(model)

    assert_like_plain(program, SETTINGS[setting])


@on_ranks
def test_initialize_rounds_no_weight_to_the_dtype_of_another():
    def program(job):
        with job.init():
            model = stack(layer=Casting)
        model[0].requires_grad_(False).bfloat16()
        model.append(Casting(WIDTH, WIDTH).bfloat16().to(training.device()))
        job.engine(model)
        return sizes_of_elements(model), weights(model)

    assert_like_plain(program, tolerance=0)


@on_ranks
def test_an_assignment_of_another_shape_casts_no_shard():
    def program(job):
        engine = job.engine(model := stack().requires_grad_(False))
        before = weights(engine)
        model[0][0].weight.data = torch.empty(0, dtype=torch.float16, device=training.device())
        with pytest.raises(RuntimeError, match="another shape"):
            model[1][0].weight.data = torch.zeros(3, dtype=torch.uint8, device=training.device())
        torch.testing.assert_close(weights(engine), before, atol=0, rtol=0)

    Job().run(program)


@on_ranks
def test_a_cast_with_uneven_ranks():
    def program(job):
        with contextlib.nullcontext() if job.is_plain else training.uneven_ranks():
            engine = job.engine(model := stack())
        job.train(engine, 1)
        for _ in range(dist.get_rank()):
            call(job, engine, torch.float32)
        model.double()
        job.train(engine, 1)
        if dist.get_rank() == 0 and not job.is_plain:
            assert model.half()[0][0].weight.detach().clone().dtype == torch.float16
        dist.barrier()
        job.train(engine, 1, lambda step: engine(job.batch(step).double()).pow(2).mean())
        return sizes_of_elements(model), weights(model)

    assert_like_plain(program)


@pytest.mark.second_device
@pytest.mark.parametrize("then", ["save_checkpoint", "GatheredParameters", "empty_partition_cache", "destroy"])
@on_ranks
def test_a_model_may_be_moved_to_the_host_after_training(then, tmp_path):
    """Lightning does so at the end of `fit`. The edit has yet to reach its shard at that time."""

    def halve_the_bias(module, inputs):
        module.bias.data.mul_(0.5)

    def program(job):
        engine = job.engine(model := stack())
        job.train(engine, 1)
        model[0][0].register_forward_pre_hook(halve_the_bias)
        assert engine(job.batch(1)).isfinite().all()
        model.cpu()
        if job.is_plain:
            pass
        elif then == "GatheredParameters":
            with job.gathered(model.parameters()):
                pass
        elif then == "save_checkpoint":
            engine.save_checkpoint(tmp_path)
        elif then == "destroy":
            job.engines.pop().destroy()
        else:
            engine.empty_partition_cache()
        return {name: value.cpu() for name, value in weights(model).items()}

    assert_like_plain(program, ROOMY)


class ParksItsTower(nn.Module):
    def __init__(self):
        super().__init__()
        self.tower, self.head = stack().requires_grad_(False), stack()

    def forward(self, x):
        features = self.tower.to(x.device)(x)
        self.tower.cpu()
        return self.head(features)


@pytest.mark.second_device
@on_ranks
def test_a_forward_may_park_a_frozen_tower_on_the_host():
    def program(job):
        engine = job.engine(ParksItsTower())
        job.train(engine, 4)
        return weights(engine.module.head)

    assert_like_plain(program, ROOMY)


@pytest.mark.second_device
@on_ranks
def test_a_model_that_was_moved_to_the_host_runs_under_the_next_engine():
    def program(job):
        job.train(job.engine(model := stack()), 1)
        if not job.is_plain:
            model.cpu()
        with torch.no_grad():
            return job.engine(model, optimizer=None)(job.batch(1))

    assert_like_plain(program, ROOMY)
