"""Predicts a patched job's peak on one device, and picks the quickest settings that fit. It needs no torch."""

from __future__ import annotations

import bisect
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from zero3_ckpt._core.gathers.room import room_for_caches
from zero3_ckpt._errors import Zero3CkptError
from zero3_ckpt.diagnostics._fit import config_file
from zero3_ckpt.diagnostics._fit.traffic import Traffic, predict_traffic
from zero3_ckpt.diagnostics._report import advice
from zero3_ckpt.diagnostics._report.measurements import BUCKET, HPZ, LIVE, PERSISTENCE, PREFETCH, REUSE, Settings
from zero3_ckpt.diagnostics._report.replay import Replay
from zero3_ckpt.diagnostics._report.report import Report
from zero3_ckpt.diagnostics._report.sizes import show_size

# torch's allocator rounds up and fragments, and the CUDA context and NCCL's buffers lie outside it.
_SHARE_LEFT_FREE = 0.05
_BYTES_OUTSIDE_THE_ALLOCATOR = 3 * 2**29
_MARGIN = 0.03  # This covers an operator's temporary buffers, which are gone before memory is sampled.
_NORM_CHUNK_ELEMENTS = 2**24  # The gradient norm joins small gradients into chunks of up to this size.
_MOST_RANKS = 4096
_GLOO_THREADS = 2  # gloo runs this many collectives of a process group at once.
_ACTIVATIONS = "activations"
_GATHERED = "gathered weights"
_REDUCED = "full-size gradients and reduce buffers"
_STEP = "the optimizer step's buffers and weights"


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
    # Files from release 0.4 and earlier lack these.
    ranks_per_node: int = 0
    hpz_ranks: int = 1  # DeepSpeed's zero_hpz_partition_size.
    has_plain_shards: int = 1  # Otherwise hpZ is DeepSpeed's own, whose traffic is not predicted.
    uses_gloo: int = 0


