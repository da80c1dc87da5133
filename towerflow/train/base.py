"""The bases of all trainers. A trainer holds settings, and forwards the rest to its latest launch."""

import contextlib
import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from towerflow.callbacks.base import Callback, RunContext, layers, needs_towers, note_first_names
from towerflow.callbacks.defaults import DEFAULT_CALLBACKS, DEFAULT_MONITORS
from towerflow.callbacks.inferencers import Inferencer
from towerflow.callbacks.monitors import MonitorBase, Monitors
from towerflow.checkpoint.writer import BackgroundWriter
from towerflow.chief.feed import Feed
from towerflow.chief.hook_list import HookList
from towerflow.chief.signals import StopSignals
from towerflow.cluster import torchrun
from towerflow.cluster.base import Cluster
from towerflow.config import TrainConfig
from towerflow.device.hooks import TowerHook
from towerflow.device.messages import Scalars
from towerflow.model import ModelDesc
from towerflow.placement import Hardware, Placement, as_forced, check_devices, count_towers, forced_devices
from towerflow.predict import Names, Predictor
from towerflow.sessinit import SessionInit
from towerflow.sharded.lending import check_has_weights
from towerflow.strategies.base import Strategy
from towerflow.strategies.synchronous import ParameterServer
from towerflow.train import inference, own_loop
from towerflow.train.callback_runner import CallbackRunner
from towerflow.train.forwarding import forwarded, shown, uncover_forwarded
from towerflow.train.hyperparameters import HyperParameters
from towerflow.train.launch import launch_train_with_config
from towerflow.train.loop import Engine, Loop
from towerflow.train.position import Position
from towerflow.train.session import Session
from towerflow.utils import checks, logger, seeding, torchrun_env
from towerflow.utils.hook_names import check_hooks
from towerflow.utils.means import Means

Listed = Sequence[Any] | None


