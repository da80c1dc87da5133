#!/usr/bin/env python
"""Time towerflow beside plain torch, DDP, Lightning, Accelerate and Ignite on two cores, and print Markdown.

Engines get the same model, data, batch and steps, and take turns. A ratio is the median of the rounds' ratios.
"""

import argparse
import signal
import sys
from collections.abc import Sequence

from peers import machine
from peers.catalogue import PEERS, TITLES
from peers.processes import Failed
from peers.rows import COMPARISONS
from peers.rows.comparison import Comparison

ROWS = list(dict.fromkeys(comparison.row for comparison in COMPARISONS))
Plan = list[tuple[Comparison, list[str]]]  # each with its engines


def overview() -> str:
    lines = ["rows, with their work and engines (those in brackets run only if asked for):"]
    for row in ROWS:
        comparisons = [comparison for comparison in COMPARISONS if comparison.row == row]
        engines = [*comparisons[0].engines, *(f"[{name}]" for name in comparisons[0].on_request)]
        lines.append(f"  {row:8}{' '.join(comparison.work for comparison in comparisons):27}{' '.join(engines)}")
    return "\n".join(lines)


def parse_arguments() -> tuple[argparse.Namespace, Plan]:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog=overview(), formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("rows", nargs="*", metavar="ROW", help="by default, all")
    parser.add_argument("--work", nargs="+", default=[], metavar="NAME", help="only this work")
    parser.add_argument("--engines", nargs="+", default=[], metavar="NAME", help="only these; or `all`")
    parser.add_argument("--rounds", type=int, metavar="N", help="by default from 2 to 15, depending on the work")
    parser.add_argument("--quick", action="store_true", help="one short round, which only shows that everything runs")
    args = parser.parse_args()
    if args.rounds is not None and args.rounds < 1:
        parser.error("--rounds must be at least 1")
    plan = make_plan(args.rows, args.work, args.engines)
    for asked, planned in (
        (args.rows, {comparison.row for comparison, _ in plan}),
        (args.work, {comparison.work for comparison, _ in plan}),
        (args.engines, {"all", *(name for _, engines in plan for name in engines)}),
    ):
        if unused := [name for name in asked if name not in planned]:
            parser.error(f"with these arguments, nothing would be run for: {', '.join(unused)}\n\n{overview()}")
    return args, plan


def make_plan(rows: Sequence[str], work: Sequence[str], engines: Sequence[str]) -> Plan:
    plan = []
    for comparison in COMPARISONS:
        offered = [*comparison.engines, *comparison.on_request]
        wanted = offered if "all" in engines else engines or comparison.engines
        chosen = [name for name in offered if name in wanted]
        if chosen and (not rows or comparison.row in rows) and (not work or comparison.work in work):
            plan.append((comparison, chosen))
    return plan


def obstacle_to(engine: str, comparison: Comparison) -> str | None:
    if engine in PEERS and not machine.is_installed(engine):
        return 'it needs `pip install -e ".[peers]"`'
    if engine in comparison.listening and not machine.is_sealed():
        return "it may open a port, and tools/sealed.sh cannot make a private network here"
    return None


def run(comparison: Comparison, engines: list[str], rounds: int, quick: bool) -> None:
    print(f"\n### {comparison.row}: {comparison.title} (rounds: {rounds})\n", flush=True)
    if obstacle := comparison.obstacle():
        print(f"This is left out: {obstacle}.")
        return
    obstacles = {name: obstacle for name in engines if (obstacle := obstacle_to(name, comparison))}
    for name, obstacle in obstacles.items():
        print(f"{TITLES[name]} is left out: {obstacle}.\n")
    if ready := [name for name in engines if name not in obstacles]:
        print(comparison.run(ready, rounds, quick), flush=True)


def main() -> None:
    args, plan = parse_arguments()
    if any(name in comparison.listening for comparison, engines in plan for name in engines):
        machine.restart_sealed()
    machine.keep_to_cores()
    for number in (signal.SIGTERM, signal.SIGHUP):  # to clean up as after Ctrl-C
        signal.signal(number, signal.default_int_handler)
    print(machine.describe())
    if args.quick:
        print("\nWith --quick the work is cut short, so these figures and verdicts mean little.")
    try:
        for comparison, engines in plan:
            run(comparison, engines, args.rounds or (1 if args.quick else comparison.rounds), args.quick)
    except Failed as failure:
        sys.exit(str(failure))
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
