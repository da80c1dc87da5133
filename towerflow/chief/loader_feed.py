"""Feeding the towers from a DataLoader: the chief runs its sampler, and each device loads its own batches."""

import collections
import itertools
import os
import time
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, RandomSampler, SequentialSampler

from towerflow.chief.flow_feed import FlowFeed
from towerflow.cluster.pool import WorkerPool
from towerflow.dataflow.base import state_of
from towerflow.dataflow.pools import pack_flow
from towerflow.dataflow.position import DataPosition
from towerflow.dataflow.stage import DataFromIterable
from towerflow.device import loader_trial
from towerflow.device.loader_reader import ChangeWatch, Fetcher, LoaderReader
from towerflow.device.loader_trial import sampler_of
from towerflow.device.messages import Batches, Draw, Order
from towerflow.device.readers import StreamReader
from towerflow.placement import Placement
from towerflow.processes.error_context import error_context
from towerflow.processes.serialization import Serialized
from towerflow.processes.surroundings import Surroundings
from towerflow.utils import checks, logger, seeding

# Checking the dataset for changes before every step is given up after this many slow checks in a row.
_SLOW_CHECK_SECONDS, _MOST_SLOW_CHECKS = 0.02, 5


class DataFromLoader(DataFromIterable):
    """Yields the batches of a DataLoader or, with `yields_indices`, what its sampler draws, as `[indices]`."""

    source: DataLoader[Any]
    yields_indices = False
    ahead = 0  # how many more draws of the pass are in `upcoming`

    def __init__(self, loader: DataLoader[Any]) -> None:
        super().__init__(loader)
        self.upcoming: collections.deque[Any] = collections.deque()

    @property
    def replays_cheaply(self) -> bool:  # type: ignore[override]
        """Whether only indices are replayed, and the sampler is known to carry nothing from pass to pass."""
        sampler = sampler_of(self.source)
        sampler = sampler.sampler if type(sampler) is BatchSampler else sampler
        is_known = type(sampler) in (RandomSampler, SequentialSampler, DistributedSampler)
        return self.yields_indices and is_known and getattr(sampler, "generator", None) in (None, self.source.generator)

    def _pass(self) -> Iterator[Any]:
        return self._draws() if self.yields_indices else super()._pass()

    def _draws(self) -> Iterator[Any]:
        """Use the sampler and the generator just as a DataLoader's iterator does, so that the order is the same."""
        loader, state = self.source, state_of(self)
        drawing = iter(sampler_of(loader))
        if not (loader.persistent_workers and state.pass_num):
            torch.empty((), dtype=torch.int64).random_(generator=loader.generator)  # the workers' seed
            drawing = iter(sampler_of(loader)) if loader.num_workers else drawing
        upcoming = self.upcoming = collections.deque()
        for number, indices in enumerate(drawing, state.served + 1):
            upcoming.append(indices if loader.batch_sampler is None else list(indices))
            if len(upcoming) > self.ahead:
                yield [upcoming.popleft()]
            seeding.seed_globals(seeding.derive(state.seed, "next", number))
        while upcoming:
            yield [upcoming.popleft()]


