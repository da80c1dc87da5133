"""Finding out whether copies of a DataLoader's dataset give what the dataset itself would."""

import contextlib
import functools
import itertools
import os
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, IterableDataset

from towerflow.dataflow.datapoints import fingerprint
from towerflow.dataflow.pools import ReaderPool, pack_flow
from towerflow.device.loader_reader import Fetcher
from towerflow.processes.serialization import Serialized, objects_in
from towerflow.processes.surroundings import Surroundings
from towerflow.utils import checks, linux, seeding

_ITERATING = ("__iter__", "_get_iterator", "_index_sampler", "_auto_collation")
_SEED, _DRAWS, _SAMPLES = 1 << 40, 256, 64


class Verdict(NamedTuple):
    """What the launch has found out about a loader."""

    obstacle: str | None = None  # why the devices cannot load the batches
    needs_replay: bool = True  # whether the obstacle also rules out loading a batch without those before it
    counts: bool = False  # whether the dataset changes with each read
    indices: Any = None
    sample: tuple[str, str] | None = None  # hashes of those indices and of their batch, which tell datasets apart


def is_plain_loader(source: Any) -> bool:
    """Return whether `source` is a DataLoader over a map-style dataset that iterates as torch's own does."""
    if not isinstance(source, DataLoader) or isinstance(source.dataset, IterableDataset):
        return False
    is_own = all(getattr(type(source), name, None) is getattr(DataLoader, name, None) for name in _ITERATING)
    return is_own and not hasattr(source, "state_dict") and linux.is_linux()


def sampler_of(loader: DataLoader[Any]) -> Any:
    """Return what gives the indices of each batch."""
    return loader.sampler if loader.batch_sampler is None else loader.batch_sampler


def _has_own_sampler(loader: DataLoader[Any]) -> bool:
    sampler = sampler_of(loader)
    return any(
        not type(each).__module__.startswith("torch.") for each in (sampler, getattr(sampler, "sampler", loader))
    )


def examine(loader: DataLoader[Any], has_copies: bool) -> Verdict:
    """Return whether copies of the dataset can stand in for it. If the run `has_copies`, one is compared with it."""
    if loader.timeout:
        return Verdict("it has a timeout")
    fetcher = Fetcher.of(loader)
    try:
        surroundings = Surroundings(fetcher, dict(os.environ))
        held = objects_in(surroundings.around(fetcher))
        if any(isinstance(t, torch.nn.Parameter) or (isinstance(t, torch.Tensor) and t.is_shared()) for t in held):
            return Verdict("its dataset holds a model's weights, or tensors in shared memory or on a GPU")
        if any(map(seeding.is_private_generator, held)):
            return Verdict("its dataset or its collate_fn has a random generator of its own")
        if fetcher.is_plain and not _has_own_sampler(loader):
            rows = [fetcher.dataset[row] for row in range(min(len(fetcher.dataset), 8))]
            return Verdict(sample=("", fingerprint(rows)))
        packed = pack_trial(loader)
    except Exception as error:
        return Verdict(f"it cannot be pickled ({checks.shorten(str(error))})")
    verdict = try_out(packed)
    if verdict.obstacle or not has_copies:
        return verdict
    if surroundings.caches and not loader.num_workers:
        reason = "its dataset calls a function with a cache, which a callback might clear"
        return verdict._replace(obstacle=reason, needs_replay=False)
    if verdict.sample != _own_sample(loader, verdict.indices):
        reason = "a copy of its dataset in a new process gives other values"
        return verdict._replace(obstacle=reason, needs_replay=loader.num_workers > 0)
    return verdict


