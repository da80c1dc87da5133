"""Callbacks that change hyper-parameters."""

import bisect
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch

from towerflow.callbacks.base import Callback, is_off_schedule
from towerflow.utils import checks, logger

if TYPE_CHECKING:
    from towerflow.train.base import TowerTrainer


class HyperParam:
    """The base class of the values that a HyperParamSetter can read and write."""

    readable_name = "the hyper-parameter"
    in_optimizer = False  # and so already in every checkpoint

    def setup(self, trainer: "TowerTrainer") -> None:
        """Attach this hyper-parameter to `trainer`, at the start of a launch."""
        self._all = trainer.hyperparameters

    def get_value(self) -> Any:
        """Return the current value."""
        raise NotImplementedError

    def set_value(self, value: Any) -> None:
        """Set `value` for all towers."""
        raise NotImplementedError

    def identity(self) -> Any:
        """Return a key that is equal for two objects that stand for the same value."""
        return id(self)


class _NamedParam(HyperParam):
    """A hyper-parameter that the trainer finds by its name, such as "learning_rate"."""

    def __init__(self, name: str) -> None:
        self.readable_name = name

    def setup(self, trainer: "TowerTrainer") -> None:
        """Attach it to `trainer`, and raise if that does not know the name."""
        super().setup(trainer)
        self.get_value()  # an unknown name fails now
        self.in_optimizer = self._all.is_optimizers(self.readable_name)

    def get_value(self) -> Any:
        """Return the value that the trainer has under this name."""
        return self._all.get(self.readable_name)

    def set_value(self, value: Any) -> None:
        """Have the trainer set `value` under this name."""
        self._all.set(self.readable_name, value)

    def identity(self) -> Any:
        """Return the name."""
        return self.readable_name


class ObjAttrParam(HyperParam):
    """A hyper-parameter that is the attribute `attrname` of any object. The log calls it `readable_name`."""

    def __init__(self, obj: Any, attrname: str, readable_name: str | None = None) -> None:
        if not hasattr(obj, attrname):
            known = [name for name in dir(obj) if not name.startswith("_")]
            raise AttributeError(
                f"{type(obj).__name__} has no attribute {attrname!r}. {checks.suggest(attrname, known)}"
            )
        self.obj = self._holder = obj
        self.attrname = attrname
        self.readable_name = readable_name or attrname

    def setup(self, trainer: "TowerTrainer") -> None:
        """Attach it to `trainer`, and find the launch's copy of the object if there is one."""
        super().setup(trainer)
        self._holder = trainer.config.counterpart_of(self.obj)
        self._all.holders.append(self._holder)

    def get_value(self) -> Any:
        """Return the attribute's value."""
        return getattr(self._holder, self.attrname)

    def set_value(self, value: Any) -> None:
        """Set the attribute to `value`, in the copies that workers have too."""
        self._all.set_attribute(self._holder, self.attrname, value)

    def identity(self) -> Any:
        """Return the object's id and the attribute's name."""
        return id(self.obj), self.attrname


class HyperParamSetter(Callback):
    """Sets `param` to `_get_value_to_set()`, unless that is None, before training and on each trigger."""

    _needs_towers = True
    _hook_names = ("_get_value_to_set",)
    _trigger_is_quick = True

    def __init__(self, param: str | HyperParam) -> None:
        if not isinstance(param, (str, HyperParam)):
            raise TypeError(f"param must be a name such as 'learning_rate', or an ObjAttrParam, not {param!r}.")
        self.param = _NamedParam(param) if isinstance(param, str) else param

    def setup_graph(self, trainer: "TowerTrainer") -> None:
        """Attach the hyper-parameter, and then this callback, to `trainer`."""
        self.param.setup(trainer)
        self._changes_model_at_start = not self.param.in_optimizer
        super().setup_graph(trainer)

    def _get_value_to_set(self) -> Any:
        raise NotImplementedError(f"{self} must define _get_value_to_set(), which returns a value or None.")

    def get_current_value(self) -> Any:
        """Return the hyper-parameter's value, with a tensor turned into Python numbers."""
        value = self.param.get_value()
        return value.tolist() if isinstance(value, torch.Tensor) else value

    def _set(self, value: Any, quietly: bool = False) -> None:
        if value is None:
            return
        if not quietly and value != self.get_current_value():
            shown = f"{value:.6g}" if isinstance(value, float) else value
            logger.info("After step %d, %s is %s.", self.global_step, self.param.readable_name, shown)
        self.param.set_value(value)

    def _before_train(self) -> None:
        if not self.trainer.resuming:
            self._set(self._get_value_to_set())

    def _trigger(self) -> None:
        if not is_off_schedule(self):
            self._set(self._get_value_to_set())

    def state_dict(self) -> Any:
        """Return the hyper-parameter's value, unless the optimizer's state already has it."""
        return {} if self.param.in_optimizer else {"value": self.get_current_value()}

    def load_state_dict(self, state: Any) -> None:
        """Set the hyper-parameter to the saved value, if there is one."""
        self._set(state.get("value"), quietly=True)


