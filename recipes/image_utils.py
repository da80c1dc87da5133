"""What the image recipes share: flags, image folders, the loss, rate schedules, starting weights and the launch."""

import argparse
import contextlib
import json
import math
import os
import tempfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

import towerflow as tf
from towerflow import dataset, imgaug, logger

TRAINERS: dict[str, Any] = {
    "sync": tf.SyncMultiGPUTrainer,
    "replicated": tf.SyncMultiGPUTrainerReplicated,
    "parameter-server": tf.SyncMultiGPUTrainerParameterServer,
    "async": tf.AsyncMultiGPUTrainer,
    "averaging": tf.ParameterAveragingTrainer,
    "shared-gradients": tf.SharedGradientsTrainer,
    "simple": lambda towers, **keywords: tf.SimpleTrainer(**keywords),
}
MOST_PROCESSES_FOR_A_GPU = 24
CUBIC = 2  # This is cv2.INTER_CUBIC.

# These describe ImageNet's RGB values: their means, deviations and principal components.
MEAN, DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
EIGENVALUES = 255 * np.array([0.2175, 0.0188, 0.0045])
EIGENVECTORS = np.array([[-0.5675, 0.7192, 0.4009], [-0.5808, -0.0045, -0.8140], [-0.5836, -0.6948, 0.4203]])

PATTERN_SIDE = 64
PATTERNS_PER_CLASS = {"train": 512, "val": 50}
NOT_IMAGENET = (
    "This is NOT ImageNet. No --data was given and %s holds no ilsvrc12 folder, so this run uses a "
    "scaled-down network and ten classes of drawn patterns. Its error says nothing about ImageNet."
)

Points = list[tuple[int, float]]  # Each is an epoch, and the rate after it.


# Flags


def positive(text: str) -> int:
    """Parse the value of a flag that takes a whole number above 0."""
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def add_run_flags(parser: argparse.ArgumentParser) -> None:
    """Add --devices, --logdir and --seed."""
    add = parser.add_argument
    add("--devices", type=positive, help="default: all GPUs, or else all cores, and at most one for each tower")
    add("--logdir", type=Path, help="default: a folder under train_log/ that is named for the settings")
    add("--seed", type=int, default=0, help="default: 0")


def add_classifier_flags(
    parser: argparse.ArgumentParser, batch: int, per_tower: int, epochs: int | str, trainer: str
) -> None:
    """Add the flags that all classifiers have, with the given defaults. `per_tower` and `epochs` are for --help."""
    add = parser.add_argument
    add("--batch", type=positive, default=batch, help=f"images in a step, over all towers (default: {batch})")
    source = parser.add_mutually_exclusive_group().add_argument
    source("--data", type=Path, help="holds train/<class>/ and val/<class>/, or only <class>/, or their packs")
    source("--fake", action="store_true", help="train on noise, 100 steps an epoch, to measure speed")
    add("--skip-bad", action="store_true", help='leave unreadable images out, as on_error="skip" does')
    add("--epochs", type=positive, help=f"the schedule scales with it (default: {epochs}; 1 with --fake)")
    add("--towers", type=positive, help=f"default: one for every {per_tower} images")
    add("--gpu", metavar="IDS", help="the GPUs to use, such as 0,1")
    add("--trainer", choices=TRAINERS, default=trainer, help=f"default: {trainer}")
    add("--precision", choices=("fp32", "bf16", "fp16"), default="fp32", help="default: fp32")
    add("--load", metavar="FILE", help="start from these weights: .pt, .safetensors, or a log folder")
    add("--eval", action="store_true", help="only validate the weights that --load names")
    add_run_flags(parser)


def add_imagenet_flags(parser: argparse.ArgumentParser, rate: str) -> None:
    """Add --size and --rate. `rate` describes the default rate in --help."""
    parser.add_argument("--size", type=positive, help="side of the input in pixels (default: 224)")
    parser.add_argument("--rate", type=float, help=f"the highest learning rate (default: {rate})")


