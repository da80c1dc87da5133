#!/usr/bin/env python
"""Images a second through a random crop to 224, a flip and batching: towerflow beside torchvision's loaders."""

import argparse
import itertools
import os
import statistics
import tempfile
import time
import warnings
from pathlib import Path
from typing import Any

import torch
from tabulate import tabulate
from torch.utils.data import DataLoader
from torchvision import datasets, io, transforms
from torchvision.transforms import v2

import towerflow.dataflow as df
from towerflow.dataflow import dataset, imgaug

PILLOW, PILLOW_UINT8, V2 = "torchvision, Pillow, ToTensor", "torchvision, Pillow, uint8", "torchvision v2, uint8"


def decode_to_tensor(path: str) -> torch.Tensor:
    return io.decode_image(io.read_file(path), io.ImageReadMode.RGB)


def torchvision_loaders(folder: Path, batch: int, workers: int, repeat: int) -> dict[str, Any]:
    def loader(steps: Any, **keywords: Any) -> Any:
        images = torch.utils.data.ConcatDataset[Any]([datasets.ImageFolder(folder, steps, **keywords)] * repeat)
        return DataLoader(images, batch, True, num_workers=workers, drop_last=True, persistent_workers=workers > 0)

    geometry = [transforms.RandomResizedCrop(224), transforms.RandomHorizontalFlip()]
    return {
        PILLOW: loader(transforms.Compose([*geometry, transforms.ToTensor()])),
        PILLOW_UINT8: loader(transforms.Compose([*geometry, transforms.PILToTensor()])),
        V2: loader(v2.Compose([v2.RandomResizedCrop(224), v2.RandomHorizontalFlip()]), loader=decode_to_tensor),
    }


def towerflow_flows(folder: Path, pack: Path, batch: int, workers: int, repeat: int) -> dict[str, Any]:
    def flow(images: Any, *colour: imgaug.ImageAugmentor) -> Any:
        steps = [imgaug.GoogleNetRandomCropAndResize(), *colour, imgaug.Flip(horiz=True)]
        batches = df.BatchData(df.AugmentImageComponent(df.RepeatedData(images, repeat), steps), batch)
        return df.MultiProcessRunner(batches, 2 * workers, workers) if workers else batches

    jitter = [
        imgaug.BrightnessScale((0.6, 1.4)),
        imgaug.Contrast((0.6, 1.4), rgb=True),
        imgaug.Saturation(0.4),
        imgaug.Lighting(0.1, [55, 5, 1], [[-0.6, 0.7, 0.4], [-0.6, 0, -0.8], [-0.6, -0.7, 0.4]]),
    ]
    return {
        "towerflow": flow(dataset.ImageFolder(folder)),
        "towerflow, with colour jitter": flow(dataset.ImageFolder(folder), imgaug.RandomOrderAug(jitter)),
        "towerflow, pack at 256": flow(dataset.ImagePack(pack)),
    }


def time_one_pass(loaders: dict[str, Any], turn: int | None) -> dict[str, float]:
    """Each loader's images a second. They take turns of `turn` batches, or of a whole pass."""
    passes = {name: itertools.chain.from_iterable([batches]) for name, batches in loaders.items()}  # started lazily
    images, seconds = dict.fromkeys(loaders, 0), dict.fromkeys(loaders, 0.0)
    while passes:
        for name, batches in list(passes.items()):
            started = time.perf_counter()
            count = sum(len(pixels) for pixels, _ in itertools.islice(batches, turn))
            seconds[name] += time.perf_counter() - started
            images[name] += count
            if not count:
                del passes[name]
    return {name: images[name] / seconds[name] for name in loaders}


def compare(loaders: dict[str, Any], rounds: int, turn: int | None) -> str:
    _warm_up, *measured = (time_one_pass(loaders, turn) for _ in range(rounds + 1))
    rates = {name: [one_round[name] for one_round in measured] for name in loaders}

    def speed_up(name: str, peer: str) -> str:
        ratios = [ours / theirs for ours, theirs in zip(rates[name], rates[peer], strict=True)]
        return f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"

    peers = (PILLOW, PILLOW_UINT8, V2)
    rows = [
        [name, f"{statistics.median(rates[name]):.0f}", *(speed_up(name, p) * (name not in peers) for p in peers)]
        for name in loaders
    ]
    return tabulate(rows, ["Loader", "Images a second", "x ToTensor", "x Pillow uint8", "x v2"], "github")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds <class>/<image>, a few hundred of them")
    parser.add_argument("--batch", type=int, default=64, help="default: 64")
    parser.add_argument("--rounds", type=int, default=9, help="default: 9")
    parser.add_argument("--workers", type=int, default=0, help="processes, and cores, for each loader (default: none)")
    args = parser.parse_args()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: max(args.workers, 1)])
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "The image decoding")  # torchvision's notice that it is deprecated
    repeat = max(4 * args.workers, 3)  # or starting and ending a pass would weigh too much
    with tempfile.TemporaryDirectory() as scratch:
        pack = Path(scratch, "images.lmdb")
        dataset.pack_images(dataset.ImageFolder(args.folder), pack, resize=256)
        loaders = torchvision_loaders(args.folder, args.batch, args.workers, repeat)
        loaders |= towerflow_flows(args.folder, pack, args.batch, args.workers, repeat)
        # Workers read ahead, so in the middle of a pass they would work during the others' turns.
        print(compare(loaders, args.rounds, None if args.workers else 1))


if __name__ == "__main__":
    main()
