"""The flags that every recipe has."""

import argparse
from pathlib import Path


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def add_common(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--devices", type=positive, help="default: all GPUs, or else all cores, and at most one for each tower")
    add("--logdir", type=Path, help="default: a folder under train_log/ that is named for the settings")
    add("--seed", type=int, default=0, help="default: 0")
