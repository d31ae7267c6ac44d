"""When the hub gives a meeting up, and when a read waits for one."""

import pytest

from zero3_ckpt._channel.meetings import (
    Kind,
    Meeting,
    Presence,
    Readers,
    Whereabouts,
    find_obstacle,
    group_alike,
)
from zero3_ckpt._channel.watchdog import describe_long_wait

HERE, BEHIND, AHEAD = [3, 5], [3, 4], [3, 6]
LATE = 20.0  # Every grace has passed by then.


def meeting(kind, ranks=(0,), position=HERE, opened_at=0.0, **fields):
    return Meeting(kind, kind.name, position, opened_at, notes=dict.fromkeys(ranks), **fields)


def obstacle(waiting, absent, lost=(), others=(), now=LATE):
    return find_obstacle(waiting, dict(enumerate(absent, start=len(waiting.notes))), lost, others, now)


@pytest.mark.parametrize("kind", Kind)
@pytest.mark.parametrize("found", [Whereabouts(HERE), Whereabouts(BEHIND), None])
def test_a_slow_or_stalled_rank_is_waited_for_until_the_deadline(kind, found):
    assert obstacle(meeting(kind, deadline=100), [found], now=99) is None
    assert obstacle(meeting(kind, deadline=100), [found], now=100).has_timed_out


@pytest.mark.parametrize("position", [AHEAD, [4, 0]])
def test_one_rank_that_has_gone_past_ends_the_wait(position):
    outcome = obstacle(meeting(Kind.REQUIRED), [None, Whereabouts(position)])
    assert outcome.obstacle == "rank 2 has gone on" and not (outcome.others_call or outcome.has_lost_contact)


def test_a_call_that_the_others_began_without_asking_is_told_apart():
    calling = Meeting(Kind.OPTIONAL, "call a", HERE, 0.0, notes={0: None})
    for position in (HERE, AHEAD):
        assert obstacle(calling, [Whereabouts(position, latest_call=["call a", HERE])]).others_call
    assert obstacle(calling, [Whereabouts(HERE, latest_call=["call b", HERE])]) is None


def test_a_rank_that_joins_a_process_waits_for_the_meeting_only_if_that_process_is_in_it():
    ending = Meeting(Kind.END, "end", HERE, 0.0, notes={0: Presence(0, process="4711 on a")})
    assert obstacle(ending, [Whereabouts(HERE, awaited_processes=["4711 on a"])]) is not None
    assert obstacle(ending, [Whereabouts(HERE, awaited_processes=["4711 on b"])]) is None


def test_nothing_is_refused_in_its_first_moment():
    assert obstacle(meeting(Kind.REQUIRED), [Whereabouts(AHEAD)], now=0.1) is None
    assert obstacle(meeting(Kind.READ), [Whereabouts(AHEAD)], now=0.1) is not None


def test_ranks_in_a_collective_count_only_if_all_have_been_there_for_long():
    waiting, blocked = meeting(Kind.REQUIRED), Whereabouts(HERE, seconds_blocked=15)
    assert "waits in a collective" in obstacle(waiting, [blocked, blocked]).obstacle
    for other in (Whereabouts(HERE), Whereabouts(HERE, seconds_blocked=1), None):
        assert obstacle(waiting, [blocked, other]) is None


@pytest.mark.parametrize(
    "kinds", [(Kind.READ, Kind.OPTIONAL), (Kind.OPTIONAL, Kind.REQUIRED), (Kind.REQUIRED, Kind.END)]
)
def test_the_meeting_that_has_a_way_out_gives_way(kinds):
    weaker, stronger = meeting(kinds[0], [0]), meeting(kinds[1], [1])
    assert find_obstacle(weaker, {1: Whereabouts(HERE)}, (), [stronger], LATE) is not None
    assert find_obstacle(stronger, {0: Whereabouts(HERE)}, (), [weaker], LATE) is None


def test_of_two_alike_the_minority_gives_way():
    lone, most = meeting(Kind.REQUIRED, [0]), meeting(Kind.REQUIRED, [1, 2], opened_at=1)
    assert find_obstacle(lone, dict.fromkeys([1, 2]), (), [most], LATE).obstacle == "rank 1 is about to REQUIRED"
    assert find_obstacle(most, {0: None}, (), [lone], LATE) is None


def test_a_meeting_that_a_rank_has_yet_to_get_past_is_no_obstacle():
    earlier = meeting(Kind.REQUIRED, [1], position=BEHIND)
    assert obstacle(meeting(Kind.OPTIONAL), [Whereabouts(BEHIND)], others=[earlier]) is None


def test_a_lost_rank_is_not_taken_for_one_that_refuses():
    assert obstacle(meeting(Kind.REQUIRED), [None], lost=[1], now=0).has_lost_contact


def test_an_exchange_waits_for_every_rank_that_can_still_come():
    waiting, finished = meeting(Kind.EXCHANGE), meeting(Kind.END, [2])
    assert obstacle(waiting, [None, None], lost=[1]) is None
    assert obstacle(waiting, [None, None], lost=[1], others=[finished]) is not None


def test_a_finished_rank_stays_only_while_another_has_weights():
    assert obstacle(meeting(Kind.END), [Whereabouts(HERE, has_weights=False), Whereabouts(HERE)]) is None
    assert obstacle(meeting(Kind.END), [Whereabouts(HERE, has_weights=False)]) is not None


def test_a_lone_reader_waits_once_and_again_after_all_others_have_read():
    readers = Readers(range(3))
    assert readers.patience(0, "a", HERE)
    readers.note_lone_read(0, "a", has_waited=True)
    for rank in (1, 2):
        assert not readers.patience(0, "b", HERE)
        readers.patience(rank, "c", HERE)
    assert readers.patience(0, "b", HERE)


def test_a_reader_waits_long_only_for_ranks_that_have_been_reading_at_its_position():
    for position, is_long in [(HERE, True), (AHEAD, False)]:
        readers = Readers(range(2))
        readers.patience(0, "a", HERE)
        readers.note_lone_read(0, "a", has_waited=True)
        readers.patience(1, "a", HERE)
        assert (readers.patience(0, "b", position) > 1) == is_long


def test_no_rank_waits_for_one_that_has_made_the_read_already():
    readers = Readers(range(2))
    readers.patience(0, "a", HERE)
    readers.note_lone_read(0, "a", has_waited=True)
    assert not readers.patience(1, "a", HERE)
    readers.note_lone_read(1, "a", has_waited=False)
    assert readers.patience(1, "a", HERE)


def test_equal_notes_are_sent_once():
    assert group_alike({2: ["a"], 0: ["a"], 1: None}) == [(["a"], [0, 2]), (None, [1])]


def test_a_long_wait_is_explained_by_the_rank_that_is_ahead():
    assert describe_long_wait({0: [7, 1, "a gather"], 1: [7, 1, "a gather"]}) is None
    rank, text = describe_long_wait({0: [7, 1, "a gather"], 1: [8, 2, "a reduction"]})
    assert rank == 1 and "for rank 0. Its latest collective is a reduction" in text
