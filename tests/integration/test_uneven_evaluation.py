"""Where stock keeps a model gathered, each rank may call it as often as it likes, and a write to a shard is seen."""

import contextlib
import functools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from deepspeed.utils import safe_set_full_fp32_param
from torch import nn

import zero3_ckpt
from tests.support.counting import Bytes
from tests.support.jobs import ROOMY, WIDTH, Job, assert_like_plain, assert_like_stock, own_part, stack, weights
from tests.support.ranks import on_ranks, spread
from zero3_ckpt._core.gathers import stale

pytestmark = pytest.mark.core
SETTINGS = {
    "default": ROOMY,
    "no_prefetch": {**ROOMY, "stage3_prefetch_bucket_size": 0},
    "nothing_persistent": {**ROOMY, "stage3_param_persistence_threshold": 0},
}


def partly_frozen(depth=4):
    model = stack(depth)
    model[2:].requires_grad_(False)
    return model


@torch.no_grad()
def evaluate(job, engine, calls=4):
    return torch.stack([engine(job.batch(step)) for step in range(calls)])


def more_batches_on_the_last_rank(job, engine):
    return evaluate(job, engine, 1 + 40 * dist.get_rank())


def a_sample_on_rank_0(job, engine):
    found = evaluate(job, engine, 1)
    dist.barrier()
    if dist.get_rank() == 0:
        found = found + evaluate(job, engine.module, 3)
    dist.barrier()
    return found


def without_no_grad(job, engine):
    engine.module.eval()
    found = torch.stack([engine(job.batch(step)).detach() for step in range(2 + dist.get_rank())])
    engine.module.train()
    return found


@pytest.mark.parametrize(
    ("evaluation", "setting"), spread([more_batches_on_the_last_rank, a_sample_on_rank_0, without_no_grad], SETTINGS)
)
@on_ranks
def test_ranks_make_different_numbers_of_calls_between_steps(evaluation, setting):
    def program(job):
        engine, found = job.engine(stack(4), micro_batches=2), []
        for micro_batches in (2, 3, 3):
            job.train(engine, micro_batches)
            found.append(evaluation(job, engine))
        return found, weights(engine)

    assert_like_plain(program, SETTINGS[setting])
    assert_like_stock(program, SETTINGS[setting])


@on_ranks
def test_a_token_takes_no_collective_and_no_comparison():
    def program(job):
        engine = job.engine(partly_frozen())
        job.train(engine)
        evaluate(job, engine, 2)
        with Bytes() as sent, mock.patch.object(stale, "is_stale") as comparison:
            evaluate(job, engine)
        assert sent.calls == 0 and not comparison.called

    Job(False, ROOMY).run(program)


@on_ranks
def test_calling_layers_one_by_one_compares_each_kept_weight_once():
    def program(job):
        model = job.engine(stack(8).requires_grad_(False)).module
        with mock.patch.object(stale, "is_stale", wraps=stale.is_stale) as comparison:
            for _ in range(4):
                functools.reduce(lambda x, layer: layer(x), model, job.batch(0))
        assert sum(len(call.args[0]) for call in comparison.call_args_list) == 8

    Job(False, ROOMY).run(program)


def shard(parameter):
    """Taking `.data` of a sharded parameter would count as a read of the weight."""
    return parameter.ds_tensor if hasattr(parameter, "ds_tensor") else parameter.data


def through_data(parameter):
    return lambda: shard(parameter).data.mul_(1.2)


def through_a_tensor_that_was_taken_earlier(parameter):
    return functools.partial(shard(parameter).data.mul_, 1.2)


def through_the_data_of_a_view(parameter):
    return lambda: shard(parameter).view(-1).data.mul_(1.2)


def as_one_of_a_list(parameter):
    class Shards(list):
        pass

    return lambda: torch._foreach_mul_(Shards([shard(parameter)]), 1.2)


