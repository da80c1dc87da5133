"""Tensorpack's session settings. Of these, PyTorch has only the cap on GPU memory."""

from dataclasses import dataclass

from towerflow.utils import checks


@dataclass
class SessionConfig:
    """The fraction of each GPU's memory that a process may allocate."""

    mem_fraction: float


def get_default_sess_config(mem_fraction: float = 0.99) -> SessionConfig:
    """Return a config that lets a process allocate at most `mem_fraction` of each GPU's memory."""
    if not 0 < mem_fraction <= 1:
        raise ValueError(f"mem_fraction must be above 0 and at most 1, not {mem_fraction!r}.")
    return SessionConfig(float(mem_fraction))


class NewSessionCreator:
    """Carries a `get_default_sess_config()` to the `session_creator` of a TrainConfig or a PredictConfig."""

    def __init__(self, target: str = "", config: SessionConfig | None = None) -> None:
        if target:
            raise ValueError("target names a TensorFlow server, which towerflow does not have. Leave it out.")
        checks.instance("config", config, SessionConfig | None, "get_default_sess_config(fraction)")
        self.config = config

    @property
    def mem_fraction(self) -> float | None:
        """Return the cap on GPU memory as a fraction, or None if there is none."""
        return self.config.mem_fraction if self.config else None
