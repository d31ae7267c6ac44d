"""Runs test bodies on a pool of real ranks, which is reused until a test fails or the ranks have grown large."""

import faulthandler
import functools
import gc
import importlib
import itertools
import logging
import multiprocessing
import multiprocessing.connection
import multiprocessing.forkserver
import os
import signal
import socket
import tempfile
import time
import traceback
from pathlib import Path

import psutil
import pytest
import torch
from packaging.version import Version

from tests.support import second_device

ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "TORCHINDUCTOR_COMPILE_THREADS": "1",  # A pool of compile workers would not survive the fork of a rank.
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "MASTER_ADDR": "127.0.0.1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",  # Importing bitsandbytes would otherwise ask the hub for a kernel.
}
SELF_CHECK = "ZERO3_CKPT_SELF_CHECK"
TIMEOUT = 240
MOST_RESIDENT_BYTES = 2**30  # A CPU rank grows with each test, and several pools are alive at once.
# As a pool's size, this makes one process play rank 0 of 8. Its bytes are exact, since no other thread frees any.
SIMULATED = 0
_pools = {}


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def gpu_count():
    """Under --second-device, that device counts as one GPU which the ranks share."""
    if Pool.second_device:
        return 1
    return _real_gpu_count()


def _real_gpu_count():
    return 0 if os.environ.get("DS_ACCELERATOR") == "cpu" else torch.cuda.device_count()


def complete_the_cpu_accelerator(deepspeed):
    """What stock DeepSpeed, in some release or all of them, can do on GPUs only."""
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # plain gloo needs no compiler
    accelerator = type(deepspeed.get_accelerator())
    accelerator.is_fp16_supported = lambda self: True
    accelerator.current_device = lambda self: "cpu"
    accelerator.Stream = lambda self, **_: None
    if release() <= (0, 19, 5):
        _gather_lists_one_at_a_time(deepspeed)


def release():
    import deepspeed

    return Version(deepspeed.__version__).release


def _gather_lists_one_at_a_time(deepspeed):
    """Older releases wait only for the last gather of a list. That is enough on NCCL, and a race on gloo."""
    gather = deepspeed.zero.Init._allgather_params_coalesced

    def one_at_a_time(self, parameters, *args, **kwargs):
        for parameter in parameters:
            gather(self, [parameter], *args, **kwargs)

    deepspeed.zero.Init._allgather_params_coalesced = one_at_a_time


def join(rank, size, backend, on_second_device=False):
    """Gives this process its device, which ranks may share, and starts the process group."""
    import deepspeed

    accelerator = deepspeed.get_accelerator()
    os.environ["LOCAL_RANK"] = str(rank % accelerator.device_count())
    if backend == "nccl" and gpu_count() < size:
        # NCCL refuses two ranks on one GPU, unless it takes them for two hosts.
        os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_NET="Socket")
    if accelerator.device_name() == "cpu":
        complete_the_cpu_accelerator(deepspeed)
    elif on_second_device and release() <= (0, 19, 5):
        _gather_lists_one_at_a_time(deepspeed)
    # TF32 would round a GPU's products too coarsely for the comparison with plain PyTorch.
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    accelerator.set_device(int(os.environ["LOCAL_RANK"]))
    logging.getLogger("DeepSpeed").setLevel(logging.ERROR)
    if size == SIMULATED:
        from torch.testing._internal.distributed.fake_pg import FakeStore

        os.environ["WORLD_SIZE"] = "8"
        torch.distributed.init_process_group("fake", rank=0, world_size=8, store=FakeStore())
    deepspeed.init_distributed(backend)


def _serve(rank, size, port, pipe, stack_file, backend, on_second_device):
    os.environ.update(MASTER_PORT=str(port), WORLD_SIZE=str(size), RANK=str(rank), LOCAL_SIZE=str(size or 8))
    # gloo's threads spin when one preempts another that holds a lock. This policy makes its collectives much quicker.
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    faulthandler.register(signal.SIGUSR1, os.open(stack_file, os.O_WRONLY | os.O_CREAT))
    if on_second_device:
        os.environ["DS_ACCELERATOR"] = "cpu"  # Importing DeepSpeed must not start a real GPU.
        second_device.install()
    import zero3_ckpt

    join(rank, size, backend, on_second_device)
    while True:
        module, name, args, kwargs, os.environ[SELF_CHECK] = pipe.recv()
        try:
            function = getattr(importlib.import_module(module), name)
            gc.freeze()  # DeepSpeed calls gc.collect() often
            zero3_ckpt.install()
            result = getattr(function, "body", function)(*args, **kwargs)
            _save_coverage()
            pipe.send((None, result))
        except BaseException:
            pipe.send((traceback.format_exc(), None))


def _save_coverage():
    """Ranks end by being killed, so coverage.py cannot save their data at exit."""
    if "COVERAGE_PROCESS_CONFIG" in os.environ:
        import coverage

        coverage.Coverage.current().save()


