import subprocess
import sys

import pytest

import soak
from tests.support.kit import ROOT
from tests.support.pictures import write_folder

pytestmark = pytest.mark.slow


def test_a_short_soak(tmp_path):
    kills = soak.soak(kills=8, seed=1, scratch=tmp_path)
    assert {victim for victim, _ in kills} == {"chief", "worker"}
    assert {phase for _, phase in kills} == {"step", "save", "validation"}


def test_the_benchmark_does_the_same_work_under_both_engines():
    command = [sys.executable, ROOT / "tools/benchmark_steps.py", "--rounds", "1", "--steps", "8", "--work", "convnet"]
    row = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()[-1]
    *_, ddp_loss, towerflow_loss, _ = row.split("|")
    assert float(towerflow_loss) == pytest.approx(float(ddp_loss), abs=2e-3)


def rows_of(tool, *arguments):
    command = [sys.executable, ROOT / "tools" / tool, *arguments]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    return {cells[1].strip(): float(cells[2]) for cells in (line.split("|") for line in lines[2:])}


def test_the_data_benchmarks_measure_every_row():
    rates = rows_of("benchmark_data.py", write_folder("images"), "--rounds", "1", "--batch", "3")
    assert len(rates) == 6 and min(rates.values()) > 0
    assert "ImageFolder of 10,000 files" in rows_of("benchmark_file_list.py", "--files", "10000")
