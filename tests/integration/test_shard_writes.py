"""A write to `ds_tensor` outlasts a step, and reaches a persistent weight."""

import contextlib
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from deepspeed.utils import safe_get_full_fp32_param, safe_get_local_fp32_param, safe_set_full_fp32_param

import zero3_ckpt
from tests.support import shard_writes
from tests.support.jobs import ROOMY, SETTINGS, Job, assert_like_plain, assert_like_stock, own_part, stack, weights
from tests.support.ranks import on_ranks, spread

pytestmark = [pytest.mark.core, pytest.mark.second_device]
BF16 = {"bf16": {"enabled": True}}
WRITES = [shard_writes.through_the_shard, shard_writes.through_the_shards_data]


def masters(model):
    return [safe_get_full_fp32_param(parameter).clone() for parameter in model.parameters()]


@pytest.mark.parametrize(("write", "setting"), spread(WRITES, SETTINGS))
@on_ranks
def test_a_write_to_trained_shards_lasts(write, setting):
    def program(job):
        engine = job.engine(model := stack())
        for _ in range(3):
            write(job, model[0][0].weight)
            write(job, model[1][0].bias)
            job.train(engine, 1)
        return weights(engine)

    assert_like_plain(program, SETTINGS[setting])


@pytest.mark.parametrize("setting", ["lean", "roomy"])
@on_ranks
def test_in_bf16_it_does_what_a_write_to_the_weight_does(setting, tmp_path):
    def program(job, to_the_shard):
        engine = job.engine(model := shard_writes.matrices().append(torch.nn.Linear(8, 512)))
        for step in range(3):
            job.train(engine, 1)
            for weight in (model[2][0].weight, model[-1].weight):
                if not to_the_shard:
                    weight.data.view(-1)[-3:] = step
                elif dist.get_rank() == dist.get_world_size() - 1:
                    weight.ds_tensor.data[-3:] = step
        engine.save_checkpoint(tmp_path / str(to_the_shard))
        engine.load_checkpoint(tmp_path / str(to_the_shard))
        return masters(model)

    found, expected = (
        Job(False, SETTINGS[setting], **BF16).run(lambda job, way=way: program(job, way)) for way in (True, False)
    )
    torch.testing.assert_close(found, expected, atol=0, rtol=0)


@on_ranks
def test_a_master_that_was_assigned_outlasts_a_write_to_the_next_shard():
    def program(job):
        engine = job.engine(model := stack(), lambda model: torch.optim.SGD(model.parameters(), lr=0))
        safe_set_full_fp32_param(model[0][0].weight, torch.ones_like(masters(model)[0]))
        model[1][0].weight.ds_tensor.data.fill_(2)
        job.train(engine, 1)
        assert (masters(model)[0] == 1).all() and (masters(model)[2] == 2).all()

    Job(**BF16).run(program)


@on_ranks
def test_a_write_to_a_shard_replaces_a_master_that_was_assigned_before():
    def program(job):
        engine = job.engine(model := stack(), lambda model: torch.optim.SGD(model.parameters(), lr=0))
        safe_set_full_fp32_param(model[0][0].weight, torch.ones_like(masters(model)[0]))
        model[0][0].weight.ds_tensor.fill_(2)
        job.train(engine, 1)
        assert (masters(model)[0] == 2).all()

    Job(**BF16).run(program)


@on_ranks
def test_an_assigned_master_outlasts_a_step_that_overflows():
    def program(job):
        engine = job.engine(model := stack(), lambda model: torch.optim.SGD(model.parameters(), lr=0))
        safe_set_full_fp32_param(model[0][0].weight, torch.ones_like(masters(model)[0]))
        job.train(engine, 1, lambda step: engine(job.batch(step).half()).sum() * torch.inf)
        with job.gathered(model.parameters(), modifier_rank=0):
            pass
        job.train(engine, 1)
        assert (masters(model)[0] == 1).all()

    Job(fp16={"enabled": True, "initial_scale_power": 4}).run(program)


@pytest.mark.parametrize("tag", [None, "missing"])
@on_ranks
def test_a_write_outlasts_a_load_that_finds_nothing(tag, tmp_path):
    def program(job):
        engine = job.engine(model := stack(), lambda model: torch.optim.SGD(model.parameters(), lr=0))
        model[0][0].weight.ds_tensor.fill_(2)
        with contextlib.suppress(zero3_ckpt.Zero3CkptError):
            engine.load_checkpoint(tmp_path, tag)
        job.train(engine, 1)
        assert (masters(model)[0] == 2).all()

    Job(**BF16).run(program)


