"""Cutting a flow's documents into rows of one length, so that no token is lost or repeated."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from towerflow.dataflow import datapoints
from towerflow.dataflow.base import Transient, UnknownLength, source_lengths, state_of
from towerflow.dataflow.stage import Wrapper, note_origin, one_pass, trace_last
from towerflow.dataflow.stream import can_seek, position_of, seek
from towerflow.utils import checks

Units = Callable[[Any], Any]  # makes a datapoint a sequence of what is counted, which must not share its memory


class Regrouping(Wrapper):
    """The base class of stages that can cut their input into equal groups, and keep the rest for the next pass.

    The position holds no data. It is the input's from before the datapoint in which the last group ended, with `count`
    units of that datapoint used. `served` passes have ended since.
    """

    _groups = Transient[Iterator[list[Any] | None]](is_positional=True)

    def _lose_nothing(self) -> None:
        self.loses_nothing = self.spans_passes = self.tracks_input = True
        self.keeps_passes = False

    def _regrouped_pass(self, size: int, units: Units) -> Iterator[list[Any]]:
        """Yield a pass of groups. Each is a list of pieces of datapoints, which have `size` units together."""
        state = state_of(self)
        groups = self._groups = self._groups or self._all_groups(size, units)
        while not state.cursor:  # set once the pass has ended
            try:
                group = next(groups)
            except BaseException:
                self._groups = None  # which has ended with its error
                raise
            if group is None:
                state.cursor = 1
            else:
                yield group

    def _all_groups(self, size: int, units: Units) -> Iterator[list[Any] | None]:
        """Yield the groups of all passes, with None after each pass."""
        state, is_seekable = state_of(self), can_seek(self.ds)
        if known := self.input_positions:
            seek(self.ds, known[0], mid_pass=True)
        self.input_positions = [before := position_of(self.ds)]
        pieces, room, used, ends = list[Any](), size, state.count, 0
        while True:
            for datapoint in one_pass(self.ds):
                try:
                    whole = units(datapoint)
                except Exception as error:
                    note_origin(error, trace_last(self.ds)[0])
                    raise
                while used < len(whole):
                    pieces.append(piece := whole[used : used + room])
                    used, room = used + len(piece), room - len(piece)
                    if not room:
                        self.input_positions, state.count, state.served, ends = [before], used, 0, 0
                        yield pieces
                        pieces, room = [], size
                used, before = 0, position_of(self.ds) if is_seekable else before
            state_of(self.ds).leave_pass()
            before, ends, self.left_over = position_of(self.ds), ends + 1, size - room
            if ends > state.served:
                state.served = ends
                yield None


class PackedData(Regrouping):
    """Joins the token ids under `key` of all datapoints, and yields them in dicts of exactly `length`.

    Each dict has `key` and "position_ids", which start from 0 with each document and with each row. Nothing is put
    between documents. What is left at the end of a pass opens the next, so the flow has no length.
    """

    _always_streams = True

    def __init__(self, ds: Any, length: int, key: str = "input_ids") -> None:
        super().__init__(ds)
        self.length, self.key = checks.whole_number("length", length), key
        if key == "position_ids":
            raise ValueError("key names the tokens, and so cannot be 'position_ids'.")
        self._lose_nothing()

    def __len__(self) -> int:
        raise UnknownLength("PackedData has no length, as that would take reading all of its input.")

    def describe_order(self) -> dict[str, Any]:
        return {"packed length": self.length, "number of documents": str(source_lengths(self))}

    def _tokens(self, datapoint: Any) -> np.ndarray:
        value = datapoints.component(datapoint, self.key)
        try:
            tokens = np.asarray(value)
        except ValueError:  # it is ragged
            tokens = np.empty(())
        if tokens.ndim != 1 or (tokens.size and tokens.dtype.kind not in "iu"):
            raise TypeError(
                f"PackedData needs one document's token ids under {self.key!r}, as a flat list of integers, but got "
                f"{checks.quote(value, 60)}. Tokenise each text first, with MapData(..., one_to_one=True)."
            )
        return tokens.astype(np.int64)

    def _stream(self) -> Iterator[Any]:
        counting = np.arange(self.length, dtype=np.int64)
        for pieces in self._regrouped_pass(self.length, self._tokens):
            positions = np.concatenate([counting[: len(piece)] for piece in pieces])
            yield {self.key: np.concatenate(pieces), "position_ids": positions}
