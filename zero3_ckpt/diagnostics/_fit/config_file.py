"""Reads a DeepSpeed config as DeepSpeed does, and writes it with a few values changed."""

import json
from pathlib import Path
from typing import Any

import hjson

from zero3_ckpt._errors import Zero3CkptError
from zero3_ckpt.diagnostics._report.files import write_atomically

ZERO = "zero_optimization"


def read(path: Path) -> dict[str, Any]:
    remedy = "Give --config the JSON file that the job passes to DeepSpeed."
    try:
        config = hjson.loads(path.read_text(encoding="utf-8-sig"), object_pairs_hook=_without_duplicates)
    except OSError as error:
        raise Zero3CkptError(f"{path} cannot be read: {error.strerror}. {remedy}") from None
    except UnicodeError:
        raise Zero3CkptError(f"{path} is not UTF-8 text. Save it as that.") from None
    except (ValueError, IndexError, OverflowError, RecursionError) as error:
        raise Zero3CkptError(f"{path} is not a valid config ({error}). {remedy}") from None
    zero = config.get(ZERO) if isinstance(config, dict) else None
    if not isinstance(zero, dict) or zero.get("stage") not in (3, "3"):
        raise Zero3CkptError(f'{path} has no "{ZERO}": {{"stage": 3}}. {remedy}')
    return config


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    keys = [key for key, _ in pairs]
    if len(set(keys)) < len(keys):
        raise ValueError(f"it has {max(keys, key=keys.count)!r} twice")
    return dict(pairs)


def spelling(config: dict[str, Any], key: str) -> str:
    """The key as this config spells it. DeepSpeed also accepts its stage 3 keys without the prefix `stage3_`."""
    short = key.removeprefix("stage3_")
    return short if short in config[ZERO] else key


def offloads(config: dict[str, Any], key: str) -> bool:
    section = config[ZERO].get(key)
    return isinstance(section, dict) and section.get("device") in ("cpu", "nvme")


def write(path: Path, config: dict[str, Any], values: dict[str, int]) -> None:
    zero = dict(config[ZERO])
    for key, value in values.items():
        zero[spelling(config, key)] = value
    try:
        write_atomically(path, json.dumps({**config, ZERO: zero}, indent=2) + "\n")
    except OSError as error:
        raise Zero3CkptError(f"{path} cannot be written: {error.strerror}. Give --write another file.") from None