@pytest.mark.parametrize("config", [{}, BF16], ids=["float32", "bf16"])
@on_ranks
def test_shards_may_be_swapped_by_reference_for_a_save(config, tmp_path):
    def program(job):
        job.train(engine := job.engine(model := stack()), 2)
        trained = [parameter.ds_tensor.data for parameter in model.parameters()]
        for parameter in model.parameters():
            parameter.ds_tensor.data = torch.zeros_like(parameter.ds_tensor)
        engine.save_checkpoint(tmp_path)
        for parameter, shard in zip(model.parameters(), trained, strict=True):
            parameter.ds_tensor.data = shard
        engine.empty_partition_cache()
        job.train(engine, 1)
        return masters(model)

    assert_like_stock(program, tolerance=0, **config)


@pytest.mark.parametrize("setting", SETTINGS)
@on_ranks
def test_a_step_without_a_write_compares_no_master(setting):
    with mock.patch("zero3_ckpt._core.masters.follow_shard") as follow_shard:
        Job(False, SETTINGS[setting], **BF16).run(lambda job: job.train(job.engine(stack()), 4))
    follow_shard.assert_not_called()


@on_ranks
def test_a_write_that_moves_no_version_lasts():
    def program(job, is_counted):
        job.train(engine := job.engine(model := stack()), 1)
        shard = model[1][0].weight.ds_tensor
        (shard if is_counted else shard[:].data).mul_(0.5)
        job.train(engine, 1)
        return masters(model)

    found, expected = (Job(**BF16).run(lambda job, way=way: program(job, way)) for way in (False, True))
    torch.testing.assert_close(found, expected, atol=0, rtol=0)


@on_ranks
def test_shards_may_be_restored_from_their_masters_after_a_save(tmp_path):
    def program(job):
        job.train(engine := job.engine(model := stack()), 2)
        for parameter in model.parameters():
            parameter.ds_tensor.zero_()
        engine.empty_partition_cache()
        engine.save_checkpoint(tmp_path)
        for parameter in model.parameters():
            parameter.ds_tensor.copy_(safe_get_local_fp32_param(parameter))
        job.train(engine, 1)
        return masters(model)

    assert_like_stock(program, tolerance=0, **BF16)


@on_ranks
def test_a_trained_weight_may_be_assigned_in_inference_mode():
    def program(job):
        job.train(engine := job.engine(model := stack()), 1)
        with torch.inference_mode(), job.gathered(model.parameters(), modifier_rank=0):
            for parameter in model.parameters():
                parameter.data = parameter.data * 0.5
        return weights(engine)

    assert_like_plain(program, ROOMY)


@pytest.mark.parametrize("reader", ["call", "state_dict", "GatheredParameters"])
@on_ranks
def test_an_average_on_shards_reaches_persistent_weights(reader):
    def program(job):
        student, teacher = job.engine(stack()), job.engine(stack().requires_grad_(False))
        for _ in range(2):
            shard_writes.evaluate(job, teacher)
            job.train(student, 1)
            for average, latest in zip(teacher.module.parameters(), student.module.parameters(), strict=True):
                getattr(average, "ds_tensor", average).data.lerp_(getattr(latest, "ds_tensor", latest).data, 0.3)
        if reader == "call":
            return shard_writes.evaluate(job, teacher)
        with job.gathered(teacher.module.parameters() if reader == "GatheredParameters" else []):
            return {name: value.clone() for name, value in teacher.module.state_dict().items()}

    assert_like_plain(program, ROOMY)


@on_ranks(fresh=True, timeout=60)
def test_one_ranks_write_to_a_persistent_shard_raises_and_names_a_remedy_that_works():
    def program(job):
        engine = job.engine(model := stack().requires_grad_(False))
        shard_writes.evaluate(job, engine)
        if dist.get_rank() == 0:
            own_part(model[0][0].bias, 0).fill_(1)
            with pytest.raises(zero3_ckpt.RankMismatchError, match="empty_partition_cache"):
                shard_writes.evaluate(job, engine)
        dist.barrier()
        engine.empty_partition_cache()
        shard_writes.evaluate(job, engine)
        assert model[0][0].bias[0] == 1

    Job(False, ROOMY).run(program)


@pytest.mark.parametrize("built", ["before", "inside", "under_zero_init"])
@on_ranks
def test_an_engine_may_be_made_in_inference_mode(built):
    def program(job):
        model, values = stack(), stack().state_dict()
        with torch.inference_mode():
            with job.init() if built == "under_zero_init" else contextlib.nullcontext():
                model = model if built == "before" else stack()
            engine = job.engine(model, optimizer=None)
            model.load_state_dict(values)
            return shard_writes.evaluate(job, engine)

    assert_like_plain(program, ROOMY)
