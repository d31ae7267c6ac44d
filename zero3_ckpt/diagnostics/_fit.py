"""Predicts a patched job's peak on one device, and picks the quickest settings that fit. It needs no torch."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from zero3_ckpt._errors import Zero3CkptError
from zero3_ckpt.diagnostics import _advice, _config_file
from zero3_ckpt.diagnostics._advice import LIVE, PERSISTENCE, PREFETCH, REUSE
from zero3_ckpt.diagnostics._report import Report
from zero3_ckpt.diagnostics._sizes import show_size

BUCKET = "reduce_bucket_size"
Settings = dict[str, int]
# torch's allocator rounds up and fragments, and the CUDA context and NCCL's buffers lie outside it.
_SHARE_LEFT_FREE, _OUTSIDE_THE_ALLOCATOR = 0.05, 3 * 2**29
_MARGIN = 0.03  # This covers what lives only inside one operator, which sampling cannot see.
_MOST_JOINED_FOR_THE_NORM, _MOST_RANKS = 2**24, 4096
_ACTIVATIONS, _STEP = "activations", "the optimizer step's own buffers"
_GATHERED, _REDUCED = "gathered weights", "full-size gradients and reduce buffers"


@dataclass
class Footprint:
    """What a report's `footprint` holds. Sizes are in bytes and unsharded, unless the name says otherwise."""

    ranks: int
    is_gpu: int
    micro_batch: int
    offloads_parameters: int
    offloads_optimizer: int
    sub_group: int  # This is in elements.
    trained_elements: int
    largest_trained_elements: int
    block: int
    largest_module: int  # A module counts without its children.
    second_module: int
    largest_joint_module: int  # It has several weights, which are gathered together and then copied apart.
    trained_in_block: int
    trained_in_module: int
    gradient_bytes_each: int = 0
    master_bytes_each: int = 4  # In float32, newer releases let the shard be its own master.
    state_bytes_each: int = 8  # Adam is assumed until a step has been seen.
    step_bytes_each: int = 0
    # What the device holds that is none of the engine's states, gathered weights or gradients.
    idle: int = 0
    between_blocks: int = 0
    busiest: int = 0


