"""`towerflow replay`."""

import functools
import hashlib
import io
import itertools
import re
import runpy
import shlex
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest
import torch

import towerflow as tf
from tests.support.kit import assert_same_bits
from tests.support.plain_loop import plain_loop
from towerflow import cli
from towerflow.device.convolutions import MatrixProducts
from towerflow.utils import invocation

SCRIPT = """
import os, sys
import numpy as np, torch
from torch import nn
from towerflow import *

class Log(nn.Module):
    def forward(self, x):
        return x.log()

class Model(ModelDesc):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(Log(), nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 1))

    def forward(self, x, y):
        return (self.body(x)[:, 0] * y - y).square().sum().sqrt()

    def optimizer(self):
        return torch.optim.SGD(self.parameters(), lr=0.001, momentum=0.9, foreach=False)

steps, bad_step, devices, mode, folder = 30, 27, 1, "raise", "log"
callbacks = [ModelSaver(), MergeAllSummaries(2)]
torch.manual_seed(0)
rows = np.random.default_rng(0).uniform(1, 2, (3100, 2, 4, 3)).astype(np.float32)
targets = rows.sum(-1)
spoil = lambda: rows[bad_step - 1, 1, 2].fill(-1)
kind, more = TrainConfig, {}
CHANGES
spoil()
data = [[x, y] for x, y in zip(rows.reshape(-1, 4, 3), targets.reshape(-1, 4))]
if __name__ == "__main__":
    logger.set_logger_dir(folder, action=more.pop("action", None))
    fields = dict(model=Model(), dataflow=DataFromList(data, shuffle=False), callbacks=callbacks, steps_per_epoch=10)
    config = kind(**{**fields, "max_steps": steps, "on_nonfinite": mode, **more})
    launch_train_with_config(config, SyncMultiGPUTrainer(2, devices=devices))
    open("exported", "w").close()
"""


def write(changes=""):
    Path("train.py").write_text(SCRIPT.replace("CHANGES", textwrap.dedent(changes)))


def contents(folder="log"):
    return {
        p: (p.stat().st_mtime_ns, p.is_file() and hashlib.md5(p.read_bytes()).digest()) for p in Path(folder).rglob("*")
    }


