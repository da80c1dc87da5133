import os
import resource
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import towerflow as tf
from tests.support.kit import ROOT, Line, assert_same_bits, train
from tests.support.pictures import write, write_folder
from towerflow import checkpoint, cli
from towerflow.utils.environment import describe


@pytest.fixture
def run(logdir):
    return train(tf.ModelSaver(), tf.MinSaver("loss"), max_epoch=2)


@pytest.fixture
def towerflow(capsys):
    def call(*arguments, status=0):
        capsys.readouterr()
        assert cli.main([str(argument) for argument in arguments]) == status
        return capsys.readouterr()

    return call


@pytest.fixture
def refusal(towerflow):
    def call(*arguments):
        (line,) = towerflow(*arguments, status=1).err.splitlines()
        return line

    return call


def words(text):
    return [" ".join(line.split()) for line in text.splitlines()]


def flip_a_byte(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def files_in(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.parametrize("name", ["log", "log/checkpoint", "log/model-10.pt", "log/model-10"])
def test_inspect_says_what_is_inside(run, towerflow, name):
    loss = run.monitors.get_latest("loss")
    expected = {"step 10", "epoch 2", "towers 2", "seed 7", "optimizer SGD", f"last loss {loss:.5g} at step 10"}
    expected |= {"whole yes, its checksum matches", "model 2 tensors with 4 values", "linear.weight [1, 3] float32"}
    assert expected <= set(words(towerflow("inspect", name).out))


def test_inspect_tells_other_files_from_checkpoints(run, towerflow):
    assert "resumable yes" in words(towerflow("inspect", ROOT / "tests/data/format-1").out)
    assert "no; start a new run" in towerflow("inspect", "log/min-loss.pt").out
    for name in ("plain.pt", "plain.safetensors"):
        towerflow("export", "log", name)
        assert "has no checksum" in towerflow("inspect", name).out


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (flip_a_byte, "was altered"),
        (lambda path: os.truncate(path, path.stat().st_size - 1), "cut short"),
        (lambda path: os.truncate(path, 0), "cut short"),
        (lambda path: torch.save(torch.load(path), path), "has no checksum"),
    ],
)
def test_damage_is_found(run, logdir, towerflow, refusal, damage, cause):
    damage(logdir / "model-10.pt")
    assert cause in refusal("inspect", "log/model-10.pt")
    assert cause in refusal("export", "log/model-10.pt", "weights.pt") and not Path("weights.pt").exists()

    out, err = towerflow("inspect", "log", status=1)
    assert "step 5" in words(out) and cause in err and "would continue from" in err
    out, err = towerflow("export", "log", "weights.pt")
    assert "model-5.pt" in out and cause in err

    damage(logdir / "model-5.pt")
    assert "No checkpoint" in refusal("inspect", "log")


def test_what_holds_no_weights_is_refused(refusal):
    torch.save([1, 2], "list.pt")
    torch.save({"note": "text"}, "note.pt")
    torch.save(nn.Linear(1, 1), "module.pt")
    Path("text.safetensors").write_text("text")
    causes = {"list.pt": "a list", "note.pt": "no weights", "module.pt": "running its code", "gone": "no file"}
    for name, cause in (causes | {"text.safetensors": "cannot be read", ".": "no checkpoint"}).items():
        assert cause in refusal("inspect", name)


@pytest.mark.parametrize(("name", "load"), [("w.pt", torch.load), ("new/w.safetensors", load_file)])
def test_export_gives_the_trained_weights(run, towerflow, name, load):
    towerflow("export", "log/model-5.pt", name)
    towerflow("export", "log", name)
    (model := Line()).load_state_dict(load(name))
    assert_same_bits(model, run.model)


def test_tied_sliced_and_channels_last_weights_become_safetensors(towerflow):
    tied, kernel = torch.randn(4, 3), torch.randn(2, 3, 2, 2).to(memory_format=torch.channels_last)
    weights = {"embed": tied, "head": tied, "row": tied[1], "kernel": kernel.bfloat16(), "count": torch.tensor(3)}
    torch.save(weights, "in.pt")
    towerflow("export", "in.pt", "out.safetensors")
    assert_same_bits(load_file("out.safetensors"), weights)


