"""One launch of a config on towers. The session owns all that the launch acquires, and gives it back at the end."""

import copy
import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from towerflow.callbacks.actions import runs_users_code
from towerflow.callbacks.base import innermost, may_change_model_at_start
from towerflow.callbacks.saver import savers_among
from towerflow.checkpoint import encoding
from towerflow.checkpoint.writer import BackgroundWriter
from towerflow.chief.bad_steps import BadSteps
from towerflow.chief.chief import Chief
from towerflow.chief.hook_list import HookList
from towerflow.chief.scalars import ScalarLog
from towerflow.chief.shortcuts import Shortcuts
from towerflow.chief.tower_states import TowerStates
from towerflow.cluster.pool import WorkerPool
from towerflow.cluster.remote_workers import World
from towerflow.cluster.supervisor import Supervisor
from towerflow.config import TrainConfig, last_epoch_of
from towerflow.dataflow.input_source import PerTowerInput
from towerflow.device import outputs
from towerflow.device.messages import Pending, StepRequest
from towerflow.meter import Meter
from towerflow.placement import Hardware
from towerflow.predict import LivePredictors
from towerflow.processes import memory_advice
from towerflow.sharded import lending
from towerflow.strategies.base import Strategy
from towerflow.torch_utils import model_tensors
from towerflow.train import differences, memory_plan, preparation
from towerflow.train.components import Generators, ModelChanged, ModelState, OptimizerState, Schedulers
from towerflow.train.hyperparameters import HyperParameters
from towerflow.train.loop import Engine, Loop
from towerflow.train.modes import start_training
from towerflow.train.resume import RunDescription, SavedRun, show_finished
from towerflow.train.snapshots import Snapshots
from towerflow.train.starting_weights import StartingWeights
from towerflow.train.state import RunState
from towerflow.train.stats import RunStats
from towerflow.utils import linux, logger, notices, seeding
from towerflow.utils.invocation import Invocation

if TYPE_CHECKING:
    from towerflow.train.base import TowerTrainer

_READ_SCALARS_EVERY = 100  # requests, as each reading takes a message from every worker, and waits for a GPU


