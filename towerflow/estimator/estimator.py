"""The Estimator. Each `fit` and `evaluate` is one launch, with a tower for each worker."""

import contextlib
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from towerflow import checkpoint
from towerflow.callbacks import Callback, InferenceRunner, ModelSaver
from towerflow.checkpoint import encoding
from towerflow.cluster import RayCluster, SparkCluster
from towerflow.cluster.base import Cluster
from towerflow.config import TrainConfig
from towerflow.estimator import prediction, settings
from towerflow.estimator.data import Columns, Source, engine_of
from towerflow.estimator.learner import Fitting, Learner, inferencers, metrics_from
from towerflow.folders import files, transfers
from towerflow.sessinit import read_weights
from towerflow.strategies.synchronous import ParameterServer
from towerflow.torch_utils.model_tensors import deep_copy
from towerflow.train import SyncMultiGPUTrainer, SyncMultiGPUTrainerReplicated, TowerTrainer, launch_train_with_config
from towerflow.utils import checks, logger, seeding

Creator = Callable[[dict[str, Any]], Any]
Names = str | Sequence[str] | None
_BACKENDS: dict[str, Any] = {"local": lambda: None, "ray": RayCluster, "spark": SparkCluster}


class _WithServers(TowerTrainer):
    """A parameter-server trainer in which only the first `servers` workers own parameters."""

    def __init__(self, workers: int, servers: int, **keywords: Any) -> None:
        super().__init__(workers, **keywords)
        self._servers = servers

    def make_strategy(self) -> ParameterServer:
        """Return the parameter-server strategy with this many servers."""
        return ParameterServer(self._servers)


