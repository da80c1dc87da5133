"""Tensors whose values are elsewhere, such as in a file or spread over the devices.

A `Lazy` has the shape, type and device of the real tensor. Each operation on it fetches the values for its own
duration, and one that writes sends them back. Code that was written for whole tensors thus works a tensor at a time.
"""

import functools
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch.nn import Parameter
from torch.utils._pytree import tree_leaves, tree_map_only

from towerflow.torch_utils import tensors

aten = torch.ops.aten
_OVERWRITE = {aten.copy_, aten.fill_, aten.zero_, aten.normal_, aten.uniform_}
_NEED_NO_VALUES = {
    getattr(aten, name)
    for stem in ("empty", "zeros", "ones", "full")
    for name in (f"{stem}_like", f"new_{stem}", "new_empty_strided", "rand_like", "randn_like")
}


class Source:
    """Where a tensor's values are. A subclass defines `read`, and `write` if they can be changed."""

    no_memory = "This tensor's values are read on demand, so it has no memory. Use a clone() of it."

    def __init__(self, shape: Sequence[int], dtype: torch.dtype, device: torch.device | str = "cpu") -> None:
        self.shape, self.dtype, self.device = torch.Size(shape), dtype, torch.device(device)
        self.views: weakref.WeakValueDictionary[int, Lazy] = weakref.WeakValueDictionary()  # by id

    def read(self) -> torch.Tensor:
        """Return the values in a contiguous tensor, on any device, that the caller may keep and change."""
        raise NotImplementedError

    def write(self, whole: torch.Tensor) -> None:
        """Replace the values with those of `whole`, which is contiguous and may be on the host."""
        raise RuntimeError("This tensor stands for values in a file, which cannot be changed. Use a clone() of it.")

    @property
    def version(self) -> int | None:
        """A number that grows whenever the values may have changed, or None if there is none."""
        return None

    def clone(self, dtype: torch.dtype) -> torch.Tensor:
        """Return a copy of the tensor in this type, which may be lazy too."""
        return self.read().to(self.device, dtype)

    def is_finite(self) -> bool:
        """Return whether the values hold no infinity and no NaN."""
        return tensors.is_finite(self.read())

    def do_in_place(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
        """Carry out an operation that writes to this tensor without fetching it, if possible. Return whether it was."""
        return False

    def leaves(self) -> list[torch.Tensor]:
        """Return the other tensors that may stand for this one in an autograd graph."""
        return []

    def detach_views(self, but: "Lazy | None" = None) -> None:
        """Let the lazy tensors on this source, `but` for one, keep its present values from now on."""
        if views := [view for view in self.views.values() if view is not but and vars(view).get("source") is self]:
            copy = self.clone(self.dtype)
            source = copy.source if isinstance(copy, Lazy) else Held(copy)
            for view in views:
                view.source, source.views[id(view)] = source, view


class Held(Source):
    """Values that are in a contiguous tensor of this process."""

    def __init__(self, values: torch.Tensor) -> None:
        super().__init__(values.shape, values.dtype, values.device)
        self._values = values

    def read(self) -> torch.Tensor:
        return self._values.clone()

    def write(self, whole: torch.Tensor) -> None:
        self._values.copy_(whole)


class Lazy(torch.Tensor):
    """A tensor with the values of `source`. Given a meta tensor `view`, it is that view of them."""

    source: Source

    def __new__(cls, source: Source, view: torch.Tensor | None = None) -> "Lazy":
        view = torch.empty(source.shape, dtype=source.dtype, device="meta") if view is None else view
        layout = {"strides": view.stride(), "storage_offset": view.storage_offset(), "dtype": view.dtype}
        lazy: Any = torch.Tensor._make_wrapper_subclass(cls, view.shape, device=source.device, **layout)  # type: ignore[arg-type]
        lazy.source, source.views[id(lazy)] = source, lazy
        return lazy

    def __init__(self, source: Source, view: torch.Tensor | None = None) -> None:
        pass

    @property
    def is_whole(self) -> bool:
        """Whether it is all of its source, in the source's own shape and type."""
        return self.shape == self.source.shape and self.dtype == self.source.dtype and self.is_contiguous()

    def fetch(self) -> torch.Tensor:
        """Return the values as a plain tensor, on whichever device they arrive."""
        return self._within(self.source.read())

    def _within(self, whole: torch.Tensor) -> torch.Tensor:
        start = (whole.storage_offset() * whole.itemsize) // self.itemsize + self.storage_offset()
        return tensors.view_of(whole.untyped_storage(), self.dtype, int(start), self.shape, self.stride())

    def _on_meta(self) -> torch.Tensor:
        return self._within(torch.empty(self.source.shape, dtype=self.source.dtype, device="meta"))

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            if function is torch.autograd.grad:
                return _grad(*args, **kwargs)
            if function is torch.autograd.backward and kwargs.get("inputs"):
                kwargs = {**kwargs, "inputs": [leaf for each in kwargs["inputs"] for leaf in _leaves_for(each)]}
            return function(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        is_composite = function.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)
        if is_composite and function is not aten.detach.default:  # they come this far in inference mode
            return function.decompose(*args, **kwargs)
        if torch.Tag.inplace_view in function.tags and function is not aten.detach_.default:
            raise RuntimeError(
                f"{function.__name__} cannot change the shape or the memory of a sharded or saved tensor."
            )
        if function.is_view and function.overloadpacket not in (aten._conj, aten._neg_view):
            views = function(args[0]._on_meta(), *args[1:], **kwargs)
            return tree_map_only(torch.Tensor, lambda view: Lazy(args[0].source, view), views)
        if function.overloadpacket in _NEED_NO_VALUES:
            return function(
                args[0]._on_meta(), *args[1:], **{**kwargs, "device": kwargs.get("device") or args[0].device}
            )
        return _run_on_values(function, args, kwargs)

    @property  # type: ignore[misc]
    def data(self) -> torch.Tensor:  # type: ignore[override]
        """The same values, outside autograd. Assigning to it gives this tensor other values, and its views the old."""
        return Lazy(self.source, self._on_meta())

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        if (value.shape, value.dtype, value.device) != (self.shape, self.dtype, self.device):
            raise RuntimeError(
                "A sharded parameter cannot change its shape, type or device. Do that before the launch."
            )
        if not (isinstance(value, Lazy) and value.source is self.source and value.is_whole):
            self.source.detach_views(but=self)
            self.data.copy_(value.detach())

    def set_(self, source: torch.Tensor) -> "Lazy":  # type: ignore[override]
        self.data = source
        return self

    def data_ptr(self) -> int:
        raise RuntimeError(self.source.no_memory)

    def untyped_storage(self) -> torch.UntypedStorage:
        raise RuntimeError(self.source.no_memory)

    def numpy(self, *, force: bool = False) -> Any:
        array = self.fetch().cpu().numpy()
        array.flags.writeable = False  # as writes would be lost
        return array

    def tolist(self) -> Any:
        return self.fetch().tolist()

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return f"<{type(self.source).__name__} tensor of shape {list(self.shape)}, {self.dtype}>"

    def __format__(self, spec: str) -> str:
        return format(self.fetch(), spec)

    def _plain(self) -> torch.Tensor:
        values = self.fetch().to(self.device)
        return Parameter(values, self.requires_grad) if isinstance(self, Parameter) else values

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return self._plain()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain().__reduce_ex__(protocol)


def _leaves_for(tensor: Any) -> list[Any]:
    is_leaf = isinstance(tensor, Lazy) and tensor.is_leaf and tensor.requires_grad
    return [tensor, *tensor.source.leaves()] if is_leaf else [tensor]


def _grad(outputs: Any, inputs: Sequence[Any], *, allow_unused: bool, materialize_grads: bool, **more: Any) -> Any:
    """Do as `torch.autograd.grad` does, with each lazy input's gradient the sum over all that stood for it."""
    groups = [_leaves_for(each) for each in inputs]
    found = iter(torch.autograd.grad(outputs, [leaf for group in groups for leaf in group], allow_unused=True, **more))
    sums = []
    for group in groups:
        parts = [part for _ in group if (part := next(found)) is not None]
        if not parts and not allow_unused:
            raise RuntimeError("A tensor to differentiate by was not used in the graph. Set allow_unused=True.")
        sums.append(
            functools.reduce(torch.add, parts) if parts else torch.zeros_like(group[0]) if materialize_grads else None
        )
    return tuple(sums)


def _run_on_values(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    schema = function._schema.arguments
    given = dict(zip((argument.name for argument in schema), args, strict=False)) | kwargs
    targets = tree_leaves([given.get(each.name) for each in schema if each.alias_info and each.alias_info.is_write])
    written = {id(target.source): target.source for target in targets if isinstance(target, Lazy)}
    if written and next(iter(written.values())).do_in_place(function, args, kwargs):
        return args[0] if function._schema.returns else None
    wholes: dict[int, torch.Tensor] = {}
    if function.overloadpacket in _OVERWRITE and written and args[0].is_whole and not kwargs.get("generator"):
        others = (value.source for value in args[1:] if isinstance(value, Lazy))
        if args[0].source not in others:  # on the host, so that random values are the same for every kind of device
            wholes[id(args[0].source)] = torch.empty(args[0].shape, dtype=args[0].dtype, device="cpu")

    def values_of(lazy: Lazy) -> torch.Tensor:
        if id(lazy.source) not in wholes:
            wholes[id(lazy.source)] = lazy.source.read().to(lazy.device)
        return lazy._within(wholes[id(lazy.source)])

    plain_args, plain_kwargs = tree_map_only(Lazy, values_of, (args, kwargs))
    result = function(*plain_args, **plain_kwargs)
    for key, source in written.items():
        source.write(wholes[key])
    pairs = zip(tree_leaves((plain_args, plain_kwargs)), tree_leaves((args, kwargs)), strict=True)
    originals = {id(plain): original for plain, original in pairs if isinstance(original, Lazy)}
    return tree_map_only(torch.Tensor, lambda tensor: originals.get(id(tensor), tensor), result) if written else result


def fetched(value: Any) -> Any:
    """Return the values of a `Lazy` as a plain tensor, and anything else as it is."""
    return value.fetch() if isinstance(value, Lazy) else value


def clone(tensor: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
    """Return a copy of `tensor`, in `dtype` if given. That of a sharded tensor is sharded, and lasts for the run."""
    is_whole = isinstance(tensor, Lazy) and tensor.is_whole
    return tensor.source.clone(dtype or tensor.dtype) if is_whole else tensor.to(dtype or tensor.dtype, copy=True)  # type: ignore[attr-defined]


def is_finite(tensor: torch.Tensor) -> bool:
    """Return whether `tensor` holds no infinity and no NaN, without fetching it if that can be helped."""
    return tensor.source.is_finite() if isinstance(tensor, Lazy) and tensor.is_whole else tensors.is_finite(tensor)


def become(tensor: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    """Make `tensor` what `other` is, in place, even if one is meta or lazy. Return what `tensor` was, in `other`.

    A parameter stays the object that optimizers and users hold, with its attributes, hooks and `requires_grad`.
    """
    hooks = {name: getattr(tensor, name) for name in ("_backward_hooks", "_post_accumulate_grad_hooks")}
    is_parameter, requires_grad, is_lazy = isinstance(tensor, Parameter), tensor.requires_grad, isinstance(other, Lazy)
    kind = vars(tensor).pop("_own_class", type(tensor))
    sources = [vars(each).pop("source") if isinstance(each, Lazy) else None for each in (tensor, other)]
    other.__class__ = Lazy if sources[0] else torch.Tensor
    tensor.__class__ = Lazy if is_lazy else kind if kind is not Lazy else Parameter if is_parameter else torch.Tensor
    torch._C._swap_tensor_impl(tensor, other)  # type: ignore[attr-defined]
    vars(tensor).pop("_is_param", None)
    if is_lazy:
        vars(tensor).update(source=sources[1], _own_class=kind, _is_param=is_parameter)
    if sources[0]:
        vars(other).update(source=sources[0])
    for name, table in hooks.items():
        if table:  # assigning it connects it to the new autograd state
            setattr(tensor.requires_grad_(), name, table)
    tensor.requires_grad_(requires_grad)
    other.grad = None
    return other.requires_grad_(False)
