"""A linear layer, fused with its cross-entropy."""

from collections.abc import Iterable
from typing import Any, NamedTuple, NoReturn

from numpy.typing import DTypeLike

from nonlin._array.types import float_type_name
from nonlin._ops.dispatch import apply, call
from nonlin._ops.gradients import named_gradients, needed
from nonlin._ops.layer import Layer, Loss
from nonlin._ops.losses.cross_entropy_ops import Reduction
from nonlin._ops.losses.linear_cross_entropy_ops import Backward, Forward
from nonlin._ops.op import OUT, given


class LinearCrossEntropyGradients(NamedTuple):
    """None for a gradient that was not needed, or for a bias that was not there."""

    x: Any
    weight: Any
    bias: Any


class LinearCrossEntropy(Layer):
    """cross_entropy(scale * (x @ weight.T + bias), target), whose logits never exist whole."""

    def __call__(
        self,
        x: Any,
        weight: Any,
        target: Any,
        *,
        bias: Any = None,
        class_weight: Any = None,
        ignore_index: int = -100,
        label_smoothing: float = 0.0,
        scale: float = 1.0,
        softcap: float | None = None,
        reduction: Reduction = "mean",
        dtype: DTypeLike | None = None,
        **unknown: NoReturn,
    ) -> Loss:
        """Returns the loss, in the arguments' kind of array. For NumPy, one number is a scalar.

        x                An array or a tensor of shape (..., H).
        weight           Of shape (V, H), for V classes.
        target           Integer labels, of shape (...).
        bias             Of shape (V,).
        class_weight     A weight for each class.
        ignore_index     A label whose rows add nothing to the loss, and have no gradient.
        label_smoothing  The share of the target that is spread over all classes, from 0 to 1.
        scale            What multiplies the logits.
        softcap          With this, the scaled logits z become softcap * tanh(z / softcap).
        reduction        "mean", "sum", or "none" for each row's loss.
        dtype            The loss's float type, by default the promoted one of x, weight and bias.
        """
        if unknown:
            self._refuse(self.__call__, unknown)
        options = ignore_index, label_smoothing, scale, softcap, reduction, self._name_of(dtype)
        values = _values(x, weight, target, bias, class_weight)
        return apply(Forward(self.__name__, *options), values)

    def backward(
        self,
        dloss: Any,
        x: Any,
        weight: Any,
        target: Any,
        *,
        bias: Any = None,
        class_weight: Any = None,
        ignore_index: int = -100,
        label_smoothing: float = 0.0,
        scale: float = 1.0,
        softcap: float | None = None,
        reduction: Reduction = "mean",
        dtype: DTypeLike | None = None,
        need: Iterable[str] = ("x", "weight", "bias"),
        **unknown: NoReturn,
    ) -> LinearCrossEntropyGradients:
        """The gradients, as a named tuple. Each has its argument's shape and type.

        dloss  It broadcasts to the shape of the loss.
        need   The gradients to compute. The others are None.
        """
        if unknown:
            self._refuse(self.backward, unknown)
        options = ignore_index, label_smoothing, scale, softcap, reduction, self._name_of(dtype)
        values = _values(x, weight, target, bias, class_weight)
        op = Backward(f"{self.__name__}.backward", *options)
        return named_gradients(
            LinearCrossEntropyGradients, op, {**values, "dloss": dloss}, need, None
        )

    def value_and_grad(
        self,
        x: Any,
        weight: Any,
        target: Any,
        *,
        bias: Any = None,
        class_weight: Any = None,
        ignore_index: int = -100,
        label_smoothing: float = 0.0,
        scale: float = 1.0,
        softcap: float | None = None,
        reduction: Reduction = "mean",
        dtype: DTypeLike | None = None,
        need: Iterable[str] = ("x", "weight", "bias"),
        **unknown: NoReturn,
    ) -> tuple[Loss, LinearCrossEntropyGradients]:
        """The loss and the gradients of its sum, for which the logits are computed once."""
        if unknown:
            self._refuse(self.value_and_grad, unknown)
        options = ignore_index, label_smoothing, scale, softcap, reduction, self._name_of(dtype)
        values = _values(x, weight, target, bias, class_weight)
        op = Forward(f"{self.__name__}.value_and_grad", *options)
        op.need = needed(op.function, need, LinearCrossEntropyGradients._fields, values)
        found = call(op, values, {})
        return found[OUT], LinearCrossEntropyGradients(*map(found.get, ("x", "weight", "bias")))

    def _name_of(self, dtype: object) -> str | None:
        return None if dtype is None else float_type_name(self.__name__, dtype)


def _values(x: Any, weight: Any, target: Any, bias: Any, class_weight: Any) -> dict[str, Any]:
    return {
        "x": x,
        "weight": weight,
        "target": target,
        **given(bias=bias, class_weight=class_weight),
    }


linear_cross_entropy = LinearCrossEntropy(
    "linear_cross_entropy",
    example="""
    >>> x, weight, labels = np.array([[1.0], [2.0]]), np.array([[0.0], [1.0]]), np.array([0, 1])
    >>> nl.linear_cross_entropy(x, weight, labels, reduction="none")
    array([1.31326169, 0.12692801])
    >>> nl.linear_cross_entropy.backward([0, 3], x, weight, labels, reduction="none").weight
    array([[ 0.71521753],
           [-0.71521753]])
    """,
)
