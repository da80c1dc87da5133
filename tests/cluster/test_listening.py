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


def test_the_door_admits_only_the_invited_and_a_silent_caller_holds_nobody_up():
    door, guests = network.Listener(network.LOOPBACK), {}
    invitation = door.invitation(network.LOOPBACK)
    with ThreadPoolExecutor(2) as pool, socket.create_connection((invitation.address, invitation.port)):
        stale, invited = pool.submit(replace(invitation, token=bytes(32)).accept, 1), pool.submit(invitation.accept, 2)
        while not (stale.done() and invited.done()):
            guests |= door.admit(0.01)
    assert list(guests) == [2] and isinstance(stale.exception(), PeerLost)
    invited.result().send("hello")
    assert guests[2].receive() == "hello"
    for end in (door, guests[2], invited.result()):
        end.close()
