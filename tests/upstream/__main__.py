"""Runs DeepSpeed's own stage 3 tests patched, and lists those that pass only on stock."""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

from tests.support import commands, ranks

FOLDERS = ["unit/runtime/zero", "unit/v1/zero"]
# These need a GPU, a compiler or a download, or are about other stages.
LEFT_OUT = ["nvme", "offload_states", "offloadpp", "zeropp", "stage2", "zero2"]
EMPTY = "It wants a released weight to look empty, where the patch shows its true shape."
EXPECTED = {
    "TestZeroGatheredParametersFree": EMPTY,
    "TestScatterGather": EMPTY,
    "test_wrapper_and_parameter_storage_lifecycle": EMPTY,
    "test_training_partition_cache": EMPTY,
    "test_ext_param_return": "It wants a returned bias to stay gathered, where the patch returns an alias of its data.",
    "TestHookAttributeDelegation": "It reads a counter of the hooks that the patch replaces.",
    "test_prefetching": "It wants each layer to stay gathered after its call, at a reuse distance of 0.",
    "test_checkpoint_external_parameter_lifecycle": "It too wants a returned parameter to stay gathered.",
    "test_multi_bucket_flush": "It wants two ways of reducing to round alike.",
    "test_non_reentrant_single_count_call": "It counts calls from the gradient hooks that the patch replaces.",
    "test_no_grad_input_error": "It expects stock's refusal of an input that the patch accepts.",
}


def outcomes(folder, targets, **variables):
    if not targets:
        return {}
    log = folder / "outcomes"
    log.write_text("")
    variables = {"ZERO3_CKPT": "1", "OUTCOMES": str(log), "DS_ACCELERATOR": "cpu", "LOCAL_SIZE": "2", **variables}
    environment = commands.environment(**ranks.ENVIRONMENT, **variables, DS_UNITTEST_TIMEOUT="120")
    words = [sys.executable, "-m", "pytest", "-p", "tests.upstream.plugin", "--tb=short", *targets]
    code = subprocess.run(words, cwd=folder, env=environment).returncode
    found = dict(map(json.loads, log.read_text().splitlines()))
    if code not in (0, 1) or "not run" in found.values():
        sys.exit("DeepSpeed's tests could not be run to their end.")
    return found


def main(checkout, chosen):
    with tempfile.TemporaryDirectory() as temporary:
        # In the checkout itself, the tests would import its DeepSpeed in place of the installed one.
        folder = Path(shutil.copytree(Path(checkout, "tests"), Path(temporary, "upstream")))
        files = [
            str(path.relative_to(folder)) for name in FOLDERS for path in sorted((folder / name).glob("test_*.py"))
        ]
        patched = outcomes(folder, chosen or [file for file in files if not any(part in file for part in LEFT_OUT)])
        failed = [name for name, outcome in patched.items() if outcome == "failed"]
        stock = outcomes(folder, failed, ZERO3_CKPT="0")
        differing = {name: next((why for part, why in EXPECTED.items() if part in name), None) for name in failed}
        differing = {name: why for name, why in differing.items() if stock.get(name) != "failed"}
    print(
        f"Patched: {dict(Counter(patched.values()))}. {len(failed) - len(differing)} of the failures are stock's too."
    )
    for name, why in differing.items():
        print(f"{name}: {why or 'UNEXPECTED'}")
    return int(None in differing.values())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m tests.upstream", description=__doc__)
    parser.add_argument("checkout", help="a checkout of DeepSpeed")
    parser.add_argument("chosen", nargs="*", default=[], metavar="test_file", help="relative to its tests folder")
    sys.exit(main(**vars(parser.parse_args())))
