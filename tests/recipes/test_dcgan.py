from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

import dcgan
import towerflow as tf
from tests.support.kit import assert_close, sync, train

COLOUR = np.array([200, 120, 40])


def write_photos(count):
    """Loose and nested, of several shapes, and all near one colour."""
    rng = np.random.default_rng(0)
    Path("photos/more").mkdir(parents=True)
    Path("photos/notes.txt").write_text("no image")
    for number in range(count):
        pixels = (COLOUR + rng.integers(-30, 30, 3)).astype(np.uint8)
        path = f"photos/{number}.png" if number % 2 else f"photos/more/{number}.jpg"
        Image.new("RGB", (20 + number % 5, 18), tuple(pixels)).save(path)


def test_help(capsys):
    with pytest.raises(SystemExit, match="0"):
        dcgan.main(["--help"])
    assert "--logdir" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "fix"),
    [
        ("--size 64", "need --data"),
        ("--data nowhere", "Give --data a folder"),
        ("--data empty", "holds no images"),
        ("--data photos", "There are 3 images, too few for a batch of 64. Lower --batch."),
    ],
)
def test_a_bad_flag_names_the_fix(flags, fix, capsys):
    write_photos(3)
    Path("empty").mkdir()
    with pytest.raises(SystemExit) as stop:
        dcgan.main(flags.split())
    assert fix in f"{stop.value}{capsys.readouterr().err}"


def test_each_phase_has_the_gradient_of_a_plain_loop(monkeypatch):
    model, plain = dcgan.Model(1, 16, 4), dcgan.Model(1, 16, 4)
    plain.load_state_dict(model.state_dict())
    images, noise = torch.randint(256, (6, 16, 16, 1), dtype=torch.uint8), torch.randn(6, dcgan.NOISE)
    monkeypatch.setattr(torch, "randn", lambda *shape, device: noise)
    train(model=model, dataflow=[[images]], steps_per_epoch=2, trainer=sync(1, kind=dcgan.GANTrainer))

    def loss(pictures, target):
        return F.binary_cross_entropy(plain.discriminator(pictures).sigmoid(), torch.full((6, 1), target))

    optimizers = plain.optimizer()
    for name in "dgdg":
        plain.zero_grad()
        fake, real = plain.generator(noise), images.permute(0, 3, 1, 2) / 255 * 2 - 1
        (loss(fake, 1.0) if name == "g" else loss(fake.detach(), 0.0) + loss(real, 1.0)).backward()
        optimizers[name].step()
    assert_close(model, plain)


@pytest.mark.slow
def test_the_samples_move_towards_the_data_and_a_second_run_resumes(monkeypatch):
    write_photos(64)
    shown = []
    monkeypatch.setattr(tf.Monitors, "put_image", lambda self, name, image: shown.append(image))
    flags = ["--data", "photos", "--size", "16", "--width", "16", "--batch", "4", "--towers", "1", "--logdir", "log"]
    dcgan.main([*flags, "--devices", "1", "--epochs", "1"])
    dcgan.main([*flags, "--devices", "1", "--epochs", "8"])

    grids = [np.array(Image.open(path)) for path in sorted(Path("log").glob("samples-*.png"))]
    np.testing.assert_array_equal(shown, grids, strict=True)
    assert np.shape(grids) == (8, 128, 128, 3)
    first, *_, last = (np.abs(grid.mean((0, 1)) - COLOUR).mean() for grid in grids)
    assert last < first / 2
    saved = torch.load("log/model-128.pt")["optimizer"]
    assert [{int(state["step"]) for state in saved[name]["state"].values()} for name in "dg"] == [{128}, {128}]
