"""With uneven ranks, the program's own collectives work wherever they do under plain data parallelism."""

import threading
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed import all_reduce  # It is imported by name, before any engine exists.
from torch.distributed.nn import functional

import zero3_ckpt
from tests.support.jobs import PREFETCH, Job, assert_like_plain, stack, weights
from tests.support.paths import Paths, contrastive_loss, mean_over_ranks, own_path, trained
from tests.support.ranks import on_ranks
from tests.support.training import uneven_ranks


def inside_forward_and_backward(job):
    def loss(engine, step):
        return engine(job.batch(step), *own_path(step), mean_over_ranks, *own_path(step + 1)).pow(2).mean()

    return trained(job, loss)


def asynchronous_at_different_points(job):
    def loss(engine, step):
        scale, started = job.batch(step, 1).abs(), []
        path = own_path(step)
        path.insert(dist.get_rank() * len(path), lambda x: started.append(all_reduce(scale, async_op=True)) or x)
        output = engine(job.batch(step), *path)
        started[0].wait()
        return (scale * output).pow(2).mean()

    return trained(job, loss)


def after_unequal_evaluation(job):
    engine, totals = job.engine(Paths()), [None] * dist.get_world_size()
    with torch.no_grad():
        total = sum(engine(job.batch(index), 0, 1).sum().item() for index in range(3 * dist.get_rank()))
    dist.all_gather_object(totals, total)
    return {"totals": torch.tensor(totals)}


def on_a_background_thread(job):
    group, engine, total = dist.new_group(backend="gloo"), job.engine(Paths()), torch.ones(1)
    thread = threading.Thread(target=all_reduce, args=(total,), kwargs={"group": group})
    thread.start()
    job.train(engine, 2, lambda step: engine(job.batch(step), *own_path(step)).pow(2).mean())
    thread.join()
    return {"total": total, **weights(engine)}


def around_an_engines_end(job):
    engine = job.engine(Paths())
    if dist.get_rank() == 0 and not job.is_plain:
        job.engines.pop().destroy()
    all_reduce(total := job.batch(0))
    del engine
    return {"total": total}


@pytest.mark.core
@pytest.mark.parametrize(
    "program",
    [
        contrastive_loss,
        inside_forward_and_backward,
        asynchronous_at_different_points,
        after_unequal_evaluation,
        on_a_background_thread,
        around_an_engines_end,
    ],
)
@on_ranks
@uneven_ranks()
def test_they_give_plain_pytorchs_results(program):
    assert_like_plain(program, PREFETCH)
    dist.barrier()
    assert not hasattr(vars(dist.ProcessGroup)["allreduce"], "__wrapped__")


@on_ranks(size=3, fresh=True)
@uneven_ranks()
def test_subgroups():
    members = [(0, 1), (1, 2)]
    groups = [dist.new_group(list(group)) for group in members]

    def mix(x):
        for ranks_in_group, group in zip(members, groups, strict=True):
            if dist.get_rank() in ranks_in_group:
                x = x + 0.5 * functional.all_reduce(x, group=group)
        return x

    def loss(job):
        return lambda engine, step: engine(job.batch(step), *own_path(step), mix, *own_path(step + 1)).tanh().mean()

    assert_like_plain(lambda job: trained(job, loss(job)), PREFETCH)


@on_ranks
@uneven_ranks()
def test_generation_with_synced_gpus_and_one_image():
    from examples.mixed_batches import make_batch, small_llava

    def program(job):
        model = job.engine(small_llava().requires_grad_(False).eval()).module
        inputs = make_batch(dist.get_rank() == 0, job.batch(0).device)
        del inputs["labels"]
        return {"text": model.generate(**inputs, max_new_tokens=3, do_sample=False, synced_gpus=True)}

    assert_like_plain(program, PREFETCH)


@pytest.mark.core
@on_ranks(fresh=True)
@uneven_ranks()
def test_a_collective_that_only_one_rank_issues_is_an_error_on_all():
    def program(job):
        engine = job.engine(Paths())
        path = [0, mean_over_ranks] if dist.get_rank() else [0]
        with pytest.raises(zero3_ckpt.RankMismatchError, match="(?s)rank 0 is about to .*rank 1 .*own allreduce"):
            job.train(engine, 1, lambda step: engine(job.batch(step), *path).mean())
        dist.barrier()

    Job().run(program)


@on_ranks(fresh=True, timeout=40)
@uneven_ranks()
def test_a_group_with_an_inference_server_is_not_taken_for_one_of_the_jobs_ranks(tmp_path):
    def join(rank):
        return dist.ProcessGroupGloo(dist.FileStore(str(tmp_path / "store"), 2), rank, 2)

    def serve():
        join(1).broadcast(received, 0).wait()

    def program(job):
        job.train(engine := job.engine(stack()), 1)
        if dist.get_rank() == 0:
            (server := threading.Thread(target=serve)).start()
            store, backend = dist.FileStore(str(tmp_path / "store"), 2), join(0)
            group = dist.ProcessGroup(store, 0, 2)
            group._register_backend(torch.device("cpu"), dist.ProcessGroup.BackendType.GLOO, backend)
            group._set_group_name("weights")
            # RL libraries enter such a group into torch's tables, under its own numbers.
            tables = dist.distributed_c10d._world
            with (
                mock.patch.dict(tables.pg_map, {group: ("gloo", store)}),
                mock.patch.dict(tables.pg_group_ranks, {group: {0: 0, 1: 1}}),
            ):
                dist.broadcast(torch.ones(1), 0, group)
            server.join()
            assert received == 1
        job.train(engine, 1)

    received = torch.zeros(1)
    Job().run(program)
