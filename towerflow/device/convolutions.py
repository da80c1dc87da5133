"""Running wide convolutions of small maps as matrix products, on CPUs.

oneDNN rearranges a convolution's weights and their gradient in every call, which takes longer than the arithmetic
where the weights are large and the maps small. In channels_last, each tap of the kernel is a matrix that BLAS reads and
writes where it lies. A tap's product also leaves out the pixels at which it sees only padding, which on a 2x2 map are
most of them.

The products take the place of torch's CPU kernels, below autograd and autocast. So the model, its hooks and the graph
that it builds are unchanged.
"""

import contextlib
import functools
import threading
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

# The rule reads neither the row count nor the processor, so that a run makes the same choice everywhere.
_SMALLEST_MATRIX = 128 * 256  # input times output channels
_CHANNELS_PER_PIXEL = 4  # on the narrower side, for each pixel of the output
_MOST_TAPS = 9  # each costs several calls from Python

Region = tuple[slice, slice, slice]  # of a tensor whose axes are rows, height, width and channels


class Tap(NamedTuple):
    """One position in the kernel, the output pixels at which it is not on padding, and the input pixels under it."""

    row: int
    column: int
    outputs: Region
    inputs: Region


class Plan(NamedTuple):
    """How to compute one convolution. Unless it `is_whole`, only the weight's gradient is made of products."""

    output_size: tuple[int, int]
    taps: tuple[Tap, ...]
    is_whole: bool


