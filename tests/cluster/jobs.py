"""Trainers and faults for the tests of clusters."""

import os
import signal
from pathlib import Path

import towerflow as tf


def on_cluster(cluster, kind=tf.SyncMultiGPUTrainer):
    return kind(4, threads=1, cluster=cluster)


class FailsInTower(tf.TowerHook):
    def __init__(self, tower, step):
        self.where = tower, step

    def pre_update(self, tower, inputs):
        if (tower.index, tower.global_step) == self.where:
            self.strike()

    def strike(self):
        raise ZeroDivisionError


class DiesOnce(FailsInTower):
    def strike(self):
        if not Path("died").exists():
            Path("died").touch()
            os.kill(os.getpid(), signal.SIGKILL)
