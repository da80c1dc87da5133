"""The GPU tracker on the real pynvml, over a stand-in for NVIDIA's library."""

import json
import os
import shutil
import subprocess

import pytest
import torch

import towerflow as tf
from tests.support.kit import ROOT, run_script, train
from towerflow.utils import gpu

PROGRAM = """
    import os, types
    from unittest import mock
    from tests.support.kit import *

    def readings(visible, devices=None, cuda_order=None, seconds=0):
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)
        os.environ.update({} if visible is None else {"CUDA_VISIBLE_DEVICES": visible})
        tracker = tf.GPUUtilizationTracker(devices)
        cards = [types.SimpleNamespace(uuid=f"cafe000{i}-0000-0000-0000-000000000000") for i in cuda_order or ()]
        cuda = mock.patch.multiple(
            torch.cuda,
            is_available=lambda: bool(cards),
            device_count=cards.__len__,
            get_device_properties=cards.__getitem__,
        )
        start, stop = on(before_train=lambda _: cuda.start()), on(before_train=lambda _: cuda.stop())
        monitors = train(start, tracker, stop, on(trigger_step=lambda _: time.sleep(seconds / 5))).monitors
        return {i: monitors.get_latest(f"GPUUtil/{i}") for i in range(4) if monitors.get_history(f"GPUUtil/{i}")}

    print(json.dumps({
        "all": readings(None, seconds=2.2),
        "reordered": readings("2,0"),
        "uuid": readings("GPU-cafe0001"),
        "cuda order": readings("0,1", cuda_order=[2, 1]),
        "hidden": readings(""),
        "named": readings("0", devices=[1]),
    }))
"""


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_readings_belong_to_the_cards_in_use(tmp_path):
    subprocess.run(["cc", "-shared", "-fPIC", "-o", "libnvidia-ml.so.1", ROOT / "tests/data/fake_nvml.c"], check=True)
    output = run_script(PROGRAM, env={**os.environ, "LD_LIBRARY_PATH": str(tmp_path)})
    assert json.loads(output.splitlines()[-1]) == {
        "all": {"0": 10, "1": 20, "2": 30},
        "reordered": {"0": 10, "2": 30},
        "uuid": {"1": 20},
        "cuda order": {"1": 20, "2": 30},
        "hidden": {},
        "named": {"1": 20},
    }
    assert output.count("GPU 3 does not report") == 1


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_without_a_gpu_it_says_so_once_and_training_goes_on(capsys):
    assert train(tf.GPUUtilizationTracker([0, 1]), max_epoch=3).global_step == 15
    assert capsys.readouterr().out.count("found no GPU") == 1


@pytest.mark.parametrize(("visible", "count"), [("", 0), ("-1", 0), ("2, 0", 2), ("0,-1,1", 1), ("GPU-1a,GPU-2b", 2)])
def test_get_num_gpu(visible, count, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert gpu.get_num_gpu() == count
