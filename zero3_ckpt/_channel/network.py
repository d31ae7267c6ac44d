"""Connects a rank to the hub. Only a process that has been told the hub's secret is let in."""

import asyncio
import os
import resource
import secrets
import socket
import struct
from collections.abc import Coroutine
from contextlib import closing, suppress
from typing import Any, NamedTuple

import psutil

LONGEST_SILENCE = 300  # A connection over a broken link ends after this many seconds.
_HANDSHAKE_TIMEOUT = 20.0
_SECRET_LENGTH = 16
_GREETING = struct.Struct(f"!{_SECRET_LENGTH}sI")  # The first half of the secret, and the caller's rank.
_sockets: list[Any] = []  # Those that this process has opened for a channel.


def _detach_from_sockets() -> None:
    """A forked child, such as a pool's worker, would keep a dead rank's connections open, and the others waiting."""
    for connection in _sockets:
        if connection.fileno() >= 0:
            with socket.socket() as unconnected:  # The objects that own the descriptor will still close it.
                os.dup2(unconnected.fileno(), connection.fileno(), inheritable=False)
    _sockets.clear()


os.register_at_fork(after_in_child=_detach_from_sockets)


class Invitation(NamedTuple):
    """What the first rank tells the others."""

    hosts: list[str]  # The likeliest comes first.
    port: int
    secret: bytes  # The caller shows its first half, and the hub the second.


def listen(callers: int) -> tuple[socket.socket, Invitation]:
    # Each caller takes a descriptor. The usual limit is 1,024, and the program needs most of that itself.
    most_open, ceiling = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 < most_open < 10 * callers:
        wanted = most_open + callers
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(wanted, ceiling) if ceiling > 0 else wanted, ceiling))
    has_ipv6 = socket.has_dualstack_ipv6()
    listener = socket.create_server(
        ("", 0), family=socket.AF_INET6 if has_ipv6 else socket.AF_INET, dualstack_ipv6=has_ipv6
    )
    _sockets.append(listener)
    return listener, Invitation(_own_hosts(), listener.getsockname()[1], secrets.token_bytes(2 * _SECRET_LENGTH))


def connect(invitation: Invitation, rank: int) -> socket.socket | None:
    for host in invitation.hosts:
        with suppress(OSError), socket.create_connection((host, invitation.port), _HANDSHAKE_TIMEOUT) as connection:
            connection.sendall(_GREETING.pack(invitation.secret, rank))
            if connection.recv(_SECRET_LENGTH) == invitation.secret[_SECRET_LENGTH:]:
                _set_options(connection)
                _sockets.append(kept := connection.dup())
                return kept
    return None


async def admit(reader: asyncio.StreamReader, writer: asyncio.StreamWriter, invitation: Invitation) -> int | None:
    """Returns the caller's rank, or None for a stranger."""
    with suppress(OSError, EOFError, asyncio.TimeoutError):
        shown, rank = _GREETING.unpack(await asyncio.wait_for(reader.readexactly(_GREETING.size), _HANDSHAKE_TIMEOUT))
        if secrets.compare_digest(shown, invitation.secret[:_SECRET_LENGTH]):
            _set_options(writer.get_extra_info("socket"))
            _sockets.append(writer.get_extra_info("socket"))
            read_in_large_pieces(writer)
            writer.write(invitation.secret[_SECRET_LENGTH:])
            return rank
    writer.close()
    return None


def run_in_own_loop(main: Coroutine[Any, Any, None]) -> None:
    """Like `asyncio.run`, which would take the program's kind of loop. Ray chooses uvloop's, whose sockets differ."""
    with closing(asyncio.SelectorEventLoop()) as loop:
        loop.run_until_complete(main)
        if tasks := asyncio.all_tasks(loop):
            for task in tasks:
                task.cancel()
            loop.run_until_complete(asyncio.gather(*tasks, return_exceptions=True))
        loop.run_until_complete(loop.shutdown_default_executor())


def read_in_large_pieces(writer: asyncio.StreamWriter) -> None:
    """While the program's thread runs Python, each piece waits 5 ms for the interpreter's lock."""
    writer.transport.max_size = 2**22  # type: ignore[attr-defined]


def _own_hosts() -> list[str]:
    """The backend has reached this node at one of them."""
    by_interface = {
        interface: [entry.address for entry in entries if entry.family in (socket.AF_INET, socket.AF_INET6)]
        for interface, entries in psutil.net_if_addrs().items()
    }
    hosts = by_interface.get(os.environ.get("GLOO_SOCKET_IFNAME", ""), []) + [os.environ.get("MASTER_ADDR", "")]
    hosts += [address for addresses in by_interface.values() for address in addresses]
    return [host for host in dict.fromkeys(hosts) if host]


def _set_options(connection: socket.socket) -> None:
    """The connection may be idle for days. Probes keep routers from forgetting it, and show when it is broken."""
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    if hasattr(socket, "TCP_USER_TIMEOUT"):  # Only Linux has all of these.
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, LONGEST_SILENCE // 5)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, LONGEST_SILENCE // 5)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * LONGEST_SILENCE)
