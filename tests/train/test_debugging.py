"""Breakpoints, and forcing one device."""

import io
import sys
import time

import pytest

import towerflow as tf
from tests.support.kit import Line, assert_same_bits, line_data, line_flow, seeded, sync, train


class Stops(Line):
    def __init__(self, stop):
        super().__init__()
        self.stop = stop

    def forward(self, x, y):
        if x[0, 0] == 99:
            self.stop()
        return super().forward(x, y)


def second_tower_stops():
    x, y = line_data(4)
    return [[x, y], [x * 0 + 99, y]]


def call_breakpoint():
    breakpoint()


def call_pdb():
    import bdb

    raise bdb.BdbQuit  # as pdb.set_trace() does at the end of its input. pytest has replaced that function.


@pytest.mark.slow
@pytest.mark.parametrize("stop", [call_breakpoint, call_pdb])
def test_a_breakpoint_in_a_worker_says_to_use_one_device(stop):
    with pytest.raises(tf.TowerError, match=r"(?s)tower 1 at step 1.*TOWERFLOW_DEVICES=1"):
        train(model=Stops(stop), dataflow=second_tower_stops(), trainer=sync(2, 2))


@pytest.mark.slow
def test_a_breakpoint_in_a_data_process_says_so():
    flow = tf.MultiProcessMapData(line_flow(), 1, lambda batch: call_breakpoint())
    with pytest.raises(tf.TowerError, match="take out the stage that starts processes"):
        train(dataflow=flow)


def test_the_variable_forces_one_device_where_the_debugger_may_take_its_time(monkeypatch):
    class Slow(io.StringIO):
        def readline(self):
            time.sleep(0.5)
            return super().readline()

    def stop():
        import pdb

        pdb.Pdb(stdin=Slow("p 6 * 7\ncontinue\n"), stdout=sys.stdout, nosigint=True).set_trace()

    monkeypatch.setenv("TOWERFLOW_DEVICES", "1")
    trainer = train(model=Stops(stop), dataflow=second_tower_stops(), trainer=sync(2, 2, timeout=0.4))
    assert len(trainer.placement.devices) == 1 and trainer.global_step == 1


def test_it_overrides_gpus_that_are_absent_and_a_cluster(monkeypatch):
    wanted = train(model=seeded(Line)).model
    monkeypatch.setenv("TOWERFLOW_DEVICES", "1")
    for keywords in ({"devices": ["cuda:0", "cuda:1"]}, {"cluster": tf.RayCluster(2)}):
        assert_same_bits(
            train(model=seeded(Line), trainer=tf.SyncMultiGPUTrainer(2, threads=1, **keywords)).model, wanted
        )
    monkeypatch.setenv("TOWERFLOW_DEVICES", "one")
    with pytest.raises(ValueError, match="TOWERFLOW_DEVICES must be a number"):
        train()
