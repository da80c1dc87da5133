import struct
from pathlib import Path

import numpy as np
import pytest
import torch

import fashion_mnist
from tests.support.kit import stats_in


def write_patterns(folder, part, count):
    """Ten noisy patterns, in the dataset's format."""
    patterns = np.random.default_rng(0).integers(128, size=(10, 7, 7)).repeat(4, 1).repeat(4, 2)
    rng = np.random.default_rng(count)
    labels = rng.integers(10, size=count).astype(np.uint8)
    images = (patterns[labels] + rng.integers(128, size=(count, 28, 28))).astype(np.uint8)
    folder.mkdir(exist_ok=True)
    (folder / f"{part}-images-idx3-ubyte").write_bytes(struct.pack(">4i", 0x803, *images.shape) + images.tobytes())
    (folder / f"{part}-labels-idx1-ubyte").write_bytes(struct.pack(">2i", 0x801, count) + labels.tobytes())
    return torch.from_numpy(images) / 255, torch.from_numpy(labels).long()


def test_help(capsys):
    with pytest.raises(SystemExit, match="0"):
        fashion_mnist.main(["--help"])
    assert "--logdir" in capsys.readouterr().out


@pytest.mark.parametrize(("flags", "fix"), [("--towers 65", "exceed 64"), ("--data nowhere", "Check the path")])
def test_a_bad_flag_names_the_fix(flags, fix, capsys):
    with pytest.raises(SystemExit, match="2"):
        fashion_mnist.main(flags.split())
    assert fix in capsys.readouterr().err


@pytest.mark.slow
def test_it_learns_resumes_and_logs_the_error_that_a_plain_pass_gives():
    write_patterns(Path("data"), "train", 2560)
    images, labels = write_patterns(Path("data"), "t10k", 150)
    flags = ["--data", "data", "--logdir", "log", "--devices", "1"]
    fashion_mnist.main([*flags, "--epochs", "1"])
    model = fashion_mnist.Model().eval()
    model.load_state_dict(torch.load("log/model-20.pt")["model"])
    first = (model.net(images[:, None]).argmax(1) != labels).float().mean().item()

    fashion_mnist.main([*flags, "--epochs", "2"])
    errors = [row["val-error-top1"] for row in stats_in("log") if "val-error-top1" in row]
    assert len(errors) == 2 and errors[0] == pytest.approx(first)
    assert errors[-1] < 0.1  # chance is 0.9
    assert "Resuming from" in Path("log/log.log").read_text()
