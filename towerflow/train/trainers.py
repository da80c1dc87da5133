"""The base of every trainer: the loop, with steps that run on towers."""

import collections
import contextlib
import copy
import dataclasses
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from towerflow.callbacks.actions import runs_users_code
from towerflow.callbacks.saver import savers_among
from towerflow.checkpoint.writer import BackgroundWriter
from towerflow.chief.feed import Feed
from towerflow.chief.hook_list import HookList
from towerflow.chief.shortcuts import Shortcuts
from towerflow.cluster.base import Cluster
from towerflow.cluster.pool import WorkerPool
from towerflow.cluster.supervisor import Supervisor
from towerflow.cluster.team import Team
from towerflow.comm.base import Transport
from towerflow.config import TrainConfig
from towerflow.device import outputs
from towerflow.device.hooks import Record, TowerHook
from towerflow.device.runner import COMPILE_MODES, Order, Scalars, Settings, StepResult
from towerflow.device.worker import Group, Share
from towerflow.errors import Interrupted, StopTraining, TowerError
from towerflow.meter import Meter
from towerflow.model import ModelDesc
from towerflow.placement import Placement, check_devices, count_towers, place
from towerflow.predict.live import LivePredictors
from towerflow.predict.predictor import Names, Predictor
from towerflow.processes.error_context import advice_on
from towerflow.torch_utils import model_tensors
from towerflow.train import own_loop, resume, stats
from towerflow.train.hyperparameters import HyperParameters
from towerflow.train.loop import Trainer
from towerflow.train.model_state import ModelExtras
from towerflow.utils import checks, logger, notices
from towerflow.utils.means import Means

# A GPU's scalars are read this often, as each reading makes the host wait for it.
READ_SCALARS_EVERY = 100
_STEP_AND_TOWER = operator.itemgetter(0, 1)

# Each parameter's owner, or None if every device updates its own copy; and the transport.
Choice = tuple[list[int] | None, type[Transport]]


