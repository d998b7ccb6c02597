"""The bilinear layer and its gradients, as ops."""

import functools
import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

from nonlin._array.shapes import Shape, broadcast_like
from nonlin._array.types import Array, DType, compute_type
from nonlin._core import Kernel, Pass
from nonlin._device.device import Device
from nonlin._device.outputs import checked_out, unaliased
from nonlin._ops.activations.declaration import Declaration
from nonlin._ops.activations.ops import Backward as ActivationBackward
from nonlin._ops.dispatch import apply, call
from nonlin._ops.op import OUT, Gradient, Op, Values
from nonlin._ops.signature import Shapes, Signature
from nonlin._ops.tensor_math.arithmetic import MAX_BLAS_LENGTH

#: In the order in which a backend takes their gradients.
NAMES = ("x1", "x2", "weight", "bias")


@dataclass
class Product(Op):
    function: str
    activation: Declaration | None
    shared = ("weight", "bias")

    def signature(self, shapes: Shapes) -> Signature:
        *batch, k, m, n = range(len(self.result_shape(shapes)) + 2)
        axes = {"x1": (*batch, m), "x2": (*batch, n), "weight": (k, m, n), "bias": (k,)}
        axes |= dict.fromkeys(("y", "dy", OUT), (*batch, k))
        like = {name: name for name in self.results if name != OUT}
        return Signature(shapes, axes, {name: axes[name] for name in self.results}, (m, n), like)

    def for_batches(self, shapes: Shapes) -> Op:
        return self

    def result_shape(self, shapes: Shapes) -> Shape:
        """This checks the shapes of x1, x2, weight and bias."""
        weight, batch = shapes["weight"], shapes["x1"][:-1]
        if len(weight) != 3 or max(weight[1:]) > MAX_BLAS_LENGTH:
            raise ValueError(
                f"{self.function}: weight has shape {weight}; "
                "expected (K, M, N), with M and N below 2^31"
            )
        k, m, n = weight
        for name, expected in (("x1", (*batch, m)), ("x2", (*batch, n)), ("bias", (k,))):
            if name in shapes and shapes[name] != expected:
                raise ValueError(
                    f"{self.function}: {name} has shape {shapes[name]}; expected {expected}, "
                    f"for x1's leading axes and a weight of shape {weight}"
                )
        return (*batch, k)

    def _kernel(self, dtype: DType, which: Pass) -> Kernel | None:
        if self.activation is None:
            return None
        return self.activation.recipe(self.function, dtype, {}).kernel(which)


class Forward(Product):
    """Takes x1, x2, weight and perhaps bias."""

    stored_name = "bilinear.Forward"

    def run(self, device: Device, values: Values, outs: Values) -> dict[str, Array]:
        arrays, dtype = device.arrays(self.function, values)
        shape, kernel = self.result_shape(_shapes(arrays)), self._kernel(dtype, Pass.forward)
        backend = device.backend(self.function)
        if outs:
            result = checked_out(device, self.function, outs[OUT], shape, dtype)
            arrays = {name: unaliased(device, array, result) for name, array in arrays.items()}
        else:
            result = device.empty(shape, dtype)
        device.load_blas()
        backend.bilinear(_layer(arrays), kernel, result)
        return {OUT: result}

    def saves(self, values: Collection[str], need: Collection[str]) -> Collection[str]:
        return [*values, OUT] if self.activation and self.activation.saves == "y" else values

    def gradients(self, incoming: Values, saved: Values, need: Collection[str]) -> Values:
        op = Backward(f"{self.function}.backward", self.activation, tuple(need))
        given = {"y" if name == OUT else name: value for name, value in saved.items()}
        return call(op, {**given, "dy": incoming[OUT]}, {})


@dataclass
class Backward(Product, Gradient):
    """Takes the forward's values, dy and perhaps y. A gradient that `outs` names is added there."""

    need: tuple[str, ...]
    stored_name = "bilinear.Backward"
    adds_to_outs = True

    @property
    def results(self) -> tuple[str, ...]:
        return tuple(self.need)

    def run(self, device: Device, values: Values, outs: Values) -> dict[str, Array]:
        function = self.function
        arrays, dtype = device.arrays(function, values)
        shape = self.result_shape(_shapes(arrays))
        arrays["dy"] = broadcast_like(function, "dy", arrays["dy"], "the result", shape)
        if "y" in arrays and arrays["y"].shape != shape:
            raise ValueError(f"{function}: y has shape {arrays['y'].shape}; expected {shape}")
        kernel = self._kernel(dtype, Pass.first_from_y if "y" in arrays else Pass.first)
        backend = device.backend(function)

        results = {
            name: checked_out(device, function, out, arrays[name].shape, dtype, f"into[{name!r}]")
            for name, out in outs.items()
        }
        fresh = {n: device.empty_like(arrays[n], dtype) for n in self.need if n not in outs}
        for total in results.values():
            arrays = {name: unaliased(device, array, total) for name, array in arrays.items()}
        results |= fresh
        gradients = [(results[name], name in outs) if name in results else None for name in NAMES]
        device.load_blas()
        backend.bilinear_backward(
            _layer(arrays),
            compute_type(dtype).name,
            arrays["dy"],
            kernel,
            arrays.get("y"),
            *gradients,
        )
        return results

    def formula(self, xp: Any, values: Values) -> Values:
        x1, x2, weight = values["x1"], values["x2"], values["weight"]
        batch, count = x1.shape[:-1], math.prod(x1.shape[:-1])
        a, b = x1.reshape(count, x1.shape[-1]), x2.reshape(count, x2.shape[-1])
        dz = xp.broadcast_to(values["dy"], (*batch, len(weight))).reshape(count, len(weight))
        by_b = functools.cache(lambda: xp.einsum("kmn,bn->bkm", weight, b))
        if self.activation:
            if "y" in values:
                saved = {"y": values["y"].reshape(dz.shape)}
            else:
                saved = {"x": xp.einsum("bkm,bm->bk", by_b(), a) + values.get("bias", 0)}
            backward = ActivationBackward(f"{self.activation.name}.backward", self.activation, {})
            dz = apply(backward, {"dy": dz, **saved})
        by_a = xp.einsum("bk,bm->bkm", dz, a)
        formulas: dict[str, Callable[[], Any]] = {
            "x1": lambda: xp.einsum("bk,bkm->bm", dz, by_b()).reshape(x1.shape),
            "x2": lambda: xp.einsum("bkm,kmn->bn", by_a, weight).reshape(x2.shape),
            "weight": lambda: xp.einsum("bkm,bn->kmn", by_a, b),
            "bias": lambda: dz.sum(0),
        }
        return {name: formulas[name]() for name in self.need}


def _shapes(arrays: Mapping[str, Array]) -> Shapes:
    return {name: array.shape for name, array in arrays.items()}


def _layer(arrays: Mapping[str, Array]) -> tuple[int, Array, Array, Array, Array | None]:
    x1 = arrays["x1"]
    return math.prod(x1.shape[:-1]), x1, arrays["x2"], arrays["weight"], arrays.get("bias")
