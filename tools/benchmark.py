#!/usr/bin/env python
"""Run towerflow's benchmarks, and print Markdown.

In a comparison, the engines get the same model, data, batch, steps and two cores, and take turns. A ratio is the
median of the rounds' ratios, with their range.
"""

import argparse
import os
import pkgutil
import signal
import sys
from pathlib import Path

from benchmarks.comparisons import Comparison, all_comparisons, describe_machine
from benchmarks.processes import restart_sealed
from benchmarks.turns import keeping_templates

COMPARISONS = list(all_comparisons())
# Each row's function and summary. A module is imported only when its row runs, as imports take time and memory.
STANDALONE_ROWS = {
    "data": ("data_loading:data", "images a second, beside torchvision's loaders"),
    "sources": ("sources:sources", "tar, Parquet and JSON lines, beside webdataset and datasets"),
    "file-list": ("data_loading:file_list", "the memory of a list of a million files"),
    "long-run": ("long_run:long_run", "seeking and memory late in a run"),
    "trainers": ("trainers:trainers", "accuracy and traffic under each trainer, or speed with a slow device"),
    "scaling": ("scaling:scaling", "an estimate of how each trainer scales to a cluster"),
    "ranks": ("ranks:ranks", "the time and memory of towers that meet at collectives"),
    "memory": ("memory:memory", "bytes a parameter under each trainer, in training and at resuming"),
    "sharded": ("sharded:sharded", "the sharded trainer's memory, and its step beside plain fully_shard"),
    "gpu": ("gpu:gpu", "ResNet-50 on one GPU, beside a hand-tuned loop and Lightning"),
}


def list_rows() -> str:
    lines = ["comparisons, with their work and engines (those in brackets run only if asked for):"]
    for row in dict.fromkeys(comparison.row for comparison in COMPARISONS):
        tables = [comparison for comparison in COMPARISONS if comparison.row == row]
        engines = [*tables[0].engines, *(f"[{name}]" for name in tables[0].on_request)]
        lines.append(f"  {row:12}{' '.join(table.work for table in tables):34}{' '.join(engines)}")
    lines.append("\nrows that run alone, with flags of their own (see ROW --help):")
    return "\n".join([*lines, *(f"  {row:12}{summary}" for row, (_, summary) in STANDALONE_ROWS.items())])


def select(parser: argparse.ArgumentParser, args: argparse.Namespace) -> list[tuple[Comparison, list[str]]]:
    """Return the comparisons that the arguments select, each with its engines. A name that selects none is an error."""
    selected = []
    for comparison in COMPARISONS:
        offered = [*comparison.engines, *comparison.on_request]
        wanted = offered if "all" in args.engines else args.engines or comparison.engines
        is_named = (not args.rows or comparison.row in args.rows) and (not args.work or comparison.work in args.work)
        if is_named and (engines := [name for name in offered if name in wanted]):
            selected.append((comparison, engines))
    for asked, used in (
        (args.rows, {comparison.row for comparison, _ in selected}),
        (args.work, {comparison.work for comparison, _ in selected}),
        (args.engines, {"all", *(name for _, engines in selected for name in engines)}),
    ):
        if unused := [name for name in asked if name not in used]:
            parser.error(f"with these arguments, nothing would be run for: {', '.join(unused)}\n\n{list_rows()}")
    return selected


def add_checkout(parser: argparse.ArgumentParser, selected: list[tuple[Comparison, list[str]]], folder: Path) -> None:
    """Add the towerflow in `folder` to each comparison's engines, next to this checkout's."""
    if not (folder / "towerflow/__init__.py").is_file():
        parser.error(f"--against needs the root of a checkout, and {folder} has no towerflow/__init__.py")
    for comparison, engines in selected:
        if comparison.row == "growth":
            parser.error("--against does not work for growth, which compares sizes; name the other rows")
        if "towerflow" not in engines:
            parser.error("--against needs towerflow among the --engines")
        engines.insert(engines.index("towerflow") + 1, f"towerflow@{folder.resolve()}")


def compare(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog=list_rows())
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.add_argument("rows", nargs="*", metavar="ROW", help="by default, all the comparisons")
    parser.add_argument("--work", nargs="+", default=[], metavar="NAME", help="only this work")
    parser.add_argument("--engines", nargs="+", default=[], metavar="NAME", help="only these; or `all`")
    parser.add_argument("--rounds", type=int, metavar="N", help="by default from 2 to 15, depending on the work")
    parser.add_argument("--against", type=Path, metavar="DIR", help="also time the towerflow of this other checkout")
    parser.add_argument("--quick", action="store_true", help="one short round, which only shows that everything runs")
    args = parser.parse_args(argv)
    if args.rounds is not None and args.rounds < 1:
        parser.error("--rounds must be at least 1")
    if standalone := [row for row in args.rows if row in STANDALONE_ROWS]:
        parser.error(f"{standalone[0]} has flags of its own, so name it first, and no other row with it")
    selected = select(parser, args)
    if args.against:
        add_checkout(parser, selected, args.against)
    if any(name in comparison.listening for comparison, engines in selected for name in engines):
        restart_sealed()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])  # every measured process inherits the two cores
    for number in (signal.SIGTERM, signal.SIGHUP):  # to clean up as after Ctrl-C
        signal.signal(number, signal.default_int_handler)
    print(describe_machine())
    if args.quick:
        print("\nWith --quick the work is cut short, so these figures and verdicts mean little.")
    try:
        with keeping_templates():
            for comparison, engines in selected:
                comparison.run(engines, args.rounds or (1 if args.quick else comparison.rounds), args.quick)
    except KeyboardInterrupt:
        sys.exit(130)


def main(argv: list[str]) -> None:
    if argv and argv[0] in STANDALONE_ROWS:
        run = pkgutil.resolve_name(f"benchmarks.{STANDALONE_ROWS[argv[0]][0]}")
        run(argparse.ArgumentParser(f"benchmark.py {argv[0]}", description=run.__doc__), argv[1:])
    else:
        compare(argv)


if __name__ == "__main__":
    main(sys.argv[1:])
