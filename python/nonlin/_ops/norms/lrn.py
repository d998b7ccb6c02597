"""Local response normalization."""

import sys
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any, Literal, NoReturn

from nonlin._array.axes import checked_axis, from_the_end, outermost_first
from nonlin._array.parameters import real_parameter
from nonlin._array.shapes import Shape, broadcast_like
from nonlin._array.types import Array, compute_type
from nonlin._device.device import Device
from nonlin._device.outputs import result_array, unaliased
from nonlin._ops.dispatch import apply
from nonlin._ops.layer import Layer
from nonlin._ops.op import OUT, Gradient, Op, Values
from nonlin._ops.signature import Shapes, Signature, same_shape
from nonlin._runtime.arguments import choice, integer

Mode = Literal["across", "within"]


class Lrn(Layer):
    """Local response normalization: x / (k + alpha / n * (a window's sum of x^2))^beta."""

    def __call__(
        self,
        x: Any,
        size: int = 5,
        alpha: float = 1e-4,
        beta: float = 0.75,
        k: float = 1.0,
        *,
        axis: int = 1,
        mode: Mode = "across",
        pad_before: int | None = None,
        out: Any = None,
        **unknown: NoReturn,
    ) -> Any:
        """Returns an array of the kind, shape and float type of x.

        x               An array, a tensor or a nested list.
        size            The window's length, 1 or more. It is cut at the edges, but n is not.
        alpha, beta, k  Finite real numbers, with alpha >= 0 and k >= 0.
        axis            The channels' axis.
        mode            "across": the window runs along `axis`, and n = size. "within": it covers
                        the two axes of a 4-d array that are neither 0 nor `axis`, and n = size^2.
        pad_before      How far before the element the window starts. None is (size - 1) // 2.
        out             An array of the result's shape and type, which is filled and returned.
        """
        if unknown:
            self._refuse(self.__call__, unknown)
        op = Forward(self.__name__, size, alpha, beta, k, axis, mode, pad_before)
        return apply(op, {"x": x}, out)

    def backward(
        self,
        dy: Any,
        x: Any,
        size: int = 5,
        alpha: float = 1e-4,
        beta: float = 0.75,
        k: float = 1.0,
        *,
        axis: int = 1,
        mode: Mode = "across",
        pad_before: int | None = None,
        out: Any = None,
        **unknown: NoReturn,
    ) -> Any:
        """The gradient for x. It needs `x`, to whose shape `dy` broadcasts."""
        if unknown:
            self._refuse(self.backward, unknown)
        op = Backward(f"{self.__name__}.backward", size, alpha, beta, k, axis, mode, pad_before)
        return apply(op, {"dy": dy, "x": x}, out)


