"""Workers that torchrun, Ray or Spark has started: the chief's handles of them, and theirs of the chief."""

import contextlib
import os
import queue
import signal
import socket
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from typing import Any, NamedTuple

import torch

from towerflow.comm.distributed import drop_process_group
from towerflow.device import service
from towerflow.errors import TowerError
from towerflow.placement import Placement, default_threads
from towerflow.processes import network, process
from towerflow.processes.channel import PeerLost
from towerflow.processes.network import Endpoint, Listener, NetworkChannel
from towerflow.utils import checks, logger
from towerflow.utils.concurrency import join_briefly

_REMIND_SECONDS = 30.0
_GRACE_SECONDS = 5  # for a worker to return from its work, once the run has ended well


class WorkerInfo(NamedTuple):
    """The machine, the device and the number of CPU cores that one rank has."""

    host: str
    device: torch.device
    card: str  # tells GPUs apart where each process sees only its own
    cores: int

    @classmethod
    def here(cls, gpu: int | None, cores: int) -> "WorkerInfo":
        """Describe this process, which has `cores` cores and the GPU with the index `gpu`, or none."""
        if gpu is None:
            return cls(socket.gethostname(), torch.device("cpu"), "", cores)
        card = str(torch.cuda.get_device_properties(gpu).uuid)
        return cls(socket.gethostname(), torch.device("cuda", gpu), card, cores)


class RemoteWorker(process.WatchedProcess):
    """The chief's handle of one worker. Its events have their own connection, so they get through while it works."""

    def __init__(self, rank: int, channel: NetworkChannel, events: NetworkChannel) -> None:
        super().__init__(channel, events)
        self.chief_address, self.is_lost = channel.own_address, False
        self._answers: queue.SimpleQueue[tuple[str, str]] = queue.SimpleQueue()
        events.keep_alive(network.link_timeout())
        try:
            self.info: WorkerInfo = events.receive()
        except PeerLost as error:
            raise TowerError(f"Rank {rank} was lost: {_describe_loss(error)}") from None

    def _hear(self, kind: str, detail: Any) -> None:
        if kind == "whereabouts":
            self._answers.put(detail)
        else:
            super()._hear(kind, detail)

    def _on_disconnect(self, error: PeerLost) -> None:
        self.is_lost = not self._stopping
        self._hear("lost", f"{self.name} was lost: {_describe_loss(error)}")

    def whereabouts(self) -> tuple[str, str]:
        """Return the worker's activity and its stack, which are empty if it does not answer."""
        self._events.post("whereabouts", None)
        with contextlib.suppress(queue.Empty):
            return self._answers.get(timeout=2)
        return "", ""

    def kill(self, cause: str | None = None, status: int = 1) -> None:
        """End its work, from any thread. With a `cause` it exits with `status`; without, it awaits the run's status."""
        self._stopping = True
        if cause is not None:
            self._events.post("exit", (status, cause))
        self.channel.hang_up()

    def join(self) -> None:
        """Wait a moment for its last log lines."""
        join_briefly([self._watcher] if self._watcher.ident else [])


class World:
    """All ranks that `launcher` has started, as the chief sees them: its `own` resources, and the other `workers`."""

    def __init__(self, launcher: str, own: WorkerInfo, workers: list[RemoteWorker]) -> None:
        self.workers, self._launcher = workers, launcher
        self._infos = [own, *(worker.info for worker in workers)]

    def place(self, towers: int, wanted: int | list[torch.device] | None, threads: int | None) -> Placement:
        """Return the placement of `towers` on the ranks, which take the place of the `wanted` devices."""
        count, used = len(self._infos), self._infos[:towers]
        if len({info.device.type for info in used}) > 1:
            without = checks.abridge(dict.fromkeys(info.host for info in used if info.device.type == "cpu"))
            raise ValueError(f"There is no GPU on {without}, though other machines have one. Give them all the same.")
        if wanted is not None and (len(wanted) if isinstance(wanted, list) else wanted) != count:
            logger.info("%s has started %d process(es), which takes the place of `devices`.", self._launcher, count)
        if count > towers:
            logger.warning("There are only %d tower(s), so %d of the %d processes idle.", towers, count - towers, count)
        threads = threads or default_threads(used[0].device, min(info.cores for info in used))
        own = [worker.chief_address for worker in self.workers[: towers - 1]]
        address = next((one for one in own if not network.is_loopback(one)), network.LOOPBACK)
        devices, hosts, cards = zip(*((info.device, info.host, info.card) for info in used), strict=True)
        return Placement(towers, devices, threads, hosts, cards, address if own else None)


