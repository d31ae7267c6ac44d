"""Makes a gloo group beside the main one, on a network on which the ranks reach each other."""

import os
import socket
from contextlib import suppress
from datetime import timedelta
from ipaddress import ip_address
from typing import Any

import psutil
import torch.distributed as dist

from zero3_ckpt._comm.roll_call import RollCall
from zero3_ckpt._errors import Zero3CkptError


def host_group(roll_call: RollCall, timeout: timedelta) -> Any:
    gloo: Any = dist.ProcessGroupGloo
    store, ranks = dist.PrefixStore(f"group/{timeout}", roll_call.store), roll_call.ranks
    try:
        options: Any = timeout
        if (address := own_address()) is not None:
            options = gloo._Options()
            options._devices, options._timeout = [gloo.create_device(hostname=address)], timeout
        return gloo(store, ranks.index(roll_call.rank), len(ranks), options)
    except RuntimeError as error:
        raise Zero3CkptError(
            f"Uneven ranks need a gloo group, and rank {roll_call.rank} could not connect it ({error}). On every node, "
            "set GLOO_SOCKET_IFNAME to the network interface that leads to the other nodes."
        ) from error


def own_address() -> str | None:
    """None leaves the choice to gloo. It goes by its own variable, or by the host's name, which may mean loopback."""
    if os.environ.get("GLOO_SOCKET_IFNAME"):
        return None
    if wanted := os.environ.get("NCCL_SOCKET_IFNAME"):
        for interface, addresses in psutil.net_if_addrs().items():
            for address in addresses if _nccl_accepts(wanted, interface) else ():
                if address.family == socket.AF_INET:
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
