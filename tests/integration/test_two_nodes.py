"""Two nodes of two CPU ranks each, started through `zero3-ckpt run`."""

import json
import sys

import pytest

import zero3_ckpt
from tests.support import commands
from tests.support.nodes import ADDRESSES, two_nodes

pytestmark = pytest.mark.slow
JOB = commands.ROOT / "tests/support/node_job.py"


@pytest.fixture
def nodes():
    with two_nodes() as made:
        yield made


def launch(nodes, launcher, folder, options, *arguments):
    """`options` are those of `zero3-ckpt run`, with {node} for the node's number. Returns all output."""
    (folder / "hostfile").write_text("".join(f"{address} slots=2\n" for address in ADDRESSES))
    start = {
        "torchrun": ["torchrun", "--nnodes", 2, "--nproc_per_node", 2],
        "deepspeed": ["deepspeed", "--hostfile", folder / "hostfile", "--no_ssh"],
    }[launcher]

    def words_for(node):
        run = [sys.executable, "-m", "zero3_ckpt", "run", *(str(option).format(node=node) for option in options)]
        return [*run, *start, "--node_rank", node, "--master_addr", ADDRESSES[0], JOB, *arguments]

    codes, outputs = zip(*nodes.run(words_for), strict=True)
    assert codes == (0, 0), "\n".join(outputs)
    return "\n".join(outputs)


def assert_on_every_rank(output, text):
    assert all(f"rank {rank} {text}" in output for rank in range(4)), output


@pytest.mark.parametrize("launcher", ["torchrun", "deepspeed"])
def test_hpz_under_the_guard_with_reports_on_each_node(nodes, launcher, tmp_path):
    output = launch(nodes, launcher, tmp_path, ["--check-ranks", "--watch", tmp_path / "node{node}"], "hpz")
    assert_on_every_rank(output, "is right")
    for node in range(2):
        reports = [zero3_ckpt.Report.load(path) for path in sorted((tmp_path / f"node{node}").glob("*.json"))]
        assert [(report.rank, report.steps) for report in reports] == [(2 * node, 4), (2 * node + 1, 4)]
    code, output = commands.zero3_ckpt("report", tmp_path / "node0", tmp_path / "node1")
    assert code == 0 and all(f"rank{rank}.json" in output for rank in range(4)), output


@pytest.mark.parametrize("launcher", ["torchrun", "deepspeed"])
def test_uneven_ranks(nodes, launcher, tmp_path):
    assert_on_every_rank(launch(nodes, launcher, tmp_path, ["--uneven-ranks"], "uneven"), "is right")


def test_rank_zero_saves_alone_through_each_library(nodes, tmp_path):
    assert_on_every_rank(launch(nodes, "torchrun", tmp_path, [], "save"), "is right")


def test_the_guard_stops_nodes_that_diverge(nodes, tmp_path):
    output = launch(nodes, "torchrun", tmp_path, ["--check-ranks"], "diverge")
    assert_on_every_rank(output, "raised RankMismatchError")
    assert "rank 2, 3 is about to gather blocks.1" in output, output


@pytest.mark.parametrize("option", ["--uneven-ranks", "--check-ranks"])
def test_a_cut_link_ends_every_rank_and_the_checkpoint_resumes(nodes, option, tmp_path):
    output = launch(nodes, "deepspeed", tmp_path, [option, "--rank-timeout", 10], "cut", tmp_path / "saved")
    assert_on_every_rank(output, "raised RankMismatchError")
    nodes.restore_link()
    assert_on_every_rank(launch(nodes, "torchrun", tmp_path, [], "resume", tmp_path / "saved"), "is right")


@pytest.mark.usefixtures("nodes")  # This skips the test where no namespace can be made.
def test_a_limited_link_carries_the_predicted_bytes_and_the_weights_are_fsdp2s(tmp_path):
    benchmark = commands.ROOT / "benchmarks/slow_link.py"
    options = ["--engines", "fsdp2", "patched", "--depth", 6, "--steps", 1, "--megabits", 2000]
    options += ["--json", tmp_path / "rows.json"]
    # The prediction is for an ordinary step, and the self-check sends sums of its own.
    code, output = commands.command(sys.executable, benchmark, *options, ZERO3_CKPT_SELF_CHECK="0")
    assert code == 0, output
    patched = [row for row in json.loads((tmp_path / "rows.json").read_text()) if row["engine"] == "patched"]
    assert len(patched) == 4
    for row in patched:
        # The link also carries TCP's headers, and the few small collectives that are no gather or reduction.
        assert row["predicted"] <= row["bytes"] <= 1.03 * row["predicted"] + 50_000, output
        assert row["error"] <= 1e-3, output