@contextlib.contextmanager
def gather_workers(
    listener: Listener, size: int, own: WorkerInfo, launcher: str, seconds: float | None
) -> Iterator[World]:
    """Yield the `size` ranks once all reach `listener`, within `seconds`. Then they exit with the chief's status."""
    remind_at = _REMIND_SECONDS

    def check(missing: str, waited: float) -> None:
        nonlocal remind_at
        if seconds is not None and waited > seconds:
            raise TowerError(
                f"Rank {missing} did not reach the chief within {seconds:g} seconds. Check that machine's log, and "
                "that no firewall stands between the machines. If its start is just slow, raise the trainer's timeout."
            )
        if waited > remind_at:
            remind_at = waited + _REMIND_SECONDS
            logger.info("Waiting for rank %s.", missing)

    workers: list[RemoteWorker] = []
    status, cause = 0, ""
    with listener.rendezvous(range(1, size), 2, check) as channels:
        try:
            workers.extend(RemoteWorker(rank, *pair) for rank, pair in channels.items())
            yield World(launcher, own, workers)
        except BaseException as error:
            status, cause = 130 if isinstance(error, KeyboardInterrupt) else 1, f"{type(error).__name__}: {error}"
            if isinstance(error, SystemExit) and isinstance(code := error.code or 0, int):
                status = code
            raise
        finally:
            for worker in workers:
                worker.kill(cause, status)
            for worker in workers:
                worker.join()


class ChiefConnection(process.WatchedProcess):
    """A worker's handle of the chief at `endpoint`. Making one raises PeerLost if the chief is not there.

    If the worker's process has to be ended by force, `on_exit(status, message)` is called first, in another thread.
    """

    def __init__(self, endpoint: Endpoint, rank: int, info: WorkerInfo, on_exit: Callable[[int, str], None]) -> None:
        channel, events = endpoint.connect(2 * rank), endpoint.connect(2 * rank + 1)
        super().__init__(channel, events, self._obey)
        os.environ[network.LINK_TIMEOUT_VARIABLE] = str(endpoint.link_timeout)  # the chief's setting holds
        events.keep_alive(endpoint.link_timeout)
        events.send(info)
        self._rank, self._on_exit, self._thread = rank, on_exit, threading.current_thread()
        self._status: Future[int] = Future()
        self._has_returned = threading.Event()

    def forward_signals(self) -> None:
        """Send this process's stop signals to the chief, which then stops the run where it can be resumed."""

        def handle(number: int, frame: object) -> None:
            if os.getpid() != own:  # a forked child inherited this handler
                signal.signal(number, signal.SIG_DFL)
                signal.raise_signal(number)
            threading.Thread(target=self._events.post, args=("signal", number)).start()  # this one may be posting

        own = os.getpid()
        for number in process.STOP_SIGNALS if self._thread is threading.main_thread() else ():
            signal.signal(number, handle)

    def serve(self) -> int:
        """Do what the chief sends until the run ends, and return its exit status. A failed run ends the process."""
        self.start_watching("The chief")
        with process.listening(self._events.post), logger.redirected(lambda *line: self._events.post("log", line)):
            try:
                service.serve(self.channel)
            except BaseException as error:
                if not isinstance(error, PeerLost) or not wait([self._status], 3).done:  # a lost peer is a symptom
                    self._events.post("failed", process.describe_failure(f"Rank {self._rank}", error))
            status = self._status.result()
        drop_process_group()
        self._has_returned.set()
        self._watcher.join()
        return status

    def _obey(self, kind: str, detail: Any) -> None:
        if kind == "whereabouts":
            self._events.post("whereabouts", process.own_whereabouts(self._thread))
        elif kind == "exit":
            status, cause = detail
            self._exit(status, f"Rank {self._rank} stops, as the run has failed. {cause}" if status == 1 else "")
        elif kind == "disconnected":
            self._exit(1, f"Rank {self._rank} stops, as the chief was lost: {_describe_loss(detail)}")

    def _exit(self, status: int, message: str) -> None:
        self._stopping = True
        self._events.close()
        if status != 1:
            self._status.set_result(status)
            if self._has_returned.wait(_GRACE_SECONDS):
                return
        self._on_exit(status, message)
        os._exit(status)  # its work may be stuck in a collective, which nothing else ends


def _describe_loss(error: PeerLost) -> str:
    if isinstance(error.__cause__, ConnectionError):
        return "its connection closed, so its process has ended. That machine's log has the cause."
    return (
        f"it has not answered for {network.link_timeout():g} seconds, so its machine or the network is down. "
        f"To wait longer, set {network.LINK_TIMEOUT_VARIABLE}."
    )
