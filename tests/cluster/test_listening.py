"""Who can reach a run."""

import json
import os
import socket
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from tests.support.engines import quiet_ray_home
from tests.support.kit import run_script
from towerflow.processes import network
from towerflow.processes.channel import PeerLost

SCRIPT = """
import os, psutil
from tests.support.hosts import listening_addresses
from tests.support.kit import *

def look(self, caller=os.getpid()):
    tf.logger.info("Listening: %s", json.dumps(sorted(listening_addresses(psutil.Process(caller)))))

cluster = getattr(tf, sys.argv[1])(2) if sys.argv[1:] else None
train(on(trigger_epoch=look), trainer=tf.SyncMultiGPUTrainerReplicated(2, devices=2, cluster=cluster))
"""


@pytest.mark.slow
@pytest.mark.sealed
@pytest.mark.parametrize("cluster", [[], ["RayCluster"], ["SparkCluster"]], ids=["local", "ray", "spark"])
def test_a_run_on_one_machine_listens_only_on_loopback(cluster):
    with quiet_ray_home() as home:
        output = run_script(SCRIPT, *cluster, env={**os.environ, **home})
    listening = json.loads(output.partition("Listening: ")[2].partition("\n")[0])
    assert listening and [entry for entry in listening if not network.is_loopback(entry[1])] == []


def test_the_listener_admits_only_the_invited_and_a_silent_caller_holds_nobody_up():
    listener, guests = network.Listener(network.LOOPBACK, network.LOOPBACK), {}
    endpoint = listener.endpoint
    with ThreadPoolExecutor(2) as pool, socket.create_connection((endpoint.address, endpoint.port)):
        stale, invited = pool.submit(replace(endpoint, token=bytes(32)).connect, 1), pool.submit(endpoint.connect, 2)
        while not (stale.done() and invited.done()):
            guests |= listener.admit(0.01)
    assert list(guests) == [2] and isinstance(stale.exception(), PeerLost)
    invited.result().send("hello")
    assert guests[2].receive() == "hello"
    for end in (listener, guests[2], invited.result()):
        end.close()


def test_a_greeting_may_arrive_in_pieces():
    listener = network.Listener(network.LOOPBACK, network.LOOPBACK)
    endpoint = listener.endpoint
    with socket.create_connection((endpoint.address, endpoint.port)) as caller:
        caller.sendall(endpoint.token)
        assert not any(listener.admit(0.05) for _ in range(3))
        caller.sendall((7).to_bytes(4, "little"))
        (channel,) = (guests := listener.admit(10)).values()
        caller.sendall(b"x")
        assert list(guests) == [7] and channel.ready(10)
    for end in (listener, channel):
        end.close()


def test_a_rendezvous_names_the_missing_ranks_and_hangs_up_on_the_others():
    def check(missing, seconds):
        if arrived.done():
            raise TimeoutError(missing)

    listener = network.Listener(network.LOOPBACK, network.LOOPBACK)
    with ThreadPoolExecutor(1) as pool:
        arrived = pool.submit(listener.endpoint.connect, 1)
        with pytest.raises(TimeoutError, match=r"^0, 2$"), listener.rendezvous(range(3), 1, check):
            pass
    with pytest.raises(PeerLost):
        arrived.result().receive()
    arrived.result().close()
