"""Chooses the tests for runs that have time for only a part of them."""

import argparse
import re
import zlib
from collections import defaultdict

# These get the mark `second_device`, as any test can by itself. Each entry is the start of some tests' ids.
# A test that raises inside a backward does not belong here, because that aborts a rank on the second device.
SECOND_DEVICE_CORE = (
    "test_basics.py",
    "test_gradients.py",
    "test_forward_edits.py::test_an_e",
    "test_forward_edits.py::test_a_late_edit_in_bf16",
    "test_forward_edits.py::test_a_late_edit_of_a_kept_weight",
    "test_options.py::test_options_match_plain_pytorch[parameter_offload",
    "test_options.py::test_options_match_plain_pytorch[optimizer_offload",
    "test_options.py::test_options_match_plain_pytorch[overlap_comm",
    "test_options.py::test_the_ready_configs",
    "test_options.py::test_fp16_with_an_overflow_step",
    "test_options.py::test_autocast",
    "test_options.py::test_deepspeeds_own_autocast",
    "test_whole_weights.py::test_it_does_what_plain_pytorch_does",
    "test_whole_weights.py::test_an_edit_reaches_the_master_copy",
    "test_zero_init.py",
    "test_lone_reads.py::test_plain_code",
    "test_libraries.py::test_packed_weights",
)
# The second device's collectives take a tensor's memory without torch's dispatcher, so they cannot see a lazy view.
BEYOND_THE_SECOND_DEVICE = "collectives_on_weights"

# A test of each feature. These get the mark `feature`, and run on every other release of torch and in the GPU check.
FEATURES = {
    "training": "test_basics.py::test_weights_match_plain_pytorch[two_ranks-reentrant]",
    "non-reentrant checkpoints": "test_basics.py::test_weights_match_plain_pytorch[two_ranks-nonreentrant]",
    "selective checkpoints": "test_torch_features.py::test_selective_checkpoints_on_sequences",
    "saved views": "test_memory.py::test_rebuilt_weights_give_the_right_gradient",
    "the cache": "test_keeping.py::test_what_is_kept_follows_a_change",
    "uneven evaluation": "test_uneven_evaluation.py::test_a_token_takes_no_collective_and_no_comparison",
    "several engines": "test_several_engines.py::test_shared_parameters",
    "fp16": "test_options.py::test_fp16_with_an_overflow_step",
    "offload": "test_freezing.py::test_offload_changes_neither_freezing_nor_clipping",
    "freezing": "test_freezing.py::test_frozen_layers_rest_and_train_again",
    "fused Adam": "test_freezing.py::test_torchs_fused_adam_matches_ddp",
    "clipping": "test_clipping.py::test_every_kind_of_clipping_matches_ddp",
    "groups": "test_optimizer_groups.py::test_each_group_keeps_its_own_options_and_schedule",
    "optimizers": "test_optimizers.py::test_each_placement_matches_plain_pytorch",
    ".grad": "test_grad_views.py::test_every_use_matches_ddp",
    "loss.backward": "test_gradients.py::test_loss_backward_under_accumulation_is_right_or_refused",
    "zero_grad": "test_zero_grad.py::test_a_gan_trains_like_plain_pytorch",
    "edits in forward": "test_forward_edits.py::test_an_edit_that_starts_later",
    "writes": "test_whole_weights.py::test_the_import_alone_does_the_same",
    "casts": "test_casts.py::test_training_goes_on_in_the_new_dtype",
    "lone reads": "test_lone_reads.py::test_plain_code_works_on_sharded_weights",
    "the end of a job": "test_lone_reads.py::test_the_other_rank_has_come_to_its_end",
    "zero.Init": "test_zero_init.py::test_a_teacher_without_an_engine_runs_in_flat_memory_and_can_get_one_later",
    "hpZ": "test_hpz.py::test_two_branches_match_plain_pytorch",
    "resuming": "test_resume.py::test_it_follows_plain_pytorch_and_leaves_the_files_alone[3]",
    "saving": "test_saving.py::test_a_failed_save_raises_on_every_rank_and_changes_nothing",
    "uneven ranks": "test_uneven_ranks.py::test_unequal_sampling_with_the_loops_own_collectives",
    "skipped batches": "test_skipped_batches.py::test_the_job_goes_on_to_the_right_weights",
    "the self-check": "test_self_check.py::test_a_fault_stops_the_step_on_every_rank_by_default",
    "the rank guard": "test_rank_guard.py::test_ranks_on_different_blocks_both_name_both",
    "the report": "test_watch.py::test_stock_names_the_leaking_modules_and_patched_none",
    "the variable": "test_auto.py::test_the_variable_decides",
    "torch.compile": "test_torch_features.py::test_torch_compile",
    "plain models": "test_plain_models.py::test_linear_layers_can_be_converted[compile]",
    "accelerate": "test_accelerate.py::test_a_loop_matches_ddp",
    "Trainer": "test_trainer.py::test_trainer_trains_saves_and_resumes",
}
SLICES = 64  # A CI run takes one of this many parts of the slow cases that it would not run otherwise.


def is_in_second_device_core(item):
    is_listed = item.nodeid.removeprefix("tests/integration/").startswith(SECOND_DEVICE_CORE)
    return is_listed and BEYOND_THE_SECOND_DEVICE not in item.nodeid


def is_slow(item):
    return item.get_closest_marker("slow") is not None


def by_function(items):
    cases = defaultdict(list)
    for item in items:
        cases[item.nodeid.partition("[")[0]].append(item)
    return list(cases.values())


def features(items):
    """For each entry of `FEATURES`, its first case that is not slow, or else its first."""
    found = []
    for start in FEATURES.values():
        cases = [item for item in items if item.nodeid.startswith(f"tests/integration/{start}")]
        found += sorted(cases, key=is_slow)[:1]
    return found


def quick(items):
    """The unit tests, the features, and one case of each test that is marked `core`. None of them is slow."""
    usual = [item for item in items if not is_slow(item)]
    chosen = {item for item in usual if item.path.parent.name == "unit" or item.get_closest_marker("feature")}
    return chosen | {cases[0] for cases in by_function(usual) if cases[0].get_closest_marker("core")}


def rest(items, turn):
    """What CI runs after `quick`: the other usual cases, one of each test that has only slow ones, and a slice."""
    chosen = {item for item in items if not is_slow(item)}
    for cases in by_function(items):
        if all(map(is_slow, cases)):
            chosen.add(cases[turn % len(cases)])
    others = [item for item in items if item not in chosen]
    return chosen.union(take_slice(others, turn % SLICES + 1, SLICES)) - quick(items)


def checks_every_step(test_id):
    """Half of the tests run the self-check in every step, and the others leave it at its default."""
    return zlib.crc32(test_id.encode()) % 2 == 0


def parse_slice(text):
    """Turns "3/16" into (3, 16)."""
    found = re.fullmatch(r"(\d+)/(\d+)", text)
    if not found or not 1 <= int(found[1]) <= int(found[2]):
        raise argparse.ArgumentTypeError(f"{text!r} is no slice. Give K/N with K from 1 to N, such as 3/16.")
    return int(found[1]), int(found[2])


def take_slice(items, number, count):
    """Deals the tests out in turn. Neighbours cost about the same, and so the slices do too."""
    return items[number - 1 :: count]
