#!/usr/bin/env python
"""The memory that a list of image files takes, in the process that builds it and in data processes that read it."""

import argparse
import os
import tempfile
from pathlib import Path

import numpy as np
import psutil
import simplejpeg
from tabulate import tabulate

from towerflow.dataflow import BatchData, MultiProcessRunner, dataset


def make_files(root: Path, count: int) -> None:
    """Links to a few tiny images, under names as long as ImageNet's."""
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=int, default=1_281_167, help="at least 10,000 (default: 1,281,167)")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        make_files(root := Path(scratch), args.files)
        rows, kept = [], []
        for kind, source in ((dataset.ImageList, root / "list.txt"), (dataset.ImageFolder, root)):
            Path("/proc/self/clear_refs").write_text("5")  # resets the peak
            before = own_megabytes("VmRSS")
            kept.append(images := kind(source))
            rows.append([f"{kind.__name__} of {len(images):,} files", own_megabytes("VmRSS") - before])
            rows.append(["its peak while it is built", own_megabytes("VmHWM") - before])
        flow = MultiProcessRunner(BatchData(images, 250), 4, 2)
        for number, _ in enumerate(flow, 1):
            if number in (len(flow) // 10, len(flow)):
                # Private memory would also count the shared list's pages that only one process has touched yet.
                sizes = [(info := child.memory_info()).rss - info.shared for child in psutil.Process().children()]
                rows.append([f"a data process's own memory after {number * 250:,} images", max(sizes) / 1e6])
        print(tabulate(rows, ["Measure", "MB"], "github", floatfmt=".1f"))


if __name__ == "__main__":
    main()
