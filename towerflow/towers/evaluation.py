"""Running the model in eval mode over a flow: a batch for each device in each round, results in order."""

import contextlib
import itertools
from collections.abc import Generator, Iterator, Sequence
from typing import Any

import torch

from towerflow.dataflow.base import DataFlow, length_of, restart
from towerflow.dataflow.datapoints import copy_arrays
from towerflow.dataflow.stage import Stage, is_indexed, one_pass, read, rewind
from towerflow.model import all_modules
from towerflow.towers import outputs
from towerflow.towers.blame import doing
from towerflow.towers.feed import open_indexed, pack_indexed
from towerflow.towers.group import Group
from towerflow.utils import seeding
from towerflow.utils.parcel import Parcel

# A device's part in a round: the batch's number, and the batch itself unless the device reads it.
Turn = tuple[int, Any] | None

_EMPTY = (
    "The validation dataflow is empty. Check its source and batch it with BatchData(..., remainder=True). "
    "An iterator gives only one pass, so pass a list or a DataFlow instead."
)


class Evaluation:
    def __init__(self, trainer: Any, flow: DataFlow, ranks: Sequence[int], name: str) -> None:
        self._trainer, self._flow, self._ranks, self._name = trainer, flow, list(ranks), name
        self._seed = seeding.derive(trainer.seed, "validation")
        restart(flow, self._seed)
        self._length = length_of(flow)
        if self._length == 0:
            raise ValueError(_EMPTY)
        parcel = pack_indexed(flow) if self._ranks != [0] else None
        self._devices_read = parcel is not None
        if parcel:
            workers = trainer.group.link.size - 1
            trainer.run_on_devices(_install, id(self), each=[flow, *[parcel] * workers])

    def run(self, names: Sequence[str], most_batches: int | None = None) -> Generator[list[Any], None, None]:
        """Yield each batch's fetches. Close the generator, as the model is in eval mode until then."""
        trainer, size = self._trainer, self._trainer.group.link.size
        count = min((n for n in (self._length, most_batches) if n is not None), default=None)
        numbers = [
            range(self._ranks.index(r), count or 0, len(self._ranks)) if r in self._ranks else () for r in range(size)
        ]
        # Callbacks' draws must not depend on which batches the chief happened to get.
        gpus = [device for device in trainer.placement.devices[:1] if device.type == "cuda"]
        with seeding.preserved_globals(), torch.random.fork_rng(gpus), _eval_mode(trainer):
            if self._devices_read:
                trainer.run_on_devices(_start_reading, id(self), len(self._ranks), each=numbers)
                batches: Iterator[Any] = itertools.repeat(None, count or 0)
            else:
                rewind(self._flow, self._seed)
                batches = self._read_here(count)
            turns = enumerate(batches)
            for round_number in itertools.count():
                with trainer.working(), doing(f"reading data for {self._name}"):
                    dealt = dict(zip(self._ranks, turns, strict=False))
                if not dealt and not round_number:
                    raise ValueError(_EMPTY)
                if not dealt:
                    return
                each = [dealt.get(rank) for rank in range(size)]
                results = trainer.run_on_devices(_evaluate, id(self), self._name, names, each=each)
                yield from (results[rank] for rank in dealt if results[rank] is not None)
                if most_batches is None:
                    trainer.check_in()

    def _read_here(self, count: int | None) -> Iterator[Any]:
        if is_indexed(self._flow):
            assert isinstance(self._flow, Stage)
            return read(self._flow, ((0, index) for index in range(count or 0)))
        batches = itertools.islice(one_pass(self._flow), count)
        return map(copy_arrays, batches) if len(self._ranks) > 1 else batches


@contextlib.contextmanager
def _eval_mode(trainer: Any) -> Iterator[None]:
    modes = [(module, module.training) for module in all_modules(trainer.model)]
    trainer.model.eval()
    trainer.broadcast()
    try:
        yield
    finally:
        trainer.model.train(modes[0][1])  # some modules do more in `train` than set the flag
        for module, training in modes:
            module.training = training
        trainer.broadcast()


def _install(group: Group, key: int, flow: Stage | Parcel) -> None:
    group.local[key] = open_indexed(flow) if isinstance(flow, Parcel) else flow


def _start_reading(group: Group, key: int, sharers: int, numbers: Sequence[int]) -> None:
    if numbers:
        group.local[key, "batches"] = read(group.local[key], ((0, number) for number in numbers), sharers)


def _evaluate(group: Group, key: int, name: str, names: Sequence[str], turn: Turn) -> list[Any] | None:
    if turn is None:
        return None
    number, batch = turn
    replica = group.replica
    with doing(f"running {name} on validation batch {number}, on device {group.link.rank}"), torch.no_grad():
        inputs = replica.stager.to_host(next(group.local[key, "batches"]) if batch is None else batch)
        if inputs.is_empty():
            return None
        weight = {"batch_weight": replica.weigh(inputs)} if "batch_weight" in names else {}
        replica.seed("validation", number)
        return outputs.fetch(names, {**weight, **inputs.by_name(), **replica.forward(inputs)})
