"""Workers on Ray: a placement group, with an actor for each device."""

import contextlib
import functools
import importlib
import os
from collections.abc import Iterator
from typing import Any
from unittest import mock

from towerflow.cluster.base import BUSY_SECONDS, Cluster, EngineFailure, Offer, Request, Shards, Task
from towerflow.processes import network
from towerflow.utils import checks


class RayCluster(Cluster):
    """Runs a trainer's devices as `num_workers` Ray actors: by default as many as fit, at most one for each tower.

    Each gets a GPU if the cluster has GPUs, and `cpus_per_worker` cores, which defaults to the trainer's `threads`, or
    to 1. `address` is for `ray.init`.
    """

    name = "Ray"

    def __init__(
        self,
        num_workers: int | None = None,
        *,
        cpus_per_worker: int | None = None,
        use_gpu: bool | None = None,
        address: str | None = None,
        max_restarts: int = 0,
        start_timeout: float | None = None,
    ) -> None:
        super().__init__(num_workers, max_restarts, start_timeout)
        self._cpus = None if cpus_per_worker is None else checks.whole_number("cpus_per_worker", cpus_per_worker)
        checks.one_of("use_gpu", use_gpu, (None, False, True))
        self._use_gpu, self._address = use_gpu, address
        _ray()

    @contextlib.contextmanager
    def session(self) -> Iterator[None]:
        """Use the caller's Ray session inside the block, or else start one that ends with it."""
        ray, address = _ray(), self._address or os.environ.get("RAY_ADDRESS")
        if ray.util.client.ray.is_connected() or (not ray.is_initialized() and "://" in (address or "")):
            raise ValueError("Workers must connect to the caller, which Ray Client rules out. Use `ray job submit`.")
        with contextlib.ExitStack() as stack:
            if not ray.is_initialized():
                _init(ray, address)
                stack.callback(ray.shutdown)
            elif self._address not in (None, "auto", ray.get_runtime_context().gcs_address):
                raise ValueError(f"This process has a Ray session already, so leave address={self._address!r} out.")
            yield

    def count_machines(self) -> int:
        """Return the number of live nodes that have a CPU."""
        return sum(node["Resources"].get("CPU", 0) >= 1 for node in _nodes()) or 1

    def _bundle(self, cores: int) -> dict[str, int]:
        has_gpus = any(node["Resources"].get("GPU") for node in _nodes())
        return {"CPU": cores, "GPU": 1} if self._use_gpu or (self._use_gpu is None and has_gpus) else {"CPU": cores}

    def offer(self, request: Request) -> Offer:
        """Return the workers that the nodes have room for, given `request`, or raise TooFewResources."""
        bundle, nodes = self._bundle(self._cpus or request.threads or 1), _nodes()
        room = sum(min(int(node["Resources"].get(kind, 0) // need) for kind, need in bundle.items()) for node in nodes)
        has = {kind: sum(node["Resources"].get(kind, 0) for node in nodes) for kind in bundle}
        what = f"each takes {_list(bundle)}, and its {len(nodes)} node(s) have {_list(has)}"
        count = self._fit(request, room, what, "add nodes")
        address = _ray().util.get_node_ip_address()
        alone = room >= count and {node["NodeManagerAddress"] for node in nodes} == {address}
        return Offer(count, bundle["CPU"], *[network.LOOPBACK if alone else address] * 2)

    @contextlib.contextmanager
    def running(self, offer: Offer, task: Task) -> Iterator[EngineFailure]:
        """Run `task` in an actor for each worker of `offer`, and yield a function that reports a failed actor."""
        ray, bundle = _ray(), self._bundle(offer.cores)
        blocks = {name: in_order(data).to_numpy_refs() for name, data in self.datasets.items()}
        for refs in blocks.values():  # before the group takes the CPUs that reading them needs
            ray.wait(refs, num_returns=len(refs), fetch_local=False) if refs else None
        # Loopback does not reach a node that joins meanwhile.
        pinned = {f"node:{ray.util.get_node_ip_address()}": 0.001} if offer.reach_at == network.LOOPBACK else {}
        group = ray.util.placement_group([bundle | pinned] * offer.count, strategy="PACK")
        with contextlib.ExitStack() as stack:
            stack.callback(ray.util.remove_placement_group, group)
            if not group.wait(seconds := self.start_timeout or BUSY_SECONDS):
                raise self._explain_wait(offer.count, seconds)
            host = ray.remote(num_cpus=offer.cores, num_gpus=bundle.get("GPU", 0))(_Actor)
            calls = []
            for rank in range(offer.count):
                strategy = ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy(group, rank)
                stack.callback(ray.kill, actor := host.options(scheduling_strategy=strategy).remote())
                own = {name: refs[rank :: offer.count] for name, refs in blocks.items()}
                # An actor sees only its own GPU.
                calls.append(actor.run.remote(task, rank, 0 if "GPU" in bundle else None, offer.cores, own))
            stack.callback(ray.wait, calls, num_returns=len(calls), timeout=5)  # for them to end their processes
            yield functools.partial(_first_failure, calls)


class _Actor:
    """The actor that holds one rank's resources."""

    def run(self, task: Task, rank: int, gpu: int | None, cores: int, blocks: Shards) -> None:
        """Call `task` as `base.Task` describes. `blocks` holds references to the rank's shards."""
        task(rank, gpu, cores, lambda: {name: _ray().get(refs) for name, refs in blocks.items()})


def in_order(dataset: Any) -> Any:
    """Return a copy of the Ray `dataset` that gives its blocks in their order, and not as they happen to be ready."""
    dataset = type(dataset).copy(dataset, _deep_copy=True)
    dataset.context.execution_options.preserve_order = True
    return dataset


def _ray() -> Any:
    return checks.import_extra("ray", '"ray[data]"')


def _init(ray: Any, address: str | None) -> None:
    """Join the cluster that Ray finds. If there is none, start one that keeps to loopback and reports to nobody."""
    if address != "local":
        try:
            ray.init(address or "auto")
            return
        except ConnectionError:
            if address:
                raise
    settings = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    constants = importlib.import_module("ray._private.ray_constants")  # it has read the second already
    with mock.patch.dict(os.environ, settings), mock.patch.object(constants, "ENABLE_RAY_CLUSTER", False, create=True):
        ray.init("local", include_dashboard=False)


def _nodes() -> list[dict[str, Any]]:
    return [node for node in _ray().nodes() if node["Alive"]]


def _list(resources: dict[str, Any]) -> str:
    return " and ".join(f"{amount:g} {kind}(s)" for kind, amount in resources.items())


def _first_failure(calls: list[Any]) -> str | None:
    ray = _ray()
    try:
        ray.get(ray.wait(calls, num_returns=len(calls), timeout=0)[0])
    except ray.exceptions.RayError as error:
        return str(error)
    return None
