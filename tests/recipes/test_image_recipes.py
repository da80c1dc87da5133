"""The settings, flags and short runs of the image recipes. ResNet's runs have a file of their own."""

import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import cifar10_resnet
import image_utils
import imagenet_alexnet
import imagenet_resnet
import imagenet_shufflenet
import imagenet_vgg16
import towerflow as tf
from tests.recipes.image_kit import COLOURS, frugal, replace_network, run, tinted, write_colours  # noqa: F401
from tests.support.kit import Line, stats_in
from tests.support.pictures import write
from towerflow import dataset


@pytest.fixture(scope="module")
def colours(tmp_path_factory):
    return write_colours(tmp_path_factory.mktemp("colours"))


@pytest.mark.parametrize(
    ("module", "batch", "towers", "trainer", "decay", "nesterov"),
    [
        (imagenet_resnet, 256, 8, "sync", 1e-4, True),
        (imagenet_vgg16, 256, 8, "replicated", 5e-4, True),
        (imagenet_alexnet, 128, 2, "replicated", 5e-4, True),
        (imagenet_shufflenet, 1024, 8, "parameter-server", 4e-5, True),
        (cifar10_resnet, 128, 2, "parameter-server", 2e-4, False),
    ],
)
def test_the_defaults(module, batch, towers, trainer, decay, nesterov, monkeypatch, capsys):
    args = module.parse_arguments(["--fake"])
    assert (args.batch, args.towers, args.trainer) == (batch, towers, trainer)
    replace_network(monkeypatch, module, Line)
    weights, biases = module.get_config(args).model.optimizer().param_groups
    assert (weights["weight_decay"], weights["momentum"], weights["nesterov"]) == (decay, 0.9, nesterov)
    assert [p.ndim for p in biases["params"]] == [1] and biases["weight_decay"] == 0
    with pytest.raises(SystemExit, match="0"):
        module.main(["--help"])
    assert "--logdir" in capsys.readouterr().out


@pytest.mark.parametrize(("ratio", "area"), [("0.5", 0.49), ("1", 0.08)])
def test_narrow_shufflenets_get_larger_crops(ratio, area, colours, monkeypatch):
    used = []
    monkeypatch.setattr(tf.api, "AugmentImageComponent", lambda flow, steps: used.extend(steps) or flow)
    args = imagenet_shufflenet.parse_arguments(["-r", ratio, "--batch", "8", "--data", str(colours)])
    imagenet_shufflenet.get_training_data(args, list(COLOURS))
    assert used[0].crop_area_fraction == (area, 1)


@pytest.mark.parametrize(
    ("module", "flags", "message"),
    [
        (imagenet_vgg16, "--size 31", "--size must be at least 32"),
        (imagenet_alexnet, "--size 62", "--size must be at least 63"),
        (imagenet_alexnet, "--eval", "--eval needs --load"),
        (imagenet_shufflenet, "--v2 --group 8", "not allowed with argument --v2"),
        (imagenet_shufflenet, "--rate 0", "--rate must be a number above 0"),
        (cifar10_resnet, "--skip-bad", "--skip-bad is for the image files in --data"),
        (cifar10_resnet, "--size 64", "unrecognized arguments: --size"),
    ],
)
def test_flags_that_cannot_hold_are_refused(module, flags, message, capsys):
    with pytest.raises(SystemExit):
        module.parse_arguments(flags.split())
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("module", "variants"),
    [
        (imagenet_vgg16, ["", "--norm bn", "--norm gn", "--size 64"]),
        (imagenet_shufflenet, ["", "--v2", "--group 3", "-r 1"]),
        (cifar10_resnet, ["", "-n 3", "--data other"]),
    ],
)
def test_each_network_has_a_log_folder_of_its_own(module, variants):
    assert len({module.parse_arguments(flags.split()).logdir for flags in variants}) == len(variants)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("module", "width", "flags"),
    [
        (imagenet_vgg16, 8, "--size 32 --batch 32 --epochs 6 --norm bn"),  # with no norm, it merges classes for long
        (imagenet_alexnet, 4, "--size 63 --batch 16 --epochs 4"),
    ],
    ids=["vgg16", "alexnet"],
)
def test_a_narrow_net_learns(module, width, flags, colours, monkeypatch):
    """With the default batch's rates: those for so small a batch would need many more steps."""
    monkeypatch.setitem(module.FULL_SIZE, "width", width)
    run(module, flags, "--rate", module.parse_arguments(["--fake"]).rate, "--data", colours, "--logdir", "log")
    assert stats_in("log")[-1]["val-error-top1"] < 0.4  # chance is 0.75


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["--group 3 --rate 0.005", "--v2 --rate 0.01"], ids=["v1", "v2"])
def test_shufflenet_learns(flags, colours):
    """Validation uses BatchNorm's running statistics, which need some sixty steps to settle."""
    run(imagenet_shufflenet, f"{flags} --size 32 --batch 16 --epochs 4 --logdir log --data", colours)
    assert stats_in("log")[-1]["val-error-top1"] < 0.4  # chance is 0.75


