"""Running a device's towers side by side, so that they can meet at collectives.

Exactly one tower runs at a time, in tower order. The first runs in the device's own thread. Only when it comes to a
collective does it start the others, each in a thread, and take them as far as the same call.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol, TypeVar, cast

import torch

from towerflow.comm.base import Communicator
from towerflow.errors import TowerError
from towerflow.processes import process
from towerflow.ranks.calls import Call, check_agreement, place_of_caller
from towerflow.ranks.private_c10d import is_in_accumulation_hook, outside_compiler
from towerflow.torch_utils.tensors import is_strided
from towerflow.utils import linux, seeding
from towerflow.utils.concurrency import join_briefly

T = TypeVar("T")
Parts = list[list[torch.Tensor]]  # each rank's tensors
Combine = Callable[[Parts, list[Any]], T]  # takes the parts and each rank's note


class Switcher(Protocol):
    """Keeps apart what a device's towers would otherwise share: generators, gradients and the model's state."""

    def suspend(self, with_gradients: bool = True) -> Any:
        """Take the running tower's share out of the model, and return it."""

    def resume(self, held: Any) -> None:
        """Put back what `suspend` returned or, for None, get ready for a tower that has not started."""


class _Abandoned(BaseException):
    """Unwinds a tower's thread after the step has failed."""


class _Here(threading.local):
    """The calling thread's tower. `world` is None wherever there is no process group."""

    world: "World | None" = None
    rank = 0
    is_isolated = False  # whether it is a tower under a trainer whose towers cannot meet


here = _Here()
_CPU = torch.device("cpu")
_backward_in_this_thread = functools.partial(torch.autograd.set_multithreading_enabled, False)