class TowerTrainer(Trainer):
    """`gpus` is the number of towers, or a list of GPU ids with one tower each.

    `devices` is a count or a list of torch devices, and `threads` is torch's threads for each.
    A step that makes no progress for `timeout` seconds ends the run; None waits for ever.
    With a `cluster`, the run takes place there.
    """

    # The launch sets these.
    config: TrainConfig
    model: ModelDesc
    seed: int
    placement: Placement
    feed: Feed | None
    fixed_steps: int | None  # `steps_per_epoch`, unless the towers' own data decides it
    model_extras: ModelExtras

    _team: Team | None = None
    _state_from_cluster: dict[str, Any] | None = None
    _chief_reads_all = False
    _has_common_gradient = _towers_run_in_step = True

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
        if cluster:
            self._check_may_spread()
        self._hook_list = HookList()

    def _check_may_spread(self) -> None:
        """Raises if this trainer needs all its devices on one machine."""

    def _step_on_device(self) -> Callable[[Group, Order, Share], StepResult]:
        """The function that every device runs for one step."""
        raise NotImplementedError

    def _choose_transport(self) -> Choice:
        raise NotImplementedError

    def _algorithm(self) -> str:
        """Its first word names the kind of `_own_state`. A resumed run warns if the rest has changed."""
        return "synchronous"

    def _own_state(self) -> dict[str, Any]:
        """What a checkpoint needs beyond the model and the optimizer."""
        return {}

    def _load_own_state(self, state: dict[str, Any]) -> None:
        pass

    @property
    def _towers_run_together(self) -> bool:
        """Whether each has a GPU of its own, and all run at the same time."""
        placement = self.placement
        return self._towers_run_in_step and placement.has_distinct_gpus and len(placement.devices) == self.towers

    def _place(self, saved_threads: int | None) -> None:
        if self._team:
            self.placement = self._team.place(self.towers, self._devices, self.threads)
        else:
            self.placement = place(self.towers, self._gpu_ids, self._devices, self.threads)
        if saved_threads and not self.threads and self.placement.on_cpus:  # where the bits depend on them
            self.placement = dataclasses.replace(self.placement, threads=saved_threads)
        if self.placement.is_networked:
            self._check_may_spread()
        self._own_seconds: dict[str, float] = collections.defaultdict(float)
        # What a run that has nothing left to do reports.
        self._last_readings: list[dict[str, Any]] | None = [Meter().read() for _ in self.placement.devices]

    @contextlib.contextmanager
    def _running(self, saved_layout: bool | None, in_own_loop: bool) -> Iterator[None]:
        """Start the workers and give each the model."""
        config, seed = self.config, self.seed
        self.writer, self.means, self.minimize_calls = BackgroundWriter(), Means(), 0
        self.scalar_listeners: list[Callable[[list[Scalars]], None]] = [self.means.add]
        self._minimized_in_step = -1
        self._predictors = LivePredictors(self.model, self.placement.devices_here, config.precision, config.cast_inputs)
        self._given: list[Any] | None = None  # each tower's datapoint, from a user's own loop
        self._last_readings = None
        self._records: list[Record] = []
        hooks_at_launch = self._hook_list.hooks
        settings = Settings(
            seed,
            config.precision,
            config.clip_grad_norm,
            self._compile_mode(),
            config.gpu_memory_fraction,
            in_own_loop,
            config.cast_inputs,
        )
        self.devices = WorkerPool(
            self.placement,
            Supervisor(self.placement, self._team, self.timeout, self.stop_signals.note, self._leave_wait_if_stopped),
        )
        with notices.for_one_run(), self.devices.running(self.model, settings):
            self.group = self.devices.group
            self.optimizer: Any = self.group.updater.built
            self.hyperparameters = HyperParameters(self.group, [self.feed.flow] if self.feed else [])
            self.starting_settings = resume.starting_settings(self)
            self._shortcuts = Shortcuts(self.group, config.channels_last, saved_layout)
            keyed = zip(self.callback_keys, self.callbacks, strict=True)
            self._clock.contexts = {key: self._shortcuts.hidden for key, each in keyed if runs_users_code(each)}
            self.devices.connect(*self._choose_transport())
            if self.feed:
                self.feed.install(self.devices)
                if config.steps_per_epoch is None:
                    self.steps_per_epoch = self.feed.steps_in_pass()
            try:
                yield
            except RuntimeError as error:
                if self.channels_last and not isinstance(error, TowerError) and (advice := advice_on(error)):
                    logger.error("%s", advice.strip())  # a callback's error goes on as it is
                raise
            finally:  # those that callbacks added, they will add again
                self._hook_list.hooks = hooks_at_launch

    @property
    def channels_last(self) -> bool | None:
        """Whether the convolutions' weights are in channels_last, or None until the first step has decided it."""
        return self._shortcuts.channels_last

    def _compile_mode(self) -> bool | str:
        """A CUDA graph's replay overwrites the gradients of the last, so no other tower's may still be needed."""
        mode = self.config.compile
        if not isinstance(mode, str) or COMPILE_MODES[mode] == mode or self._towers_run_together:
            return mode
        logger.info(
            "CUDA graphs need a GPU for each tower and a synchronous trainer, so compile=%r runs as %r.",
            mode,
            COMPILE_MODES[mode],
        )
        return COMPILE_MODES[mode]

    def start(self, config: TrainConfig) -> contextlib.AbstractContextManager[own_loop.Run]:
        """Launch for a loop of your own: `with trainer.start(config) as run: run.step(datapoint)`."""
        checks.instance("config", config, TrainConfig, "TrainConfig(...)")
        if self.cluster:
            raise ValueError("Your loop runs here, a cluster's chief elsewhere. Use torchrun, or override run_step.")
        return own_loop.start(config, self)

    def run_step(self) -> None:
        self.minimize()

    def minimize(self, loss: str = "loss", optimizer: str | None = None) -> None:
        """One step on all towers, with new data: the gradient of the output `loss`, applied by `optimizer`.

        `optimizer` names one of a dict of them. Without it, all of them step on that one gradient.
        """
        self.group.updater.choose(optimizer)
        self.group.updater.note_rate()
        self._hook_list.send(self.devices)
        self.group.meter.switch("data")
        known = {"learning_rate": self.hyperparameters.learning_rate} if "learning_rate" in self._fetches else {}
        order = Order(self.minimize_calls, self.global_step, self.epoch_num, loss, optimizer, self._fetches, known)
        results = self._run_towers(order)
        self.group.meter.switch("callbacks")
        if self.group.updater.sees_all_gradients and self.devices.have_owners:
            self.group.mirror.follow_attributes()  # `before_update` ran only here
        self._predictors.publish()
        self.minimize_calls += 1
        self._minimized_in_step = self.global_step
        rows: list[Scalars] = []
        for _, scalars, records in results:
            rows += scalars
            self._records += records
        self._hand_on(rows)
        if self._fetches:
            ran = [tower for towers, _, _ in results for tower in towers]
            for index, name in enumerate(self._fetches):
                values, weights = [fetched[index] for _, fetched in ran], [weight for weight, _ in ran]
                self._fetched[name] = outputs.merge(values, weights) if ran else None
        if self.minimize_calls % READ_SCALARS_EVERY == 0:
            self.read_scalars()

    def _run_towers(self, order: Order) -> list[StepResult]:
        shares = self._deal()
        return self.devices.run(self._step_on_device(), order, each=shares)

    def _after_step(self) -> None:
        if self._records:
            records, self._records = self._records, []
            for tower, name, value in sorted(records, key=operator.itemgetter(0)):
                self.monitors.put_scalar(f"{name}/tower{tower}", value)
        if self.feed and self.feed.ends_epochs and self._given is None:
            done = self.progress.steps_done
            self.steps_per_epoch = done if self.feed.pass_has_ended() else max(self.steps_per_epoch, done + 1)

    def _deal(self) -> list[Share]:
        shares: list[Share] = self._read() if self._given is None else list(self.placement.by_device(self._given))
        if not self._shortcuts.are_settled:
            self._shortcuts.settle(self.devices, shares)
        return shares

    def _read(self) -> list[Share]:
        assert self.feed is not None
        between_steps = self._minimized_in_step != self.global_step
        with self.devices.watch:
            try:
                self.stop_signals.interrupt_at_once = self.feed.is_live and between_steps
                if self.stop_signals.interrupt_at_once:
                    self.stop_signals.check()
                    self._leave_wait_if_stopped()
                return self.feed.deal()
            except StopTraining as reason:
                stop = reason  # raised below, as the devices are still in step
            except TowerError:
                # A signal to the whole group also ends the processes of a user's own loader.
                if self.stop_signals.received and between_steps and not self.devices.watch.failure:
                    raise Interrupted from None
                raise
            finally:
                self.stop_signals.interrupt_at_once = False
        raise stop

    def read_scalars(self) -> None:
        """Bring `means` up to date."""
        self._hand_on([row for rows in self.devices.unread_scalars() for row in rows])

    def _hand_on(self, rows: list[Scalars]) -> None:
        if rows:
            rows.sort(key=_STEP_AND_TOWER)  # so that the bits do not depend on the devices
            for listener in self.scalar_listeners:
                listener(rows)

    def log_means(self, means: Means) -> None:
        values = means.take()
        used = self.group.updater.rate_used  # a scheduler may since have moved on
        if self.steps_per_epoch and (rate := self.hyperparameters.learning_rate if used is None else used) is not None:
            values.setdefault("learning_rate", float(rate))
        for name, value in values.items():
            self.monitors.put_scalar(name, value)

    def stop(self, reason: str = "") -> None:
        super().stop(reason)
        if "devices" in vars(self) and self.devices.live:
            self.devices.watch.nudge()

    def _leave_wait_if_stopped(self) -> None:
        """The thread that stopped the run may be the one that fed it."""
        if self._stop_reason and self.stop_signals.interrupt_at_once:
            self.stop_signals.interrupt_at_once = False
            raise Interrupted

    def fail(self, message: str) -> bool:
        if not self._ended:
            self.devices.watch.fail(message)
        return not self._ended

    def broadcast(self) -> None:
        self.group.mirror.stale = True
        self._predictors.publish()

    def add_hook(self, hook: TowerHook) -> None:
        """Run `hook` on every tower, from the next step on."""
        self._hook_list.add(hook)

    def remove_hook(self, hook: TowerHook) -> None:
        self._hook_list.remove(hook)

    def get_stats(self) -> dict[str, Any]:
        """Times, traffic, memory and gradient norms since the first step, for the run and for each device."""
        if "placement" not in vars(self) or not (self._last_readings or self.devices.live):
            raise RuntimeError("There are no stats: this trainer has not run, or its run failed.")
        return stats.summarise(self._last_readings or self._read_meters(), self.placement, self._own_seconds)

    def _read_meters(self) -> list[dict[str, Any]]:
        return self.devices.read_meters()

    def add_time(self, name: str, seconds: float) -> None:
        """Add a timing of your own to the stats."""
        self._own_seconds[name] += float(seconds)

    def get_predictor(self, input_names: Names, output_names: Names, device: int = 0) -> Predictor:
        """The live model in eval mode, for any thread. `device` counts among the trainer's; -1 is the CPU."""
        if "group" not in vars(self):
            raise RuntimeError("The trainer has no model yet. Call get_predictor in a callback's _setup_graph.")
        return self._predictors.make(input_names, output_names, device)

    def state_dict(self) -> dict[str, Any]:
        """A copy of the weights and of the optimizer's whole state, on the CPU."""
        if self._state_from_cluster:
            return copy.deepcopy(self._state_from_cluster)
        if "group" not in vars(self):
            raise RuntimeError("This trainer has trained nothing. A finished run's state is in its checkpoint.")
        self.read_scalars()
        return self.devices.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Replace the weights, the optimizer's state, or both, on every device."""
        if not state.keys() & {"model", "optimizer"}:
            raise ValueError("Expected a dict with 'model' or 'optimizer', as trainer.state_dict() returns.")
        if "model" in state:
            model_tensors.load_state(self.model, state["model"])
            self.broadcast()
        if "optimizer" in state:
            self.devices.load_optimizer_state(state["optimizer"])

    def checkpoint(self) -> dict[str, Any]:
        """A copy of everything that resuming from this point needs."""
        return resume.capture(self)

    def check_in(self) -> None:
        self.devices.watch.check()
        self.writer.check()
        super().check_in()

    def _end_steps(self) -> None:
        self.read_scalars()
        self.devices.check_drift()
        self.log_means(self.means)

    def _save_at_end(self, always: bool) -> bool:
        savers = savers_among(self.callbacks)
        for saver in savers:
            saver.save_at_end(always or getattr(self.config, "resumes", False))
        return bool(savers)

    def _settle(self) -> None:
        if not self.stop_signals.urgent:
            self.writer.wait()

    def _wind_down(self) -> None:
        """After a run that did not fail: leave the optimizer's whole state in the chief."""
        self.writer.wait()
        if not self.devices.watch.abandoned:  # by a StopTraining in mid-step
            self.read_scalars()
            self._last_readings = self._read_meters()
            self.devices.bring_optimizer_state_home()
