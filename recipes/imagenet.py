"""What ImageNet recipes share: the data, the loss and the optimizer."""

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
from towerflow.dataflow.dataset.folders import default_folder

MEAN, DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
WEIGHT_DECAY = 1e-4
CUBIC = 2  # cv2.INTER_CUBIC
# The principal components of ImageNet's RGB values.
EIGENVALUES = 255 * np.array([0.2175, 0.0188, 0.0045])
EIGENVECTORS = np.array([[-0.5675, 0.7192, 0.4009], [-0.5808, -0.0045, -0.8140], [-0.5836, -0.6948, 0.4203]])


def find_imagenet() -> Path | None:
    folders = (default_folder(name) for name in ("ilsvrc12", "ILSVRC12", "imagenet", "ImageNet"))
    return next((folder for folder in folders if (folder / "val").is_dir() or (folder / "val.lmdb").exists()), None)


def find_classes(data: Path) -> list[str]:
    """`data` holds the parts "train" and "val", or is a single pack."""
    if not data.is_file():
        return dataset.find_classes(data)
    if classes := dataset.ImagePack(data).classes:
        return classes
    raise ValueError(f"{data} does not name its classes. Put it in a folder as train.lmdb, beside a synsets.txt.")


def open_images(data: Path, part: str, classes: list[str], skip_bad: bool = False) -> DataFlow:
    shuffle, on_error = part == "train", "skip" if skip_bad else "raise"
    if data.is_file():
        return dataset.ImagePack(data, shuffle, on_error=on_error)
    return dataset.open_part(data, part, shuffle, classes, on_error)


def training_flow(images: DataFlow, size: int, batch: int, processes: int) -> DataFlow:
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
    if len(images) < batch:
        raise ValueError(f"There are {len(images)} training images, too few for a batch of {batch}. Lower --batch.")
    return MultiProcessRunner(BatchData(AugmentImageComponent(images, steps), batch), 4, processes)


def validation_flow(images: DataFlow, size: int, batch: int, processes: int) -> DataFlow:
    steps = [imgaug.ResizeShortestEdge(round(size * 256 / 224), CUBIC), imgaug.CenterCrop(size)]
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
