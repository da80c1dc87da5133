"""The row `sources`: reading tar shards, Parquet and JSON lines, beside the libraries that people use for them.

Each measurement of speed is a first pass by a new reader, with the files in the page cache and the index built.
"""

import argparse
import functools
import itertools
import multiprocessing
import os
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

import towerflow.dataflow as df
from benchmarks.data_loading import own_megabytes
from benchmarks.timing import duration, interleave, median_and_range, print_table, ratios
from towerflow.dataflow import dataset, imgaug
from towerflow.dataflow.base import restart
from towerflow.dataflow.stream import Stream

BATCH, FILES = 64, 8
KINDS: dict[str, Any] = {"tar": dataset.TarShards, "parquet": dataset.Parquet, "jsonl": dataset.JsonLines}


def write_files(root: Path, images: Path, rows: int, photos: int) -> None:
    """Write `rows` documents of about 1 kB in each form, and `photos` of the `images`, with the peers' own writers."""
    import datasets
    import webdataset

    datasets.disable_progress_bars()
    rng = np.random.default_rng(0)
    words = np.array(["".join(map(chr, rng.integers(97, 123, rng.integers(2, 9)))) for _ in range(20_000)])
    jpegs = itertools.cycle(sorted(path for path in images.glob("*/*") if path.suffix.lower() in (".jpg", ".jpeg")))
    for file in range(FILES):
        tokens = [(rng.zipf(1.2, rng.integers(20, 320)) % len(words)).astype(np.int32) for _ in range(rows // FILES)]
        texts = datasets.Dataset.from_dict({"id": range(len(tokens)), "text": [" ".join(words[t]) for t in tokens]})
        texts.to_parquet(root / f"text/{file}.parquet", batch_size=1000)
        texts.to_json(root / f"text/{file}.jsonl")
        texts.to_json(root / f"text/{file}.jsonl.gz", compression="gzip")
        datasets.Dataset.from_dict({"input_ids": tokens}).to_parquet(root / f"ids/{file}.parquet", batch_size=1000)
        with webdataset.TarWriter(str(root / f"text/{file}.tar")) as writer:
            for number in range(photos // FILES):
                writer.write({"__key__": f"{file}-{number}", "jpg": next(jpegs).read_bytes(), "cls": number})


def image_and_label(sample: dict[str, Any]) -> list[Any]:
    return [sample["jpg"], int(sample["cls"])]


def our_images(pattern: str, workers: int) -> Iterable[Any]:
    images = df.MapData(dataset.TarShards(pattern), image_and_label, one_to_one=True)
    steps = [imgaug.GoogleNetRandomCropAndResize(), imgaug.Flip(horiz=True)]
    batches = df.BatchData(df.AugmentImageComponent(images, steps), BATCH, remainder=True)
    return df.MultiProcessRunner(batches, 2 * workers, workers) if workers else batches


def their_images(files: list[str], workers: int) -> Iterable[Any]:
    """This is the quicker of the usual ways, as the pixels stay uint8."""
    import webdataset
    from torch.utils.data import DataLoader
    from torchvision import transforms

    steps = [transforms.RandomResizedCrop(224), transforms.RandomHorizontalFlip(), transforms.PILToTensor()]
    samples = webdataset.WebDataset(files, shardshuffle=100).shuffle(1000).decode("pil").to_tuple("jpg", "cls")
    return DataLoader(samples.map_tuple(transforms.Compose(steps), int).batched(BATCH), None, num_workers=workers)


def their_rows(kind: str, files: list[str], shuffle: bool) -> Iterable[Any]:
    import datasets

    rows = datasets.load_dataset(kind, data_files=files, split="train", streaming=True)
    return rows.shuffle(0, buffer_size=10_000) if shuffle else rows


def compare(title: str, makers: dict[str, Callable[[], Iterable[Any]]], size: Callable[[Any], int], rounds: int) -> Any:
    """Return a table's row. Making a reader is not timed, as a run does that once."""

    def measure(name: str) -> tuple[int, float]:
        reader, started = makers[name](), time.perf_counter()
        return sum(map(size, reader)), time.perf_counter() - started

    results = interleave(list(makers), measure, rounds + 1)
    assert len({count for each in results.values() for count, _ in each}) == 1, f"{title}: {results}"
    ours, theirs = ([count / seconds for count, seconds in each[1:]] for each in results.values())
    medians = (f"{statistics.median(rates):,.0f}" for rates in (ours, theirs))
    return [title, *medians, median_and_range(ratios(ours, theirs))]


def speed(root: Path, rounds: int, workers: int) -> None:
    def files(pattern: str) -> list[str]:
        return sorted(map(str, root.glob(pattern)))

    makers: dict[str, Any] = {
        "ours": functools.partial(our_images, str(root / "text/*.tar"), workers),
        "theirs": functools.partial(their_images, files("text/*.tar"), workers),
    }
    table = [compare("JPEGs in tar, to crops of 224", makers, lambda batch: len(batch[0]), rounds)]
    for title, pattern in () if workers else (
        ("text in Parquet", "text/*.parquet"),
        ("token ids in Parquet", "ids/*.parquet"),
        ("JSON lines", "text/*.jsonl"),
        ("JSON lines in gzip", "text/*.jsonl.gz"),
    ):  # fmt: skip
        kind, ours = ("parquet", dataset.Parquet) if "Parquet" in title else ("json", dataset.JsonLines)
        for shuffle in (True, False):
            makers = {
                "ours": functools.partial(ours, str(root / pattern), shuffle=shuffle),
                "theirs": functools.partial(their_rows, kind, files(pattern), shuffle),
            }
            table.append(compare(f"{title}, {'shuffled' if shuffle else 'in order'}", makers, lambda row: 1, rounds))
    print_table(["Work", "towerflow, a second", "The peer", "Ratio"], table, end="\n\n")


def as_document(row: dict[str, Any]) -> dict[str, Any]:
    return {"input_ids": np.frombuffer(row["text"].encode() if "text" in row else row["jpg"][:1000], np.uint8)}


def packed_mixture(kind: str, pattern: str) -> Any:
    """Return a flow that is ready to be read. The second part of the mixture stands for a small curated set."""
    mixed = df.RandomMixData([KINDS[kind](pattern), df.DataFromList([{"text": "a" * 500}] * 100)], [9, 1])
    restart(flow := df.BatchData(df.PackedData(df.MapData(mixed, as_document, one_to_one=True), 1024), 16), 0)
    return flow


def read_most(kind: str, pattern: str) -> tuple[float, float, Any]:
    """Index the files and read nearly a pass. Return the seconds of the first, the peak memory and the position."""
    started = time.perf_counter()
    records = len(KINDS[kind](pattern))
    indexing, stream = time.perf_counter() - started, Stream(packed_mixture(kind, pattern))
    for _ in range(records * 900 // (16 * 1024)):
        stream.take(1)
    return indexing, own_megabytes("VmHWM"), stream.state_dict()


def growth(root: Path, rounds: int) -> None:
    table = []
    for kind in KINDS:
        (root / f"10x-{kind}").mkdir()
        for copy, file in itertools.product(range(10), root.glob(f"text/*.{kind}")):
            os.link(file, root / f"10x-{kind}/{copy}-{file.name}")
        patterns, found = {"1": str(root / f"text/*.{kind}"), "10": str(root / f"10x-{kind}")}, {}
        shutil.rmtree(root / "cache", ignore_errors=True)
        for name, pattern in patterns.items():
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                found[name] = process.submit(read_most, kind, pattern).result()

        def resume(name: str, kind: str = kind, patterns: Any = patterns, found: Any = found) -> float:
            started = time.perf_counter()
            Stream(packed_mixture(kind, patterns[name]), found[name][2]).take(1)
            return time.perf_counter() - started

        seconds = interleave(list(patterns), resume, 3 * rounds)
        for name, (indexing, memory, _) in found.items():
            size = int(name) * sum(file.stat().st_size for file in root.glob(f"text/*.{kind}")) / 1e6
            resuming = duration(statistics.median(seconds[name]))
            table.append([kind, f"{size:,.0f}", duration(indexing), f"{memory:.0f}", resuming])
    print_table(["Files", "MB", "Indexing", "Peak memory, MB", "Opening and resuming"], table)


def sources(parser: argparse.ArgumentParser, argv: list[str]) -> None:
    """Measure tar, Parquet and JSON lines beside webdataset and datasets, and then at ten times the data."""
    parser.add_argument("folder", type=Path, help="holds <class>/<JPEG>, a few hundred of them")
    parser.add_argument("--rows", type=int, default=100_000, help="documents of about 1 kB (default: 100,000)")
    parser.add_argument("--photos", type=int, default=1000, help="default: 1,000")
    parser.add_argument("--rounds", type=int, default=5, help="default: 5")
    parser.add_argument(
        "--workers", type=int, default=0, help="compare only the images, with these processes and cores"
    )
    args = parser.parse_args(argv)
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: args.workers or 2])
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.update(TOWERFLOW_CACHE=f"{scratch}/cache", HF_HOME=f"{scratch}/hf", HF_HUB_OFFLINE="1")
        write_files(Path(scratch), args.folder, FILES if args.workers else args.rows, args.photos)
        speed(Path(scratch), args.rounds, args.workers)
        if not args.workers:
            growth(Path(scratch), args.rounds)
