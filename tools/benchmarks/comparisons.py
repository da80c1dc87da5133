"""The rows that time towerflow beside other engines, each in processes of its own, and the targets of those rows."""

import importlib.metadata
import json
import os
import platform
import re
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from benchmarks.processes import Results, engine_of, is_sealed, run_program, take_turns
from benchmarks.specs import EPOCH_STEPS, Measurement, RunSize, TrainingSpec
from benchmarks.timing import duration, interleave, median_and_range, print_table, ratios

TITLES = {
    "towerflow": "towerflow",
    "bare": "a bare loop",
    "ddp": "default DDP",
    "tuned": "hand-tuned DDP",
    "no-exchange": "no exchange",
    "ignite": "Ignite",
    "accelerate": "Accelerate",
    "lightning": "Lightning",
    "import": "importing torch and building an optimizer",
    "torch-save": "`torch.save` with fsync",
}
PEERS = {"ignite": "pytorch-ignite", "accelerate": "accelerate", "lightning": "lightning"}  # module: distribution
# The optional keys of a measurement, each with its column's header, scale and format.
COLUMNS = {
    "loss": ("Loss", 1, ".4f"),
    "accuracy": ("Accuracy, %", 100, ".2f"),
    "lost_seconds": ("With the next step's delay, ms", 1000, ".1f"),
    "file_bytes": ("File, MB", 1e-6, ".1f"),
}
NOT_MEASURED = ["", "not measured"]


@dataclass(frozen=True)
class Comparison:
    """One table of a row: a piece of work, the engines that do it, and the function that measures and prints it."""

    row: str
    work: str
    title: str
    measure: Callable[[Sequence[str], int, bool], None]  # it takes the engines, the rounds and `quick`
    rounds: int
    engines: Sequence[str]  # the first is the baseline
    on_request: Sequence[str] = ()  # further engines
    listening: Sequence[str] = ()  # engines that may open a port to the network
    missing: str | None = None  # the command that installs what the work needs and this machine lacks

    def run(self, engines: Sequence[str], rounds: int, quick: bool) -> None:
        print(f"\n### {self.row}: {self.title} (rounds: {rounds})\n", flush=True)
        if self.missing:
            print(f"This is left out: it needs `{self.missing}`.")
            return
        ready = []
        for name in engines:
            if name in PEERS and not find_spec(name):
                print(f'{TITLES[name]} is left out: it needs `pip install -e ".[peers]"`.\n')
            elif name in self.listening and not is_sealed():
                print(f"{TITLES[name]} is left out: it may open a port, and tools/sealed.sh does not work here.\n")
            else:
                ready.append(name)
        if ready:
            self.measure(ready, rounds, quick)


@dataclass(frozen=True)
class Target:
    """An upper bound on towerflow's time over the peer's, or with `speed_up`, a lower bound on the inverse."""

    peer: str
    bound: float
    speed_up: bool = False

    def cells(self, results: Results) -> list[str]:
        claim = "at least {:.2f} times as fast as {}" if self.speed_up else "at most {:.2f} times the time of {}"
        claim = claim.format(self.bound, title_of(self.peer))
        if not {"towerflow", self.peer} <= results.keys():
            return [claim, *NOT_MEASURED]
        return [claim, *verdict(time_ratios(results, "towerflow", self.peer, self.speed_up), self.bound, self.speed_up)]


def title_of(name: str) -> str:
    return TITLES.get(name) or name.replace("@", " from ", 1)


def describe_machine() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    packages = ["torch", *(package for module, package in PEERS.items() if find_spec(module))]
    versions = ", ".join(f"{package} {importlib.metadata.version(package)}" for package in packages)
    cores = f"{len(os.sched_getaffinity(0))} of {os.cpu_count()} cores"
    return f"{model[1] if model else platform.machine()}, {cores}; Python {platform.python_version()}, {versions}."


def column(measurements: Sequence[Measurement], key: str) -> list[float]:
    return [measurement[key] for measurement in measurements if key in measurement]


def time_ratios(results: Results, name: str, peer: str, speed_up: bool) -> list[float]:
    own, other = column(results[name], "seconds"), column(results[peer], "seconds")
    return ratios(other, own) if speed_up else ratios(own, other)


def verdict(values: Sequence[float], bound: float, at_least: bool = False) -> list[str]:
    """Return two cells: the median with the range, and whether the median is within the bound."""
    met, *held = (value >= bound if at_least else value <= bound for value in (statistics.median(values), *values))
    return [median_and_range(values), f"{'met' if met else 'missed'} (held in {sum(held)} of {len(held)})"]