@dataclass(frozen=True)
class _Engine:
    """Predicts what one watched engine would gather and reduce under other settings. `Job` adds the engines up."""

    report: Report
    sizes: Footprint

    @classmethod
    def of(cls, reports: list[Report]) -> _Engine:
        """Takes the worst of each figure over the ranks."""
        try:
            keys = Footprint.__dataclass_fields__.keys() & reports[0].footprint.keys()
            sizes = Footprint(**{key: max(report.footprint[key] for report in reports) for key in keys})
        except (KeyError, TypeError):
            raise Zero3CkptError(
                "This report has no figures for activations and optimizer states, which releases before 0.3.0 did not "
                "measure. Watch the job again. --budget, which counts gathered parameters alone, works with it."
            ) from None
        if not (sizes.ranks and all(report.bytes_per_element for report in reports)):
            raise Zero3CkptError("This report is damaged: it has no ranks or no parameters. Watch the job again.")
        return cls(max(reports, key=lambda report: (not report.steps, advice.smallest_budget(report))), sizes)

    def persistent(self, settings: Settings) -> int:
        sizes = zip(self.report.tensor_sizes, self.report.bytes_of_each_size, strict=False)
        small = sum(size for elements, size in sizes if elements <= settings[PERSISTENCE])
        return small + self.report.inherited_persistent_bytes

    def watched_settings(self) -> Settings:
        bucket = self.report.reduce_bucket_bytes // self.report.bytes_per_element
        defaults = dict.fromkeys([PREFETCH, PERSISTENCE, LIVE, REUSE], 0)
        return {**defaults, **self.report.settings, BUCKET: bucket, HPZ: self.sizes.hpz_ranks}

    @cached_property
    def two_blocks(self) -> int:
        return advice.needed_with_prefetch(self.report)

    @cached_property
    def reuses_after_backward(self) -> bool:
        """Whether a block may stay gathered once backward has passed it, because something is going to use it again."""
        if self.report.order is None or self.sizes.trained_elements < self.report.model_parameters:
            return True
        return not Replay(self.report.order, self.watched_settings()).ends_in_one_simple_backward()

    def cache(self, settings: Settings) -> int:
        """The most bytes that the two limits let the engine keep, beside the block in use and the next one."""
        return min(settings[LIVE], settings[REUSE]) * self.report.bytes_per_element if settings[PREFETCH] else 0

    def keeps_all(self, settings: Settings) -> bool:
        """Whether the whole model fits both limits, and so stays gathered through a step."""
        return self.report.model_bytes - self.persistent(settings) <= self.cache(settings)

    def gathered(self, settings: Settings) -> int:
        """The most bytes that are gathered at once. See [Note: the limits as a cache]."""
        one_call = max(advice.smallest_budget(self.report), self.sizes.largest_module)
        if not settings[PREFETCH]:
            sharded = one_call
        elif not settings[LIVE]:  # Every block is split, so prefetch gathers one module ahead.
            sharded = min(self.two_blocks, one_call + self.sizes.largest_module)
        else:
            live = settings[LIVE] * self.report.bytes_per_element
            sharded = max(self.two_blocks, min(live, self.two_blocks + self.cache(settings)))
        return min(self.report.model_bytes, self.persistent(settings) + sharded)

    def gathered_in_step(self, settings: Settings) -> int:
        """Persistent weights stay gathered while the optimizer steps, and so may frozen ones."""
        frozen = (self.report.model_parameters - self.sizes.trained_elements) * self.report.bytes_per_element
        return min(self.report.model_bytes, self.persistent(settings) + min(frozen, self.cache(settings)))

    def copied_by_gloo(self, settings: Settings) -> int:
        """gloo copies the input and the output of each running collective. On CPU ranks, that is device memory."""
        sizes = self.sizes
        if sizes.is_gpu or not sizes.uses_gloo:
            return 0
        running = 1
        largest = max(sizes.largest_module, self.reduce_buffer(settings))
        if settings[PREFETCH]:
            running = _GLOO_THREADS
            largest = max(largest, sizes.block)
        return running * (largest + largest // sizes.ranks)

    def pending_gradients(self, settings: Settings) -> int:
        """The most bytes of gradients that wait for others before they are reduced."""
        trained = self.sizes.trained_elements * self.report.bytes_per_element
        bucket = settings[BUCKET] * self.report.bytes_per_element
        return trained if trained <= bucket else min(bucket, self.sizes.block // 2)

    def reduce_buffer(self, settings: Settings) -> int:
        """The most bytes in one reduction: the gradients that waited, and those of one more block or module."""
        trained = self.sizes.trained_elements * self.report.bytes_per_element
        block_gradients = self.sizes.trained_in_block if self.gathers_blocks(settings) else 0
        return min(trained, self.pending_gradients(settings) + max(block_gradients, self.sizes.trained_in_module))

    def gathers_blocks(self, settings: Settings) -> bool:
        """Whether a block's weights are gathered together, and not one module at a time."""
        return bool(settings[PREFETCH] and settings[LIVE] and self.sizes.block)

    def moments(self, settings: Settings) -> list[tuple[int, int, int]]:
        """The activations, gathered weights and full-size gradients at each point where the peak may be."""
        sizes = self.sizes
        gathered = self.gathered(settings)
        most_activations = max(0, sizes.busiest - sizes.idle)
        if self.gathers_blocks(settings):
            activations_between = max(0, sizes.between_blocks - sizes.idle)
            gather_buffer = max(sizes.largest_joint_module, sizes.block)
            block_gradients = sizes.trained_in_block
            released = 0 if self.cache(settings) and self.reuses_after_backward else sizes.block
        else:
            activations_between = most_activations
            gather_buffer = sizes.largest_joint_module
            block_gradients = 0
            released = 0
        hpz_ranks = settings.get(HPZ, 1)
        if hpz_ranks > 1:
            gather_buffer = max(gather_buffer, sizes.largest_module)  # Even a lone weight is copied out.
            gathered += gathered // hpz_ranks  # A gather in flight also has a buffer for what crosses between nodes.
        pending = self.pending_gradients(settings)
        reduce_buffer = self.reduce_buffer(settings)
        in_flight = reduce_buffer if sizes.is_gpu else 0  # A GPU's stream may still be sending the previous buffer.
        if hpz_ranks > 1:
            in_flight += in_flight // hpz_ranks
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
    ranks_per_node: int
    offloads_parameters: bool
    offloads_optimizer: bool

    @classmethod
    def of(
        cls,
        reports: list[list[Report]],
        config: dict[str, Any] | None,
        ranks: int | None,
        ranks_per_node: int | None = None,
    ) -> Job:
        engines = sorted(map(_Engine.of, reports), key=lambda engine: -engine.sizes.trained_elements)
        sizes = engines[0].sizes
        if config is None:
            offloads_parameters = bool(sizes.offloads_parameters)
            offloads_optimizer = bool(sizes.offloads_optimizer)
        else:
            offloads_parameters = config_file.offloads(config, "offload_param")
            offloads_optimizer = config_file.offloads(config, "offload_optimizer")
        ranks = ranks or sizes.ranks
        if ranks_per_node is None:
            # A run on one node does not show how many more ranks that node could hold.
            ranks_per_node = sizes.ranks_per_node if 0 < sizes.ranks_per_node < sizes.ranks else ranks
        elif ranks % ranks_per_node:
            raise Zero3CkptError(
                f"{ranks} ranks do not fill nodes of {ranks_per_node}. Change --ranks-per-node or --ranks."
            )
        return cls(engines, config, ranks, ranks_per_node, offloads_parameters, offloads_optimizer)

    # Predicting the peak

    def breakdown(self, settings: Settings) -> dict[str, int]:
        """The bytes on one device, under the labels of the printed table."""
        labels = ["weight shards", "gradient shards", "master weights and optimizer states"]
        found = dict.fromkeys(labels, 0.0)
        for engine in self.engines:
            states = _states(engine, self.ranks, self.offloads_parameters, self.offloads_optimizer)
            for label, size in zip(labels, states, strict=True):
                found[label] += size
        if not self.offloads_parameters and (secondary := self._secondary_shards(settings)):
            found["hpZ's secondary shards"] = secondary
        if copies := max(engine.copied_by_gloo(settings) for engine in self.engines):
            found["gloo's copies of what is being sent"] = copies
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
        found[_STEP] = self._step_buffers() + sum(engine.gathered_in_step(settings) for engine in self.engines)
        return {name: math.ceil(size) for name, size in found.items()}

    def _secondary_shards(self, settings: Settings) -> float:
        hpz_ranks = settings.get(HPZ, 1)
        return sum(engine.report.model_bytes for engine in self.engines) / hpz_ranks if hpz_ranks > 1 else 0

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

    def _cache_share(self, settings: Settings, device: int) -> float:
        """The part of what the limits allow that the engines would keep on this device, from 0 to 1."""
        wanted = sum(
            min(engine.cache(settings), engine.report.model_bytes - engine.persistent(settings))
            for engine in self.engines
        )
        without_cache = {**settings, REUSE: 0}
        found = self.breakdown(without_cache)
        held = sum(size for label, size in found.items() if label not in (_ACTIVATIONS, _GATHERED, _REDUCED, _STEP))
        capacity = device - _BYTES_OUTSIDE_THE_ALLOCATOR * self.engines[0].sizes.is_gpu
        room = room_for_caches(capacity, held, self.peak(without_cache) - held)
        return 1 if wanted <= room else room / wanted

    def granted(self, settings: Settings, device: int) -> Settings:
        """The settings that have the same effect on a roomy device as these have on this one."""
        share = self._cache_share(settings, device)
        whole = max(engine.report.model_parameters for engine in self.engines)
        return settings if share == 1 else {**settings, REUSE: int(share * min(settings[LIVE], settings[REUSE], whole))}

    def _reserve(self, device: int) -> int:
        return int(device * _SHARE_LEFT_FREE) + _BYTES_OUTSIDE_THE_ALLOCATOR * self.engines[0].sizes.is_gpu

    # Predicting the traffic

    def traffic(self, settings: Settings) -> Traffic | None:
        """What all engines send in a step of the first one, or None if no such step was recorded."""
        step = self.engines[0].report.order
        if step is None:
            return None
        total = Traffic(0, 0)
        for engine in self.engines:
            if engine.report.order is not None:
                times = engine.report.order["times_seen"] / max(1, step["times_seen"])
                total += predict_traffic(engine.report, settings, self.ranks, self.ranks_per_node) * times
        return total

    # Choosing the settings

    def fit(self, device: int) -> Settings:
        usable = device - self._reserve(device)
        frugal = self._frugal()
        # The part of a step that was not watched may need all spare memory.
        if not advice.unseen(self.engines[0].report):
            fitting = [self._with_prefetch(hpz_ranks, device) for hpz_ranks in self._hpz_choices()]
            if options := [settings for settings in fitting if settings is not None]:
                return min(options, key=lambda settings: self.traffic(settings) or Traffic(0, 0))
        if self.peak(frugal) <= usable:
            return frugal
        raise Zero3CkptError(
            f"No settings fit. With the most frugal ones:\n{self.describe(frugal, device)}\n"
            + "\n".join(["What would fit:", *self._remedies(frugal, usable)])
        )

    def _hpz_choices(self) -> list[int]:
        """hpZ needs several whole nodes. Where it would be DeepSpeed's own, the choice is left to the user."""
        if not all(engine.sizes.has_plain_shards for engine in self.engines):
            return [self.engines[0].sizes.hpz_ranks]
        spans_nodes = 1 < self.ranks_per_node < self.ranks and self.ranks % self.ranks_per_node == 0
        return [1, self.ranks_per_node] if spans_nodes else [1]

    def _with_prefetch(self, hpz_ranks: int, device: int) -> Settings | None:
        """The settings with the largest limits that the cache would get, or None if there is no room for two blocks."""
        usable = device - self._reserve(device)
        watched = self.engines[0].watched_settings()
        block = self._block_elements()
        two_blocks = max(math.ceil(engine.two_blocks / engine.report.bytes_per_element) for engine in self.engines)
        whole = max(engine.report.model_parameters for engine in self.engines)
        limits = range(min(two_blocks, whole), whole + 1)

        def settings(threshold: int, live: int, reuse: int) -> Settings:
            chosen = {PERSISTENCE: threshold, BUCKET: block, PREFETCH: watched[PREFETCH] or block}
            return self._completed({**chosen, LIVE: live, REUSE: reuse}, hpz_ranks)

        def is_too_large(limit: int) -> bool:
            option = settings(watched[PERSISTENCE], limit, limit)
            return self.peak(option) > usable or self._cache_share(option, device) < 1

        if fitting_count := bisect.bisect_left(limits, True, key=is_too_large):
            limit = limits[fitting_count - 1]
            # Stock measures the distance between two uses, which may span forward and backward.
            return settings(watched[PERSISTENCE], limit, 2 * whole if limit == whole else limit)
        without_cache = [settings(threshold, limits[0], 0) for threshold in (watched[PERSISTENCE], 0)]
        return next((option for option in without_cache if self.peak(self.granted(option, device)) <= usable), None)

    def _frugal(self) -> Settings:
        bucket = max(1, self._block_elements() // 8)
        return self._completed({PERSISTENCE: 0, BUCKET: bucket, PREFETCH: 0, LIVE: 0, REUSE: 0}, hpz_ranks=1)

    def _block_elements(self) -> int:
        main = self.engines[0]
        return (main.sizes.block or main.sizes.largest_module) // main.report.bytes_per_element

    def _completed(self, settings: Settings, hpz_ranks: int) -> Settings:
        """Adds the automatic settings, and hpZ's unless that is off and has been off."""
        watched = self.engines[0].watched_settings()
        configured = watched[HPZ] if self.config is None else self.config[config_file.ZERO].get(HPZ, 1)
        if hpz_ranks > 1 or configured != 1:
            settings = {**settings, HPZ: hpz_ranks}
        return {**settings, **{key: watched[key] for key in self._automatic()}}

    def _automatic(self) -> list[str]:
        """The settings that the config leaves at "auto". They keep the values of the watched run."""
        if self.config is None:
            return []
        zero = self.config[config_file.ZERO]
        keys = (PERSISTENCE, BUCKET, PREFETCH, LIVE, REUSE)
        return [key for key in keys if zero.get(config_file.spelling(self.config, key)) == "auto"]

    def to_write(self, settings: Settings) -> Settings:
        return {key: value for key, value in settings.items() if key not in self._automatic()}

    def _remedies(self, frugal: Settings, usable: int) -> list[str]:
        found = self.breakdown(frugal)
        options = []
        if frugal[PREFETCH] and self.peak({**frugal, PREFETCH: 0}) <= usable:
            options.append(f'No prefetch: set {PREFETCH} to 0, in place of "auto".')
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
        settings = self.granted(settings, device)
        rows = {f"  {name}": size for name, size in self.breakdown(settings).items()}
        rows["predicted peak of a training step"] = self.peak(settings)
        rows["left free for the allocator and the driver"] = self._reserve(device)
        rows["the device"] = device
        lines = [f"{name:<46}{show_size(size):>10}" for name, size in rows.items()]
        title = f"On each of {self.ranks} ranks, with the patch on:"
        return "\n".join([title, *lines, *self._notes(settings)])

    def describe_traffic(self, settings: Settings, device: int) -> str:
        watched = self.engines[0].watched_settings()
        if self.ranks % max(1, watched[HPZ]):
            watched[HPZ] = 1
        before = self.traffic(self.granted(watched, device))
        after = self.traffic(self.granted(settings, device))
        if before is None or after is None:
            return "This report has no record of a whole step. Watch one to see the bytes that it will send."
        rows = [
            ("Sent in a step, with the patch on", "as watched", "as below"),
            ("  by each rank", show_size(before.by_each_rank), show_size(after.by_each_rank)),
        ]
        if self.ranks > self.ranks_per_node:
            label = f"  by each node of {self.ranks_per_node} ranks to the others"
            rows.append((label, show_size(before.between_nodes), show_size(after.between_nodes)))
        return "\n".join(f"{label:<46}{first:>10}{second:>12}" for label, first, second in rows)

    def _notes(self, settings: Settings) -> Iterator[str]:
        main = self.engines[0]
        config = self.config or {}
        yield f"The step's buffers are never held together with the three rows above them. The peak adds {_MARGIN:.0%}."
        if main.keeps_all(settings):
            yield "The whole model stays gathered from one optimizer step to the next."
        elif main.cache(settings):
            yield "A part of the memory that was free keeps weights gathered from one use to the next."
        elif not settings[PREFETCH]:
            yield "Prefetch is off, so computation waits for each gather."
        if self.offloads_parameters and (secondary := self._secondary_shards(settings)):
            yield f"hpZ's secondary shards take {show_size(secondary)} of host memory for each rank."
        if unseen := advice.unseen(main.report):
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
