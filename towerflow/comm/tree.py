"""The binary tree of channels along which the devices' small messages travel, so that none has to serve all."""

import contextlib
import os
import socket
from collections.abc import Iterator

from towerflow.comm.control_channel import ControlChannel
from towerflow.processes import network
from towerflow.processes.channel import Channel
from towerflow.utils.linux import SharedBlock


def parents_in_tree(size: int) -> dict[int, int]:
    """Return each worker's parent. A subtree is a run of ranks that starts with its root."""

    def edges(ranks: range) -> Iterator[tuple[int, int]]:
        rest, middle = ranks[1:], len(ranks) // 2
        for half in filter(None, (rest[:middle], rest[middle:])):
            yield half[0], ranks[0]
            yield from edges(half)

    return dict(edges(range(size)))


def grow_tree(control: ControlChannel, chiefs_address: str | None) -> None:
    """Connect each worker to its parent, on all devices at once. Without an address, they are on one machine."""
    parents = parents_in_tree(control.size)
    between_workers = {child: parent for child, parent in parents.items() if parent}
    if not between_workers:
        return
    if chiefs_address is None:
        links = _link_here(control, between_workers)
    else:
        links = _link_over_tcp(control, between_workers, chiefs_address)
    links |= dict(enumerate(control.channels, 1)) if control.rank == 0 else {0: control.channels[0]}
    children = [links[child] for child, parent in parents.items() if parent == control.rank]
    control.use_tree(links[parents[control.rank]] if control.rank else None, children)


def _link_here(control: ControlChannel, parents: dict[int, int]) -> dict[int, Channel]:
    """The chief makes the sockets, and hands them out as it does the descriptors of shared memory."""
    if control.rank:
        ends = control.receive_all()[0]
        return {peer: Channel(socket.socket(fileno=os.dup(end.fd))) for peer, end in ends.items()}
    by_rank: dict[int, dict[int, SharedBlock]] = {rank: {} for rank in range(1, control.size)}
    for child, parent in parents.items():
        by_rank[child][parent], by_rank[parent][child] = (SharedBlock(end.detach()) for end in socket.socketpair())
    for channel, ends in zip(control.channels, by_rank.values(), strict=True):
        channel.send(ends)
    return {}


def _link_over_tcp(control: ControlChannel, parents: dict[int, int], chiefs_address: str) -> dict[int, Channel]:
    links: dict[int, Channel] = {}
    children = {child for child, parent in parents.items() if parent == control.rank}
    with contextlib.ExitStack() as stack:
        listener = None
        if children:
            address = network.address_towards(chiefs_address)
            listener = stack.enter_context(contextlib.closing(network.Listener(address, address)))
        endpoints = control.gather(listener and listener.endpoint)
        if parent := parents.get(control.rank):
            links[parent] = endpoints[parent].connect(control.rank)
        while listener and not children <= links.keys():
            links |= listener.admit(1)
    return links