class Estimator:
    """Trains, evaluates and runs the model that its creators build, once, from the config. See docs/estimator.md."""

    def __init__(
        self,
        config: Mapping[str, Any],
        model_creator: Creator,
        loss_creator: Creator | torch.nn.Module | None = None,
        eval_metrics_creator: Creator | None = None,
        validation_metrics_creator: Creator | None = None,
        num_workers: int | None = None,
        num_servers: int | None = None,
        runner_cores: int | None = None,
        backend: str | Cluster = "local",
        *,
        seed: int | None = None,
        init: Any = None,
        log_interval: int | None = None,
    ) -> None:
        checks.instance("config", config, Mapping, "create_config(...)")
        given = {"seed": seed, "init": init, "log_interval": log_interval}
        self.config = {"log_interval": 10, **config, **{key: v for key, v in given.items() if v is not None}}
        checks.whole_number("log_interval", self.config["log_interval"])
        self.num_servers = None if num_servers is None else checks.whole_number("num_servers", num_servers, minimum=0)
        self.runner_cores = None if runner_cores is None else checks.whole_number("runner_cores", runner_cores)
        self.num_workers = None if num_workers is None else checks.whole_number("num_workers", num_workers)
        self._build(model_creator, loss_creator, eval_metrics_creator, validation_metrics_creator)
        self._epochs, self._steps, self._optimizer_state = 0, 0, None
        if not isinstance(backend, Cluster):
            checks.one_of("backend", backend, _BACKENDS)
        self._cluster = backend if isinstance(backend, Cluster) else _BACKENDS[backend]()
        self._session = contextlib.ExitStack()
        if self._cluster:
            self._session.enter_context(self._cluster.session())
            self.num_workers = self.num_workers or self._cluster.num_workers or self._cluster.count_machines()
        self.num_workers = self.num_workers or 1

    def _build(self, model_creator: Creator, loss_creator: Any, for_training: Any, for_validation: Any) -> None:
        def create(name: str, creator: Any) -> Any:
            if isinstance(creator, torch.nn.Module):
                raise TypeError(f"{name} must be a function of the config, such as lambda config: ...")
            return None if creator is None else checks.function(name, creator)(self.config)

        seed = self.config.get("seed")
        self._seed = int(torch.randint(2**31, ())) if seed is None else checks.whole_number("seed", seed, minimum=0)
        with contextlib.nullcontext() if seed is None else seeding.preserved_globals():
            if seed is not None:
                seeding.seed_globals(self._seed << 32 | self._seed)
                torch.default_generator.manual_seed(self._seed)
            net = create("model_creator", checks.function("model_creator", model_creator))
            if not isinstance(net, torch.nn.Module):
                raise TypeError(f"model_creator must return a torch.nn.Module, not {net!r:.60}.")
            settings.initialise(net, self.config.get("init"))
            loss = loss_creator if isinstance(loss_creator, torch.nn.Module) else create("loss_creator", loss_creator)
        if loss_creator is not None and (isinstance(loss, type) or not callable(loss)):
            raise TypeError(f"loss_creator must return a function of (prediction, y), not {loss!r:.60}.")
        self._metrics = {
            True: metrics_from(create("eval_metrics_creator", for_training)),
            False: metrics_from(create("validation_metrics_creator", for_validation)),
        }
        if for_validation is None:
            self._metrics[False] = self._metrics[True]
        self._learner = Learner(net, loss, settings.optimizer_of(self.config), self._metrics)

    def fit(
        self,
        data: Any,
        epochs: int = 1,
        batch_size: int = 32,
        validation_data: Any = None,
        train_resize_batch_num: int | None = None,
        *,
        feature_cols: Names = None,
        label_cols: Names = None,
        callbacks: Sequence[Callback] = (),
    ) -> list[dict[str, Any]]:
        """Train `epochs` more on `data`, with `batch_size` rows for each worker. Return each epoch's stats."""
        if self._learner.loss is None:
            raise ValueError("Training needs a loss. Give the Estimator a loss_creator.")
        if train_resize_batch_num is not None:
            checks.whole_number("train_resize_batch_num", train_resize_batch_num)
        config = self._config_for(batch_size, train_resize_batch_num)
        sources = [Source("data", data, Columns.of(data, feature_cols, label_cols), config, shuffle=True)]
        prefix = self.config.get("model")
        prefix = files.local_path(prefix) if isinstance(prefix, (str, os.PathLike)) else None
        own: list[Callback] = [Fitting(self._optimizer_state, self._metrics[True], config["log_interval"], prefix)]
        if validation_data is not None:
            columns = Columns.of(validation_data, feature_cols, label_cols)
            sources.append(Source("validation_data", validation_data, columns, config, shuffle=False))
            own.append(InferenceRunner(sources[1].as_input(), inferencers(self._metrics[False], True, "val_")))
        if self._cluster and self._cluster.max_restarts and logger.get_logger_dir():
            own.append(ModelSaver(max_to_keep=1))
        first, last = self._epochs + 1, self._epochs + checks.whole_number("epochs", epochs)
        trainer = self._launch(
            sources, data=sources[0].as_input(), callbacks=[*own, *callbacks], starting_epoch=first, max_epoch=last
        )
        results = _by_epoch(trainer, first)
        self._epochs, self._steps = self._epochs + len(results), self._steps + trainer.global_step
        self._optimizer_state = trainer.state_dict()["optimizer"]
        return results

    def evaluate(
        self, data: Any, batch_size: int = 32, *, feature_cols: Names = None, label_cols: Names = None
    ) -> dict[str, Any]:
        """Return `val_loss`, the validation metrics and `num_samples`, over every row of `data` once."""
        columns = Columns.of(data, feature_cols, label_cols)
        source = Source("data", data, columns, self._config_for(batch_size), shuffle=False)
        runner = InferenceRunner(
            source.as_input(), inferencers(self._metrics[False], self._learner.loss is not None, "")
        )
        trainer = self._launch([source], callbacks=[runner], steps_per_epoch=0, max_epoch=1, monitors=[])
        return _as_results({name: trainer.monitors.get_latest(name) for name in trainer.monitors.state_dict()})

    def predict(self, data: Any, batch_size: int = 32, *, feature_cols: Names = None) -> Any:
        """Return an array of predictions in the order of `data`, or its shards or table with "prediction" added."""
        columns = Columns.of(data, feature_cols, None, labelled=False)
        return prediction.predict(self._learner.net, data, columns, self._config_for(batch_size))

    def _config_for(self, batch_size: int, resized: int | None = None) -> dict[str, Any]:
        batch_size = checks.whole_number("batch_size", batch_size)
        return {**self.config, "batch_size": batch_size, "train_resize_batch_num": resized}

    def _launch(self, sources: list[Source], **fields: Any) -> TowerTrainer:
        cluster = self._cluster
        for engine in filter(None, (engine_of(source.data) for source in sources)):
            if not cluster or cluster.name.lower() != engine:
                raise ValueError(f"This data stays in {engine.title()}, so the Estimator needs backend={engine!r}.")
        if cluster:
            cluster = cluster.with_datasets({source.name: source.held for source in sources if engine_of(source.data)})
        assert self.num_workers is not None
        keywords = {"devices": self.num_workers if cluster else None, "threads": self.runner_cores, "cluster": cluster}
        trainer: TowerTrainer
        if self.num_servers:
            trainer = _WithServers(self.num_workers, self.num_servers, **keywords)
        else:
            kind: Any = SyncMultiGPUTrainer if self.num_servers is None else SyncMultiGPUTrainerReplicated
            trainer = kind(self.num_workers, **keywords)
        # On a copy, so that a launch that fails leaves the weights and the optimizer's state in agreement.
        learner, seed = deep_copy(self._learner), seeding.derive(self._seed, self._epochs) >> 33
        launch_train_with_config(TrainConfig(model=learner, seed=seed, extra_callbacks=[], **fields), trainer)
        self._learner = learner
        return trainer

    def get_model(self) -> torch.nn.Module:
        """Return a copy of the module that `model_creator` made, with the current weights, in eval mode."""
        return deep_copy(self._learner.net).eval()

    def save(self, path: str | os.PathLike[str]) -> str:
        """Write the weights, the optimizer's state and the epoch count to `path`, and return it. SmartInit reads it."""
        state = checkpoint.of_weights(self._steps, self._learner.net.state_dict())
        loss = self._learner.loss.state_dict() if isinstance(self._learner.loss, torch.nn.Module) else {}
        state |= {"optimizer": self._optimizer_state, "epoch": self._epochs, "loss": loss}
        with transfers.delivering(path) as file:
            file.parent.mkdir(parents=True, exist_ok=True)
            checkpoint.write(encoding.plain(state, "The Estimator's state"), file)
        return files.url_or_path(path) if files.is_url(path) else str(file.absolute())

    def load(self, path: str | os.PathLike[str]) -> None:
        """Load what `save` wrote to `path`. With any other file of weights, the optimizer starts afresh."""
        file = transfers.fetched(path)
        weights, learner = read_weights(file), deep_copy(self._learner)
        state: dict[str, Any] = {"global_step": 0, "epoch": 0, "optimizer": None, "loss": {}}
        with contextlib.suppress(OSError, checkpoint.DamagedCheckpoint):
            if "epoch" in (saved := checkpoint.read(file)):
                state = saved
        try:
            learner.net.load_state_dict({name: torch.as_tensor(value) for name, value in weights.items()})
            if state["loss"]:
                learner.loss.load_state_dict(state["loss"])
        except RuntimeError as error:
            raise ValueError(
                f"{files.redact(str(path))} does not fit this model, so nothing was loaded. {error}"
            ) from None
        self._learner, self._optimizer_state = learner, state["optimizer"]
        self._steps, self._epochs = state["global_step"], state["epoch"]

    def shutdown(self) -> None:
        """End the Ray or Spark session, if the Estimator started it. Workers live only during a call."""
        self._session.close()


def _by_epoch(trainer: TowerTrainer, first: int) -> list[dict[str, Any]]:
    ends = [step for step, _ in trainer.monitors.get_history("epoch_time")]
    stats = {name: dict(trainer.monitors.get_history(name)) for name in trainer.monitors.state_dict()}
    stats["train_loss"] = stats.pop("loss", {})
    return [
        {"epoch": epoch, **_as_results({name: by_step[end] for name, by_step in stats.items() if end in by_step})}
        for epoch, end in enumerate(ends, first)
    ]


def _as_results(stats: dict[str, float]) -> dict[str, Any]:
    return {name: round(value) if name.endswith("num_samples") else value for name, value in stats.items()}
