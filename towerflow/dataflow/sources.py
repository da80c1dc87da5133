"""Flows over data that the program already holds or makes, and what the flows over files share with them."""

import array
import copy
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from towerflow.dataflow import datapoints
from towerflow.dataflow.base import Transient, UnknownLength, pass_listener_of, state_of
from towerflow.dataflow.stage import DataFromIterable, Stage
from towerflow.utils import checks, logger, seeding


class Shuffled(Stage):
    """The base class of indexed sources whose items come in a new order in each pass, if `shuffle` is set."""

    shuffle: bool
    _order_of_pass = Transient[tuple[tuple[int, int], np.ndarray]]()  # one value, as threads may share it

    def _item(self, number: int) -> Any:
        raise NotImplementedError

    def _order(self, pass_num: int) -> np.ndarray:
        if (known := self._order_of_pass) is None or known[0] != (pass_num, len(self)):
            rng = seeding.generator(seeding.derive(state_of(self).seed, "order", pass_num))
            known = self._order_of_pass = (pass_num, len(self)), rng.permutation(len(self))
        return known[1]

    def item_numbers(self, pass_num: int, rows: range) -> np.ndarray:
        """Return the numbers of the items at the indices `rows` of pass `pass_num`."""
        return self._order(pass_num)[rows.start : rows.stop] if self.shuffle else np.arange(rows.start, rows.stop)

    def item_number(self, pass_num: int, index: int) -> int:
        """Return the number of the item at `index` in pass `pass_num`."""
        return int(self._order(pass_num)[index]) if self.shuffle else index

    def read_at(self, pass_num: int, index: int) -> Any:
        if self.calls_user_code:
            seeding.seed_globals(seeding.derive(state_of(self).seed, pass_num, index))
        return self._item(self.item_number(pass_num, index))


class DataFromList(Shuffled):
    """Yields the items of a list, each of which is a datapoint."""

    def __init__(self, lst: Any, shuffle: bool = True) -> None:
        self.lst = lst
        self.shuffle = shuffle

    def __len__(self) -> int:
        return len(self.lst)

    def _item(self, number: int) -> Any:
        return copy.copy(self.lst[number])  # so that replacing a component leaves the list as it was


class DataFromArrays(Shuffled):
    """Yields `[a[i] for a in arrays]` for each row i."""

    def __init__(self, *arrays: Any, shuffle: bool = True) -> None:
        self.arrays = [np.asarray(array.cpu() if getattr(array, "is_cuda", False) else array) for array in arrays]
        self.shuffle = shuffle
        if len({array.shape[:1] for array in self.arrays}) != 1 or self.arrays[0].ndim == 0:
            raise ValueError(
                "DataFromArrays needs arrays with the same number of rows, such as (images, labels), "
                f"but their shapes are {[array.shape for array in self.arrays]}."
            )

    def __len__(self) -> int:
        return len(self.arrays[0])

    def _item(self, number: int) -> Any:
        return datapoints.copy_arrays([array[number] for array in self.arrays])

    def read_batch_at(self, pass_num: int, rows: range) -> Any:
        if any(array.dtype.kind not in "biufc" for array in self.arrays):
            return super().read_batch_at(pass_num, rows)
        numbers = self.item_numbers(pass_num, rows)
        # `take` is faster, but would first copy an array that is laid out in any other way.
        return [a.take(numbers, 0) if a.flags.c_contiguous and a.flags.aligned else a[numbers] for a in self.arrays]


class DataFromDataset(Shuffled):
    """Yields the items of anything with `__len__` and `__getitem__`, such as a torch Dataset."""

    calls_user_code = True

    def __init__(self, torch_dataset: Any, shuffle: bool = True) -> None:
        if not hasattr(torch_dataset, "__len__") or not hasattr(torch_dataset, "__getitem__"):
            raise TypeError(
                f"{type(torch_dataset).__name__} lacks __len__ or __getitem__. "
                "Pass an iterable dataset straight to BatchData."
            )
        if any(map(seeding.is_private_generator, getattr(torch_dataset, "__dict__", {}).values())):
            logger.warning(
                "%s holds a random generator. Copies in workers would repeat its draws, and a resumed run too. "
                "In __getitem__, draw from the global generators, which are seeded for each item.",
                type(torch_dataset).__name__,
            )
        self.dataset = torch_dataset
        self.shuffle = shuffle

    def __len__(self) -> int:
        return len(self.dataset)

    def read_at(self, pass_num: int, index: int) -> Any:
        if listener := pass_listener_of(self):
            length = len(self)
            listener(pass_num)
            if len(self) != length:
                raise ValueError(
                    f"set_epoch changed the length of {type(self.dataset).__name__} from {length} to {len(self)}, but "
                    "DataFromDataset needs one length for all passes. Read it with a DataLoader instead."
                )
        return super().read_at(pass_num, index)

    def _item(self, number: int) -> Any:
        item = self.dataset[number]
        return list(item) if type(item) is tuple else item


class _Calling:
    """An iterable that calls `function` for each pass."""

    def __init__(self, function: Any) -> None:
        self.function = function

    def __iter__(self) -> Iterator[Any]:
        return iter(self.function())


class DataFromGenerator(DataFromIterable):
    """Yields from an iterable, or from a function that returns a new one for each pass."""

    def __init__(self, gen: Any) -> None:
        super().__init__(_Calling(gen) if callable(gen) else gen)

    def __len__(self) -> int:
        raise UnknownLength("DataFromGenerator has no length.")


class DataFromQueue(DataFromGenerator):
    """Yields what is put into a queue, without end."""

    def __init__(self, queue: Any) -> None:
        super().__init__(self._forever)
        self.queue = queue
        self.is_rewindable = False

    def _forever(self) -> Iterator[Any]:
        while True:
            yield self.queue.get()


class FakeData(Stage):
    """Yields uniform noise, to measure speed. `dtype` and `domain` may be lists, with an entry for each shape."""

    _last_datapoint = Transient[list[np.ndarray]]()

    def __init__(
        self, shapes: Any, size: int = 1000, random: bool = True, dtype: Any = "float32", domain: Any = (0, 1)
    ) -> None:
        self.shapes = shapes
        self._size = checks.whole_number("size", size, minimum=0)
        self.random = random
        self.dtype = dtype if isinstance(dtype, (list, tuple)) else [dtype] * len(shapes)
        self.domain = domain if np.ndim(domain) == 2 else [domain] * len(shapes)
        if not len(shapes) == len(self.dtype) == len(self.domain):
            raise ValueError(f"FakeData has {len(shapes)} shapes, so give it as many dtypes and domains, or one.")

    def __len__(self) -> int:
        return self._size

    def read_at(self, pass_num: int, index: int) -> Any:
        state = state_of(self)
        point = None if self.random else self._last_datapoint
        if point is None:
            rng = seeding.generator(seeding.derive(state.seed, pass_num, index) if self.random else state.seed)
            kinds = zip(self.shapes, self.dtype, self.domain, strict=True)
            point = self._last_datapoint = [
                np.asarray(rng.uniform(span[0], span[1], shape), dtype) for shape, dtype, span in kinds
            ]
        return list(point)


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
