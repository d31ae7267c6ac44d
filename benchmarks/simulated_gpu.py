"""Stands in for one H100 of many, so that an engine's real code can be timed and weighed at real size on a CPU.

Large operators do not run. They return untouched memory of the right shape, and add their time to a stream's clock.
The host's clock advances by a fixed amount for each bytecode, so the figures are the same on any machine.
"""

import contextlib
import functools
import os
import sys
import weakref
from typing import NamedTuple

import deepspeed
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

# These are the assumed rates, in seconds, bytes and floating-point operations. docs/benchmarks.md repeats them.
MATMUL_RATE, ATTENTION_RATE, MEMORY_RATE = 650e12, 400e12, 2.8e12
PER_BYTECODE, PER_VIEW, PER_LAUNCH, PER_EVENT, PER_COLLECTIVE = 20e-9, 1.5e-6, 7e-6, 3e-6, 30e-6
_MOST_ELEMENTS_COMPUTED = 2**14  # Small operators do run, because code branches on positions and counters.


class Network(NamedTuple):
    ranks: int
    bandwidth: float
    latency: float


NETWORKS = {
    "nvlink-8": Network(8, 300e9, 30e-6),
    "infiniband-64": Network(64, 100e9, 200e-6),
    "infiniband-512": Network(512, 100e9, 600e-6),
    "pcie-8": Network(8, 15e9, 50e-6),
}


class Host:
    """The clock of the process that launches the kernels. Its two methods are functions for `sys.settrace`."""

    now = 0.0

    @staticmethod
    def follow(frame, event, argument):
        if frame.f_code.co_filename == __file__:
            return None  # The simulator's own Python is no work of the engine's.
        frame.f_trace_lines = False
        frame.f_trace_opcodes = True
        return Host.tick

    @staticmethod
    def tick(frame, event, argument) -> None:
        if event == "opcode":
            Host.now += PER_BYTECODE


def takes(seconds: float):
    """The host pays this much for the function, and nothing for the simulator's own Python."""

    def decorate(function):
        @functools.wraps(function)
        def charged(*args, **kwargs):
            ticking = sys.gettrace()
            sys.settrace(None)
            Host.now += seconds if ticking else 0
            try:
                return function(*args, **kwargs)
            finally:
                sys.settrace(ticking)

        return charged

    return decorate


class Stream:
    every: list["Stream"] = []
    current: "Stream"

    def __init__(self, *_, **__) -> None:
        self.idle_at = 0.0
        Stream.every.append(self)

    def enqueue(self, seconds: float) -> None:
        self.idle_at = max(self.idle_at, Host.now) + seconds

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    @takes(PER_EVENT)
    def wait_event(self, event) -> None:
        self.idle_at = max(self.idle_at, event.reached_at)

    def wait_stream(self, stream) -> None:
        self.wait_event(stream.record_event())

    def synchronize(self) -> None:
        Host.now = max(Host.now, self.idle_at)


Stream.current = DEFAULT = Stream()
NETWORK = Stream()  # NCCL runs one communicator's collectives in turn.


class Event:
    reached_at = 0.0

    def __init__(self, **_) -> None:
        pass

    @takes(PER_EVENT)
    def record(self, stream=None) -> None:
        self.reached_at = max(Host.now, (stream or Stream.current).idle_at)

    def wait(self, stream=None) -> None:
        (stream or Stream.current).wait_event(self)

    def query(self) -> bool:
        return self.reached_at <= Host.now

    def synchronize(self) -> None:
        Host.now = max(Host.now, self.reached_at)


@contextlib.contextmanager
def using(stream):
    before, Stream.current = Stream.current, stream or Stream.current
    try:
        yield
    finally:
        Stream.current = before


def synchronize(*_) -> None:
    Host.now = max(Host.now, *(stream.idle_at for stream in Stream.every))


