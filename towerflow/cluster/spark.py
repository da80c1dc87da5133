"""Workers on Spark: one barrier stage, with a task for each device."""

import contextlib
import functools
import os
import secrets
import sys
import time
from collections.abc import Iterator
from concurrent.futures import Future, wait
from typing import Any
from unittest import mock

from towerflow.cluster.base import BUSY_SECONDS, Cluster, EngineFailure, Offer, Request, Shards, Task
from towerflow.processes import network
from towerflow.utils import checks, logger

_REGISTER_SECONDS = 5  # a new session's executors arrive one by one


class SparkCluster(Cluster):
    """Runs a trainer's devices as `num_workers` Spark tasks: by default one for each slot, at most one for each tower.

    Each gets the session's `spark.task.cpus`, and a GPU if `spark.task.resource.gpu.amount` is set.
    """

    name = "Spark"

    def __init__(
        self, num_workers: int | None = None, *, max_restarts: int = 0, start_timeout: float | None = None
    ) -> None:
        super().__init__(num_workers, max_restarts, start_timeout)
        _pyspark()

    @contextlib.contextmanager
    def session(self) -> Iterator[None]:
        """Use the caller's SparkContext inside the block, or else start one that ends with it."""
        pyspark = _pyspark()
        with contextlib.ExitStack() as stack:
            if pyspark.SparkContext._active_spark_context is None:
                if pyspark.sql.SparkSession.getActiveSession() or os.environ.get("SPARK_REMOTE"):
                    raise ValueError("Spark Connect has no barrier stages. Use spark-submit, or a classic session.")
                stack.callback(_start(pyspark).stop)
            yield

    def count_machines(self) -> int:
        """Return the number of executors."""
        executors = _context()._jsc.sc().statusTracker().getExecutorInfos()
        return max(len(executors) - 1, 1)  # the driver is among them

    def offer(self, request: Request) -> Offer:
        """Return the workers that the task slots have room for, given `request`, or raise TooFewResources."""
        context = _context()
        settings, is_local = context.getConf(), _is_local(context.master)
        if not is_local and settings.get("spark.dynamicAllocation.enabled", "false").lower() == "true":
            raise ValueError("Spark runs no barrier stage with spark.dynamicAllocation.enabled. Set it to false.")
        seconds = self.start_timeout or (0 if is_local else _REGISTER_SECONDS)
        deadline = time.monotonic() + seconds
        while (slots := _count_slots(context)) < (request.count or request.most) and time.monotonic() < deadline:
            time.sleep(0.2)
        cores = max(int(float(settings.get("spark.task.cpus", "1"))), 1)
        what = f"that many tasks of {cores} CPU(s) can run at once on {context.master}"
        if (count := self._fit(request, slots, what, "add executors or cores")) > slots:
            raise self._explain_wait(count, seconds)
        if (request.threads or 1) > cores:
            logger.warning("Each worker runs %d threads, but spark.task.cpus reserves only %d.", request.threads, cores)
        host = settings.get("spark.driver.host")
        addresses = [network.LOOPBACK] * 2 if is_local else [settings.get("spark.driver.bindAddress", host), host]
        return Offer(count, cores, *addresses)

    @contextlib.contextmanager
    def running(self, offer: Offer, task: Task) -> Iterator[EngineFailure]:
        """Run `task` in a barrier stage for each worker of `offer`, and yield a function that reports a failed job."""
        context, group = _context(), f"towerflow-{secrets.token_hex(8)}"
        stage = self._partition_datasets(context, offer.count).barrier()
        run_task = functools.partial(_run_task, task, offer.cores, list(self.datasets))
        job: Future[Any] = Future()

        def run_job() -> None:
            try:
                context.setJobGroup(group, "towerflow", interruptOnCancel=True)
                job.set_result(stage.mapPartitionsWithIndex(run_task).collect())
            except Exception as error:
                job.set_exception(error)

        _pyspark().InheritableThread(run_job, daemon=True).start()
        try:
            deadline = time.monotonic() + (seconds := self.start_timeout or BUSY_SECONDS)
            while not _has_tasks(context, group) and not wait([job], 0.05).done:
                if time.monotonic() > deadline:
                    raise self._explain_wait(offer.count, seconds)
            yield lambda: str(error) if job.done() and (error := job.exception()) else None
            wait([job], 5)
        finally:
            if not wait([job], 1).done:
                context.cancelJobGroup(group)
                wait([job], 5)

    def _partition_datasets(self, context: Any, count: int) -> Any:
        """Return an RDD with a partition for each rank. Input partition p goes to rank p mod `count`."""
        if not self.datasets:
            return context.parallelize([], count)
        labelled = [
            rdd.mapPartitionsWithIndex(functools.partial(_label, name, count)) for name, rdd in self.datasets.items()
        ]
        # A barrier stage takes no union or coalesce among its inputs, unless a shuffle comes between.
        dealt = context.union(labelled).partitionBy(count, int)
        dealt.foreachPartition(lambda _: None)  # however long the input takes to compute, it is not a late start
        return dealt


def _label(name: str, count: int, partition: int, shards: Iterator[Any]) -> Iterator[tuple[int, Any]]:
    return ((partition % count, (name, (partition, number), shard)) for number, shard in enumerate(shards))


def _run_task(task: Task, cores: int, names: list[str], rank: int, items: Iterator[Any]) -> list[Any]:
    def fetch_shards() -> Shards:
        listed = sorted((labelled for _, labelled in items), key=lambda labelled: labelled[:2])
        return {wanted: [shard for name, _, shard in listed if name == wanted] for wanted in names}

    gpus = _pyspark().TaskContext.get().resources().get("gpu")
    task(rank, int(gpus.addresses[0]) if gpus else None, cores, fetch_shards)
    return []


def _pyspark() -> Any:
    return checks.import_extra("pyspark", "pyspark")


def _context() -> Any:
    return _pyspark().SparkContext._active_spark_context


def _start(pyspark: Any) -> Any:
    """Start Spark with spark-submit's settings. If those name no cluster, keep to loopback and to this interpreter."""
    submitted = "PYSPARK_GATEWAY_PORT" in os.environ
    local = {} if submitted else {"PYSPARK_PYTHON": os.environ.get("PYSPARK_PYTHON", sys.executable)}
    with mock.patch.dict(os.environ, local):
        pyspark.SparkContext._ensure_initialized()  # only the JVM knows the settings
        settings = pyspark.SparkConf().setIfMissing("spark.app.name", "towerflow")
        if _is_local(settings.setIfMissing("spark.master", "local[*]").get("spark.master")):
            for key in ("spark.driver.bindAddress", "spark.driver.host"):
                settings.setIfMissing(key, network.LOOPBACK)
            settings.setIfMissing("spark.ui.enabled", "false").setIfMissing("spark.ui.showConsoleProgress", "false")
        return pyspark.SparkContext(conf=settings)


def _is_local(master: str) -> bool:
    return master.startswith("local")


def _count_slots(context: Any) -> int:
    scala = context._jsc.sc()
    return scala.maxNumConcurrentTasks(scala.resourceProfileManager().defaultResourceProfile())


def _has_tasks(context: Any, group: str) -> bool:
    tracker = context.statusTracker()
    jobs = filter(None, map(tracker.getJobInfo, tracker.getJobIdsForGroup(group)))
    return any(stage and stage.numActiveTasks for job in jobs for stage in map(tracker.getStageInfo, job.stageIds))
