"""Makes a gloo group beside the main one, on a network on which the ranks reach each other."""

import os
import socket
from contextlib import suppress
from datetime import timedelta
from ipaddress import ip_address
from typing import Any

import psutil
import torch
import torch.distributed as dist

from zero3_ckpt._compat import process_groups
from zero3_ckpt._errors import Zero3CkptError


class HostGroup:
    """Owns one gloo group of the ranks' hosts, over which a `Negotiation` holds its rounds."""

    def __init__(self, name: str, ranks: tuple[int, ...], seconds: float) -> None:
        """No earlier attempt of the job may have used the name. Every operation fails after this many seconds."""
        store = process_groups.store_client(f"zero3_ckpt/{name}")
        self._size = len(ranks)
        self._index = ranks.index(dist.get_rank())
        try:
            self._group = _connect_gloo(store, self._index, self._size, seconds)
        except RuntimeError as error:
            raise Zero3CkptError(
                f"Uneven ranks need a gloo group, and rank {dist.get_rank()} could not connect it ({error}). On every "
                "node, set GLOO_SOCKET_IFNAME to the network interface that leads to the other nodes."
            ) from error

    def bitwise_or(self, bits: int, length: int) -> int:
        """The OR of all ranks' `length` bits. Raises RuntimeError if a rank has gone or does not come in time.

        The bits travel over doubling distances. gloo's all-reduce would go round a ring, and on another thread.
        """
        size = length // 8 + 1
        distance = 1
        while distance < self._size:
            ours = bytearray(bits.to_bytes(size, "little"))
            theirs = bytearray(size)
            receiving = self._group.recv([_as_tensor(theirs)], (self._index - distance) % self._size, 0)
            sending = self._group.send([_as_tensor(ours)], (self._index + distance) % self._size, 0)
            receiving.wait()
            sending.wait()
            bits |= int.from_bytes(theirs, "little")
            distance *= 2
        return bits


def _connect_gloo(store: dist.Store, index: int, size: int, seconds: float) -> Any:
    """Returns a group that torch does not list, so that `destroy_process_group()` leaves it alone."""
    gloo: Any = dist.ProcessGroupGloo
    options: Any = timedelta(seconds=seconds)
    if (address := _own_address()) is not None:
        options = gloo._Options()
        options._devices = [gloo.create_device(hostname=address)]
        options._timeout = timedelta(seconds=seconds)
    return gloo(store, index, size, options)


def _as_tensor(buffer: bytearray) -> torch.Tensor:
    return torch.frombuffer(buffer, dtype=torch.uint8)


def _own_address() -> str | None:
    """None leaves the choice to gloo. It goes by its own variable, or by the host's name, which may mean loopback."""
    if os.environ.get("GLOO_SOCKET_IFNAME"):
        return None
    if wanted := os.environ.get("NCCL_SOCKET_IFNAME"):
        for interface, addresses in psutil.net_if_addrs().items():
            for address in addresses:
                if address.family == socket.AF_INET and _nccl_accepts(wanted, interface):
                    return address.address
    with suppress(KeyError, OSError):
        family, *_, master = socket.getaddrinfo(os.environ["MASTER_ADDR"], 1)[0]
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect(master)  # This only looks up the route, and sends nothing.
            if not ip_address(own := probe.getsockname()[0]).is_loopback:
                return own
    return None


def _nccl_accepts(wanted: str, interface: str) -> bool:
    """NCCL's variable lists prefixes. A leading ^ excludes them, and = asks for exact names."""
    names = tuple(wanted.lstrip("^=").split(","))
    is_listed = interface in names if "=" in wanted[:2] else interface.startswith(names)
    return interface != "lo" and not is_listed if wanted.startswith("^") else is_listed