def _own_sample(loader: DataLoader[Any], indices: Any) -> tuple[str, str] | None:
    """Return the trial's `sample` as the loader itself gives it, which with workers is in one of torch's."""
    fetcher = Fetcher.of(loader)
    with seeding.preserved_globals(), contextlib.suppress(Exception):
        if not loader.num_workers:
            return fingerprint([indices]), fingerprint(fetcher.fetch(indices, _SEED))
        drawn: Any = {"batch_sampler": [indices]} if fetcher.is_batched else {"sampler": [indices], "batch_size": None}
        same = {name: getattr(loader, name) for name in ("collate_fn", "multiprocessing_context", "num_workers")}
        set_up = functools.partial(_set_up, fetcher.worker_init_fn)
        (batch,) = DataLoader(loader.dataset, worker_init_fn=set_up, **same, **drawn)
        return fingerprint([indices]), fingerprint(batch)
    return None


def _set_up(worker_init_fn: Any, number: int) -> None:
    with seeding.owning_globals():
        if worker_init_fn:
            worker_init_fn(number)
        seeding.seed_globals(_SEED)


def pack_trial(loader: DataLoader[Any]) -> Serialized:
    """Return what `try_out` needs of `loader`."""
    parts = Fetcher.of(loader), sampler_of(loader), _has_own_sampler(loader)
    return pack_flow(Surroundings(parts, dict(os.environ)).around(parts))


def try_out(packed: Serialized) -> Verdict:
    """Load a few batches of a `packed` loader in a data process, and return what that has shown."""
    with contextlib.closing(ReaderPool(Serialized.pack(_Trial(packed)), 1, 1)) as pool:
        return next(pool.answer([None]))


class _Trial(NamedTuple):
    """Runs in a data process, so that it leaves no trace in the user's objects."""

    packed: Serialized

    def answer_request(self, request: None) -> Verdict:
        """Return the verdict on the packed loader."""
        try:
            fetcher, *sampling = self.packed.open(share=True)
            verdict = _load_and_watch(fetcher, *sampling)
            if verdict.sample and fetcher.workers > 1:
                (other := self.packed.open(share=True)[0]).become_worker(1, 0)
                if fingerprint(other.fetch(verdict.indices, _SEED)) != verdict.sample[1]:
                    return Verdict("its dataset gives other values in another worker")
            return verdict
        except Exception as error:
            return Verdict(f"a copy of it has failed ({checks.shorten(repr(error))})")


def _load_and_watch(fetcher: Fetcher, sampler: Any, has_own_sampler: bool) -> Verdict:
    """Run the sampler for a while, load the first batch twice and then some others, and see what changes."""
    torch.set_num_threads(1)
    checksum = functools.partial(Surroundings(fetcher, os.environ).checksum, fetcher)
    seeding.seed_globals(0)
    before, draws = checksum() if has_own_sampler else None, []
    for count, drawn in enumerate(itertools.islice(sampler, _DRAWS), 1):
        draws.append(list(drawn) if fetcher.is_batched else drawn)
        if has_own_sampler and count.bit_count() == 1 and checksum() != before:
            return Verdict("its sampler changes its dataset")
    fetcher.become_worker(0, 0)
    first = fingerprint(fetcher.fetch(draws[0], _SEED))  # this one may open files
    before = checksum()
    if fingerprint(fetcher.fetch(draws[0], _SEED)) != first:
        return Verdict("its dataset gives other values for the same indices and the same global seeds")
    counts = checksum() != before
    wanted = -(-_SAMPLES // max(len(draws[0]), 1)) if fetcher.is_batched else 1
    for seed, indices in enumerate(draws[: 0 : -max(len(draws) // wanted, 1)][:wanted]):
        fetcher.fetch(indices, seed)
    with contextlib.suppress(Exception):  # it has opened a file
        if any(map(seeding.is_private_generator, objects_in(fetcher))):
            return Verdict("its dataset or its collate_fn makes a random generator of its own")
    if counts or checksum() != before:
        return Verdict("its dataset changes as it is read", not counts or fetcher.workers > 0, counts)
    return Verdict(indices=draws[0], sample=(fingerprint([draws[0]]), first))