def resolve_classifier_flags(parser: argparse.ArgumentParser, args: argparse.Namespace, per_tower: int) -> None:
    """Refuse flags that contradict each other, and fill in those of `args` that follow from others."""
    if args.eval and (args.fake or not args.load):
        parser.error("--eval needs --load, and real data")
    if args.skip_bad and args.fake:
        parser.error("--skip-bad needs real data")
    if args.trainer == "simple" and (args.towers or 1) > 1:
        parser.error("--trainer simple has one tower")
    args.towers = args.towers or (1 if args.trainer == "simple" else math.ceil(args.batch / per_tower))
    if args.towers > args.batch:
        parser.error("--towers cannot exceed --batch")
    if args.data and (args.data / "data.mdb").is_file():  # This is a pack that was written into a folder.
        args.data /= "data.mdb"
    # --eval warns of these, and after this point a default would look like a given value.
    args.given_schedule_flags = [name for name in ("epochs", "rate", "steps_per_epoch") if getattr(args, name, None)]
    args.epochs = args.epochs or (1 if args.fake else None)


def resolve_imagenet_flags(
    parser: argparse.ArgumentParser,
    args: argparse.Namespace,
    per_tower: int,
    full_size: Mapping[str, float],
    scaled_down: Mapping[str, float],
    smallest_size: int = 1,
) -> None:
    """Check the flags, look for ImageNet if there is no --data, and fill in what no flag gave.

    The missing values of `args` come from `full_size`, or from `scaled_down` if the run uses the drawn patterns.
    """
    if args.rate is not None and not 0 < args.rate < math.inf:
        parser.error("--rate must be a number above 0")
    if not args.fake:
        args.data = args.data or find_imagenet()
    resolve_classifier_flags(parser, args, per_tower)
    for name, value in (scaled_down if needs_patterns(args) else full_size).items():
        setattr(args, name, getattr(args, name, None) or value)
    if args.size < smallest_size:
        parser.error(f"--size must be at least {smallest_size}, or the last pooling has nothing left")


# Images


def find_imagenet() -> Path | None:
    """Return the folder of an installed ImageNet, or None if there is none."""
    folders = (dataset.default_folder(name) for name in ("ilsvrc12", "ILSVRC12", "imagenet", "ImageNet"))
    return next((folder for folder in folders if (folder / "val").is_dir() or (folder / "val.lmdb").exists()), None)


def is_one_part(data: Path) -> bool:
    """Return whether `data` is a single pack or holds the class folders itself, and so has no "train" and "val"."""
    parts = (path for name in ("train", "val") for path in (dataset.part_folder(data, name), data / f"{name}.lmdb"))
    return data.is_file() or (data.is_dir() and bool(dataset.class_folders(data)) and not any(map(Path.exists, parts)))


def find_classes(data: Path | None, default_count: int = 1000) -> list[str]:
    """Return the names of the classes in `data` in label order, or `default_count` numbers if it is None."""
    if data is None:
        return [str(label) for label in range(default_count)]
    if data.is_file():
        if classes := dataset.ImagePack(data).classes:
            return classes
        raise ValueError(f"{data} does not name its classes. Put it in a folder as train.lmdb, beside a synsets.txt.")
    if is_one_part(data):
        folders, listing = dataset.class_folders(data), data / "synsets.txt"
        return dataset.read_classes(listing, folders) if listing.exists() else folders
    return dataset.find_classes(data)


def open_images(data: Path, part: str, classes: list[str], skip_bad: bool = False) -> tf.DataFlow:
    """Return a flow of `[uint8 HWC image, label]` from the "train" or "val" `part` of `data`. "train" is shuffled."""
    shuffle, on_error = part == "train", "skip" if skip_bad else "raise"
    if data.is_file():
        return dataset.ImagePack(data, shuffle, on_error=on_error)
    if is_one_part(data):
        return dataset.ImageFolder(data, shuffle, classes, on_error=on_error)
    return dataset.open_part(data, part, shuffle, classes, on_error)


