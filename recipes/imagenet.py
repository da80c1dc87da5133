"""What ImageNet recipes share: the data, the loss and the optimizer."""

import codecs
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from towerflow import (
    AugmentImageComponent,
    BatchData,
    Callback,
    DataFlow,
    ModelDesc,
    MultiProcessRunner,
    dataset,
    imgaug,
)

MEAN, DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
WEIGHT_DECAY = 1e-4
CUBIC = 2  # cv2.INTER_CUBIC
# The principal components of ImageNet's RGB values.
EIGENVALUES = 255 * np.array([0.2175, 0.0188, 0.0045])
EIGENVECTORS = np.array([[-0.5675, 0.7192, 0.4009], [-0.5808, -0.0045, -0.8140], [-0.5836, -0.6948, 0.4203]])


def data_folder() -> Path:
    return Path(os.environ.get("TENSORPACK_DATASET") or "~/tensorpack_data").expanduser()


def find_imagenet() -> Path | None:
    folders = (data_folder() / name for name in ("ilsvrc12", "ILSVRC12", "imagenet", "ImageNet"))
    return next((folder for folder in folders if (folder / "val").is_dir()), None)


def find_classes(root: Path) -> list[str]:
    """From `synsets.txt`, a class to a line, or else from the training folders' names."""
    parts = [root / part for part in ("train", "val") if (root / part).is_dir()]
    if not parts:
        raise FileNotFoundError(
            f"There is no {root / 'train'} or {root / 'val'}. --data needs train/<class>/ and val/<class>/."
        )
    listing = root / "synsets.txt"
    if not listing.exists():
        return dataset.ImageFolder(parts[0]).classes
    content = listing.read_bytes()
    try:
        text = content.decode("utf-16" if content[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig")
    except UnicodeDecodeError:
        text = content.decode("cp1252", "replace")
    folders = {folder.name for part in parts for folder in part.glob("[!.]*") if folder.is_dir()} - {"__MACOSX"}
    lines = [line.strip() for line in text.splitlines() if line.strip(" \t\u00a0\x1a") and not line.startswith("#")]
    # A line may also number or describe its class, as in "0 n01440764 tench, Tinca tinca".
    words = [re.split(r"""[\s,;:"']+""", line) for line in lines]
    classes = [
        next((name for name in (line, *each) if name in folders), line) for line, each in zip(lines, words, strict=True)
    ]
    if missing := sorted(folders - {*classes}):
        raise ValueError(f"{listing} has no line for the folder {missing[0]!r}. List every class, one to a line.")
    if repeated := next((name for index, name in enumerate(classes) if name in classes[:index]), None):
        raise ValueError(f"{listing} lists {repeated!r} twice. Give each class one line.")
    return classes


def training_flow(root: Path, classes: list[str], size: int, batch: int, processes: int) -> DataFlow:
    jitter = [
        imgaug.BrightnessScale((0.6, 1.4)),
        imgaug.Contrast((0.6, 1.4), rgb=True),
        imgaug.Saturation(0.4),
        imgaug.Lighting(0.1, EIGENVALUES, EIGENVECTORS),
    ]
    steps = [
        imgaug.GoogleNetRandomCropAndResize(target_shape=size, interp=CUBIC),
        imgaug.RandomOrderAug(jitter),
        imgaug.Flip(horiz=True),
    ]
    images = dataset.ImageFolder(root / "train", classes=classes)
    if len(images) < batch:
        raise ValueError(f"{images.dir} has {len(images)} images, too few for a batch of {batch}. Lower --batch.")
    return MultiProcessRunner(BatchData(AugmentImageComponent(images, steps), batch), 4, processes)


def validation_flow(root: Path, classes: list[str], size: int, batch: int, processes: int) -> DataFlow:
    steps = [imgaug.ResizeShortestEdge(round(size * 256 / 224), CUBIC), imgaug.CenterCrop(size)]
    images = dataset.ImageFolder(root / "val", shuffle=False, classes=classes)
    return MultiProcessRunner(BatchData(AugmentImageComponent(images, steps), batch, remainder=True), 4, processes)


def classifier(net: torch.nn.Module) -> ModelDesc:
    """Wrapping keeps the net's parameter names."""
    return ModelDesc.wrap(net, classify, nesterov)


def classify(net: torch.nn.Module, input: torch.Tensor, label: torch.Tensor) -> dict[str, Any]:
    pixels = input.float()  # images stay uint8 until they are on the device
    for channel, (mean, deviation) in enumerate(zip(MEAN, DEVIATION, strict=True)):
        pixels[..., channel].sub_(255 * mean).div_(255 * deviation)
    logits = net(pixels.permute(0, 3, 1, 2)).float()
    loss = F.cross_entropy(logits, label)
    misses = logits.topk(min(5, logits.shape[1])).indices != label[:, None]
    outputs = {"loss": loss, "xentropy-loss": loss, "wrong-top1": misses[:, 0], "wrong-top5": misses.all(1)}
    return outputs | {f"train-error-top{k}": outputs[f"wrong-top{k}"].float().mean() for k in (1, 5)}


def nesterov(parameters: Iterator[torch.nn.Parameter]) -> torch.optim.Optimizer:
    """Only the weights of convolutions and linear layers decay."""
    listed = list(parameters)
    groups: list[dict[str, Any]] = [
        {"params": [p for p in listed if p.ndim > 1], "weight_decay": WEIGHT_DECAY},
        {"params": [p for p in listed if p.ndim <= 1]},
    ]
    return torch.optim.SGD(groups, lr=0.1, momentum=0.9, nesterov=True)


class DecayLoss(Callback):
    """Logs the penalty whose gradient the optimizer's weight decay is."""

    def _after_epoch(self) -> None:
        squares = sum(weight.detach().square().sum() for weight in self.trainer.optimizer.param_groups[0]["params"])
        self.trainer.monitors.put_scalar("l2_regularize_loss", WEIGHT_DECAY / 2 * squares)
