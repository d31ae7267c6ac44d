"""One rank of a job that starts or ends in some way. Usage: life_job.py SCENARIO [ARGUMENT]"""

import atexit
import contextlib
import gc
import multiprocessing
import os
import subprocess
import sys
import threading
import time
from datetime import timedelta
from sys import exit  # noqa: F401
from unittest import mock

import deepspeed
import psutil
import torch
import torch.distributed as dist
from torch.distributed import destroy_process_group  # It is imported by name, before any engine exists.

import zero3_ckpt.patch  # noqa: F401
from tests.support import ranks
from tests.support.jobs import ROOMY, Job, stack, weights
from zero3_ckpt._channel.shards import ShardServer

RANK = int(os.environ["RANK"])
KEPT = []  # These live until the process ends, as the globals of a script do.


def trained():
    ranks.join(RANK, 2, "gloo")
    job = Job()
    engine = job.engine(stack())
    job.train(engine, 1)
    return job, engine


def fails(statement):
    trained()
    time.sleep(600) if RANK == 0 else exec(statement)


def slow_to_destroy(wait):
    """This stands for NCCL's part of `destroy_process_group`, which waits for the node's other ranks."""
    if hasattr(dist.ProcessGroup, "shutdown"):
        return mock.patch.object(dist.ProcessGroup, "shutdown", lambda _: wait())
    return mock.patch.object(dist.distributed_c10d, "is_nccl_available", wait)  # Its `_shutdown_backend` calls this.


def destroys_alone():
    def wait_for_the_other():
        while psutil.pid_exists(processes[1]) and psutil.Process(processes[1]).status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.1)

    _, engine = trained()
    dist.all_gather_object(processes := [None, None], os.getpid())
    KEPT.append(engine)
    if RANK == 0:
        with slow_to_destroy(wait_for_the_other):
            dist.destroy_process_group()
        print("is right: True")


def saves_after_a_slow_destruction():
    _, engine = trained()
    KEPT.append(engine)
    expected = weights(engine)["0.0.0.weight"]
    delays = iter([5 if RANK == 0 else 0])
    with slow_to_destroy(lambda: time.sleep(next(delays, 0))):
        dist.destroy_process_group()
    if RANK == 0:
        print("is right:", torch.equal(engine.module[0][0].weight, expected))


def leaves_a_worker_behind():
    KEPT.append(trained())
    if RANK == 0:
        if os.fork() == 0:
            os.closerange(1, 3)  # The test waits for the end of the output.
            time.sleep(600)
        print("is right: True", flush=True)
        os._exit(0)


def saves_beside_a_stuck_rank(folder):
    dist.init_process_group("gloo", rank=RANK, world_size=2, timeout=timedelta(seconds=15))
    _, engine = trained()
    engine.save_checkpoint(folder) if RANK == 1 else time.sleep(600)


def repeats_a_batch_alone():
    ranks.join(RANK, 2, "gloo")
    job = Job(False, ROOMY)
    job.train(engine := job.engine(stack()), 3)
    loss = engine(job.batch(3)).sum()
    if RANK == 1:
        loss.register_hook(lambda _: 1 / 0)
        with contextlib.suppress(ZeroDivisionError):
            engine.backward(loss)
        loss = engine(job.batch(3)).sum()
    engine.backward(loss)


def saves_what_it_has_kept():
    ranks.join(RANK, 2, "gloo")
    job = Job(False, ROOMY)
    job.train(engine := job.engine(stack()), 2)
    with torch.no_grad():
        engine(job.batch(0))
    expected = weights(engine)["0.0.0.weight"]
    if RANK == 1:
        os._exit(0)
    print("is right:", torch.equal(engine.module[0][0].weight, expected))


def ends_with_an_asynchronous_save(folder):
    os.environ.update(CROSS_SIZE="1", CROSS_RANK="0")
    ranks.join(RANK, 2, "gloo")
    job = Job(checkpoint={"writer": {"type": "python", "decoupled": True}})
    job.train(engine := job.engine(stack()), 1)
    engine.save_checkpoint(folder, "last")
    print("is right: True")


def has_a_long_timeout():
    dist.init_process_group("gloo", rank=RANK, world_size=2, timeout=timedelta(hours=3))
    group = trained()[1].optimizer.dp_process_group
    backend = group._get_backend(torch.device("cpu"))
    print("is right:", getattr(backend, "wrapped_pg", backend).options._timeout == timedelta(hours=3))


def fails_and_destroys_at_exit(statement):
    os.environ["ZERO3_CKPT_UNEVEN_RANKS"] = "1"
    atexit.register(destroy_process_group)  # Lightning does this.
    fails(statement)


