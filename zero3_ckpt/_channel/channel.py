"""One rank's end of the channel, and the thread that keeps it. See [Note: the channel]."""

import asyncio
import concurrent.futures
import math
import multiprocessing.util
import os
import queue
import socket
import sys
import threading
import warnings
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any

import torch.distributed as dist
from deepspeed.accelerator import get_accelerator

from zero3_ckpt._channel import network, shards
from zero3_ckpt._channel.ending import Ending, awaited_processes, name_of, note_exit_code
from zero3_ckpt._channel.hub import LOST, Hub
from zero3_ckpt._channel.link import Ask, ChannelError, Link
from zero3_ckpt._channel.meetings import SILENT_WAIT, Kind, Outcome, Presence, Whereabouts
from zero3_ckpt._channel.progress import LONGEST_CHANGE, Progress
from zero3_ckpt._channel.watchdog import Watchdog, explain_long_waits
from zero3_ckpt._compat import engines, process_groups
from zero3_ckpt._compat.torch_internals import outside_modes
from zero3_ckpt._core.context import CommContext, agree
from zero3_ckpt._errors import RankMismatchError, Zero3CkptError, Zero3CkptWarning

# In seconds. A rank that is writing a large file may hold Python's lock for minutes.
LONGEST_STALL = 360.0
_SHORT_STALL = 5.0
_channels: dict[tuple[int, ...], "Channel"] = {}


def open_channel(group: dist.ProcessGroup) -> "Channel":
    """The first call for a set of ranks needs all of them."""
    context = CommContext.of(group)
    known = _channels.get(context.ranks)
    if known is None or known.context is not context:
        if known is not None:
            known.close()
        _channels[context.ranks] = Channel(group, context)
    return _channels[context.ranks]


def channel_of(ranks: tuple[int, ...]) -> "Channel":
    """The latest that was opened for these ranks."""
    return _channels[ranks]


def channel_of_all_ranks() -> "Channel | None":
    """Returns None unless one has been opened for the default process group."""
    return _channels.get(tuple(range(dist.get_world_size()))) if dist.is_initialized() else None


def explain(error: BaseException) -> None:
    """Raises a clearer error if this rank's collective broke because another rank had given up and left."""
    is_from_elsewhere = isinstance(error, RuntimeError) and not isinstance(error, Zero3CkptError)
    for channel in _channels.values():
        version, rank, explanation = channel.explanation
        if version == channel.progress.version() and is_from_elsewhere and channel.has_lost(rank):
            raise RankMismatchError(explanation) from error


def _say(message: str) -> None:
    print(f"zero3_ckpt: {message}", file=sys.stderr, flush=True)


