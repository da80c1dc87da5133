"""Sending stats to Weights & Biases."""

import inspect
import itertools
from typing import Any

from towerflow.callbacks.tracking import Outcome, Stat, TrackingMonitor
from towerflow.utils import checks

_OWN_KEYWORDS = ("id", "resume", "resume_from", "fork_from", "reinit")
_EXIT_CODES = {"finished": 0, "failed": 1, "killed": 255}


def _wandb() -> Any:
    return checks.import_extra("wandb", "wandb")


class WandbMonitor(TrackingMonitor):
    """Sends scalars and images to a run in a Weights & Biases project. A resumed run continues the same one.

    The end of training waits at most `timeout` seconds for the server. Other keywords go to `wandb.init`.
    """

    _import_client = staticmethod(_wandb)

    def __init__(self, project: str, name: str | None = None, *, timeout: float = 30, **keywords: Any) -> None:
        super().__init__(timeout)
        if not isinstance(project, str) or not project:
            raise ValueError(f"project must be a name, not {project!r}.")
        wandb = _wandb()
        known = inspect.signature(wandb.init).parameters.keys() - _OWN_KEYWORDS
        for keyword in keywords.keys() - known:
            if keyword in _OWN_KEYWORDS:
                raise TypeError(f"{self} sets {keyword} itself, so that a resumed run continues. Leave it out.")
            raise TypeError(f"wandb.init has no keyword {keyword!r}. {checks.suggest(keyword, known)}")
        settings = keywords.pop("settings", None) or {}
        if isinstance(settings, wandb.Settings):
            settings = {field: getattr(settings, field) for field in settings.model_fields_set}
        # Without it, the client would keep the program from exiting for as long as the server is away.
        settings = {"finish_timeout": self._timeout, **settings}
        wandb.Settings(**{**settings, "project": project, "mode": keywords.get("mode") or "online"})  # checks them
        self._name, self._keywords = name, {**keywords, "project": project, "settings": settings}

    def _open(self, key: str, name: str) -> "_Run":
        run = _wandb().init(**self._keywords, name=self._name or name, id=key, resume="allow", reinit="create_new")
        # W&B's own step may never go back, and a resumed run's does.
        run.define_metric("*", step_metric="global_step")
        return _Run(run)


class _Run:
    """A TrackedRun in Weights & Biases."""

    def __init__(self, run: Any) -> None:
        self._run = run

    def add_scalars(self, stats: list[Stat]) -> None:
        """Log `stats`, in one row for each step."""
        for step, group in itertools.groupby(stats, lambda stat: stat.step):
            self._run.log({**{stat.name: stat.value for stat in group}, "global_step": step})

    def add_image(self, stat: Stat) -> None:
        """Log the image in `stat`."""
        self._run.log({stat.name: _wandb().Image(stat.value), "global_step": stat.step})

    def end(self, outcome: Outcome) -> None:
        """Finish the run with the exit code that stands for `outcome`."""
        self._run.finish(_EXIT_CODES[outcome])
