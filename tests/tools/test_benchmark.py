import os
import subprocess
import sys

import pytest

from benchmarks.processes import run_program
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


def test_another_checkout_is_measured_with_its_own_package(tmp_path):
    (tmp_path / "towerflow").mkdir()
    (tmp_path / "towerflow/__init__.py").write_text("raise SystemExit('the other package')")
    with pytest.raises(SystemExit, match="the other package"):
        run_program(f"towerflow@{tmp_path}", "-c", "import towerflow")
    assert run_program("towerflow", "-c", "import towerflow")["seconds"] > 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("loop --against .", "has no towerflow/__init__.py"),
        (f"growth --against {ROOT}", "does not work for growth"),
        (f"loop --engines bare --against {ROOT}", "needs towerflow among"),
    ],
    ids=["no checkout", "growth", "no towerflow"],
)
def test_a_comparison_of_checkouts_that_cannot_run_is_refused(arguments, message):
    result = benchmark(arguments)
    assert result.returncode == 2 and message in result.stderr


def test_a_row_with_flags_of_its_own_runs_alone():
    result = benchmark("loop file-list")
    assert result.returncode == 2 and "file-list has flags of its own" in result.stderr