def test_without_data_it_draws_some_and_a_head_for_other_classes_starts_afresh(monkeypatch, capsys):
    monkeypatch.setattr(image_utils, "PATTERNS_PER_CLASS", {"train": 1, "val": 1})
    monkeypatch.setitem(imagenet_vgg16.SCALED_DOWN, "width", 2)
    torch.save(imagenet_vgg16.vgg16("gn", 1000, size=32, width=2).state_dict(), "weights.pt")
    run(imagenet_vgg16, "--batch 10 --epochs 1 --load weights.pt --norm gn")
    output = capsys.readouterr().out
    assert "NOT ImageNet" in output and "Loaded 56 of the model's 58" in output
    with pytest.raises(SystemExit, match=r"does not fit.*--norm"):
        run(imagenet_vgg16, "--batch 10 --epochs 1 --load weights.pt")


def write_cifar(folder):
    """Files in CIFAR-10's format, of four of its ten classes. The test part is brighter, to show in a mean."""
    rng, training = np.random.default_rng(0), []
    for name in [*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"]:
        images = np.stack([tinted(rng, np.add(c, 10 * (name == "test_batch"))) for c in [*COLOURS.values()] * 8])
        fields = {b"data": images.transpose(0, 3, 1, 2).reshape(32, -1), b"labels": [0, 1, 2, 3] * 8}
        write(folder / name, pickle.dumps(fields))
        training += [] if name == "test_batch" else list(images)
    return training


@pytest.mark.slow
def test_cifar_learns_and_its_checkpoint_has_the_training_mean(monkeypatch, capsys):
    monkeypatch.setattr(dataset.Cifar10, "url", Path("absent.tar.gz").absolute().as_uri())
    training = write_cifar(Path("datasets/cifar10_data/cifar-10-batches-py"))
    run(cifar10_resnet, "-n 1 --batch 16 --epochs 2 --steps-per-epoch 15 --logdir log")
    error = stats_in("log")[-1]["val-error-top1"]
    assert error < 0.4  # guessing among the four gives 0.75
    mean = torch.load("log/model-30.pt", weights_only=True)["model"]["mean"]
    np.testing.assert_allclose(mean, np.mean(training, axis=0), rtol=1e-5)
    run(cifar10_resnet, "-n 1 --eval --load log --logdir again --steps-per-epoch 15")
    assert "--steps-per-epoch has no effect with --eval" in capsys.readouterr().out
    assert stats_in("again")[-1]["val-error-top1"] == error


def test_cifar_takes_a_folder_of_any_size_and_keeps_validation_out_of_the_mean():
    write_colours("data", train=2, val=1)
    for path in Path("data/val").glob("*/*"):
        write(path)
    write("data/train/red/bad.jpg", b"not a picture")
    with pytest.raises(SystemExit, match=r"bad\.jpg"):
        run(cifar10_resnet, "--data data --batch 4")
    run(cifar10_resnet, "--data data --skip-bad -n 1 --batch 4 --epochs 1 --steps-per-epoch 1 --logdir log")
    mean = torch.load("log/model-1.pt", weights_only=True)["model"]["mean"]
    files = [path for path in Path("data/train").glob("*/*") if path.name != "bad.jpg"]
    expected = np.mean([np.array(Image.open(path))[:, 4:40] for path in files], axis=(0, 1, 2))
    np.testing.assert_allclose(mean.mean((0, 1)), expected, atol=1)
