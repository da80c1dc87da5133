"""From a datapoint to the arguments of `forward` on a device."""

import contextlib
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from towerflow.dataflow.datapoints import as_components, copy_arrays, rows_in
from towerflow.model import ModelDesc
from towerflow.utils.nested import map_leaves

_ARRIVES_AS = {torch.int32: torch.int64, torch.float64: torch.float32}


@dataclass
class Inputs:
    """One tower's components, as tensors on the host."""

    args: list[Any]
    kwargs: dict[str, Any]
    names: list[str]  # of `args`

    def by_name(self) -> dict[str, Any]:
        return {**dict(zip(self.names, self.args, strict=True)), **self.kwargs}

    def is_empty(self) -> bool:
        """Whether no component has a row. An empty one among others, such as no boxes, is still data."""
        for value in (*self.args, *self.kwargs.values()):  # noqa: SIM110  (faster than a generator)
            if rows_in(value) != 0:
                return False
        return True


def _fresh_tensor(leaf: Any, pinned: bool) -> Any:
    """Always a copy: alignment and strides change bits, and `forward` may write to its inputs."""
    if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biufc":
        try:
            leaf = torch.from_numpy(leaf if leaf.flags.writeable else leaf.copy())
        except ValueError:  # torch takes neither negative strides nor another byte order
            leaf = torch.from_numpy(np.array(leaf, leaf.dtype.newbyteorder("="), order="C"))
    elif isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided and not leaf.is_nested and leaf.is_cpu:
        leaf = leaf.detach()
    else:
        return leaf
    if pinned or leaf.dtype in _ARRIVES_AS or type(leaf) is not torch.Tensor:
        dtype = _ARRIVES_AS.get(leaf.dtype, leaf.dtype)
        return torch.empty(leaf.shape, dtype=dtype, device="cpu", pin_memory=pinned).copy_(leaf)
    return leaf.clone(memory_format=torch.contiguous_format)


def tensors_on(device: torch.device, datapoint: Any) -> Any:
    """The plain way to a device, for work outside the steps."""

    def convert(leaf: Any) -> Any:
        tensor = _fresh_tensor(leaf, pinned=False)
        return tensor.to(device) if isinstance(tensor, torch.Tensor) else tensor

    return map_leaves(convert, datapoint)


def stage_for(device: torch.device, datapoint: Any) -> Any:
    """Make the copies that `to_host` would, in any thread and ahead of time."""

    def stage(leaf: Any) -> Any:
        if (tensor := _fresh_tensor(leaf, device.type == "cuda")) is leaf:
            return copy_arrays(leaf)
        tensor._is_staged = True
        return tensor

    # A new thread would pin memory through GPU 0.
    with torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
        return map_leaves(stage, datapoint)


class Stager:
    def __init__(self, model: ModelDesc, device: torch.device) -> None:
        self._signature = model._input_signature()
        self._device = device
        self._names: dict[Any, list[str]] = {}
        self._copy_stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def to_host(self, datapoint: Any) -> Inputs:
        components = as_components(datapoint)
        named = not isinstance(components, (list, tuple))
        layout = tuple(components) if named else len(components)
        if layout not in self._names:
            self._names[layout] = self._bind(layout)
        if named:
            return Inputs([], {name: self._own(value) for name, value in components.items()}, [])
        return Inputs(list(map(self._own, components)), {}, self._names[layout])

    def _own(self, component: Any) -> Any:
        if type(component) is np.ndarray:  # the common case, which needs no walking
            return _fresh_tensor(component, self._copy_stream is not None)
        return map_leaves(self._own_tensor, component)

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
            if getattr(whole, "_is_staged", False):
                return leaf
        return _fresh_tensor(leaf, pinned)

    def to_device(self, inputs: Inputs) -> tuple[list[Any], dict[str, Any]]:
        if self._copy_stream is None:
            return map_leaves(self._upload, (inputs.args, inputs.kwargs))
        # The host runs ahead of the GPU, so on a stream of its own this copy overlaps the step before.
        compute = torch.cuda.current_stream(self._device)
        result = map_leaves(self._upload, (inputs.args, inputs.kwargs))
        compute.wait_stream(self._copy_stream)
        return result

    def _upload(self, leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return leaf
        if self._copy_stream is None or leaf.layout != torch.strided or not leaf.is_pinned():
            return leaf.to(self._device)
        with torch.cuda.stream(self._copy_stream):
            tensor = leaf.to(self._device, non_blocking=True)
        tensor.record_stream(torch.cuda.current_stream(self._device))
        return tensor