def _spans(size: int, kernel: int, stride: int, padding: int, dilation: int) -> tuple[int, list[Any]]:
    """Along one axis, return the output's size, and each tap that meets the input with its two slices."""
    count, spans = (size + 2 * padding - dilation * (kernel - 1) - 1) // stride + 1, []
    for tap in range(kernel):
        shift = tap * dilation - padding
        first, last = max(0, -(shift // stride)), min(count - 1, (size - 1 - shift) // stride)
        if first <= last:
            inputs = slice(first * stride + shift, last * stride + shift + 1, stride)
            spans.append((tap, slice(first, last + 1), inputs))
    return count, spans


def _is_wide(weight: Sequence[int]) -> bool:
    return len(weight) == 4 and weight[0] * weight[1] >= _SMALLEST_MATRIX


@functools.lru_cache(1024)
def plan_for(
    size: Sequence[int], weight: Sequence[int], stride: Sequence[int], padding: Sequence[int], dilation: Sequence[int]
) -> Plan | None:
    """Return the plan for maps of this `size` and a `weight` of this shape, or None if torch's kernel is better."""
    if not len(stride) == len(padding) == len(dilation) == 2 or min(*stride, *dilation) < 1 or min(padding) < 0:
        return None
    (height, rows), (width, columns) = map(_spans, size, weight[2:], stride, padding, dilation)
    taps = [
        Tap(row, column, (slice(None), out_rows, out_columns), (slice(None), in_rows, in_columns))
        for row, out_rows, in_rows in rows
        for column, out_columns, in_columns in columns
    ]
    channels, pixels = min(weight[:2]), height * width
    if not _is_wide(weight) or not 0 < len(taps) <= _MOST_TAPS:
        return None
    is_whole = channels >= _CHANNELS_PER_PIXEL * pixels
    # oneDNN is slowest at the weight's gradient, so there products are ahead on larger maps too.
    if not is_whole and (len(taps) == 1 or channels < pixels):
        return None
    # The tap with the most pixels comes first, as it may be able to write its result in place.
    taps.sort(key=lambda tap: -len(range(height)[tap.outputs[1]]) * len(range(width)[tap.outputs[2]]))
    return Plan((height, width), tuple(taps), is_whole)


def _by_pixel(maps: Tensor) -> Tensor:
    return maps.permute(0, 2, 3, 1)


def _by_tap(weight: Tensor) -> Tensor:
    """A weight may be in another order, as when a callback holds a view of it. That must not change the bits."""
    return weight.contiguous(memory_format=torch.channels_last)


def _sum_of_products(maps: Tensor, shape: Sequence[int], terms: list[tuple[Region, Tensor, Region]]) -> Tensor:
    """Return new maps of `shape`. Each term multiplies a region of `maps` by a matrix, and adds to a region of them."""
    result = torch.empty(shape, dtype=maps.dtype, device=maps.device, memory_format=torch.channels_last)
    sources, targets = _by_pixel(maps), _by_pixel(result)
    for number, (source, matrix, target) in enumerate(terms):
        factor, part = sources[source].flatten(0, 2), targets[target]
        # Autocast leaves in-place products alone, and a backward pass may run under it.
        if part.shape == targets.shape:
            part.view(len(factor), -1).addmm_(factor, matrix, beta=min(number, 1))
            continue
        if not number:
            result.zero_()
        part.add_(factor.new_empty(len(factor), shape[1]).addmm_(factor, matrix, beta=0).view(part.shape))
    return result


def output_of(plan: Plan, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Return the convolution, in channels_last."""
    weight = _by_tap(weight)
    terms = [(tap.inputs, weight[:, :, tap.row, tap.column].T, tap.outputs) for tap in plan.taps]
    output = _sum_of_products(inputs, (len(inputs), len(weight), *plan.output_size), terms)
    return output if bias is None else output.add_(bias[:, None, None])


def input_gradient(plan: Plan, gradient: Tensor, inputs: Tensor, weight: Tensor) -> Tensor:
    """Return the gradient of the inputs, given that of the output."""
    weight = _by_tap(weight)
    terms = [(tap.outputs, weight[:, :, tap.row, tap.column], tap.inputs) for tap in plan.taps]
    return _sum_of_products(gradient, inputs.shape, terms)


def weight_gradient(plan: Plan, gradient: Tensor, inputs: Tensor, weight: Tensor) -> Tensor:
    """Return the gradient of the weight, in channels_last."""
    result = torch.empty_like(weight, memory_format=torch.channels_last)
    gradient, inputs = _by_pixel(gradient), _by_pixel(inputs)
    if len(plan.taps) < weight.shape[2] * weight.shape[3]:
        result.zero_()
    for tap in plan.taps:
        factors = gradient[tap.outputs].flatten(0, 2).T, inputs[tap.inputs].flatten(0, 2)
        result[:, :, tap.row, tap.column].addmm_(*factors, beta=0)
    return result


def _is_ordinary(inputs: Tensor, weight: Tensor) -> bool:
    """Return whether the tensors are what the products were written for. torch reports any that are at fault."""
    if type(inputs) is not Tensor or type(weight) is not nn.Parameter or not inputs.ndim == weight.ndim == 4:
        return False
    return (
        inputs.shape[1] == weight.shape[1]
        and inputs.numel() > 0
        and inputs.dtype == weight.dtype
        and weight.dtype in (torch.float32, torch.float64)
    )


def _may_replace() -> bool:
    """A trace would record the products. A script that lets torch round their factors does not mean convolutions."""
    precision = torch.backends.mkldnn.matmul.fp32_precision  # type: ignore[attr-defined]
    return precision in ("none", "ieee") and not torch.jit.is_tracing()


class _Kernels:
    """Stands in for torch's two CPU kernels while any `MatrixProducts` is on, and passes on what is not for those."""

    def __init__(self) -> None:
        self._users: tuple[MatrixProducts, ...] = ()  # several if a callback launches a run within a run
        self._lock = threading.Lock()
        self._library: torch.library.Library | None = None
        self._plain: dict[str, Any] = {}
        self._kept: list[Any] = []

    def serve(self, user: "MatrixProducts", is_on: bool) -> None:
        """Begin or cease to compute the convolutions of the `user`'s weights."""
        with self._lock:
            self._users = tuple(other for other in self._users if other is not user) + (user,) * is_on
            if not self._users:
                self._library = None  # which puts torch's own kernels back
            elif self._library is None:
                self._library = torch.library.Library("aten", "IMPL")
                for name, kernel in (("convolution", self._forward), ("convolution_backward", self._backward)):
                    self._plain[name] = torch.library.get_kernel(f"aten::{name}", "CPU")
                    # The uncompiled parts of a compiled model would otherwise have dynamo trace the kernel.
                    self._library.impl(name, torch.compiler.disable(kernel), "CPU", with_keyset=True)
                    # Another thread may be entering the kernel when it is taken out, so it is never freed.
                    self._kept.append(torch.library.get_kernel(f"aten::{name}", "CPU"))

    def _plan(self, inputs: Tensor, weight: Tensor, settings: Sequence[Any]) -> Plan | None:
        stride, padding, dilation, is_transposed, _, groups = settings
        user = next((user for user in self._users if id(weight) in user.weights), None)
        if user is None or is_transposed or groups != 1 or not _may_replace() or not _is_ordinary(inputs, weight):
            return None
        plan = plan_for(inputs.shape[2:], weight.shape, tuple(stride), tuple(padding), tuple(dilation))
        user.were_used |= plan is not None
        return plan

    def _forward(self, keys: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> Any:
        plan = self._plan(inputs, weight, settings)
        if plan and plan.is_whole and (bias is None or (bias.shape, bias.dtype) == (weight.shape[:1], weight.dtype)):
            return output_of(plan, inputs, weight, bias)
        return self._plain["convolution"].call_boxed(keys, inputs, weight, bias, *settings)

    def _backward(self, keys: Any, gradient: Tensor, inputs: Tensor, weight: Tensor, *rest: Any) -> Any:
        bias_shape, *settings, wanted = rest
        plain = functools.partial(
            self._plain["convolution_backward"].call_boxed, keys, gradient, inputs, weight, bias_shape, *settings
        )
        if (plan := self._plan(inputs, weight, settings)) is None or type(gradient) is not Tensor:
            return plain(wanted)
        of_inputs = None
        if wanted[0] and plan.is_whole:
            of_inputs = input_gradient(plan, gradient, inputs, weight)
        elif wanted[0]:
            of_inputs = plain([True, False, False])[0]
        of_weight = weight_gradient(plan, gradient, inputs, weight) if wanted[1] else None
        return of_inputs, of_weight, gradient.sum((0, 2, 3)) if wanted[2] else None


_kernels = _Kernels()


class MatrixProducts:
    """The switch for one model. Any other convolution in the process, as in a dataflow, keeps torch's kernel."""

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self._parameters = parameters
        self.weights: dict[int, Tensor] = {}  # those that are wide enough, by id
        self.were_used = False

    def why_not(self) -> str | None:
        """Return why the products are of no use here, or None if only a trial could tell."""
        if not self._wide_weights():
            return "the model has no wide convolution"
        if not hasattr(torch.library, "get_kernel"):
            return "they need a newer torch"
        return None

    def _wide_weights(self) -> dict[int, Tensor]:
        return {id(p): p for p in self._parameters if _is_wide(p.shape)}

    def switch(self, is_on: bool) -> None:
        """Turn the products on or off, in this process."""
        self.weights = self._wide_weights() if is_on else {}
        _kernels.serve(self, is_on)

    @contextlib.contextmanager
    def tried(self) -> Iterator[None]:
        """Turn the products on within the block. Afterwards, `were_used` says whether any call has suited them."""
        self.switch(True)
        try:
            yield
        finally:
            self.switch(False)