class Trainer:
    """A loop with callbacks around `run_step`. Subclass it directly only for a step that needs no towers."""

    _hook_names = ("run_step",)
    _latest_loop: Loop | None = None

    global_step: int = forwarded("_latest_loop.position.global_step")
    epoch_num: int = forwarded("_latest_loop.position.epoch_num")
    local_step: int = forwarded("_latest_loop.position.local_step")
    progress: Position = forwarded("_latest_loop.position")
    starting_epoch: int = forwarded("_latest_loop.starting_epoch")
    steps_per_epoch: int = forwarded("_latest_loop.steps_per_epoch")
    max_epoch: int = forwarded("_latest_loop.max_epoch")
    total_steps: int = shown("_latest_loop.total_steps")  # the `global_step` at which the run will end
    resuming: bool = forwarded("_latest_loop.resuming")
    stop_signals: StopSignals = forwarded("_latest_loop.signals")
    monitors: Monitors = forwarded("_latest_loop.monitors")
    callbacks: list[Callback] = forwarded("_latest_loop.callbacks.listed")
    callback_keys: list[str] = forwarded("_latest_loop.callbacks.keys")

    def _new_loop(self, callbacks: Listed, extras: Listed, monitors: Listed, first_epoch: int, engine: Engine) -> Loop:
        uncover_forwarded(type(self))
        note_first_names(self)
        members = list(DEFAULT_MONITORS() if monitors is None else monitors)
        listed = [*(callbacks or ()), *(DEFAULT_CALLBACKS() if extras is None else extras), *members]
        for holder in (self, *(layer for callback in listed for layer in layers(callback))):
            check_hooks(holder)
            note_first_names(holder)
        for misplaced in (callback for callback in callbacks or () if isinstance(callback, MonitorBase)):
            logger.warning("%s gets no stats among the callbacks. List it in monitors.", misplaced)
        runner = CallbackRunner(listed, RunContext(self))  # type: ignore[arg-type]
        self._latest_loop = Loop(self, runner, members, engine, first_epoch)
        return self._latest_loop

    @property
    def train_loop(self) -> Loop:
        """The loop of the latest launch."""
        if self._latest_loop is None:
            raise RuntimeError("This trainer has not been launched. Use it from a callback, during the launch.")
        return self._latest_loop

    def run_step(self) -> None:
        """Do one step's work."""
        raise NotImplementedError

    def train_with_defaults(
        self,
        *,
        callbacks: Listed = None,
        monitors: Listed = None,
        session_creator: None = None,
        session_init: Any = None,
        steps_per_epoch: int,
        starting_epoch: int = 1,
        max_epoch: int = 9999999,
        extra_callbacks: Listed = None,
    ) -> None:
        """Run only the loop, for a subclass whose `run_step` does all the work. `session_init` gets `self.model`."""
        fix = "Subclass SimpleTrainer instead, and call launch_train_with_config(TrainConfig(...), trainer)."
        if session_creator is not None or isinstance(self, TowerTrainer):
            raise TypeError(f"train_with_defaults knows no devices, so it takes no towers or session_creator. {fix}")
        steps_per_epoch = checks.whole_number("steps_per_epoch", steps_per_epoch, minimum=0)
        max_epoch = checks.whole_number("max_epoch", max_epoch, minimum=0)
        with logger.launching(), contextlib.ExitStack() as stack:
            first_epoch = checks.whole_number("starting_epoch", starting_epoch)
            loop = self._new_loop(callbacks, extra_callbacks, monitors, first_epoch, Engine())
            loop.plan(steps_per_epoch, max_epoch)
            for callback in self.callbacks:
                if needs_towers(callback):
                    raise TypeError(f"{callback} needs a trainer with towers. {fix}")
            if not torchrun_env.is_follower():  # under torchrun, every rank runs this loop
                stack.enter_context(loop.folders.claiming([]))
            loop.callbacks.set_up(self.callbacks)
            if session_init:
                session_init.init(self.model)  # type: ignore[attr-defined]
            with loop.signals.handling(), self.looping():
                while self.has_work():
                    self.advance()

    def looping(self, saved: Callable[[], None] | None = None) -> contextlib.AbstractContextManager[None]:
        """Return the context of the steps, which calls the first and the last hooks. `saved` restores a checkpoint."""
        return self.train_loop.running(saved)

    def has_work(self) -> bool:
        """Return whether there is a step or a trigger left."""
        return self.train_loop.has_work()

    def advance(self) -> None:
        """Take one step, with the hooks around it."""
        self.train_loop.advance()

    def stop(self, reason: str = "") -> None:
        """End training normally, once the triggers that are under way have run. Any thread may call it."""
        if self._latest_loop:
            self._latest_loop.stop(reason or "A callback asked for it.")

    def fail(self, message: str) -> bool:
        """End the run with a TowerError, from any thread. Return False if it is too late for that."""
        return self.train_loop.fail(message)

    def broadcast(self) -> None:
        """Carry every change that was made to the model over to all towers, before they next run."""

    def check_in(self) -> None:
        """Raise if the run must end. Call it only where the run could be resumed from."""
        self.train_loop.check_in()

    def warn_once(self, message: str) -> None:
        """Log a warning, unless this launch has logged the same already."""
        self.train_loop.warn_once(message)

    def can_repeat(self, callback: Callback) -> bool:
        """Return whether the callback's hook that is under way may be given up, and begun again after a resume."""
        return self.train_loop.can_repeat(callback)

    def is_still_to_trigger(self, callback: Callback) -> bool:
        """Return whether this epoch's steps are over, and the callback's turn has yet to come."""
        return self.train_loop.is_still_to_trigger(callback)

    def when_resumable(self, action: Callable[[], None]) -> None:
        """Run `action` now or, in the middle of a step, a `before` hook or resuming, as soon as that is over."""
        self.train_loop.callbacks.when_resumable(action)

    def putting_off_saves(self) -> contextlib.AbstractContextManager[None]:
        """Return a context for a state that no run should resume from. Saves wait until it is left."""
        return self.train_loop.callbacks.deferring()