class LoaderFeed(FlowFeed):
    """Feeds from a plain DataLoader. Only the indices pass through the chief, unless a trial shows that to be unsafe.

    Each batch is loaded under a seed of its own, so it is the same wherever it is loaded. Copies of the dataset are
    renewed if it has changed, whenever the loader itself would have seen that: with workers at the start of a pass,
    and without them also after an epoch, or after each step if `has_step_hooks`.
    """

    flow: DataFromLoader

    def __init__(
        self,
        loader: DataLoader[Any],
        split: bool,
        placement: Placement,
        seed: int,
        chief_reads_all: bool,
        first_epoch: int,
        has_step_hooks: bool,
    ) -> None:
        super().__init__(DataFromLoader(loader), split, placement, seed, chief_reads_all, first_epoch)
        self._loader, self._has_step_hooks, self._workers = loader, has_step_hooks, loader.num_workers
        self.flow.ahead = self._workers * (loader.prefetch_factor or 0) * self._per_step
        self._readers: list[LoaderReader] = []  # those in this process, of which the last is in use
        self._chief_reads, self._watch = chief_reads_all, ChangeWatch()
        self._surroundings: Surroundings | None = None
        self._checksum: int | None = None  # of what the copies were made from
        self._version, self._is_check_due, self._slow_checks = 0, True, 0
        self._new_versions: dict[int, Serialized] = {}  # those that the readers have yet to be given
        self._last_announced = 0  # the number of the last draw that the readers know of

    def install(self, pool: WorkerPool) -> None:
        with pool.supervisor, error_context("trying out the DataLoader"):
            verdict = self._verdict = loader_trial.examine(self._loader, self._workers > 0 or pool.count > 1)
        self.flow.yields_indices = verdict.obstacle is None or not verdict.needs_replay
        self._environment = dict(os.environ)
        if verdict.obstacle:
            self._workers = self.flow.ahead = 0
            self._read_in_chief(verdict.obstacle + ", and a resumed run replays it" * verdict.needs_replay)
            return
        reason, placement = None, self._placement
        if self._split and pool.count > 1 and not Fetcher.of(self._loader).loads_parts:
            reason = "split_batch=True divides batches that its own code has put together"
        elif placement.is_networked and not self._chief_reads:
            with_trial = [None, *[loader_trial.pack_trial(self._loader)] * (pool.count - 1)]
            if found := next(filter(None, pool.run(_obstacle_here, each=with_trial)), None):
                reason = f"on another machine, {found}"
        if reason or self._chief_reads:
            self._read_in_chief(reason)
        else:
            self._use(pool.create(LoaderReader.install, pool.worker, self._split))

    def _use(self, reader: LoaderReader) -> None:
        reader.use(Fetcher.of(self._loader))
        reader.watch = None if self._has_step_hooks or self._verdict.obstacle else self._watch
        self._readers.append(reader)

    def _read_in_chief(self, reason: str | None) -> None:
        if reason:
            logger.info("The chief reads all of the DataLoader, as %s.", reason)
        towers, self._chief_reads = self._placement.towers, True
        self._use(LoaderReader(range(towers), towers, self._split, 1, None))

    @property
    def reuses_arrays(self) -> bool:
        return False

    def end_epoch(self) -> None:
        self._watch.end_stretch()
        self._is_check_due |= not self._workers

    def deal(self) -> list[Batches]:
        if self.given is not None or not self.flow.yields_indices:
            return super().deal()
        with error_context(self._reading):
            batches = self._deal_draws()
        if self._must_tell_cost and self._chief_reads:
            self._tell_cost(batches)
        self.steps += 1
        return batches

    def _deal_draws(self) -> list[Batches]:
        assert isinstance(self._reader, StreamReader)
        state, draws, loaded = state_of(self.flow), list[Draw](), dict[int, list[Any]]()
        self._is_check_due |= self._has_step_hooks and not self._workers
        for place in range(self._per_step):
            if state.index == self._length:  # before `set_epoch` and the sampler run
                self._watch.end_stretch()
            ((indices,),) = self._reader.stream.take(1)
            if self._is_check_due or state.index == 1:
                self._renew_copies()
            draws.append(self._draw(state.served, indices))
            # A later draw of this step may begin a pass, whose `set_epoch` would reach the chief's dataset too early.
            is_urgent = self._epochs or state.index + self._per_step - 1 - place > (self._length or 0)
            if is_urgent and not self._workers and (self._chief_reads or place in self._placement.towers_of(0)):
                loaded[place] = self._readers[-1].load(draws[-1]._replace(version=None))
        ahead = self._announce(state.served)
        versions, self._new_versions = self._new_versions, {}
        everything = Order(self.steps, draws, ahead, versions, self._workers)
        if self._chief_reads:
            return list(self._placement.by_device(self._own_part(everything, range(self._per_step), loaded, True)))
        shares = [self._placement.towers_of(rank) for rank in range(len(self._placement.devices))]
        shares = [range(1)] * len(shares) if self._split else shares
        orders = [self._share(everything, own) for own in shares]
        return [self._own_part(orders[0], shares[0], loaded, False), *orders[1:]]

    def _draw(self, number: int, indices: Any) -> Draw:
        state = state_of(self.flow)
        return Draw(seeding.derive(state.seed, "load", number), indices, self._version, number, state.pass_num)

    def _announce(self, served: int) -> list[Draw]:
        """Return the upcoming draws that the readers have not yet heard of."""
        known = max(self._last_announced - served, 0)
        new = enumerate(itertools.islice(self.flow.upcoming, known, None), served + known + 1)
        self._last_announced = served + len(self.flow.upcoming)
        return [self._draw(number, indices) for number, indices in new]

    def _share(self, order: Order, own: range) -> Order:
        """Return the part of `order` for the device that has these places in each step."""
        first = order.draws[0].number
        draws, ahead = (
            [d for d in ds if (d.number - first) % self._per_step in own] for ds in (order.draws, order.ahead)
        )
        return Order(order.step, draws, ahead, order.versions, order.workers)

    def _own_part(self, order: Order, places: range, loaded: dict[int, list[Any]], at_once: bool) -> Any:
        """Return the chief's datapoints, or else its order. Without workers it loads from the dataset itself."""
        if self._workers:
            return self._readers[-1].take(order) if at_once else order
        draws = [draw._replace(version=None) for draw in order.draws]
        if not at_once and not loaded:
            return Order(order.step, draws, [], {}, 0)
        each = (loaded.get(place) or self._readers[-1].load(draw) for place, draw in zip(places, draws, strict=True))
        return [part for parts in each for part in parts]

    def _renew_copies(self) -> None:
        """Make a new version of the dataset if there are copies of it, and it has changed."""
        self._is_check_due, fetcher, began = False, Fetcher.of(self._loader), time.perf_counter()
        self._readers[-1].use(fetcher)
        if not self._workers and (self._chief_reads or len(self._placement.devices) == 1):
            return
        if self._surroundings is None or self._surroundings.checksum(fetcher) != self._checksum:
            try:
                self._surroundings = Surroundings(fetcher, self._environment)
                self._new_versions[self._version + 1] = pack_flow(self._surroundings.around(fetcher))
            except Exception as error:
                self._workers = 0
                return self._read_in_chief(f"it can no longer be pickled ({checks.shorten(str(error))})")
            self._checksum, self._version = self._surroundings.checksum(fetcher), self._version + 1
        self._slow_checks = self._slow_checks + 1 if time.perf_counter() - began > _SLOW_CHECK_SECONDS else 0
        if self._slow_checks >= _MOST_SLOW_CHECKS and self._has_step_hooks and not self._workers:
            self._read_in_chief(
                "a callback might change its dataset at any step, and checking for that is slow. "
                "With num_workers=1 or more, each device loads its own batches"
            )

    def state_dict(self) -> DataPosition:
        state = super().state_dict()
        return {**state, "of_indices": True, "sample": self._verdict.sample} if self.flow.yields_indices else state

    def load_state_dict(self, state: DataPosition) -> None:
        if state["steps"]:
            self.flow.yields_indices = state.get("of_indices", False)
            before, verdict = state.get("sample"), self._verdict
            if before and verdict.sample and before[0] == verdict.sample[0] and before[1] != verdict.sample[1]:
                logger.warning(
                    "The DataLoader's dataset gives other samples than it did before the run was resumed, so the run "
                    "will differ from here on. If it comes from random_split, give that a seeded generator."
                )
            if self.flow.yields_indices and verdict.obstacle and (verdict.counts or verdict.needs_replay):
                logger.warning(
                    "The DataLoader goes on without being replayed, but %s. Whatever that changed in the earlier "
                    "steps is not restored. If it decides the samples, give the loader state_dict and load_state_dict.",
                    verdict.obstacle,
                )
        super().load_state_dict(state)

    def close(self) -> None:
        for reader in self._readers:
            reader.close()
        super().close()


def _obstacle_here(packed: Serialized | None) -> str | None:
    return loader_trial.try_out(packed).obstacle if packed else None
