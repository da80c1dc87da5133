"""Programs that are timed from the start of their process: `job` and `start`."""

from collections.abc import Sequence
from pathlib import Path

from peers import report
from peers.processes import run_program
from peers.report import Target
from peers.rounds import Results, interleave
from peers.rows.comparison import Comparison

FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")
EPOCHS, STEPS_PER_EPOCH = 3, 60_000 // 128
EQUAL_ACCURACY = 0.5  # in points; each engine shuffles in its own way
STARTS = {
    "import": ["-c", "import torch; torch.optim.SGD([torch.zeros(1)])"],
    "towerflow": ["-m", "peers.programs.first_step"],
}


def compare_jobs(engines: Sequence[str], rounds: int, quick: bool) -> str:
    length = ["1", "20"] if quick else [str(EPOCHS), str(STEPS_PER_EPOCH)]
    if not quick:  # so that no engine is first read from the disk in a timed run
        for name in engines:
            run_program(name, "-c", f"from {name} import *")
    results = interleave(engines, lambda name: run_program(name, "-m", f"peers.programs.job_{name}", *length), rounds)
    return report.tables(results, [Target("lightning", 1.5, speed_up=True)], [_equal_accuracy(results)])


def _equal_accuracy(results: Results) -> list[str]:
    claim = f"accuracy at most {EQUAL_ACCURACY} points below Lightning's"
    if len(results) < 2:
        return [claim, *report.NOT_MEASURED]
    pairs = zip(results["lightning"], results["towerflow"], strict=True)
    return [claim, *report.judge([100 * (peer["accuracy"] - own["accuracy"]) for peer, own in pairs], EQUAL_ACCURACY)]


def compare_starts(engines: Sequence[str], rounds: int, quick: bool) -> str:
    if not quick:  # as above
        run_program("towerflow", *STARTS["towerflow"])
    results = interleave(engines, lambda name: run_program(name, *STARTS[name]), rounds)
    return report.tables(results, [Target("import", 1.5)])


COMPARISONS = [
    Comparison(
        "job",
        "fashion-mnist",
        f"Fashion-MNIST, {EPOCHS} epochs with validation and checkpoints, two processes, from start to exit",
        compare_jobs,
        rounds=3,
        engines=["lightning", "towerflow"],
        listening=["lightning"],
        obstacle=lambda: None if FASHION_MNIST.is_dir() else "it needs `apt-get install dataset-fashion-mnist`",
    ),
    Comparison(
        "start",
        "first-step",
        "from the start of the process to the end of the first step on two devices",
        compare_starts,
        rounds=5,
        engines=list(STARTS),
    ),
]
