"""What the tests of the image recipes share."""

import functools
from pathlib import Path

import numpy as np
import pytest
import torch

import image_utils
from tests.support.pictures import encode, write

COLOURS = {"blue": (40, 40, 200), "green": (40, 200, 40), "red": (200, 40, 40), "yellow": (200, 200, 40)}


@pytest.fixture(autouse=True)
def frugal(tmp_path, monkeypatch):
    """No installed datasets, no data processes, and one thread: more only spin while other tests hold the cores."""
    monkeypatch.setenv("TENSORPACK_DATASET", str(tmp_path / "datasets"))
    monkeypatch.setattr(image_utils, "data_processes", lambda: 0)
    for name, kind in image_utils.TRAINERS.items():
        monkeypatch.setitem(image_utils.TRAINERS, name, functools.partial(kind, threads=1))


@pytest.fixture
def on_meta(monkeypatch):
    """Drawing weights is slow on the meta device, and of no use."""
    for name in ("normal_", "uniform_", "kaiming_normal_", "kaiming_uniform_"):
        monkeypatch.setattr(torch.nn.init, name, lambda tensor, *args, **keywords: tensor)
    with torch.device("meta"):
        yield


def run(module, flags, *more):
    """Runs a recipe in this process. Later flags win."""
    module.main(["--devices", "1", *flags.split(), *map(str, more)])


def config_for(module, flags):
    return module.get_config(module.parse_arguments(flags.split()))


def replace_network(monkeypatch, module, make):
    """Makes the recipe build `make()` in place of its default network."""
    names = {"ResNet", "vgg16", "alexnet", "shufflenet_v1", "PreActResNet"}
    (name,) = names & vars(module).keys()
    monkeypatch.setattr(module, name, lambda *shape: make())


def tinted(rng, colour, shape=(32, 32)):
    return rng.normal(rng.normal(colour, 15), 25, (*shape, 3)).clip(0, 255).astype(np.uint8)


def write_colours(root, train=64, val=10):
    """Four classes that survive any crop, so that a few dozen steps can learn them."""
    rng = np.random.default_rng(0)
    for part, count in (("train", train), ("val", val)):
        for name, colour in COLOURS.items():
            for number in range(count):
                write(Path(root, part, name, f"{number}.jpg"), encode(tinted(rng, colour, (36, 44))))
    return root
