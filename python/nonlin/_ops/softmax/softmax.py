"""softmax, log_softmax and softmax_passthrough."""

from typing import Any, NoReturn

from nonlin._array.axes import Axis
from nonlin._ops.dispatch import apply
from nonlin._ops.layer import Layer
from nonlin._ops.op import given
from nonlin._ops.softmax.softmax_ops import Backward, Forward, Variant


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
        scale: float = 1.0,
        where: Any = None,
        out: Any = None,
        **unknown: NoReturn,
    ) -> Any:
        """Returns an array of the kind, shape and float type of x.

        x       An array, a tensor or a nested list. An entry of -inf gets probability 0.
        axis    The axes that make a row: an integer, a tuple of them, or None for all.
        coerce  Makes a row of all the axes from `axis` on, as in ONNX up to opset 12.
        safe    Gives a row of nothing but -inf probabilities of 0 and a gradient of 0, not NaN.
        scale   Multiplies x first, without a rounding: 1 / temperature, or -1 for a softmin.
        where   Booleans that broadcast to x. An entry that is False gets probability 0.
        out     An array of the result's shape and type, which is filled and returned.
        """
        if unknown:
            self._refuse(self.__call__, unknown)
        op = Forward(self.__name__, self._variant, axis, coerce, safe, scale)
        return apply(op, {"x": x, **given(where=where)}, out)

    def backward(
        self,
        dy: Any,
        *,
        y: Any,
        axis: Axis = -1,
        coerce: bool = False,
        safe: bool = False,
        scale: float = 1.0,
        where: Any = None,
        out: Any = None,
        **unknown: NoReturn,
    ) -> Any:
        """The gradient for x. It needs the result `y`, to whose shape `dy` broadcasts."""
        if unknown:
            self._refuse(self.backward, unknown)
        op = Backward(f"{self.__name__}.backward", self._variant, axis, coerce, safe, scale)
        return apply(op, {"dy": dy, "y": y, **given(where=where)}, out)


class SoftmaxPassthrough(Softmax):
    def backward(
        self,
        dy: Any,
        *,
        y: Any = None,
        axis: Axis = -1,
        coerce: bool = False,
        safe: bool = False,
        scale: float = 1.0,
        where: Any = None,
        out: Any = None,
        **unknown: NoReturn,
    ) -> Any:
        """A copy of `dy`, broadcast to the shape of `y` if that is given. Nothing else counts."""
        if unknown:
            self._refuse(self.backward, unknown)
        op = Backward(f"{self.__name__}.backward", self._variant, axis, coerce, safe)
        return apply(op, {"dy": dy} if y is None else {"dy": dy, "y": y}, out)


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
