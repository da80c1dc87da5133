import os
import subprocess
import sys
from pathlib import Path

import pytest
import timm
import torch
import torchvision

import drawn_patterns
import imagenet
import imagenet_resnet
import pack_images
import towerflow as tf
from resnet import DEPTHS, ResNet
from tests.support.kit import ROOT, read_until, stats_in
from tests.support.pictures import write_folder

COMMAND = [sys.executable, str(ROOT / "recipes/imagenet_resnet.py")]
# A folder with val/<wnid>/ and synsets.txt: the 250 pictures that docs/recipes.md describes.
IMAGENET_SAMPLE = os.environ.get("TOWERFLOW_IMAGENET_SAMPLE", "")


def run(*arguments, code=0):
    result = subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, text=True)
    assert result.returncode == code, result.stdout + result.stderr
    return result.stdout + result.stderr


@pytest.fixture(autouse=True)
def no_imagenet(tmp_path, monkeypatch):
    monkeypatch.setenv("TENSORPACK_DATASET", str(tmp_path / "datasets"))


@pytest.mark.parametrize("depth", DEPTHS)
def test_the_names_and_shapes_are_torchvisions_and_timms(depth):
    with torch.device("meta"):
        nets = imagenet.classifier(ResNet(depth, 1000)), getattr(torchvision.models, f"resnet{depth}")()
        nets += (timm.create_model(f"resnet{depth}"),)
    ours, *theirs = ({name: tensor.shape for name, tensor in net.state_dict().items()} for net in nets)
    assert theirs == [ours, ours]


@pytest.mark.parametrize("depth", [18, 50])
def test_it_computes_what_torchvision_does(depth):
    ours, theirs = ResNet(depth, 1000).eval(), getattr(torchvision.models, f"resnet{depth}")().eval()
    ours.load_state_dict(theirs.state_dict())
    pixels, labels = torch.randint(256, (2, 64, 64, 3), dtype=torch.uint8), torch.tensor([1, 2])
    normalised = torchvision.transforms.Normalize(imagenet.MEAN, imagenet.DEVIATION)(pixels.permute(0, 3, 1, 2) / 255)
    expected = torch.nn.functional.cross_entropy(theirs(normalised), labels)
    torch.testing.assert_close(imagenet.classify(ours, pixels, labels)["loss"], expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("batch", "epochs", "expected"),
    [
        (256, 105, {0: 0.1, 300: 0.01, 600: 0.001, 900: 1e-4, 1000: 1e-5}),
        (128, 21, {0: 0.05, 60: 0.005, 120: 5e-4, 180: 5e-5, 200: 5e-6}),
        (
            1024,
            105,
            {0: 0.1, 10: 0.16, 20: 0.22, 30: 0.28, 40: 0.34, 50: 0.4, 300: 0.04, 600: 4e-3, 900: 4e-4, 1000: 4e-5},
        ),
    ],
)
def test_the_schedule(batch, epochs, expected):
    assert dict(imagenet_resnet.schedule(batch, epochs, steps_per_epoch=10)) == pytest.approx(expected)


@pytest.mark.parametrize(
    "content",
    [
        b"sea lion\nn02\nn01\n",
        b"\xef\xbb\xbfsea lion\r\nn02 \r\n\r\nn01",
        "sea lion\r\nn02\r\nn01\r\n".encode("utf-16"),
        b'sea lion\n1,"n02"\nn01: a fish\n',
        b"# classes\nsea lion\nn02 goldfish, Carassius\nn01\tcaf\xe9\n",
    ],
)
def test_synsets_fix_the_order_however_they_were_saved(content, tmp_path):
    for name in ("n01", "n02", "sea lion"):
        (tmp_path / "val" / name).mkdir(parents=True)
    (tmp_path / "synsets.txt").write_bytes(content)
    assert imagenet.find_classes(tmp_path) == ["sea lion", "n02", "n01"]


@pytest.mark.slow
def test_without_data_it_says_so_learns_resumes_and_evaluates():
    arguments = ["--batch", "256", "--devices", "2", "--epochs", "8", "--logdir", "log"]
    first = subprocess.Popen([*COMMAND, *arguments], stdout=subprocess.PIPE, text=True)
    read_until(first, "model-40.pt")
    first.kill()
    first.communicate()
    output = run(*arguments)
    assert "NOT ImageNet" in output and "Resuming from" in output and "towers 4 to 7" in output
    assert "through shared memory" in output or torch.cuda.is_available()
    stats = stats_in("log")
    assert [record["epoch_num"] for record in stats] == list(range(1, 9))
    assert stats[-1]["val-error-top5"] <= stats[-1]["val-error-top1"] < 0.2
    run("--eval", "--load", "log/model-160.pt", "--logdir", "log", "--devices", "1")
    assert stats_in("log")[:-1] == stats  # evaluating in the run's folder keeps its stats
    assert stats_in("log")[-1]["val-error-top1"] == pytest.approx(stats[-1]["val-error-top1"], abs=0.005)


