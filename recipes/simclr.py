#!/usr/bin/env python
"""Train a ResNet by SimCLR on a folder of images, and validate it by nearest neighbours. Run it again to resume."""

import argparse
import functools
import math
import os
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

import image_utils as utils
import towerflow as tf
from resnet import DEPTHS, ResNet, convolution
from towerflow import imgaug, logger

SMALL = 64  # Images up to this side get a stem that does not shrink them.
PROJECTION = 128
NEIGHBOURS, VOTE_TEMPERATURE = 20, 0.1


class Model(tf.ModelDesc):
    """A ResNet encoder and a projection head, whose batch norms and loss both see the whole batch."""

    def __init__(self, depth: int, width: int, size: int, temperature: float, rate: float) -> None:
        super().__init__()
        self.temperature, self.rate = temperature, rate
        encoder = ResNet(depth, classes=1, width=width)
        features = encoder.fc.in_features
        encoder.add_module("fc", nn.Identity())
        if size <= SMALL:
            encoder.add_module("conv1", convolution(3, width, 3))
            encoder.add_module("maxpool", nn.Identity())
        hidden = [nn.Linear(features, features, bias=False), nn.BatchNorm1d(features), nn.ReLU()]
        self.encoder = nn.SyncBatchNorm.convert_sync_batchnorm(encoder)
        self.head = nn.SyncBatchNorm.convert_sync_batchnorm(nn.Sequential(*hidden, nn.Linear(features, PROJECTION)))

    def forward(self, image: torch.Tensor, label: Any = None, is_query: Any = None) -> dict[str, torch.Tensor]:
        """Return the NT-Xent loss of uint8 views, shaped (N, 2, H, W, C). In validation, return images' features."""
        features = self.encoder(image.flatten(0, -4).permute(0, 3, 1, 2) / 127.5 - 1)
        if not self.training:
            return {"features": F.normalize(features)}
        # Every tower computes the loss of the whole batch, in which rows 2i and 2i + 1 are the views of image i.
        views = tf.gather_rows(F.normalize(self.head(features)))
        logits = (views @ views.T / self.temperature).fill_diagonal_(-math.inf)
        partner = torch.arange(len(views), device=views.device) ^ 1
        return {"loss": F.cross_entropy(logits, partner), "pair-accuracy": (logits.argmax(1) == partner).float().mean()}

    def optimizer(self) -> torch.optim.Optimizer:
        return utils.sgd(self.parameters(), weight_decay=5e-4, nesterov=False, rate=self.rate)


class TwoViews(imgaug.ImageAugmentor):
    """Stacks two views of an image, each with its own crop, flip, colour jitter and chance of being grey."""

    def __init__(self, size: int) -> None:
        area = (0.2 if size <= SMALL else 0.08, 1.0)
        crop = imgaug.GoogleNetRandomCropAndResize(area, target_shape=size)
        self.geometry = imgaug.AugmentorList([crop, imgaug.Flip(horiz=True)])
        colours = [imgaug.BrightnessScale((0.6, 1.4)), imgaug.Contrast((0.6, 1.4), rgb=True), imgaug.Saturation(0.4)]
        self.jitter = imgaug.RandomOrderAug([*colours, imgaug.MapImage(self.shift_hue)])

    def shift_hue(self, img: np.ndarray) -> np.ndarray:
        """Return the image with its hue turned by up to a tenth of the circle, which OpenCV divides into 180."""
        cv2 = tf.import_extra("cv2", "opencv-python-headless")
        hsv = cv2.cvtColor(img, cv2.COLOR_RGB2HSV)
        hsv[..., 0] = (hsv[..., 0].astype(int) + self.rng.randint(-18, 19)) % 180
        return cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB)

    def view(self, img: np.ndarray) -> np.ndarray:
        """Return one random view of the image."""
        img = self.geometry.augment(img)
        if self.rng.rand() < 0.8:
            img = self.jitter.augment(img)
        if self.rng.rand() < 0.2:
            img = np.rint(img @ [[0.299], [0.587], [0.114]]).astype(np.uint8).repeat(3, axis=2)
        return img

    def augment(self, img: np.ndarray) -> np.ndarray:
        return np.stack([self.view(img), self.view(img)])


class NearestNeighbours(tf.Inferencer):
    """Logs the fraction of queries whose class wins a weighted vote of the most similar other images."""

    def _before_inference(self) -> None:
        self.batches: list[list[np.ndarray]] = []

    def _get_fetches(self) -> list[str]:
        return ["features", "label", "is_query"]

    def _on_fetches(self, results: list[np.ndarray]) -> None:
        self.batches.append(results)

    def _after_inference(self) -> dict[str, float]:
        features, labels, is_query = (torch.from_numpy(np.concatenate(c)) for c in zip(*self.batches, strict=True))
        self.batches.clear()
        memory, known, guesses = features[~is_query], labels[~is_query], []
        for queries in features[is_query].split(256):
            similarity, nearest = (queries @ memory.T).topk(min(NEIGHBOURS, len(memory)))
            votes = torch.zeros(len(queries), int(known.max()) + 1)
            guesses.append(votes.scatter_add_(1, known[nearest], (similarity / VOTE_TEMPERATURE).exp()).argmax(1))
        return {"val-knn-accuracy": (torch.cat(guesses) == labels[is_query]).double().mean().item()}


