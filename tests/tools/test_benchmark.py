import os
import shutil
import subprocess
import sys
from dataclasses import replace
from importlib import import_module

import pytest

from benchmarks import chief_time, scaling
from benchmarks.comparisons import all_comparisons
from benchmarks.processes import run_program
from benchmarks.specs import FEATURES
from benchmarks.timers import StepTimer
from benchmarks.turns import keeping_templates, take_turns
from benchmarks.workloads import Workload
from tests.support.kit import ROOT
from towerflow.utils import logger


def benchmark(arguments, **keywords):
    command = [sys.executable, ROOT / "tools/benchmark.py", *arguments.split()]
    return subprocess.run(command, capture_output=True, text=True, **keywords)


def cells_of(text):
    """Return the other cells of each table row, by its first."""
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in text.splitlines() if "|" in line]
    return {cells[0]: cells[1:] for cells in rows}


class Finished(Exception):
    """Ends an endless loop."""


class Command:
    """Stands in for the pipe to the command. It asks for one more turn and the loss, and then ends the loop."""

    def __init__(self):
        self.requests, self.answers = ["turn", "loss"], []

    def send(self, answer):
        self.answers.append(answer)

    def recv(self):
        if not self.requests:
            raise Finished
        return self.requests.pop(0)


def loss_after_two_turns(name, spec):
    """Run an engine in this process, where towerflow's workers start much sooner than under the command."""
    work, command = Workload(spec, 0), Command()
    with pytest.raises(Finished):
        import_module(f"benchmarks.{spec.module}").run(name, work, StepTimer(work, command))
    logger.set_logger_dir(None)
    shutil.rmtree("log", ignore_errors=True)
    assert min(answer["seconds"] for answer in command.answers[:2]) > 0
    return command.answers[2]["loss"]


def spec_of(row, work):
    return next(each for each in all_comparisons() if (each.row, each.work) == (row, work)).measure.args[0]


def bare_loss(spec):
    return loss_after_two_turns("bare", replace(spec, batch=2 * spec.batch, towers=1, devices=1, module="engines"))


@pytest.mark.slow
def test_towerflow_and_ddp_do_the_same_work_and_leave_nothing_behind(tmp_path):
    result = benchmark("towers --work convnet --engines ddp towerflow --quick", env={**os.environ, "TMPDIR": tmp_path})
    assert result.returncode == 0, result.stderr
    losses = {title: cells[-1] for title, cells in cells_of(result.stdout).items()}
    assert float(losses["towerflow"]) == pytest.approx(float(losses["default DDP"]), abs=2e-4)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("row", "work", "smaller"),
    [
        ("steps", "transformer", {"batch": 1, "steps_of_data": 2, "timed_steps": 1}),
        ("replicated", "narrow", {"timed_steps": 4, "warm_up_steps": 2}),
    ],
    ids=["transformer", "replicated"],
)
def test_towerflow_takes_the_steps_of_a_bare_loop(row, work, smaller):
    spec = replace(spec_of(row, work), **smaller)
    assert loss_after_two_turns("towerflow", spec) == pytest.approx(bare_loss(spec), abs=2e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", FEATURES)
def test_a_feature_leaves_the_training_as_it_is(name):
    spec = replace(spec_of("features", "mlp"), net="tiny", timed_steps=2, warm_up_steps=1, towers=1, devices=1)
    plain = loss_after_two_turns("bare", replace(spec, module="engines"))
    assert loss_after_two_turns(name, spec) == pytest.approx(plain, abs=2e-6)


@pytest.mark.slow
def test_validations_agree_and_the_chief_is_timed(monkeypatch):
    """The two rows share a test, as starting a template takes longer than either."""
    monkeypatch.setattr(chief_time, "DEVICES", (2, 3))
    spec = replace(spec_of("validation", "convnet"), batch=4, steps_of_data=8)
    with keeping_templates():
        by_hand = take_turns({"by-hand-tuned": spec}, 1)["by-hand-tuned"][0]["loss"]
        times = chief_time.measure("replicated", steps=20, rounds=1)
    assert loss_after_two_turns("towerflow", spec) == pytest.approx(by_hand, abs=2e-4)
    assert all(list(own) == [2, 3] and all(0 < each < 100 for (each,) in own.values()) for own in times)


@pytest.mark.slow
def test_a_replica_sends_the_size_of_its_weights_in_a_step(monkeypatch):
    monkeypatch.setattr(logger, "setLevel", lambda level: None)
    weights = 4 * (33 * 32 + 33 * 10)
    assert scaling.step_cost("replicated", "tiny", 20).bytes_sent == pytest.approx(weights, rel=0.1)


@pytest.mark.parametrize(("slope", "verdict"), [(0.02, "met (held in 2 of 3)"), (0.04, "missed (held in 0 of 3)")])
def test_the_chiefs_time_for_a_worker_is_the_median_slope(slope, verdict, capsys):
    worker = {n: [n, n, n] for n in chief_time.DEVICES}
    chief = {n: [n + 1 + slope * n, n + 2 + slope * n, 2 * n] for n in worker}
    chief_time.report({"replicated": chief_time.Measured(chief, worker)})
    (*_, measured, found) = list(cells_of(capsys.readouterr().out).values())[-1]
    assert measured.startswith(f"{slope:.3f} ") and found == verdict


def test_the_estimate_adds_the_traffic_and_the_chiefs_time(capsys):
    times = {n: [0.1 * n] for n in chief_time.DEVICES}
    scaling.estimate({"replicated": scaling.StepCost(1e7, 0.1)}, {"replicated": times}, [1])
    assert cells_of(capsys.readouterr().out)["replicated"][0] == "82%"  # 100 ms, beside 15.75 and 6.3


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