def with_a_mask_that_spares_rank_0(parameter):
    def write():
        ranks = [dist.get_rank()] if hasattr(parameter, "ds_tensor") else range(dist.get_world_size())
        for rank in ranks:
            own_part(parameter, rank).mul_(1 + 0.2 * rank)

    return write


def by_assigning_data_with_such_a_mask(parameter):
    def write():
        if hasattr(parameter, "ds_tensor"):
            parameter.ds_tensor.data = parameter.ds_tensor * (1 + 0.2 * dist.get_rank())
        else:
            with_a_mask_that_spares_rank_0(parameter)()

    return write


def through_a_new_parameter(parameter):
    return lambda: nn.Parameter(shard(parameter), requires_grad=False).data.mul_(1.2)


WRITERS = [
    by_assigning_data_with_such_a_mask,
    through_a_new_parameter,
    through_data,
    through_a_tensor_that_was_taken_earlier,
    through_the_data_of_a_view,
    as_one_of_a_list,
    with_a_mask_that_spares_rank_0,
]


@pytest.mark.parametrize("writer", WRITERS)
@on_ranks
def test_a_write_to_a_shard_between_such_calls_is_seen(writer):
    def program(job):
        engine, found = job.engine(partly_frozen()), []
        writes = [writer(engine.module[index][0].weight) for index in (0, 3)]  # One is trained, and one frozen.
        job.train(engine)
        for write in writes:
            evaluate(job, engine, 3 + dist.get_rank())
            write()
            found.append(evaluate(job, engine, 1 + dist.get_rank()))
        return found

    assert_like_plain(program, ROOMY)


@on_ranks
def test_a_write_that_torch_does_not_see_is_found_after_a_backward():
    def program(job):
        student, teacher, found = job.engine(stack(), micro_batches=2), job.engine(stack().requires_grad_(False)), []
        for _ in range(4):
            found.append(evaluate(job, teacher))
            job.train(student, 1)
            with torch._C.DisableTorchFunction():  # As in a C++ extension.
                shard(teacher.module[0][0].weight).data.mul_(1.2)
        return found

    assert_like_plain(program, ROOMY)


def set_the_master(job, engine):
    safe_set_full_fp32_param(engine.module[0][0].weight, job.batch(0, WIDTH, WIDTH))


def scale_the_flat_buffer(job, engine):
    engine.optimizer.fp16_partitioned_groups_flat[0].data.mul_(1.2)


@pytest.mark.parametrize("write", [set_the_master, scale_the_flat_buffer])
@on_ranks
def test_a_write_through_the_optimizer_is_seen(write):
    def program(job):
        engine = job.engine(stack())
        job.train(engine)
        evaluate(job, engine)
        with torch.no_grad():
            write(job, engine)
        found = evaluate(job, engine)
        engine.empty_partition_cache()
        torch.testing.assert_close(found, evaluate(job, engine), atol=0, rtol=0)

    Job(False, SETTINGS["nothing_persistent"]).run(program)


@on_ranks
def test_one_rank_may_read_its_shards_and_the_weights_between_such_calls():
    def program(job):
        engine = job.engine(partly_frozen())
        job.train(engine)
        found = evaluate(job, engine)
        if dist.get_rank() == 0:
            assert all(shard(parameter).data.norm() > 0 for parameter in engine.module.parameters())
            found = found + engine.module[0][0].weight.norm().detach() * evaluate(job, engine)
        dist.barrier()
        job.train(engine)
        return found, weights(engine)

    assert_like_plain(program, ROOMY)


@pytest.mark.parametrize("is_alone", [False, True])
@on_ranks
def test_a_write_is_seen_by_a_rank_that_has_read_a_weight_alone(is_alone):
    def program(job):
        engine, found = job.engine(partly_frozen()), []
        job.train(engine)
        evaluate(job, engine)
        if dist.get_rank() == 0:
            found.append(engine.module[0][0].weight.detach().clone())
        dist.barrier()
        shard(engine.module[3][0].weight).mul_(1.2)
        if dist.get_rank() == 0 or not is_alone:
            found.append(evaluate(job, engine, 2))
        dist.barrier()
        return found, evaluate(job, engine)

    assert_like_plain(program, ROOMY)


