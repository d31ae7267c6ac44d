"""Run 2,000 of each with `--hypothesis-profile long --hypothesis-seed N`."""

import contextlib

import torch
from deepspeed.runtime.zero import parameter_offload
from hypothesis import event, given

import zero3_ckpt
from tests.support import ranks
from tests.support.jobs import Job, our_warnings, weights
from tests.support.scripts import Player, scripts
from tests.support.training import stock, uneven_ranks


def trace(script, is_plain=False):
    """If the script stops with a RankMismatchError, the trace ends with the weights then."""

    def program(job):
        player = Player(job, script)
        try:
            player.play()
        except zero3_ckpt.RankMismatchError as error:
            player.trace.append({"error": str(error), "weights": weights(*player.models)})
        return player.trace

    return Job(is_plain, script.zero).run(program)


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=0)


def check_even(script):
    expected, is_stock_right = trace(script, is_plain=True), False
    with our_warnings() as messages:
        assert_close(trace(script), expected)
    with stock(), contextlib.suppress(Exception):
        assert_close(trace(script), expected)
        is_stock_right = True
    parameter_offload.FWD_MODULE_STACK.clear()  # A forward that crashed on stock has left its modules there.
    assert not (is_stock_right and messages), messages
    return is_stock_right


def check_uneven(script):
    expected = trace(script, is_plain=True)
    with uneven_ranks():
        actual = trace(script)
    if "error" not in actual[-1]:
        assert_close(actual, expected)
        return None
    *finished, stopped = actual
    assert_close(finished, expected[: len(finished)])
    assert_close(stopped["weights"], finished[-1]["weights"])
    name, *_, failure = script.actions[len(finished) - 1]
    assert name == "train" and failure and "failed alone" in stopped["error"], stopped["error"]
    return len(finished)


@given(scripts())
def test_scripts_give_plain_pytorchs_results_and_no_warning_where_stock_does(script):
    event(f"stock is right: {all(ranks.run(check_even, script))}")


@given(scripts(uneven=True))
def test_uneven_ranks_end_right_or_all_stop_before_any_weight_changes(script):
    first, second = ranks.run(check_uneven, script)
    assert first == second
    event(f"stopped: {first is not None}")
