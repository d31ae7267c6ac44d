"""Predicts a patched job's peak on one device, and picks the quickest settings that fit. It needs no torch."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from zero3_ckpt._errors import Zero3CkptError
from zero3_ckpt.diagnostics import _advice, _config_file
from zero3_ckpt.diagnostics._measurements import LIVE, PERSISTENCE, PREFETCH, REUSE
from zero3_ckpt.diagnostics._report import Report
from zero3_ckpt.diagnostics._sizes import show_size

BUCKET = "reduce_bucket_size"
Settings = dict[str, int]
# torch's allocator rounds up and fragments, and the CUDA context and NCCL's buffers lie outside it.
_SHARE_LEFT_FREE = 0.05
_BYTES_OUTSIDE_THE_ALLOCATOR = 3 * 2**29
_MARGIN = 0.03  # This covers an operator's temporary buffers, which are gone before memory is sampled.
_NORM_CHUNK_ELEMENTS = 2**24  # The gradient norm joins small gradients into chunks of up to this size.
_MOST_RANKS = 4096
_ACTIVATIONS = "activations"
_GATHERED = "gathered weights"
_REDUCED = "full-size gradients and reduce buffers"
_STEP = "the optimizer step's own buffers"


@dataclass
class Footprint:
    """The sizes from which a peak is predicted. `FootprintMeter` measures them, and a report saves them by these names.

    Sizes are in bytes and unsharded, unless the name says otherwise. The fields that end in `_bytes_each` count the
    bytes for each trained element.
    """

    ranks: int
    is_gpu: int
    micro_batch: int
    offloads_parameters: int
    offloads_optimizer: int
    sub_group: int  # DeepSpeed's sub_group_size, in elements.
    trained_elements: int
    largest_trained_elements: int
    block: int  # The largest block.
    largest_module: int  # Only a module's own weights count, and not those of its children.
    second_module: int  # The second largest module.
    largest_joint_module: int  # The largest module with several weights, which are copied out of one gather.
    trained_in_block: int
    trained_in_module: int
    gradient_bytes_each: int = 0
    master_bytes_each: int = 4  # In float32, newer releases let the shard be its own master.
    state_bytes_each: int = 8  # Adam is assumed until a step has been seen.
    step_bytes_each: int = 0
    # These three measure the device's other memory: all but the engine's states, gathered weights and gradients.
    idle: int = 0  # At the start of a step, when there are no activations.
    between_blocks: int = 0  # The most between two blocks, where gathers and reductions need their buffers.
    busiest: int = 0  # The most at any time.


@dataclass(frozen=True)
class _Engine:
    """Predicts what one watched engine would gather and reduce under other settings. `Job` adds the engines up."""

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
        """Whether the whole model fits both limits, and so stays gathered through a step."""
        sharded = self.report.model_bytes - self.persistent(settings)
        return sharded <= min(settings[LIVE], settings[REUSE]) * self.report.bytes_per_element

    def gathered(self, settings: Settings) -> int:
        """The most bytes that are gathered at once in a training step. This mirrors the prefetcher's rules."""
        sizes = self.sizes
        needed = max(_advice.smallest_budget(self.report), self.sizes.largest_module)
        if _gathers_blocks(settings):
            needed = max(needed, sizes.block) + max(sizes.block, sizes.second_module)
        whole = self.report.model_bytes
        return whole if self.keeps_all(settings) else min(whole, self.persistent(settings) + needed)

    def moments(self, settings: Settings) -> list[tuple[int, int, int]]:
        """The activations, gathered weights and full-size gradients at each point where the peak may be."""
        sizes = self.sizes
        gathered = self.gathered(settings)
        trained = sizes.trained_elements * self.report.bytes_per_element
        bucket = settings[BUCKET] * self.report.bytes_per_element
        most_activations = max(0, sizes.busiest - sizes.idle)
        if _gathers_blocks(settings) and sizes.block:
            activations_between = max(0, sizes.between_blocks - sizes.idle)
            gather_buffer = max(sizes.largest_joint_module, sizes.block)
            block_gradients = sizes.trained_in_block
            released = 0 if self.keeps_all(settings) else sizes.block
        else:
            activations_between = most_activations
            gather_buffer = sizes.largest_joint_module
            block_gradients = 0
            released = 0
        pending = trained if trained <= bucket else min(bucket, sizes.block // 2)
        reduce_buffer = min(trained, pending + max(block_gradients, sizes.trained_in_module))
        in_flight = reduce_buffer if sizes.is_gpu else 0  # A GPU's stream may still be sending the previous buffer.
        return [
            # A block is computing.
            (most_activations, gathered, max(pending, block_gradients) + in_flight),
            # Weights are being copied out of a gather's buffer.
            (activations_between, gathered + gather_buffer, pending + in_flight),
            # Gradients are being packed into a reduction's buffer.
            (activations_between, gathered - released, 2 * reduce_buffer),
        ]


@dataclass(frozen=True)
class Job:
    """All engines of one watched run. `zero3-ckpt report --device-memory` asks it for settings that fit.

    The first engine is the one with the most trained parameters. All engines get the same settings.
    """

    engines: list[_Engine]
    config: dict[str, Any] | None
    ranks: int
    offloads_parameters: bool
    offloads_optimizer: bool

    @classmethod
    def of(cls, reports: list[list[Report]], config: dict[str, Any] | None, ranks: int | None) -> Job:
        engines = sorted(map(_Engine.of, reports), key=lambda engine: -engine.sizes.trained_elements)
        sizes = engines[0].sizes
        if config is None:
            offloads_parameters = bool(sizes.offloads_parameters)
            offloads_optimizer = bool(sizes.offloads_optimizer)
        else:
            offloads_parameters = _config_file.offloads(config, "offload_param")
            offloads_optimizer = _config_file.offloads(config, "offload_optimizer")
        return cls(engines, config, ranks or sizes.ranks, offloads_parameters, offloads_optimizer)

    # Predicting the peak

    def breakdown(self, settings: Settings) -> dict[str, int]:
        """The bytes on one device, under the labels of the printed table."""
        labels = ["weight shards", "gradient shards", "master weights and optimizer states"]
        found = dict.fromkeys(labels, 0.0)
        for engine in self.engines:
            states = _states(engine, self.ranks, self.offloads_parameters, self.offloads_optimizer)
            for label, size in zip(labels, states, strict=True):
                found[label] += size
        # The first engine measured the other engines' states as idle memory, and they must not count twice.
        counted_above = 0.0
        for engine in self.engines[1:]:
            watched = engine.sizes
            counted_above += sum(
                _states(engine, watched.ranks, watched.offloads_parameters, watched.offloads_optimizer)
            )
        found["held by other code"] = max(0, self.engines[0].sizes.idle - counted_above)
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
        own = sizes.trained_elements / self.ranks
        largest = sizes.largest_trained_elements / self.ranks
        for_the_norm = 8 * min(own, max(largest, _NORM_CHUNK_ELEMENTS))  # DeepSpeed computes it in float64.
        return max(for_the_norm, sizes.step_bytes_each * min(own, sizes.sub_group + largest))

    def peak(self, settings: Settings) -> int:
        """The optimizer step allocates its buffers after backward has freed its own, so only the larger sum counts."""
        found = self.breakdown(settings)
        in_backward = found[_ACTIVATIONS] + found[_GATHERED] + found[_REDUCED]
        return math.ceil((sum(found.values()) - min(in_backward, found[_STEP])) * (1 + _MARGIN))

    def most_gathered(self, settings: Settings) -> int:
        return max(self.engines[0].gathered(settings), settings[LIVE] * self.engines[0].report.bytes_per_element)

    def _reserve(self, device: int) -> int:
        return int(device * _SHARE_LEFT_FREE) + _BYTES_OUTSIDE_THE_ALLOCATOR * self.engines[0].sizes.is_gpu

    # Choosing the settings

    def fit(self, device: int) -> Settings:
        usable = device - self._reserve(device)
        candidates = list(self._candidates(usable))
        if _advice.unseen(self.engines[0].report):
            candidates = candidates[-1:]  # The part of the step that was not watched may need all spare memory.
        for settings in candidates:
            if self.peak(settings) <= usable:
                return settings
        raise Zero3CkptError(
            f"No settings fit. With the most frugal ones:\n{self.describe(candidates[-1], device)}\n"
            + "\n".join(["What would fit:", *self._remedies(candidates[-1], usable)])
        )

    def _candidates(self, usable: int) -> Iterator[Settings]:
        """Yields settings in order, from the quickest to the one that needs the least memory."""
        report = self.engines[0].report
        sizes = self.engines[0].sizes
        element_size = report.bytes_per_element
        whole = max(engine.report.model_parameters for engine in self.engines)
        watched = {**dict.fromkeys([PREFETCH, PERSISTENCE], 0), **report.settings}
        watched[BUCKET] = report.reduce_bucket_bytes // element_size
        automatic = {key: watched.get(key, 0) for key in self._automatic()}
        module = sizes.largest_module // element_size
        block = sizes.block // element_size or module
        quick = {PERSISTENCE: watched[PERSISTENCE], BUCKET: block, PREFETCH: watched[PREFETCH] or block}
        yield {**quick, LIVE: whole, REUSE: 2 * whole, **automatic}
        for threshold in (watched[PERSISTENCE], 0):
            two_groups = max(block, module) + max(block, sizes.second_module // element_size)
            settings = {**quick, PERSISTENCE: threshold, LIVE: two_groups, REUSE: 0, **automatic}
            # Spare memory lets generation and evaluation keep weights. The limit stays below the whole model, which
            # would otherwise be kept in training too.
            spare = (usable - self.peak(settings)) / (1 + _MARGIN) / element_size / len(self.engines)
            sharded = min((e.report.model_bytes - e.persistent(settings)) // element_size for e in self.engines)
            kept = int(max(0, min(spare, sharded - 1)))
            yield {**settings, LIVE: two_groups + kept, REUSE: kept, **automatic}
        yield {PERSISTENCE: 0, BUCKET: max(1, block // 8), PREFETCH: 0, LIVE: 0, REUSE: 0, **automatic}

    def _automatic(self) -> list[str]:
        """The settings that the config leaves at "auto". They keep the values of the watched run."""
        if self.config is None:
            return []
        zero = self.config[_config_file.ZERO]
        keys = (PERSISTENCE, BUCKET, PREFETCH, LIVE, REUSE)
        return [key for key in keys if zero.get(_config_file.spelling(self.config, key)) == "auto"]

    def to_write(self, settings: Settings) -> Settings:
        return {key: value for key, value in settings.items() if key not in self._automatic()}

    def _remedies(self, frugal: Settings, usable: int) -> list[str]:
        found = self.breakdown(frugal)
        options = []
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

    # Describing the result

    def describe(self, settings: Settings, device: int) -> str:
        rows = {f"  {name}": size for name, size in self.breakdown(settings).items()}
        rows["predicted peak of a training step"] = self.peak(settings)
        rows["left free for the allocator and the driver"] = self._reserve(device)
        rows["the device"] = device
        lines = [f"{name:<46}{show_size(size):>10}" for name, size in rows.items()]
        title = f"On each of {self.ranks} ranks, with the patch on:"
        return "\n".join([title, *lines, *self._notes(settings)])

    def _notes(self, settings: Settings) -> Iterator[str]:
        main = self.engines[0]
        config = self.config or {}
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
