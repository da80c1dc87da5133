"""The pause for a checkpoint: `save`."""

import functools
from collections.abc import Sequence

from peers import machine, report
from peers.case import Case
from peers.rows.comparison import Comparison
from peers.turns import take_turns

FUNCTIONS = {"torch-save": "saving:torch_save", "towerflow": "saving:model_saver"}


def compare(devices: int, engines: Sequence[str], rounds: int, quick: bool) -> str:
    def case(engine: str) -> Case:
        count = devices if engine == "towerflow" else 1  # under DDP too, one process holds the state and saves it
        return Case("resnet50", "sgd", batch=4, steps_of_data=4, towers=count, devices=count)

    results = take_turns([(name, FUNCTIONS[name], case(name)) for name in engines], rounds)
    for readings in results.values():
        del readings[-1]["loss"]  # here the files' sizes show that the work is equal
    return report.tables(results, [report.Target("torch-save", 1 / 3)])


COMPARISONS = [
    Comparison(
        "save",
        work,
        f"ResNet-50 with SGD's momentum, {work.replace('-', ' ')}",
        functools.partial(compare, devices),
        rounds=7,
        engines=list(FUNCTIONS),
        obstacle=machine.lacks_torchvision,
    )
    for devices, work in ((1, "one-device"), (2, "two-devices"))
]
