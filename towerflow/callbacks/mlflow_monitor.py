"""Sending stats to MLflow."""

import os
import re
from collections.abc import Mapping
from typing import Any

from towerflow.callbacks.tracking import Outcome, Stat, TrackingMonitor
from towerflow.utils import checks, logger

# MLflow chooses a run's id, and may be out of reach until after a checkpoint. So a run is found by a tag.
_KEY_TAG = "towerflow.run"


def _mlflow() -> Any:
    return checks.import_extra("mlflow", "mlflow-skinny sqlalchemy alembic")


class MLflowMonitor(TrackingMonitor):
    """Sends scalars and images to a run in an MLflow experiment. A resumed run continues the same one.

    The end of training waits at most `timeout` seconds for the server.
    """

    _import_client = staticmethod(_mlflow)

    def __init__(
        self,
        experiment: str,
        run_name: str | None = None,
        *,
        tracking_uri: str | os.PathLike[str] | None = None,
        params: Mapping[str, Any] | None = None,
        tags: Mapping[str, Any] | None = None,
        timeout: float = 30,
    ) -> None:
        super().__init__(timeout)
        if not isinstance(experiment, str) or not experiment:
            raise ValueError(f"experiment must be a name, not {experiment!r}.")
        mlflow = _mlflow()
        if tracking_uri is None and mlflow.is_tracking_uri_set():
            tracking_uri = mlflow.get_tracking_uri()  # a cluster's chief would not know of it
        self._experiment, self._run_name = experiment, run_name
        self._uri = None if tracking_uri is None else os.fspath(tracking_uri)
        self._params, self._tags = _as_text("params", params), _as_text("tags", tags)

    def _open(self, key: str, name: str) -> "_Run":
        mlflow = _mlflow()
        client = mlflow.MlflowClient(self._uri)
        known = client.get_experiment_by_name(self._experiment)
        experiment = known.experiment_id if known else client.create_experiment(self._experiment)
        if found := client.search_runs([experiment], f"tags.`{_KEY_TAG}` = '{key}'"):
            run = found[0]
            client.update_run(run.info.run_id, status="RUNNING", name=self._run_name)
        else:  # always with a name, as MLflow would draw one from the generator that the towers use
            run = client.create_run(experiment, tags={_KEY_TAG: key}, run_name=self._run_name or name)
        stored = run.data.params
        if changed := [name for name, value in self._params.items() if stored.get(name, value) != value]:
            logger.warning("MLflow cannot change a run's params, so it keeps the old %s.", checks.abridge(changed))
        params = [mlflow.entities.Param(name, value) for name, value in self._params.items() if name not in stored]
        tags = [mlflow.entities.RunTag(name, value) for name, value in self._tags.items()]
        client.log_batch(run.info.run_id, params=params, tags=tags, synchronous=True)
        return _Run(client, run.info.run_id)


class _Run:
    """A TrackedRun in MLflow."""

    def __init__(self, client: Any, run_id: str) -> None:
        self._client, self._id = client, run_id

    def add_scalars(self, stats: list[Stat]) -> None:
        """Log `stats` as one batch of metrics."""
        metric = _mlflow().entities.Metric
        metrics = [metric(_allowed(stat.name), stat.value, int(stat.time * 1000), stat.step) for stat in stats]
        self._client.log_batch(self._id, metrics, synchronous=True)

    def add_image(self, stat: Stat) -> None:
        """Log the image in `stat`."""
        self._client.log_image(self._id, stat.value, key=_allowed(stat.name), step=stat.step, synchronous=True)

    def end(self, outcome: Outcome) -> None:
        """Give the run the status `outcome`."""
        self._client.set_terminated(self._id, outcome.upper())


def _allowed(name: str) -> str:
    """Return a name that MLflow takes. It refuses a whole batch for one that is long or no plain relative path."""
    parts = re.sub(r"[^\w./ -]", "_", name[:249]).split("/")
    return "/".join(re.sub(r"^\.+|^$", "_", part) for part in parts)[:250].rstrip("/")


def _as_text(argument: str, values: Mapping[str, Any] | None) -> dict[str, str]:
    if values is not None and not isinstance(values, Mapping):
        raise TypeError(f"{argument} must be a dict, not {values!r:.60}. For a namespace of flags, use vars(flags).")
    return {_allowed(str(name)): str(value) for name, value in (values or {}).items()}