def test_arrays_become_tensors(towerflow):
    np.savez("in.npz", bias=np.float32([1, 2]))
    towerflow("export", "in.npz", "out.pt")
    assert_same_bits(torch.load("out.pt"), {"bias": torch.tensor([1.0, 2.0])})


@pytest.mark.parametrize("odd", [{"mode": "fast"}, torch.eye(2).to_sparse(), torch.ones(1, dtype=torch.complex128)])
def test_what_safetensors_cannot_hold_is_not_dropped(towerflow, refusal, odd):
    checkpoint.write(checkpoint.of_weights(1, {"bias": torch.ones(1), "odd": odd}), Path("in.pt"))
    assert "Export to a .pt file" in refusal("export", "in.pt", "out.safetensors")
    towerflow("export", "in.pt", "out.pt")
    assert list(torch.load("out.pt")) == ["bias", "odd"]


def test_export_destroys_nothing(run, logdir, towerflow, refusal):
    towerflow("export", "log", "plain.pt")
    Path("link.pt").symlink_to("plain.pt")
    flip_a_byte(logdir / "model-5.pt")
    before = files_in(".")
    assert "not overwritten" in refusal("export", "link.pt", "plain.pt")
    for name in ("model-10.pt", "model-5.pt", "min-loss.pt"):
        assert "not overwritten" in refusal("export", "log", logdir / name)
    for name in ("log/stats.json", "log", "weights.npz"):
        assert "ends in one of" in refusal("export", "log", name)
    assert files_in(".") == before


@pytest.mark.parametrize("name", ["out.pt", "out.safetensors"])
def test_a_failed_write_keeps_the_earlier_export(towerflow, refusal, name):
    torch.save({"weight": torch.ones(100_000)}, "in.pt")
    towerflow("export", "in.pt", name)
    before, limits = files_in("."), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, limits[1]))
    try:
        message = refusal("export", "in.pt", name)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "Could not write" in message and files_in(".") == before


def test_env_lists_the_environment(towerflow):
    out = towerflow("env").out
    assert torch.__version__ in out and [line.split(": ")[0] for line in out.splitlines()] == list(describe())


def test_report_writes_the_page_that_was_named(run, towerflow, refusal):
    assert "page.html" in towerflow("report", "log", "-o", "page.html").out
    assert "<html" in Path("page.html").read_text()
    assert "nowhere" in refusal("report", "log", "nowhere")


def test_pack_names_a_bad_image_and_then_writes_the_missing_part(towerflow):
    write_folder("data/train", "ab", 1, height=60, width=80), write_folder("data/val", "b", 1, height=60, width=80)
    write("data/val/b/empty.jpg", b"")
    command = ["pack", "data", "packs", "--resize", 30, "--quality", 80, "--processes", 0]
    complaint = towerflow(*command, status=1).err.splitlines()[-1]
    assert "empty.jpg" in complaint and "--skip-bad" in complaint
    assert "train.lmdb exists" in towerflow(*command, "--skip-bad").err
    for part, labels in (("train", [0, 1]), ("val", [1])):
        pack = tf.dataset.ImagePack(f"packs/{part}.lmdb", shuffle=False)
        assert [(image.shape, label) for image, label in pack] == [((30, 40, 3), label) for label in labels]


@pytest.mark.parametrize(
    "arguments", [[], ["train"], ["export", "log"], ["env", "-o", "file"], ["pack", "data", "packs", "--quality", "80"]]
)
def test_wrong_arguments_get_one_line(arguments, capsys):
    with pytest.raises(SystemExit, match="2"):
        cli.main(arguments)
    (line,) = capsys.readouterr().err.splitlines()
    assert "--help" in line


@pytest.mark.slow
def test_the_version_comes_without_torch():
    command = [sys.executable, "-X", "importtime", "-m", "towerflow", "--version"]
    result = subprocess.run(command, capture_output=True, text=True, check=True, cwd=ROOT)
    assert result.stdout == f"towerflow {tf.__version__}\n"
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "towerflow.cli" in imported and not imported & {"torch", "numpy"}
