"""Looking at every step's inputs and outputs."""

import zipfile
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from towerflow.callbacks.base import Callback, RunContext, RunValues
from towerflow.folders import files
from towerflow.utils import checks, logger


class _Fetcher(Callback):
    """A callback that fetches the named inputs and outputs at every step."""

    def __init__(self, names: str | Sequence[str]) -> None:
        self._names = checks.names("names", names)

    def _before_run(self, ctx: RunContext) -> Any:
        return self._names


class TensorPrinter(_Fetcher):
    """Logs the named values after every step."""

    def _after_run(self, ctx: RunContext, values: RunValues) -> None:
        for name, value in zip(self._names, values.results, strict=True):
            logger.info("Step %d, %s: %s", self.global_step, name, value)


class DumpTensors(_Fetcher):
    """Writes the named values to `DumpTensor-<global_step>.npz`. A ragged one is stored as `name/0`, `name/1`..."""

    def _setup_graph(self) -> None:
        self._folder = self._log_folder()

    def _after_run(self, ctx: RunContext, values: RunValues) -> None:
        path = self._folder / f"DumpTensor-{self.global_step}.npz"
        # np.savez would take an input named "file" for its own argument.
        with files.replacing(path, durable=False) as file, zipfile.ZipFile(file, "w") as archive:
            for name, value in zip(self._names, values.results, strict=True):
                for key, array in _arrays(name, value):
                    with archive.open(f"{key}.npy", "w", force_zip64=True) as entry:
                        np.lib.format.write_array(entry, array)


def _arrays(name: str, value: Any) -> Iterator[tuple[str, np.ndarray]]:
    if isinstance(value, Mapping) or (isinstance(value, (list, tuple)) and not all(map(np.isscalar, value))):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _arrays(f"{name}/{key}", item)
    elif value is not None:
        array = np.asarray(value)
        yield name, array.astype(str) if array.dtype.hasobject else array
