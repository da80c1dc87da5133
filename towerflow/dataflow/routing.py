"""Bases for stages that hand other flows' datapoints on unchanged, so that shortcuts reach through them."""

from collections.abc import Iterator
from typing import Any

from towerflow.dataflow.stage import Stage, Wrapper, is_addressable, one_pass


class Router(Stage):
    """A flow whose datapoints are other flows', unchanged."""

    def _route(self, lap: int, index: int) -> tuple[Any, int, int]:
        """The flow, pass and index that a datapoint comes from."""
        raise NotImplementedError

    def _read(self, lap: int, index: int) -> Any:
        flow, lap, index = self._route(lap, index)
        return flow._read(lap, index)

    def _read_parts(self, lap: int, index: int, wanted: range, parts: int) -> list[Any]:
        flow, lap, index = self._route(lap, index)
        return flow._read_parts(lap, index, wanted, parts)


class PassThrough(Wrapper, Router):
    """A flow with the datapoints, and the seed, of its input."""

    _shapes_data = False

    def _can_address(self) -> bool:
        return is_addressable(self.ds)

    def _route(self, lap: int, index: int) -> tuple[Any, int, int]:
        return self.ds, lap, index

    def _read_batch(self, lap: int, rows: range) -> Any:
        return self.ds._read_batch(lap, rows)

    def _stream(self) -> Iterator[Any]:
        return one_pass(self.ds)
