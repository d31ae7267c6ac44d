"""The hub and its links, with every rank played by a coroutine of one process."""

import asyncio
import functools
import resource
import socket
from collections import Counter

import pytest

from zero3_ckpt._channel import hub as hub_module
from zero3_ckpt._channel import network
from zero3_ckpt._channel.hub import Hub
from zero3_ckpt._channel.link import ChannelError, Link
from zero3_ckpt._channel.meetings import Kind, Outcome, Whereabouts

HERE = [0, 0]


class Pipe:
    """Stands in for a connection's writer, so that a thousand ranks need no descriptors."""

    def __init__(self, reader):
        self.reader, self.is_closed = reader, False

    def write(self, data):
        self.reader.feed_data(data)

    def is_closing(self):
        return self.is_closed

    def close(self):
        self.is_closed = True
        self.reader.feed_eof()


class Ranks:
    """A shard is two bytes: the weight's number and the rank's."""

    def __init__(self, size):
        self.asked, self.said, self.position = Counter(), [], HERE
        self.is_running = asyncio.Event()
        self.is_running.set()
        self.has_reached = [asyncio.Event(), asyncio.Event()]  # For each version of the shards.
        self.has_reached[0].set()
        hub = Hub(tuple(range(size)), functools.partial(self.answer, 0))
        self.ask, self.pipes, self.tasks = [functools.partial(hub.answer, 0)], {}, []
        for rank in range(1, size):
            at_hub, at_rank = asyncio.StreamReader(), asyncio.StreamReader()
            self.pipes[rank] = Pipe(at_hub)
            link = Link(at_rank, self.pipes[rank], 0, functools.partial(self.answer, rank))
            self.ask.append(link.ask)
            self.tasks += map(asyncio.create_task, (link.run(), hub.serve(rank, at_hub, Pipe(at_rank))))

    async def answer(self, rank, question, *arguments):
        self.asked[rank] += 1
        if rank:
            await self.is_running.wait()
        if question == "shard":
            await self.has_reached[arguments[1]].wait()
        if question == "say":
            self.said.append((rank, *arguments))
        return bytearray([arguments[0], rank % 256]) if question == "shard" else Whereabouts(self.position)

    async def meet(self, rank, kind=Kind.REQUIRED, timeout=60, note=(0, 0), details=""):
        return Outcome(*await self.ask[rank]("meet", kind, "write", details, HERE, note, timeout))


def with_ranks(size):
    def decorate(test):
        async def run(**options):
            ranks = Ranks(size)
            await asyncio.sleep(0)
            await asyncio.wait_for(test(ranks, **options), 60)

        return lambda: asyncio.run(run())

    return decorate


@with_ranks(3)
async def test_all_ranks_meet_again_and_again_and_none_is_asked_anything(ranks):
    for _ in range(3):
        assert all(outcome.has_met() for outcome in await asyncio.gather(*map(ranks.meet, range(3))))
    assert not ranks.asked


@with_ranks(2)
async def test_a_rank_that_was_interrupted_is_not_taken_for_present(ranks):
    with pytest.raises(asyncio.TimeoutError):
        await asyncio.wait_for(ranks.meet(1), 0.05)
    await asyncio.sleep(0.01)
    assert (await ranks.meet(0, timeout=0.05)).has_timed_out


@with_ranks(3)
async def test_a_late_answer_to_an_interrupted_read_reaches_no_other_read(ranks):
    ranks.is_running.clear()
    with pytest.raises(asyncio.TimeoutError):
        await asyncio.wait_for(ranks.ask[1]("fetch", 5, 0), 0.05)
    second = asyncio.create_task(ranks.ask[1]("fetch", 7, 0))
    ranks.is_running.set()
    assert list(await second) == [7, 0, 7, 1, 7, 2]


@with_ranks(2)
async def test_a_read_that_waits_for_a_later_version_holds_up_none_of_the_present_one(ranks):
    later = asyncio.create_task(ranks.ask[0]("fetch", 5, 1))
    await asyncio.sleep(0.01)
    assert list(await ranks.ask[1]("fetch", 7, 0)) == [7, 0, 7, 1]
    ranks.has_reached[1].set()
    assert list(await later) == [5, 0, 5, 1]


@with_ranks(3)
async def test_a_rank_that_has_gone_fails_reads_and_meetings(ranks):
    ranks.pipes[2].close()
    assert (await ranks.meet(1)).has_lost_contact
    with pytest.raises(ChannelError, match="rank 2 has exited"):
        await ranks.ask[1]("fetch", 0, 0)


@with_ranks(2)
async def test_a_rank_that_is_late_for_an_exchange_gets_its_outcome(ranks):
    first = await ranks.meet(0, Kind.EXCHANGE, timeout=0.01, note="mine")
    late = await ranks.meet(1, Kind.EXCHANGE)
    assert first.notes == [("mine", [0])] and late.notes == [["mine", [0]]]


@with_ranks(2)
async def test_a_long_wait_is_explained_once(ranks):
    with pytest.MonkeyPatch.context() as patches:
        patches.setattr(hub_module, "SILENT_WAIT", 0.01)
        await ranks.meet(1, timeout=0.5)
    ((rank, text),) = ranks.said
    assert rank == 1 and "rank 1 is about to write, and has waited 0.01 s for rank 0" in text


@with_ranks(1024)
async def test_a_lone_read_asks_each_of_a_thousand_ranks_once(ranks):
    ranks.position = [0, 1]  # They have gone on training.
    for read in range(4):
        ranks.asked.clear()
        assert not (await ranks.meet(0, Kind.READ, details=str(read))).has_met()
        assert len(await ranks.ask[0]("fetch", read, 0)) == 2 * 1024
        assert set(ranks.asked.values()) == {1} or not read  # The first also asks where they are.


def test_the_hub_makes_room_for_a_descriptor_for_each_rank():
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, before[1]))
    try:
        network.listen(callers=1023)[0].close()
        assert resource.getrlimit(resource.RLIMIT_NOFILE)[0] == 2047
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, before)


def test_only_a_process_with_the_secret_is_let_in():
    listener, invitation = network.listen(callers=2)
    invitation = invitation._replace(hosts=["127.0.0.1"])

    async def knock(secret):
        admitted = []

        async def welcome(reader, writer):
            admitted.append(await network.admit(reader, writer, invitation))
            writer.close()

        async with await asyncio.start_server(welcome, sock=listener.dup()):
            connection = await asyncio.to_thread(network.connect, invitation._replace(secret=secret), 3)
        if isinstance(connection, socket.socket):
            connection.close()
        return admitted, connection is not None

    with listener:
        assert asyncio.run(knock(invitation.secret)) == ([3], True)
        assert asyncio.run(knock(bytes(32))) == ([None], False)


@with_ranks(8)
async def test_many_ranks_wait_longer_for_one_that_is_late_than_one_would(ranks):
    async def read(rank):
        await asyncio.sleep(0.3 * (rank == 7))
        return await ranks.meet(rank, Kind.READ, timeout=0.2)

    assert all(outcome.has_met() for outcome in await asyncio.gather(*map(read, range(8))))
