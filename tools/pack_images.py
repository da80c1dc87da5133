#!/usr/bin/env python
"""Pack a folder of images into LMDB, for dataset.ImagePack and the recipes' --data."""

import argparse
from pathlib import Path

from towerflow.dataflow import dataset
from towerflow.dataflow.dataset.folders import PART_NAMES, class_folders, part_folder
from towerflow.dataflow.dataset.image_source import ImageFiles
from towerflow.utils import checks, linux, logger


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("source", type=Path, help="holds train/<class>/ and val/<class>/, or <class>/; or is a `path label` list")
    add("target", type=Path, help="for the first, a folder to hold train.lmdb and val.lmdb; otherwise one new file")
    add("--resize", type=int, metavar="SIDE", help="shrink larger images to this short side; default: keep all bytes")
    add("--quality", type=int, help="of the JPEGs that --resize writes (default: 90)")
    add("--skip-bad", action="store_true", help="leave unreadable images out instead of stopping")
    add("--processes", type=int, default=linux.usable_cores(), help="default: one for each core")
    args = parser.parse_args(argv)
    if args.quality is not None and args.resize is None:
        parser.error("--quality needs --resize, as files are otherwise stored as they are")
    return args


def find_jobs(source: Path, target: Path, on_error: str) -> dict[Path, ImageFiles]:
    if source.is_file():
        return {target: dataset.ImageList(source, shuffle=False, on_error=on_error)}
    folders = class_folders(source) if source.is_dir() else []
    parts = {part: part_folder(source, part).name for part in PART_NAMES if part_folder(source, part).is_dir()}
    others = [name for name in folders if name not in parts.values()]
    # A class may be called "train" too, but then it has no "val" beside it.
    if not parts or (len(parts) == 1 and any(name.lower() != "test" for name in others)):
        return {target: dataset.ImageFolder(source, shuffle=False, on_error=on_error)}
    if others:
        logger.warning("Only %s are packed. Left out: %s.", " and ".join(parts.values()), checks.abridge(others))
    classes = dataset.find_classes(source)
    jobs = {target / f"{part}.lmdb": dataset.open_part(source, part, False, classes, on_error) for part in parts}
    return {path: images for path, images in jobs.items() if isinstance(images, ImageFiles)}


def main(argv: list[str] | None = None) -> None:
    args = parse_arguments(argv)
    try:
        jobs = find_jobs(args.source, args.target, "skip" if args.skip_bad else "raise")
        unfinished = not all(map(Path.is_file, jobs))
        for path, images in jobs.items():
            if unfinished and path.is_file():
                logger.warning("%s exists, and is kept as it is. Delete it to pack it again.", path)
                continue
            if images.classes:
                logger.info("%s has %d classes: %s", images.dir, len(images.classes), checks.abridge(images.classes))
            quality = 90 if args.quality is None else args.quality
            count = dataset.pack_images(images, path, args.resize, quality, args.processes)
            logger.info("Packed %d images into %s; skipped %d.", count, path, len(images.skipped))
    except (OSError, ValueError, RuntimeError, ImportError) as error:
        cause = str(error).strip().splitlines()[-1].replace('on_error="skip"', "--skip-bad")
        raise SystemExit(f"error: {cause}") from None


if __name__ == "__main__":
    main()
