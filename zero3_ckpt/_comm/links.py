"""Connects the ranks' hosts for the exchange, on a network on which they reach each other.

These are plain sockets, which the calling thread reads. gloo hands each message to a thread of its own, and that took
three times as long. See [Note: uneven ranks].
"""

import os
import secrets
import socket
from contextlib import ExitStack, suppress
from ipaddress import ip_address
from typing import BinaryIO

import psutil
import torch.distributed as dist

from zero3_ckpt._comm.roll_call import RollCall
from zero3_ckpt._errors import Zero3CkptError

_LONGEST_TIMEOUT = 2e6  # In seconds. A socket accepts little more.


class Links:
    """Each rank sends to those 1, 2, 4... places after it, so that a message reaches all ranks in few hops."""

    def __init__(self, roll_call: RollCall, timeout: float) -> None:
        self._hops: list[tuple[socket.socket, socket.socket, BinaryIO]] = []
        self._opened = ExitStack()
        try:
            self._connect(roll_call, timeout)
        except (OSError, dist.DistError) as error:
            self.close()
            raise Zero3CkptError(
                f"Uneven ranks need connections of their own, and rank {roll_call.rank} could not make them ({error}). "
                "On every node, set GLOO_SOCKET_IFNAME to the network interface that leads to the other nodes."
            ) from error

    def _connect(self, roll_call: RollCall, timeout: float) -> None:
        ranks, address = roll_call.ranks, _own_address()
        index, hops = ranks.index(roll_call.rank), (len(ranks) - 1).bit_length()
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        with socket.create_server((address, 0), family=family) as server:
            # A caller proves with this that it is one of the ranks. The port closes when they have all called.
            secret = secrets.token_hex(16)
            places = roll_call.take("address", [address, server.getsockname()[1], secret], timeout)
            if len(places) < len(ranks):
                raise TimeoutError(f"ranks {sorted(set(ranks) - set(places))} have no address")
            outgoing, incoming = [], {}
            for hop in range(hops):
                host, port, their_secret = places[ranks[(index + 2**hop) % len(ranks)]]
                outgoing.append(self._own(socket.create_connection((host, port), timeout), timeout))
                outgoing[-1].sendall(their_secret.encode() + bytes([hop]))
            server.settimeout(timeout)
            for _ in range(hops):
                connection = self._own(server.accept()[0], timeout)
                reader = self._opened.enter_context(connection.makefile("rb"))
                if (greeting := _read(reader, len(secret) + 1))[:-1] != secret.encode():
                    raise ConnectionError("a caller is not one of the ranks")
                incoming[greeting[-1]] = (connection, reader)
        self._hops = [(outgoing[hop], *incoming[hop]) for hop in range(hops)]

    def _own(self, connection: socket.socket, timeout: float) -> socket.socket:
        self._opened.enter_context(connection)
        self._opened.callback(_hang_up, connection)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.settimeout(timeout)
        return connection

    def bitwise_or(self, bits: int, size: int, timeout: float) -> int:
        """Returns the OR of all ranks' `size` bytes. Raises OSError if a rank has gone, or is silent for too long."""
        try:
            for outgoing, incoming, reader in self._hops:
                outgoing.sendall(bits.to_bytes(size, "little"))
                incoming.settimeout(min(timeout, _LONGEST_TIMEOUT))
                bits |= int.from_bytes(_read(reader, size), "little")
        except BaseException:
            self.close()  # Half a round cannot be resumed, and the ranks that wait for this one learn of it at once.
            raise
        return bits

    def close(self) -> None:
        self._opened.close()


def _read(reader: BinaryIO, size: int) -> bytes:
    if len(data := reader.read(size)) < size:
        raise ConnectionError("a rank has hung up")
    return data


def _hang_up(connection: socket.socket) -> None:
    """Closing is not enough, because a forked data loader holds the connection too."""
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)


def _own_address() -> str:
    """Goes by the main group's variables, then by the route to the master, and last by the host's name."""
    gloo, nccl = os.environ.get("GLOO_SOCKET_IFNAME"), os.environ.get("NCCL_SOCKET_IFNAME")
    if wanted := f"={gloo}" if gloo else nccl:
        for interface, addresses in psutil.net_if_addrs().items():
            for address in addresses if _is_wanted(interface, wanted) else ():
                if address.family in (socket.AF_INET, socket.AF_INET6) and "%" not in address.address:
                    return address.address
    with suppress(KeyError, OSError):
        family, *_, master = socket.getaddrinfo(os.environ["MASTER_ADDR"], 1)[0]
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect(master)  # This only looks up the route, and sends nothing.
            if not ip_address(own := probe.getsockname()[0]).is_loopback:
                return own
    with suppress(OSError):
        socket.create_server((own := socket.gethostbyname(socket.gethostname()), 0)).close()
        return own
    return "127.0.0.1"  # The name means none of this host's addresses, as in many containers.


def _is_wanted(interface: str, wanted: str) -> bool:
    """`wanted` lists prefixes, as NCCL's variable does. A leading ^ excludes them, and = asks for exact names."""
    names = tuple(wanted.lstrip("^=").split(","))
    is_listed = interface in names if "=" in wanted[:2] else interface.startswith(names)
    return interface != "lo" and not is_listed if wanted.startswith("^") else is_listed
