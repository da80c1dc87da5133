"""A worker that another program has started. It does what the chief sends, and leaves when the chief does."""

import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any

from towerflow.cluster.team import WorkerInfo, describe_loss, guest_numbers
from towerflow.comm.distributed import drop_process_group
from towerflow.device.service import serve
from towerflow.processes import network, process
from towerflow.processes.channel import PeerLost
from towerflow.processes.network import Endpoint
from towerflow.utils import logger

_GRACE_SECONDS = 5


class Membership:
    """`on_exit(status, message)` is called before the process is ended from another thread."""

    def __init__(self, invitation: Endpoint, rank: int, seat: WorkerInfo, on_exit: Callable[[int, str], None]) -> None:
        """Raises PeerLost if the chief is not there."""
        self._rank, self._on_exit = rank, on_exit
        self._channel, self._events = (invitation.accept(number) for number in guest_numbers(rank))
        os.environ[network.LINK_TIMEOUT_VARIABLE] = str(invitation.link_timeout)  # the chief's holds
        self._events.expect_answers(invitation.link_timeout)
        self._events.send(seat)
        self._status: Future[int] = Future()
        self._has_left = threading.Event()
        self._worker = threading.current_thread()

    def pass_signals_on(self) -> None:
        """The chief then stops the run where it can be resumed."""

        def handle(number: int, frame: Any) -> None:
            if os.getpid() != own:  # a forked child inherited this handler
                signal.signal(number, signal.SIG_DFL)
                signal.raise_signal(number)
            threading.Thread(target=self._events.post, args=("signal", number)).start()  # this one may be posting

        own = os.getpid()
        for number in process.STOP_SIGNALS if self._worker is threading.main_thread() else ():
            signal.signal(number, handle)

    def work(self) -> int:
        """Returns the exit status, unless the process has to be ended."""
        watcher = threading.Thread(target=self._watch, daemon=True)
        watcher.start()
        with process.listening(self._events.post), logger.redirected(lambda *line: self._events.post("log", line)):
            try:
                serve(self._channel)
            except BaseException as error:
                if not isinstance(error, PeerLost) or not wait([self._status], 3).done:  # a lost peer is a symptom
                    self._events.post("failed", process.describe_failure(f"Rank {self._rank}", error))
            status = self._status.result()
        drop_process_group()
        self._has_left.set()
        watcher.join()
        return status

    def _watch(self) -> None:
        try:
            while (message := self._events.receive())[0] != "leave":
                stack = "".join(traceback.format_stack(sys._current_frames()[self._worker.ident or 0]))
                self._events.post("whereabouts", (process.own_activity(), stack + process.describe_awaited()))
            status, cause = message[1]
            text = f"Rank {self._rank} stops, as the run has failed. {cause}" if status == 1 else ""
        except PeerLost as error:
            status, text = 1, f"Rank {self._rank} stops, as the chief was lost: {describe_loss(error)}"
        self._events.close()
        if status != 1:
            self._status.set_result(status)
            if self._has_left.wait(_GRACE_SECONDS):
                return
        self._on_exit(status, text)
        os._exit(status)  # its work may be stuck in a collective, which nothing else ends
