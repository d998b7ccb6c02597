"""The binary cross-entropy, fused with its sigmoid."""

from typing import Any, NoReturn

from numpy.typing import DTypeLike

from nonlin._array.types import float_type_name
from nonlin._ops.dispatch import apply, call
from nonlin._ops.layer import Layer, Loss
from nonlin._ops.losses.cross_entropy_ops import Reduction
from nonlin._ops.losses.sigmoid_cross_entropy_ops import Backward, Forward, ValueAndGrad
from nonlin._ops.op import OUT, given


class SigmoidCrossEntropy(Layer):
    """The cross-entropy of sigmoid(logits), as PyTorch's binary_cross_entropy_with_logits."""

    def __call__(
        self,
        logits: Any,
        target: Any,
        *,
        weight: Any = None,
        pos_weight: Any = None,
        reduction: Reduction = "mean",
        dtype: DTypeLike | None = None,
        **unknown: NoReturn,
    ) -> Loss:
        """Returns the loss, in the logits' kind of array. For NumPy, one number is a scalar.

        logits      An array or a tensor.
        target      Probabilities or booleans, of the logits' shape.
        weight      Multiplies each element's loss, and broadcasts to the logits.
        pos_weight  Multiplies only the part for a target of 1, and broadcasts likewise.
        reduction   "mean", "sum", or "none" for each element's loss.
        dtype       The loss's float type, by default the logits'. The gradient has theirs.
        """
        if unknown:
            self._refuse(self.__call__, unknown)
        values = {"logits": logits, "target": target, **given(weight=weight, pos_weight=pos_weight)}
        return apply(Forward(self.__name__, reduction, self._name_of(dtype)), values)

    def backward(
        self,
        dloss: Any,
        logits: Any,
        target: Any,
        *,
        weight: Any = None,
        pos_weight: Any = None,
        reduction: Reduction = "mean",
        dtype: DTypeLike | None = None,
        **unknown: NoReturn,
    ) -> Any:
        """The gradient for the logits. It needs the forward's arguments, and not its result.

        `dloss` broadcasts to the shape of the loss.
        """
        if unknown:
            self._refuse(self.backward, unknown)
        values = {"logits": logits, "target": target, **given(weight=weight, pos_weight=pos_weight)}
        op = Backward(f"{self.__name__}.backward", reduction, self._name_of(dtype))
        return apply(op, {"dloss": dloss, **values})

    def value_and_grad(
        self,
        logits: Any,
        target: Any,
        *,
        weight: Any = None,
        pos_weight: Any = None,
        reduction: Reduction = "mean",
        dtype: DTypeLike | None = None,
        **unknown: NoReturn,
    ) -> tuple[Loss, Any]:
        """The loss, and the gradient of its sum for the logits. A sum or a mean takes one pass."""
        if unknown:
            self._refuse(self.value_and_grad, unknown)
        values = {"logits": logits, "target": target, **given(weight=weight, pos_weight=pos_weight)}
        op = ValueAndGrad(f"{self.__name__}.value_and_grad", reduction, self._name_of(dtype))
        results = call(op, values, {})
        return results[OUT], results["dlogits"]

    def _name_of(self, dtype: object) -> str | None:
        return None if dtype is None else float_type_name(self.__name__, dtype)


sigmoid_cross_entropy = SigmoidCrossEntropy(
    "sigmoid_cross_entropy",
    example="""
    >>> nl.sigmoid_cross_entropy([0.0, 2.0], [True, False], reduction="none")
    array([0.69314718, 2.12692801])
    >>> nl.sigmoid_cross_entropy.backward(1.0, [0.0, 0.0], [True, False])
    array([-0.25,  0.25])
    """,
)
