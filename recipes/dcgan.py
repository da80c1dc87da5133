#!/usr/bin/env python
"""Train a DCGAN on Fashion-MNIST, or on a folder of images. Run it again to resume."""

import argparse
import itertools
import os
import zlib
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

import towerflow as tf
from image_utils import add_run_flags, data_processes, positive
from towerflow import imgaug, logger

NOISE = 100
GRID = 8


def normalised(layer: nn.Module, width: int, activation: nn.Module) -> list[nn.Module]:
    return [layer, nn.BatchNorm2d(width), activation]


class Model(tf.ModelDesc):
    """A generator and a discriminator, each with its own loss and optimizer."""

    def __init__(self, channels: int, size: int, width: int) -> None:
        super().__init__()
        widths = [width << level for level in range(size.bit_length() - 3)]  # They go from half the size to 4x4.
        up: list[nn.Module] = [nn.Linear(NOISE, widths[-1] * 16, bias=False)]
        up += normalised(nn.Unflatten(1, (-1, 4, 4)), widths[-1], nn.ReLU())
        for wide, narrow in itertools.pairwise(reversed(widths)):
            up += normalised(nn.ConvTranspose2d(wide, narrow, 4, 2, 1, bias=False), narrow, nn.ReLU())
        self.generator = nn.Sequential(*up, nn.ConvTranspose2d(width, channels, 4, 2, 1), nn.Tanh())
        down = [nn.Conv2d(channels, width, 4, 2, 1), nn.LeakyReLU(0.2)]
        for narrow, wide in itertools.pairwise(widths):
            down += normalised(nn.Conv2d(narrow, wide, 4, 2, 1, bias=False), wide, nn.LeakyReLU(0.2))
        self.discriminator = nn.Sequential(*down, nn.Flatten(), nn.Linear(widths[-1] * 16, 1))
        for parameter in self.parameters():
            if parameter.ndim > 1:
                nn.init.normal_(parameter, std=0.02)

    def forward(self, image: torch.Tensor) -> dict[str, torch.Tensor]:
        """Return the loss of the network that is not frozen. The generator's needs only the number of images."""
        fake = self.discriminator(self.generator(torch.randn(len(image), NOISE, device=image.device)))
        if next(self.generator.parameters()).requires_grad:
            return {"g_loss": F.softplus(-fake).mean()}
        real = self.discriminator(image.permute(0, 3, 1, 2) / 127.5 - 1)
        return {
            "d_loss": F.softplus(-real).mean() + F.softplus(fake).mean(),
            "d_accuracy": torch.cat([real > 0, fake < 0]).float().mean(),
        }

    def optimizer(self) -> dict[str, torch.optim.Optimizer]:
        networks = {"d": self.discriminator, "g": self.generator}
        return {name: torch.optim.Adam(net.parameters(), lr=2e-4, betas=(0.5, 0.999)) for name, net in networks.items()}


class GANTrainer(tf.SyncMultiGPUTrainer):
    """Updates the discriminator and then the generator in each step."""

    model: Model

    def run_step(self) -> None:
        # `requires_grad` reaches every tower, so it tells them the phase, and spares the frozen network's gradients.
        self.model.generator.requires_grad_(False)
        self.minimize(loss="d_loss", optimizer="d")
        self.model.generator.requires_grad_(True)
        self.minimize(loss="g_loss", optimizer="g")


class SampleGrid(tf.Callback):
    """Saves a grid of samples after each epoch, always from the same noise so that epochs can be compared."""

    def __init__(self) -> None:
        self.pillow = tf.import_extra("PIL.Image", "pillow")
        self.noise = torch.randn(GRID * GRID, NOISE)

    def _trigger(self) -> None:
        generator = self.trainer.model.get_submodule("generator").eval()
        with torch.no_grad():
            samples = generator(self.noise.to(next(generator.parameters()).device))
        generator.train()
        pixels = ((samples + 1) * 127.5).round().byte().cpu().expand(-1, 3, -1, -1)
        side = GRID * pixels.shape[-1]
        grid = pixels.unflatten(0, (GRID, GRID)).permute(0, 3, 1, 4, 2).reshape(side, side, 3).numpy()
        path = Path(str(logger.get_logger_dir()), f"samples-{self.epoch_num:03d}.png")
        self.pillow.fromarray(grid).save(path)
        logger.info("Samples are in %s.", path)
        self.trainer.monitors.put_image("samples", grid)


