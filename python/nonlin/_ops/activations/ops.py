"""An activation's value and its two derivatives, as ops."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from nonlin._array.shapes import broadcast_together, check_broadcast
from nonlin._array.types import FLOAT64, Array, DType
from nonlin._core import Kernel, Pass
from nonlin._device.device import Device
from nonlin._ops import elementwise
from nonlin._ops.activations.curvatures import curvature
from nonlin._ops.activations.declaration import Declaration, Saves
from nonlin._ops.dispatch import apply, call
from nonlin._ops.elementwise import Recipe
from nonlin._ops.op import OUT, Op, Values
from nonlin._ops.signature import Shapes, Signature, same_shape


@dataclass
class Elementwise(Op):
    function: str
    activation: Declaration
    params: dict[str, Any]
    flushes_itself = True

    def signature(self, shapes: Shapes) -> Signature:
        return same_shape(shapes, self.results)

    def for_batches(self, shapes: Shapes) -> Op:
        return self

    def recipe(self, dtype: DType) -> Recipe:
        return self.activation.recipe(self.function, dtype, self.params)


class Forward(Elementwise):
    """Takes x."""

    stored_name = "activation_ops.Forward"
    keeps_zeros_of = "x"

    def run(self, device: Device, values: Values, outs: Values) -> dict[str, Array]:
        arrays, dtype = device.arrays(self.function, values)
        kernel, x = self.recipe(dtype).kernel(Pass.forward), arrays["x"]
        out, flush = outs.get(OUT), self.flush == "all"
        return {
            OUT: elementwise.run(device, self.function, kernel, (x,), x, dtype, out, flush=flush)
        }

    def saves(self, values: Collection[str], need: Collection[str]) -> Collection[str]:
        if self.recipe(FLOAT64).slope is not None:
            return ()
        return (OUT,) if self.activation.saves == "y" else ("x",)

    def prefers(self) -> tuple[str, ...]:
        return ("x",) if self.activation.saturates else ()

    def gradients(self, incoming: Values, saved: Values, need: Collection[str]) -> Values:
        op = Backward(f"{self.function}.backward", self.activation, self.params)
        given = {"y" if name == OUT else name: value for name, value in saved.items()}
        return {"x": apply(op, {"dy": incoming[OUT], **given})}


class Backward(Elementwise):
    """Takes dy, and x or y or neither.

    One that saturates also takes both, and then uses x for each element where that still gives y.
    """

    stored_name = "activation_ops.Backward"
    keeps_zeros_of = "dy"

    def run(self, device: Device, values: Values, outs: Values) -> dict[str, Array]:
        return {OUT: _Derivatives(self, device, values).first(outs.get(OUT))}

    def saves(self, values: Collection[str], need: Collection[str]) -> Collection[str]:
        return [name for name in values if name != "dy" or set(need) != {"dy"}]

    def gradients(self, incoming: Values, saved: Values, need: Collection[str]) -> Values:
        if "dy" not in saved:
            return {"dy": apply(self, {"dy": incoming[OUT], **saved})}
        results = call(DoubleBackward(**vars(self)), {"ddx": incoming[OUT], **saved}, {})
        return {name: results["ddy" if name == "dy" else "d2"] for name in need}


class DoubleBackward(Elementwise):
    """Takes ddx, dy, and x or y or neither."""

    stored_name = "activation_ops.DoubleBackward"
    results = ("ddy", "d2")
    keeps_zeros_of = "ddx"
    third_order_in = ("x", "y")

    def run(self, device: Device, values: Values, outs: Values) -> dict[str, Array]:
        return dict(zip(self.results, _Derivatives(self, device, values).both(), strict=True))

    def saves(self, values: Collection[str], need: Collection[str]) -> Collection[str]:
        return values

    def gradients(self, incoming: Values, saved: Values, need: Collection[str]) -> Values:
        point = {name: saved[name] for name in ("x", "y") if name in saved}
        found = {
            name: call(self, {"ddx": incoming["d2"], "dy": saved[other], **point}, {})["d2"]
            for name, other in (("ddx", "dy"), ("dy", "ddx"))
            if name in need and "d2" in incoming
        }
        if "ddy" in incoming and "ddx" in need:
            direct = apply(Backward(**vars(self)), {"dy": incoming["ddy"], **point})
            found["ddx"] = direct + found.get("ddx", 0)
        return found

    def formula(self, xp: Any, values: Values) -> Values:
        """For the derivatives with respect to the saved array alone."""
        saved = "x" if "x" in values else "y"
        second = curvature(self.function, self.recipe(FLOAT64), xp, saved, values[saved])
        ddy = apply(Backward(**vars(self)), {"dy": values["ddx"], saved: values[saved]})
        return {"ddy": ddy, "d2": values["ddx"] * values["dy"] * second}


class _Derivatives:
    """The checked arguments of a call to `backward` or `double_backward`."""

    def __init__(self, op: Elementwise, device: Device, values: Values) -> None:
        self._device, self._function, self._flush = device, op.function, op.flush == "all"
        saved: Saves = "x" if "x" in values else "y" if "y" in values else None
        self._arrays, self._dtype = device.arrays(op.function, values)
        self._recipe = op.recipe(self._dtype)
        self._first = Pass.first_from_y if saved == "y" else Pass.first
        self._second = Pass.second_from_y if saved == "y" else Pass.second

        if not op.activation.suffices(saved, self._recipe):
            got = "only y" if saved else "no x"
            expected = "x or y" if op.activation.saves == "y" else "x"
            raise TypeError(f"{op.function}: got {got}; expected {expected}")
        if saved:
            self._like = self._arrays[saved]
            for name, array in self._arrays.items():
                if array.shape != self._like.shape:
                    check_broadcast(op.function, name, array.shape, saved, self._like.shape)
        else:
            self._like = broadcast_together(op.function, self._arrays)

    def first(self, out: object) -> Array:
        link, like = self._link(self._first, "dy"), self._like
        if "x" in self._arrays and "y" in self._arrays:
            inputs = tuple(self._arrays[name] for name in ("y", "dy", "x"))
            link = self._recipe.kernel(Pass.first_checked), inputs
        return elementwise.run(
            self._device, self._function, *link, like, self._dtype, out, flush=self._flush
        )

    def both(self) -> list[Array]:
        """ddy and d2, in one pass through memory."""
        links = [self._link(self._first, "ddx"), self._link(self._second, "dy", "ddx")]
        backend = self._device.backend(self._function)
        results = [self._device.empty_like(self._like, self._dtype) for _ in links]
        if self._flush:
            links = [(kernel.flushing(results[0]), inputs) for kernel, inputs in links]
        backend.elementwise(links, results)
        return results

    def _link(self, which: Pass, *gradients: str) -> tuple[Kernel, tuple[Array, ...]]:
        inputs = (self._like, *(self._arrays[name] for name in gradients))
        return self._recipe.kernel(which), inputs if self._recipe.slope is None else inputs[-1:]
