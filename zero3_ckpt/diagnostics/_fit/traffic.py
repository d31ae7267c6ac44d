"""Predicts the bytes that one step of a patched engine sends, from the plan that its prefetcher would follow."""

import itertools
import math
from collections import Counter
from dataclasses import dataclass

from zero3_ckpt._core.gathers.history import History, Prediction
from zero3_ckpt._core.gathers.plan import Plan
from zero3_ckpt.diagnostics._report.measurements import HPZ, Measurements, Settings
from zero3_ckpt.diagnostics._report.replay import RecordedWeight, Replay, ReplayedPass

_STEPS_TO_SETTLE = 3  # The first step has no plan, and the second starts with an empty cache.


@dataclass(frozen=True, order=True)
class Traffic:
    """The bytes in a step's all-gathers and reduce-scatters. The slower link comes first, so that less is quicker."""

    between_nodes: int  # What one node sends to the others.
    by_each_rank: int

    def __add__(self, other: "Traffic") -> "Traffic":
        return Traffic(self.between_nodes + other.between_nodes, self.by_each_rank + other.by_each_rank)

    def __mul__(self, times: float) -> "Traffic":
        return Traffic(round(times * self.between_nodes), round(times * self.by_each_rank))


def predict_traffic(report: Measurements, settings: Settings, ranks: int, ranks_per_node: int) -> Traffic:
    gathers, reductions = predict_gathers_and_reductions(report, settings, ranks, ranks_per_node)
    return gathers + reductions


def predict_gathers_and_reductions(
    report: Measurements, settings: Settings, ranks: int, ranks_per_node: int
) -> tuple[Traffic, Traffic]:
    """Assumes rings, in which a rank sends one shard for each other rank, and each node has one link out."""
    assert report.order is not None
    replay = Replay(report.order, settings)
    gather_counts = _count_gathers(replay, ends_in_step=report.has_optimizer)
    reduction_counts = Counter(weight for one_pass in replay.passes for weight in one_pass.reduced)
    # Under hpZ, each group of ranks holds the whole model in its secondary shards. Otherwise a rank is its own group.
    group_size = settings.get(HPZ, 1) if 1 < settings.get(HPZ, 1) < ranks else 1
    groups = ranks // group_size

    def sent(shard_bytes: int, times: int, times_across_groups: int) -> Traffic:
        across_groups = times_across_groups * shard_bytes * (groups - 1)
        in_group = times * shard_bytes * groups * (group_size - 1)
        between_nodes = across_groups * min(group_size, ranks_per_node) if ranks > ranks_per_node else 0
        return Traffic(between_nodes, across_groups + in_group)

    gathers = reductions = Traffic(0, 0)
    for weight in replay.weights:
        shard = math.ceil(weight.size / ranks)
        count = fetch_count = gather_counts[weight]
        if group_size > 1 and not weight.is_persistent:
            fetch_count = min(count, 1) if weight.trained_by else 0  # A secondary shard lasts until it is changed.
        gathers += sent(shard * weight.bytes_each, count, fetch_count)
        reductions += sent(shard * weight.gradient_bytes_each, reduction_counts[weight], reduction_counts[weight])
    return gathers, reductions


def _count_gathers(replay: Replay, ends_in_step: bool) -> Counter[RecordedWeight]:
    """How often each weight is gathered in a step that is like the ones before it."""
    # DeepSpeed gathers the persistent weights again after each optimizer step.
    persistent = Counter(weight for weight in replay.weights if weight.is_persistent and ends_in_step)
    if not replay.sizes.prefetches:
        uses = (zip(one.record.uses, one.held_before, strict=True) for one in replay.passes)
        return persistent + Counter(w for use, held in itertools.chain(*uses) for w in use if w not in held)
    history: History[RecordedWeight] = History(replay.sizes)
    kept: set[RecordedWeight] = set()
    for _ in range(_STEPS_TO_SETTLE):
        counts = persistent.copy()
        for one_pass in replay.passes:
            record = one_pass.record
            prediction = history.predict(record.kind)
            if prediction is None or prediction.expected.uses != record.uses:
                prediction = Prediction(record, Plan([record], ends_in_step, replay.sizes), first_slot=0)
            gathered, kept = _follow(prediction, one_pass, kept)
            counts.update(gathered)
            history.record(record.kind, list(record.uses))
        history.step_ended()
        kept = {weight for weight in kept if not weight.trained_by}
    return counts


def _follow(
    prediction: Prediction[RecordedWeight], one_pass: ReplayedPass, kept: set[RecordedWeight]
) -> tuple[list[RecordedWeight], set[RecordedWeight]]:
    """Returns what one pass gathers, and what it leaves for the next. `kept` is what the last one has left."""
    plan = prediction.plan
    slots = plan.slots[prediction.first_slot : prediction.first_slot + len(prediction.expected.buckets)]
    first = slots[0]
    kept = {w for w in kept if w in first.bucket.weights or (plan.has(w) and plan.is_gathered(w, first))}
    gathered = []
    # A plan does not know what open calls hold, such as a checkpoint of several blocks.
    held = [*one_pass.held_by_bucket, set()]
    for position, slot in enumerate(slots):
        following = () if slot.following is None else slot.following.weights
        for weight in itertools.chain(slot.bucket.weights, following, *slot.early):
            if weight not in kept:
                gathered.append(weight)
                kept.add(weight)
        for weight in held[position].union(slot.bucket.weights) - held[position + 1]:
            if not (weight in slot.kept if weight in slot.bucket.weights else plan.is_gathered(weight, slot)):
                kept.discard(weight)
    return gathered, kept
