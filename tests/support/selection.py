"""Chooses the tests for runs that have time for only a part of them."""

import argparse
import re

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


def is_in_second_device_core(item):
    is_listed = item.nodeid.removeprefix("tests/integration/").startswith(SECOND_DEVICE_CORE)
    return is_listed and BEYOND_THE_SECOND_DEVICE not in item.nodeid


def parse_slice(text):
    """Turns "3/16" into (3, 16)."""
    found = re.fullmatch(r"(\d+)/(\d+)", text)
    if not found or not 1 <= int(found[1]) <= int(found[2]):
        raise argparse.ArgumentTypeError(f"{text!r} is no slice. Give K/N with K from 1 to N, such as 3/16.")
    return int(found[1]), int(found[2])


def take_slice(items, number, count):
    """Deals the tests out in turn. Neighbours cost about the same, and so the slices do too."""
    return items[number - 1 :: count]