def report(results: Results, targets: Sequence[Target], *further_targets: list[str]) -> None:
    """Print each engine beside the first one, as a speed-up if the first target is one, and then the targets."""
    first, speed_up = next(iter(results)), targets[0].speed_up
    extra = {key: how for key, how in COLUMNS.items() if key in results[first][-1]}
    rows = [
        [
            title_of(name),
            duration(statistics.median(column(rounds, "seconds"))),
            median_and_range(time_ratios(results, name, first, speed_up)),
            *(format(scale * statistics.median(column(rounds, key)), form) for key, (_, scale, form) in extra.items()),
        ]
        for name, rounds in results.items()
    ]
    headers = ["Engine", "Time", "Speed-up" if speed_up else "Ratio", *(header for header, *_ in extra.values())]
    print_table(headers, rows, end="\n\n")
    targets = [*targets, *(Target(name, 1) for name in results if name != engine_of(name))]
    print_table(["Target", "Measured", "Verdict"], [*(target.cells(results) for target in targets), *further_targets])


def time_steps(spec: TrainingSpec, targets: list[Target], engines: Sequence[str], rounds: int, quick: bool) -> None:
    if quick:
        spec = replace(spec, timed_steps=max(spec.timed_steps // 4, 1), warm_up_steps=spec.warm_up_steps // 4)
    report(take_turns(dict.fromkeys(engines, spec), rounds), targets)


def time_jobs(engines: Sequence[str], rounds: int, quick: bool) -> None:
    def run(name: str) -> Measurement:
        epochs, steps = (1, 20) if quick else (3, 60_000 // 128)
        return run_program(name, "-m", "benchmarks.programs.fashion_mnist", engine_of(name), str(epochs), str(steps))

    for name in () if quick else engines:  # so that no engine is first read from the disk in a timed run
        run_program(name, "-c", f"from {engine_of(name)} import *")
    results, cells = interleave(engines, run, rounds, progress=True), NOT_MEASURED
    tolerance = 0.5  # in points, as each engine shuffles in its own way
    if {"lightning", "towerflow"} <= results.keys():
        pairs = zip(results["lightning"], results["towerflow"], strict=True)
        cells = verdict([100 * (peer["accuracy"] - own["accuracy"]) for peer, own in pairs], tolerance)
    claim = f"accuracy at most {tolerance} points below Lightning's"
    report(results, [Target("lightning", 1.5, speed_up=True)], [claim, *cells])


def time_starts(engines: Sequence[str], rounds: int, quick: bool) -> None:
    arguments = {
        "import": ["-c", "import torch; torch.optim.SGD([torch.zeros(1)])"],
        "towerflow": ["-m", "benchmarks.programs.first_step"],
    }

    def run(name: str) -> Measurement:
        return run_program(name, *arguments[engine_of(name)])

    for name in () if quick else engines:  # so that nothing is first read from the disk in a timed run
        run(name)
    results = interleave(engines, run, rounds, progress=True)
    report(results, [Target("import", 1.5)])


def time_saves(devices: int, engines: Sequence[str], rounds: int, quick: bool) -> None:
    spec = TrainingSpec("resnet50", "sgd", batch=4, steps_of_data=4, towers=devices, devices=devices, saves=True)
    # Under DDP too, one process holds the state and saves it.
    specs = {name: replace(spec, towers=1, devices=1) if name == "torch-save" else spec for name in engines}
    report(take_turns(specs, rounds), [Target("torch-save", 1 / 3)])


def measure_growth(base: RunSize, field: str, middle: int, engines: Sequence[str], rounds: int, quick: bool) -> None:
    """Run at the size `base`, with `field` at `middle`, and with it at ten times that, and compare the costs."""
    smallest = asdict(RunSize() if quick else base)
    middle = 2 * smallest[field] if quick else middle
    amounts = [smallest[field], middle, 10 * middle]
    sizes = {f"{field}={amount:,}": json.dumps(smallest | {field: amount}) for amount in amounts}
    program = ["-m", "benchmarks.programs.growth"]
    results = interleave(list(sizes), lambda name: run_program(name, *program, sizes[name]), rounds, progress=True)
    more_work, rows = (amounts[2] - amounts[0]) / (amounts[1] - amounts[0]), []
    for key, title, show, noise in (
        ("set_up", "the chief's processor time to the first step", duration, 0.1),
        ("training", "time from the first step to the end", duration, 0.1),
        ("memory", "sum of the processes' peak memory", lambda size: f"{size / 1e6:.0f} MB", 10e6),
    ):
        costs = [column(measurements, key) for measurements in results.values()]
        small, medium, large = map(statistics.median, costs)
        # The smallest run's cost is the fixed part, so this is how the cost of one unit of work grows.
        unit = f"{(large - small) / (medium - small) / more_work:.2f}" if medium - small > noise else "within noise"
        rows.append([title, show(small), show(medium), show(large), *verdict(ratios(costs[2], costs[1]), 10), unit])
    print_table(["Cost", *sizes, "Growth, at most 10", "Verdict", "Of a unit"], rows)


def all_comparisons() -> Iterator[Comparison]:
    """Yield the tables in the order in which they run."""
    peers, torchvision = list(PEERS), None if find_spec("torchvision") else "pip install torchvision"

    for optimizer, name in (("sgd", "SGD with momentum"), ("adam", "Adam")):
        # A turn is as long as an epoch, so that it pays for one epoch's logging.
        spec = TrainingSpec("tiny", optimizer, 32, EPOCH_STEPS, EPOCH_STEPS, 128, towers=1, devices=1, shuffle=True)
        title, run = f"MLP 32-32-10, {name}, batch 32, one thread", partial(time_steps, spec, [Target("bare", 1.05)])
        yield Comparison("loop", optimizer, title, run, 15, ["bare", "towerflow", *peers])

    nets = [  # each with its title, its target for the speed-up over DDP, its rounds and what it lacks
        (TrainingSpec("mlp", "adamw", 64, 64, 16, 8), "MLP 784-1024-1024-10, AdamW", 2.5, 15, None),
        (TrainingSpec("convnet", "sgd", 64, 32, 8, 4), "convnet with BatchNorm, 28 px, SGD", 1.8, 15, None),
        (TrainingSpec("resnet18", "sgd", 32, 16, 3), "ResNet-18, 64 px, SGD", 1.5, 9, torchvision),
        (
            TrainingSpec("transformer", "adamw", 8, 16, 4),
            "transformer, 4 layers of 256, 64 tokens, AdamW",
            1.2,
            9,
            None,
        ),
    ]
    for spec, name, speed_up, rounds, missing in nets:
        targets = [Target("ddp", speed_up, speed_up=True), Target("tuned", 1), Target("no-exchange", 1.1)]
        title, run = f"{name}, 2 x {spec.batch}", partial(time_steps, spec, targets)
        engines = ["ddp", "tuned", "no-exchange", "towerflow"]
        yield Comparison("steps", spec.net, title, run, rounds, engines, peers, listening=peers, missing=missing)
    for spec, name, _, rounds, missing in nets[:3]:
        spec = replace(spec, towers=8, batch=spec.batch // 4, timed_steps=-(-spec.timed_steps // 2))
        title = f"{name}, 8 x {spec.batch} on two devices; DDP accumulates 4 batches"
        run = partial(time_steps, spec, [Target("ddp", 1.05)])
        yield Comparison("towers", spec.net, title, run, rounds, ["ddp", "tuned", "towerflow"], missing=missing)

    spec = TrainingSpec("narrow", "sgd", 32, 64, 64, 64, trainer="SyncMultiGPUTrainerReplicated")
    title = "eight linear layers of 64, SGD, 2 x 32; towerflow all-reduces through gloo"
    run = partial(time_steps, spec, [Target("tuned", 1)])
    yield Comparison("replicated", spec.net, title, run, 15, ["ddp", "tuned", "towerflow"])

    title = "Fashion-MNIST, 3 epochs with validation and checkpoints, two processes, from start to exit"
    missing = None if os.path.isdir("/usr/share/datasets/fashion-mnist") else "apt-get install dataset-fashion-mnist"
    engines = ["lightning", "towerflow"]
    yield Comparison("job", "fashion-mnist", title, time_jobs, 3, engines, listening=["lightning"], missing=missing)

    title = "from the start of the process to the end of the first step on two devices"
    yield Comparison("start", "first-step", title, time_starts, 5, ["import", "towerflow"])

    for devices, work in ((1, "one-device"), (2, "two-devices")):
        title, run = f"ResNet-50 with SGD's momentum, {work.replace('-', ' ')}", partial(time_saves, devices)
        yield Comparison("save", work, title, run, 7, ["torch-save", "towerflow"], missing=torchvision)

    for axis, run in {
        "towers": partial(measure_growth, RunSize(epochs=3), "towers", 40),
        "tensors": partial(measure_growth, RunSize(epochs=3), "tensors", 100),
        "steps": partial(measure_growth, RunSize(), "epochs", 10),
        "data": partial(measure_growth, RunSize(), "rows", 64_000),
    }.items():
        yield Comparison("growth", axis, f"ten times the {axis}, on two devices", run, 3, ["towerflow"])
