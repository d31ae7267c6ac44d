"""What the patch adds to the files of a checkpoint, under one key that DeepSpeed and its tools pass over.

format           1
save_id          A random number, the same in all files of one save.
swap_checksums   In an optimizer's file, the CRC-32 of each of that rank's NVMe files, by name.
swap_rank        The number of the folder that has those files.
shapes, shards   In a model's file that leaves out the frozen parameters, those that are in no optimizer either.
swapped_shards   In a model's file, the shards of the frozen parameters on NVMe. DeepSpeed saves placeholders for them.

Files from stock, or from before 0.6.0, have no record. A load tells their saves apart by the step counters.
"""

from pathlib import Path
from typing import Any

from zero3_ckpt._checkpoints import checksums, nvme
from zero3_ckpt._compat import engines, writers

KEY = "zero3_ckpt_record"
_SHAPES = "frozen_param_shapes"
_SHARDS = "frozen_param_fragments"


def added_to(contents: Any, engine: engines.Engine, save_id: int) -> Any:
    """Returns what to write in place of `contents`. Files of other kinds, such as an expert's, stay as they are."""
    record: dict[str, Any] = {"format": 1, "save_id": save_id}
    if isinstance(contents, dict) and _SHARDS in contents:
        return _with_untrained_parameters(contents, engine, record)
    if isinstance(contents, dict) and "optimizer_state_dict" in contents:
        if engine.zero_nvme_offload_optimizer():
            record["swap_checksums"] = checksums.of_swap_files(Path(engine.optimizer.optimizer_swapper.swap_folder))
            record["swap_rank"] = writers.storage_rank(engine)
        return contents | {KEY: record}
    return contents


def of(contents: dict[str, Any]) -> dict[str, Any]:
    """This is empty for a file that stock DeepSpeed or a release before 0.6.0 wrote."""
    return contents.get(KEY, {})


def untrained_tables(model_states: dict[str, Any]) -> tuple[Any, Any]:
    """The shapes, and one rank's shards, of the saved parameters that have no master."""
    if model_states.get(_SHAPES) is None and "shapes" in of(model_states):
        return of(model_states)["shapes"], of(model_states)["shards"]
    shards = model_states.get(_SHARDS) or {}
    if isinstance(shards, dict):
        shards = shards | swapped_shards(model_states)
    return model_states.get(_SHAPES) or {}, shards


def swapped_shards(model_states: dict[str, Any]) -> dict[str, Any]:
    return of(model_states).get("swapped_shards", {})


def without_deepspeeds_tables(client_state: dict[str, Any]) -> dict[str, Any]:
    """A load hands these back with the client's state, and a loop that saves that again would save old shards."""
    if _SHARDS not in client_state:
        return client_state
    return {key: value for key, value in client_state.items() if key not in (_SHAPES, _SHARDS, "param_shapes")}


def _with_untrained_parameters(
    states: dict[str, Any], engine: engines.Engine, record: dict[str, Any]
) -> dict[str, Any]:
    """DeepSpeed saves only the parameters that its optimizer has and those that are frozen."""
    untrained = engines.trainable_outside_optimizer(engine)
    shapes = {name: parameter.ds_shape for name, parameter in untrained.items()}
    shards = {name: _shard_to_save(parameter, engine) for name, parameter in untrained.items()}
    if isinstance(states[_SHAPES], dict) and states[_SHARDS] is not None:
        record["swapped_shards"] = {
            name: _shard_to_save(parameter, engine)
            for parameter, name in engine.param_names.items()
            if name in states[_SHAPES] and nvme.has_plain_file(parameter)
        }
        return states | {_SHAPES: states[_SHAPES] | shapes, _SHARDS: states[_SHARDS] | shards, KEY: record}
    # Stock DeepSpeed would look for every frozen parameter in its own tables, if the file had them.
    return states | {KEY: record | {"shapes": shapes, "shards": shards}}


def _shard_to_save(parameter: engines.Parameter, engine: engines.Engine) -> Any:
    """A shard on NVMe stays mapped, to spare the host's memory. The asynchronous writer's process needs a copy."""
    return nvme.shard_of(parameter).to("cpu", copy=writers.is_asynchronous(engine))
