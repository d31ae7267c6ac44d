"""Knows DeepSpeed's checkpoint engines, which write an engine's files."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch

from zero3_ckpt._compat.engines import Engine
from zero3_ckpt._errors import Zero3CkptError

_ASYNCHRONOUS = "DecoupledCheckpointEngine"
_FAST = "FastCheckpointEngine"
_FILE_WRITERS = ("TorchCheckpointEngine", _FAST, _ASYNCHRONOUS)


def saves_to_files(engine: Engine) -> bool:
    """Whether its checkpoints are plain files of `torch.save`. An engine without an optimizer may have no writer."""
    writer = engine.checkpoint_engine
    options = getattr(engine._config, "checkpoint_config", {}).get("writer") or {}
    return writer is None or (type(writer).__name__ in _FILE_WRITERS and options.get("type") != "MOCK")


def is_asynchronous(engine: Engine) -> bool:
    return type(engine.checkpoint_engine).__name__ == _ASYNCHRONOUS


def wait_for(writer: Any) -> None:
    """Returns once an asynchronous writer has written all that it was given. Unlike its `commit`, it needs no rank."""
    from deepspeed.runtime.checkpoint_engine.decoupled_checkpoint_engine import DecoupledEvent

    writer.save_queue.put((None, DecoupledEvent.COMMIT_EVENT))
    while not writer.save_event.wait(timeout=1):
        if not writer.ckpt_process.is_alive():
            raise Zero3CkptError("DeepSpeed's process for writing checkpoints has died. Its own error is in the log.")
    writer.save_event.clear()


def recover(engine: Engine) -> None:
    """After a failed write, DeepSpeed's fast and asynchronous writers would refuse every later one."""
    writer = engine.checkpoint_engine
    if type(writer).__name__ == _ASYNCHRONOUS:
        writer.commit_info = None
        if not writer.ckpt_process.is_alive():
            size = writer.checkpoint_size  # A rank that had none would wait in a barrier at its next commit.
            writer.__init__(engine._config, writer.dp_writer_config, writer.optimize_dp_state)
            writer.checkpoint_size = size
    elif type(writer).__name__ == _FAST:
        with suppress(Exception):  # Closing the file may fail as the write did, or none may be open.
            writer._writer.release_writer()
        writer._writer._writer = None


def has_fast_writer(engine: Engine) -> bool:
    return type(engine.checkpoint_engine).__name__ in (_FAST, _ASYNCHRONOUS)


def load_whole_pickle(stock_load: Callable[..., Any], path: str, map_location: Any = None) -> Any:
    """The fast writers' `load` leaves torch's `weights_only` on, which refuses DeepSpeed's own files."""
    return torch.load(path, map_location=map_location, weights_only=False)


def storage_rank(engine: Engine) -> int:
    """The number under which this rank's NVMe files are saved."""
    return engine.local_rank if engine.use_node_local_storage() else engine.global_rank
