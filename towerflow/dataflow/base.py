"""The DataFlow protocol, the state that each flow keeps, and the seeding that determines what a flow yields."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import numpy as np

from towerflow.dataflow.position import StagePosition
from towerflow.processes.serialization import Serialized
from towerflow.utils import checks, seeding
from towerflow.utils.nested import map_leaves

T = TypeVar("T")


class UnknownLength(NotImplementedError, TypeError):
    """Raised by `len` of a flow without one. Tensorpack code catches the first base, and `list(flow)` the second."""


@dataclass
class FlowState:
    """The seeds of one stage of a pipeline, and how far it has been read. Seeding the stage replaces it."""

    given_seed: int  # what `seed` was called with
    seed: int  # derived from that for this stage alone
    pass_num: int = -1  # the current pass, from 0
    index: int = 0  # the datapoints yielded in this pass
    cursor: int = 0  # a second counter for this pass, whose meaning is up to the stage
    count: int = 0  # the datapoints handled in all passes
    served: int = 0  # the datapoints drawn from a user's `__iter__`
    started: bool = False  # whether this pass belongs to the current pass of the stage that reads it
    resuming: bool = False  # whether the next `iter` continues this pass
    packed: Serialized | None = None  # the flow as it was before any read, which is what data processes must get
    _transients: "dict[Transient[Any], Any]" = field(default_factory=dict)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "packed": None, "_transients": {}}

    def keep_packed(self, packed: Serialized | None) -> None:
        """Keep the `packed` flow for data processes that start later. None forgets it."""
        self.packed = packed

    def begin_pass(self) -> bool:
        """Move on to the next pass, unless this one is being resumed. Return whether the pass is a new one."""
        if is_new := not self.resuming:
            self.pass_num, self.index, self.cursor = self.pass_num + 1, 0, 0
        self.resuming, self.started = False, True
        return is_new

    def leave_pass(self) -> None:
        """Make sure that the current pass is never continued, as the stage that reads it has begun another."""
        self.started = self.resuming = False

    def counters(self) -> StagePosition:
        """Return the counters as the start of a position."""
        in_pass = StagePosition(lap=self.pass_num, index=self.index, cursor=self.cursor)
        return {**in_pass, "count": self.count, "served": self.served, "started": self.started}

    def restore(self, position: StagePosition, mid_pass: bool) -> None:
        """Take the counters of `position`. With `mid_pass`, the next `iter` continues its pass."""
        self.pass_num, self.index, self.cursor = position["lap"], position["index"], position["cursor"]
        self.count, self.served, self.started = position["count"], position["served"], position["started"]
        self.resuming = mid_pass and self.started
        self.forget_iterators()

    def forget_iterators(self) -> None:
        """Forget the `Transient` attributes that depend on the current position."""
        for attribute in [attribute for attribute in self._transients if attribute.is_positional]:
            del self._transients[attribute]


class Transient(Generic[T]):
    """Declares an attribute of a flow that is None again after seeding, and in every copy of the flow.

    It suits whatever is derived from the seed or cannot be pickled. With `is_positional`, seeking clears it too.
    """

    def __init__(self, is_positional: bool = False) -> None:
        self.is_positional = is_positional

    def __get__(self, flow: "DataFlow | None", owner: type) -> T | None:
        return None if flow is None or flow._flow_state is None else flow._flow_state._transients.get(self)

    def __set__(self, flow: "DataFlow", value: T | None) -> None:
        state_of(flow)._transients[self] = value


class DataFlow:
    """An iterable of datapoints, each of which is a list or a dict of components.

    Each `iter` starts one more pass over the data, and `__len__` is optional. A flow that has `state_dict` and
    `load_state_dict` is resumed through them. Any other is resumed by reading it again up to the same datapoint.
    """

    affects_seeds = True  # False for a stage that can be added to a pipeline without changing its random draws
    _has_no_inputs = False  # True spares looking for inputs among its attributes
    _flow_state: FlowState | None = None
    _pass_listener: Callable[[int], None] | None = None

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        for old, new in (("get_data", "__iter__"), ("size", "__len__")):
            if new in vars(cls) and old not in vars(cls):
                setattr(cls, old, vars(cls)[new])
            elif callable(vars(cls).get(old)) and new not in vars(cls):
                setattr(cls, new, vars(cls)[old])

    def __iter__(self) -> Iterator[Any]:
        raise NotImplementedError(f"{type(self).__name__} must define __iter__, which yields datapoints.")

    def __len__(self) -> int:
        raise UnknownLength(f"{type(self).__name__} has no length.")

    def __bool__(self) -> bool:
        return True

    def reset_state(self) -> None:
        """Start afresh under a new seed. Override it to open files in the process that will read them."""
        set_seed(self, seeding.draw_seed())

    def seed(self, seed: int) -> None:
        """Go back to the first pass, and derive the seed of every stage of the pipeline from `seed`."""
        seed = checks.whole_number("seed", seed, minimum=0)
        inputs = inputs_of(self)
        for number, flow in enumerate(inputs):
            set_seed(flow, seed if len(inputs) == 1 else seeding.derive(seed, "input", number))
        depth = sum(stage.affects_seeds for stage in stages(self))
        self._flow_state = FlowState(seed, seeding.derive(seed, "stage", depth))


class RNGDataFlow(DataFlow):
    """A flow with `self.rng`, a NumPy RandomState that is seeded whenever the flow is."""

    rng: np.random.RandomState

    def seed(self, seed: int) -> None:
        super().seed(seed)
        self.rng = seeding.generator(state_of(self).seed)


class ProxyDataFlow(DataFlow):
    """The base class of flows that wrap another flow, `self.ds`."""

    def __init__(self, ds: Any) -> None:
        self.ds = ds

    def __iter__(self) -> Iterator[Any]:
        return iter(self.ds)

    def __len__(self) -> int:
        return len(self.ds)

    def reset_state(self) -> None:
        if hasattr(self.ds, "reset_state"):
            self.ds.reset_state()
        super().reset_state()


def set_seed(flow: DataFlow, seed: int) -> None:
    """Call the method `seed` of `flow`, even if a subclass keeps a number in `self.seed`."""
    type(flow).seed(flow, seed)


def restart(flow: DataFlow, seed: int) -> None:
    """Reset `flow` and give it `seed`, as a launch does before reading it. The global generators are unchanged."""
    with seeding.preserved_globals():
        seeding.seed_globals(seeding.derive(seed, "reset"))
        flow.reset_state()
    set_seed(flow, seed)


def state_of(flow: DataFlow) -> FlowState:
    """Return the state of `flow`, after giving it a random seed if it has none."""
    if flow._flow_state is None:
        set_seed(flow, seeding.draw_seed())
    assert flow._flow_state is not None, f"{type(flow).__name__}.seed must call super().seed(seed)."
    return flow._flow_state


def set_pass_listener(flow: DataFlow, listener: Callable[[int], None] | None) -> None:
    """Give the stage `flow` a `listener`, which goes with it to other processes. None removes it."""
    flow._pass_listener = listener
    if listener is None:
        del flow._pass_listener


def pass_listener_of(flow: DataFlow) -> Callable[[int], None] | None:
    """Return the function that must get the number of a pass before the stage `flow` reads it, if there is one."""
    return flow._pass_listener


def inputs_of(flow: DataFlow) -> list[DataFlow]:
    """Return the flows among the attributes of `flow`, so that users' wrappers need no code to pass the seed on."""
    return [] if flow._has_no_inputs else [held for value in vars(flow).values() for held in _held_flows(value)]


