"""Turns a report's figures into a verdict, and into settings that fit a budget."""

import json
import math

from zero3_ckpt._errors import Zero3CkptError
from zero3_ckpt.diagnostics._report.measurements import (
    IN_USE,
    LIVE,
    PERSISTENCE,
    PREFETCH,
    REUSE,
    Measurements,
    Settings,
)
from zero3_ckpt.diagnostics._report.replay import Replay
from zero3_ckpt.diagnostics._report.sizes import largest, show_size

_LARGE_SHARE = 0.25  # The verdict mentions whatever takes at least this fraction of the model's size.
_DEFAULT_PREFETCH = 50_000_000
_ADD_PATCH = "Put `import zero3_ckpt.patch` above deepspeed.initialize, or start the job with `zero3-ckpt run`."


def share(report: Measurements, size: int) -> float:
    return size / report.model_bytes if report.model_bytes else 0.0


def needed_at_once(report: Measurements) -> dict[str, int]:
    """The bytes, by module, that have to be gathered together whatever the settings."""
    if report.needed_at_once or not report.holders:
        return report.needed_at_once
    # A report from release 0.1 knows only what was gathered at the peak, so at least its largest module is needed.
    held = [item for modules in report.holders.values() for item in modules.items()]
    name, size = max(held, key=lambda item: item[1], default=("", 0))
    return max(report.holders.get(IN_USE, {}), {name: size}, key=lambda modules: sum(modules.values()))


def lacks_backward(report: Measurements) -> bool:
    """Whether a backward is missing from the report. None is expected of an engine without an optimizer."""
    return report.has_optimizer and not report.backward_peak_bytes


def unfinished(report: Measurements) -> str | None:
    """A sentence that says how the run ended, or None if it completed."""
    if report.completed:
        return None
    ending = f"crashed ({report.error})" if report.error else "crashed, was killed or is still going"
    return f"Unfinished: the run {ending}, so the true peaks may be higher."


def smallest_budget(report: Measurements) -> int:
    """The bytes that stay gathered at the peak even under the most frugal settings."""
    needed = sum(needed_at_once(report).values())
    if needed and lacks_backward(report):  # A checkpoint's backward needs a whole block at once.
        needed = max(needed + report.footprint.get("block", 0), report.footprint.get("largest_module", 0))
    return min(report.model_bytes, needed + report.inherited_persistent_bytes)


def needed_with_prefetch(report: Measurements) -> int:
    """The bytes that prefetch gathers whatever the limits, if blocks are whole: the block in use and the next one."""
    floor = smallest_budget(report)
    block = report.footprint.get("block", report.model_bytes)  # Releases before 0.3 did not save these sizes.
    largest_module = report.footprint.get("largest_module", floor)
    if report.order is None:
        return floor + block + max(block, largest_module)
    # A step that was not recorded may call the two largest one after the other.
    two_largest = max(floor, block, largest_module) + max(block, report.footprint.get("second_module", floor))
    replay = Replay(report.order, {PREFETCH: 1, LIVE: 2 * report.model_parameters, REUSE: 0, PERSISTENCE: 0})
    recorded = max((one_pass.most_needed_bytes() for one_pass in replay.distinct_passes), default=0)
    return max(two_largest, recorded + report.inherited_persistent_bytes)


def unseen(report: Measurements) -> str | None:
    """A sentence that says which part of a step the run did not reach, or None if it reached them all."""
    if not report.has_optimizer:
        if report.completed:
            return None
        return "This engine has no optimizer, and its largest call may not have been seen."
    if not report.backward_peak_bytes:
        allowance = "One block is allowed for that." if report.footprint else "This report is too old to say how much."
        return (
            "No backward was seen, so gradients and later activations are not in the figures, and a checkpoint may "
            f"need more weights at once than forward did. {allowance}"
        )
    if not report.completed and not report.steps:
        return "The run ended before its first optimizer step, so the end of backward and the step were not seen."
    return None


