"""Where torch.distributed's processes find each other. On one machine, nothing listens on an outside interface."""

import contextlib
import os
import shutil
import tempfile
from typing import Any

import torch
import torch.distributed as dist

from towerflow.comm.control_channel import ControlChannel
from towerflow.processes import network


class Rendezvous:
    """The chief's own children meet through a file, and other workers at a port of the chief's `address`."""

    def __init__(self, control: ControlChannel, address: str | None) -> None:
        self._control, self._address = control, address
        self._cleanup = contextlib.ExitStack()
        place: Any = None
        if control.rank == 0 and address is None:
            place = tempfile.mkdtemp(prefix="towerflow-")
            self._cleanup.callback(shutil.rmtree, place, ignore_errors=True)
        elif control.rank == 0:
            self._listener = self._cleanup.enter_context(network.listen(address))
            place = self._listener.getsockname()[1]
        self._place = control.broadcast(place)

    def store(self) -> Any:
        """Return this rank's handle on the store, for `init_process_group`."""
        if self._address is None:
            return dist.FileStore(os.path.join(self._place, "store"), self._control.size)
        if self._control.rank:
            return dist.TCPStore(self._address, self._place)
        # By itself it would listen on every interface.
        return dist.TCPStore(
            self._address,
            self._place,
            is_master=True,
            wait_for_workers=False,
            master_listen_fd=self._listener.detach(),
            use_libuv=torch.__version__ >= "2.8",  # before that, libuv cannot take over a socket
        )

    def interface_variables(self) -> dict[str, str]:
        """Return the variables that name the interface, as gloo would often bind to loopback. NCCL finds its own."""
        interface = network.interface_towards(self._address or network.LOOPBACK)
        names = {"GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"} if interface == "lo" else {"GLOO_SOCKET_IFNAME"}
        return dict.fromkeys(names - os.environ.keys(), interface) if interface else {}

    def close(self) -> None:
        """Remove the file, or close the port."""
        self._cleanup.close()
