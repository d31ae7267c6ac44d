"""Two nodes on one machine: network namespaces that are joined by a virtual link, and lead nowhere else."""

import contextlib
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import commands

ADDRESSES, LINK = ("10.213.0.1", "10.213.0.2"), "link0"


def ip(*words):
    subprocess.run(["ip", *words], check=True, capture_output=True, text=True)


class Nodes:
    def __init__(self):
        self.names = [f"zero3-ckpt-{os.getpid()}-{index}" for index in range(2)]

    def run(self, words_for, **variables):
        """Runs `words_for(node)` on both nodes at once, and returns each one's exit code and output."""
        variables |= {"GLOO_SOCKET_IFNAME": LINK, "DS_ACCELERATOR": "cpu", "CUDA_VISIBLE_DEVICES": ""}

        def run(node):
            return commands.command("ip", "netns", "exec", self.names[node], *words_for(node), **variables)

        with ThreadPoolExecutor() as threads:
            return list(threads.map(run, range(2)))

    def restore_link(self):
        for name in self.names:
            ip("-n", name, "link", "set", LINK, "up")


@contextlib.contextmanager
def two_nodes():
    nodes = Nodes()
    with contextlib.ExitStack() as undo:
        try:
            for name in nodes.names:
                ip("netns", "add", name)
                undo.callback(ip, "netns", "delete", name)
            first, second = nodes.names
            ip("link", "add", LINK, "netns", first, "type", "veth", "peer", "name", LINK, "netns", second)
        except (OSError, subprocess.CalledProcessError) as error:
            pytest.skip(f"needs iproute2 and the right to make network namespaces: {getattr(error, 'stderr', error)}")
        for name, address in zip(nodes.names, ADDRESSES, strict=True):
            ip("-n", name, "address", "add", f"{address}/24", "dev", LINK)
            ip("-n", name, "link", "set", "lo", "up")
        nodes.restore_link()
        yield nodes
