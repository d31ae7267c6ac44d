"""hpZ on two nodes of two ranks: the same weights as plain PyTorch, few bytes between nodes, and no stale shard."""

import contextlib
import functools
from unittest import mock

import deepspeed
import pytest
import torch
import torch.distributed as dist
from deepspeed.runtime.zero import partition_parameters
from deepspeed.utils import groups
from torch import nn

from tests.support import models, ranks, shard_writes, stream_patterns
from tests.support.faults import checked_steps
from tests.support.jobs import (
    OFFLOAD,
    PREFETCH,
    ROOMY,
    WIDTH,
    Job,
    assert_like_plain,
    on_nvme,
    own_part,
    stack,
    weights,
)
from tests.support.launches import is_after, launches_of
from tests.support.models import Model
from tests.support.paths import contrastive_loss
from tests.support.quantization import assert_quantized_like_stock
from tests.support.ranks import slow
from tests.support.training import batch, device, take_steps, train, uneven_ranks

HPZ = {"zero_hpz_partition_size": 2}
SETTINGS = {
    "prefetch": {**HPZ, **PREFETCH},
    "lean": HPZ,
    "roomy": {**HPZ, **ROOMY},
    "offload": {**HPZ, **PREFETCH, **OFFLOAD},
}
EACH_SETTING = ["prefetch", *slow("lean", "roomy", "offload")]
SETTLED = 3  # After this many quiet steps, a pass checks its secondary shards once, and no longer at each gather.
_node_groups = {}


def on_nodes(test=None, size=4, **options):
    """Like `on_ranks`. DeepSpeed's group would otherwise turn hpZ on for every later test on these ranks."""
    if test is None:
        return functools.partial(on_nodes, size=size, **options)

    @functools.wraps(test)
    def body(**kwargs):
        if not _node_groups:
            _node_groups["own"], _ = dist.new_subgroups(2)
        with mock.patch.object(groups, "_ZERO_PARAM_INTRA_PARALLEL_GROUP", _node_groups["own"]):
            test(**kwargs)

    return ranks.on_ranks(body, size=size, **options)


