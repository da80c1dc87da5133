import subprocess
import sys

import numpy as np
import pytest

import benchmark
import soak
import towerflow as tf
from tests.support.kit import ROOT
from tests.support.pictures import write_folder

pytestmark = pytest.mark.slow


def test_a_short_soak(tmp_path):
    kills = soak.soak(kills=8, seed=1, scratch=tmp_path)
    assert {victim for victim, _ in kills} == {"chief", "worker"}
    assert {phase for _, phase in kills} == {"step", "save", "validation"}


def rows_of(tool, *arguments):
    command = [sys.executable, ROOT / "tools" / tool, *arguments]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    return {cells[1].strip(): float(cells[2]) for cells in (line.split("|") for line in lines[2:])}


def test_the_data_benchmarks_measure_every_row():
    rates = rows_of("benchmark_data.py", write_folder("images"), "--rounds", "1", "--batch", "3")
    assert len(rates) == 6 and min(rates.values()) > 0
    assert "ImageFolder of 10,000 files" in rows_of("benchmark_file_list.py", "--files", "10000")


def test_the_trainers_benchmark_learns_under_each_and_counts_less_traffic(capsys, monkeypatch):
    def few(part, **keywords):
        rng = np.random.default_rng(part == "train")
        labels = rng.integers(10, size=128 * 20 if part == "train" else 100)
        images = np.eye(28, dtype=np.float32)[labels * 2][:, :, None].repeat(28, 2)
        return tf.DataFromArrays(images + rng.random(images.shape, np.float32) / 2, labels)

    monkeypatch.setattr(tf.dataset, "FashionMnist", few)
    monkeypatch.setattr(tf.logger, "setLevel", lambda level: None)
    benchmark.main(["trainers", "accuracy", "--epochs", "2", "--trainers", "averaging-10", "shared-gradients"])
    lines = [line.split("|") for line in capsys.readouterr().out.splitlines()[-3:]]
    assert all(float(cells[2]) > 80 for cells in lines)
    assert [float(cells[4]) < 0.25 for cells in lines] == [False, True, True]
