"""Samples what is gathered at each module's forward and backward, with hooks that change nothing.

A parameter has leaked if ZeRO-3 still holds it for a module that is neither running, nor a caller of
the running one, nor in the latest recomputation. Stock and patched engines are judged alike.
"""

import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from deepspeed.accelerator import get_accelerator
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

from zero3_ckpt._compat import engines, module_tree, torch_internals
from zero3_ckpt._compat.checkpoints import Checkpoints
from zero3_ckpt._core.calls import graph
from zero3_ckpt._core.calls.tensors import find_side_results, find_tensors
from zero3_ckpt._core.param import IN_FLIGHT, is_sharded
from zero3_ckpt._core.state import is_held_by_a_tail, is_held_for_no_module
from zero3_ckpt._engine.patched import PatchedEngine
from zero3_ckpt._patches import patch
from zero3_ckpt.diagnostics import _probes
from zero3_ckpt.diagnostics._probes import Parameter
from zero3_ckpt.diagnostics._report.measurements import IN_USE, LEAKED, PERSISTENCE, PREFETCH, REUSE
from zero3_ckpt.diagnostics._report.report import Report
from zero3_ckpt.diagnostics._watching.footprint import FootprintMeter
from zero3_ckpt.diagnostics._watching.order_recorder import OrderRecorder
from zero3_ckpt.diagnostics._watching.timeline import Timeline

_MOST_ERROR_CHARACTERS = 200


@contextmanager
def watch(engine: Any) -> Iterator[Report]:
    """Measures what ZeRO-3 gathers in the steps inside the `with` block. It changes no result, but slows them.

    Args:
        engine: A ZeRO-3 engine, patched or not.

    Yields:
        The `Report`, which is filled in by the time that the block is left, by an exception too.

    Raises:
        Zero3CkptError: `engine` is not a ZeRO-3 engine.
    """
    watcher = Watcher(engine)
    completed = False
    try:
        yield watcher.report
        completed = True
    except BaseException as error:
        watcher.report.error = describe_error(error)
        raise
    finally:
        watcher.stop()
        watcher.report.completed = completed


def describe_error(error: BaseException) -> str:
    """Gives the error's type and the start of its message, on one line."""
    first_line = str(error).strip().partition("\n")[0][:_MOST_ERROR_CHARACTERS]
    return f"{type(error).__name__}: {first_line}" if first_line else type(error).__name__


