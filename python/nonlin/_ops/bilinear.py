"""The bilinear tensor layer."""

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from nonlin._array.shapes import Shape, broadcast_like
from nonlin._array.types import FLOAT64, Array, DType
from nonlin._core import Kernel, Pass
from nonlin._device.device import Device
from nonlin._device.outputs import apart, checked_out
from nonlin._ops.activations.activation import DECLARED, Activation
from nonlin._ops.arithmetic import MOST_IN_BLAS
from nonlin._ops.dispatch import apply, call
from nonlin._ops.layer import Layer
from nonlin._ops.op import OUT, Op, Values
from nonlin._runtime.arguments import choice


class BilinearGradients(NamedTuple):
    """None for a gradient that was not needed, or for a bias that was not there."""

    x1: Any
    x2: Any
    weight: Any
    bias: Any


_NAMES = BilinearGradients._fields


class Bilinear(Layer):
    """y[..., k] = activation(x1[..., :] @ weight[k] @ x2[..., :] + bias[k]).

    `x1` is (..., M), `x2` (..., N), `weight` (K, M, N) and `bias` (K,). `activation` is an
    activation or its name.
    """

    def __call__(
        self,
        x1: Any,
        x2: Any,
        weight: Any,
        bias: Any = None,
        *,
        activation: Activation | str | None = None,
        out: Any = None,
    ) -> Any:
        op = Forward(self.__name__, _activation(self.__name__, activation))
        return apply(op, _layer_values(x1, x2, weight, bias), out)

    def backward(
        self,
        dy: Any,
        x1: Any,
        x2: Any,
        weight: Any,
        bias: Any = None,
        *,
        activation: Activation | str | None = None,
        y: Any = None,
        need: Iterable[str] = ("x1", "x2", "weight", "bias"),
        into: Mapping[str, Any] | None = None,
    ) -> BilinearGradients:
        """The gradients named in `need`. One named in `into` is added to that array, in place.

        The forward's result `y` spares computing it again, where the activation saves "y".
        """
        function = f"{self.__name__}.backward"
        chosen = _activation(function, activation)
        values = _layer_values(x1, x2, weight, bias) | {"dy": dy}
        if y is not None and chosen and chosen.saves == "y":
            values["y"] = y
        needed = tuple(name for name in _needed(function, need) if name in values)
        gradients = call(
            Backward(function, chosen, needed), values, _checked_into(function, into, needed)
        )
        return BilinearGradients(*map(gradients.get, _NAMES))


@dataclass
class Product(Op):
    function: str
    activation: Activation | None

    def result_shape(self, arrays: Values) -> Shape:
        """This checks the shapes of x1, x2, weight and bias, which may be any kind of array."""
        weight, x1 = arrays["weight"], arrays["x1"]
        if weight.ndim != 3 or max(weight.shape[1:]) > MOST_IN_BLAS:
            raise ValueError(
                f"{self.function}: weight has shape {weight.shape}; "
                "expected (K, M, N), with M and N below 2^31"
            )
        k, m, n = weight.shape
        batch = x1.shape[:-1]
        for name, expected in (("x1", (*batch, m)), ("x2", (*batch, n)), ("bias", (k,))):
            if name in arrays and arrays[name].shape != expected:
                raise ValueError(
                    f"{self.function}: {name} has shape {arrays[name].shape}; expected {expected}, "
                    f"for x1's leading axes and a weight of shape {weight.shape}"
                )
        return (*batch, k)

    def _kernel(self, dtype: DType, which: Pass) -> Kernel | None:
        if self.activation is None:
            return None
        return self.activation._recipe(self.function, dtype, (), {}).kernel(which)


class Forward(Product):
    """Takes x1, x2, weight and perhaps bias."""

    def run(self, device: Device, values: Values, outs: Values) -> dict[str, Array]:
        arrays, dtype = device.arrays(self.function, values)
        shape, kernel = self.result_shape(arrays), self._kernel(dtype, Pass.forward)
        backend = device.backend(self.function)
        if outs:
            result = checked_out(device, self.function, outs[OUT], shape, dtype)
            arrays = {name: apart(device, array, result) for name, array in arrays.items()}
        else:
            result = device.empty(shape, dtype)
        device.load_blas()
        backend.bilinear(_layer(arrays), kernel, result)
        return {OUT: result}

    def saves(self, values: Collection[str], need: Collection[str]) -> Collection[str]:
        return [*values, OUT] if self.activation and self.activation.saves == "y" else values

    def gradients(self, dy: Any, saved: Values, need: Collection[str]) -> dict[str, Any]:
        op = Backward(f"{self.function}.backward", self.activation, tuple(need))
        given = {"y" if name == OUT else name: value for name, value in saved.items()}
        return call(op, {**given, "dy": dy}, {})


@dataclass
class Backward(Product):
    """Takes the forward's values, dy and perhaps y. A gradient that `outs` names is added there."""

    need: tuple[str, ...]

    def run(self, device: Device, values: Values, outs: Values) -> dict[str, Array]:
        function = self.function
        arrays, dtype = device.arrays(function, values)
        shape = self.result_shape(arrays)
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
            arrays = {name: apart(device, array, total) for name, array in arrays.items()}
        results |= fresh
        gradients = [(results.get(name), name in outs) for name in _NAMES]
        device.load_blas()
        backend.bilinear_backward(
            _layer(arrays), dtype == FLOAT64, arrays["dy"], kernel, arrays.get("y"), gradients
        )
        return results


def _layer_values(x1: object, x2: object, weight: object, bias: object) -> dict[str, object]:
    return {"x1": x1, "x2": x2, "weight": weight} | ({} if bias is None else {"bias": bias})


def _layer(arrays: Mapping[str, Array]) -> tuple[int, Array, Array, Array, Array | None]:
    x1 = arrays["x1"]
    return math.prod(x1.shape[:-1]), x1, arrays["x2"], arrays["weight"], arrays.get("bias")


def _activation(function: str, activation: object) -> Activation | None:
    if activation is None or isinstance(activation, Activation):
        return activation
    expected = "expected a nonlin activation, or a name in nonlin.ACTIVATIONS"
    if not isinstance(activation, str):
        raise TypeError(f"{function}: activation is {activation!r}; {expected}")
    if found := DECLARED.get("swish" if activation == "silu" else activation):
        return found
    raise ValueError(f"{function}: activation is {activation!r}; {expected}")


def _needed(function: str, need: object) -> list[str]:
    if not isinstance(need, Iterable):
        raise TypeError(f"{function}: need is {need!r}; expected a collection of names")
    names = [need] if isinstance(need, str) else need
    return sorted({choice(function, "a name in need", name, _NAMES) for name in names})


def _checked_into(function: str, into: object, needed: Collection[str]) -> Values:
    if into is None:
        return {}
    if not isinstance(into, Mapping):
        raise TypeError(f"{function}: into is a {type(into).__name__}; expected a dict of arrays")
    for name in into:
        if name not in needed:
            raise ValueError(
                f"{function}: into has the key {name!r}; "
                f"expected only gradients that are computed: {sorted(needed)}"
            )
    return into


bilinear = Bilinear("bilinear")