def read_images(args: argparse.Namespace) -> tf.DataFlow:
    """Return a flow of `[uint8 HWC image]` from --data, or else from Fashion-MNIST."""
    if args.data is None:
        pixels = tf.dataset.FashionMnist("train").arrays[0]
        return tf.DataFromArrays(np.pad(pixels, ((0, 0), (2, 2), (2, 2)))[..., None])
    photos = tf.dataset.UnlabelledImages(args.data, on_error="skip" if args.skip_bad else "raise")
    if not len(photos):
        raise ValueError(f"{args.data} holds no images. Give --data a folder with image files in it, at any depth.")
    steps = [imgaug.ResizeShortestEdge(args.size, interp=3), imgaug.CenterCrop(args.size)]  # 3 is cv2.INTER_AREA.
    return tf.SelectComponent(tf.AugmentImageComponent(photos, steps), [0])


def get_config(args: argparse.Namespace) -> tf.TrainConfig:
    """Return the model, the data and the callbacks for the flags in `args`."""
    images = read_images(args)
    if len(images) < args.batch:
        raise ValueError(f"There are {len(images)} images, too few for a batch of {args.batch}. Lower --batch.")
    batches: tf.DataFlow = tf.BatchData(images, args.batch)
    if args.data and tf.get_num_gpu():  # CPU towers leave no core free for decoding.
        batches = tf.MultiProcessRunner(batches, 4, data_processes())
    torch.manual_seed(args.seed)
    return tf.AutoResumeTrainConfig(
        model=Model(3 if args.data else 1, args.size, args.width),
        dataflow=batches,
        split_batch=True,
        callbacks=[tf.ModelSaver(), SampleGrid(), tf.EstimatedTimeLeft()],
        max_epoch=args.epochs,
        seed=args.seed,
        channels_last=True,
    )


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    """Return the checked flags."""
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--data", type=lambda text: Path(text).resolve(), help="a folder of images (default: Fashion-MNIST)")
    add("--size", type=int, choices=(16, 32, 64, 128), default=32, help="side of the --data images (default: 32)")
    add("--skip-bad", action="store_true", help='leave unreadable images out, as on_error="skip" does')
    add("--width", type=positive, default=32, help="channels next to the image, doubling inwards (default: 32)")
    add("--batch", type=positive, default=64, help="images in a step, over all towers (default: 64)")
    add("--epochs", type=positive, default=5, help="default: 5")
    add("--towers", type=positive, default=2, help="default: 2")
    add_run_flags(parser)
    args = parser.parse_args(argv)
    if not args.data and (args.size != 32 or args.skip_bad):
        parser.error("--size and --skip-bad need --data. Fashion-MNIST is always padded to 32 pixels.")
    if args.data and not args.data.is_dir():
        parser.error(f"there is no folder {args.data}. Give --data a folder with image files in it.")
    if args.towers > args.batch:
        parser.error("--towers cannot exceed --batch")
    return args


def main(argv: list[str] | None = None) -> None:
    args = parse_arguments(argv)
    torch.backends.cudnn.benchmark = True  # cuDNN times its kernels for each shape, and keeps the fastest.
    data = f"{args.data.name}-{zlib.crc32(os.fsencode(args.data)):08x}" if args.data else "fashion-mnist"
    name = f"dcgan-{data}-{args.size}px-width{args.width}-batch{args.batch}-towers{args.towers}-seed{args.seed}"
    try:
        logger.set_logger_dir(args.logdir or Path("train_log", name))
        tf.launch_train_with_config(get_config(args), GANTrainer(args.towers, devices=args.devices))
    except (ImportError, OSError, ValueError, tf.CheckpointError) as error:
        raise SystemExit(f"error: {error}") from None


if __name__ == "__main__":
    main()