class Watcher:
    """Owns the hooks that sample one engine, and the `Report` that they fill in."""

    def __init__(self, engine: Any, on_progress: Callable[[Report], None] = lambda report: None) -> None:
        offload = _probes.require_zero3(engine, "watch")
        self._on_progress = on_progress
        self._fetched_with = partial(_probes.fetched_with, blocks=_probes.blocks_of(engine))
        self._has_full_gradient = partial(_probes.has_full_gradient, engine)
        named = [(name, p) for name, p in module_tree.named_parameters(offload.module) if is_sharded(p)]
        self._sizes: dict[Parameter, int] = {p: p.ds_numel * p.element_size() for _, p in named}
        self._owners = {p: name.rpartition(".")[0] or "(root)" for name, p in named}
        self.report = Report(
            patched=PatchedEngine.of(engine) is not None,
            rank=engine.global_rank,
            model_parameters=sum(p.ds_numel for p in self._sizes),
            model_bytes=sum(self._sizes.values()),
            settings=_probes.settings(engine),
            model_class=type(offload.module).__name__,
            bytes_per_element=max(p.element_size() for p in self._sizes),
            has_optimizer=engines.optimizer_of(engine) is not None,
        )
        self._describe_model(engine)
        self._checkpoints = Checkpoints()
        self._region: set[nn.Module] = set()  # What the latest non-reentrant checkpoint has recomputed.
        self._gathered_data: dict[Parameter, StorageWeakRef] = {}
        self._running: list[nn.Module] = []
        self._callers: dict[nn.Module, set[nn.Module]] = defaultdict(set)
        self._recomputed: dict[int, tuple[int, set[nn.Module]]] = {}  # by task: for which node, and what
        self._reached: tuple[int, set[nn.Module]] = (-1, set())  # the running node, and whose output it made
        self._unreduced: set[Parameter] = set()
        self._bucketed: set[Parameter] = set()
        self._timeline = Timeline()
        self._plotted_peak = (False, -1)
        self._accelerator = get_accelerator() if get_accelerator().device_name() != "cpu" else None
        self._earlier_device_peak = self._accelerator.max_memory_allocated() if self._accelerator else 0
        self._stopped = False
        self._undo = undo = ExitStack()
        self._footprint = FootprintMeter(undo, engine, self._sizes, self.report)
        self._order = OrderRecorder(engine, self._sizes, self.report)
        before, during, after = map(_as_hook, (self._before_forward, self._before_release, self._after_forward))
        for module in module_tree.modules(offload.module):
            undo.enter_context(nn.Module.register_forward_pre_hook(module, before, prepend=True))
            undo.enter_context(nn.Module.register_forward_hook(module, during, prepend=True, always_call=True))
            undo.enter_context(nn.Module.register_forward_hook(module, after, always_call=True))
        if (optimizer := engines.optimizer_of(engine)) is not None:
            _probes.on_gradient_delivered(undo, engine, self._delivered)
            patch(undo, optimizer, "optimizer.step", self._step)
        _probes.when_destroyed(undo, offload)
        undo.callback(self._finish)

    def _describe_model(self, engine: Any) -> None:
        report = self.report
        by_size = Counter[int]()
        for parameter, size in self._sizes.items():
            by_size[parameter.ds_numel] += size
            if parameter.ds_persist and parameter.ds_numel > report.settings[PERSISTENCE]:
                report.inherited_persistent_bytes += size
        report.tensor_sizes = sorted(by_size)
        report.bytes_of_each_size = [by_size[size] for size in report.tensor_sizes]
        report.reduce_bucket_bytes = int(engine.zero_reduce_bucket_size()) * report.bytes_per_element

    def stop(self) -> None:
        self._undo.close()

    def publish(self) -> None:
        """Brings the report up to date with a step that has not ended."""
        self._keep_timeline()
        self._on_progress(self.report)

    def _keep_timeline(self) -> None:
        """The report shows the step with the highest peak."""
        timeline = self._timeline
        peak = (timeline.backward_starts_at is not None, max(timeline.points, default=-1))
        if peak >= self._plotted_peak:
            self._plotted_peak = peak
            self.report.timeline = list(timeline.points)
            self.report.backward_starts_at = timeline.backward_starts_at

    def _finish(self) -> None:
        self._stopped = True  # a graph may outlive the watch
        if not self.report.has_optimizer:
            self._order.stepped()
        self.publish()

    def _before_forward(self, module: nn.Module, args: Any) -> None:
        self._callers[module].update(self._running[-1:])
        task = torch_internals.graph_task_id()
        if task != torch_internals.NO_GRAPH_TASK:
            if self._recomputed.get(task, (None,))[0] != _position():
                self._recomputed[task] = (_position(), set())
                self._region = set()
            if self._checkpoints.is_recomputing():
                self._region.add(module)
            self._recomputed[task][1].add(module)
        elif not self._running:
            self._forget_backward()
            self._footprint.forward_begins()
            if not self.report.has_optimizer:
                self._keep_timeline()
                self._timeline = Timeline()  # With no steps to show, the chart shows one call.
        self._running.append(module)
        self._order.forward_began(module)
        if module in self._footprint.blocks:
            self._footprint.sample_between_blocks()

    def _before_release(self, module: nn.Module, args: Any, output: Any) -> None:
        self._order.forward_ending(module, find_tensors(output))
        self._sample(module)
        if not torch.is_grad_enabled() or torch_internals.in_backward():
            return
        for parameter in self._fetched_with(module):
            if parameter in self._sizes and not _probes.is_its_own_shard(parameter):
                self._gathered_data[parameter] = StorageWeakRef(_probes.storage_of(parameter))

    def _count_saved_weights(self) -> None:
        """Gathered data that outlives its release is kept by a saved view. A saved cast is not seen."""
        alive = (p for p, data in self._gathered_data.items() if not data.expired() and not _probes.is_gathered(p))
        self.report.saved_by_autograd_bytes = max(
            self.report.saved_by_autograd_bytes, sum(map(self._sizes.__getitem__, alive))
        )
        self._gathered_data.clear()

    def _after_forward(self, module: nn.Module, args: Any, output: Any) -> None:
        if self._running and self._running[-1] is module:
            self._running.pop()
            self._order.forward_ended(find_tensors(output) or find_side_results(module, args))
        if not self._running:
            self._count_saved_weights()
            self._footprint.follow_backward(find_tensors(output))
            if not torch_internals.in_backward():
                self._forward_ended(output)
        if module in self._footprint.blocks:
            for node in graph.exits(find_tensors(output), 0):
                node.register_prehook(self._footprint.sample_between_blocks)
        if self._fetched_with(module) or not self._running:
            for node in {tensor.grad_fn for tensor in find_tensors(output)}:
                if node is not None:
                    node.register_prehook(partial(self._reach, module))
                    node.register_hook(lambda *_: self._sample(module))  # stock gathers inside the node

    def _forward_ended(self, output: Any) -> None:
        # If a forward raises, torch runs the hooks with no output while it handles the error.
        error = sys.exc_info()[1] if output is None else None
        self.report.error = "" if error is None else describe_error(error)
        if not self.report.has_optimizer:
            self.publish()  # No step will come to do this.

    def _reach(self, module: nn.Module, _: Any) -> None:
        if self._reached[0] != _position():
            self._reached = (_position(), set())
        self._reached[1].add(module)
        if module not in self._region and self._fetched_with(module):
            self._region = set()  # Backward has left the region, so its weights are no longer needed.
        if torch_internals.accumulates_every_gradient():
            self._unreduced.update(p for p in self._fetched_with(module) if p.requires_grad)
        self._sample(module)

    def _delivered(self, parameter: Parameter) -> None:
        self._unreduced.discard(parameter)
        self._bucketed.add(parameter)

    def _step(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = step(*args, **kwargs)
        self.report.steps += 1
        self._footprint.stepped()
        self._order.stepped()
        self._sample_device()
        self.publish()
        self._timeline = Timeline()
        self._running.clear()
        self._forget_backward()
        return result

    def _forget_backward(self) -> None:
        self._recomputed.clear()
        self._region.clear()
        self._unreduced.clear()
        self._reached = (-1, set())

    def _sample(self, module: nn.Module) -> None:
        if self._stopped:
            return
        report = self.report
        in_backward = torch_internals.in_backward()
        gathered = list(filter(_probes.is_gathered, self._sizes))
        total = sum(map(self._sizes.__getitem__, gathered))
        active = self._with_callers({*self._running, *self._reached[1]})
        in_use = self._parameters_of(active.union(*(found for _, found in self._recomputed.values())))
        # When a recomputation starts, the module that backward reached last is either done or in the region.
        current = self._with_callers({*self._running}) if self._running else active
        # Blocks do not count here, because low enough settings split them.
        needed = {p for other in current | self._region for p in _probes.fetched_with(other) if p in self._sizes}
        needed.update(p for p in gathered if p.ds_active_sub_modules and is_held_by_a_tail(p))
        if sum(map(self._sizes.__getitem__, needed)) > sum(report.needed_at_once.values()):
            report.needed_at_once = self._by_module(needed)
        leaked = set()
        if self._fetched_with(module):  # elsewhere, a release may be pending until the next fetch
            idle = (p for p in gathered if p.ds_active_sub_modules and not p.ds_persist and p not in in_use)
            leaked = {p for p in idle if not is_held_for_no_module(p)}
        if sum(map(self._sizes.__getitem__, leaked)) > report.leaked_bytes:
            report.leaking_modules = self._by_module(p for p in gathered if p in leaked)
        if total > (report.backward_peak_bytes if in_backward else report.forward_peak_bytes):
            setattr(report, "backward_peak_bytes" if in_backward else "forward_peak_bytes", total)
            if in_backward or not report.backward_peak_bytes:
                by_reason = defaultdict(list)
                for parameter in gathered:
                    by_reason[LEAKED if parameter in leaked else self._reason(parameter)].append(parameter)
                report.holders = {reason: self._by_module(found) for reason, found in by_reason.items()}
        if in_backward:
            self._bucketed = {p for p in self._bucketed if self._has_full_gradient(p)}
            waiting = self._bucketed | (self._unreduced - in_use)
            report.gradient_peak_bytes = max(report.gradient_peak_bytes, sum(self._sizes.get(p, 0) for p in waiting))
        self._footprint.sample(in_autograd=self._unreduced - in_use)
        turned = in_backward and self._timeline.backward_starts_at is None
        self._timeline.add(total, in_backward)
        self._sample_device()
        if turned:
            self.publish()

    def _sample_device(self) -> None:
        """Leaves the device's own peak counter alone, which the user may be reading too."""
        if self._accelerator is not None:
            peak = self._accelerator.max_memory_allocated()
            seen = peak if peak != self._earlier_device_peak else self._accelerator.memory_allocated()
            self.report.device_peak_bytes = max(self.report.device_peak_bytes or 0, seen)

    def _with_callers(self, modules: set[nn.Module]) -> set[nn.Module]:
        queue = list(modules)
        while queue:
            callers = self._callers[queue.pop()] - modules
            modules |= callers
            queue += callers
        return modules

    def _reason(self, parameter: Parameter) -> str:
        settings = self.report.settings
        if parameter.ds_persist:
            return PERSISTENCE
        if parameter.ds_active_sub_modules or parameter.is_external_param:
            return IN_USE
        if parameter.ds_status is IN_FLIGHT:
            return PREFETCH
        return REUSE if settings[REUSE] else PREFETCH if settings[PREFETCH] else IN_USE

    def _by_module(self, parameters: Any) -> dict[str, int]:
        sizes: Counter[str] = Counter()
        for parameter in parameters:
            sizes[self._owners[parameter]] += self._sizes[parameter]
        return dict(sizes)

    def _parameters_of(self, modules: set[nn.Module]) -> set[Parameter]:
        return {parameter for module in modules for parameter in self._fetched_with(module)}


def _position() -> int:
    node = torch_internals.current_node()
    return -1 if node is None else node._sequence_nr()


def _as_hook(method: Any) -> Any:
    """A function, because copying a model would copy a bound method's object."""
    return torch.compiler.disable(lambda *args: method(*args))