def suggest(report: Measurements, budget: float) -> Settings:
    """Divides a budget of gathered bytes among the settings.

    Beside its persistent weights, a patched engine gathers what stage3_max_live_parameters allows or what it needs,
    whichever is more. It needs more with prefetch on. Persistent weights get up to half of what is spare.
    """
    floor = smallest_budget(report)
    if not floor or not report.model_parameters:
        raise Zero3CkptError(" ".join(_nothing_ran(report)))
    if not floor <= budget:
        beside = ", beside those that an earlier engine made persistent" if report.inherited_persistent_bytes else ""
        raise Zero3CkptError(
            f"No settings fit a budget of {budget} bytes. The smallest that can be met is {floor} bytes "
            f"({show_size(floor)}), for the weights of {largest(needed_at_once(report))}, which are needed "
            f"together{beside}. To go lower, checkpoint smaller regions or split the largest module. "
            f"{unseen(report) or ''}".rstrip()
        )
    threshold = report.settings.get(PERSISTENCE, 0)
    whole = report.model_parameters
    if budget >= report.model_bytes:
        return {REUSE: 2 * whole, LIVE: whole, PREFETCH: _DEFAULT_PREFETCH, PERSISTENCE: threshold}
    two_blocks = needed_with_prefetch(report)
    spare = int(budget - (two_blocks if two_blocks <= budget else floor))
    persistent = 0
    fitting_threshold = 0
    for elements, size in zip(report.tensor_sizes, report.bytes_of_each_size, strict=False):
        if elements > threshold or persistent + size > spare // 2:
            break
        persistent += size
        fitting_threshold = elements
    if two_blocks <= budget:
        live_bytes = int(budget) - persistent - report.inherited_persistent_bytes
    else:
        # A block that exceeds the live limit is split. So the one in use adds at most that limit to the floor, and
        # the next one is within the limit too, unless it is a single module.
        left = spare - persistent
        live_bytes = max(0, min(left // 2, left - report.footprint.get("largest_module", floor)))
    live = live_bytes // (report.bytes_per_element or math.ceil(report.model_bytes / whole))
    return {REUSE: live, LIVE: live, PREFETCH: min(live, _DEFAULT_PREFETCH), PERSISTENCE: fitting_threshold}


def patch_reason(report: Measurements) -> str | None:
    """What the patch would save on a stock engine, if anything."""
    large = _LARGE_SHARE * report.model_bytes
    if report.leaked_bytes:
        return "parameters leak"
    if report.saved_by_autograd_bytes >= large:
        return "autograd keeps released weights alive"
    if report.gradient_peak_bytes >= large > report.reduce_bucket_bytes:
        return "full-size gradients wait"
    return None


def need_for_patch(report: Measurements) -> str:
    if report.patched:
        return "It is on. Watch a run with ZERO3_CKPT=0 to see what it saves."
    if reason := patch_reason(report):
        return f"Yes: {reason}."
    if not report.completed or lacks_backward(report):
        return "Unknown, since no whole run was seen. If it crashed in backward, try the patch."
    if sum(report.kept_bytes.values()) >= _LARGE_SHARE * report.model_bytes:
        return "Unknown, since the settings keep so much that they could hide a leak. Lower them and watch again."
    return "Not for memory."


def judge(report: Measurements) -> tuple[str, str]:
    """The verdict and the next step."""
    if not report.forward_peak_bytes and not report.backward_peak_bytes:
        return _nothing_ran(report)
    found, next_step = _main_finding(report)
    if report.leaked_bytes:
        opening = f"Leak: {share(report, report.leaked_bytes):.0%} of the model stayed gathered after its backward."
        if ending := unfinished(report):
            found.insert(0, ending)
    elif ending := unfinished(report):
        opening = ending
        if missed := unseen(report):
            found.insert(0, missed)
        next_step = next_step or ("Read the job's error." if report.patched else _ADD_PATCH)
    elif lacks_backward(report):
        opening = "No leak in forward, and no backward ran."
        next_step = next_step or "Watch a whole training step."
    else:
        opening = "No leak." if report.patched or patch_reason(report) is None else "Wasted memory."
    elsewhere = "If memory is still short, look at activations and optimizer states: docs/out-of-memory.md."
    return " ".join([opening, *found]), next_step or elsewhere


def _nothing_ran(report: Measurements) -> tuple[str, str]:
    verdict = "No module ran while this engine was watched."
    if ending := unfinished(report):
        return f"{ending} {verdict}", "Read the job's error."
    return verdict, "Put a forward and a backward inside the watch."


def _main_finding(report: Measurements) -> tuple[list[str], str]:
    """The sentences that say where memory goes, and the advice that follows from them."""
    found = []
    steps = []
    if report.leaked_bytes and report.patched:
        steps.append("Please report this, with this table and the output of `zero3-ckpt check`.")
    elif not report.patched and patch_reason(report):
        steps.append(_ADD_PATCH)
    if (saved := share(report, report.saved_by_autograd_bytes)) >= _LARGE_SHARE:
        found.append(f"Autograd keeps {saved:.0%} of the model alive after its release.")
    if share(report, report.gradient_peak_bytes) >= _LARGE_SHARE:
        found.append("Much of the model's gradient waits at full size.")
        steps.append("Lower reduce_bucket_size, and leave ZERO3_CKPT_EAGER_REDUCE on.")
    if report.inherited_persistent_bytes:
        found.append(f"An earlier engine on this model left {show_size(report.inherited_persistent_bytes)} persistent.")
        steps.append(f"Lower {PERSISTENCE} in that engine's config too.")
    kept = share(report, sum(report.kept_bytes.values()))
    if kept >= _LARGE_SHARE:
        found.append(f"Settings keep {kept:.0%} of the model gathered by design.")
        budget = max(4 * smallest_budget(report), report.model_bytes // 10)
        budget = max(smallest_budget(report), min(budget, report.model_bytes // 2))
        if budget and report.model_parameters:
            values = json.dumps(suggest(report, budget))
            steps.append(
                f"To gather at most {show_size(budget)} with the patch on, put these into zero_optimization: {values}"
            )
    if report.patched and share(report, report.kept_bytes[PREFETCH]) >= _LARGE_SHARE:
        found.append(f"Prefetch gathers the next block whatever the limits, unless {PREFETCH} is 0.")
    return found, " ".join(steps)
