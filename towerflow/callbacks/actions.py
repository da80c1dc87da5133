"""Callbacks that run a user's function, command, thread or process."""

import contextlib
import functools
import inspect
import multiprocessing.process
import os
import re
import shlex
import signal
import subprocess
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch

from towerflow.callbacks.base import Callback, end_run_if_it_fails, innermost
from towerflow.utils import checks, concurrency, logger

Action = Callable[[Callback], Any] | None


class CallbackFactory(Callback):
    """A callback made of functions, each of which receives the callback."""

    def __init__(
        self,
        setup_graph: Action = None,
        before_train: Action = None,
        trigger: Action = None,
        after_train: Action = None,
    ) -> None:
        given = {"setup_graph": setup_graph, "before_train": before_train, "trigger": trigger}
        self._actions = {name: action for name, action in {**given, "after_train": after_train}.items() if action}
        for name, action in self._actions.items():
            checks.function(name, action)
        self._changes_model_at_start = bool(before_train)

    def _call(self, name: str) -> None:
        if name in self._actions:
            self._actions[name](self)

    def _setup_graph(self) -> None:
        self._call("setup_graph")

    def _before_train(self) -> None:
        self._call("before_train")

    def _trigger(self) -> None:
        self._call("trigger")

    def _after_train(self) -> None:
        self._call("after_train")


class RunOp(Callback):
    """Calls `op()` without gradients, and carries what it does to the model over to all towers.

    If `op` returns a function, as Tensorpack's factories return an op, that function takes its place.
    """

    _changes_model_at_start = True

    def __init__(
        self,
        op: Callable[[], Any],
        run_before: bool = True,
        run_as_trigger: bool = True,
        run_step: bool = False,
        verbose: bool = False,
    ) -> None:
        self._given = checks.function("op", op)
        self.run_before, self.run_as_trigger, self.run_step = run_before, run_as_trigger, run_step
        self.verbose = verbose

    def _setup_graph(self) -> None:
        self._op = self._given

    @torch.no_grad()
    def _run(self) -> None:
        if self.verbose:
            logger.info("Running %s.", getattr(self._given, "__name__", self._given))
        result = self._op()
        if self._op is self._given and (inspect.isroutine(result) or isinstance(result, functools.partial)):
            self._op = result
            result()
        self.trainer.broadcast()

    def _before_train(self) -> None:
        if self.run_before:
            self._run()

    def _trigger_step(self) -> None:
        if self.run_step:
            self._run()

    def _trigger(self) -> None:
        if self.run_as_trigger:
            self._run()


class RunUpdateOps(Callback):
    """Does nothing but say so. It exists for Tensorpack scripts that list it in `extra_callbacks`."""

    def _setup_graph(self) -> None:
        logger.info("RunUpdateOps has no effect: forward updates BatchNorm's statistics itself.")


