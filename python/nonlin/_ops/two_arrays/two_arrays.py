"""gated, prelu, logaddexp and xlogy."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, NoReturn

from nonlin._ops.activations.activation import Activation, declaration_for
from nonlin._ops.dispatch import apply
from nonlin._ops.gradients import named_gradients
from nonlin._ops.layer import Layer
from nonlin._ops.two_arrays.two_array_ops import Backward, Forward


class GatedGradients(NamedTuple):
    """None for a gradient that was not needed."""

    gate: Any
    value: Any


class Gated(Layer):
    """activation(gate) * value, which is SwiGLU, GEGLU or GLU."""

    def __call__(
        self,
        gate: Any,
        value: Any,
        activation: Activation | str = "swish",
        *,
        out: Any = None,
        **unknown: NoReturn,
    ) -> Any:
        """Returns an array of the broadcast shape, in the arguments' kind and promoted float type.

        gate        An array, a tensor or a nested list.
        value       One that broadcasts with it. The halves of one array are not copied.
        activation  An activation, or its name.
        out         An array of the result's shape and type, which is filled and returned.
        """
        if unknown:
            self._refuse(self.__call__, unknown)
        op = Forward(self.__name__, self.__name__, declaration_for(self.__name__, activation))
        return apply(op, {"gate": gate, "value": value}, out)

    def backward(
        self,
        dy: Any,
        gate: Any,
        value: Any,
        activation: Activation | str = "swish",
        *,
        need: Iterable[str] = ("gate", "value"),
        out: Mapping[str, Any] | None = None,
        **unknown: NoReturn,
    ) -> GatedGradients:
        """The gradients, as a named tuple. Each has its argument's shape.

        need  The gradients to compute. The other is None.
        out   Arrays by a gradient's name, which are filled and returned.
        """
        if unknown:
            self._refuse(self.backward, unknown)
        function = f"{self.__name__}.backward"
        op = Backward(function, self.__name__, declaration_for(function, activation), ())
        return named_gradients(
            GatedGradients, op, {"gate": gate, "value": value, "dy": dy}, need, out
        )


class PreluGradients(NamedTuple):
    """None for a gradient that was not needed."""

    x: Any
    slope: Any


class Prelu(Layer):
    """x if x >= 0, else slope * x."""

    def __call__(self, x: Any, slope: Any, *, out: Any = None, **unknown: NoReturn) -> Any:
        """Returns an array of the broadcast shape, in the arguments' kind and promoted float type.

        x      An array, a tensor or a nested list.
        slope  One that broadcasts with it.
        out    An array of the result's shape and type, which is filled and returned.
        """
        if unknown:
            self._refuse(self.__call__, unknown)
        op = Forward(self.__name__, self.__name__, None)
        return apply(op, {"x": x, "slope": slope}, out)

    def backward(
        self,
        dy: Any,
        x: Any,
        slope: Any,
        *,
        need: Iterable[str] = ("x", "slope"),
        out: Mapping[str, Any] | None = None,
        **unknown: NoReturn,
    ) -> PreluGradients:
        """The gradients, as a named tuple. Each has its argument's shape.

        need  The gradients to compute. The other is None.
        out   Arrays by a gradient's name, which are filled and returned.
        """
        if unknown:
            self._refuse(self.backward, unknown)
        function = f"{self.__name__}.backward"
        op = Backward(function, self.__name__, None, ())
        return named_gradients(PreluGradients, op, {"x": x, "slope": slope, "dy": dy}, need, out)


class LogAddExpGradients(NamedTuple):
    """None for a gradient that was not needed."""

    a: Any
    b: Any


class LogAddExp(Layer):
    """log(exp(a) + exp(b))."""

    def __call__(self, a: Any, b: Any, *, out: Any = None, **unknown: NoReturn) -> Any:
        """Returns an array of the broadcast shape, in the arguments' kind and promoted float type.

        a    An array, a tensor or a nested list.
        b    One that broadcasts with it.
        out  An array of the result's shape and type, which is filled and returned.
        """
        if unknown:
            self._refuse(self.__call__, unknown)
        op = Forward(self.__name__, self.__name__, None)
        return apply(op, {"a": a, "b": b}, out)

    def backward(
        self,
        dy: Any,
        a: Any,
        b: Any,
        *,
        need: Iterable[str] = ("a", "b"),
        out: Mapping[str, Any] | None = None,
        **unknown: NoReturn,
    ) -> LogAddExpGradients:
        """The gradients, as a named tuple. Each has its argument's shape.

        need  The gradients to compute. The other is None.
        out   Arrays by a gradient's name, which are filled and returned.
        """
        if unknown:
            self._refuse(self.backward, unknown)
        function = f"{self.__name__}.backward"
        op = Backward(function, self.__name__, None, ())
        return named_gradients(LogAddExpGradients, op, {"a": a, "b": b, "dy": dy}, need, out)


class XLogYGradients(NamedTuple):
    """None for a gradient that was not needed."""

    x: Any
    y: Any


class XLogY(Layer):
    """x * log(y), and 0 where x is 0 unless y is NaN."""

    def __call__(self, x: Any, y: Any, *, out: Any = None, **unknown: NoReturn) -> Any:
        """Returns an array of the broadcast shape, in the arguments' kind and promoted float type.

        x    An array, a tensor or a nested list.
        y    One that broadcasts with it.
        out  An array of the result's shape and type, which is filled and returned.
        """
        if unknown:
            self._refuse(self.__call__, unknown)
        op = Forward(self.__name__, self.__name__, None)
        return apply(op, {"x": x, "y": y}, out)

    def backward(
        self,
        dy: Any,
        x: Any,
        y: Any,
        *,
        need: Iterable[str] = ("x", "y"),
        out: Mapping[str, Any] | None = None,
        **unknown: NoReturn,
    ) -> XLogYGradients:
        """The gradients, as a named tuple. Each has its argument's shape.

        need  The gradients to compute. The other is None.
        out   Arrays by a gradient's name, which are filled and returned.
        """
        if unknown:
            self._refuse(self.backward, unknown)
        function = f"{self.__name__}.backward"
        op = Backward(function, self.__name__, None, ())
        return named_gradients(XLogYGradients, op, {"x": x, "y": y, "dy": dy}, need, out)


gated = Gated(
    "gated",
    example="""
    >>> gate, value = np.split(np.array([-1.0, 2.0, 3.0, 4.0]), 2)
    >>> nl.gated(gate, value, "squared_relu")
    array([ 0., 16.])
    >>> nl.gated.backward(1.0, gate, value, "squared_relu").value
    array([0., 4.])
    """,
)
prelu = Prelu(
    "prelu",
    example="""
    >>> nl.prelu([-4.0, -2.0, 3.0], [0.25])
    array([-1. , -0.5,  3. ])
    >>> nl.prelu.backward(1.0, [-4.0, -2.0, 3.0], [0.25]).slope
    array([-6.])
    """,
)
logaddexp = LogAddExp(
    "logaddexp",
    example="""
    >>> nl.logaddexp([1000.0, 0.0], 1000.0)
    array([1000.69314718, 1000.        ])
    >>> nl.logaddexp.backward(1.0, [1000.0, 0.0], 1000.0).a
    array([0.5, 0. ])
    """,
)
xlogy = XLogY(
    "xlogy",
    example="""
    >>> nl.xlogy([0.0, 2.0], [0.0, 0.5])
    array([ 0.        , -1.38629436])
    >>> nl.xlogy.backward(1.0, [0.0, 2.0], [0.0, 0.5]).y
    array([0., 4.])
    """,
)