def get_training_data(args: argparse.Namespace, classes: list[str]) -> tf.DataFlow:
    """Return batches of pairs of views, without labels."""
    images = utils.open_images(args.data, "train", classes, args.skip_bad)
    utils.check_fills_a_batch(images, args.batch)
    pairs = tf.SelectComponent(tf.AugmentImageComponent(images, [TwoViews(args.size)]), [0])
    return tf.MultiProcessRunner(tf.BatchData(pairs, args.batch), 4, utils.data_processes())


def get_validation(args: argparse.Namespace, classes: list[str]) -> tf.Callback:
    """Return the callback that validates before a new run's first step, and after each epoch."""
    centre = [imgaug.ResizeShortestEdge(args.size), imgaug.CenterCrop(args.size)]
    train, val = (
        tf.AugmentImageComponent(utils.open_images(args.data, part, classes, args.skip_bad), centre)
        for part in ("train", "val")
    )
    # One pass covers both parts, so no checkpoint can fall between building the memory and using it.
    memory = tf.MapData(train, lambda point: [*point, False], one_to_one=True)
    queries = tf.MapData(val, lambda point: [*point, True], one_to_one=True)
    batches = tf.BatchData(tf.ConcatData([memory, queries]), math.ceil(args.batch / args.towers), remainder=True)
    flow = tf.MultiProcessRunner(batches, 4, utils.data_processes())
    runner = tf.DataParallelInferenceRunner(flow, NearestNeighbours())
    return tf.PeriodicTrigger(runner, every_k_epochs=1, before_train=True)


def rate_factor(step: int, steps: int) -> float:
    """Return the share of --rate at `step`: a line up over a tenth of the `steps`, and then half a cosine down."""
    warm_up = steps // 10
    return (
        (step + 1) / warm_up if step < warm_up else (1 + math.cos(math.pi * (step - warm_up) / (steps - warm_up))) / 2
    )


def get_config(args: argparse.Namespace) -> tf.TrainConfig:
    """Return the model, the data and the callbacks for the flags in `args`."""
    classes = utils.find_classes(args.data)
    dataflow = get_training_data(args, classes)
    factor = functools.partial(rate_factor, steps=args.epochs * len(dataflow))
    torch.manual_seed(args.seed)
    return tf.AutoResumeTrainConfig(
        model=Model(args.depth, args.width, args.size, args.temperature, args.rate),
        dataflow=dataflow,
        split_batch=True,
        callbacks=[
            tf.ModelSaver(),
            tf.LRSchedulerCallback(lambda sgd: torch.optim.lr_scheduler.LambdaLR(sgd, factor), step_based=True),
            *([get_validation(args, classes)] if utils.can_validate(args) else []),
            tf.EstimatedTimeLeft(),
        ],
        max_epoch=args.epochs,
        seed=args.seed,
        channels_last=True,
    )


def parse_arguments(argv: list[str] | None = None) -> argparse.Namespace:
    """Return the checked flags, with every default filled in."""
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--data", type=Path, required=True, help="holds train/<class>/ and val/<class>/, or their packs")
    add("--skip-bad", action="store_true", help='leave unreadable images out, as on_error="skip" does')
    add("--size", type=utils.positive, default=32, help="side of a view in pixels (default: 32)")
    add("--depth", type=int, choices=DEPTHS, default=18, help="the ResNet's layers (default: 18)")
    add("--width", type=utils.positive, default=64, help="channels of the ResNet's first stage (default: 64)")
    add("--batch", type=utils.positive, default=256, help="images in a step, over all towers (default: 256)")
    add("--epochs", type=utils.positive, default=100, help="the schedule scales with it (default: 100)")
    add("--rate", type=float, help="the highest learning rate (default: 0.3 for each 256 images)")
    add("--temperature", type=float, default=0.2, help="divides the similarities in the loss (default: 0.2)")
    add("--towers", type=utils.positive, default=2, help="changes the updates only by rounding (default: 2)")
    utils.add_run_flags(parser)
    parser.set_defaults(fake=False)  # `can_validate` reads it.
    args = parser.parse_args(argv)
    args.data, args.rate = args.data.resolve(), 0.3 * args.batch / 256 if args.rate is None else args.rate
    if not args.data.exists():
        parser.error(f"there is no folder {args.data}. Give --data a folder with train/<class>/ and val/<class>/.")
    if not (0 < args.rate < math.inf and 0 < args.temperature < math.inf):
        parser.error("--rate and --temperature must be numbers above 0")
    if args.batch < 2:
        parser.error("--batch must be at least 2, as an image's negatives are the other images")
    if args.towers > args.batch:
        parser.error("--towers cannot exceed --batch")
    settings = ("depth", "width", "size", "batch", "rate", "temperature", "towers", "seed")
    name = "-".join(f"{setting}{getattr(args, setting)}" for setting in settings)
    data = f"{args.data.name}-{zlib.crc32(os.fsencode(args.data)):08x}"
    args.logdir = args.logdir or Path("train_log", f"simclr-{data}-{name}")
    return args


def main(argv: list[str] | None = None) -> None:
    args = parse_arguments(argv)
    torch.backends.cudnn.benchmark = True  # cuDNN times its kernels for each shape, and keeps the fastest.
    # A CPU's rounding depends on the number of threads, so that must not follow from --devices.
    threads = None if torch.cuda.is_available() else max(tf.usable_cores() // args.towers, 1)
    with utils.exit_on_bad_input():
        logger.set_logger_dir(args.logdir)
        trainer = tf.SyncMultiGPUTrainer(args.towers, devices=args.devices, threads=threads)
        tf.launch_train_with_config(get_config(args), trainer)


if __name__ == "__main__":
    main()
