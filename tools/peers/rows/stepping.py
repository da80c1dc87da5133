"""The time of a step: `loop`, `steps` and `towers`."""

import dataclasses
import functools
from collections.abc import Sequence

from peers import machine, report
from peers.case import EPOCH_STEPS, Case
from peers.catalogue import PEERS
from peers.report import Target
from peers.rows.comparison import Comparison
from peers.turns import take_turns

FUNCTIONS = {
    "bare": "by_hand:bare",
    "ddp": "by_hand:ddp",
    "tuned": "by_hand:tuned",
    "no-exchange": "by_hand:no_exchange",
    **{name: f"with_{name}:train" for name in ("towerflow", *PEERS)},
}


def compare(case: Case, targets: list[Target], engines: Sequence[str], rounds: int, quick: bool) -> str:
    if quick:
        case = dataclasses.replace(case, timed_steps=max(case.timed_steps // 4, 1))
    return report.tables(take_turns([(name, FUNCTIONS[name], case) for name in engines], rounds), targets)


def loop(optimizer: str, title: str) -> Comparison:
    # A turn is as long as an epoch, so that it pays for one epoch's logging.
    case = Case("tiny", optimizer, 32, EPOCH_STEPS, EPOCH_STEPS, warm_up_steps=32, towers=1, devices=1, shuffle=True)
    run = functools.partial(compare, case, [Target("bare", 1.05)])
    title = f"MLP 32-32-10, {title}, batch 32, one thread"
    return Comparison("loop", optimizer, title, run, rounds=15, engines=["bare", "towerflow", *PEERS])


def on_two_devices(case: Case, title: str, speed_up: float, rounds: int) -> tuple[Comparison, Comparison]:
    targets = [Target("ddp", speed_up, speed_up=True), Target("tuned", 1), Target("no-exchange", 1.1)]
    steps = Comparison(
        "steps",
        case.net,
        f"{title}, 2 x {case.batch}",
        functools.partial(compare, case, targets),
        rounds,
        engines=["ddp", "tuned", "no-exchange", "towerflow"],
        on_request=list(PEERS),
        listening=list(PEERS),
        obstacle=lambda: machine.lacks_torchvision() if case.net == "resnet18" else None,
    )
    split = dataclasses.replace(case, towers=8, batch=case.batch // 4, timed_steps=-(-case.timed_steps // 2))
    towers = Comparison(
        "towers",
        case.net,
        f"{title}, 8 x {split.batch} on two devices; DDP accumulates 4 batches",
        functools.partial(compare, split, [Target("ddp", 1.05)]),
        rounds,
        engines=["ddp", "tuned", "towerflow"],
        obstacle=steps.obstacle,
    )
    return steps, towers


_STEPS, _TOWERS = zip(
    on_two_devices(Case("mlp", "adamw", 64, 64, 16, warm_up_steps=2), "MLP 784-1024-1024-10, AdamW", 2.3, rounds=15),
    on_two_devices(Case("convnet", "sgd", 64, 32, 8), "convnet with BatchNorm, 28 px, SGD", 1.7, rounds=15),
    on_two_devices(Case("resnet18", "sgd", 32, 16, 2), "ResNet-18, 64 px, SGD", 1.3, rounds=9),
    strict=True,
)
COMPARISONS = [loop("sgd", "SGD with momentum"), loop("adam", "Adam"), *_STEPS, *_TOWERS]