@pytest.fixture(autouse=True)
def as_a_new_process(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train.py"])
    monkeypatch.setattr(sys, "path", [*sys.path])


def original(changes=""):
    """Returns the error, if there is one."""
    write(changes)
    invocation._launches = itertools.count(1)
    try:
        runpy.run_path("train.py", run_name="__main__")
    except tf.TowerError as error:
        return str(error)
    finally:
        tf.logger.set_logger_dir(None)
        Path("exported").unlink(missing_ok=True)


@pytest.fixture
def replay(capsys):
    def run(*arguments, status=0):
        capsys.readouterr()
        before = contents(".")
        try:
            assert cli.main(["replay", *map(str, arguments)]) == status
        finally:
            tf.logger.set_logger_dir(None)
        assert {path: own for path, own in contents(".").items() if before.get(path) != own}.keys() <= {
            Path("out.pt"),
            *[Path("exported")] * status,
        }
        assert before.keys() <= contents(".").keys()
        return "".join(capsys.readouterr())

    return run


def command_in(error):
    return shlex.split(re.search(r"towerflow replay .*", error)[0])


@pytest.mark.slow
def test_from_the_error_of_a_run_on_two_devices_one_command_shows_the_tower_the_module_and_the_batch():
    write(
        "steps, bad_step, devices, more = 3010, 3000, 2, {'steps_per_epoch': 700}\n"
        "callbacks[1:] = [MergeAllSummaries(50)]"
    )
    error = subprocess.run([sys.executable, "train.py", "a b"], capture_output=True, text=True).stderr
    assert "'loss' is nan in tower 1 at step 3000" in error
    assert command_in(error) == ["towerflow", "replay", "3000", "train.py", "a b"]
    before = contents()
    shown = subprocess.run(
        [sys.executable, "-m", *command_in(error)], capture_output=True, text=True, check=True
    ).stdout
    assert (
        "model-2800.pt" in shown and "In tower 1: The first module whose output is not finite is body.0 (Log)." in shown
    )
    assert "In tower 0" not in shown and "The replay is exact.\nAll 6 value(s)" in shown and contents() == before
    batch = torch.load(re.search(r"are those in (\S+), bit for bit", shown)[1], weights_only=True)["towers"][1]
    assert batch["x"].numpy().tobytes() == runpy.run_path("train.py")["rows"][2999, 1].tobytes()


@pytest.mark.slow
@pytest.mark.fresh_workers
def test_with_skip_that_run_equals_the_plain_loop_without_the_step_and_resumes_exactly(request):
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(1)  # as the run's devices have, since 3,000 steps magnify any rounding
    changes = "steps, bad_step, devices, mode, kind = 3010, 3000, 2, 'skip', AutoResumeTrainConfig\n"
    changes += "callbacks, more = [ModelSaver()], {'seed': 7, 'steps_per_epoch': 2995}"
    assert original(changes) is None
    script, weights = runpy.run_path("train.py"), torch.load("log/model-3010.pt", weights_only=True)["model"]
    data = script["data"]
    data[5998:6000] = [[part[:0] for part in data[0]]] * 2
    assert_same_bits(weights, plain_loop(script["Model"](), data, 2, 3010, seed=7)[0])
    Path("log/checkpoint").write_text("model-2995.pt")
    Path("log/model-3010.pt").unlink()
    original(changes + "\ndevices = 1")
    assert_same_bits(torch.load("log/model-3010.pt", weights_only=True)["model"], weights)


def test_it_prints_the_plain_loops_losses_and_norms_and_saves_the_inputs(replay):
    original("more = {'seed': 7}")
    shown = replay(14, "-o", "out.pt", "train.py")
    script = runpy.run_path("train.py")
    model, _, losses = plain_loop(script["Model"](), script["data"], 2, 14, seed=7)
    assert "replayed from" in shown and "model-10.pt" in shown and "The replay is exact.\nAll 4 value(s)" in shown
    printed = [float(loss) for loss in re.findall(r"^[01] +4 +(\S+)$", shown, re.MULTILINE)]
    assert printed == pytest.approx([loss for _, loss in losses[-1]], rel=1e-5)
    for name, parameter in model.named_parameters():
        assert float(re.search(rf"^{name} +(\S+)$", shown.partition("gradient norm")[2], re.M)[1]) == pytest.approx(
            parameter.grad.norm().item(), rel=1e-3, abs=1e-5
        )
    assert np.array_equal(torch.load("out.pt", weights_only=True)["towers"][1]["x"], script["rows"][13, 1])


def test_a_bad_gradient_is_found_in_backward_and_from_a_later_step(replay):
    error = original("spoil = lambda: targets[bad_step - 1, 1].fill(0)")
    shown = replay(*command_in(error)[2:])
    assert (
        "Step 27," in shown
        and "In tower 1: In backward, the gradient is first not finite at the output of body" in shown
    )
    assert "The inputs and the losses are those in" in shown
    shown = replay(28, "train.py")
    assert (
        "The gradient was not finite at step 27 already" in shown
        and "body.1 (Linear). Its weight is not finite." in shown
    )


@pytest.mark.parametrize(
    ("then", "now", "step", "verdict"),
    [
        ("", "", 9, "is exact."),
        ("", "", 11, "is exact provided that"),
        ("mode, bad_step = 'skip', 22", "", 24, "is exact."),
        ("more = {'seed': 1}", "more = {'seed': 2}", 8, "is exact."),
        ("more = {'action': 'd'}", "", 20, "is exact."),
        ("", "torch.manual_seed(1)", 12, "is exact."),
        ("", "rows += 1", 11, "may not be exact: the script has changed"),
        ("", "sys.argv.append('-v')", 11, "may not be exact: the script has changed; the arguments have changed"),
        ("torch.seed()", "", 1, "may not be exact: the model starts from other weights"),
        (
            "steps = 12",
            "steps = 20",
            15,
            "may not be exact: the run has ended at step 12; the script has changed; max_st",
        ),
        ("rows += np.random.default_rng().random()", "", 14, "is not exact: loss at step 12 is"),
        ("callbacks = []", "rows[26, 0] += 1", 27, "is not exact: the inputs differ"),
        ("", "folder = 'another'", 8, "may not be exact: there is no launches.jsonl"),
    ],
)
def test_it_says_whether_it_is_exact(then, now, step, verdict, replay):
    original(then)
    write(f"{then}\n{now}".strip())
    assert f"The replay {verdict}" in replay(step, "train.py")


def test_an_earlier_runs_checkpoints_and_a_damaged_one_are_passed_over(replay):
    original("bad_step = 99; torch.manual_seed(5)")
    original("callbacks = [PeriodicTrigger(ModelSaver(), every_k_steps=6), MergeAllSummaries(2)]")
    Path("log/model-18.pt").write_bytes(b"cut")
    shown = replay(22, "train.py")
    assert re.search(r"replayed from \S+model-12.pt", shown) and "The replay is exact" in shown


def test_it_sends_nothing_and_writes_nothing_even_where_the_script_names_the_folder_itself(replay):
    original("""
        import safetensors.torch, shutil, time
        from torch.utils.tensorboard import SummaryWriter

        class Tracker(MonitorBase):
            def process_scalar(self, name, val):
                open("sent", "a").write(name)

        def note(self):
            os.makedirs(f"log/samples/{os.environ.get('TOWERFLOW_DEVICES')}", exist_ok=True)
            torch.save(self.global_step, "log/samples/last.pt")
            assert torch.load("log/samples/last.pt") == self.global_step
            with open("log/notes.txt", "a") as file:
                file.write("more")
            os.replace("log/samples/last.pt", "log/samples/final.pt")
            shutil.copy(__file__, f"log/copy-{time.time_ns()}.py")
            safetensors.torch.save_file({"time": torch.tensor(time.time_ns())}, "log/last.safetensors")
            SummaryWriter("log/board").close()

        os.makedirs("log", exist_ok=True)
        open("log/arguments.txt", "w").write(str(os.environ.get("TOWERFLOW_DEVICES")))
        callbacks += [CallbackFactory(trigger=note), SendStat("echo {loss} >> sent", "loss")]
        more = {"monitors": [*DEFAULT_MONITORS(), Tracker()]}
    """)
    assert "The replay is exact" in (shown := replay(20, "train.py")) and "WARNING" not in shown


@pytest.mark.parametrize("doomed", ["log", "."])
def test_a_script_that_clears_its_folder_is_stopped(doomed, replay):
    original()
    before = contents()
    write(f"import shutil; shutil.rmtree({doomed!r})")
    with pytest.raises(PermissionError, match="A replay changes nothing in a log folder"):
        replay(5, "train.py")
    assert contents() == before


def test_the_command_names_a_folder_with_a_time_and_a_later_launch(replay):
    error = original("""
        import time
        first = TrainConfig(model=Model(), dataflow=[[rows[0, 0], targets[0, 0]]], max_steps=28)
        launch_train_with_config(first, SimpleTrainer())
        folder = f"runs/{time.time_ns()}"
        callbacks.append(CallbackFactory(before_train=lambda _: __import__("shutil").copy(__file__, folder)))
    """)
    assert command_in(error)[3:6] == ["--launch", "2", "--logdir"]
    shown = replay(*command_in(error)[2:])
    assert "model-20.pt" in shown and "The replay is exact" in shown


def test_a_later_stage_finds_the_checkpoint_of_an_earlier_one(replay):
    original("""
        logger.set_logger_dir("first")
        fields = dict(model=Model(), dataflow=[[rows[0, 0], targets[0, 0]]], callbacks=[ModelSaver()], max_steps=3)
        launch_train_with_config(AutoResumeTrainConfig(**fields), SimpleTrainer())
        more = {"session_init": SmartInit(logger.get_logger_dir())}
    """)
    assert "The replay is exact.\n" in replay(4, "--launch", 2, "train.py")


@pytest.mark.slow
@pytest.mark.sealed  # where namespaces can be made
def test_the_kernel_keeps_other_programs_out_of_the_log_folder():
    original("callbacks.append(CallbackFactory(trigger=lambda _: os.system('date >> log/date.txt')))")
    before = contents()
    command = [sys.executable, "-m", "towerflow", "replay", "8", "-o", "log/out.pt", "train.py"]
    write("callbacks.append(CallbackFactory(before_train=lambda _: os.system('date >> log/date.txt')))")
    assert "Read-only file system" in subprocess.run(command, capture_output=True, text=True, check=True).stderr
    Path("log/out.pt").unlink()
    assert contents() == before


def test_a_run_behind_a_url(replay, tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
    import fsspec

    error = original("folder = 'memory://replayed/run'")
    before = fsspec.filesystem("memory").cat("/replayed", recursive=True, on_error="omit")
    shown = replay(*command_in(error)[2:])
    assert (
        "from memory://replayed/run/model-20.pt" in shown and "memory://replayed/run/nonfinite-27.pt, bit for" in shown
    )
    assert fsspec.filesystem("memory").cat("/replayed", recursive=True, on_error="omit") == before


def test_pdb_stops_in_each_towers_forward(replay, monkeypatch):
    original()
    monkeypatch.setattr(sys, "stdin", io.StringIO("p float(x.min()) < 0\ncontinue\np float(x.min()) < 0\nquit\n"))
    shown = replay("--pdb", 27, "train.py")
    assert re.search(r"(?s)Tower 0 enters forward at step 27.*forward\(\).*False.*Tower 1 enters.*True", shown)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((31, "train.py"), "The run ends at step 30, so it has no step 31"),
        ((3, "missing.py"), "There is no script missing.py"),
        ((3, "--launch", 2, "train.py"), "ended after 1 launch"),
        ((3, "--logdir", "nowhere", "train.py"), "There is no folder nowhere"),
        ((3, "-o", "nowhere/out.pt", "train.py"), "cannot be written"),
    ],
)
def test_mistakes_are_named(arguments, message, replay):
    original("bad_step = 99")
    assert message in replay(*arguments, status=1)


@pytest.mark.parametrize("has_products", [True, False], ids=["with matrix products", "from before them"])
def test_it_takes_the_convolution_kernels_that_the_run_took(has_products, replay, monkeypatch):
    changes = """
        def start(self):
            ModelDesc.__init__(self)
            images = nn.Linear(3, 512), nn.Unflatten(1, (128, 2, 2))
            self.body = nn.Sequential(*images, nn.Conv2d(128, 256, 3, padding=1), nn.Flatten(), nn.Linear(1024, 1))
        Model.__init__, steps, spoil, more = start, 6, lambda: None, {"steps_per_epoch": 2}
    """
    with monkeypatch.context() as patch:
        if not has_products:
            patch.setattr(MatrixProducts, "why_not", lambda self: "they did not exist")
        assert original(changes) is None
    for step in (2, 6):  # from the start, and from a checkpoint
        shown = replay(step, "train.py")
        assert "The replay is exact." in shown and f"matrix products is {'on' if has_products else 'off'}" in shown
