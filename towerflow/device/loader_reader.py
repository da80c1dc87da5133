"""Loading the batches of a DataLoader on a device, given the indices that its sampler has drawn in the chief."""

import collections
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DataLoader, Subset, default_collate

from towerflow.dataflow import rows
from towerflow.dataflow.datapoints import copy_arrays
from towerflow.dataflow.pools import ReaderPool
from towerflow.device.inputs import staging_for
from towerflow.device.messages import Draw, Order
from towerflow.device.worker import DeviceWorker
from towerflow.processes.serialization import Serialized
from towerflow.utils import seeding

# A draw, the parts of its batch that are wanted, how many parts there are, and the number of the data process.
Request = tuple[Draw, range, int, int | None]


@dataclass
class Fetcher:
    """The parts of a DataLoader that turn indices into a batch."""

    dataset: Any
    collate_fn: Callable[[Any], Any]
    is_batched: bool
    workers: int
    worker_init_fn: Callable[[int], None] | None
    _is_set_up: bool = False

    @classmethod
    def of(cls, loader: DataLoader[Any]) -> "Fetcher":
        """Return the fetcher of `loader` as that is now."""
        init = loader.worker_init_fn if loader.num_workers else None
        return cls(loader.dataset, loader.collate_fn, loader.batch_sampler is not None, loader.num_workers, init)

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
        if parts == 1 or not self.loads_parts:
            batch = self.fetch(draw.indices, draw.seed)
            is_kept = process is None and self.collate_fn is not default_collate  # which may reuse its buffers
            return rows.split(copy_arrays(batch) if is_kept else batch, wanted, parts)
        spans = {part: rows.part_range(len(draw.indices), part, parts) for part in wanted}
        return [
            self.fetch(draw.indices[span.start : span.stop], seeding.derive(draw.seed, part)) if span else None
            for part, span in spans.items()
        ]


class _Copy:
    """A process's copy of a fetcher. A request brings a new one along, if the dataset has changed."""

    def answer_request(self, request: tuple[Serialized | None, Request]) -> list[Any]:
        """Return what the fetcher answers."""
        if (packed := request[0]) is not None:
            self._fetcher: Fetcher = packed.open(share=True)
        return self._fetcher.answer_request(request[1])


class LoaderReader:
    """Loads the batches of some `towers`, in as many data processes as the DataLoader has workers.

    With `split`, every draw is one batch for all towers. `sharers` such readers are on this machine.
    """

    def __init__(self, towers: range, all_towers: int, split: bool, sharers: int, device: torch.device | None) -> None:
        self._parts = (towers, all_towers) if split else (range(1), 1)
        staging = staging_for(None, device, 1)
        self._sharers, self._allocate = sharers, staging.allocate if staging else None
        self._copy = _Copy()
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
        if draw.version is None:
            return self._original.answer_request((draw, *self._parts, None))
        return self._copy.answer_request(self._request(draw, None))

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