class TowerThread:
    """Runs one job after another, and only while its caller waits. It is kept, as cuDNN's tuning is per thread."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._default_device = device, torch.get_default_device()
        self._may_run, self._has_paused = threading.Lock(), threading.Lock()
        self._may_run.acquire()
        self._has_paused.acquire()
        self.job: Callable[[], None] | None = None  # None again once it is done
        self._error: BaseException | None = None
        self._is_closed, self._activity = False, ""
        if device.type == "cpu":
            linux.share_heaps_among_threads()
        self._thread = threading.Thread(target=self._serve, name="towerflow-rank", daemon=True)
        self._thread.start()

    def _serve(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)
        with self._default_device if self._default_device.type == "cuda" else contextlib.nullcontext():
            while self._may_run.acquire() and not self._is_closed:
                assert self.job is not None
                try:
                    self.job()
                except BaseException as error:
                    self._error = error
                self.job = None
                if self._is_closed:
                    return
                self._has_paused.release()

    def advance(self) -> None:
        """Let the job run until it pauses or ends. Its error is raised here."""
        activity, owner = process.set_activity(self._activity), seeding.hand_globals_to(self._thread)
        try:
            with process.waiting_for(self._thread):
                self._may_run.release()
                self._has_paused.acquire()
        finally:
            self._activity = process.set_activity(activity)
            seeding.hand_globals_to(owner)
        if (error := self._error) is not None:
            self._error = None
            raise error

    def pause(self) -> None:
        """In the job, wait for the next `advance`."""
        if not self._is_closed:
            self._has_paused.release()
            self._may_run.acquire()
        if self._is_closed:
            raise _Abandoned

    def close(self) -> None:
        """End the thread, and with it any job that is paused."""
        self._is_closed = True
        if self._may_run.locked():
            self._may_run.release()
        join_briefly([self._thread])


class World:
    """The `towers` that run in one step, on all devices, of which this device has its `own`.

    `threads` are the device's, and more are added to them as needed. A device with one tower needs no `switcher`.
    """

    def __init__(
        self,
        towers: Sequence[int],
        own: Sequence[int],
        switcher: Switcher | None,
        comm: Communicator,
        threads: list[TowerThread],
        step: int,
    ) -> None:
        self.size, self._towers, self._own = len(towers), towers, own
        self._switcher, self._comm, self._all_threads, self._step = cast(Switcher, switcher), comm, threads, step
        self._threads: dict[int, TowerThread] = {}  # of the towers that were started early
        self._held: dict[int, Any] = {}
        self._calls: dict[int, tuple[Call, list[torch.Tensor]]] = {}
        self._result: Any = None
        self._failure: BaseException | None = None

    def run(self, tower: int, job: Callable[[int], None]) -> None:
        """Take a tower's `job(tower)` to its end. Call it for each of this device's, in order and with the same job."""
        self._job = job
        if tower in self._threads:
            earlier = self._switcher.suspend(with_gradients=False)  # to which this tower adds its own
            self._advance(tower)
            self._switcher.resume(earlier)
        else:
            self._run_here(tower)
        del self._job  # or it and the step would keep each other alive
        if self._failure:  # the user's code has caught it
            raise self._failure
        if tower in self._calls:
            check_agreement({self._own[0]: None, tower: self._calls[tower][0]}, self._step)

    def _run_here(self, tower: int) -> None:
        here.world, here.rank = self, self._towers.index(tower)
        try:
            if self._comm.device == _CPU:
                self._job(tower)
            else:
                with _backward_in_this_thread():
                    self._job(tower)
        finally:
            here.world, here.rank = None, 0

    def _advance(self, tower: int) -> None:
        self._switcher.resume(self._held.get(tower))
        self._threads[tower].advance()
        if self._threads[tower].job:
            self._held[tower] = self._switcher.suspend()

    def meet(self, call: Call, tensors: list[torch.Tensor], combine: Combine[T]) -> T:
        """Wait until every tower has made this call, and return what `combine` makes of all their tensors."""
        tower = self._towers[here.rank]
        if tower in self._threads:
            self._calls[tower] = call, tensors
            self._threads[tower].pause()
            return self._result
        if self._failure:
            raise self._failure
        try:
            if tower != self._own[0]:
                check_agreement({self._own[0]: None, tower: call}, self._step)
            self._calls[tower] = call, tensors
            self._bring_others()
            self._result = self._exchange(combine)
        except BaseException as error:
            self._failure = error
            raise
        return self._result

    def _bring_others(self) -> None:
        if others := self._own[1:]:
            if not self._threads:
                self._all_threads += [TowerThread(self._comm.device) for _ in others[len(self._all_threads) :]]
                self._threads = dict(zip(others, self._all_threads, strict=False))
                for tower, thread in self._threads.items():
                    thread.job = functools.partial(self._run_here, tower)
            first = self._switcher.suspend()
            for tower in others:
                self._advance(tower)
                if tower not in self._calls:
                    check_agreement({own: call for own, (call, _) in self._calls.items()} | {tower: None}, self._step)
            self._switcher.resume(first)

    def _exchange(self, combine: Combine[T]) -> T:
        own, self._calls = self._calls, {}
        calls: dict[int, Any] = dict.fromkeys(self._towers)
        parts: dict[int, list[torch.Tensor]] = {}
        for device in filter(None, self._comm.exchange(own)):
            for tower, (call, tensors) in device.items():
                calls[tower], parts[tower] = call, tensors
        check_agreement(calls, self._step)
        return combine([parts[tower] for tower in self._towers], [call.note for call in calls.values()])


class _WorldOfOne:
    """A tower that meets only itself."""

    size = 1

    def meet(self, call: Call, tensors: list[torch.Tensor], combine: Combine[T]) -> T:
        """Return what `combine` makes of this tower's tensors."""
        return combine([tensors], [call.note])


@contextlib.contextmanager
def alone() -> Iterator[None]:
    """Make this thread the only rank within the block, for a trial of code that needs a process group."""
    here.world, here.rank = cast(World, _WorldOfOne()), 0
    try:
        with _backward_in_this_thread():
            yield
    finally:
        here.world = None


@contextlib.contextmanager
def isolated() -> Iterator[None]:
    """Mark the block as a tower's forward under a trainer whose towers cannot meet."""
    here.is_isolated = True
    try:
        yield
    finally:
        here.is_isolated = False


@outside_compiler
def collective(
    name: str, arguments: tuple[Any, ...], tensors: Sequence[torch.Tensor], combine: Combine[T], note: Any = None
) -> T:
    """Meet the other towers with copies of `tensors`, and return what `combine` makes of all of theirs.

    `combine` runs once on each device, so it must not depend on the rank, and no tower may write to its result.
    """
    if (world := here.world) is None:
        raise RuntimeError(f"{name} was called on the towers' process group, outside a tower's forward and backward.")
    if is_in_accumulation_hook():  # torch holds a lock there, which the next tower would wait for
        raise TowerError(
            f"{name} is not supported in a hook on a parameter that has a register_post_accumulate_grad_hook. "
            "The trainer averages the gradients itself; to change the result, use the model's before_update()."
        )
    torch.clear_autocast_cache()  # all threads share it, so its contents would depend on which towers share a device
    copies = [t.detach().clone(memory_format=torch.contiguous_format if is_strided(t) else None) for t in tensors]
    return world.meet(Call(name, arguments, note, place_of_caller()), copies, combine)