def check_fills_a_batch(images: tf.DataFlow, batch: int) -> None:
    """Raise a ValueError if there are fewer training `images` than `batch`."""
    if len(images) < batch:
        raise ValueError(f"There are {len(images)} training images, too few for a batch of {batch}. Lower --batch.")


def can_validate(args: argparse.Namespace) -> bool:
    """Return whether a training run has validation images, and warn if --data lacks them."""
    if args.data and is_one_part(args.data):
        logger.warning("%s has no parts, so nothing is validated. For that, give it train/ and val/.", args.data)
        return False
    return not args.fake


def data_processes() -> int:
    """Return how many processes should decode images: one for each core that the GPUs leave, or one on CPUs."""
    gpus = tf.get_num_gpu() if torch.cuda.is_available() else 0
    return max(min(tf.usable_cores() - gpus, MOST_PROCESSES_FOR_A_GPU * gpus), 1)


def noise(batch: int, size: int, classes: int) -> tf.DataFlow:
    """Return 100 batches of random images and labels, for --fake."""
    return tf.FakeData([[batch, size, size, 3], [batch]], 100, False, ["uint8", "int32"], [(0, 256), (0, classes)])


def lighting() -> imgaug.ImageAugmentor:
    """Return AlexNet's colour noise, which follows the principal components of ImageNet's pixels."""
    return imgaug.Lighting(0.1, EIGENVALUES, EIGENVECTORS)


# The loss and the optimizer


def loss_and_errors(logits: torch.Tensor, label: torch.Tensor) -> dict[str, Any]:
    """Return the cross-entropy as "loss", the "logits", the misses "wrong-top1" and "wrong-top5", and their means."""
    logits = logits.float()
    loss = F.cross_entropy(logits, label)
    misses = logits.topk(min(5, logits.shape[1])).indices != label[:, None]
    outputs = {"loss": loss, "xentropy-loss": loss, "wrong-top1": misses[:, 0], "wrong-top5": misses.all(1)}
    outputs["logits"] = logits  # for trainer.predict
    return outputs | {f"train-error-top{k}": outputs[f"wrong-top{k}"].float().mean() for k in (1, 5)}


def imagenet_loss(net: nn.Module, input: torch.Tensor, label: torch.Tensor) -> dict[str, Any]:
    """Normalise a batch of uint8 HWC images, run `net` on it, and return its `loss_and_errors`."""
    pixels = input.float()  # Images stay uint8 until they are on the device, which makes the copy smaller.
    for channel, (mean, deviation) in enumerate(zip(MEAN, DEVIATION, strict=True)):
        pixels[..., channel].sub_(255 * mean).div_(255 * deviation)
    return loss_and_errors(net(pixels.permute(0, 3, 1, 2)), label)


def sgd(
    parameters: Iterator[nn.Parameter], weight_decay: float, nesterov: bool, rate: float = 0.1
) -> torch.optim.Optimizer:
    """Return SGD with momentum 0.9, in which only the weights of convolutions and linear layers decay."""
    listed = list(parameters)
    groups: list[dict[str, Any]] = [
        {"params": [p for p in listed if p.ndim > 1], "weight_decay": weight_decay},
        {"params": [p for p in listed if p.ndim <= 1]},
    ]
    return torch.optim.SGD(groups, lr=rate, momentum=0.9, nesterov=nesterov)


class DecayLoss(tf.Callback):
    """Logs the L2 penalty that corresponds to the optimizer's weight decay, after each epoch."""

    def _after_epoch(self) -> None:
        group = self.trainer.optimizer.param_groups[0]
        squares = sum(weight.detach().square().sum() for weight in group["params"])
        self.trainer.monitors.put_scalar("l2_regularize_loss", group["weight_decay"] / 2 * squares)


