"""softmax, log_softmax and softmax_passthrough."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, Literal, NoReturn

from nonlin._array.axes import Axis, row_axes
from nonlin._array.shapes import broadcast_like
from nonlin._array.types import Array, DType
from nonlin._core import Pass
from nonlin._device.device import Device
from nonlin._ops import elementwise, rows
from nonlin._ops.dispatch import apply
from nonlin._ops.layer import Layer
from nonlin._ops.op import OUT, Gradient, Op, Values
from nonlin._ops.signature import Shapes, Signature, same_shape
from nonlin._runtime.arguments import flag

Variant = Literal["plain", "log", "passthrough"]


class Softmax(Layer):
    def __init__(self, name: str, variant: Variant, doc: str, example: str) -> None:
        super().__init__(name, doc, example=example)
        self._variant = variant

    def __call__(
        self,
        x: Any,
        axis: Axis = -1,
        *,
        coerce: bool = False,
        safe: bool = False,
        out: Any = None,
        **unknown: NoReturn,
    ) -> Any:
        """Returns an array of the kind, shape and float type of x.

        x       An array, a tensor or a nested list. An entry of -inf gets probability 0.
        axis    The axes that make a row: an integer, a tuple of them, or None for all.
        coerce  Makes a row of all the axes from `axis` on, as in ONNX up to opset 12.
        safe    Gives a row of nothing but -inf probabilities of 0 and a gradient of 0, not NaN.
        out     An array of the result's shape and type, which is filled and returned.
        """
        if unknown:
            self._refuse(self.__call__, unknown)
        return apply(Forward(self.__name__, self._variant, axis, coerce, safe), {"x": x}, out)

    def backward(
        self,
        dy: Any,
        *,
        y: Any,
        axis: Axis = -1,
        coerce: bool = False,
        safe: bool = False,
        out: Any = None,
        **unknown: NoReturn,
    ) -> Any:
        """The gradient for x. It needs the result `y`, to whose shape `dy` broadcasts."""
        if unknown:
            self._refuse(self.backward, unknown)
        op = Backward(f"{self.__name__}.backward", self._variant, axis, coerce, safe)
        return apply(op, {"dy": dy, "y": y}, out)


class SoftmaxPassthrough(Softmax):
    def backward(
        self,
        dy: Any,
        *,
        y: Any = None,
        axis: Axis = -1,
        coerce: bool = False,
        safe: bool = False,
        out: Any = None,
        **unknown: NoReturn,
    ) -> Any:
        """A copy of `dy`, broadcast to the shape of `y` if that is given."""
        if unknown:
            self._refuse(self.backward, unknown)
        op = Backward(f"{self.__name__}.backward", self._variant, axis, coerce, safe)
        return apply(op, {"dy": dy} if y is None else {"dy": dy, "y": y}, out)


@dataclass
class AlongRows(Op):
    function: str
    variant: Variant
    axis: Axis
    coerce: bool
    safe: bool

    def axes(self, rank: int) -> tuple[int, ...]:
        """Those that make a row. This checks all the arguments."""
        flag(self.function, "safe", self.safe)
        coerce = flag(self.function, "coerce", self.coerce)
        return row_axes(self.function, self.axis, rank, coerce=coerce)

    def signature(self, shapes: Shapes) -> Signature:
        return same_shape(shapes, self.results, self.axes(max(map(len, shapes.values()))))

    def _run(self, device: Device, inputs: list[Array], dtype: DType, out: object) -> Array:
        struct = "log_" * (self.variant == "log") + "softmax" + "_backward" * (len(inputs) - 1)
        axes, params = self.axes(inputs[0].ndim), [bool(self.safe)]
        return rows.mapped(device, self.function, struct, params, axes, inputs, dtype, out)


class Forward(AlongRows):
    """Takes x."""

    stored_name = "softmax.Forward"

    def run(self, device: Device, values: Values, outs: Values) -> dict[str, Array]:
        arrays, dtype = device.arrays(self.function, values)
        return {OUT: self._run(device, [arrays["x"]], dtype, outs.get(OUT))}

    def saves(self, values: Collection[str], need: Collection[str]) -> Collection[str]:
        return () if self.variant == "passthrough" else (OUT,)

    def gradients(self, incoming: Values, saved: Values, need: Collection[str]) -> Values:
        if self.variant == "passthrough":
            return {"x": incoming[OUT]}
        op = Backward(f"{self.function}.backward", self.variant, self.axis, self.coerce, self.safe)
        return {"x": apply(op, {"dy": incoming[OUT], "y": saved[OUT]})}


class Backward(AlongRows, Gradient):
    """Takes dy and y, which the passthrough can do without."""

    stored_name = "softmax.Backward"

    def signature(self, shapes: Shapes) -> Signature:
        only_copies = self.variant == "passthrough"
        return same_shape(shapes, self.results) if only_copies else super().signature(shapes)

    def run(self, device: Device, values: Values, outs: Values) -> dict[str, Array]:
        arrays, dtype = device.arrays(self.function, values)
        y, out = arrays.get("y", arrays["dy"]), outs.get(OUT)
        dy = broadcast_like(self.function, "dy", arrays["dy"], "y", y.shape)
        if self.variant != "passthrough":
            return {OUT: self._run(device, [y, dy], dtype, out)}
        self.axes(y.ndim)
        copy = elementwise.Recipe("identity").kernel(Pass.forward)
        return {OUT: elementwise.run(device, self.function, copy, (dy,), y, dtype, out)}

    @property
    def by_formula(self) -> tuple[str, ...]:
        return () if self.variant == "passthrough" else self.results

    def gradients(self, incoming: Values, saved: Values, need: Collection[str]) -> Values:
        return {"dy": incoming[OUT]}

    def formula(self, xp: Any, values: Values) -> Values:
        y, is_log, axes = values["y"], self.variant == "log", self.axes(values["y"].ndim)
        p, dy = xp.exp(y) if is_log else y, xp.broadcast_to(values["dy"], y.shape)

        def row_sum(terms: Any) -> Any:
            return xp.sum(terms, axis=axes, keepdims=True) if axes else terms

        if self.safe:
            dy = xp.where(row_sum(p) == 0, 0, dy)
        return {OUT: dy - p * row_sum(dy) if is_log else p * (dy - row_sum(dy * p))}


softmax = Softmax(
    "softmax",
    "plain",
    "exp(x) / sum(exp(x)) over each row.",
    """
    >>> y = nl.softmax(np.log([1.0, 3.0]))
    >>> y
    array([0.25, 0.75])
    >>> nl.softmax.backward([1.0, 0.0], y=y)
    array([ 0.1875, -0.1875])
    """,
)
log_softmax = Softmax(
    "log_softmax",
    "log",
    "x - log(sum(exp(x))) over each row.",
    """
    >>> y = nl.log_softmax(np.log([1.0, 3.0]))
    >>> y
    array([-1.38629436, -0.28768207])
    >>> nl.log_softmax.backward([1.0, 0.0], y=y)
    array([ 0.75, -0.75])
    """,
)
softmax_passthrough = SoftmaxPassthrough(
    "softmax_passthrough",
    "passthrough",
    "softmax, with a backward that copies dy: for a loss that gives dx.",
    """
    >>> y = nl.softmax_passthrough(np.log([1.0, 3.0]))
    >>> y
    array([0.25, 0.75])
    >>> nl.softmax_passthrough.backward(y - [0, 1])
    array([ 0.25, -0.25])
    """,
)
