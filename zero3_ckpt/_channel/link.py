"""Questions and answers on one connection. Either side may ask, and each answer names its question."""

import asyncio
import itertools
import json
import struct
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

from zero3_ckpt._errors import Zero3CkptError

# It takes a question's name and arguments. The answer is either bytes or something that JSON can hold.
Ask = Callable[..., Awaitable[Any]]
_LENGTHS = struct.Struct("!QQ")  # Those of a message's JSON, and of the bytes that follow it.


class ChannelError(Zero3CkptError):
    """Another rank has gone, cannot be reached, or cannot answer."""


class Link:
    """Owns one connection. Only the channel's thread uses it."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, peer: int, answer: Ask) -> None:
        self._reader = reader
        self._writer = writer
        self._peer = peer
        self._answer = answer
        self._numbers = itertools.count()
        self._asked: dict[int, asyncio.Future[Any]] = {}
        self._answering: dict[int, asyncio.Task[None]] = {}

    async def ask(self, question: str, *arguments: Any) -> Any:
        if self._writer.is_closing():
            raise self._lost()
        number = next(self._numbers)
        self._asked[number] = asyncio.get_running_loop().create_future()
        self._send("question", number, [question, *arguments])
        try:
            return await self._asked[number]
        except asyncio.CancelledError:
            self._send("cancel", number)
            raise
        finally:
            del self._asked[number]

    async def run(self) -> None:
        """Returns when the connection has ended."""
        try:
            with suppress(OSError, EOFError):
                while True:
                    text_length, data_length = _LENGTHS.unpack(await self._reader.readexactly(_LENGTHS.size))
                    kind, number, content = json.loads(await self._reader.readexactly(text_length))
                    data = await self._reader.readexactly(data_length)
                    self._receive(kind, number, data if kind == "bytes" else content)
        finally:
            self._writer.close()
            for task in self._answering.values():
                task.cancel()
            for number in self._asked:
                self._receive("error", number, str(self._lost()))

    def _receive(self, kind: str, number: int, content: Any) -> None:
        if kind == "question":
            self._answering[number] = asyncio.create_task(self._reply(number, content))
        elif kind == "cancel":
            if number in self._answering:
                self._answering.pop(number).cancel()
        elif number in self._asked and not self._asked[number].done():  # Otherwise the asker has stopped waiting.
            if kind == "error":
                self._asked[number].set_exception(ChannelError(content))
            else:
                self._asked[number].set_result(content)

    async def _reply(self, number: int, question: list[Any]) -> None:
        try:
            answer = await self._answer(*question)
        except Exception as error:
            self._send("error", number, str(error))
        else:
            if isinstance(answer, (bytearray, memoryview)):
                self._send("bytes", number, data=answer)
            else:
                self._send("answer", number, answer)
        finally:
            self._answering.pop(number, None)

    def _send(self, kind: str, number: int, content: Any = None, data: bytearray | memoryview | None = None) -> None:
        if self._writer.is_closing():
            return
        text = json.dumps([kind, number, content]).encode()
        self._writer.write(_LENGTHS.pack(len(text), len(data or b"")) + text)
        if data:
            self._writer.write(data)

    def _lost(self) -> ChannelError:
        return ChannelError(f"rank {self._peer} has exited or cannot be reached")
