"""The rows that time towerflow beside other engines, each in processes of its own, and the targets of those rows."""

import importlib.metadata
import os
import platform
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from benchmarks.growth import measure_growth
from benchmarks.processes import engine_of, is_sealed, run_program
from benchmarks.reports import NOT_MEASURED, TITLES, Target, report, verdict
from benchmarks.specs import EPOCH_STEPS, FEATURES, Measurement, Results, TrainingSpec
from benchmarks.timing import interleave
from benchmarks.turns import take_turns

PEERS = {"ignite": "pytorch-ignite", "accelerate": "accelerate", "lightning": "lightning"}  # module: distribution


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


def describe_machine() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    packages = ["torch", *(package for module, package in PEERS.items() if find_spec(module))]
    versions = ", ".join(f"{package} {importlib.metadata.version(package)}" for package in packages)
    cores = f"{len(os.sched_getaffinity(0))} of {os.cpu_count()} cores"
    return f"{model[1] if model else platform.machine()}, {cores}; Python {platform.python_version()}, {versions}."


def same_turns(spec: TrainingSpec, engines: Sequence[str], rounds: int, quick: bool) -> Results:
    if quick:
        spec = replace(spec, timed_steps=max(spec.timed_steps // 4, 1), warm_up_steps=spec.warm_up_steps // 4)
    return take_turns(dict.fromkeys(engines, spec), rounds)


def time_steps(spec: TrainingSpec, targets: list[Target], engines: Sequence[str], rounds: int, quick: bool) -> None:
    report(same_turns(spec, engines, rounds, quick), targets)


def time_features(spec: TrainingSpec, engines: Sequence[str], rounds: int, quick: bool) -> None:
    results = same_turns(spec, engines, rounds, quick)
    for measurements in results.values():
        for own, baseline in zip(measurements, results[engines[0]], strict=True):
            own["added_seconds"] = own["seconds"] - baseline["seconds"]
    report(results, [])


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


def all_comparisons() -> Iterator[Comparison]:
    """Yield the tables in the order in which they run."""
    peers, torchvision = list(PEERS), None if find_spec("torchvision") else "pip install torchvision"

    for optimizer, name in (("sgd", "SGD with momentum"), ("adam", "Adam")):
        # A turn is as long as an epoch, so that it pays for one epoch's logging.
        spec = TrainingSpec("tiny", optimizer, 32, EPOCH_STEPS, EPOCH_STEPS, 128, towers=1, devices=1, shuffle=True)
        title, run = f"MLP 32-32-10, {name}, batch 32, one thread", partial(time_steps, spec, [Target("bare", 1.05)])
        yield Comparison("loop", optimizer, title, run, 9, ["bare", "towerflow", *peers])

    mlp, convnet = TrainingSpec("mlp", "adamw", 64, 64, 16, 8), TrainingSpec("convnet", "sgd", 64, 32, 8, 4)
    transformer = TrainingSpec("transformer", "adamw", 8, 16, 3)
    nets = [  # each with its title, its target for the speed-up over DDP, its rounds and what it lacks
        (mlp, "MLP 784-1024-1024-10, AdamW", 2.5, 11, None),
        (convnet, "convnet with BatchNorm, 28 px, SGD", 1.8, 11, None),
        (TrainingSpec("resnet18", "sgd", 32, 16, 3), "ResNet-18, 64 px, SGD", 1.5, 7, torchvision),
        (transformer, "transformer, 4 layers of 256, 64 tokens, AdamW", 1.2, 9, None),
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

    for spec, passes in ((convnet, 1), (mlp, 2)):
        spec = replace(spec, timed_steps=passes, warm_up_steps=0, module="validation")
        title = f"{spec.net}, one pass over {spec.rows:,} rows in batches of {spec.batch}, on two devices"
        run = partial(time_steps, spec, [Target("by-hand", 1.05), Target("by-hand-tuned", 1.05)])
        yield Comparison("validation", spec.net, title, run, 11, ["by-hand", "by-hand-tuned", "towerflow"])

    title = "what each option adds to a step of the MLP 784-1024-1024-10, AdamW, 2 x 64"
    run = partial(time_features, replace(mlp, module="features"))
    yield Comparison("features", "mlp", title, run, 15, ["towerflow", *FEATURES])

    title = "Fashion-MNIST, 3 epochs with validation and checkpoints, two processes, from start to exit"
    missing = None if os.path.isdir("/usr/share/datasets/fashion-mnist") else "apt-get install dataset-fashion-mnist"
    engines = ["lightning", "towerflow"]
    yield Comparison("job", "fashion-mnist", title, time_jobs, 2, engines, listening=["lightning"], missing=missing)

    title = "from the start of the process to the end of the first step on two devices"
    yield Comparison("start", "first-step", title, time_starts, 5, ["import", "towerflow"])

    for devices, work in ((1, "one-device"), (2, "two-devices")):
        title, run = f"ResNet-50 with SGD's momentum, {work.replace('-', ' ')}", partial(time_saves, devices)
        yield Comparison("save", work, title, run, 5, ["torch-save", "towerflow"], missing=torchvision)

    axes = {"towers": ("towers", 40), "tensors": ("tensors", 100), "steps": ("epochs", 10), "data": ("rows", 64_000)}
    for axis, (field, middle) in axes.items():
        run = partial(measure_growth, field, middle)
        yield Comparison("growth", axis, f"ten times the {axis}, on two devices", run, 3, ["towerflow"])