class Channel:
    """Any thread of the rank may call this.

    It outlasts the process group, because a rank may read a weight after the others have destroyed theirs. It ends with
    the process, or when the same ranks open a channel in a later process group.
    """

    def __init__(self, group: dist.ProcessGroup, context: CommContext) -> None:
        self.context = context
        self.ranks = context.ranks
        self.rank = dist.get_rank()
        self.progress = Progress(self.ranks, context.log)
        # The fake backend, which simulations use, has no other ranks to ask.
        self.has_others = len(self.ranks) > 1 and dist.get_backend(group) != "fake"
        self.explanation = (-1, 0, "")  # The version of the shards at which a rank has given up, that rank, and why.
        self.before_end: list[Callable[[], None]] = []  # These run before it ends, unless the program has failed.
        self.ending = Ending()
        self._is_ending = False
        self._process = os.getpid()
        self._server = shards.ShardServer(self.rank, self.ranks, self.progress)
        self._watchdog = Watchdog(self.rank, context.log, self.survey, len(self.ranks))
        self._loop: asyncio.AbstractEventLoop | None = None
        self._closing = ExitStack()
        self._ask_hub: Ask
        if self.has_others:
            self._connect(group)
        # Unlike atexit, this also runs in a rank that multiprocessing has forked, and not in that rank's children.
        self._at_exit = multiprocessing.util.Finalize(None, self._end, exitpriority=0)

    def meet(self, kind: Kind, topic: str, timeout: float, details: object = "") -> Outcome:
        """Waits for the ranks that name the same topic and details. See [Note: meetings]."""
        if not self.has_others:
            return Outcome()
        note = Presence(self.progress.default_collectives(), name_of(self._process), self.context.is_current())
        question = ("meet", kind, topic, str(details), self.progress.position(), note, timeout)
        try:
            # A rank that left before a stalled hub had decided might be the only one that had not met.
            return Outcome(*self._ask(question, timeout + LONGEST_STALL))
        except ChannelError as error:
            return Outcome(str(error), has_lost_contact=True)

    def exchange(self, topic: str, note: Any, timeout: float) -> dict[int, Any]:
        """Returns the notes of the ranks that give theirs in time. No topic may be used twice."""
        if not self.has_others:
            return dict.fromkeys(self.ranks, note)
        question = ("meet", Kind.EXCHANGE, topic, "", self.progress.position(), note, timeout)
        try:
            outcome = Outcome(*self._ask(question, timeout + _SHORT_STALL))
        except ChannelError:
            return {self.rank: note}
        return {rank: note for note, ranks in outcome.notes for rank in ranks}

    def post(self, topic: str, note: Any) -> None:
        """Like `exchange`, for a rank that does not stay for the others' notes."""
        question = ("meet", Kind.EXCHANGE, topic, "", self.progress.position(), note, math.inf)

        async def ask() -> None:
            await self._ask_hub(*question)

        with suppress(ChannelError):
            asyncio.run_coroutine_threadsafe(ask(), self._open_loop())

    def survey(self, *question: Any) -> dict[int, Any]:
        """Asks every rank's thread, and returns the answers that come soon. Raises ChannelError without a hub."""
        return {rank: answer for answer, ranks in self._ask(("survey", *question), _SHORT_STALL) for rank in ranks}

    def has_lost(self, rank: int) -> bool:
        try:
            return self.survey("latest entry").get(rank, LOST) == LOST
        except ChannelError:
            return True

    def fetch(self, index: int | list[Any]) -> bytearray:
        """Returns the bytes of all shards of a tensor, or raises ChannelError. See [Note: reading alone]."""
        progress = self.progress
        try:
            if not self.wait_for_step("read"):
                raise ChannelError("another thread does not finish its step. Wait for this read before engine.step()")
            with progress.no_change:
                if progress.is_changing():
                    raise ChannelError("this thread is in the middle of a step, a write or a load")
                rows = self._ask(("fetch", index, progress.version(), progress.is_torn), LONGEST_STALL)
        finally:
            if self._is_ending and threading.current_thread().daemon:
                threading.Event().wait()  # Going back into torch as the interpreter ends would abort the process.
        return rows if isinstance(rows, bytearray) else bytearray(rows)

    def wait_for_step(self, verb: str) -> bool:
        """Returns False if another thread's step does not end. The optimizer may itself be waiting for this thread."""
        if not self.progress.wait_for_change(SILENT_WAIT):
            _say(
                f"a thread has waited {SILENT_WAIT:g} s for a step's end, to {verb} a weight. If it works for the "
                "optimizer, let it use the parameter and not its `.data`."
            )
        return self.progress.wait_for_change(LONGEST_CHANGE)

    @contextmanager
    def explaining_a_long_wait(self, message: str) -> Iterator[None]:
        """Surrounds a wait that the hub knows nothing of."""

        async def say_later() -> None:
            await asyncio.sleep(SILENT_WAIT)
            _say(message)

        with self._running(say_later) if self.is_connected() else nullcontext():
            yield

    def is_connected(self) -> bool:
        return self._loop is not None

    def close(self) -> None:
        self._finish_work()
        self._closing.close()
        self._at_exit.cancel()

    def _ask(self, question: tuple[Any, ...], timeout: float) -> Any:
        with self._running(lambda: self._ask_hub(*question)) as ended:
            try:
                task = ended.get(timeout=None if timeout == math.inf else timeout)
            except queue.Empty:
                raise ChannelError(f"some rank has not answered for {timeout:.0f} s") from None
        if task.cancelled():
            raise ChannelError("this rank has closed its connection")
        return task.result()

    @contextmanager
    def _running(self, work: Callable[[], Awaitable[Any]]) -> Iterator[queue.SimpleQueue[asyncio.Future[Any]]]:
        """Has the thread do the work until the block ends. The queue gets the task once that has ended.

        A signal handler may raise anywhere in here. So the two threads share no lock, as a concurrent future has.
        """
        loop = self._open_loop()
        ended: queue.SimpleQueue[asyncio.Future[Any]] = queue.SimpleQueue()
        on_exit = ExitStack()

        def start() -> None:
            task = asyncio.ensure_future(work())
            task.add_done_callback(ended.put)
            on_exit.callback(task.cancel)  # After an interruption, the hub must not take this rank for present.

        try:
            loop.call_soon_threadsafe(start)
            yield ended
        finally:
            with suppress(RuntimeError):  # The loop may have been closed.
                loop.call_soon_threadsafe(on_exit.close)

    def _open_loop(self) -> asyncio.AbstractEventLoop:
        if os.getpid() != self._process:
            raise ChannelError("a forked process, such as a data loader's worker, is no rank, and needs a copy")
        if self._loop is None:
            raise ChannelError("this rank has no connection to the others")
        return self._loop

    async def _answer(self, question: str, *arguments: Any) -> Any:
        progress = self.progress
        match question:
            case "shard":
                return await self._server.shard(*arguments)
            case "whereabouts":
                return Whereabouts(
                    progress.position(),
                    progress.latest_call,
                    progress.seconds_blocked(*arguments),
                    has_weights=self._server.has_shards(),
                    awaited_processes=awaited_processes(),
                    seconds_idle=self.ending.seconds_idle(),
                )
            case "hash":
                return self._watchdog.hash_at(*arguments, is_waiting=process_groups.is_waiting(progress.model_frame()))
            case "latest entry":
                return self._watchdog.latest_entry()
            case "explain":
                rank, reason = arguments
                self.explanation = (progress.version(), rank, reason)
            case "say":
                _say(*arguments)
        return None

    # Its start and its end

    @outside_modes
    def _connect(self, group: dist.ProcessGroup) -> None:
        invitations: list[Any] = [None]
        if self.rank == self.ranks[0]:
            listener, invitations[0] = network.listen(callers=len(self.ranks) - 1)
            self._start_thread(partial(self._be_hub, listener, invitations[0]))
        dist.broadcast_object_list(invitations, self.ranks[0], group, engines.device())  # type: ignore[arg-type]
        if self.rank != self.ranks[0] and (connection := network.connect(invitations[0], self.rank)) is not None:
            self._start_thread(partial(self._follow_hub, connection))
        if agree(group, int(self._loop is None)) != [0]:
            self._closing.close()
            warnings.warn(
                f"Some rank cannot connect to rank {self.ranks[0]} at port {invitations[0].port} of "
                f"{', '.join(invitations[0].hosts)}. Using a weight outside its module's call will raise, also in a "
                "constructor under zero.Init, and so will reading `.grad`, uneven ranks and the rank guard. "
                "Let the nodes reach each other at any port, as NCCL and gloo need too.",
                Zero3CkptWarning,
                stacklevel=1,
            )
            return
        self.context.failure_watch = self._watchdog
        note_exit_code()

    def _start_thread(self, start: Callable[[], Coroutine[Any, Any, Any]]) -> None:
        started: concurrent.futures.Future[Any] = concurrent.futures.Future()

        async def run() -> None:
            stopping = asyncio.Event()
            running = await start()
            started.set_result((asyncio.get_running_loop(), stopping))
            await stopping.wait()
            running.cancel()

        thread = threading.Thread(target=network.run_in_own_loop, args=(run(),), name="zero3_ckpt channel", daemon=True)
        thread.start()
        loop, stopping = started.result(LONGEST_STALL)
        self._loop = loop
        # A thread that is inside torch when the interpreter ends would abort the process.
        self._closing.callback(thread.join, _SHORT_STALL)
        self._closing.callback(loop.call_soon_threadsafe, stopping.set)
        self._closing.callback(setattr, self, "_loop", None)

    async def _be_hub(self, listener: socket.socket, invitation: network.Invitation) -> asyncio.Task[None]:
        hub = Hub(self.ranks, self._answer)
        self._ask_hub = partial(hub.answer, self.rank)

        async def welcome(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            with suppress(asyncio.CancelledError):  # asyncio would log it as an error of this callback.
                if (rank := await network.admit(reader, writer, invitation)) is not None:
                    await hub.serve(rank, reader, writer)

        server = await asyncio.start_server(welcome, sock=listener, backlog=len(self.ranks))
        watching = asyncio.create_task(explain_long_waits(hub, self.ranks, self.context.log))
        watching.add_done_callback(lambda _: server.close())
        return watching

    async def _follow_hub(self, connection: socket.socket) -> asyncio.Task[None]:
        reader, writer = await asyncio.open_connection(sock=connection)
        network.read_in_large_pieces(writer)
        link = Link(reader, writer, self.ranks[0], self._answer)
        self._ask_hub = link.ask
        return asyncio.create_task(link.run())

    def _finish_work(self) -> None:
        for finish in list(self.before_end):
            finish()

    def _end(self) -> None:
        """A rank that has failed leaves at once, so that its launcher stops the job."""
        with self._closing:
            has_failed = self.ending.is_failure()
            if not has_failed:
                self.ending.wait_for_threads()
            self._is_ending = True
            if has_failed:
                return
            self._finish_work()
            self._watchdog.has_finished = True
            if self.has_others and self._server.has_shards():
                get_accelerator().synchronize()  # Unlike the next call, this holds up no serving thread as it waits.
                get_accelerator().empty_cache()  # A rank that goes on may want this device, as for an evaluation.
                self.meet(Kind.END, "end its program", math.inf)
