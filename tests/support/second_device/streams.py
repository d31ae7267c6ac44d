"""The second device's streams and events. They keep track of which streams have a collective ahead of them."""

import contextlib
import itertools
import sys
import threading
import types
from collections import defaultdict
from pathlib import Path

import torch

import zero3_ckpt
from tests.support.second_device.tensors import NAME

POOL_SIZE = 32
_PACKAGE = Path(zero3_ckpt.__file__).parent
_PLUMBING = (Path(torch.__file__).parent, Path(__file__).parent)
_local = threading.local()
_turns = defaultdict(lambda: itertools.cycle(range(POOL_SIZE)))
_serial = itertools.count(1)
# A collective has a serial number. These are the latest that each stream waits for, and that the host has seen finish.
_waits_for = defaultdict(int)
_finished = 0


class Stream(torch.Stream):
    """As with CUDA, each priority has a pool of streams, which are handed out in turn."""

    def __new__(cls, device=None, priority=0, is_default=False):
        stream_id = 0 if is_default else 1 + POOL_SIZE * -priority + next(_turns[priority])
        device_type = int(torch._C._autograd.DeviceType.PrivateUse1)
        return super().__new__(cls, stream_id=stream_id, device_index=0, device_type=device_type)

    def __init__(self, *args, **kwargs):
        pass

    def wait_stream(self, stream):
        assert isinstance(stream, Stream), stream
        self.wait_event(Event().record(stream))

    def wait_event(self, event):
        assert isinstance(event, Event), event
        _waits_for[self.stream_id] = max(_waits_for[self.stream_id], event.collective)

    def synchronize(self):
        Event().record(self).synchronize()


class Event:
    def __init__(self, **options):
        self.collective = 0

    def record(self, stream=None):
        self.collective = _waits_for[(stream or current_stream()).stream_id]
        return self

    def wait(self, stream=None):
        (stream or current_stream()).wait_event(self)

    def synchronize(self):
        global _finished
        _finished = max(_finished, self.collective)

    def query(self):
        return True

    def elapsed_time(self, other):
        return 1.0


def current_stream(index=None):
    return getattr(_local, "current", None) or Stream(is_default=True)


def collective_launched():
    _waits_for[current_stream().stream_id] = next(_serial)


def synchronize(index=None):
    global _finished
    _finished = max(_waits_for.values(), default=0)


def copy_to_host():
    """Behind an NCCL kernel, a blocking copy can stop the other threads' CUDA calls. The patch must make none there."""
    if _waits_for[current_stream().stream_id] > _finished:
        frame = sys._getframe()
        while any(map(Path(frame.f_code.co_filename).is_relative_to, _PLUMBING)):
            if "_object" in frame.f_code.co_name:
                return  # torch's collectives of objects read their own results, when every rank is in them.
            frame = frame.f_back
        caller = Path(frame.f_code.co_filename)
        # These files run the user's own operators, and the user's optimizer in a step that all ranks have begun.
        if caller.is_relative_to(_PACKAGE) and caller.name not in ("guard.py", "views.py", "process.py", "methods.py"):
            raise RuntimeError(f"{caller}:{frame.f_lineno} copies to the host behind a collective")
    current_stream().synchronize()


def backend_module():
    """What `torch.cuda` is to CUDA. The device shares the host's random numbers."""

    @contextlib.contextmanager
    def stream(new):
        before = current_stream()
        _local.current = new or before
        try:
            yield
        finally:
            _local.current = before

    module = types.ModuleType(f"torch.{NAME}")
    vars(module).update(
        Stream=Stream, Event=Event, stream=stream, current_stream=current_stream, synchronize=synchronize,
        default_stream=lambda *_: Stream(is_default=True), is_available=lambda: True, is_initialized=lambda: True,
        _is_in_bad_fork=lambda: False, device_count=lambda: 1, current_device=lambda: 0, set_device=lambda _: None,
        device=lambda _: contextlib.nullcontext(), manual_seed_all=lambda _: None,
        get_rng_state=lambda *_: torch.get_rng_state(), set_rng_state=lambda state, *_: torch.set_rng_state(state),
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
    )  # fmt: skip
    return module