@contextlib.contextmanager
def between_nodes():
    """Yields the elements that reach this rank from the other node, in gathers and in reductions."""
    counts = {"gathered": 0, "reduced": 0}

    def counting(kind, collective):
        def run(output, values, group, **options):
            strangers = [rank for rank in dist.get_process_group_ranks(group) if rank // 2 != dist.get_rank() // 2]
            counts[kind] += len(strangers) * min(output.numel(), values.numel())
            return collective(output, values, group=group, **options)

        return run

    gather = counting("gathered", deepspeed.comm.allgather_fn)
    reduce = counting("reduced", deepspeed.comm.reduce_scatter_fn)
    with mock.patch.multiple(deepspeed.comm, allgather_fn=gather, reduce_scatter_fn=reduce):
        yield counts


def partly_frozen():
    """Backward passes through the frozen layers to reach the first."""
    model = stack(4)
    model[1:].requires_grad_(False)
    return model


def shard_size(module):
    return sum(parameter.ds_tensor.numel() for parameter in module.parameters())


@pytest.mark.parametrize(("mode", "frozen"), [("nonreentrant", False), *slow(("reentrant", True), ("off", True))])
@pytest.mark.parametrize("setting", EACH_SETTING)
@on_nodes
def test_two_branches_match_plain_pytorch(setting, mode, frozen):
    model = Model(models.alternating, mode, frozen, depth=2)
    train(model, steps=4, micro_batches=2, zero=SETTINGS[setting]).assert_right()


@pytest.mark.parametrize("setting", EACH_SETTING)
@on_nodes(on_second_device=True, fresh=True)
def test_kernels_that_ignore_strides_get_no_transposed_weights(setting):
    train(Model(depth=2), zero=SETTINGS[setting]).assert_right()


@pytest.mark.slow
@pytest.mark.parametrize("size", [2, 4, 6])
def test_nodes_as_deepspeed_makes_them_with_padded_and_empty_weights(size):
    ranks.run(check_odd_shapes, size=size, fresh=True)


def check_odd_shapes():
    def program(job):
        model = nn.Sequential(nn.Linear(WIDTH, 7), nn.Linear(7, 1), nn.Linear(1, 5))
        model[1].requires_grad_(False)
        model[1].nothing = nn.Parameter(torch.empty(0), requires_grad=False)
        engine = job.engine(model)
        job.train(engine, 4)
        assert all(getattr(parameter, "ds_secondary_tensor", None) is None for parameter in model.parameters())
        return weights(engine)

    assert_like_plain(program, SETTINGS["prefetch"])
    assert_like_plain(program, SETTINGS["lean"])


@pytest.mark.parametrize("setting", ["prefetch", *slow("lean", "offload")])
@on_nodes
def test_a_frozen_weight_crosses_once_and_a_trained_one_once_a_step(setting):
    def program(job):
        model = partly_frozen()
        engine = job.engine(model, micro_batches=2)
        with between_nodes() as counts:
            job.train(engine, 2 * 5)
        trained = shard_size(model[0])
        assert counts == {"gathered": shard_size(model[1:]) + 5 * trained, "reduced": 2 * 5 * trained}

    Job(False, SETTINGS[setting]).run(program)


@on_nodes
def test_a_change_makes_only_its_own_weights_cross_again():
    def program(job):
        engine = job.engine(stack(4).requires_grad_(False))
        shard_writes.evaluate(job, engine)
        shard_writes.on_the_last_rank_alone(job, engine.module[2][0].weight)
        with between_nodes() as counts:
            shard_writes.evaluate(job, engine)
        assert counts["gathered"] == WIDTH * WIDTH // 4

    Job(False, SETTINGS["prefetch"]).run(program)


def with_a_modifier(job, parameter):
    with job.gathered([parameter], modifier_rank=0):
        parameter.data.mul_(1.2)


WRITES = [shard_writes.on_the_last_rank_alone, shard_writes.through_the_shards_data, with_a_modifier]


@pytest.mark.parametrize("write", [WRITES[0], *slow(*WRITES[1:])])
@pytest.mark.parametrize("setting", EACH_SETTING)
@on_nodes
def test_a_write_before_a_forward_or_a_backward_is_seen(setting, write):
    def program(job):
        model = partly_frozen()
        engine = job.engine(model)

        def loss(step):
            if step == SETTLED:
                write(job, model[1][0].weight)
            output = engine(job.batch(step))
            if step == 2 * SETTLED:
                write(job, model[1][0].weight)
            return output.sum()

        job.train(engine, 2 * SETTLED + 2, loss)
        return weights(engine)

    assert_like_plain(program, SETTINGS[setting])


@pytest.mark.parametrize(("write", "first_step"), [(WRITES[0], 0), (with_a_modifier, SETTLED)])
@pytest.mark.parametrize("setting", ["prefetch", *slow("lean")])
@on_nodes
def test_a_write_in_the_middle_of_a_forward_is_seen(setting, write, first_step):
    def program(job):
        model = partly_frozen()
        engine = job.engine(model)
        job.train(engine, first_step)
        last = model[-1][0].weight
        model[0].register_forward_hook(lambda *_: write(job, last))
        job.train(engine, 2 * SETTLED)
        return weights(engine)

    assert_like_plain(program, SETTINGS[setting])


@pytest.mark.slow
@on_nodes
def test_a_write_in_a_forward_that_begins_late_is_not_undone():
    def program(job):
        model = partly_frozen()
        with checked_steps("0"):
            engine = job.engine(model)
        job.train(engine, SETTLED)
        last = model[-1][0].weight
        model[0].register_forward_hook(lambda *_: shard_writes.through_the_shards_data(job, last))
        job.train(engine, 2)
        return weights(model[-1])

    assert_like_plain(program, SETTINGS["prefetch"])


class Shrinking(nn.Linear):
    is_on = False

    def forward(self, x):
        if self.is_on:
            self.weight.data.mul_(0.9)
        return super().forward(x)


@pytest.mark.parametrize("first_step", [SETTLED, *slow(0)])
@on_nodes
def test_an_edit_in_forward_reaches_a_second_call_in_that_forward(first_step):
    def program(job):
        model = nn.Sequential(stack(1), stack(5, Shrinking).requires_grad_(False))
        model.forward = lambda x: model[1](model[1](model[0](x)))
        engine = job.engine(model)
        job.train(engine, first_step)
        model[1][2][0].is_on = True
        job.train(engine, 2)
        return weights(engine)

    assert_like_plain(program, SETTINGS["prefetch"])


@pytest.mark.parametrize("setting", EACH_SETTING)
@on_nodes
def test_an_average_of_the_student_as_its_teacher(setting):
    def program(job):
        student = job.engine(shard_writes.matrices())
        teacher = job.engine(shard_writes.matrices().requires_grad_(False))
        for step in range(SETTLED + 2):
            with torch.no_grad():
                target = teacher(job.batch(step))
            student.backward((student(job.batch(step)) - target).pow(2).mean())
            student.step()
            for average, latest in zip(teacher.module.parameters(), student.module.parameters(), strict=True):
                getattr(average, "ds_tensor", average).data.lerp_(getattr(latest, "ds_tensor", latest).data, 0.3)
        return weights(student, teacher)

    assert_like_plain(program, SETTINGS[setting])


@pytest.mark.slow
@on_nodes
def test_a_model_without_an_engine():
    def program(job):
        own_group = groups._get_zero_param_intra_parallel_group()
        with deepspeed.zero.Init(zero_param_parallel_group=own_group, dtype=torch.float32):
            model = stack(4).requires_grad_(False)
        shard_writes.evaluate(job, model)
        shard_writes.on_the_last_rank_alone(job, model[2][0].weight)
        with between_nodes() as counts:
            found = shard_writes.evaluate(job, model)
        plain = stack(4).to(device())
        plain.load_state_dict({name.removeprefix("0."): value for name, value in weights(model).items()})
        torch.testing.assert_close(found, shard_writes.evaluate(job, plain))
        assert counts["gathered"] == WIDTH * WIDTH // 4

    Job().run(program)


@pytest.mark.slow
@on_nodes
def test_two_engines_that_share_a_trunk():
    def program(job):
        trunk = stack().requires_grad_(False)
        first = job.engine(nn.Sequential(stack(1), trunk))
        second = job.engine(nn.Sequential(stack(1), trunk))
        job.train(first, SETTLED)
        with contextlib.nullcontext() if job.is_plain else between_nodes() as counts:
            job.train(second, 1)
        assert job.is_plain or counts["gathered"] == shard_size(second.module[0])
        shard_writes.on_the_last_rank_alone(job, trunk[0][0].weight)
        job.train(second, 1)
        job.train(first, 1)
        return weights(first, second)

    assert_like_plain(program, SETTINGS["prefetch"])


@pytest.mark.parametrize("setting", ["prefetch", *slow("offload")])
@on_nodes
def test_a_loaded_checkpoint_replaces_what_was_kept(setting, tmp_path):
    def program(job):
        model = partly_frozen()
        engine = job.engine(model)
        job.train(engine, 1)
        if not job.is_plain:
            engine.save_checkpoint(tmp_path)
            own_part(model[2][0].weight, dist.get_rank()).mul_(2)
            job.train(engine, SETTLED + 1)
            engine.load_checkpoint(tmp_path)
        job.train(engine, 2)
        return weights(engine)

    assert_like_plain(program, SETTINGS[setting])


@pytest.mark.slow
@on_nodes
def test_uneven_ranks():
    with uneven_ranks():
        assert_like_plain(contrastive_loss, SETTINGS["prefetch"])


@pytest.mark.slow
@on_nodes
def test_a_destroyed_engine_gives_hpz_back():
    model = partly_frozen()
    Job(False, SETTINGS["prefetch"]).run(lambda job: job.train(job.engine(model)))
    parameter = model[1][0].weight
    assert parameter._zero3_ckpt.hpz.secondary is None
    with deepspeed.zero.GatheredParameters(parameter):
        assert parameter.ds_zero_param_process_group is not None
    assert parameter.ds_secondary_tensor is not None


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(deepspeed.DeepSpeedEngine, "torch_autocast_enabled"), reason="no such option yet")
@on_nodes
def test_weights_that_are_rounded_on_the_way_keep_deepspeeds_hpz():
    def program(job):
        engine = job.engine(partly_frozen(), torch_autocast={"enabled": True, "dtype": "bfloat16"})
        job.train(engine)
        return weights(engine), engine.module[1][0].weight.ds_secondary_tensor

    found, secondary = Job(False, SETTINGS["prefetch"]).run(program)
    assert secondary is not None
    with mock.patch.object(groups, "_ZERO_PARAM_INTRA_PARALLEL_GROUP", None):
        torch.testing.assert_close(found, Job(False, PREFETCH).run(program)[0])


