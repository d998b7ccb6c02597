"""The operators, sums and products of Tensors, as ops."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, Literal

from nonlin._array.axes import Axis, row_axes
from nonlin._array.shapes import Shape, broadcast_together
from nonlin._array.types import Array
from nonlin._core import Kernel, Pass
from nonlin._device.device import Device
from nonlin._ops import rows
from nonlin._ops.dispatch import apply
from nonlin._ops.op import OUT, Op, Values
from nonlin._ops.signature import Shapes, Signature, same_shape
from nonlin._ops.tensor_math.moves import Broadcast, Linear, Reshape, Transpose, new_axes
from nonlin._runtime.arguments import flag

MAX_BLAS_LENGTH = 2**31 - 1  # It counts in 32 bits.


@dataclass
class Binary(Op):
    """Takes a and b. An out is not checked."""

    function: Literal["add", "subtract", "multiply", "divide"]
    stored_name = "arithmetic.Binary"
    is_arithmetic = flushes_itself = True

    def signature(self, shapes: Shapes) -> Signature:
        return same_shape(shapes, self.results)

    def formula(self, xp: Any, values: Values) -> Values:
        return {OUT: getattr(xp, self.function)(values["a"], values["b"])}

    def run(self, device: Device, values: Values, outs: Values) -> dict[str, Array]:
        arrays, dtype = device.arrays(self.function, values)
        a, b = arrays["a"], arrays["b"]
        if a.shape == b.shape or b.ndim == 0:
            like = a
        else:
            like = broadcast_together(self.function, arrays)
            like = b if b.shape == like.shape else like
        kernel = Kernel(self.function, (), Pass.binary)
        result = outs[OUT] if outs else device.empty_like(like, dtype)
        return _mapped(self, device, kernel, (a, b), result)

    def saves(self, values: Collection[str], need: Collection[str]) -> Collection[str]:
        if self.function == "multiply":
            return [_OTHER[name] for name in need]
        if self.function == "divide":
            return ("b", OUT) if "b" in need else ("b",)
        return ()

    def gradients(self, incoming: Values, saved: Values, need: Collection[str]) -> Values:
        dy = incoming[OUT]
        if self.function == "multiply":
            return {name: multiply(dy, saved[_OTHER[name]]) for name in need}
        if self.function == "divide":
            dy = apply(self, {"a": dy, "b": saved["b"]})
        if self.function == "add" or "b" not in need:
            return dict.fromkeys(need, dy)
        return {"a": dy, "b": negate(multiply(dy, saved[OUT]) if saved else dy)}


_OTHER = {"a": "b", "b": "a"}


def _mapped(
    op: Op, device: Device, kernel: Kernel, inputs: tuple[Array, ...], result: Array
) -> dict[str, Array]:
    kernel = kernel.flushing(result) if op.flush == "all" else kernel
    device.own_backend.elementwise([(kernel, inputs)], [result])
    return {OUT: result}


def multiply(a: Any, b: Any) -> Any:
    return apply(Binary("multiply"), {"a": a, "b": b})


def negate(x: Any) -> Any:
    return multiply(x, -1.0)


@dataclass
class Sum(Linear):
    """Takes x, of this shape."""

    function: Literal["sum", "mean"]
    shape: Shape
    axis: Axis
    keepdims: bool
    stored_name = "arithmetic.Sum"

    def signature(self, shapes: Shapes) -> Signature:
        return new_axes(shapes, len(self.shape) - (0 if self.keepdims else len(self._axes())))

    def run(self, device: Device, values: Values, outs: Values) -> dict[str, Array]:
        arrays, dtype = device.arrays(self.function, values)
        x, axes = arrays["x"], self._axes()
        keeps = flag(self.function, "keepdims", self.keepdims)
        sums = device.empty([n for axis, n in enumerate(x.shape) if axis not in axes], dtype)
        rows.run(device.own_backend, "sum", [self._divisor()], axes, x, values=sums)
        return {OUT: sums.reshape(self._kept_shape()) if keeps else sums}

    def transposed(self, dy: Any) -> Any:
        if self.function == "mean":
            # A count may be too large for a 16-bit type, which a parameter is not rounded to.
            dy = apply(Scale(1 / max(self._divisor(), 1)), {"x": dy})
        kept = apply(Reshape(self._kept_shape()), {"x": dy})
        return apply(Broadcast(self.shape), {"x": kept})

    def _axes(self) -> tuple[int, ...]:
        return row_axes(self.function, self.axis, len(self.shape), coerce=False)

    def _kept_shape(self) -> Shape:
        axes = self._axes()
        return tuple(1 if axis in axes else length for axis, length in enumerate(self.shape))

    def _divisor(self) -> int:
        return math.prod(self.shape[i] for i in self._axes()) if self.function == "mean" else 1


@dataclass
class Scale(Linear):
    """Takes x. The factor is rounded to the compute type, and not to that of x."""

    factor: float
    function = "scale"
    stored_name = "arithmetic.Scale"
    is_arithmetic = flushes_itself = True

    def formula(self, xp: Any, values: Values) -> Values:
        return {OUT: values["x"] * self.factor}

    def run(self, device: Device, values: Values, outs: Values) -> dict[str, Array]:
        arrays, dtype = device.arrays(self.function, values)
        kernel, x = Kernel("scale", (self.factor,), Pass.forward), arrays["x"]
        return _mapped(self, device, kernel, (x,), device.empty_like(x, dtype))

    def transposed(self, dy: Any) -> Any:
        return apply(self, {"x": dy})


class Matmul(Op):
    """Takes a and b."""

    function = "matmul"
    stored_name = "arithmetic.Matmul"

    def signature(self, shapes: Shapes) -> Signature:
        return Signature(shapes, {"a": (0, 1), "b": (1, 2)}, {OUT: (0, 2)})

    def run(self, device: Device, values: Values, outs: Values) -> dict[str, Array]:
        arrays, dtype = device.arrays(self.function, values)
        a, b = arrays["a"], arrays["b"]
        fit = a.ndim == b.ndim == 2 and a.shape[1] == b.shape[0]
        if not fit or max(a.shape + b.shape) > MAX_BLAS_LENGTH:
            raise ValueError(
                f"{self.function}: the shapes are {a.shape} and {b.shape}; "
                "expected (M, K) and (K, N), each length below 2^31"
            )
        result = device.empty((a.shape[0], b.shape[1]), dtype)
        device.multiply(a, b, result)
        return {OUT: result}

    def saves(self, values: Collection[str], need: Collection[str]) -> Collection[str]:
        return [_OTHER[name] for name in need]

    def gradients(self, incoming: Values, saved: Values, need: Collection[str]) -> Values:
        return {
            name: apply(self, {name: incoming[OUT], other: apply(Transpose(), {"x": saved[other]})})
            for name, other in _OTHER.items()
            if name in need
        }
