"""The second device's streams and events, which only keep track of which stream is current."""

import contextlib
import threading
import types

import torch

from tests.support.second_device.tensors import NAME


class Stream(torch.Stream):
    _made = 0
    _local = threading.local()

    def __new__(cls, *args, **kwargs):
        Stream._made += 1
        return super().__new__(cls, stream_id=Stream._made - 1, device_index=0, device_type=_device_type())

    def __init__(self, *args, **kwargs):
        pass

    def wait_stream(self, stream):
        assert isinstance(stream, Stream), stream

    def wait_event(self, event):
        assert isinstance(event, Event), event

    def synchronize(self):
        pass


class Event:
    def __init__(self, **options):
        pass

    def record(self, stream=None):
        pass

    wait = synchronize = record

    def query(self):
        return True

    def elapsed_time(self, other):
        return 1.0


def _device_type():
    return int(torch._C._autograd.DeviceType.PrivateUse1)


def backend_module():
    """What `torch.cuda` is to CUDA. The device shares the host's random numbers."""
    default = Stream()

    def current_stream(index=None):
        return getattr(Stream._local, "current", default)

    @contextlib.contextmanager
    def stream(new):
        before = current_stream()
        Stream._local.current = new or before
        try:
            yield
        finally:
            Stream._local.current = before

    module = types.ModuleType(f"torch.{NAME}")
    vars(module).update(
        Stream=Stream, Event=Event, stream=stream, current_stream=current_stream, default_stream=lambda *_: default,
        is_available=lambda: True, is_initialized=lambda: True, _is_in_bad_fork=lambda: False,
        device_count=lambda: 1, current_device=lambda: 0, set_device=lambda _: None, synchronize=lambda *_: None,
        device=lambda _: contextlib.nullcontext(), manual_seed_all=lambda _: None,
        get_rng_state=lambda *_: torch.get_rng_state(), set_rng_state=lambda state, *_: torch.set_rng_state(state),
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
    )  # fmt: skip
    return module