class TowerTrainer(Trainer):
    """The base of the trainers that run towers. `gpus` is the number of towers, or a list of GPU ids with one each.

    `devices` is a count or a list of torch devices, and `threads` is torch's threads for each.
    A step that makes no progress for `timeout` seconds ends the run; None waits for ever.
    With a `cluster`, the run takes place there.
    """

    _latest_session: Session | None = None
    session_class: Callable[..., Session] = Session  # `towerflow replay` has its own

    config: TrainConfig = forwarded("_latest_session.config")
    model: ModelDesc = forwarded("_latest_session.model")
    seed: int = forwarded("_latest_session.seed")
    placement: Placement = forwarded("_latest_session.placement")
    feed: Feed = forwarded("_latest_session.feed")
    writer: BackgroundWriter = forwarded("_latest_session.writer")
    hyperparameters: HyperParameters = forwarded("_latest_session.hyperparameters")
    optimizer: Any = forwarded("_latest_session.pool.worker.store.built")  # what the model's `optimizer()` returned
    channels_last: bool | None = forwarded("_latest_session.chief.shortcuts.channels_last")  # None until the first step
    minimize_calls: int = forwarded("_latest_session.chief.requests")
    fixed_steps: int | None = forwarded("_latest_session.fixed_steps")
    means: Means = forwarded("_latest_session.chief.scalars.means")
    scalar_listeners: list[Callable[[list[Scalars]], None]] = forwarded("_latest_session.chief.scalars.listeners")

    def __init__(
        self,
        gpus: int | Sequence[int],
        *,
        devices: Any = None,
        threads: int | None = None,
        timeout: float | None = 1800,
        cluster: Cluster | None = None,
    ) -> None:
        self.towers, self._gpu_ids = count_towers(gpus)
        self._devices = check_devices(devices)
        self.threads = None if threads is None else checks.whole_number("threads", threads)
        self.timeout = None if timeout is None else checks.positive_number("timeout", timeout)
        checks.instance("cluster", cluster, Cluster | None, "RayCluster(...) or SparkCluster(...)")
        self.cluster = cluster
        self._hook_list = HookList()

    def make_strategy(self) -> Strategy:
        """Return a new strategy for a launch. It says how the towers' work is combined."""
        raise NotImplementedError(f"{type(self).__name__} must define make_strategy, or subclass another trainer.")

    def new_session(self, config: TrainConfig, own_loop: bool = False) -> Session:
        """Check the config, and return the session of a new launch, which has yet to be opened."""
        config.check()
        if config.source is None and config.steps_per_epoch != 0 and not own_loop:
            raise ValueError("The config has no data. Pass dataflow=..., or steps_per_epoch=0 to only validate.")
        checks.instance("What make_strategy returns", strategy := self.make_strategy(), Strategy, "a subclass")
        check_hooks(strategy)
        hardware = as_forced(Hardware(self.towers, self._gpu_ids, self._devices, self.threads))
        if not config.trains and not strategy.is_sharded:  # nothing is combined, so the devices can share the weights
            strategy = ParameterServer(self.towers, only_if_shared=True)
        self._latest_session = self.session_class(self, config, strategy, hardware, self._hook_list, self._new_loop)
        return self._latest_session

    @contextlib.contextmanager
    def launched(self, config: TrainConfig, own_loop: bool = False) -> Iterator[None]:
        """Launch in this process. Inside the block, call `advance` for as long as the trainer `has_work`."""
        with logger.launching():
            earlier, session = self._latest_session, self.new_session(config, own_loop)
            with torchrun.joined(self._devices, self.timeout) as world, session.open(world, own_loop=own_loop):
                if earlier:
                    session.inherit(earlier)
                del earlier  # and with it an optimizer's state
                yield

    @property
    def train_session(self) -> Session:
        """The latest launch, from the time that its devices have started."""
        if self._latest_session is None or not self._latest_session.has_devices:
            raise RuntimeError("The trainer has no model yet. Use it from a callback's _setup_graph or a later hook.")
        return self._latest_session

    def start(self, config: TrainConfig) -> contextlib.AbstractContextManager[own_loop.Run]:
        """Launch for a loop of your own: `with trainer.start(config) as run: run.step(datapoint)`."""
        checks.instance("config", config, TrainConfig, "TrainConfig(...)")
        if self.cluster and not forced_devices():
            raise ValueError("Your loop runs here, a cluster's chief elsewhere. Use torchrun, or override run_step.")
        return own_loop.start(config, self)

    def evaluate(
        self,
        model: torch.nn.Module,
        data: Any,
        inferencers: Inferencer | Sequence[Inferencer],
        *,
        precision: str = "fp32",
        cast_inputs: bool = True,
        session_init: SessionInit | None = None,
    ) -> dict[str, float]:
        """Run the batches of `data` through the model in eval mode, on all devices, and return the inferencers' stats.

        The model needs no optimizer, and may be a plain module. The keywords are those of `TrainConfig`.
        """
        config = inference.config_to_evaluate(
            model, data, inferencers, precision=precision, cast_inputs=cast_inputs, session_init=session_init
        )
        monitors = self._infer(config).loop.monitors
        return {name: monitors.get_latest(name) for name in monitors.state_dict()}

    def predict(
        self,
        model: torch.nn.Module,
        data: Any,
        names: str | Sequence[str],
        *,
        precision: str = "fp32",
        cast_inputs: bool = True,
        session_init: SessionInit | None = None,
    ) -> dict[str, np.ndarray]:
        """Run `data` as `evaluate` does, and return each named output or input as an array of all rows, in order."""
        config = inference.config_to_predict(
            model, data, names, precision=precision, cast_inputs=cast_inputs, session_init=session_init
        )
        return self._infer(config).predictions

    def _infer(self, config: TrainConfig) -> Session:
        """Launch a copy of this trainer, which thus goes on showing the run that it has trained."""
        if self._latest_session and self._latest_session.has_devices and self._latest_session.pool.is_live:
            raise RuntimeError(
                "evaluate and predict start the devices themselves, so they cannot be called during a launch. "
                "In a callback, use DataParallelInferenceRunner or trainer.get_predictor."
            )
        other = copy.copy(self)
        for name in ("_latest_session", "_latest_loop"):
            vars(other).pop(name, None)
        other._hook_list = HookList()
        with seeding.preserved_globals(), inference.keeping_gradients(config.model):
            launch_train_with_config(config, other)
        assert other._latest_session is not None
        return other._latest_session

    def run_step(self) -> None:
        """Take one step. Override it to call `minimize` several times, as for a GAN."""
        self.minimize()

    def minimize(self, loss: str = "loss", optimizer: str | None = None) -> None:
        """Make one update on all towers, with new data: the gradient of the output `loss`, applied by `optimizer`.

        `optimizer` names one of a dict of them. Without it, all of them step on that one gradient.
        """
        self.train_session.minimize(loss, optimizer)

    def broadcast(self) -> None:
        self.train_session.chief.mark_model_changed()

    def add_hook(self, hook: TowerHook) -> None:
        """Run `hook` on every tower, from the next step on."""
        self._hook_list.add(hook)

    def remove_hook(self, hook: TowerHook) -> None:
        """Stop running a hook that was added."""
        self._hook_list.remove(hook)

    def read_scalars(self) -> None:
        """Bring `means` up to date, which on a GPU makes the host wait."""
        self.train_session.chief.scalars.read()

    def log_means(self, means: Means) -> None:
        """Put the means among the stats, with the learning rate, and reset them."""
        self.train_session.chief.scalars.log_means(means, with_rate=bool(self.steps_per_epoch))

    def get_stats(self) -> dict[str, Any]:
        """Return times, traffic, memory and gradient norms since the first step, for the run and for each device."""
        if self._latest_session is None or (stats := self._latest_session.get_stats()) is None:
            raise RuntimeError("There are no stats: this trainer has not run, or its run failed.")
        return stats

    def add_time(self, name: str, seconds: float) -> None:
        """Add a timing of your own to the stats."""
        if self._latest_session is None:
            raise RuntimeError("There are no stats to add to, as this trainer has not been launched.")
        self._latest_session.stats.add_time(name, seconds)

    def get_predictor(self, input_names: Names, output_names: Names, device: int = 0) -> Predictor:
        """Return the live model in eval mode, for any thread. `device` counts among the trainer's; -1 is the CPU."""
        return self.train_session.chief.predictors.make(input_names, output_names, device)

    @contextlib.contextmanager
    def whole_model(self) -> Iterator[ModelDesc]:
        """Yield the model with whole, ordinary weights, also under the sharded trainer. Changes reach every device."""
        session = self.train_session
        if not session.pool.is_live:
            check_has_weights(self.model)
            yield self.model
            return
        with self.putting_off_saves(), session.strategy.whole_model():
            yield self.model
            self.broadcast()

    def state_dict(self) -> dict[str, Any]:
        """Return a copy of the weights and of the optimizer's whole state, on the CPU."""
        if self._latest_session is None or (state := self._latest_session.state_dict()) is None:
            raise RuntimeError("This trainer has trained nothing. A finished run's state is in its checkpoint.")
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Replace the weights, the optimizer's state, or both, on every device."""
        if not state.keys() & {"model", "optimizer"}:
            raise ValueError("Expected a dict with 'model' or 'optimizer', as trainer.state_dict() returns.")
        self.train_session.load_state_dict(state)

    def checkpoint(self) -> dict[str, Any]:
        """Return a copy of everything that resuming from this point needs, and whatever a subclass's state adds."""
        own = {} if type(self).state_dict is TowerTrainer.state_dict else self.state_dict()
        return self.train_session.checkpoint() | own
