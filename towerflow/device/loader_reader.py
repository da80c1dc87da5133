"""Loading the batches of a DataLoader on a device, given the indices that its sampler has drawn in the chief."""

import collections
import functools
import itertools
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, DataLoader, Subset, TensorDataset, default_collate

from towerflow.dataflow import rows
from towerflow.dataflow.datapoints import copy_arrays
from towerflow.dataflow.pools import ReaderPool
from towerflow.device.inputs import staging_for
from towerflow.device.messages import Draw, Order
from towerflow.device.worker import DeviceWorker
from towerflow.processes.serialization import Serialized
from towerflow.processes.surroundings import Surroundings
from towerflow.utils import notices, seeding

# A draw, the parts of its batch that are wanted, how many parts there are (None if batches are not split), and the
# number of the data process.
Request = tuple[Draw, range, int | None, int | None]
_FIRST_COMPARISON = 64  # loads, in a long pass


def _is_plain_data(dataset: Any) -> bool:
    if type(dataset) is Subset:
        return _is_plain_data(dataset.dataset)
    if type(dataset) is ConcatDataset:
        return all(map(_is_plain_data, dataset.datasets))
    return type(dataset) in (TensorDataset, list, tuple, range, np.ndarray, torch.Tensor)


@dataclass
class Fetcher:
    """The parts of a DataLoader that turn indices into a batch."""

    dataset: Any
    collate_fn: Callable[[Any], Any]
    is_batched: bool
    workers: int
    worker_init_fn: Callable[[int], None] | None
    forks_each_pass: bool  # so that the workers forget what they have changed
    _is_set_up: bool = False

    @classmethod
    def of(cls, loader: DataLoader[Any]) -> "Fetcher":
        """Return the fetcher of `loader` as that is now."""
        workers, is_batched = loader.num_workers, loader.batch_sampler is not None
        init, forks = (loader.worker_init_fn, not loader.persistent_workers) if workers else (None, False)
        return cls(loader.dataset, loader.collate_fn, is_batched, workers, init, forks)

    @property
    def is_plain(self) -> bool:
        """Whether loading runs none of the user's code."""
        return _is_plain_data(self.dataset) and self.collate_fn is default_collate and not self.worker_init_fn

    @property
    def loads_parts(self) -> bool:
        """Whether a part of a batch can be loaded alone, as no code of the user's sees the rows together."""
        dataset = self.dataset
        while type(dataset) is Subset:
            dataset = dataset.dataset
        return self.is_batched and self.collate_fn is default_collate and not getattr(dataset, "__getitems__", None)

    def fetch(self, indices: Any, seed: int) -> Any:
        """Return the batch for `indices`, with the global generators under `seed`."""
        seeding.seed_globals(seed)
        if not self.is_batched:
            return self.collate_fn(self.dataset[indices])
        at_once = getattr(self.dataset, "__getitems__", None)
        samples = at_once(indices) if at_once else [self.dataset[index] for index in indices]
        return rows.as_collated_by(self.collate_fn, self.collate_fn(samples))

    def become_worker(self, number: int, seed: int) -> None:
        """Make this process look like a worker of the DataLoader, the first time that it is called."""
        if self.workers and not self._is_set_up:
            self._is_set_up = True
            torch.set_num_threads(1)
            worker, facts = torch.utils.data._utils.worker, {"num_workers": self.workers, "dataset": self.dataset}
            worker._worker_info = worker.WorkerInfo(id=number, seed=seed >> 1, **facts)  # type: ignore[arg-type]
            seeding.seed_globals(seed)
            if self.worker_init_fn:
                self.worker_init_fn(number)

    def answer_request(self, request: Request) -> list[Any]:
        """Return the wanted parts of a batch. One that has no rows is None."""
        draw, wanted, parts, process = request
        if process is not None:
            self.become_worker(process, draw.seed)
        if parts is None or not self.loads_parts:
            batch = self.fetch(draw.indices, draw.seed)
            is_kept = process is None and self.collate_fn is not default_collate  # which may reuse its buffers
            return rows.split(copy_arrays(batch) if is_kept else batch, wanted, parts or 1)
        spans = (rows.part_range(len(draw.indices), part, parts) for part in wanted)
        return [self._fetch_rows(draw, span) if span else None for span in spans]

    def _fetch_rows(self, draw: Draw, span: range) -> Any:
        """Each sample has a seed of its own, so that its augmentation does not depend on the number of towers."""
        samples, may_draw = [], not _is_plain_data(self.dataset)
        for row in span:
            if may_draw:
                seeding.seed_globals(seeding.derive(draw.seed, row))
            samples.append(self.dataset[draw.indices[row]])
        return rows.as_collated_by(self.collate_fn, self.collate_fn(samples))


class ChangeWatch:
    """Warns of a dataset that changes itself too rarely for the launch's trial to have seen it.

    It compares checksums over stretches of loads in which no other code runs, and ever more rarely, as they are slow.
    """

    def __init__(self) -> None:
        self._stretches = self._loads = 0
        self._checksum: Callable[[], int | None] | None = None

    def note_load(self, fetcher: Fetcher) -> None:
        """Hear that `fetcher` has loaded a batch. The first of a stretch is not watched, as it may open files."""
        self._loads += 1
        if self._loads == 1:
            self._stretches += 1
            if self._stretches.bit_count() == 1 and not fetcher.is_plain:
                self._checksum = functools.partial(Surroundings(fetcher, os.environ).checksum, fetcher)
                self._before = self._checksum()
        elif self._loads >= _FIRST_COMPARISON and self._loads.bit_count() == 1:
            self._compare()

    def end_stretch(self) -> None:
        """Hear that other code may change the dataset from now on."""
        if self._loads > 1:
            self._compare()
        self._loads, self._checksum = 0, None

    def _compare(self) -> None:
        if self._checksum and self._before is not None and self._checksum() not in (self._before, None):
            self._checksum = None
            notices.warn_once(
                "The DataLoader's dataset has changed itself while it was read. If that alters later samples, as "
                "`x *= -1` on a stored row does, the run depends on the number of devices and does not resume exactly. "
                "Change a copy of the row, or wrap the loader in RepeatedData(loader, 1), which the chief reads."
            )


