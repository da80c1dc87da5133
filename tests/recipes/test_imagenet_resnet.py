import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import timm
import torch
import torchvision

import image_utils
import imagenet_resnet
import pack_images
from resnet import DEPTHS, ResNet
from tests.recipes.image_kit import config_for, frugal, on_meta, run  # noqa: F401
from tests.support.kit import ROOT, read_until, stats_in
from tests.support.pictures import write_folder

# A folder with val/<wnid>/ and synsets.txt: the 250 pictures that docs/recipes.md describes.
IMAGENET_SAMPLE = os.environ.get("TOWERFLOW_IMAGENET_SAMPLE", "")


@pytest.mark.parametrize("depth", DEPTHS)
@pytest.mark.usefixtures("on_meta")
def test_the_names_and_shapes_are_torchvisions_and_timms(depth):
    model = config_for(imagenet_resnet, f"--fake --depth {depth}").model
    nets = model, getattr(torchvision.models, f"resnet{depth}")(), timm.create_model(f"resnet{depth}")
    ours, *theirs = ({name: tensor.shape for name, tensor in net.state_dict().items()} for net in nets)
    assert theirs == [ours, ours]


@pytest.mark.parametrize("depth", [18, 50])
def test_it_computes_what_torchvision_does(depth):
    ours, theirs = ResNet(depth, 1000).eval(), getattr(torchvision.models, f"resnet{depth}")().eval()
    ours.load_state_dict(theirs.state_dict())
    pixels, labels = torch.randint(256, (2, 64, 64, 3), dtype=torch.uint8), torch.tensor([1, 2])
    normalise = torchvision.transforms.Normalize(image_utils.MEAN, image_utils.DEVIATION)
    normalised = normalise(pixels.permute(0, 3, 1, 2) / 255)
    expected = torch.nn.functional.cross_entropy(theirs(normalised), labels)
    torch.testing.assert_close(image_utils.imagenet_loss(ours, pixels, labels)["loss"], expected, rtol=1e-4, atol=1e-4)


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
    assert image_utils.find_classes(tmp_path) == ["sea lion", "n02", "n01"]


@pytest.mark.slow
def test_a_copy_of_its_three_files_runs_without_data_and_the_run_learns_resumes_and_evaluates(monkeypatch, capsys):
    assert not os.listdir() and str(ROOT / "recipes") not in os.environ["PYTHONPATH"].split(os.pathsep)
    for name in ("imagenet_resnet.py", "resnet.py", "image_utils.py"):
        shutil.copy(ROOT / "recipes" / name, name)
    monkeypatch.setattr(image_utils, "PATTERNS_PER_CLASS", {"train": 128, "val": 20})
    image_utils.draw_dataset(Path("log/drawn-patterns"))  # a quarter of what the recipe would draw there
    flags = "--batch 64 --rate 0.06 --epochs 14 --logdir log"
    command = [sys.executable, "imagenet_resnet.py", *flags.split(), "--devices", "2"]
    first = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
    try:
        read_until(first, "NOT ImageNet")
        read_until(first, "through shared memory" if not torch.cuda.is_available() else "Epoch 1")
        read_until(first, "model-20.pt")
    finally:
        first.kill()
        first.communicate()
    run(imagenet_resnet, flags)
    assert "Resuming from" in capsys.readouterr().out
    stats = stats_in("log")
    assert [record["epoch_num"] for record in stats] == list(range(1, 15))
    assert stats[-1]["val-error-top5"] <= stats[-1]["val-error-top1"] < 0.4  # chance is 0.9
    run(imagenet_resnet, "--eval --load log/model-280.pt --logdir log")
    assert stats_in("log")[:-1] == stats  # evaluating in the run's folder keeps its stats
    assert stats_in("log")[-1]["val-error-top1"] == pytest.approx(stats[-1]["val-error-top1"], abs=0.005)


