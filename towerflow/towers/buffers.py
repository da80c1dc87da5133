"""A model's buffers, which `forward` may change in place or replace."""

from collections.abc import Callable

import torch

Values = list[torch.Tensor | None]
Layout = list[tuple[torch.dtype, tuple[int, ...]] | None]
Packed = tuple[Layout, dict[torch.dtype, torch.Tensor]]


class Buffers:
    def __init__(self, model: torch.nn.Module) -> None:
        self._slots = [(module._buffers, name) for module in model.modules() for name, _ in module._buffers.items()]
        # Writing only to these never touches a tensor that `forward` made a buffer point at.
        self._homes = self.current()

    def __bool__(self) -> bool:
        return bool(self._slots)

    def current(self) -> Values:
        return [buffers[name] for buffers, name in self._slots]

    @torch.no_grad()
    def copy(self) -> Values:
        return [None if value is None else value.clone() for value in self.current()]

    @torch.no_grad()
    def assign(self, values: Values) -> None:
        for index, ((buffers, name), value) in enumerate(zip(self._slots, values, strict=True)):
            home = self._homes[index]
            if home is None or value is None or home.shape != value.shape or home.dtype != value.dtype:
                home = self._homes[index] = None if value is None else value.clone()
            else:
                home.copy_(value)
            buffers[name] = home

    def layout(self) -> Layout:
        return [None if value is None else (value.dtype, tuple(value.shape)) for value in self.current()]

    @torch.no_grad()
    def flatten(self) -> dict[torch.dtype, torch.Tensor]:
        by_dtype: dict[torch.dtype, list[torch.Tensor]] = {}
        for value in self.current():
            if value is not None:
                by_dtype.setdefault(value.dtype, []).append(value.flatten())
        return {dtype: torch.cat(values) for dtype, values in by_dtype.items()}

    def assign_flat(self, layout: Layout, receive: Callable[[torch.dtype, int], torch.Tensor]) -> None:
        """`receive(dtype, size)` gives each tensor of another device's `flatten`, in order."""
        sizes: dict[torch.dtype, list[int]] = {}
        for dtype, shape in filter(None, layout):
            sizes.setdefault(dtype, []).append(torch.Size(shape).numel())
        pieces = {dtype: iter(receive(dtype, sum(counts)).split(counts)) for dtype, counts in sizes.items()}
        self.assign([entry and next(pieces[entry[0]]).view(entry[1]) for entry in layout])

    def pack(self) -> Packed:
        """A copy in a few tensors, which a message carries far faster than many."""
        return self.layout(), self.flatten()

    def unpack(self, packed: Packed) -> None:
        self.assign_flat(packed[0], lambda dtype, size: packed[1][dtype])


def packed_size(packed: Packed) -> int:
    return sum(flat.nbytes for flat in packed[1].values())
