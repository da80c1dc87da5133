import subprocess
import sys

import pytest

import soak
from tests.support.kit import ROOT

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