class HyperParamSetterWithFunc(HyperParamSetter):
    """Sets `param` to `func(epoch_num, old value)`, before training and on each trigger."""

    def __init__(self, param: str | HyperParam, func: Callable[[int, Any], Any]) -> None:
        super().__init__(param)
        self.func = checks.function("func", func)

    def _get_value_to_set(self) -> Any:
        return self.func(self.epoch_num, self.get_current_value())


class ScheduledHyperParamSetter(HyperParamSetter):
    """Follows (epoch, value) pairs: `(30, v)` applies after epoch 30, and `(0, v)` from the start.

    `interp="linear"` also sets values between the points. `step_based` counts `global_step` instead.
    With `set_at_beginning`, a run that starts late first gets the value that the schedule has reached.
    """

    def __init__(
        self,
        param: str | HyperParam,
        schedule: Sequence[tuple[int, float]],
        interp: str | None = None,
        step_based: bool = False,
        set_at_beginning: bool = True,
    ) -> None:
        super().__init__(param)
        checks.one_of("interp", interp, (None, "linear"))
        try:
            pairs = [(int(point), value) for point, value in schedule]
        except (TypeError, ValueError):
            pairs = []
        if not pairs:
            raise ValueError(f"schedule must list (epoch, value) pairs, such as [(30, 0.01)], not {schedule!r}.")
        self.schedule = sorted(pairs, key=lambda pair: pair[0])
        self._points = [point for point, _ in self.schedule]
        self.interp, self._step_based, self._set_at_beginning = interp, step_based, set_at_beginning

    def _now(self) -> int:
        return self.global_step if self._step_based else self.epoch_num

    def _value_at(self, now: int) -> Any:
        after = bisect.bisect_right(self._points, now)
        if after and self._points[after - 1] == now:
            return self.schedule[after - 1][1]
        if self.interp is None or after in (0, len(self._points)):
            return None
        (start, first), (stop, last) = self.schedule[after - 1 : after + 1]
        return first + (last - first) * (now - start) / (stop - start)

    def _get_value_to_set(self) -> Any:
        return self._value_at(self._now())

    def _before_train(self) -> None:
        if self._step_based and self.epoch_num and not self.trainer.resuming:
            logger.warning(
                "The schedule of %s counts steps, which start at 0 although the epochs start at %d. "
                "To continue a run, use AutoResumeTrainConfig.",
                self.param.readable_name,
                self.trainer.starting_epoch,
            )
        now = self._now()
        self._reached: tuple[int, Any] | None = None  # the step of the last write so far, and its value
        if now < self._points[0]:
            return
        last_write = min(now, self._points[-1]) if self.interp else max(p for p in self._points if p <= now)
        value = self._get_value_to_set() if last_write == now else self._value_at(last_write)
        if last_write < now and not self._set_at_beginning:
            if value != self.get_current_value() and not self.trainer.resuming:
                logger.warning("%s is not at its scheduled value, %s.", self.param.readable_name, value)
            return
        self._reached = last_write * (1 if self._step_based else self.trainer.steps_per_epoch), value
        latest, key = self.trainer.hyperparameters.last_writes, self.param.identity()
        latest[key] = max(latest.get(key, 0), self._reached[0])
        if not self.trainer.resuming:
            self._catch_up()

    def _catch_up(self) -> None:
        """Set the value reached, unless another schedule of this parameter has a later point behind it."""
        if self._reached and self._reached[0] == self.trainer.hyperparameters.last_writes[self.param.identity()]:
            self._set(self._reached[1])

    def state_dict(self) -> Any:
        """Return the value and the schedule."""
        return {**super().state_dict(), "schedule": self.schedule}

    def load_state_dict(self, state: Any) -> None:
        """Restore the value. If the schedule has changed since, warn and follow the new one."""
        super().load_state_dict(state)
        if state["schedule"] != self.schedule:
            self.trainer.warn_once(f"The schedule of {self.param.readable_name} has changed, and the new one holds.")
            self.trainer.when_resumable(self._catch_up)

    def _trigger_step(self) -> None:
        if self._step_based:
            self._set(self._get_value_to_set(), quietly=self.global_step not in self._points)

    def _trigger_epoch(self) -> None:
        if not self._step_based:
            self.trigger()
