"""Turning a datapoint into the arguments of `forward` on a device, by way of pinned memory for a GPU."""

import contextlib
import functools
import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from towerflow.dataflow import rows
from towerflow.dataflow.datapoints import copy_arrays, loses_whole_units
from towerflow.dataflow.input_source import StagingInput
from towerflow.dataflow.stage import Staging
from towerflow.model import ModelDesc, input_signature
from towerflow.torch_utils import tensors
from towerflow.utils import nested, notices
from towerflow.utils.nested import is_opaque, map_leaves

Casts = dict[torch.dtype, torch.dtype]
_STEPS_STAGED = 2
_NEVER_CAST = tuple(map(np.dtype, (np.float32, np.int64, np.uint8)))
_received: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()  # pinned storages, by address


def casts_for(model: torch.nn.Module, cast_inputs: bool = True) -> Casts:
    """Return the dtypes to cast inputs to. A lone float64 number among the weights does not make a float64 model."""
    if not cast_inputs:
        return {}
    weights = [parameter for parameter in model.parameters() if parameter.is_floating_point() or parameter.is_complex()]
    weights = [parameter for parameter in weights if parameter.numel() > 1] or weights
    is_double = any(parameter.dtype in (torch.float64, torch.complex128) for parameter in weights)
    return {torch.int32: torch.int64} | ({} if is_double else {torch.float64: torch.float32})


@dataclass
class Inputs:
    """The components of one tower's datapoint, as tensors on the host."""

    args: list[Any]
    kwargs: dict[str, Any]
    names: list[str]  # of `args`
    is_flat: bool = False  # whether every component is known to be a tensor

    def by_name(self) -> dict[str, Any]:
        """Return every component under the name of its parameter in `forward`."""
        return {**dict(zip(self.names, self.args, strict=True)), **self.kwargs}

    def replace(self, by_name: dict[str, Any]) -> None:
        """Take the components from what `by_name` returned, after a hook has changed it."""
        self.args = [by_name.pop(name) for name in self.names]
        self.kwargs, self.is_flat = by_name, False

    def is_empty(self) -> bool:
        """Return whether no component has a row. An empty one among others, such as no boxes, is still data."""
        if self.is_flat and self.args[0].numel():  # the common case
            return False
        for value in (*self.args, *self.kwargs.values()):  # noqa: SIM110  (faster than a generator)
            if not rows.has_no_rows(value):
                return False
        return True


def _allocate_pinned(device: torch.device, size: int) -> np.ndarray:
    """Return pinned bytes to receive a data process's arrays into, sparing a copy. Any thread may call it."""
    with torch.cuda.device(device):  # a new thread would pin memory through GPU 0
        buffer = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)
    _received[buffer.data_ptr()] = buffer.untyped_storage()
    return buffer.numpy()


def _as_received(tensor: torch.Tensor) -> torch.Tensor | None:
    """Return `tensor` as a view of its pinned storage, or None if it does not lie in one piece in such memory.

    torch knows an upload's memory by its storage, and reuses it only once the upload is over.
    """
    address = tensor.data_ptr()
    for reference in _received.valuerefs() if tensor.is_contiguous() and not any(tensors.signs_of(tensor)) else ():
        if (storage := reference()) is not None and 0 <= (start := address - storage.data_ptr()) < storage.nbytes():
            offset, rest = divmod(start, tensor.element_size())
            strides = torch.empty(tensor.shape, device="meta").stride()
            return None if rest else tensors.view_of(storage, tensor.dtype, offset, tensor.shape, strides)
    return None


def _fresh_tensor(leaf: Any, pinned: bool, casts: Casts) -> Any:
    """Return a copy, as alignment and strides change bits and `forward` may write to inputs. An upload is one too."""
    if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biufc":
        try:
            leaf = torch.from_numpy(leaf if leaf.flags.writeable else leaf.copy())
        except ValueError:  # torch takes neither negative strides nor another byte order
            leaf = torch.from_numpy(np.array(leaf, leaf.dtype.newbyteorder("="), order="C"))
    elif not isinstance(leaf, torch.Tensor):
        return copy_arrays(leaf) if is_opaque(leaf) else leaf
    elif leaf.layout is not torch.strided or leaf.is_nested:
        return leaf
    elif leaf.requires_grad:
        return _fresh_tensor(leaf.detach(), pinned, casts).requires_grad_()
    dtype = casts.get(leaf.dtype)
    if dtype is torch.float32 and loses_whole_units(leaf):
        notices.warn_once(
            "A float64 input has values that are off by whole units in float32, as Unix times are. "
            "To keep every input's type, set cast_inputs=False."
        )
    if pinned and type(leaf) is torch.Tensor and leaf.is_cpu:
        if not dtype and (received := _as_received(leaf)) is not None:
            return received
        return torch.empty(leaf.shape, dtype=dtype or leaf.dtype, device="cpu", pin_memory=True).copy_(leaf)
    if dtype:
        return leaf.to(dtype, memory_format=torch.contiguous_format)
    return leaf.clone(memory_format=torch.contiguous_format)


def _moves_itself(value: Any) -> bool:
    """Return whether `value` has its own `to`. A PackedSequence, for one, keeps its lengths on the host."""
    return not isinstance(value, Mapping) and callable(getattr(type(value), "to", None))


def _move(value: Any, device: torch.device) -> Any:
    if device.type == "cpu" and not isinstance(value, torch.Tensor):
        return value
    moved = value.to(device) if _moves_itself(value) else None
    return value if moved is None else moved  # some objects move in place


