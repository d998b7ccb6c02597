"""rms_norm and layer_norm."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, NoReturn

from nonlin._array.axes import Axis
from nonlin._ops.dispatch import apply
from nonlin._ops.gradients import named_gradients
from nonlin._ops.layer import Layer
from nonlin._ops.norms.norm_ops import Backward, Forward
from nonlin._ops.op import given


class RmsNormGradients(NamedTuple):
    """None for a gradient that was not needed, or for an argument that was not there."""

    x: Any
    weight: Any


class LayerNormGradients(NamedTuple):
    """None for a gradient that was not needed, or for an argument that was not there."""

    x: Any
    weight: Any
    bias: Any


class RmsNorm(Layer):
    """x / sqrt(mean(x^2) + eps) * weight, over each row."""

    def __call__(
        self,
        x: Any,
        weight: Any = None,
        *,
        eps: float = 1e-6,
        axis: Axis = -1,
        out: Any = None,
        **unknown: NoReturn,
    ) -> Any:
        """Returns an array of the kind, shape and float type of x.

        x       An array, a tensor or a nested list.
        weight  Of the shape of the axes that make a row, in the order in which x has them.
        eps     0 or more.
        axis    The axes that make a row: an integer, a tuple of them, or None for all.
        out     An array of the result's shape and type, which is filled and returned.
        """
        if unknown:
            self._refuse(self.__call__, unknown)
        return apply(
            Forward(self.__name__, False, eps, axis), {"x": x, **given(weight=weight)}, out
        )

    def backward(
        self,
        dy: Any,
        x: Any,
        weight: Any = None,
        *,
        eps: float = 1e-6,
        axis: Axis = -1,
        need: Iterable[str] = ("x", "weight"),
        out: Mapping[str, Any] | None = None,
        **unknown: NoReturn,
    ) -> RmsNormGradients:
        """The gradients, as a named tuple. Each has its argument's shape and type.

        need  The gradients to compute. The others are None.
        out   Arrays by a gradient's name, which are filled and returned.
        """
        if unknown:
            self._refuse(self.backward, unknown)
        values = {"dy": dy, "x": x, **given(weight=weight)}
        op = Backward(f"{self.__name__}.backward", False, eps, axis, ())
        return named_gradients(RmsNormGradients, op, values, need, out)


class LayerNorm(Layer):
    """(x - mean) / sqrt(variance + eps) * weight + bias, over each row."""

    def __call__(
        self,
        x: Any,
        weight: Any = None,
        bias: Any = None,
        *,
        eps: float = 1e-5,
        axis: Axis = -1,
        out: Any = None,
        **unknown: NoReturn,
    ) -> Any:
        """Returns an array of the kind, shape and float type of x.

        x       An array, a tensor or a nested list.
        weight  Of the shape of the axes that make a row, in the order in which x has them.
        bias    Of that shape too.
        eps     0 or more.
        axis    The axes that make a row: an integer, a tuple of them, or None for all.
        out     An array of the result's shape and type, which is filled and returned.
        """
        if unknown:
            self._refuse(self.__call__, unknown)
        return apply(
            Forward(self.__name__, True, eps, axis),
            {"x": x, **given(weight=weight, bias=bias)},
            out,
        )

    def backward(
        self,
        dy: Any,
        x: Any,
        weight: Any = None,
        bias: Any = None,
        *,
        eps: float = 1e-5,
        axis: Axis = -1,
        need: Iterable[str] = ("x", "weight", "bias"),
        out: Mapping[str, Any] | None = None,
        **unknown: NoReturn,
    ) -> LayerNormGradients:
        """The gradients, as a named tuple. Each has its argument's shape and type.

        need  The gradients to compute. The others are None.
        out   Arrays by a gradient's name, which are filled and returned.
        """
        if unknown:
            self._refuse(self.backward, unknown)
        values = {"dy": dy, "x": x, **given(weight=weight, bias=bias)}
        op = Backward(f"{self.__name__}.backward", True, eps, axis, ())
        return named_gradients(LayerNormGradients, op, values, need, out)


rms_norm = RmsNorm(
    "rms_norm",
    example="""
    >>> nl.rms_norm([1.0, 7.0], [1.0, 2.0], eps=0)
    array([0.2, 2.8])
    >>> nl.rms_norm.backward(1.0, [1.0, 7.0], [1.0, 2.0], eps=0).weight
    array([0.2, 1.4])
    """,
)
layer_norm = LayerNorm(
    "layer_norm",
    example="""
    >>> nl.layer_norm([1e6, 1e6 + 4], eps=0)
    array([-1.,  1.])
    >>> nl.layer_norm.backward([1.0, 0.0, 0.0], [0.0, 1.0, 2.0]).x.round(3)
    array([ 0.204, -0.408,  0.204])
    """,
)