@on_ranks
def test_a_rank_that_saves_may_call_a_part_that_the_evaluation_did_not():
    def program(job):
        engine, found = job.engine(stack(4)), []
        job.train(engine)
        evaluate(job, engine.module[0])
        if dist.get_rank() == 0:
            found = [engine.module[0][0].weight.detach().clone(), evaluate(job, engine, 1)]
        dist.barrier()
        return found

    assert_like_plain(program, SETTINGS["nothing_persistent"])


@on_ranks
def test_a_write_on_one_rank_is_an_error_there_unless_all_empty_the_cache():
    def program(job):
        engine = job.engine(partly_frozen())
        job.train(engine)
        evaluate(job, engine)
        is_writer = dist.get_rank() == 1
        if is_writer or job.is_plain:
            own_part(engine.module[3][0].weight, 1).mul_(1.2)
        if not job.is_plain:
            refusal = pytest.raises(zero3_ckpt.RankMismatchError, match="empty_partition_cache")
            with refusal if is_writer else contextlib.nullcontext():
                evaluate(job, engine)
            dist.barrier()
            engine.empty_partition_cache()
        return evaluate(job, engine)

    assert_like_plain(program, ROOMY)


@on_ranks
def test_hooks_on_the_parts_of_a_block_run_for_every_token():
    def program(job):
        engine, calls = job.engine(stack(5)), []
        job.train(engine)
        evaluate(job, engine, 5)
        with engine.module[1][0].register_forward_hook(lambda *_: calls.append(1)):
            evaluate(job, engine, 5)
        with nn.modules.module.register_module_forward_hook(lambda part, *_: calls.append(int(type(part) is nn.Tanh))):
            evaluate(job, engine, 5)
        evaluate(job, engine, 5)
        job.train(engine, loss=lambda step: engine.module[1][0](job.batch(step)).sum())
        return sum(calls), weights(engine)

    assert_like_plain(program, ROOMY)


class Masking(nn.Sequential):
    def forward(self, x):
        with self[0].register_forward_hook(lambda module, inputs, output: output.relu()):
            return super().forward(x)


@on_ranks
def test_a_block_may_hook_its_own_part_for_one_call():
    def program(job):
        engine = job.engine(nn.Sequential(*(Masking(*block) for block in stack(5))))
        job.train(engine)
        return evaluate(job, engine, 6)

    assert_like_plain(program, ROOMY)


class WithMomentumEncoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.key = stack(), stack(3, functools.partial(nn.Linear, bias=False)).requires_grad_(False)

    def forward(self, x):
        for parameter in self.key.parameters():
            shard(parameter).data.mul_(0.9)
        return self.query(x) - self.key(x.detach())


@on_ranks
def test_without_prefetch_an_evaluation_sees_its_own_write_to_a_momentum_encoder():
    def program(job):
        engine = job.engine(WithMomentumEncoder())
        job.train(engine)
        return evaluate(job, engine)

    assert_like_plain(program, SETTINGS["no_prefetch"])


@on_ranks
def test_a_loop_calls_layers_one_by_one_and_one_rank_has_no_graph_for_its_target():
    """The cache holds the whole model and stock would not, so ranks meet before each call that trains."""

    def program(job):
        engine = job.engine(model := stack())

        def loss(step):
            hidden = model[0](job.batch(step))
            with torch.set_grad_enabled(dist.get_rank() == 0):
                target = model[1](hidden).detach()
            return (model[2](hidden) - target).pow(2).mean()

        job.train(engine, 4, loss)
        return weights(engine)

    assert_like_plain(program, {"stage3_prefetch_bucket_size": 80, "stage3_max_reuse_distance": 250})