@pytest.mark.slow
def test_a_folder_of_images_fake_data_and_a_missing_folder(monkeypatch):
    monkeypatch.setattr(drawn_patterns, "IMAGES_PER_CLASS", {"train": 2, "val": 1})
    drawn_patterns.draw_dataset(Path("images"))
    small = ["--depth", "18", "--size", "32", "--batch", "10", "--towers", "2", "--epochs", "1"]
    output = run("--data", "images", "--trainer", "replicated", "--logdir", "real", *small)
    assert "NOT ImageNet" not in output and stats_in("real")[-1]["global_step"] == 2
    assert "has no train/<class>/" in run("--data", "nowhere", code=1)
    config = imagenet_resnet.get_config(imagenet_resnet.parse_arguments(["--fake", *small]))
    assert (
        len(config.dataflow) == 100
        and config.model(*map(torch.tensor, next(iter(config.dataflow))[:1]), torch.zeros(10).long())["loss"].isfinite()
    )


@pytest.mark.slow
@pytest.mark.skipif(not IMAGENET_SAMPLE, reason="set TOWERFLOW_IMAGENET_SAMPLE to a folder of ImageNet pictures")
def test_timms_weights_give_timms_errors():
    from huggingface_hub import hf_hub_download

    try:
        weights = hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
    except OSError as error:
        pytest.skip(f"the weights cannot be downloaded: {error}")
    run("--eval", "--depth", "18", "--load", weights, "--data", IMAGENET_SAMPLE, "--logdir", "log")
    net = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    classes = Path(IMAGENET_SAMPLE, "synsets.txt").read_text().split()
    transform = timm.data.create_transform(224, crop_pct=0.875, interpolation="bicubic")
    pictures = torchvision.datasets.ImageFolder(Path(IMAGENET_SAMPLE, "val"), transform)
    with torch.no_grad():
        wrong = sum(classes[net(image[None]).argmax()] != pictures.classes[label] for image, label in pictures)
    assert stats_in("log")[-1]["val-error-top1"] * len(pictures) == pytest.approx(wrong, abs=4.01)


@pytest.fixture
def tiny(monkeypatch):
    """Runs the recipe in this process, with a narrow net on twenty pictures."""
    monkeypatch.setattr(drawn_patterns, "IMAGES_PER_CLASS", {"train": 2, "val": 1})
    monkeypatch.setitem(imagenet_resnet.FULL_SIZE, "width", 4)
    drawn_patterns.draw_dataset(Path("images"))

    def main(*more):
        flags = [
            "--data",
            "images",
            "--depth",
            "18",
            "--size",
            "32",
            "--batch",
            "10",
            "--devices",
            "1",
            "--epochs",
            "1",
        ]
        monkeypatch.setattr(sys, "argv", ["recipe", *flags, *more])
        imagenet_resnet.main()

    return main


def test_loaded_weights_must_fit_apart_from_a_new_head(tiny, capsys):
    torch.save(ResNet(18, 1000, width=4).state_dict(), "other-classes.pt")
    tiny()
    tiny("--load", "other-classes.pt")
    assert "Loaded 120 of the model's 122" in capsys.readouterr().out and len(os.listdir("train_log")) == 2
    for wrong in (["--eval"], ["--depth", "34"]):
        with pytest.raises(SystemExit, match=r"does not fit.*--depth"):
            tiny("--load", "other-classes.pt", *wrong)


def test_resuming_with_the_classes_in_another_order_is_refused(tiny):
    tiny()
    Path("images/synsets.txt").write_text("\n".join(sorted(os.listdir("images/train"), reverse=True)))
    with pytest.raises(RuntimeError, match="list of classes was checks"):
        tiny("--epochs", "2")


@pytest.mark.slow
def test_packs_train_as_their_folders_do():
    def errors(data, *flags):
        flags = ["--data", data, "-d", "18", "--size", "16", "--batch", "4", "--epochs", "1", "--towers", "1", *flags]
        config = imagenet_resnet.get_config(imagenet_resnet.parse_arguments(flags))
        config.callbacks = [c for c in config.callbacks if not isinstance(c, (tf.ModelSaver, tf.MinSaver))]
        tf.logger.set_logger_dir(f"log of {Path(data).name}")
        tf.launch_train_with_config(config, tf.SimpleTrainer(devices=["cpu"]))
        (stats,) = stats_in(f"log of {Path(data).name}")
        return stats["loss"], stats.get("val-error-top1")

    write_folder("data/train", "abc"), write_folder("data/val", "ac")
    pack_images.main(["data", "packs", "--processes", "0"])
    loss, error = errors("data")
    assert errors("packs") == (loss, error) and error is not None and errors("packs/train.lmdb") == (loss, None)
