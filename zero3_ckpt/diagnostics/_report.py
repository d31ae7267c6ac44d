"""What `watch` found: the figures, their table, and their file format. Needs neither torch nor DeepSpeed."""

from __future__ import annotations

import dataclasses
import json
import os
import typing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from zero3_ckpt._errors import Zero3CkptError

FORMAT, FORMAT_VERSION = "zero3_ckpt.report", 1
IN_USE, LEAKED = "in use", "leaked"
REUSE, LIVE = "stage3_max_reuse_distance", "stage3_max_live_parameters"
PREFETCH, PERSISTENCE = "stage3_prefetch_bucket_size", "stage3_param_persistence_threshold"
_LARGE_SHARE = 0.25


@dataclass
class Report:
    """Peaks are the highest over all watched steps, on one rank. docs/reference.md describes each field."""

    patched: bool = False
    rank: int = 0
    steps: int = 0
    model_parameters: int = 0
    model_bytes: int = 0
    forward_peak_bytes: int = 0
    backward_peak_bytes: int = 0
    gradient_peak_bytes: int = 0
    device_peak_bytes: int | None = None
    settings: dict[str, int] = field(default_factory=dict)
    holders: dict[str, dict[str, int]] = field(default_factory=dict)
    leaking_modules: dict[str, int] = field(default_factory=dict)
    timeline: list[int] = field(default_factory=list)
    backward_starts_at: int | None = None

    @property
    def forward_peak_share(self) -> float:
        return self._share(self.forward_peak_bytes)

    @property
    def backward_peak_share(self) -> float:
        return self._share(self.backward_peak_bytes)

    @property
    def leaked_bytes(self) -> int:
        return sum(self.leaking_modules.values())

    @property
    def kept_bytes(self) -> dict[str, int]:
        """What each setting kept on purpose at the peak."""
        return {key: sum(self.holders.get(key, {}).values()) for key in (REUSE, PREFETCH, PERSISTENCE)}

    @property
    def verdict(self) -> str:
        return self._judge()[0]

    @property
    def next_step(self) -> str:
        return self._judge()[1]

    def __str__(self) -> str:
        rows = [
            self._row("gathered in forward", self.forward_peak_bytes),
            self._row("gathered in backward", self.backward_peak_bytes),
        ]
        for reason in (IN_USE, REUSE, PREFETCH, PERSISTENCE):
            if modules := self.holders.get(reason):
                label = reason if reason == IN_USE else f"kept by {reason}"
                rows.append(self._row(f"  {label}", sum(modules.values()), _largest(modules)))
        if PREFETCH in self.holders:
            rows.append(f"    (prefetch runs ahead up to {LIVE})")
        rows.append(self._row(f"  {LEAKED}", self.leaked_bytes, _largest(self.leaking_modules)))
        rows.append(self._row("full-size gradients waiting", self.gradient_peak_bytes))
        if self.device_peak_bytes is not None:
            rows.append(f"{'allocated on the device':<46}{_size(self.device_peak_bytes):>10}")
        kind = "patched" if self.patched else "stock"
        title = (
            f"ZeRO-3 peaks on rank {self.rank}: {kind} engine, {self.steps} steps, model of {_size(self.model_bytes)}"
        )
        return "\n".join([title, *rows, f"Verdict: {self.verdict}", f"Next: {self.next_step}"])

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes JSON. A process that is killed meanwhile leaves the earlier file whole."""
        target = Path(path)
        target.parent.mkdir(parents=True, exist_ok=True)
        draft = target.with_name(f".{target.name}.{os.getpid()}")
        draft.write_text(json.dumps({"format": FORMAT, "format_version": FORMAT_VERSION, **dataclasses.asdict(self)}))
        draft.replace(target)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Report:
        stored = _read(Path(path))
        types = typing.get_type_hints(cls)
        for name, expected in types.items():
            if name not in stored or not _conforms(stored[name], expected):
                problem = "is missing" if name not in stored else f"holds {stored[name]!r:.40}"
                raise Zero3CkptError(f"{path} is a damaged report: {name!r} {problem}. Save it again.")
        return cls(**{name: stored[name] for name in types})

    def plot(self, path: str | os.PathLike[str], *others: Report) -> None:
        """Draws the gathered memory over a step, with any other reports on the same chart."""
        from zero3_ckpt.diagnostics._plot import plot

        plot([self, *others], path)

    def _share(self, size: int) -> float:
        return size / self.model_bytes if self.model_bytes else 0.0

    def _row(self, label: str, size: int, modules: str = "") -> str:
        return f"{label:<46}{_size(size):>10}{self._share(size):>6.0%}  {modules}".rstrip()

    def _judge(self) -> tuple[str, str]:
        if not self.forward_peak_bytes and not self.backward_peak_bytes:
            return "No module ran while this engine was watched.", "Put a forward and a backward inside the watch."
        kept = {key: size for key, size in self.kept_bytes.items() if size}
        by_design = ""
        if self.model_parameters <= self.settings.get(REUSE, 0):
            by_design = (
                f" The whole model is within {REUSE} ({self.settings[REUSE]:,}), so after its first steps it stays"
                " gathered by design, patched or not. DeepSpeed's defaults do that under a billion parameters."
            )
        add_patch = "Put `import zero3_ckpt.patch` above deepspeed.initialize, or start the job with `zero3-ckpt run`."
        if self.leaked_bytes:
            verdict = f"Leak: {self._share(self.leaked_bytes):.0%} of the model stayed gathered after its backward."
            report_it = "Please report this, with this table and the output of `zero3-ckpt check`."
            return verdict + by_design, report_it if self.patched else add_patch
        if by_design or self._share(sum(kept.values())) >= _LARGE_SHARE:
            keys = [*kept, *([LIVE] if PREFETCH in kept else [])] or [REUSE]
            verdict = f"No leak. Settings keep {self._share(sum(kept.values())):.0%} of the model gathered on purpose."
            return verdict + by_design, f"To trade speed for memory, lower {', '.join(keys)}."
        if self._share(self.gradient_peak_bytes) >= _LARGE_SHARE:
            verdict = "No leak, but much of the model's gradient waits at full size."
            if self.patched:
                return verdict, "Lower reduce_bucket_size, and leave ZERO3_CKPT_EAGER_REDUCE on."
            return verdict, f"Lower reduce_bucket_size. If blocks are called twice: {add_patch}"
        if not self.backward_peak_bytes:
            return "No leak in forward, and no backward ran.", "Watch a whole training step."
        return "No leak.", "If memory is still short, look at activations and optimizer states: docs/out-of-memory.md."


def _size(size: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if size < 1024:
            return f"{size:.{0 if unit == 'B' else 1}f} {unit}"
        size /= 1024
    return f"{size:.1f} GiB"


def _largest(modules: dict[str, int]) -> str:
    names = sorted(modules, key=lambda name: (-modules[name], name))
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def _read(path: Path) -> dict[str, Any]:
    remedy = "Give a file written by Report.save or by `zero3-ckpt run --watch`."
    try:
        content = path.read_bytes()
        stored = json.loads(content)
    except OSError as error:
        raise Zero3CkptError(f"{path} cannot be read: {error.strerror}. {remedy}") from None
    except (ValueError, RecursionError) as error:
        if not content.strip():
            raise Zero3CkptError(f"{path} is empty. {remedy}") from None
        if FORMAT.encode() in content:
            raise Zero3CkptError(f"{path} is a cut-off or damaged report ({error}). Copy or save it again.") from None
        raise Zero3CkptError(f"{path} is not JSON, or is cut off. {remedy}") from None
    if not isinstance(stored, dict) or stored.get("format") != FORMAT:
        raise Zero3CkptError(f"{path} is JSON, but not a zero3_ckpt report. {remedy}")
    version = stored.get("format_version")
    if type(version) is not int or version < 1:
        raise Zero3CkptError(f"{path} is a damaged report: its format version is {version!r}. Save it again.")
    if version > FORMAT_VERSION:
        raise Zero3CkptError(
            f"{path} has the newer format version {version}, and this release reads up to {FORMAT_VERSION}. "
            "Upgrade zero3_ckpt."
        )
    return stored


def _conforms(value: Any, expected: Any) -> bool:
    origin, parts = typing.get_origin(expected), typing.get_args(expected)
    if origin is dict:
        return isinstance(value, dict) and all(_conforms(item, parts[1]) for item in value.values())
    if origin is list:
        return isinstance(value, list) and all(_conforms(item, parts[0]) for item in value)
    return type(value) in (parts or (expected,))
