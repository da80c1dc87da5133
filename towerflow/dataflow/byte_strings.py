"""A compact list of millions of byte strings, such as file names."""

import array
from collections.abc import Iterable

import numpy as np


class ByteStrings:
    """Holds `strings` in two arrays, so that there is no object for each and processes can share the memory."""

    def __init__(self, strings: Iterable[bytes]) -> None:
        content, ends = bytearray(), array.array("q", [0])
        for string in strings:
            content += string
            ends.append(len(content))
        self._content, self._ends = np.frombuffer(content, np.uint8), np.frombuffer(ends, np.int64)

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, number: int) -> bytes:
        return self._content[self._ends[number] : self._ends[number + 1]].tobytes()