needs_right_scales = pytest.mark.skipif(
    not hasattr(partition_parameters, "_quantize_nontrainable_partition"),
    reason="this release takes a frozen secondary shard's scales from uninitialized memory",
)


@pytest.mark.slow
@pytest.mark.parametrize(
    "option", ["zero_quantized_weights", pytest.param("zero_quantized_nontrainable_weights", marks=needs_right_scales)]
)
@on_nodes
def test_quantized_weights_keep_deepspeeds_hpz(option):
    assert_quantized_like_stock({**HPZ, option: True})


@pytest.mark.slow
@ranks.on_ranks(size=4, fresh=True, timeout=1500)  # This compiles DeepSpeed's ops, and needs libaio.
def test_optimizer_states_on_nvme(tmp_path):
    """With the parameters there too, stock crashes while it makes its secondary shards."""

    def program(job):
        model = nn.Sequential(nn.Linear(1024, 1024), nn.Linear(1024, 1024), nn.Linear(1024, 1024))
        engine = job.engine(model, lambda model: torch.optim.Adam(model.parameters(), lr=1e-4, eps=1e-3))
        job.train(engine, loss=lambda step: engine(job.batch(step, 3, 1024)).pow(2).mean())
        with torch.no_grad():
            return engine(job.batch(0, 3, 1024))

    assert_like_plain(
        program, {**HPZ, **on_nvme(tmp_path), "offload_param": {"device": "cpu"}}, aio={"block_size": 2**16}
    )


