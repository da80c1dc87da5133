"""Models and callbacks that exist only in a script or a notebook."""

import sys
from pathlib import Path

import pytest
from jupyter_client.manager import start_new_kernel

from tests.support.kit import run_script

pytestmark = pytest.mark.slow

PROGRAM = """
import os, threading, torch, numpy as np
from towerflow import *

open("top-level.txt", "a").write("ran\\n")
SLOPE = 3.0

class Model(ModelDesc):
    def __init__(self, fail=False):
        super().__init__()
        self.weight, self.fail, self.chief = torch.nn.Parameter(torch.zeros(())), fail, os.getpid()

    def forward(self, x):
        in_worker = os.getpid() != self.chief
        if self.fail and in_worker:
            return {}["the line at fault"]
        return {"loss": ((self.weight - SLOPE) * x).square().mean(), "in_worker": float(in_worker)}

    def optimizer(self):
        return torch.optim.SGD(self.parameters(), lr=0.2)

class Say(Callback):
    lock = threading.Lock()

    def _after_train(self):
        print("in workers:", self.trainer.monitors.get_history("in_worker"))

def launch(model):
    flow = MapData(BatchData(DataFromArrays(np.ones(80)), 2), lambda dp: dp, one_to_one=True)
    config = TrainConfig(flow, model=model, callbacks=[Say()], max_epoch=1)
    launch_train_with_config(config, SyncMultiGPUTrainer(2, devices=["cpu", "cpu"]))
    print(f"weight: {model.weight.item():.2f}")
"""
FAILING = "try:\n    launch(Model(fail=True))\nexcept TowerError as error:\n    print('CAUGHT', error)\n"


def test_a_script_needs_no_main_guard():
    output = run_script(f"{PROGRAM}\n{FAILING}launch(Model())")
    assert "weight: 3.00" in output and "in workers: [(20, 0.5)]" in output
    assert Path("top-level.txt").read_text() == "ran\n"
    caught = output.split("CAUGHT")[1]
    assert 'script.py", line' in caught and 'return {}["the line at fault"]' in caught


def test_a_notebook_trains_on_two_devices_twice(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")
    manager, client = start_new_kernel(kernel_name="python3", cwd=tmp_path)

    def cell(code):
        printed = []
        reply = client.execute_interactive(code, timeout=200, output_hook=lambda m: printed.append(m["content"]))
        assert reply["content"]["status"] == "ok", reply["content"]
        return "".join(content.get("text", "") for content in printed)

    try:
        cell(PROGRAM)
        assert "weight: 3.00" in (output := cell("launch(Model())")) and "in workers: [(20, 0.5)]" in output
        assert 'return {}["the line at fault"]' in cell(FAILING).split("CAUGHT")[1]
        assert "weight: -1.00" in cell("SLOPE = -1.0\nlaunch(Model())")
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


def test_the_dataflow_package_does_not_import_torch():
    assert "False" in run_script("import towerflow.dataflow; print('torch' in sys.modules)")
