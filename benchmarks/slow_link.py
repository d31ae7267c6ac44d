"""Stock ZeRO-3, patched ZeRO-3 and FSDP2 on two nodes that are joined by a real link of limited rate.

The nodes are network namespaces on this machine with two CPU ranks each, and they lead nowhere else. Making them
needs iproute2 and the rights of root.
"""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

ADDRESSES = ("10.214.0.1", "10.214.0.2")
LINK = "link0"
# The rendezvous store has a link of its own. The patch polls it, so those bytes go by the clock and not by the step.
STORE_ADDRESSES = ("10.215.0.1", "10.215.0.2")
NODE_SIZE = 2
RANKS = NODE_SIZE * len(ADDRESSES)


def run(*words: str) -> None:
    subprocess.run(words, check=True)


def connect(names: list[str], link: str, addresses: tuple[str, str]) -> None:
    run("ip", "link", "add", link, "netns", names[0], "type", "veth", "peer", "name", link, "netns", names[1])
    for name, address in zip(names, addresses, strict=True):
        run("ip", "-n", name, "address", "add", f"{address}/24", "dev", link)
        run("ip", "-n", name, "link", "set", link, "up")


@contextlib.contextmanager
def two_nodes(megabits: int) -> Iterator[list[str]]:
    """Yields the names of the namespaces. The link has this rate in each direction."""
    names = [f"zero3-ckpt-slow-{os.getpid()}-{node}" for node in range(2)]
    with contextlib.ExitStack() as undo:
        for name in names:
            run("ip", "netns", "add", name)
            undo.callback(run, "ip", "netns", "delete", name)
        connect(names, LINK, ADDRESSES)
        connect(names, "link1", STORE_ADDRESSES)
        for name in names:
            run("ip", "-n", name, "link", "set", "lo", "up")
            # The queue is long enough to drop nothing, since TCP would send a dropped packet again.
            limits = ["rate", f"{megabits}mbit", "burst", "128kb", "limit", "32mb"]
            run("tc", "-n", name, "qdisc", "add", "dev", LINK, "root", "tbf", *limits)
        yield names


def launch(names: list[str], options: argparse.Namespace) -> int:
    """Runs `slow_link_node.py` on both nodes. If one fails, the other is ended."""
    shared = {
        "MASTER_ADDR": STORE_ADDRESSES[0],
        "MASTER_PORT": "29500",
        "WORLD_SIZE": str(RANKS),
        "LOCAL_SIZE": str(NODE_SIZE),
        "GLOO_SOCKET_IFNAME": LINK,
        "DS_ACCELERATOR": "cpu",
        "CUDA_VISIBLE_DEVICES": "",
        "OMP_NUM_THREADS": "1",
        "HF_HUB_OFFLINE": "1",
    }
    script = Path(__file__).with_name("slow_link_node.py")
    with contextlib.ExitStack() as undo:
        processes = []
        for node, name in enumerate(names):
            command = ["ip", "netns", "exec", name, sys.executable, script, str(node), json.dumps(vars(options))]
            processes.append(undo.enter_context(subprocess.Popen(command, env={**os.environ, **shared})))
            undo.callback(processes[-1].kill)
        while True:
            codes = [process.poll() for process in processes]
            if any(codes) or None not in codes:
                return int(any(codes))
            time.sleep(0.5)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabits", type=int, default=100, help="the link's rate in each direction")
    parser.add_argument("--jobs", nargs="+", choices=["lora", "full"], default=["lora", "full"])
    parser.add_argument("--engines", nargs="+", choices=["stock", "patched", "fsdp2"], help="by default all three")
    parser.add_argument("--depth", type=int, default=8)
    parser.add_argument("--width", type=int, default=128)
    parser.add_argument("--steps", type=int, default=3, help="how many steps to measure")
    parser.add_argument("--json", help="also write the figures to this file")
    options = parser.parse_args()
    with two_nodes(options.megabits) as names:
        return launch(names, options)


if __name__ == "__main__":
    sys.exit(main())
