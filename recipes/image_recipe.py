"""How an image recipe runs: from its flags to a config, a log folder and a launch."""

import argparse
import functools
import json
import os
import zlib
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import nn

import classifier
import image_data
import image_flags
import towerflow as tf
from towerflow import imgaug, logger
from towerflow.sessinit import read_weights, without_wrappers


class ImageRecipe(ABC):
    """A subclass gives the settings and the abstract methods. Its docstring heads `--help`."""

    batch: ClassVar[int]  # over all towers
    per_tower: ClassVar[int]
    epochs: ClassVar[int]
    trainer: ClassVar[str]
    weight_decay: ClassVar[float]
    nesterov: ClassVar[bool]
    shape_flags: ClassVar[str]  # those to check when loaded weights do not fit
    fake_classes: ClassVar[int]
    head: ClassVar[str] = "fc"  # the layer that depends on the classes
    schedule_flags: ClassVar[tuple[str, ...]] = ("epochs",)  # by their names in `args`

    def __init__(self, argv: list[str] | None = None) -> None:
        parser = argparse.ArgumentParser(description=f"{self.__doc__} Run it again to resume.")
        self.add_flags(parser)
        image_flags.add_shared(parser, self.batch, self.per_tower, self.describe_epochs(), self.trainer)
        self.args = parser.parse_args(argv)
        self.given_schedule_flags = [name for name in self.schedule_flags if getattr(self.args, name)]
        self.settle_flags(parser)

    @abstractmethod
    def add_flags(self, parser: argparse.ArgumentParser) -> None: ...

    @abstractmethod
    def name(self) -> str:
        """Tells apart the networks that the flags can ask for, so that none resumes from another."""

    @abstractmethod
    def net(self, classes: int) -> nn.Module: ...

    @staticmethod
    @abstractmethod
    def loss(net: nn.Module, input: torch.Tensor, label: torch.Tensor) -> dict[str, Any]: ...

    @abstractmethod
    def schedule(self, steps: int) -> tf.Callback:
        """The learning rate over a run of this many steps."""

    @abstractmethod
    def training_augmentors(self) -> list[imgaug.ImageAugmentor]: ...

    @abstractmethod
    def validation_augmentors(self) -> list[imgaug.ImageAugmentor]: ...

    @abstractmethod
    def default_data_name(self) -> str: ...

    def describe_epochs(self) -> str:
        return str(self.epochs)

    def settle_flags(self, parser: argparse.ArgumentParser) -> None:
        image_flags.settle_shared(parser, self.args, self.per_tower)

    def steps_per_epoch(self, flow: tf.DataFlow) -> int:
        return len(flow)

    @functools.cached_property
    def classes(self) -> list[str]:
        if self.args.data is None:
            return [str(label) for label in range(self.fake_classes)]
        return image_data.find_classes(self.args.data)

    def images(self, part: str) -> tf.DataFlow:
        return image_data.open_images(self.args.data, part, self.classes, self.args.skip_bad)

    def training_flow(self) -> tf.DataFlow:
        if self.args.fake:
            return image_data.noise(self.args.batch, self.args.size, len(self.classes))
        return image_data.batches(self.images("train"), self.training_augmentors(), self.args.batch, remainder=False)

    def validation(self) -> tf.Callback:
        batch = -(-self.args.batch // self.args.towers)
        flow = image_data.batches(self.images("val"), self.validation_augmentors(), batch, remainder=True)
        errors = [tf.ClassificationError(f"wrong-top{k}", f"val-error-top{k}") for k in (1, 5)]
        return tf.DataParallelInferenceRunner(flow, errors)

    def load_weights(self, net: nn.Module) -> tf.SessionInit:
        """Every weight must be there. For training, the head may have been made for other classes."""
        path, count = self.args.load, len(self.classes)
        weights = dict(without_wrappers(read_weights(path), net.state_dict()))
        if not self.args.eval and len(weights.get(f"{self.head}.bias", ())) != count:
            logger.warning("%s has no head for %d classes, so a new run gets a fresh one.", path, count)
            weights |= net.get_submodule(self.head).state_dict(prefix=f"{self.head}.")
        have, need = ({k: v.shape for k, v in w.items() if "num_batches" not in k} for w in (weights, net.state_dict()))
        if odd := sorted(name for name in have.keys() | need.keys() if have.get(name) != need.get(name)):
            raise ValueError(
                f"{path} does not fit {self.name()} for {count} classes: see {odd[0]}. "
                f"Check {self.shape_flags}, and list all the classes that it was trained on in synsets.txt."
            )
        return tf.SmartInit(path, ignore_mismatch=not self.args.eval)

    def get_config(self) -> tf.TrainConfig:
        args = self.args
        torch.manual_seed(args.seed)
        net = self.net(len(self.classes))
        optimizer = functools.partial(classifier.sgd, weight_decay=self.weight_decay, nesterov=self.nesterov)
        common: dict[str, Any] = {
            "model": tf.ModelDesc.wrap(net, self.loss, optimizer),  # wrapping keeps the parameters' names
            "session_init": self.load_weights(net) if args.load else None,
            "seed": args.seed,
            "precision": args.precision,
            "channels_last": True,
        }
        if args.eval:
            for name in self.given_schedule_flags:
                logger.warning("--%s has no effect with --eval.", name.replace("_", "-"))
            epoch = last_logged_epoch() + 1  # so that a training run's stats.json is added to, not set aside
            return tf.TrainConfig(
                callbacks=[self.validation()], steps_per_epoch=0, starting_epoch=epoch, max_epoch=epoch, **common
            )
        validation = []
        if args.data and image_data.is_one_part(args.data):
            logger.warning("%s has no parts, so nothing is validated. For that, give it train/ and val/.", args.data)
        elif not args.fake:
            validation = [self.validation(), tf.MinSaver("val-error-top1")]
        flow = self.training_flow()
        steps = self.steps_per_epoch(flow)
        callbacks = [
            tf.ModelSaver(),
            self.schedule(args.epochs * steps),
            *validation,
            classifier.DecayLoss(),
            tf.ThroughputTracker(args.batch),
            tf.GPUUtilizationTracker(),
            tf.EstimatedTimeLeft(),
        ]
        kind = tf.TrainConfig if args.fake else tf.AutoResumeTrainConfig
        return kind(
            dataflow=flow, split_batch=True, callbacks=callbacks, steps_per_epoch=steps, max_epoch=args.epochs, **common
        )

    def default_logdir(self) -> Path:
        args = self.args
        data_name = "fake" if args.fake else args.data.resolve().name if args.data else self.default_data_name()
        name = f"{data_name}-{self.name()}-{args.size}px-batch{args.batch}-seed{args.seed}"
        if paths := [str(Path(path).resolve()) for path in (args.data, args.load) if path]:
            name += f"-{zlib.crc32(os.fsencode(' '.join(paths))):08x}"  # other data or weights make another run
        return Path("train_log", name + "-eval" * args.eval)

    def launch(self) -> None:
        try:
            config = self.get_config()
        except (OSError, ValueError, tf.CheckpointError) as error:
            raise SystemExit(f"error: {error}") from None
        trainer = image_flags.TRAINERS[self.args.trainer](self.args.towers, devices=self.args.devices)
        tf.launch_train_with_config(config, trainer)

    def main(self) -> None:
        if self.args.gpu is not None:
            os.environ["CUDA_VISIBLE_DEVICES"] = self.args.gpu
        torch.backends.cudnn.benchmark = True  # cuDNN times its kernels for each shape, and keeps the fastest
        logger.set_logger_dir(self.args.logdir or self.default_logdir())
        self.launch()


def last_logged_epoch() -> int:
    try:
        return json.loads(Path(str(logger.get_logger_dir()), "stats.json").read_text())[-1]["epoch_num"]
    except (OSError, ValueError, LookupError):
        return 0
