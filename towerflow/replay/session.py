"""A launch that continues the original run up to one step, and reports on that step."""

import bdb
import contextlib
import copy
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from towerflow import launches
from towerflow.callbacks.actions import SendStat
from towerflow.callbacks.base import Callback, innermost
from towerflow.callbacks.defaults import DEFAULT_MONITORS
from towerflow.callbacks.hyper_file import HumanHyperParamSetter
from towerflow.callbacks.monitors import JSONWriter, MonitorBase, ScalarPrinter
from towerflow.config import TrainConfig
from towerflow.errors import TowerError
from towerflow.folders import remote, transfers
from towerflow.placement import Hardware
from towerflow.replay.original import Original
from towerflow.replay.probe import Probe, is_compiled
from towerflow.replay.scratch import Scratch
from towerflow.strategies.base import Strategy
from towerflow.train.base import TowerTrainer
from towerflow.train.resume import SavedRun
from towerflow.train.session import Session
from towerflow.utils import logger
from towerflow.utils.patching import patched

_UNCHECKED = (
    "The replay is exact provided that the data is unchanged, and that all of the script's random numbers have a seed. "
    "The run has logged no value in these steps to check that against."
)


class Wishes(NamedTuple):
    """The command's arguments."""

    step: int
    launch: int = 1
    logdir: str | None = None
    output: str | None = None
    pdb: bool = False


class ReplayOver(BaseException):
    """Leaves the script, whose further work, such as exporting the model, must not be done."""


@dataclasses.dataclass
class Replay:
    """What lasts for all of the script's launches. There is a `probe` once the step has been reached."""

    wishes: Wishes
    scratch: Scratch
    probe: Probe | None = None
    last_steps: list[int] = dataclasses.field(default_factory=list)  # of the launches that have ended before it

    def why_not_reached(self) -> str:
        """Return the message for a script that has ended before the step."""
        if ends := self.last_steps[self.wishes.launch - 1 :]:
            return f"The run ends at step {max(ends)}, so it has no step {self.wishes.step}."
        count = len(self.last_steps)
        return f"The script has ended after {count} launch(es) of a trainer with towers. Check its arguments."


class _Silent(MonitorBase):
    """Stands in for a callback that would send something, under the same key in the checkpoint."""

    def process_image(self, name: str, val: Any) -> None:
        """Drop the image."""

    def load_state_dict(self, state: Any) -> None:
        """Drop the state."""


def _silenced(callbacks: Sequence[Any] | None) -> list[Any] | None:
    def stand_in(callback: Callback) -> Callback:
        inner = innermost(callback)
        if not isinstance(inner, (MonitorBase, SendStat)) or type(inner) in (JSONWriter, ScalarPrinter):
            return callback
        return type(type(inner).__name__, (_Silent if isinstance(callback, MonitorBase) else Callback,), {})()

    return None if callbacks is None else list(map(stand_in, callbacks))


