"""A user's module, loss and metrics as one ModelDesc, and the callbacks that merge the metrics over all workers."""

import copy
import functools
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from towerflow import checkpoint
from towerflow.callbacks.base import RunContext, RunValues, SavesAttributes
from towerflow.callbacks.inferencers import Inferencer, ScalarStats, TorchMetric, is_stateful_metric
from towerflow.checkpoint import encoding
from towerflow.dataflow.datapoints import count_rows
from towerflow.device.messages import Scalars
from towerflow.model import ModelDesc
from towerflow.utils import checks, logger
from towerflow.utils.means import Means

Metrics = dict[str, Any]  # by name: a function of (prediction, y), or a torchmetrics metric


def _accuracy(prediction: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    """Return which labels are right. Classes lie along axis 1, and lone scores are logits unless all are in 0..1."""
    if prediction.numel() == y.numel() and (prediction.ndim == 1 or prediction.shape[1] == 1):
        are_probabilities = ((prediction >= 0) & (prediction <= 1)).all()
        return (prediction.reshape(y.shape) > 0.5 * are_probabilities) == (y > 0.5)
    chosen = prediction.argmax(1)
    return chosen == (y.argmax(1) if y.shape == prediction.shape else y.reshape(chosen.shape))


_NAMED: dict[str, Callable[..., Any]] = {
    "accuracy": _accuracy,
    "acc": _accuracy,
    "top5accuracy": lambda scores, y: (scores.topk(min(5, scores.shape[1]), 1).indices == y.reshape(-1, 1)).any(1),
    "mae": lambda prediction, y: (prediction - y.reshape(prediction.shape)).abs(),
    "mse": lambda prediction, y: (prediction - y.reshape(prediction.shape)).square(),
}
_TAKEN = ("loss", "train_loss", "prediction", "x", "y", "epoch", "epoch_time", "num_samples", "batch_weight")


def metrics_from(made: Any) -> Metrics:
    """Return the metrics by name from what a creator `made`: one metric, a list of them, or a dict."""
    if isinstance(made, dict):
        named = list(made.items())
    else:
        listed = made if isinstance(made, (list, tuple)) else [] if made is None else [made]
        named = [(m if isinstance(m, str) else getattr(m, "__name__", type(m).__name__).strip("<>"), m) for m in listed]
    if clashes := checks.repeated([*_TAKEN, *(name for name, _ in named)]):
        raise ValueError(f"Two results would be called {clashes[0]!r}. Return the metrics as a dict, by name.")
    return {name: _resolve(metric) for name, metric in named}


def _resolve(metric: Any) -> Any:
    if isinstance(metric, str):
        if metric.lower() not in _NAMED:
            raise ValueError(f"There is no metric {metric!r}. {checks.suggest(metric.lower(), _NAMED)}")
        return _NAMED[metric.lower()]
    if isinstance(metric, type) or not callable(metric):
        raise TypeError(f"A metric is a name, a function of (prediction, y) or a torchmetrics object, not {metric!r}.")
    return metric


def call(net: torch.nn.Module, x: Any) -> Any:
    """Return the output of `net` for `x`, which is one input or a list or tuple of several."""
    return net(*x) if isinstance(x, (list, tuple)) else net(x)


class Learner(ModelDesc):
    """The ModelDesc for a user's module, loss and metrics. `metrics` has a set for training (True) and for eval."""

    def __init__(self, net: torch.nn.Module, loss: Any, make_optimizer: Any, metrics: dict[bool, Metrics]) -> None:
        super().__init__()
        self.net, self.loss = net, loss
        self._make_optimizer = make_optimizer
        self._functions = {
            training: {name: metric for name, metric in own.items() if not is_stateful_metric(metric)}
            for training, own in metrics.items()
        }

    def optimizer(self) -> torch.optim.Optimizer:
        """Return a new optimizer for the parameters of the module and of the loss."""
        return self._make_optimizer(self.parameters())

    def batch_weight(self, x: Any, y: Any) -> float:  # type: ignore[override]
        """Return the number of rows in the first input."""
        return count_rows([x[0] if isinstance(x, (list, tuple)) else x])

    def forward(self, x: Any, y: Any) -> dict[str, Any]:
        """Return the prediction for `x`, and against `y` the loss and each metric that is a function."""
        prediction = call(self.net, x)
        outputs = {"prediction": prediction}
        if self.loss is not None:
            outputs["loss"] = self.loss(prediction, y).mean()
        with torch.no_grad():
            scored = prediction.detach() if isinstance(prediction, torch.Tensor) else prediction
            for name, metric in self._functions[self.training].items():
                outputs[name] = torch.as_tensor(metric(scored, y)).float().mean()
        return outputs


def inferencers(metrics: Metrics, has_loss: bool, prefix: str) -> list[Inferencer]:
    """Return the inferencers that log the row count and `metrics` under `prefix`, and `val_loss` if `has_loss`."""
    functions = [name for name, metric in metrics.items() if not is_stateful_metric(metric)]
    return [
        _CountRows(prefix + "num_samples"),
        ScalarStats(["loss"] * has_loss, "val"),
        ScalarStats(functions, prefix.rstrip("_")),
        *_stateful(metrics, prefix),
    ]


def _stateful(metrics: Metrics, prefix: str = "") -> list[TorchMetric]:
    own = {name: copy.deepcopy(metric) for name, metric in metrics.items() if is_stateful_metric(metric)}
    return [TorchMetric(metric, ["prediction", "y"], prefix + name) for name, metric in own.items()]


class _CountRows(Inferencer):
    """Logs the number of rows that a validation has seen."""

    def __init__(self, name: str) -> None:
        self._name = name

    def _before_inference(self) -> None:
        self._rows = 0.0

    def _get_fetches(self) -> list[str]:
        return ["batch_weight"]

    def _on_fetches(self, results: list[Any]) -> None:
        self._rows += results[0]

    def _after_inference(self) -> Mapping[str, Any]:
        return {self._name: self._rows}


class Fitting(SavesAttributes):
    """Carries the optimizer's state in, logs every `interval` steps, and adds what the trainer does not log itself."""

    _saved = ("rows",)

    def __init__(self, optimizer_state: Any, metrics: Metrics, interval: int, prefix: Path | None) -> None:
        self._optimizer_state, self._interval, self._prefix = optimizer_state, interval, prefix
        self._metrics = _stateful(metrics)

    def _setup_graph(self) -> None:
        self._recent, self._rows, self._recent_rows = Means(), 0.0, 0.0
        self.trainer.scalar_listeners.extend([self._recent.add, self._count])

    def _count(self, towers: list[Scalars]) -> None:
        rows = sum(weight for _, _, weight, _ in towers)
        self._rows, self._recent_rows = self._rows + rows, self._recent_rows + rows

    def _before_train(self) -> None:
        if self._optimizer_state and not self.trainer.resuming:
            self.trainer.load_state_dict({"optimizer": self._optimizer_state})

    def _before_epoch(self) -> None:
        self._recent.take()
        self._rows = self._recent_rows = 0.0
        self._began = self._logged = time.monotonic()
        for metric in self._metrics:
            metric._before_inference()

    def _before_run(self, ctx: RunContext) -> Any:
        return ["prediction", "y"] if self._metrics else None

    def _after_run(self, ctx: RunContext, values: RunValues) -> None:
        for metric in self._metrics if values.results and values.results[1] is not None else ():
            metric._on_fetches(values.results)
        if (self.local_step + 1) % self._interval == 0:
            self.trainer.read_scalars()
            before, self._logged = self._logged, time.monotonic()
            shown = "".join(f", {name} {value:.4g}" for name, value in self._recent.take().items())
            speed, self._recent_rows = self._recent_rows / (self._logged - before), 0.0
            logger.info(
                "Epoch %d, batch %d: %.0f samples a second%s.", self.epoch_num, self.local_step + 1, speed, shown
            )

    def _after_epoch(self) -> None:
        stats = {"num_samples": self._rows, "epoch_time": time.monotonic() - self._began}
        for metric in self._metrics:
            stats.update(metric._after_inference())
        for name, value in stats.items():
            self.trainer.monitors.put_scalar(name, value)
        if self._prefix:
            weights = encoding.plain(self.trainer.model.get_submodule("net").state_dict(), "The model's state")
            path = self._prefix.with_name(f"{self._prefix.name}-{self.epoch_num:04d}.pt")
            path.parent.mkdir(parents=True, exist_ok=True)
            state = checkpoint.of_weights(self.global_step, weights)
            self.trainer.writer.submit(functools.partial(checkpoint.write, state, path))
