"""A model's buffers, which `forward` may change in place, resize or replace."""

from collections.abc import Callable
from typing import TypeGuard

import torch

from towerflow.torch_utils import model_tensors, private_torch, tensors

Values = list[torch.Tensor | None]
# Each buffer's type and shape. One that cannot be flattened, such as a sparse one, stands here itself.
Layout = list[tuple[torch.dtype, tuple[int, ...]] | torch.Tensor | None]
Added = dict[tuple[int, str], tuple[torch.Tensor | None, bool]]  # by module and name, with whether it is persistent
Packed = tuple[Layout, dict[torch.dtype, torch.Tensor]]
_FOREACH_TYPES = {torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.int64, torch.int32, torch.bool}


class Buffers:
    """Reads and writes all of a model's buffers at once. Those that are views of parameters are not written."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._modules = list(model.modules())
        self._tables = [module._buffers for module in self._modules if type(module._buffers) is dict]
        self._slots = [(module._buffers, name) for module in self._modules for name, _ in module._buffers.items()]
        self._device = next((parameter.device for parameter in model.parameters()), torch.device("cpu"))
        self._on_gpu = self._device.type == "cuda"  # where one kernel for all saves more than sorting them costs
        self._count = sum(map(len, self._tables))
        self._homes = self.current()  # the only tensors that are written to, as `forward` may point a buffer at any
        groups = model_tensors.overlapping([*model.parameters(), *model.buffers()]) if self._slots else []
        views = {id(tensor) for group in groups if isinstance(group[0], torch.nn.Parameter) for tensor in group}
        self._left_alone = {index for index, home in enumerate(self._homes) if id(home) in views}
        sharing = {id(tensor) for group in groups for tensor in group}  # one kernel must not write to them twice
        self._overlapping = {index for index, home in enumerate(self._homes) if id(home) in sharing}

    def __bool__(self) -> bool:
        return bool(self._slots)

    def added(self) -> Added:
        """Return the buffers registered after this object was made, as by `forward`. Other methods ignore them."""
        if sum(map(len, self._tables)) <= self._count:
            return {}
        known = {(id(buffers), name) for buffers, name in self._slots}
        return {
            (index, name): (value, name not in module._non_persistent_buffers_set)
            for index, module in enumerate(self._modules)
            for name, value in module._buffers.items()
            if (id(module._buffers), name) not in known
        }

    def set_added(self, wanted: Added) -> None:
        """Replace the buffers that `added` would return with those in `wanted`."""
        for index, name in self.added():
            delattr(self._modules[index], name)
        for (index, name), (value, persistent) in wanted.items():
            self._modules[index].register_buffer(name, value, persistent)

    def current(self) -> Values:
        """Return the buffers themselves, in a fixed order."""
        return [buffers[name] for buffers, name in self._slots]

    def replace(self, values: Values) -> None:
        """Make these very tensors the buffers."""
        for (buffers, name), value in zip(self._slots, values, strict=True):
            buffers[name] = value

    @torch.no_grad()
    def copy(self, values: Values | None = None) -> Values:
        """Return a clone of each buffer, in the order of `current`, or of each of these `values` for them."""
        values = self.current() if values is None else values
        together = {index: value for index, value in enumerate(values) if _is_plain(value)} if self._on_gpu else {}
        clones = dict(zip(together, private_torch.clone_each(list(together.values())), strict=True))
        return [clones[index] if index in clones else _clone(value) for index, value in enumerate(values)]

    @torch.no_grad()
    def assign(self, values: Values) -> None:
        """Give the buffers these `values`, in place where the shape and type allow, and else by replacing them."""
        targets, sources = [], []
        for index, ((buffers, name), value) in enumerate(zip(self._slots, values, strict=True)):
            home = self._homes[index]
            if home is None or value is None or home is not buffers[name] or not _fits(home, value):
                buffers[name] = self._homes[index] = _clone(value)
                self._left_alone.discard(index)
            elif index in self._left_alone or value is home:
                continue
            elif self._on_gpu and index not in self._overlapping and _is_plain(home) and _is_plain(value):
                targets.append(home)
                sources.append(value)
            else:
                home.copy_(value) if home.is_contiguous() and not home.is_inference() else tensors.write(home, value)
        private_torch.copy_each(targets, sources)

    def layout(self) -> Layout:
        """Return what `assign_flat` needs to cut the tensors of `flatten` back into buffers."""
        return [
            (value.dtype, tuple(value.shape)) if value is not None and tensors.is_strided(value) else _clone(value)
            for value in self.current()
        ]

    @torch.no_grad()
    def flatten(self) -> dict[torch.dtype, torch.Tensor]:
        """Return the values of the strided buffers, concatenated into one tensor for each dtype."""
        by_dtype: dict[torch.dtype, list[torch.Tensor]] = {}
        for value in self.current():
            if value is not None and tensors.is_strided(value):
                value = value.to(self._device) if self._on_gpu else value  # `forward` may have put it on the host
                by_dtype.setdefault(value.dtype, []).append(value.flatten())
        return {dtype: torch.cat(values) for dtype, values in by_dtype.items()}

    def assign_flat(self, layout: Layout, receive: Callable[[torch.dtype, int], torch.Tensor]) -> None:
        """Assign another device's buffers from its `layout`. `receive(dtype, size)` returns each flat tensor."""
        sizes: dict[torch.dtype, list[int]] = {}
        for dtype, shape in (entry for entry in layout if isinstance(entry, tuple)):
            sizes.setdefault(dtype, []).append(torch.Size(shape).numel())
        pieces = {dtype: iter(receive(dtype, sum(counts)).split(counts)) for dtype, counts in sizes.items()}
        self.assign([next(pieces[entry[0]]).view(entry[1]) if isinstance(entry, tuple) else entry for entry in layout])

    def pack(self) -> Packed:
        """Return a copy of the buffers in a few tensors, which a message carries far faster than many."""
        return self.layout(), self.flatten()

    def unpack(self, packed: Packed) -> None:
        """Assign the buffers from a result of `pack`."""
        self.assign_flat(packed[0], lambda dtype, size: packed[1][dtype])


def as_buffers(values: list[torch.Tensor]) -> Buffers:
    """Return any tensors as a model's buffers, so that they can travel as those do."""
    holder = torch.nn.ParameterList([torch.empty(0, device=values[0].device)])  # which tells the device
    holder._buffers.update({str(index): value for index, value in enumerate(values, 1)})
    return Buffers(holder)


def _clone(value: torch.Tensor | None) -> torch.Tensor | None:
    return None if value is None else value.clone()


def _is_plain(value: torch.Tensor | None) -> TypeGuard[torch.Tensor]:
    """Return whether the buffer can be copied in one kernel with others."""
    if type(value) is not torch.Tensor or value.dtype not in _FOREACH_TYPES:
        return False
    return tensors.is_strided(value) and value.is_contiguous() and not value.is_inference()


def _fits(home: torch.Tensor, value: torch.Tensor) -> bool:
    """Return whether `value` can be written into `home`. Sparse tensors are replaced instead."""
    is_plain = home.layout is value.layout is torch.strided and not home.is_nested
    return is_plain and home.shape == value.shape and home.dtype is value.dtype


def packed_size(packed: Packed) -> int:
    """Return the number of bytes in the flat tensors of a result of `Buffers.pack`."""
    return sum(flat.nbytes for flat in packed[1].values())