class Memory:
    """A freed buffer counts until every stream that record_stream() named has caught up."""

    in_use = peak = 0
    sizes: dict[int, int] = {}
    readers: dict[int, set[Stream]] = {}
    held_back: list[tuple[float, int]] = []

    @classmethod
    def note(cls, storage) -> None:
        key = storage._cdata
        if key not in cls.sizes:
            weakref.finalize(storage, lambda: (cls.release(key), cls.sizes.pop(key))).atexit = False
        elif cls.sizes[key] == storage.nbytes():
            return
        cls.release(key)
        cls.sizes[key] = storage.nbytes()
        cls.in_use += storage.nbytes()
        cls.held_back = [entry for entry in cls.held_back if entry[0] > Host.now]
        cls.peak = max(cls.peak, cls.in_use + sum(size for _, size in cls.held_back))

    @classmethod
    def release(cls, key: int) -> None:
        cls.in_use -= (size := cls.sizes.get(key, 0))
        if readers := cls.readers.pop(key, None):
            cls.held_back.append((max(stream.idle_at for stream in readers), size))


def _tensors(tree) -> list[torch.Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _like(device: str, tree):
    def blank(tensor):
        new = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)
        return new.zero_() if device == "cpu" and new.numel() <= _MOST_ELEMENTS_COMPUTED else new

    return pytree.tree_map_only(torch.Tensor, blank, tree)


def _kernel_seconds(operator, args, kwargs, result) -> float:
    name = operator.overloadpacket.__name__
    reads = [] if name == "embedding" or name.startswith("new_") or name.endswith("_like") else _tensors((args, kwargs))
    moved = sum({id(tensor): tensor.nbytes for tensor in reads + _tensors(result)}.values()) / MEMORY_RATE
    if "attention" in name:
        given = dict(zip((argument.name for argument in operator._schema.arguments), args, strict=False))
        products = given["query"].numel() * given["key"].shape[-2] / (2 if given.get("is_causal") else 1)
        return max(moved, products * (10 if "backward" in name else 4) / ATTENTION_RATE)
    count = flop_registry.get(operator.overloadpacket)
    return max(moved, count(*args, **kwargs, out_val=result) / MATMUL_RATE if count else 0)


