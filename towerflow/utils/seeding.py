"""Derived seeds, and the three global generators: Python's, NumPy's and torch's."""

import contextlib
import hashlib
import importlib
import random
import sys
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np

_GENERATORS = frozenset(("Random", "RandomState", "Generator"))  # Python's, NumPy's and torch's
# Only one thread may reseed the global generators, or it would change another's draws.
_owner = threading.main_thread()
_in_thread = threading.local()


def derive(*parts: int | str) -> int:
    """Return a 64-bit seed that depends on all of `parts`. The result never changes, as resumed runs rely on it."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "little")


def draw_seed() -> int:
    """Return a seed drawn from NumPy's global generator."""
    return int(np.random.randint(2**31))


class _NoEntropy(np.random.bit_generator.ISeedSequence):
    """Spares a generator that is about to be seeded the hashing of a first state, which takes 30 times as long."""

    def generate_state(self, n_words: int, dtype: Any = None) -> Any:
        return [1] * n_words


def generator(seed: int) -> np.random.RandomState:
    """Return a generator for a seed from `derive`. It is a RandomState, whose streams NumPy never changes."""
    rng = np.random.RandomState(np.random.MT19937(_NoEntropy()))  # type: ignore[arg-type]
    rng.seed(seed >> 32)
    return rng


def ambient_rng() -> np.random.RandomState:
    """Return this thread's generator for augmentors. Unlike the global ones, any thread can seed it."""
    if not hasattr(_in_thread, "rng"):
        _in_thread.rng = np.random.RandomState(0 if hasattr(_in_thread, "seed") else draw_seed())
    if (seed := vars(_in_thread).pop("seed", None)) is not None:
        _in_thread.rng.seed(seed >> 16 & 0xFFFFFFFF)
    return _in_thread.rng


def seed_ambient(seed: int) -> None:
    """Seed this thread's `ambient_rng`."""
    _in_thread.seed = seed  # put off, as most datapoints and steps never draw from it


def seed_globals(seed: int) -> None:
    """Seed this thread's `ambient_rng` and, if the thread owns them, the global generators."""
    seed_ambient(seed)
    if not owns_globals():
        return
    random.seed(seed)
    # NumPy and torch share an algorithm that reads 32 bits, so each gets its own half.
    np.random.seed(seed >> 32)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(seed)


def global_states() -> dict[str, Any]:
    """Return the global generators' states, with torch's only if torch has been imported."""
    states = {"python": random.getstate(), "numpy": np.random.get_state()}
    if torch := sys.modules.get("torch"):
        states["torch"] = torch.get_rng_state()
    return states


def set_global_states(states: dict[str, Any]) -> None:
    """Restore `states` from `global_states`, if this thread owns the global generators."""
    if not owns_globals():
        return
    random.setstate(states["python"])
    kind, key, *rest = states["numpy"]
    np.random.set_state((kind, key.tolist(), *rest))  # NumPy reads a list three times as fast
    if "torch" in states:
        sys.modules["torch"].set_rng_state(states["torch"])


@contextlib.contextmanager
def preserved_globals() -> Iterator[None]:
    """Restore the global generators' states when the block ends."""
    states = global_states()
    try:
        yield
    finally:
        set_global_states(states)


def global_generator(name: str) -> Any:
    """Return the global generator of "random", "numpy" or "torch"."""
    if name == "torch":
        return importlib.import_module(name).default_generator
    return random.random.__self__ if name == "random" else np.random.rand.__self__  # type: ignore[attr-defined]


def name_of_global(value: Any) -> str | None:
    """Return the name that `global_generator` knows `value` by, if it is one of those."""
    names = ("random", "numpy", "torch") if type(value).__name__ in _GENERATORS else ()
    return next((name for name in names if name in sys.modules and value is global_generator(name)), None)


def is_private_generator(value: Any) -> bool:
    """Return whether `value` is a random generator that no seed of towerflow's reaches, and whose copies repeat it."""
    return type(value).__name__ in _GENERATORS and name_of_global(value) is None


def owns_globals() -> bool:
    """Return whether this thread is the one that may reseed the global generators."""
    return threading.current_thread() is _owner


def hand_globals_to(thread: threading.Thread) -> threading.Thread:
    """Make `thread` the one that may reseed the global generators, and return the one that was."""
    global _owner
    previous, _owner = _owner, thread
    return previous


@contextlib.contextmanager
def owning_globals() -> Iterator[None]:
    """Let this thread reseed the global generators within the block."""
    previous = hand_globals_to(threading.current_thread())
    try:
        yield
    finally:
        hand_globals_to(previous)