@pytest.mark.slow
@pytest.mark.skipif(not IMAGENET_SAMPLE, reason="set TOWERFLOW_IMAGENET_SAMPLE to a folder of ImageNet pictures")
def test_timms_weights_give_timms_answers():
    from huggingface_hub import hf_hub_download

    try:
        weights = hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
    except OSError as error:
        pytest.skip(f"the weights cannot be downloaded: {error}")
    net = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    classes = Path(IMAGENET_SAMPLE, "synsets.txt").read_text().split()
    transform = timm.data.create_transform(224, crop_pct=0.875, interpolation="bicubic")
    pictures = torchvision.datasets.ImageFolder(Path(IMAGENET_SAMPLE, "val"), transform)
    # Each is filed under timm's answer, so that every disagreement counts and none cancels another.
    for number in range(0, len(pictures), 5):
        with torch.no_grad():
            folder = Path("answers/val", classes[net(pictures[number][0][None]).argmax()])
        folder.mkdir(parents=True, exist_ok=True)
        shutil.copy(pictures.samples[number][0], folder)
    shutil.copy(Path(IMAGENET_SAMPLE, "synsets.txt"), "answers")
    run(imagenet_resnet, "--eval --depth 18 --data answers --logdir log --towers 64 --load", weights)
    assert stats_in("log")[-1]["val-error-top1"] <= 2 / 50  # the decoders differ a little, which tips close calls


@pytest.fixture
def tiny(monkeypatch):
    """Runs the recipe with a narrow net, by default on twenty pictures."""
    monkeypatch.setattr(image_utils, "PATTERNS_PER_CLASS", {"train": 2, "val": 1})
    # No narrower: strided 1x1 convolutions of under 16 channels are kept out of channels_last, unlike the full net's.
    monkeypatch.setitem(imagenet_resnet.FULL_SIZE, "width", 16)
    image_utils.draw_dataset(Path("images"))
    return lambda *more: run(imagenet_resnet, "--data images --depth 18 --size 32 --batch 10 --epochs 1", *more)


def test_a_folder_of_images_fake_data_and_a_missing_folder(tiny, capsys):
    tiny("--towers", "2", "--trainer", "replicated", "--logdir", "real")
    assert "NOT ImageNet" not in capsys.readouterr().out and stats_in("real")[-1]["global_step"] == 2
    with pytest.raises(SystemExit, match="has no train/<class>/"):
        tiny("--data", "nowhere")
    config = config_for(imagenet_resnet, "--fake --depth 18 --size 32 --batch 10")
    images, labels = map(torch.tensor, next(iter(config.dataflow)))
    assert len(config.dataflow) == 100 and config.model(images, labels.long())["loss"].isfinite()


def test_a_folder_of_classes_trains_as_a_train_folder_does_at_the_given_rate(tiny, capsys):
    tiny("--rate", "0.003", "--logdir", "parts")
    tiny("--rate", "0.003", "--data", "images/train", "--logdir", "classes")
    (parts,), (classes,) = stats_in("parts"), stats_in("classes")
    assert "nothing is validated" in capsys.readouterr().out and "val-error-top1" not in classes
    assert classes["loss"] == parts["loss"]
    torch.testing.assert_close(torch.load("classes/model-2.pt")["optimizer"]["param_groups"][0]["lr"], 0.003 / 10**4)


def test_loaded_weights_must_fit_apart_from_a_new_head(tiny, capsys):
    torch.save(ResNet(18, 1000, width=16).state_dict(), "other-classes.pt")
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


def test_packs_train_as_their_folders_do(tiny):
    def errors(data):
        tiny("--data", data, "--size", "16", "--batch", "4", "--logdir", logdir := f"log of {Path(data).name}")
        (stats,) = stats_in(logdir)
        return stats["loss"], stats.get("val-error-top1")

    write_folder("data/train", "abc"), write_folder("data/val", "ac")
    pack_images.main(["data", "packs", "--processes", "0"])
    loss, error = errors("data")
    assert errors("packs") == (loss, error) and error is not None and errors("packs/train.lmdb") == (loss, None)