# Learning rates


def warm_up(start: float, base: float, epochs: int) -> Points:
    """Return rates that rise once an epoch from `start` to `base`. A lower `base` holds from the beginning."""
    if base <= start:
        return [(0, base)]
    return [(epoch, start + (base - start) * epoch / epochs) for epoch in range(epochs + 1)]


def tenfold_drops(base: float, *epochs: int) -> Points:
    """Return rates that fall from `base` by a factor of ten after each of `epochs`."""
    return [(epoch, base / 10**drops) for drops, epoch in enumerate(epochs, 1)]


def in_steps(points: Points, epochs: int, steps: int) -> Points:
    """Return a schedule that was written for `epochs` epochs as (step, rate) pairs for a run of `steps` steps."""
    return [(-(-epoch * steps // epochs), rate) for epoch, rate in points]


# --load and --eval


def load_weights(
    args: argparse.Namespace, net: nn.Module, classes: int, name: str, head: str, shape_flags: str
) -> tf.SessionInit | None:
    """Return the initialiser for --load, or None without that flag.

    Every weight must fit `net`, except that training replaces the layer `head` if it was made for another number of
    `classes`. The error for a misfit gives the network's `name` and the `shape_flags` to check.
    """
    if not args.load:
        return None
    weights = dict(tf.read_weights(args.load, net))
    if not args.eval and len(weights.get(f"{head}.bias", ())) != classes:
        logger.warning("%s has no head for %d classes, so a new run gets a fresh one.", args.load, classes)
        weights |= net.get_submodule(head).state_dict(prefix=f"{head}.")
    have, need = ({k: v.shape for k, v in w.items() if "num_batches" not in k} for w in (weights, net.state_dict()))
    if odd := sorted(key for key in have.keys() | need.keys() if have.get(key) != need.get(key)):
        raise ValueError(
            f"{args.load} does not fit {name} for {classes} classes: see {odd[0]}. "
            f"Check {shape_flags}, and list all the classes that it was trained on in synsets.txt."
        )
    return tf.SmartInit(args.load, ignore_mismatch=not args.eval)


def eval_config(
    args: argparse.Namespace, model: tf.ModelDesc, weights: tf.SessionInit | None, validation: tf.Callback
) -> tf.TrainConfig:
    """Return the config for --eval, which loads `weights` into `model` and runs `validation` once."""
    for name in args.given_schedule_flags:
        logger.warning("--%s has no effect with --eval.", name.replace("_", "-"))
    epoch = last_logged_epoch() + 1  # Starting later adds to a training run's stats.json instead of replacing it.
    return tf.TrainConfig(
        model=model,
        session_init=weights,
        callbacks=[validation],
        steps_per_epoch=0,
        starting_epoch=epoch,
        max_epoch=epoch,
        seed=args.seed,
        precision=args.precision,
        channels_last=True,
    )


def last_logged_epoch() -> int:
    """Return the last epoch in the log folder's stats.json, or 0 if there is none."""
    try:
        return json.loads(Path(str(logger.get_logger_dir()), "stats.json").read_text())[-1]["epoch_num"]
    except (OSError, ValueError, LookupError):
        return 0


# The launch


def default_logdir(args: argparse.Namespace, network: str, default_data: str = "drawn-patterns") -> Path:
    """Return a log folder that is named for the data, the `network` and the flags. `default_data` names no --data."""
    data = "fake" if args.fake else args.data.resolve().name if args.data else default_data
    name = f"{data}-{network}-{args.size}px-batch{args.batch}-seed{args.seed}"
    if paths := [str(Path(path).resolve()) for path in (args.data, args.load) if path]:
        name += f"-{zlib.crc32(os.fsencode(' '.join(paths))):08x}"  # Other data or weights make another run.
    return Path("train_log", name + "-eval" * args.eval)


def set_up_gpus(args: argparse.Namespace) -> None:
    """Apply --gpu, and let cuDNN time its kernels for each shape and keep the fastest."""
    if args.gpu is not None:
        os.environ["CUDA_VISIBLE_DEVICES"] = args.gpu
    torch.backends.cudnn.benchmark = True


def get_trainer(args: argparse.Namespace) -> tf.TowerTrainer:
    """Return the trainer that --trainer, --towers and --devices ask for."""
    return TRAINERS[args.trainer](args.towers, devices=args.devices)


@contextlib.contextmanager
def exit_on_bad_input() -> Iterator[None]:
    """Turn an error about the user's files or flags into a message without a traceback."""
    try:
        yield
    except (OSError, ValueError, tf.CheckpointError) as error:
        raise SystemExit(f"error: {error}") from None


# Drawn patterns, for trying a recipe without ImageNet


def needs_patterns(args: argparse.Namespace) -> bool:
    """Return whether an ImageNet recipe has neither images nor --fake."""
    return not args.fake and args.data is None


@contextlib.contextmanager
def patterns_if_no_data(args: argparse.Namespace) -> Iterator[None]:
    """If there are no images, draw some into the log folder as `args.data`, and warn before and after the block."""
    if drawn := needs_patterns(args):
        logger.warning(NOT_IMAGENET, dataset.default_folder())
        args.data = draw_dataset(Path(str(logger.get_logger_dir()), "drawn-patterns"))
    yield
    if drawn:
        logger.warning(NOT_IMAGENET, dataset.default_folder())


def draw_dataset(root: Path) -> Path:
    """Fill `root` with JPEGs in `train/<class>/` and `val/<class>/`, unless it exists already, and return it."""
    if root.is_dir():
        return root
    cv2 = tf.import_extra("cv2", "opencv-python-headless")
    root.parent.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory(dir=root.parent) as scratch:  # A killed run must not leave half of a dataset.
        drawn = Path(scratch, "set")
        for part, count in PATTERNS_PER_CLASS.items():
            for name in _patterns(np.zeros(1), np.zeros(1)):
                (drawn / part / name).mkdir(parents=True)
                for number in range(count):
                    cv2.imencode(".jpg", _draw(name, rng))[1].tofile(drawn / part / name / f"{number}.jpg")
        os.replace(drawn, root)
    return root


def _patterns(x: np.ndarray, y: np.ndarray) -> dict[str, np.ndarray]:
    """Return each class's mask. A pattern repeats, so that a crop shows it too, and a flip keeps its class."""
    across, down = np.abs(x % 1 - 0.5), np.abs(y % 1 - 0.5)
    radius = np.hypot(across, down)
    return {
        "checks": (across < 0.25) ^ (down < 0.25),
        "columns": across < 0.25,
        "diagonals": (x + y) % 1 < 0.5,
        "dots": radius < 0.25,
        "grid": (across < 0.08) | (down < 0.08),
        "lattice": np.abs(across - down) < 0.09,
        "rings": np.abs(radius - 0.33) < 0.08,
        "rows": down < 0.25,
        "triangles": across < (y % 1) / 2,
        "zigzags": (y + across) % 1 < 0.4,
    }


def _draw(name: str, rng: np.random.Generator) -> np.ndarray:
    """Return a noisy image of the pattern `name`, at a random scale and tilt and in random colours."""
    y, x = np.mgrid[:PATTERN_SIDE, :PATTERN_SIDE] / rng.uniform(12, 20) + rng.random((2, 1, 1))
    tilt = rng.uniform(-0.15, 0.15)
    mask = _patterns(x + tilt * y, y - tilt * x)[name]
    image = np.where(mask[..., None], rng.uniform(140, 255, 3), rng.uniform(0, 115, 3))
    return (image + rng.normal(0, 12, image.shape)).clip(0, 255).astype(np.uint8)