class ReplaySession(Session):
    """Takes the place of each of the script's sessions. Those before the wanted launch run as they are, in scratch."""

    def __init__(
        self,
        replay: Replay,
        trainer: TowerTrainer,
        config: TrainConfig,
        strategy: Strategy,
        hardware: Hardware,
        *more: Any,
    ) -> None:
        wishes, log_dir = replay.wishes, logger.get_logger_dir()
        self._replay, self._first = replay, 0
        self._saved_path: Path | None = None
        self._folders: list[Path] = []  # those that may have the run's checkpoints
        self._is_wanted = config.trains and len(replay.last_steps) + 1 >= wishes.launch
        self._step = wishes.step if self._is_wanted else math.inf
        self._log_dir = Path(log_dir) if log_dir else None
        folder = replay.scratch.original_of(self._log_dir) if self._log_dir else None
        self._original = Original(transfers.fetched(wishes.logdir) if wishes.logdir and self._is_wanted else folder)
        self._first_bad_gradient: int | None = None
        self._skips_own_data = False  # whether the script's loop has to find its own place in the data

        config = copy.copy(config)
        config.callbacks, config.extra_callbacks = _silenced(config.callbacks), _silenced(config.extra_callbacks)
        config.monitors = _silenced(DEFAULT_MONITORS() if config.monitors is None else config.monitors)
        for start in self._original.starts_between(wishes.step - 1, wishes.step) if self._is_wanted else ():
            config.seed = int(start["config"].get("seed", config.seed))  # the script may draw a new one each time
            hardware = hardware._replace(threads=int(start["config"].get("threads", 0)) or hardware.threads)
        super().__init__(trainer, config, strategy, hardware, *more)

    def find_checkpoint(self, folders: list[Path], resumes: bool, own_loop: bool) -> SavedRun | None:
        self._folders = list(map(self._original_of, folders))
        if self._original.folder and not self._log_dir:
            self._folders.append(self._original.folder)
        if not resumes and (own_loop or not self._is_wanted):  # such a loop gives its data from the start
            return None
        if saved := self._original.checkpoint_before(self._step, self._folders):
            self._saved_path, self._first = saved.path, saved.state["global_step"]
            if saved.is_finished(self.loop.max_epoch, self.loop.max_steps):  # a later stage may start from its result
                self._replay.scratch.copy_checkpoint(saved.path, folders[0])
        self._skips_own_data = bool(saved) and own_loop and self.config.source is None
        return saved

    def earlier_choices(self, saved: SavedRun | None) -> dict[str, Any] | None:
        """From the start, the same audit makes the same choices, unless the run is older than the matrix products."""
        if not saved and self._is_wanted and not self.pool.worker.products.why_not():
            later = self._original.checkpoint_before(math.inf, self._folders)
            if later and later.run["channels_last"] and not later.run.get("matrix_products"):
                return {"channels_last": None, "matrix_products": False}
        return super().earlier_choices(saved)

    def _original_of(self, folder: Path) -> Path:
        """With --logdir, the log folder's original is another than the one that the script has named."""
        if self._original.folder and self._log_dir and folder.is_relative_to(self._log_dir):
            return self._original.folder / folder.relative_to(self._log_dir)
        return self._replay.scratch.original_of(folder)

    @contextlib.contextmanager
    def open(self, *args: Any, **kwargs: Any) -> Iterator[None]:
        with super().open(*args, **kwargs):
            if self.has_devices:
                self.chief.bad_steps.invocation = None  # so that a bad step on the way names no file in scratch
            yield
        if self._replay.probe:  # a callback has raised StopTraining
            self._finish_replay()
        if self.config.trains:
            self._replay.last_steps.append(self.loop.position.global_step)

    def minimize(self, loss: str, optimizer: str | None) -> None:
        worker, replay = self.pool.worker, self._replay
        if self.loop.position.global_step + 1 != self._step:
            with patched(worker.store, "update", functools.partial(self._note_bad_gradient, worker.store.update)):
                return super().minimize(loss, optimizer)
        self._trainer.read_scalars()
        probe = replay.probe = replay.probe or Probe(worker, replay.wishes.step, replay.wishes.pdb)
        try:
            with probe.watching(loss), patched(self.chief.bad_steps, "end_run", self._end_at_bad_loss):
                super().minimize(loss, optimizer)
                self._trainer.read_scalars()
        except TowerError as error:
            if isinstance(error.__cause__, bdb.BdbQuit):
                raise ReplayOver from None
            self._report_step()
            raise

    def _note_bad_gradient(
        self, update: Callable[..., None], name: str | None, comm: Any = None, *args: Any, **kwargs: Any
    ) -> None:
        """Such a gradient spoils the weights, which shows only in a later step's loss."""
        settings = self.pool.worker.runner.settings
        is_applied = self._is_wanted and not settings.skips_nonfinite and settings.precision != "fp16"
        if (
            is_applied
            and not self._first_bad_gradient
            and not self.pool.worker.store.gradient_norm(name, comm).isfinite()
        ):
            self._first_bad_gradient = step = self.loop.position.global_step + 1
            logger.warning("The gradient is not finite at step %d already. Replay that step.", step)
        update(name, comm, *args, **kwargs)

    def _end_at_bad_loss(self, *_: Any) -> None:
        self._report_step()
        self._finish_replay()

    def after_step(self) -> None:
        super().after_step()
        if self._replay.probe:
            self._report_step()
            self.loop.stop("The replay is over.")  # after the step's own hooks, which may log stats to compare

    def end_epoch(self) -> None:
        super().end_epoch()
        if self._replay.probe:  # the means are logged, and the epoch's callbacks would only take time or write files
            self._finish_replay()

    def save_now(self, always: bool) -> None:
        if self._replay.probe:
            self._finish_replay()
        super().save_now(always)

    def _report_step(self) -> None:
        assert self._replay.probe is not None
        source = remote.with_urls(str(self._saved_path or "the start of the run"))
        print(f"\nStep {self._step}, replayed from {source}\n\n{self._replay.probe.describe()}\n", flush=True)
        if self._first_bad_gradient:
            print(f"The gradient was not finite at step {self._first_bad_gradient} already. Replay that step.\n")

    def _finish_replay(self) -> None:
        """Say whether the replay is exact, and leave the script."""
        assert self._replay.probe is not None
        original, step = self._original, self._replay.wishes.step
        names = {*self.chief.scalars.names, "learning_rate", "skipped_steps"}
        compared, other_stat = original.compare_stats(self.loop.monitors, names, self._first)
        dump, other_inputs = original.compare_dump(step, self._replay.probe.updates)
        differences, doubts = [each for each in (other_stat, other_inputs) if each], list(dict.fromkeys(self._doubts()))
        if differences:
            causes = doubts or [
                "the data or an imported module has changed, or a clock or a generator without a seed is used"
            ]
            lines = [f"The replay is not exact: {'; '.join(differences)}.", f"Possible causes: {'; '.join(causes)}."]
        elif dump or any(at == step and name in self.chief.scalars.names for at, name in compared):
            lines = ["The replay is exact."]  # the step itself has been checked, whatever could have gone wrong
        elif doubts:
            lines = [f"The replay may not be exact: {'; '.join(doubts)}."]
        else:
            lines = ["The replay is exact." if compared else _UNCHECKED]
        if compared and not other_stat:
            lines.append(f"All {len(compared)} value(s) that the run logged in these steps are equal, bit for bit.")
        if dump and not other_inputs:
            lines.append(f"The inputs and the losses are those in {dump}, bit for bit.")
        print(remote.with_urls("\n".join(lines)), flush=True)
        raise ReplayOver

    def _doubts(self) -> Iterator[str]:
        own = launches.read(self._log_dir) if self._log_dir else []
        yield from self._original.doubts(own[-1].start if own else None, self._first, self._replay.wishes.step)
        if self._skips_own_data:
            yield "the script's own loop gives the data, and no checkpoint holds its place in that"
        if self.feed.cannot_rewind:
            yield "the dataflow cannot be rewound"
        if is_compiled(self.pool.worker):
            yield "this step ran without torch.compile, so that its modules could be watched"
        if any(isinstance(innermost(callback), HumanHyperParamSetter) for callback in self.loop.callbacks.listed):
            yield "the file of HumanHyperParamSetter may have had other values"