class SendStat(Callback):
    """Runs a shell command, or a list of arguments, in which `{name}` and `{name:.3f}` are the latest stats."""

    TIMEOUT_SECONDS = 60.0

    def __init__(self, command: str | Sequence[str], names: str | Sequence[str]) -> None:
        self.command, self.names = command, checks.names("names", names)
        self._parts = checks.names("command", command)
        choices = "|".join(map(re.escape, self.names)) or "(?!)"
        # Other braces stay as they are, for JSON and ${HOME}, unless the command escapes them as str.format does.
        escapes = r"|\{\{|\}\}" if any(re.search(rf"\{{\{{(?!({choices})[:}}])", p) for p in self._parts) else ""
        self._field = re.compile(rf"\{{({choices})(?::([^{{}}]*))?\}}{escapes}")
        used = {match[1] for part in self._parts for match in self._field.finditer(part)}
        if unused := [name for name in self.names if name not in used]:
            logger.warning("SendStat's command has no {%s}, so that stat is not sent.", unused[0])
        self._fill(dict.fromkeys(self.names, 0.0))  # a bad format fails now

    def _fill(self, stats: dict[str, float]) -> str | list[str]:
        def text(match: re.Match[str]) -> str:
            if match[1] is None:
                return match[0][0]
            value = format(stats[match[1]], match[2] or "")
            return shlex.quote(value.strip()) if isinstance(self.command, str) else value

        filled = [self._field.sub(text, part) for part in self._parts]
        return filled[0] if isinstance(self.command, str) else filled

    def _trigger(self) -> None:
        try:
            command = self._fill({name: self.trainer.monitors.get_latest(name) for name in self.names})
            self._execute(command)
        except (KeyError, OSError, subprocess.SubprocessError) as error:
            logger.error("SendStat failed, and training goes on: %s", error)

    def _execute(self, command: str | list[str]) -> None:
        shell = isinstance(command, str)
        with subprocess.Popen(command, shell=shell, stdin=subprocess.DEVNULL, start_new_session=True) as process:
            try:
                if code := process.wait(self.TIMEOUT_SECONDS):
                    raise subprocess.SubprocessError(f"its command exited with status {code}.")
            except subprocess.TimeoutExpired:  # whose text would log the command, and any token in it
                raise subprocess.SubprocessError(f"its command took over {self.TIMEOUT_SECONDS:g} seconds.") from None
            finally:
                if process.poll() is None:
                    os.killpg(process.pid, signal.SIGKILL) if hasattr(os, "killpg") else process.kill()


class StartProcOrThread(Callback):
    """Starts threads or processes before training, and ends the run if one of them fails.

    With `stop_at_last`, it ends the processes afterwards, and calls `stop()` on anything else that has it.
    """

    def __init__(self, startable: Any, stop_at_last: bool = True) -> None:
        self._startables, self._stop_at_last = concurrency.as_list(startable), stop_at_last
        for item in self._startables:
            if not callable(getattr(item, "start", None)) or isinstance(item, type):
                raise TypeError(f"StartProcOrThread takes threads and processes, not {item!r}.")

    def _setup_graph(self) -> None:
        self._watcher: threading.Thread | None = None
        self._over = threading.Event()

    def _before_train(self) -> None:
        processes = [item for item in self._startables if isinstance(item, multiprocessing.process.BaseProcess)]
        for item in self._startables:
            if getattr(item, "ident", None) is None:
                end_run_if_it_fails(item, self.trainer)
                concurrency.start_proc_mask_signal(item)
            elif not item.is_alive():
                raise ValueError(f"{item.name} has run already, and cannot start again. Make one for each launch.")
        if processes:
            self._watcher = threading.Thread(target=self._watch, args=(processes,), daemon=True)
            self._watcher.start()

    def _watch(self, processes: list[Any]) -> None:
        while not self._over.wait(0.1):
            with contextlib.suppress(ValueError):  # its owner has closed it
                if dead := next((process for process in processes if process.exitcode), None):
                    # A stop signal to the whole group ends them too, and the run must then still be saved.
                    if not self._over.wait(0.5) and not self.trainer.stop_signals.received:
                        self.trainer.fail(f"The process {dead.name} ended with status {dead.exitcode}.")
                    return

    def _after_train(self) -> None:
        self._over.set()
        if self._watcher:
            self._watcher.join()
        for item in self._startables if self._stop_at_last else ():
            if isinstance(item, multiprocessing.process.BaseProcess):
                concurrency.end_process(item)
            elif callable(getattr(item, "stop", None)):
                item.stop()
                if isinstance(item, threading.Thread) and item.is_alive():
                    item.join(concurrency.JOIN_SECONDS)
                    if item.is_alive():
                        logger.warning("The thread %s did not stop. Its loop should check stopped().", item.name)


def runs_users_code(callback: Callback) -> bool:
    """Return whether the callback is the user's own or calls their function. Subclasses of other built-ins aren't."""
    built_in = next(kind for kind in type(innermost(callback)).__mro__ if kind.__module__.startswith("towerflow."))
    return built_in in (Callback, CallbackFactory, RunOp)
