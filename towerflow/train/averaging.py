"""Parameter averaging: every tower trains alone for some steps, and then all take the mean."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from towerflow.device.runner import Order, StepResult
from towerflow.device.worker import Group
from towerflow.strategies.local_sgd import Copies, MakeOptimizer, differing
from towerflow.strategies.per_tower_optimizer import Turns
from towerflow.torch_utils.buffers import Values
from towerflow.train.turn_taking import TurnTakingTrainer
from towerflow.utils import checks
from towerflow.utils.means import Means


class ParameterAveragingTrainer(TurnTakingTrainer):
    """Averages when `global_step` is a multiple of `averaging_frequency`, at each epoch's end, and on stopping.

    Towers count by their samples. `average_updaters` includes the optimizer's state. `report_score` logs
    `averaged_loss`. `outer_optimizer(parameters)` builds an optimizer that takes the mean change as its gradient.
    """

    def __init__(
        self,
        gpus: int | Sequence[int],
        averaging_frequency: int = 5,
        average_updaters: bool = True,
        report_score: bool = False,
        outer_optimizer: MakeOptimizer | None = None,
        **keywords: Any,
    ) -> None:
        super().__init__(gpus, **keywords)
        self.averaging_frequency = checks.whole_number("averaging_frequency", averaging_frequency)
        checks.one_of("average_updaters", average_updaters, (False, True))
        checks.one_of("report_score", report_score, (False, True))
        if outer_optimizer is not None and not callable(outer_optimizer):
            raise TypeError("outer_optimizer is a function: lambda parameters: torch.optim.SGD(parameters, lr=0.7).")
        self.average_updaters, self.report_score, self._make_outer = average_updaters, report_score, outer_optimizer

    def _algorithm(self) -> str:
        more = " with the optimizer's state" * self.average_updaters + " and an outer optimizer" * bool(
            self._make_outer
        )
        return f"averaging every {self.averaging_frequency} steps{more}"

    def _make_turns(self) -> Callable[[Group], Turns]:
        return functools.partial(Copies, average_state=self.average_updaters, make_outer=self._make_outer)

    @contextlib.contextmanager
    def _running(self, *arguments: Any) -> Iterator[None]:
        self._losses: set[str] = set()
        self._round = Means()
        self._common: tuple[Values, Values] | None = None  # the model as this round found it; None between rounds
        self._may_have_changed = False
        with super()._running(*arguments):
            self.scalar_listeners.append(self._round.add)
            yield
        self._common = None

    def _note_common(self) -> None:
        replica = self.group.replica
        self._common = list(replica.parameters), replica.buffers.copy()
        self._may_have_changed, self._tensors_set = False, self.group.mirror.tensors_set
        self._copied: set[int] = set()

    def _copy_common(self, numbers: Sequence[int]) -> None:
        """Only of the parameters that towers have their own of."""
        for number in set(numbers) - self._copied if self._common else ():
            self._common[0][number] = self.group.replica.parameters[number].detach().clone()  # type: ignore[index]
        self._copied.update(numbers)

    def _follow_callbacks(self) -> None:
        """A tensor that a callback has changed in mid-round replaces the towers' own. Validation changes none."""
        if self._common and (self._may_have_changed or self._tensors_set != self.group.mirror.tensors_set):
            if self.group.mirror.stale:
                self.devices.send_changes()  # takes stock of the buffers
            replica, copied = self.group.replica, list(self._copied)
            numbers = differing([parameter.detach() for parameter in replica.parameters], self._common[0])
            buffers = differing(replica.buffers.current(), self._common[1])
            if numbers or buffers:
                self.devices.run(_forget, numbers, buffers)
                self._note_common()
                self._copy_common(copied)
        self._may_have_changed, self._tensors_set = False, self.group.mirror.tensors_set

    def broadcast(self) -> None:
        super().broadcast()
        self._may_have_changed = True

    def _run_towers(self, order: Order) -> list[StepResult]:
        self._follow_callbacks()
        if self._common is None:
            self._note_common()
        self._copy_common(self.group.updater.changed_by(self.group.updater.choose(order.optimizer)))
        self._losses.add(order.loss)
        return super()._run_towers(order)

    def _after_step(self) -> None:
        super()._after_step()
        if self.global_step % self.averaging_frequency == 0 or self.progress.steps_done == self.steps_per_epoch:
            self._finish_work()

    def _finish_work(self) -> None:
        if self._common is None or self.devices.watch.failure:  # as after a StopTraining in mid-step
            return
        self._follow_callbacks()
        self.devices.run(_average)
        self._common = None
        self._predictors.publish()
        if self.report_score:
            self.read_scalars()
        for name, value in self._round.take().items():
            if self.report_score and name in self._losses:
                self.monitors.put_scalar(f"averaged_{name}", value)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        if "model" in state and self._common:
            self.devices.run(_forget, *(list(range(len(values))) for values in self._common))

    def _own_state(self) -> dict[str, Any]:
        self._follow_callbacks()
        return super()._own_state() | {"round": self._round.sums, "losses": self._losses, "open": bool(self._common)}

    def _load_own_state(self, state: dict[str, Any]) -> None:
        super()._load_own_state(state)
        self._round.sums, self._losses, self._common = state["round"], state["losses"], None
        if state["open"]:
            self._note_common()
            self._copy_common([number for tower in state["towers"] for number in tower["weights"]])


def _average(group: Group) -> None:
    group.local["turns"].average()


def _forget(group: Group, numbers: list[int], buffers: list[int]) -> None:
    group.local["turns"].forget(numbers, buffers)
