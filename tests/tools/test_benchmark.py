import os
import subprocess
import sys

import pytest

from tests.support.kit import ROOT


def benchmark(arguments, **keywords):
    command = [sys.executable, ROOT / "tools/benchmark.py", *arguments.split()]
    return subprocess.run(command, capture_output=True, text=True, **keywords)


@pytest.mark.slow
def test_towerflow_and_ddp_do_the_same_work_and_leave_nothing_behind(tmp_path):
    result = benchmark("towers --work convnet --engines ddp towerflow --quick", env={**os.environ, "TMPDIR": tmp_path})
    assert result.returncode == 0, result.stderr
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in result.stdout.splitlines() if "|" in line]
    losses = {cells[0]: cells[-1] for cells in rows}
    assert float(losses["towerflow"]) == pytest.approx(float(losses["default DDP"]), abs=2e-4)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("arguments", ["nothing", "loop --work mlp", "save --engines towerflow ddp"])
def test_a_name_that_selects_nothing_is_refused(arguments):
    result = benchmark(arguments)
    assert result.returncode == 2 and "nothing would be run for" in result.stderr