def tensors_on(device: torch.device, datapoint: Any, casts: Casts) -> Any:
    """Return a copy of `datapoint` as tensors on `device`, with `casts` applied. It serves work outside the steps."""
    own = map_leaves(lambda leaf: _fresh_tensor(leaf, False, casts), rows.unmarked(datapoint), is_opaque)
    return map_leaves(lambda leaf: _move(leaf, device), own, _moves_itself)


def staging_for(flow: Any, device: torch.device | None, per_step: int) -> Staging | None:
    """Return how to prefetch `flow`, or None. A step takes `per_step` datapoints, all on `device` if that is given."""
    allocate = functools.partial(_allocate_pinned, device) if device and device.type == "cuda" else None
    if isinstance(flow, StagingInput):
        prepare = functools.partial(_stage, device) if device else copy_arrays
        return Staging(flow.nr_stage * per_step, allocate, prepare)
    return Staging(_STEPS_STAGED * per_step, allocate) if allocate else None


def _stage(device: torch.device, datapoint: Any) -> Any:
    """Make the copies that `to_host` would, in any thread and ahead of time. Casts are left to it."""

    def stage(leaf: Any) -> Any:
        if (tensor := _fresh_tensor(leaf, device.type == "cuda", {})) is leaf:
            return copy_arrays(leaf)
        if isinstance(tensor, torch.Tensor):
            tensor._is_staged = True  # type: ignore[attr-defined]
        return tensor

    # A new thread would pin memory through GPU 0.
    with torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
        return map_leaves(stage, datapoint, is_opaque)


class Stager:
    """Turns datapoints into the arguments of one model's `forward`, first on the host and then on its device."""

    def __init__(self, model: ModelDesc, device: torch.device, cast_inputs: bool) -> None:
        self._signature = input_signature(model)
        self._device, self._casts = device, casts_for(model, cast_inputs)
        self._names: dict[Any, list[str]] = {}
        self._copy_stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._only_cloned = () if self._copy_stream else _NEVER_CAST

    def to_host(self, datapoint: Any) -> Inputs:
        """Return copies of the datapoint's components as tensors, or raise a TypeError if they do not fit `forward`."""
        components: Any = datapoint if type(datapoint) is list else self._components(datapoint)
        named = not isinstance(components, (list, tuple))
        layout = tuple(components) if named else len(components)
        if layout not in self._names:
            self._names[layout] = self._bind(layout)
        if named:
            return Inputs([], {name: self._own(value) for name, value in components.items()}, [])
        own = list(map(self._own, components))
        return Inputs(own, {}, self._names[layout], set(map(type, own)) == {torch.Tensor})

    def _components(self, datapoint: Any) -> Any:
        """A dataclass or a named tuple goes to `forward` whole or field by field, whichever that takes."""
        if nested.is_record(datapoint):
            fields = nested.children(datapoint) or {}
            is_wanted = next(iter(self._signature.parameters), None) in fields and self._takes(**fields)
            return fields if is_wanted or (self._takes(**fields) and not self._takes(datapoint)) else [datapoint]
        if hasattr(datapoint, "_fields") and not self._takes(*datapoint) and self._takes(datapoint):
            return [datapoint]
        return rows.as_components(datapoint)

    def _takes(self, /, *args: Any, **kwargs: Any) -> bool:
        with contextlib.suppress(TypeError):
            return self._signature.bind(*args, **kwargs) is not None
        return False

    def _own(self, component: Any) -> Any:
        if type(component) is np.ndarray:  # the common case, which needs no walking
            if component.dtype in self._only_cloned and component.flags.carray:
                return torch.from_numpy(component).clone(memory_format=torch.contiguous_format)
            return _fresh_tensor(component, self._copy_stream is not None, self._casts)
        return map_leaves(self._own_tensor, component, is_opaque)

    def _bind(self, layout: Any) -> list[str]:
        try:
            if not isinstance(layout, int):
                self._signature.bind(**dict.fromkeys(layout))
                return []
            bound = self._signature.bind(*range(layout)).arguments
        except TypeError as error:
            given = f"{layout} component(s)" if isinstance(layout, int) else f"the components {list(layout)}"
            raise TypeError(
                f"A datapoint with {given} does not fit forward{self._signature}: {error}. Make them agree: "
                "a list is passed by position and a dict by name. MapData can add or drop components."
            ) from None
        names = (
            [f"{name}[{i}]" for i in range(len(v))] if isinstance(v, tuple) else [name] for name, v in bound.items()
        )
        return [name for group in names for name in group]

    def _own_tensor(self, leaf: Any) -> Any:
        pinned = self._copy_stream is not None
        if isinstance(leaf, torch.Tensor):
            whole = leaf._base if pinned and leaf._base is not None else leaf  # uploading a part copies it anyway
            if getattr(whole, "_is_staged", False) and leaf.dtype not in self._casts:
                return leaf
        return _fresh_tensor(leaf, pinned, self._casts)

    def to_device(self, inputs: Inputs) -> tuple[list[Any], dict[str, Any]]:
        """Return the positional and the keyword arguments for `forward`, with the tensors of `inputs` on the device."""
        arguments = rows.unmarked((inputs.args, inputs.kwargs))
        if self._device.type == "cpu":
            return arguments
        # The host runs ahead of a GPU, so on a stream of its own this copy overlaps the step before.
        result = map_leaves(self._upload, arguments, _moves_itself)
        if self._copy_stream is not None:
            torch.cuda.current_stream(self._device).wait_stream(self._copy_stream)
        return result

    def _upload(self, leaf: Any) -> Any:
        is_plain = isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided
        if self._copy_stream is None or not is_plain or not leaf.is_pinned():
            return _move(leaf, self._device)
        with torch.cuda.stream(self._copy_stream):
            tensor = leaf.to(self._device, non_blocking=True)
        tensor.record_stream(torch.cuda.current_stream(self._device))
        return tensor