@pytest.mark.skipif(ranks.gpu_count() > 0, reason="the fake GPU needs DS_ACCELERATOR=cpu")
@pytest.mark.parametrize(
    ("setting", "pattern"),
    [
        ("fp32", "two_streams_in_turn"),
        *slow(("fp32", "side_tower"), ("fp32", "side_layer"), ("fp32", "editing"), ("fp32", "failing")),
        *slow(("bf16", "siamese"), ("bf16", "side_tower"), ("offload", "skipping"), ("offload", "side_tower")),
        *slow(("keep_all", "side_tower"), ("tiny_bucket", "reentrant"), ("uneven", "by_rank")),
        *slow(("fp32", "frozen_side_tower"), ("offload", "frozen_side_tower")),
    ],
)
@on_nodes
def test_nothing_is_unordered(setting, pattern):
    frozen = mock.patch.dict(stream_patterns.PATTERNS, frozen_side_tower=(stream_patterns.side_tower, "off", True))
    with frozen, mock.patch.dict(stream_patterns.ZERO, HPZ), between_nodes() as counts:
        reports = stream_patterns.unordered_accesses(setting, pattern)
    assert counts["gathered"] and not reports, reports


@pytest.mark.skipif(ranks.gpu_count() > 0, reason="the fake GPU needs DS_ACCELERATOR=cpu")
@on_nodes
def test_the_host_waits_for_no_reduction_while_backward_runs():
    from tests.support.fake_gpu.streams import HOST

    def note_waits(_):
        waited.extend(is_after(HOST, launch) for launch in launches if launch.stream.name == "reduce")

    waited = []
    with launches_of({**SETTINGS["prefetch"], "overlap_comm": True, "reduce_bucket_size": 100}) as (engine, launches):
        take_steps(engine, SETTLED)
        launches.clear()
        a, b = batch(1)
        a.requires_grad_().register_hook(note_waits)
        engine.backward(engine(a, b))
    assert waited and not any(waited)