class Operators(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # The wrapper that torch would add is no work of the engine's.

    @takes(PER_VIEW)
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        kwargs, name, inputs = kwargs or {}, operator.overloadpacket.__name__, _tensors((args, kwargs))
        is_abstract = (
            torch._guards.active_fake_mode() or any(t.is_meta for t in inputs) or "meta" in str(kwargs.get("device"))
        )
        if is_abstract or operator.is_view or name in ("_unsafe_view", "set_") or operator.namespace == "profiler":
            return operator(*args, **kwargs)
        is_small = all(tensor.numel() <= _MOST_ELEMENTS_COMPUTED for tensor in inputs)
        if name in ("_local_scalar_dense", "equal", "nonzero"):
            Stream.current.synchronize()
            return operator(*args, **kwargs) if is_small or name != "equal" else True
        result = self._result(operator, args, kwargs, is_small)
        for tensor in _tensors(result):
            Memory.note(tensor.untyped_storage())
        if "empty" not in name:
            Host.now += PER_LAUNCH - PER_VIEW
            Stream.current.enqueue(2e-6 + _kernel_seconds(operator, args, kwargs, result))
        return result

    @staticmethod
    def _result(operator, args, kwargs, is_small: bool):
        schema = operator._schema
        if schema.is_mutable:
            if is_small:
                return operator(*args, **kwargs)
            return kwargs.get("out", args[0]) if schema.returns else None
        on_meta = {"device": "meta"} if any(argument.name == "device" for argument in schema.arguments) else {}
        shapes = operator(*_like("meta", args), **{**_like("meta", kwargs), **on_meta})
        if is_small and all(tensor.numel() <= _MOST_ELEMENTS_COMPUTED for tensor in _tensors(shapes)):
            return operator(*args, **kwargs)
        return _like("cpu", shapes)


class Transfer(dist.Work):
    def __init__(self, buffers) -> None:
        super().__init__()
        self.buffers, self.end = buffers, NETWORK.record_event()

    def wait(self, timeout=None) -> bool:
        """As in NCCL, the stream waits and the host does not."""
        self.end.wait()
        self.buffers = None
        return True


def _collective(passes: int, network: Network):
    ranks, bandwidth, latency = network

    @takes(PER_COLLECTIVE)
    def start(*args, async_op=False, **kwargs):
        size = max((sum(t.nbytes for t in _tensors(part)) for part in (*args, *kwargs.values())), default=0)
        NETWORK.wait_stream(Stream.current)
        NETWORK.enqueue(latency + passes * size * (1 - 1 / ranks) / bandwidth)
        transfer = Transfer((args, kwargs))
        return transfer if async_op else transfer.wait() and None

    return start


def _all_to_all(network: Network):
    """It lasts until the busiest link is done, which need not be this rank's.

    All ranks hold equal shards, so a peer exchanges with every rank as much as it does with this one.
    """
    ranks, bandwidth, latency = network

    @takes(PER_COLLECTIVE)
    def start(output, input, output_split_sizes, input_split_sizes, group=None, async_op=False):
        largest = max(*output_split_sizes, *input_split_sizes) * input.itemsize
        NETWORK.wait_stream(Stream.current)
        NETWORK.enqueue(latency + largest * (ranks - 1) / bandwidth)
        transfer = Transfer((output, input))
        return transfer if async_op else transfer.wait() and None

    return start


def become_rank_of(network: Network, capacity: int, rank: int = 0) -> None:
    """The device reports this capacity, and never refuses memory."""

    class Accelerator(type(deepspeed.get_accelerator())):
        is_synchronized_device = staticmethod(lambda: False)
        use_host_timers = staticmethod(lambda: True)
        current_device = staticmethod(lambda: "cpu")
        default_stream = staticmethod(lambda *_: DEFAULT)
        memory_allocated = memory_reserved = staticmethod(lambda *_: Memory.in_use)
        max_memory_allocated = staticmethod(lambda *_: Memory.peak)
        total_memory = staticmethod(lambda *_: capacity)
        available_memory = staticmethod(lambda *_: max(0, capacity - Memory.in_use))

    streams = {"Stream": Stream, "Event": Event, "stream": using, "synchronize": synchronize}
    streams["current_stream"] = torch.accelerator.current_stream = lambda *_: Stream.current
    for name, value in streams.items():
        setattr(Accelerator, name, staticmethod(value))
        setattr(torch.cpu, name, value)  # FSDP2 takes them from there.
    deepspeed.accelerator.set_accelerator(Accelerator())

    def record_stream(tensor, stream) -> None:
        Memory.readers.setdefault(tensor.untyped_storage()._cdata, set()).add(stream)

    resize, tolist = torch.UntypedStorage.resize_, torch.Tensor.tolist
    torch.Tensor.record_stream = takes(PER_EVENT)(record_stream)
    torch.Tensor.tolist = lambda tensor: Stream.current.synchronize() or tolist(tensor)
    torch.UntypedStorage.resize_ = takes(PER_VIEW)(lambda storage, size: Memory.note(resize(storage, size)) or storage)
    for name in dir(dist):
        if name.startswith(("all_gather", "reduce_scatter", "all_reduce", "broadcast", "barrier")):
            setattr(dist, name, _collective(2 if name == "all_reduce" else 1, network))
    dist.all_to_all_single = _all_to_all(network)
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(network.ranks))
    dist.init_process_group("fake", rank=rank, world_size=network.ranks, store=FakeStore())


def measure(step) -> tuple[float, int]:
    """The step's seconds, and its peak in bytes. That includes shards, and weights that are kept between steps."""
    synchronize()
    started = Host.now
    Memory.peak = Memory.in_use
    sys.settrace(Host.follow)
    try:
        step()
    finally:
        sys.settrace(None)
    synchronize()
    return Host.now - started, Memory.peak