@dataclass(frozen=True)
class _Engine:
    report: Report
    sizes: Footprint

    @classmethod
    def of(cls, reports: list[Report]) -> _Engine:
        """Takes the worst of each figure over the ranks."""
        try:
            keys = Footprint.__dataclass_fields__
            sizes = Footprint(**{key: max(report.footprint[key] for report in reports) for key in keys})
        except KeyError:
            raise Zero3CkptError(
                "This report has no figures for activations and optimizer states, which releases before 0.3.0 did not "
                "measure. Watch the job again. --budget, which counts gathered parameters alone, works with it."
            ) from None
        if not (sizes.ranks and all(report.bytes_per_element for report in reports)):
            raise Zero3CkptError("This report is damaged: it has no ranks or no parameters. Watch the job again.")
        return cls(max(reports, key=lambda report: (not report.steps, _advice.smallest_budget(report))), sizes)

    def persistent(self, settings: Settings) -> int:
        sizes = zip(self.report.tensor_sizes, self.report.bytes_of_each_size, strict=False)
        small = sum(size for elements, size in sizes if elements <= settings[PERSISTENCE])
        return small + self.report.inherited_persistent_bytes

    def keeps_all(self, settings: Settings) -> bool:
        sharded = self.report.model_bytes - self.persistent(settings)
        return sharded <= min(settings[LIVE], settings[REUSE]) * self.report.bytes_per_element

    def gathered(self, settings: Settings) -> int:
        """This follows the three rules in `_schedule/gathers.py`, for a training step."""
        sizes, needed = self.sizes, max(_advice.smallest_budget(self.report), self.sizes.largest_module)
        if _gathers_blocks(settings):
            needed = max(needed, sizes.block) + max(sizes.block, sizes.second_module)
        whole = self.report.model_bytes
        return whole if self.keeps_all(settings) else min(whole, self.persistent(settings) + needed)

    def moments(self, settings: Settings) -> list[tuple[int, int, int]]:
        """The activations, gathered weights and full-size gradients at each point where the peak may be."""
        sizes, each, gathered = self.sizes, self.report.bytes_per_element, self.gathered(settings)
        trained, bucket = sizes.trained_elements * each, settings[BUCKET] * each
        busiest = between = max(0, sizes.busiest - sizes.idle)
        copy, arriving, released = sizes.largest_joint_module, 0, 0
        if _gathers_blocks(settings) and sizes.block:
            between = max(0, sizes.between_blocks - sizes.idle)
            copy, arriving = max(copy, sizes.block), sizes.trained_in_block
            released = 0 if self.keeps_all(settings) else sizes.block
        waiting = trained if trained <= bucket else min(trained, bucket, sizes.block // 2)
        sent = min(trained, waiting + max(arriving, sizes.trained_in_module))
        on_its_way = sent * sizes.is_gpu  # A GPU's stream may still be sending the buffer before.
        return [
            (busiest, gathered, max(waiting, arriving) + on_its_way),
            (between, gathered + copy, waiting + on_its_way),  # Weights are copied out of a gather's buffer.
            (between, gathered - released, 2 * sent),  # Gradients are packed into a reduction's buffer.
        ]


@dataclass(frozen=True)
class Job:
    """The first engine is the one that trains most. All engines get the same settings."""

    engines: list[_Engine]
    config: dict[str, Any] | None
    ranks: int
    offloads_parameters: bool
    offloads_optimizer: bool

    @classmethod
    def of(cls, reports: list[list[Report]], config: dict[str, Any] | None, ranks: int | None) -> Job:
        engines = sorted(map(_Engine.of, reports), key=lambda engine: -engine.sizes.trained_elements)
        sizes = engines[0].sizes
        offload = [bool(sizes.offloads_parameters), bool(sizes.offloads_optimizer)]
        if config is not None:
            offload = [_config_file.offloads(config, key) for key in ("offload_param", "offload_optimizer")]
        return cls(engines, config, ranks or sizes.ranks, *offload)

    # The prediction

    def breakdown(self, settings: Settings) -> dict[str, int]:
        main = self.engines[0].sizes
        found = dict.fromkeys(["weight shards", "gradient shards", "master weights and optimizer states"], 0.0)
        for engine in self.engines:
            states = _states(engine, self.ranks, self.offloads_parameters, self.offloads_optimizer)
            found = {name: size + more for (name, size), more in zip(found.items(), states, strict=True)}
        # The other engines' states were part of what the first one measured.
        others = [(e, e.sizes.ranks, e.sizes.offloads_parameters, e.sizes.offloads_optimizer) for e in self.engines[1:]]
        found["held by other code"] = max(0, main.idle - sum(sum(_states(*other)) for other in others))
        found[_ACTIVATIONS], found[_GATHERED], found[_REDUCED] = max(self.engines[0].moments(settings), key=sum)
        for engine in self.engines[1:]:
            _, gathered, reduced = max(engine.moments(settings), key=sum)
            found[_GATHERED] += gathered
            found[_REDUCED] += reduced
        found[_STEP] = self._step_buffers() + sum(engine.persistent(settings) for engine in self.engines)
        return {name: math.ceil(size) for name, size in found.items()}

    def _step_buffers(self) -> float:
        sizes = self.engines[0].sizes
        if self.offloads_optimizer:
            return 0
        own, largest = sizes.trained_elements / self.ranks, sizes.largest_trained_elements / self.ranks
        for_the_norm = 8 * min(own, max(largest, _MOST_JOINED_FOR_THE_NORM))  # DeepSpeed takes it in float64.
        return max(for_the_norm, sizes.step_bytes_each * min(own, sizes.sub_group + largest))

    def peak(self, settings: Settings) -> int:
        """The step's buffers come when the activations, gathered weights and full-size gradients are gone."""
        found = self.breakdown(settings)
        in_backward = found[_ACTIVATIONS] + found[_GATHERED] + found[_REDUCED]
        return math.ceil((sum(found.values()) - min(in_backward, found[_STEP])) * (1 + _MARGIN))

    def most_gathered(self, settings: Settings) -> int:
        return max(self.engines[0].gathered(settings), settings[LIVE] * self.engines[0].report.bytes_per_element)

    def _reserve(self, device: int) -> int:
        return int(device * _SHARE_LEFT_FREE) + _OUTSIDE_THE_ALLOCATOR * self.engines[0].sizes.is_gpu

    # The choice

    def fit(self, device: int) -> Settings:
        usable = device - self._reserve(device)
        candidates = list(self._candidates(usable))
        if _advice.unseen(self.engines[0].report):
            candidates = candidates[-1:]  # What seems to be left may be needed by what was not seen.
        for settings in candidates:
            if self.peak(settings) <= usable:
                return settings
        raise Zero3CkptError(
            f"No settings fit. With the most frugal ones:\n{self.describe(candidates[-1], device)}\n"
            + "\n".join(["What would fit:", *self._remedies(candidates[-1], usable)])
        )

    def _candidates(self, usable: int) -> Iterator[Settings]:
        """The quickest comes first."""
        report, sizes = self.engines[0].report, self.engines[0].sizes
        each, whole = report.bytes_per_element, max(engine.report.model_parameters for engine in self.engines)
        watched = {**dict.fromkeys([PREFETCH, PERSISTENCE], 0), **report.settings}
        watched[BUCKET] = report.reduce_bucket_bytes // each
        automatic = {key: watched.get(key, 0) for key in self._automatic()}
        module = sizes.largest_module // each
        block = sizes.block // each or module
        quick = {PERSISTENCE: watched[PERSISTENCE], BUCKET: block, PREFETCH: watched[PREFETCH] or block}
        yield {**quick, LIVE: whole, REUSE: 2 * whole, **automatic}
        for threshold in (watched[PERSISTENCE], 0):
            two_groups = max(block, module) + max(block, sizes.second_module // each)
            settings = {**quick, PERSISTENCE: threshold, LIVE: two_groups, REUSE: 0, **automatic}
            # What is left lets generation and evaluation keep weights, short of the whole model.
            spare = (usable - self.peak(settings)) / (1 + _MARGIN) / each / len(self.engines)
            sharded = min((e.report.model_bytes - e.persistent(settings)) // each for e in self.engines)
            kept = int(max(0, min(spare, sharded - 1)))
            yield {**settings, LIVE: two_groups + kept, REUSE: kept, **automatic}
        yield {PERSISTENCE: 0, BUCKET: max(1, block // 8), PREFETCH: 0, LIVE: 0, REUSE: 0, **automatic}

    def _automatic(self) -> list[str]:
        keys, config = (PERSISTENCE, BUCKET, PREFETCH, LIVE, REUSE), self.config
        return [k for k in keys if config and config[_config_file.ZERO].get(_config_file.spelling(config, k)) == "auto"]

    def to_write(self, settings: Settings) -> Settings:
        return {key: value for key, value in settings.items() if key not in self._automatic()}

    def _remedies(self, frugal: Settings, usable: int) -> list[str]:
        found, options = self.breakdown(frugal), []
        counts = (self.ranks * 2**power for power in range(1, 13) if self.ranks * 2**power <= _MOST_RANKS)
        if enough := next((n for n in counts if replace(self, ranks=n).peak(frugal) <= usable), None):
            options.append(f"More ranks: {enough} are enough.")
        for name, offloaded in [
            ("offload_optimizer", replace(self, offloads_optimizer=True)),
            ("offload_optimizer and offload_param", replace(self, offloads_optimizer=True, offloads_parameters=True)),
        ]:
            if offloaded.peak(frugal) <= usable:
                options.append(f'Offload: set {name} to {{"device": "cpu"}}.')
                break
        excess = self.peak(frugal) - usable
        if excess < found[_ACTIVATIONS] and found[_STEP] + excess < found[_ACTIVATIONS] + found[_GATHERED]:
            room = show_size(found[_ACTIVATIONS] - excess)
            options.append(f"Activation checkpointing or a smaller batch, to bring activations down to {room}.")
        if excess < found[_STEP] - found[_ACTIVATIONS] - found[_GATHERED] - found[_REDUCED]:
            options.append("A lower sub_group_size or a fused optimizer, to shrink the optimizer step's buffers.")
        together = "No one change is enough. Combine more ranks, offload, checkpointing and a smaller batch."
        return [f"  {option}" for option in options or [together]]

    # The words

    def describe(self, settings: Settings, device: int) -> str:
        rows = {f"  {name}": size for name, size in self.breakdown(settings).items()}
        rows["predicted peak of a training step"] = self.peak(settings)
        rows["left free for the allocator and the driver"] = self._reserve(device)
        rows["the device"] = device
        lines = [f"{name:<46}{show_size(size):>10}" for name, size in rows.items()]
        title = f"On each of {self.ranks} ranks, with the patch on:"
        return "\n".join([title, *lines, *self._notes(settings)])

    def _notes(self, settings: Settings) -> Iterator[str]:
        main, config = self.engines[0], self.config or {}
        yield f"The step's buffers are never held together with the three rows above them. The peak adds {_MARGIN:.0%}."
        if main.keeps_all(settings):
            yield "The whole model stays gathered from one optimizer step to the next."
        elif settings[REUSE]:
            yield f"Generation and evaluation may keep up to {show_size(self.most_gathered(settings))} gathered."
        if unseen := _advice.unseen(main.report):
            yield f"{unseen} So the peak may be higher, and these are the most frugal settings. Watch a run with them."
        if not main.report.steps and main.sizes.trained_elements:
            yield "No optimizer step was seen, so Adam's states are assumed."
        if not main.sizes.is_gpu:
            yield "This was watched on CPU ranks. The figures count tensors, and not the rest of the process."
        batch = config.get("train_micro_batch_size_per_gpu", "auto")
        if batch not in ("auto", main.sizes.micro_batch):
            yield f"The activations are for the watched batch of {main.sizes.micro_batch}, and the config has {batch}."
        if self.ranks != main.sizes.ranks and config.get("train_batch_size", "auto") != "auto":
            yield f"The config's train_batch_size has to be changed to suit {self.ranks} ranks."


def _states(engine: _Engine, ranks: int, offloads_parameters: int, offloads_optimizer: int) -> list[float]:
    """The bytes of one rank's shards: of the weights, of the gradients, and of the optimizer."""
    sizes = engine.sizes
    trained = 0 if offloads_optimizer else sizes.trained_elements / ranks
    weights = 0 if offloads_parameters else engine.report.model_bytes / ranks
    return [weights, trained * sizes.gradient_bytes_each, trained * (sizes.master_bytes_each + sizes.state_bytes_each)]


def _gathers_blocks(settings: Settings) -> bool:
    return bool(settings[PREFETCH] and settings[LIVE])
