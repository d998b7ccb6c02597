"""The softmax family and its gradients, as ops."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any, Literal

from nonlin._array.axes import Axis, from_the_end, row_axes
from nonlin._array.parameters import real_parameter
from nonlin._array.shapes import broadcast_like
from nonlin._array.types import Array, DType, compute_type
from nonlin._core import Pass
from nonlin._device.device import Device
from nonlin._ops import elementwise, rows
from nonlin._ops.dispatch import apply
from nonlin._ops.op import OUT, Gradient, Op, Values
from nonlin._ops.scratch_math import MULTIPLY, SUBTRACT, chain, unary
from nonlin._ops.signature import Shapes, Signature, same_shape
from nonlin._runtime.arguments import flag

Variant = Literal["plain", "log", "passthrough"]


@dataclass
class AlongRows(Op):
    function: str
    variant: Variant
    axis: Axis
    coerce: bool
    safe: bool
    scale: float = 1.0

    def axes(self, rank: int) -> tuple[int, ...]:
        """Those that make a row. This checks all the arguments."""
        flag(self.function, "safe", self.safe)
        coerce = flag(self.function, "coerce", self.coerce)
        return row_axes(self.function, self.axis, rank, coerce=coerce)

    def signature(self, shapes: Shapes) -> Signature:
        return same_shape(shapes, self.results, self.axes(max(map(len, shapes.values()))))

    def for_batches(self, shapes: Shapes) -> Op:
        rank = max(map(len, shapes.values()))
        return replace(self, axis=from_the_end(self.axes(rank), rank), coerce=False)

    def _arrays(self, device: Device, values: Values) -> tuple[dict[str, Array], DType]:
        return device.arrays(self.function, {n: v for n, v in values.items() if n != "where"})

    def _run(
        self, device: Device, inputs: list[Array], dtype: DType, values: Values, out: object
    ) -> Array:
        function, is_backward = self.function, len(inputs) > 1
        scale = real_parameter(function, "scale", self.scale, compute_type(dtype))
        if scale == 0:
            raise ValueError(
                f"{function}: scale is {self.scale}; expected one that is not 0 in the compute type"
            )
        mask = rows.mask(device, function, values, "y" if is_backward else "x", inputs[0].shape)
        is_scaled = scale != 1 or mask is not None
        struct = (
            "scaled_" * is_scaled
            + "log_" * (self.variant == "log")
            + "softmax"
            + "_backward" * is_backward
        )
        axes, params = self.axes(inputs[0].ndim), [bool(self.safe), scale]
        is_plain = device.name == "cpu" and out is None and not (is_scaled or self.safe)
        if is_plain and all(inputs[0].shape[axis] == 1 for axis in axes):
            return _of_single_elements(device, function, struct, inputs, dtype)
        return rows.mapped(device, function, struct, params, axes, inputs, dtype, out, (mask,))


def _of_single_elements(
    device: Device, function: str, struct: str, inputs: list[Array], dtype: DType
) -> Array:
    """Such rows have no sums, and need only pass on what is not finite."""
    x, dy, times = inputs[0], inputs[-1], MULTIPLY.unrounded()
    chains: dict[str, list[tuple[Any, ...]]] = {
        "softmax": [(SUBTRACT, x, x), (unary("affine", 1, 1), None)],
        "log_softmax": [(SUBTRACT, x, x)],
        "softmax_backward": [(times, x, dy), (SUBTRACT.unrounded(), dy, None), (MULTIPLY, x, None)],
        "log_softmax_backward": [
            (unary("exp").unrounded(), x), (times, dy, None), (SUBTRACT, dy, None)
        ],
    }  # fmt: skip
    device.backend(function)
    result = device.empty_like(x, dtype)
    chain(device, result, *chains[struct])
    return result


class Forward(AlongRows):
    """Takes x and perhaps where."""

    stored_name = "softmax.Forward"

    def run(self, device: Device, values: Values, outs: Values) -> dict[str, Array]:
        arrays, dtype = self._arrays(device, values)
        return {OUT: self._run(device, [arrays["x"]], dtype, values, outs.get(OUT))}

    def saves(self, values: Collection[str], need: Collection[str]) -> Collection[str]:
        return () if self.variant == "passthrough" else (OUT, *{"where"}.intersection(values))

    def gradients(self, incoming: Values, saved: Values, need: Collection[str]) -> Values:
        if self.variant == "passthrough":
            return {"x": incoming[OUT]}
        op = Backward(
            f"{self.function}.backward", self.variant, self.axis, self.coerce, self.safe, self.scale
        )
        values = {"y" if name == OUT else name: value for name, value in saved.items()}
        return {"x": apply(op, {"dy": incoming[OUT], **values})}


class Backward(AlongRows, Gradient):
    """Takes dy, perhaps where, and y, which the passthrough can do without."""

    stored_name = "softmax.Backward"

    def signature(self, shapes: Shapes) -> Signature:
        only_copies = self.variant == "passthrough"
        return same_shape(shapes, self.results) if only_copies else super().signature(shapes)

    def run(self, device: Device, values: Values, outs: Values) -> dict[str, Array]:
        arrays, dtype = self._arrays(device, values)
        y, out = arrays.get("y", arrays["dy"]), outs.get(OUT)
        dy = broadcast_like(self.function, "dy", arrays["dy"], "y", y.shape)
        if self.variant != "passthrough":
            return {OUT: self._run(device, [y, dy], dtype, values, out)}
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
        dy, kept = xp.broadcast_to(values["dy"], y.shape), values.get("where")
        if kept is not None:
            y, dy = xp.where(kept != 0, y, -xp.inf if is_log else 0), xp.where(kept != 0, dy, 0)
        p = xp.exp(y) if is_log else y

        def row_sum(terms: Any) -> Any:
            return xp.sum(terms, axis=axes, keepdims=True) if axes else terms

        if self.safe:
            dy = xp.where(row_sum(p) == 0, 0, dy)
        dx = dy - p * row_sum(dy) if is_log else p * (dy - row_sum(dy * p))
        return {OUT: float(self.scale) * dx}