class Session(Engine):
    """One launch. `open` acquires all that it needs, and gives it back however the block is left."""

    seed: int

    def __init__(
        self,
        trainer: "TowerTrainer",
        config: TrainConfig,
        strategy: Strategy,
        hardware: Hardware,
        tower_hooks: HookList,
        make_loop: Callable[..., Loop],
    ) -> None:
        self.config, self.model, self.strategy, self.hardware = config, config.model, strategy, hardware
        self._trainer = trainer  # the session calls its public methods, as a subclass may override them
        self._tower_hooks = tower_hooks
        loop = self.loop = make_loop(
            config.callbacks, config.extra_callbacks, config.monitors, config.starting_epoch, self
        )
        loop.max_epoch, loop.max_steps, loop.announces = last_epoch_of(config), config.max_steps, config.trains
        self.invocation = Invocation.of_new_launch() if config.trains else None
        self.predictions: Any = None  # what `trainer.predict` returns
        self._savers = savers_among(self.loop.callbacks.listed)
        self.writer, self.stats = BackgroundWriter(), RunStats()
        self.has_devices = False  # whether they were started, which they are not for a run that had finished already
        self.state_from_cluster: dict[str, Any] | None = None

    @contextmanager
    def open(self, world: World | None, restarted: bool = False, own_loop: bool = False) -> Iterator[None]:
        """Start or resume the run. `world` has the processes that a cluster started, which may have `restarted` it."""
        config, loop, resumes = self.config, self.loop, restarted or self.config.resumes
        with loop.signals.handling(), seeding.owning_globals(), memory_advice.for_one_launch(), ExitStack() as stack:
            folders = stack.enter_context(preparation.claiming_folders(loop, config, resumes))
            saved = self.find_checkpoint(folders, resumes, own_loop)
            self._plan(world, saved, own_loop, stack)
            if saved:
                saved.check_before_devices(self._identity(), self.model, self.strategy)
            start = StartingWeights(config, saved, self.seed, self._savers, self.strategy.is_sharded, self.placement)
            if saved and saved.is_finished(loop.max_epoch, loop.max_steps):
                start.load_finished(saved)
                show_finished(saved, loop)
                self.stats.keep([Meter().read() for _ in self.placement.devices])
                yield
                return
            preparation.log_plan(config, self.placement, self.seed, self.fixed_steps)
            with start.filling():
                self._start_devices(world, saved, own_loop, stack)
            self._register_state(start, resuming=saved is not None)
            self._set_up_callbacks()
            start.load()
            if saved:
                self._begin_resuming(saved)
            if start.meta:
                self.model_state.extras.note_finite()
            with self._trainer.looping(functools.partial(self._restore, saved) if saved else None):
                if saved:
                    saved.release()
                yield
            self._wind_down()

    def find_checkpoint(self, folders: list[Path], resumes: bool, own_loop: bool) -> SavedRun | None:
        """Return the checkpoint to continue from, if any."""
        return SavedRun.find(folders, self._savers) if resumes else None

    def earlier_choices(self, saved: SavedRun | None) -> dict[str, Any] | None:
        """Return the choices of shortcuts that the run has made already, if any."""
        return saved.run if saved else None

    def _plan(self, world: World | None, saved: SavedRun | None, own_loop: bool, stack: ExitStack) -> None:
        config, strategy = self.config, self.strategy
        self.seed, threads = (saved.run["seed"], saved.run["threads"]) if saved else (config.seed, None)
        self.placement = preparation.choose_placement(self.hardware, strategy, world, threads)
        preparation.check_model(self.model, strategy)
        own_steps = own_loop or not type(self._trainer).__module__.startswith("towerflow.")
        self.feed = preparation.make_feed(
            config, self.placement, strategy, self.seed, self.loop.callbacks.listed, own_steps
        )
        stack.callback(self.feed.close)
        self.fixed_steps = config.steps_per_epoch
        if self.fixed_steps is None and not isinstance(config.source, PerTowerInput):  # whose devices count it later
            self.fixed_steps = preparation.steps_in_epoch(self.feed, config)
        self.loop.plan(self.fixed_steps or 0)
        if self.feed.cannot_rewind and self._savers and not saved:
            logger.info("The dataflow cannot be rewound, so a resumed run will get other data.")

    def _identity(self) -> dict[str, Any]:
        return {"tower count": self.hardware.towers, **self.feed.describe(), "steps_per_epoch": self.fixed_steps}

    def _start_devices(self, world: World | None, saved: SavedRun | None, own_loop: bool, stack: ExitStack) -> None:
        config, placement, strategy, loop = self.config, self.placement, self.strategy, self.loop
        settings = preparation.device_settings(config, placement, strategy, self.seed, own_loop)
        signals, timeout = loop.signals, self._trainer.timeout
        supervisor = Supervisor(placement, world, timeout, signals.note, signals.leave_wait_if_stopped)
        pool = self.pool = WorkerPool(placement, supervisor)
        stack.enter_context(notices.for_one_run())
        stack.enter_context(self._tower_hooks.for_one_launch())
        stack.enter_context(strategy.borrowing(self.model, placement))
        stack.enter_context(pool.running(self.model, strategy, settings))
        put_scalar = loop.monitors.put_scalar
        bad_steps = BadSteps(pool, self.invocation, self.feed.reuses_arrays or own_loop)
        come_late = not placement.on_cpus and not strategy.is_asynchronous
        scalars = ScalarLog(pool, bad_steps, put_scalar, come_late, may_run_on=strategy.can_run_on and not own_loop)
        shortcuts = Shortcuts(pool, config.channels_last, self.earlier_choices(saved))
        changing = pool.worker.runner.tower_state.changing
        predictors = LivePredictors(self.model, placement.devices_here, config.precision, config.cast_inputs, changing)
        states = stack.enter_context(closing(TowerStates(pool, strategy.is_asynchronous, self.feed.describe)))
        parts = scalars, bad_steps, shortcuts, states, predictors
        self.chief = Chief(pool, self.feed, *parts, signals, put_scalar, loop.warn_once)
        self.hyperparameters = HyperParameters(pool.worker, [] if self.feed.flow is None else [self.feed.flow])
        self.description = RunDescription(self._identity, config, strategy, self.chief)
        self.has_devices = True
        pool.connect(strategy.choose_comm(pool.worker))
        states.connect()
        self.feed.install(pool)
        if self.fixed_steps is None:
            loop.plan(preparation.steps_in_epoch(self.feed, config))
        stack.enter_context(shortcuts.running())
        pool.run(strategy.open_on_device, pool.worker)
        stack.callback(strategy.close)
        strategy.open_in_chief(self.chief)
        if config.trains:
            memory_plan.announce(pool, strategy)
            start_training(self.model, (pool.worker.runner.parameters[n] for n in pool.worker.store.trained()))

    def _register_state(self, start: StartingWeights, resuming: bool) -> None:
        """Name each component and its place in a checkpoint. Callbacks come before the model, which they may change."""
        state = self._state = RunState()
        callbacks, device = self.loop.callbacks.by_key, self.placement.devices[0]
        self.model_state = ModelState(self.pool.worker.runner, resuming)
        self.chief.bad_steps.finite_at_launch = self.model_state.extras.finite_at_launch
        self.snapshots = Snapshots(self.model, self.model_state, start, self.strategy.shard_saver, self.invocation)
        self._optimizer_state = OptimizerState(self.chief, self._trainer.load_state_dict)
        state.register(self.loop)
        for component in (self.description, self.chief, self.chief.scalars, self.hyperparameters):
            state.register(component, "run")
        state.register(self.loop.monitors, "run", "history")
        state.register(self.chief.bad_steps, "run", "skipped_steps")
        for key, callback in callbacks.items():
            state.register(callback, "callbacks", key)
        holders = {"model": self.model, **{key: innermost(callback) for key, callback in callbacks.items()}}
        state.register(Schedulers(holders), "run", "schedulers")
        state.register(self.model_state)
        state.register(self.chief.tower_states, "run", "tower_states")
        state.register(self._optimizer_state)
        state.register(self.strategy, "trainer", self.strategy.name)
        state.register(Generators(device), "run")
        state.register(self.feed, "data", restore=False)  # `_begin_resuming` loads it, as a hook may already read

    def _set_up_callbacks(self) -> None:
        callbacks = self.loop.callbacks
        users = [key for key, callback in callbacks.by_key.items() if runs_users_code(callback)]
        callbacks.clock.wrap(users, self.chief.shortcuts.hidden)
        self.pool.worker.runner.seed("set-up")
        callbacks.set_up(callbacks.listed)
        for holder in self.hyperparameters.holders:
            self.hyperparameters.check_reachable(holder)

    @linux.mapping_large_blocks()
    def _begin_resuming(self, saved: SavedRun) -> None:
        """Load what `before_train` should already see. The weights' names are checked later, by `_restore`."""
        saved.check_optimizer(now := self.description.state_dict())
        differences.warn_of_settings(saved.run, now, self.config.seed)
        differences.warn_of_callbacks(saved.state, self.loop.callbacks.by_key)
        if saved.run.get("is_cut") and saved.state["global_step"] != self.loop.max_steps:
            differences.warn_of_cut_epoch(self.loop.callbacks.by_key, self.strategy)
        hooks_may_change_them = any(map(may_change_model_at_start, self.loop.callbacks.listed))
        self.model_state.load_early(saved.state, hooks_may_change_them)
        if saved.state["data"]:
            self.feed.load_state_dict(encoding.decode(saved.state["data"]))
        self.chief.load_state_dict(saved.run)
        self.loop.begin_resuming(saved.state["global_step"], saved.run)

    @linux.mapping_large_blocks()
    def _restore(self, saved: SavedRun) -> None:
        try:
            self._state.load(saved.state)
        except ModelChanged as change:
            fix = "The callback that changed it must do so again in its load_state_dict()."
            raise saved.refusal(change, fix) from None
        self._trainer.broadcast()

    def _wind_down(self) -> None:
        """After a run that did not fail, bring into the chief what the user may still ask for."""
        self.writer.wait()
        if self.config.trains and not self.pool.supervisor.abandoned:  # by a StopTraining in mid-step
            self._trainer.read_scalars()
            self.stats.keep(self.strategy.read_meters())
            self._optimizer_state.bring_home()
            self.snapshots.save_last_weights(self.loop.position.global_step, self._savers)

    def minimize(self, loss: str, optimizer: str | None) -> None:
        """Have the strategy make one update, and pass its results to the callbacks and the log."""
        chief, worker, position, callbacks = self.chief, self.pool.worker, self.loop.position, self.loop.callbacks
        if optimizer is not None:
            worker.store.choose(optimizer)  # which raises for an unknown name
        worker.store.note_rate()
        self._tower_hooks.send(self.pool)
        worker.meter.switch("data")
        fetches, steps_left = callbacks.fetches, self.loop.epoch_length - position.steps_done
        known: dict[str, Any] = {"learning_rate": worker.store.learning_rate} if "learning_rate" in fetches else {}
        known |= {"grad_norm": Pending.NORM} if fetches else {}
        logs_norm = chief.scalars.norm_wanted_at == position.global_step
        when = chief.requests, position.global_step, position.epoch_num
        settings = self.strategy.average, logs_norm, chief.scalars.expect_step(bool(fetches))
        request = StepRequest(*when, loss, optimizer, fetches, known, steps_left, *settings)
        results = self.strategy.run_step(request)
        worker.meter.switch("callbacks")
        chief.after_update(request)
        chief.scalars.add(results, request.is_answered)
        if fetches:
            callbacks.fetched.update(outputs.merge_fetches(fetches, results))
        if chief.requests % _READ_SCALARS_EVERY == 0:
            self._trainer.read_scalars()

    def _check_devices(self) -> None:
        """End the run if a loss is not finite, or if the devices' weights differ."""
        self._trainer.read_scalars()
        if drift := self.chief.describe_drift():
            self.pool.supervisor.fail(drift)
            self.pool.supervisor.check()

    def checkpoint(self) -> dict[str, Any]:
        """Return a copy of everything that resuming from this point needs."""
        self._check_devices()
        return self._state.save()

    def state_dict(self) -> dict[str, Any] | None:
        """Return a copy of the weights and of the optimizer's whole state, or None if nothing was trained."""
        if not self.has_devices:
            return copy.deepcopy(self.state_from_cluster)
        lending.check_has_weights(self.model)
        self._check_devices()
        return {"model": self.model_state.weights(), "optimizer": self._optimizer_state.gather()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Replace the weights, the optimizer's state, or both, on every device."""
        if "model" in state:
            model_tensors.load_state(self.model, state["model"])
            self._trainer.broadcast()
        if "optimizer" in state:
            self._optimizer_state.scatter(state["optimizer"])
        if self.pool.is_live:
            self.strategy.after_load("model" in state, "optimizer" in state)

    def get_stats(self) -> dict[str, Any] | None:
        """Return the stats so far, or None if the run has not started or has failed."""
        is_live = self.has_devices and self.pool.is_live
        readings = self.stats.last_readings or (self.strategy.read_meters() if is_live else None)
        return self.stats.summarise(readings, self.placement) if readings else None

    def inherit(self, earlier: "Session") -> None:
        """If the run had finished already, go on showing the optimizer of the session that trained this very model."""
        if not self.has_devices and earlier.has_devices and earlier.model is self.model:
            self.pool, self.chief, self.hyperparameters = earlier.pool, earlier.chief, earlier.hyperparameters
            self.model_state, self._optimizer_state = earlier.model_state, earlier._optimizer_state
            self._state, self.has_devices = earlier._state, True

    # What the loop calls: see `Engine`.

    def check(self) -> None:
        self.pool.supervisor.check()
        self.writer.check()

    def fail(self, message: str) -> bool:
        if self.has_devices:
            self.pool.supervisor.fail(message)
        return self.has_devices

    def wake(self) -> None:
        if self.has_devices and self.pool.is_live:
            self.pool.supervisor.nudge()

    def after_step(self) -> None:
        loop, position = self.loop, self.loop.position
        self.chief.scalars.log_records()
        if self.feed.ends_epochs and self.feed.given is None:
            done = position.steps_done
            loop.plan(done if self.feed.pass_has_ended() else max(loop.steps_per_epoch, done + 1))
        self.strategy.after_step(position.global_step, position.steps_done == loop.epoch_length)

    def end_epoch(self) -> None:
        self._check_devices()
        self.feed.end_epoch()
        means = self.chief.scalars.means
        if self.loop.position.is_cut:  # a longer run adds to them
            means = copy.deepcopy(means)
        self._trainer.log_means(means)
        if self.loop.steps_per_epoch:
            self.strategy.end_epoch()

    def save_now(self, always: bool) -> None:
        for saver in self._savers:
            saver.save_at_end(always or self.config.resumes)

    def finish(self) -> None:
        self.strategy.finish()
        if self.config.trains and self.pool.supervisor.failure is None and self.chief.requests:
            self._trainer.read_scalars()
            self.chief.bad_steps.check_last_update(self.chief.requests - 1, self.loop.position.global_step)

    def wait_for_saves(self) -> None:
        if not self.loop.signals.urgent:
            self.writer.wait()
