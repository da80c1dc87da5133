"""The rows `data` and `file-list`: the speed of loading images, and the memory that a long list of files takes.

Only `data` imports torch, which would add to the memory that `file-list` measures.
"""

import argparse
import itertools
import os
import statistics
import tempfile
import time
import warnings
from pathlib import Path
from typing import Any

import numpy as np

import towerflow.dataflow as df
from benchmarks.timing import interleave, median_and_range, print_table, ratios
from towerflow.dataflow import dataset, imgaug

PILLOW, PILLOW_UINT8, V2 = "torchvision, Pillow, ToTensor", "torchvision, Pillow, uint8", "torchvision v2, uint8"


def torchvision_loaders(folder: Path, batch: int, workers: int, repeat: int) -> dict[str, Any]:
    from torch.utils.data import ConcatDataset, DataLoader
    from torchvision import datasets, io, transforms
    from torchvision.transforms import v2

    def loader(steps: Any, **keywords: Any) -> Any:
        images = ConcatDataset[Any]([datasets.ImageFolder(folder, steps, **keywords)] * repeat)
        return DataLoader(images, batch, True, num_workers=workers, drop_last=True, persistent_workers=workers > 0)

    def decode(path: str) -> Any:
        return io.decode_image(io.read_file(path), io.ImageReadMode.RGB)

    geometry = [transforms.RandomResizedCrop(224), transforms.RandomHorizontalFlip()]
    return {
        PILLOW: loader(transforms.Compose([*geometry, transforms.ToTensor()])),
        PILLOW_UINT8: loader(transforms.Compose([*geometry, transforms.PILToTensor()])),
        V2: loader(v2.Compose([v2.RandomResizedCrop(224), v2.RandomHorizontalFlip()]), loader=decode),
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
    """Return each loader's images a second. The loaders take turns of `turn` batches, or else of a whole pass."""
    passes = {name: itertools.chain.from_iterable([batches]) for name, batches in loaders.items()}  # started lazily

    def take_turn(name: str) -> tuple[int, float]:
        started = time.perf_counter()
        images = sum(len(pixels) for pixels, _ in itertools.islice(passes[name], turn))
        return images, time.perf_counter() - started

    count = max(map(len, loaders.values())) // turn + 1 if turn else 1  # the last turn ends the pass
    turns = interleave(list(loaders), take_turn, count, alternate=False)
    return {name: sum(images for images, _ in own) / sum(seconds for _, seconds in own) for name, own in turns.items()}


def data(parser: argparse.ArgumentParser, argv: list[str]) -> None:
    """Measure images a second through a random crop to 224, a flip and batching, beside torchvision's loaders."""
    import torch

    parser.add_argument("folder", type=Path, help="holds <class>/<image>, a few hundred of them")
    parser.add_argument("--batch", type=int, default=64, help="default: 64")
    parser.add_argument("--rounds", type=int, default=9, help="default: 9")
    parser.add_argument("--workers", type=int, default=0, help="processes, and cores, for each loader (default: none)")
    args = parser.parse_args(argv)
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
        _warm_up, *rounds = (time_one_pass(loaders, None if args.workers else 1) for _ in range(args.rounds + 1))
    rates = {name: [one_round[name] for one_round in rounds] for name in loaders}
    peers, rows = (PILLOW, PILLOW_UINT8, V2), []
    for name, own in rates.items():
        speed_ups = ["" if name in peers else median_and_range(ratios(own, rates[peer])) for peer in peers]
        rows.append([name, f"{statistics.median(own):.0f}", *speed_ups])
    print_table(["Loader", "Images a second", "x ToTensor", "x Pillow uint8", "x v2"], rows)


def make_files(root: Path, count: int) -> None:
    """Make `count` hard links to a few tiny images, under names as long as ImageNet's, and list them."""
    import simplejpeg

    content = simplejpeg.encode_jpeg(np.zeros((8, 8, 3), np.uint8))
    with open(root / "list.txt", "w") as listing:
        for label in range(1000):
            (root / (name := f"n{label:08}")).mkdir()
            paths = [f"{name}/{name}_{number}.JPEG" for number in range(10_000, 10_000 + (count + label) // 1000)]
            (root / paths[0]).write_bytes(content)
            for path in paths[1:]:
                os.link(root / paths[0], root / path)
            listing.writelines(f"{path} {label}\n" for path in paths)


def own_megabytes(field: str) -> float:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) * 1024 / 1e6


def file_list(parser: argparse.ArgumentParser, argv: list[str]) -> None:
    """Measure the memory of a list of image files, in the process that builds it and in the data processes."""
    import psutil

    parser.add_argument("--files", type=int, default=1_281_167, help="at least 10,000 (default: 1,281,167)")
    args = parser.parse_args(argv)
    with tempfile.TemporaryDirectory() as scratch:
        make_files(root := Path(scratch), args.files)
        rows, kept = [], []
        for kind, source in ((dataset.ImageList, root / "list.txt"), (dataset.ImageFolder, root)):
            Path("/proc/self/clear_refs").write_text("5")  # resets the peak
            before = own_megabytes("VmRSS")
            kept.append(images := kind(source))
            rows.append((f"{kind.__name__} of {len(images):,} files", own_megabytes("VmRSS") - before))
            rows.append(("its peak while it is built", own_megabytes("VmHWM") - before))
        flow = df.MultiProcessRunner(df.BatchData(images, 250), 4, 2)
        for number, _ in enumerate(flow, 1):
            if number in (len(flow) // 10, len(flow)):
                # Private memory would also count the shared list's pages that only one process has touched yet.
                sizes = [(info := child.memory_info()).rss - info.shared for child in psutil.Process().children()]
                rows.append((f"a data process's own memory after {number * 250:,} images", max(sizes) / 1e6))
    print_table(["Measure", "MB"], [[title, f"{megabytes:.1f}"] for title, megabytes in rows])