def start_fork_server():
    """Starts the process that ranks are forked from, unless it runs already. Its imports go on in the background."""
    # Importing DeepSpeed may start CUDA, which does not survive a fork.
    multiprocessing.set_forkserver_preload(["torch"] if _real_gpu_count() else ["deepspeed", "tests.support.preload"])
    multiprocessing.forkserver.ensure_running()


def backend_for(size):
    if not _real_gpu_count() or Pool.second_device:
        return "gloo"
    return Pool.backend or ("nccl" if gpu_count() >= size else "gloo")


class Pool:
    timeout = TIMEOUT
    backend = None  # By default this is NCCL if each rank has a GPU of its own, and else gloo.
    second_device = False  # Whether every pool runs on the second device.

    def __init__(self, size, on_second_device=False):
        backend = "gloo" if on_second_device else backend_for(size)
        start_fork_server()
        context = multiprocessing.get_context("forkserver")
        self.folder = tempfile.TemporaryDirectory()
        self.pipes, self.processes = [], []
        port = free_port()
        for rank in range(size or 1):
            ours, theirs = context.Pipe()
            arguments = (rank, size, port, theirs, self.stack_file(rank), backend, on_second_device)
            process = context.Process(target=_serve, args=arguments)
            process.start()
            theirs.close()
            self.pipes.append(ours)
            self.processes.append(process)

    def stack_file(self, rank):
        return Path(self.folder.name, f"stack{rank}")

    def run(self, function, args, kwargs, timeout):
        codes = [process.exitcode for process in self.processes]
        assert set(codes) == {None}, f"a rank has ended since its last test: the exit codes are {codes}"
        for pipe in self.pipes:
            pipe.send((function.__module__, function.__name__, args, kwargs, os.environ.get(SELF_CHECK, "")))
        results, deadline = {}, time.monotonic() + timeout
        while waiting := [pipe for pipe in self.pipes if pipe not in results]:
            ready = multiprocessing.connection.wait(waiting, max(0, deadline - time.monotonic()))
            if not ready:
                raise TimeoutError(f"no answer in {timeout} s\n{self.stacks()}")
            for pipe in ready:
                error, results[pipe] = pipe.recv()
                if error:
                    raise AssertionError(f"rank {self.pipes.index(pipe)} failed:\n{error}")
        return [results[pipe] for pipe in self.pipes]

    def has_grown_too_large(self):
        largest = max(psutil.Process(process.pid).memory_info().rss for process in self.processes)
        return largest > MOST_RESIDENT_BYTES and not _real_gpu_count()

    def stacks(self):
        for process in self.processes:
            os.kill(process.pid, signal.SIGUSR1)
        time.sleep(1)
        return "\n".join(f"rank {rank}:\n{self.stack_file(rank).read_text()}" for rank in range(len(self.processes)))

    def close(self):
        for process in self.processes:
            process.kill()
            process.join()
        self.folder.cleanup()


def run(function, *args, size=2, fresh=False, on_second_device=False, timeout=None, **kwargs):
    """Calls a module-level function on each rank, with the patch installed.

    `fresh` spends a pool on it. `on_second_device` runs it on that device even without --second-device.
    """
    if on_second_device and not second_device.IS_AVAILABLE:
        pytest.skip(second_device.UNAVAILABLE)
    kind = (size, on_second_device or Pool.second_device)
    pool = Pool(*kind) if fresh or kind not in _pools else _pools.pop(kind)
    try:
        results = pool.run(function, args, kwargs, timeout or Pool.timeout)
    except BaseException:
        pool.close()
        raise
    if fresh or pool.has_grown_too_large():
        pool.close()
    else:
        _pools[kind] = pool
    return results


def on_ranks(test=None, **options):
    """Makes a test's whole body run on each rank."""
    if test is None:
        return functools.partial(on_ranks, **options)

    @functools.wraps(test)
    def launch(**kwargs):
        run(test, **options, **kwargs)

    launch.body = test
    return launch


def slow(*values):
    """Test parameters that run only with --all."""
    return [pytest.param(*value if isinstance(value, tuple) else [value], marks=pytest.mark.slow) for value in values]


def spread(*axes):
    """Every combination of these test parameters. A third or a half run by default, and those include each value."""
    # A value of the longest axis meets only this many different sums of the other axes' indices.
    sums = 1 + sum(sorted(len(axis) - 1 for axis in axes)[:-1])
    period = min(3, sums)
    places = itertools.product(*(range(len(axis)) for axis in axes))
    return [
        pytest.param(*values, marks=[] if sum(place) % period == 0 else [pytest.mark.slow])
        for place, values in zip(places, itertools.product(*axes), strict=True)
    ]


def close_pools():
    while _pools:
        _pools.popitem()[1].close()