class _Copy:
    """A process's copy of a fetcher. A request brings a new one along, if the dataset has changed."""

    _packed: Serialized
    _fetcher: Fetcher
    _caches: list[Any]

    def __init__(self) -> None:
        self._watch, self._pass_num = ChangeWatch(), -1

    def answer_request(self, request: tuple[Serialized | None, Request]) -> list[Any]:
        """Return what the fetcher answers."""
        packed, pass_num = request[0], request[1][0].pass_num
        if packed or pass_num != self._pass_num:
            self._watch.end_stretch()
            if packed:
                self._adopt(packed)
            elif self._fetcher.forks_each_pass and not self._fetcher.is_plain:
                self._fetcher = self._packed.open(share=True)
            for function in self._caches:
                function.cache_clear()
        self._pass_num, answer = pass_num, self._fetcher.answer_request(request[1])
        self._watch.note_load(self._fetcher)
        return answer

    def _adopt(self, packed: Serialized) -> None:
        """Take a new version. Its caches are found only once, as that pickles the whole dataset."""
        self._packed, self._fetcher = packed, packed.open(share=True)
        self._caches = Surroundings(self._fetcher, os.environ).caches if self._fetcher.forks_each_pass else []


class LoaderReader:
    """Loads the batches of some `towers`, in as many data processes as the DataLoader has workers.

    With `split`, every draw is one batch for all towers. `sharers` such readers are on this machine.
    """

    def __init__(self, towers: range, all_towers: int, split: bool, sharers: int, device: torch.device | None) -> None:
        self._parts: tuple[range, int | None] = (towers, all_towers) if split else (range(1), None)
        staging = staging_for(None, device, 1)
        self._sharers, self._allocate = sharers, staging.allocate if staging else None
        self._copy = _Copy()
        self.watch: ChangeWatch | None = None  # on the dataset itself
        self._pool: ReaderPool | None = None
        self._versions: dict[int, Serialized] = {}
        self._held: dict[int | None, int] = {}  # the version that each data process has, or under None this one
        self._coming: dict[int, Draw] = {}  # by number
        self._unsent: collections.deque[Draw] = collections.deque()
        self._owed: collections.deque[int] = collections.deque()  # the numbers of the draws that are being loaded

    @classmethod
    def install(cls, worker: DeviceWorker, split: bool) -> "LoaderReader":
        """Have a device load its own towers' batches, and return its reader."""
        sharers = len(worker.placement.ranks_beside(worker.rank))
        worker.read_from(reader := cls(worker.towers, worker.placement.towers, split, sharers, worker.runner.device))
        return reader

    def use(self, fetcher: Fetcher) -> None:
        """Load with `fetcher` itself, in this process, for the draws that name no version of the dataset."""
        self._original = fetcher

    def take(self, step: Order) -> list[Any]:
        """Return the towers' datapoints for an order."""
        self._versions.update(step.versions)
        if not step.workers:
            return [part for draw in step.draws for part in self.load(draw)]
        self._coming |= {draw.number: draw for draw in (*step.draws, *step.ahead)}
        try:
            return [part for draw in step.draws for part in self._receive(draw, step.workers)]
        except BaseException:
            self.close()  # a loop of the user's may go on, and the pool would be out of step
            raise

    def load(self, draw: Draw) -> list[Any]:
        """Return the towers' datapoints for one draw, loaded in this process."""
        if draw.version is not None:
            return self._copy.answer_request(self._request(draw, None))
        answer = self._original.answer_request((draw, *self._parts, None))
        if self.watch:
            self.watch.note_load(self._original)
        return answer

    def _request(self, draw: Draw, process: int | None) -> tuple[Serialized | None, Request]:
        assert draw.version is not None
        packed = None if self._held.get(process) == draw.version else self._versions[draw.version]
        if packed:
            self._held[process] = draw.version
            self._versions = {number: each for number, each in self._versions.items() if number >= draw.version}
        return packed, (draw, *self._parts, process)

    def _receive(self, draw: Draw, workers: int) -> list[Any]:
        if self._pool is None or (self._owed and self._owed[0] != draw.number):
            self._start(workers)
        last = self._owed[-1] if self._owed else draw.number - 1
        for number in sorted(number for number in self._coming if number > last):
            self._unsent.append(self._coming[number])
            self._owed.append(number)
        del self._coming[self._owed.popleft()]
        return next(self._answers)

    def _start(self, workers: int) -> None:
        self.close()
        processes = workers * self._sharers
        pool = self._pool = ReaderPool(Serialized.pack(_Copy()), processes, 1 << 16, self._sharers, self._allocate)
        requests = (self._request(self._unsent.popleft(), turn % pool.size) for turn in itertools.count())
        self._answers: Iterator[Any] = pool.answer(requests, lambda: bool(self._unsent))

    def close(self) -> None:
        """End the data processes."""
        if self._pool:
            self._pool.close()
        self._pool, self._held = None, {}
        self._unsent.clear()
        self._owed.clear()
