"""Machines for tests: network namespaces joined by a cable, and an engine whose tasks are threads."""

import contextlib
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil

from towerflow.cluster.base import Cluster, Offer


def is_sealed():
    return sys.platform == "linux" and [name for name, stats in psutil.net_if_stats().items() if stats.isup] == ["lo"]


class Host:
    """A network namespace with its own host name, kept alive by a process that waits on its input."""

    def __init__(self, name, address):
        self.name, self.address = name, address
        command = ["unshare", "--net", "--uts", "sh", "-c", f"hostname {name} && ip link set lo up && echo && exec cat"]
        self.keeper = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert self.keeper.stdout.readline()
        self.prefix = ["nsenter", "--target", str(self.keeper.pid), "--net", "--uts"]

    def ip(self, arguments):
        subprocess.run([*self.prefix, "ip", *arguments.split()], check=True)


@contextlib.contextmanager
def two_hosts():
    hosts = [Host("alpha", "10.7.0.1"), Host("beta", "10.7.0.2")]
    try:
        hosts[0].ip(f"link add name cable type veth peer name cable netns {hosts[1].keeper.pid}")
        for host in hosts:
            host.ip(f"address add {host.address}/24 dev cable")
            host.ip("link set cable up")
        yield hosts
    finally:
        for host in hosts:
            host.keeper.communicate()


def listening_addresses(root):
    """Of a process and all below it."""
    found = set()
    for process in (root, *root.children(recursive=True)):
        with contextlib.suppress(psutil.Error):
            listeners = (c for c in process.net_connections("tcp") if c.status == psutil.CONN_LISTEN)
            found |= {(process.name(), c.laddr.ip.removeprefix("::ffff:")) for c in listeners}
    return found


class ThreadCluster(Cluster):
    """The ranks are real processes that talk over TCP. Only the engine is left out, which saves its seconds."""

    name = "Threads"

    def __init__(self, num_workers=None, max_restarts=0, room=2, gpus=False):
        super().__init__(num_workers, max_restarts, None)
        self.room, self.gpus = room, gpus

    def session(self):
        return contextlib.nullcontext()

    def offer(self, request):
        loopback = "127.0.0.1"
        return Offer(self._fit(request, self.room, "a thread each", "make room"), 1, loopback, loopback)

    @contextlib.contextmanager
    def running(self, offer, task):
        with ThreadPoolExecutor(offer.count) as pool:
            cards = [rank if self.gpus else None for rank in range(offer.count)]
            calls = [pool.submit(task, rank, card, offer.cores, dict) for rank, card in enumerate(cards)]
            yield lambda: next((repr(call.exception()) for call in calls if call.done() and call.exception()), None)