def _held_flows(value: Any) -> list[DataFlow]:
    if isinstance(value, (list, tuple, dict)):
        items = value.values() if isinstance(value, dict) else value
        holds_data = len(items) > 1024 and not isinstance(next(iter(items)), DataFlow)
        return [] if holds_data else [item for item in items if isinstance(item, DataFlow)]
    return [value] if isinstance(value, DataFlow) else []


def stages(flow: DataFlow) -> Iterator[DataFlow]:
    """Yield `flow` and every flow below it, outermost first."""
    yield flow
    for source in inputs_of(flow):
        yield from stages(source)


def separate_copy(flow: DataFlow) -> DataFlow:
    """Return a copy of the pipeline `flow` that has its own seeds and positions, but shares the data."""
    twin = copy.copy(flow)
    for name in ("_flow_state", "_pass_listener", "set_epoch") if flow._pass_listener else ("_flow_state",):
        vars(twin).pop(name, None)
    for name, value in vars(flow).items():
        if isinstance(value, DataFlow):
            setattr(twin, name, separate_copy(value))
        elif _held_flows(value):
            setattr(twin, name, map_leaves(lambda x: separate_copy(x) if isinstance(x, DataFlow) else x, value))
    return twin


def copy_without_input(flow: ProxyDataFlow) -> Any:
    """Return a copy of the one stage `flow`, with its seed but with None for its input."""
    twin = copy.copy(flow)
    twin.ds, twin._flow_state = None, copy.copy(state_of(flow))
    return twin


def source_lengths(flow: DataFlow) -> list[int | None]:
    """Return the length of each stage of `flow` that reads no other."""
    return [length_of(stage) for stage in stages(flow) if not inputs_of(stage)]


def length_of(flow: Any) -> int | None:
    """Return the length of `flow`, or None if it has none."""
    try:
        return len(flow)
    except (NotImplementedError, TypeError):
        return None