@dataclass
class OverWindows(Op):
    function: str
    size: int
    alpha: float
    beta: float
    k: float
    axis: int
    mode: Mode
    pad_before: int | None
    #: How many axes a vmap has put before the four of mode "within".
    batch_rank: int = 0

    def window_axes(self, shape: Shape) -> list[int]:
        function, axis = self.function, self.axis
        if choice(function, "mode", self.mode, ("across", "within")) == "across":
            return [checked_axis(function, axis, len(shape))]
        shape = shape[self.batch_rank :]
        if len(shape) != 4:
            raise ValueError(f"{function}: x has shape {shape}; expected 4 axes for mode='within'")
        channels = checked_axis(function, axis, len(shape))
        if channels == 0:
            raise ValueError(
                f"{function}: axis is {axis}, the batch; expected another for mode='within'"
            )
        return [self.batch_rank + other for other in (1, 2, 3) if other != channels]

    def reach(self) -> tuple[int, int]:
        """How many places the window covers before an element, and after it."""
        size = integer(self.function, "size", self.size, 1, sys.maxsize)
        before = (size - 1) // 2 if self.pad_before is None else self.pad_before
        before = integer(self.function, "pad_before", before, 0, size - 1)
        return before, size - 1 - before

    def signature(self, shapes: Shapes) -> Signature:
        return same_shape(shapes, self.results, self.window_axes(shapes["x"]))

    def for_batches(self, shapes: Shapes) -> Op:
        axes = from_the_end(self.window_axes(shapes["x"]), len(shapes["x"]))
        if self.mode == "within":
            return replace(self, batch_rank=self.batch_rank + 1)
        return replace(self, axis=axes[0])

    def run(self, device: Device, values: Values, outs: Values) -> dict[str, Array]:
        function = self.function
        arrays, dtype = device.arrays(function, values)
        x, dy = arrays["x"], arrays.get("dy")
        if dy is not None:
            dy = broadcast_like(function, "dy", dy, "x", x.shape)
        window_axes = self.window_axes(x.shape)
        before, after = self.reach()
        alpha, beta, k = (
            real_parameter(function, name, getattr(self, name), compute_type(dtype))
            for name in ("alpha", "beta", "k")
        )
        for name, value in (("alpha", alpha), ("k", k)):
            if value < 0:
                raise ValueError(f"{function}: {name} is {value:g}; expected 0 or more")

        # Memory order, but with the window's axes together, where the inner one of them is.
        order = outermost_first(x.strides, range(x.ndim))
        *outer, inner = sorted(window_axes, key=order.index)
        order = [axis for axis in order if axis not in outer]
        first = order.index(inner)
        order[first:first] = outer

        backend = device.backend(function)
        result = result_array(device, function, outs.get(OUT), x, dtype)
        if outs:
            x, dy = (
                unaliased(device, x, result),
                None if dy is None else unaliased(device, dy, result),
            )
        backend.lrn(
            first,
            len(window_axes),
            before,
            after,
            k,
            alpha / (before + 1 + after) ** len(window_axes),
            beta,
            x.transpose(order),
            None if dy is None else dy.transpose(order),
            result.transpose(order),
        )
        return {OUT: result}


class Forward(OverWindows):
    """Takes x."""

    stored_name = "lrn.Forward"

    def saves(self, values: Collection[str], need: Collection[str]) -> Collection[str]:
        return ("x",)

    def gradients(self, incoming: Values, saved: Values, need: Collection[str]) -> Values:
        op = replace(Backward(**vars(self)), function=f"{self.function}.backward")
        return {"x": apply(op, {"dy": incoming[OUT], **saved})}


class Backward(OverWindows, Gradient):
    """Takes dy and x."""

    stored_name = "lrn.Backward"

    def formula(self, xp: Any, values: Values) -> Values:
        x = values["x"]
        axes, (before, after) = self.window_axes(x.shape), self.reach()
        alpha, beta = float(self.alpha) / (before + 1 + after) ** len(axes), float(self.beta)
        base = float(self.k) + alpha * _window_sums(xp, x * x, axes, before, after)
        scaled = values["dy"] * base**-beta
        through_base = _window_sums(xp, scaled * x / base, axes, after, before)
        return {OUT: scaled - 2 * alpha * beta * x * through_base}


def _window_sums(xp: Any, terms: Any, axes: list[int], before: int, after: int) -> Any:
    for axis in axes:
        along, length = xp.swapaxes(terms, axis, 0), terms.shape[axis]
        margins = [xp.zeros_like(along[:places]) for places in (before, after)]
        padded = xp.concat([margins[0], along, margins[1]])
        taps = (padded[start : start + length] for start in range(len(padded) - length + 1))
        terms = xp.swapaxes(sum(taps), 0, axis)
    return terms


lrn = Lrn(
    "lrn",
    example="""
    >>> x = np.array([[1.0, 2.0, 2.0]])
    >>> nl.lrn(x, size=3, alpha=3, beta=1)
    array([[0.16666667, 0.2       , 0.22222222]])
    >>> nl.lrn.backward([1.0, 0.0, 0.0], x, size=3, alpha=3, beta=1)
    array([[ 0.11111111, -0.11111111,  0.        ]])
    """,
)
