"""Knows DeepSpeed's checkpoint engines, which write an engine's files."""

from typing import Any

from zero3_ckpt._compat.engines import Engine
from zero3_ckpt._errors import Zero3CkptError

_ASYNCHRONOUS = "DecoupledCheckpointEngine"
_FILE_WRITERS = ("TorchCheckpointEngine", "FastCheckpointEngine", _ASYNCHRONOUS)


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


def storage_rank(engine: Engine) -> int:
    """The number under which this rank's NVMe files are saved."""
    return engine.local_rank if engine.use_node_local_storage() else engine.global_rank