def reads_on_a_daemon_thread():
    """The program ends while the read is under way. A thread that is inside torch after that aborts the process."""

    def answer_late(server, parameter):
        has_been_asked.set()
        time.sleep(1)
        return answer(server, parameter)

    def monitor():
        values = weight.detach().clone()
        while True:
            values.norm()

    has_been_asked, answer = threading.Event(), ShardServer._on_host
    ShardServer._on_host = answer_late
    weight = trained()[1].module[0][0].weight
    if RANK == 0:
        threading.Thread(target=monitor, daemon=True).start()
    print("is right:", has_been_asked.wait(60))


def fails_in_a_child(statement):
    child = multiprocessing.get_context("fork").Process(target=fails, args=(statement,))
    child.start()
    child.join()
    sys.exit(child.exitcode)


def saves_last_in_a_retry():
    try:
        raise MemoryError("the first attempt")
    except MemoryError:
        child = multiprocessing.get_context("fork").Process(target=saves_last, args=("pass",))
        child.start()
    child.join()
    sys.exit(child.exitcode)


def joins_the_other_rank():
    """Rank 0 starts rank 1 itself, so the process that was started as rank 1 has nothing to do."""

    def be_rank_one():
        global RANK
        RANK, os.environ["RANK"] = 1, "1"
        trained()

    if RANK == 0:
        child = multiprocessing.get_context("fork").Process(target=be_rank_one)
        child.start()
        _, engine = trained()
        subprocess.run(["sleep", "3"], check=True)  # This child is no rank.
        has_read = bool(engine.module[1][0].weight.any())
        child.join()
        print("is right:", has_read and child.exitcode == 0)


def stops_its_workers_in_turn():
    """The process that was started as rank 0 is the driver of both ranks."""

    def work(rank, orders):
        global RANK
        RANK, os.environ["RANK"] = rank, str(rank)
        KEPT.append(trained())
        orders.recv()

    if RANK == 0:
        context = multiprocessing.get_context("fork")
        pipes = [context.Pipe(), context.Pipe()]
        workers = [context.Process(target=work, args=(rank, theirs)) for rank, (_, theirs) in enumerate(pipes)]
        for worker in workers:
            worker.start()
        for worker, (ours, _) in zip(workers, pipes, strict=True):
            ours.send("stop")
            worker.join()
        print("is right:", [worker.exitcode for worker in workers] == [0, 0])


def destroys_its_group_while_the_other_waits():
    KEPT.append(trained())
    if RANK == 0:
        with contextlib.suppress(RuntimeError):
            dist.all_reduce(torch.ones(1), async_op=True).wait()
        print("is right: True")
    destroy_process_group()


def saves_last(statement):
    _, engine = trained()
    expected = weights(engine)["0.1.0.weight"]
    if RANK == 1:
        with contextlib.suppress(SystemExit):
            sys.exit("this is caught")
        exec(statement)
    else:
        time.sleep(2)
        print("is right:", torch.equal(engine.module[1][0].weight, expected))


def saves_last_on_a_thread_of_a_child():
    def program():
        _, engine = trained()
        weight = engine.module[1][0].weight
        if RANK == 0:
            threading.Timer(1, lambda: print("is right:", weight.detach().clone().shape == weight.shape)).start()

    child = multiprocessing.get_context("fork").Process(target=program)
    child.start()
    child.join()


def validates_last():
    job, engine = trained()
    if RANK == 0:
        time.sleep(1)
        with torch.no_grad():
            print("is right:", torch.equal(engine.module(job.batch(0)), engine.module(job.batch(0))))
    destroy_process_group()


def sweeps():
    resources = []
    for trial in range(3):
        time.sleep(0.5 + (RANK + trial) % 2)
        dist.init_process_group("gloo")
        _, engine = trained()
        engine.module[0][0].weight.data.mul_(0.5)
        engine.module[RANK][0].weight.norm()
        dist.barrier()
        engine.destroy()
        del _, engine
        destroy_process_group()
        deepspeed.comm.comm.cdb = deepspeed.utils.groups._WORLD_GROUP = None
        gc.collect()
        gc.collect()
        resources.append((psutil.Process().num_threads(), psutil.Process().num_fds()))
    print("is right:", all(last <= first for first, last in zip(resources[0], resources[-1], strict=True)), resources)


def restarts(attempt):
    """The launcher's store outlives an attempt. In the first, rank 1 dies before it has made an engine."""
    store = dist.TCPStore("127.0.0.1", int(os.environ["STORE_PORT"]))
    dist.init_process_group("gloo", store=dist.PrefixStore(attempt, store), rank=RANK, world_size=2)
    if attempt == "first" and RANK == 1:
        construct = deepspeed.DeepSpeedEngine._configure_checkpointing
        deepspeed.DeepSpeedEngine._configure_checkpointing = lambda *args: (construct(*args), os._exit(1))
    _, engine = trained()
    engine.module[0][0].weight.data.zero_()
    print("is right:", not weights(engine)["0.0.0.weight"].any())


if __name__ == "__main__":  # The process of an asynchronous writer imports this file too.
    globals()[sys.argv[1]](*sys.argv[2:])
