"""Cross-entropy, fused with its log-softmax."""

from typing import Any, NoReturn

from numpy.typing import DTypeLike

from nonlin._array.types import float_type_name
from nonlin._ops.dispatch import apply, call
from nonlin._ops.layer import Layer, Loss
from nonlin._ops.losses.cross_entropy_ops import Backward, Forward, Reduction, ValueAndGrad
from nonlin._ops.op import OUT


class CrossEntropy(Layer):
    """The cross-entropy of softmax(logits) along `axis`, with PyTorch's weights and smoothing."""

    def __call__(
        self,
        logits: Any,
        target: Any,
        *,
        axis: int = -1,
        weight: Any = None,
        ignore_index: int = -100,
        label_smoothing: float = 0.0,
        reduction: Reduction = "mean",
        dtype: DTypeLike | None = None,
        **unknown: NoReturn,
    ) -> Loss:
        """Returns the loss, in the logits' kind of array. For NumPy, one number is a scalar.

        logits           An array or a tensor, with the classes along `axis`.
        target           Integer labels without the class axis, or probabilities with it.
        axis             The class axis.
        weight           A weight for each class.
        ignore_index     A label whose rows add nothing to the loss, and have no gradient.
        label_smoothing  The share of the target that is spread over all classes, from 0 to 1.
        reduction        "mean", "sum", or "none" for each row's loss.
        dtype            The loss's float type, by default the logits'. The gradient has theirs.
        """
        if unknown:
            self._refuse(self.__call__, unknown)
        options = axis, ignore_index, label_smoothing, reduction, self._name_of(dtype)
        return apply(Forward(self.__name__, *options), _values(logits, target, weight))

    def backward(
        self,
        dloss: Any,
        logits: Any,
        target: Any,
        *,
        axis: int = -1,
        weight: Any = None,
        ignore_index: int = -100,
        label_smoothing: float = 0.0,
        reduction: Reduction = "mean",
        dtype: DTypeLike | None = None,
        **unknown: NoReturn,
    ) -> Any:
        """The gradient for the logits. It needs the forward's arguments, and not its result.

        `dloss` broadcasts to the shape of the loss.
        """
        if unknown:
            self._refuse(self.backward, unknown)
        options = axis, ignore_index, label_smoothing, reduction, self._name_of(dtype)
        op = Backward(f"{self.__name__}.backward", *options)
        return apply(op, {"dloss": dloss, **_values(logits, target, weight)})

    def value_and_grad(
        self,
        logits: Any,
        target: Any,
        *,
        axis: int = -1,
        weight: Any = None,
        ignore_index: int = -100,
        label_smoothing: float = 0.0,
        reduction: Reduction = "mean",
        dtype: DTypeLike | None = None,
        **unknown: NoReturn,
    ) -> tuple[Loss, Any]:
        """The loss, and the gradient of its sum for the logits, in one pass."""
        if unknown:
            self._refuse(self.value_and_grad, unknown)
        options = axis, ignore_index, label_smoothing, reduction, self._name_of(dtype)
        op = ValueAndGrad(f"{self.__name__}.value_and_grad", *options)
        results = call(op, _values(logits, target, weight), {})
        return results[OUT], results["dlogits"]

    def _name_of(self, dtype: object) -> str | None:
        return None if dtype is None else float_type_name(self.__name__, dtype)


def _values(logits: Any, target: Any, weight: Any) -> dict[str, Any]:
    return {"logits": logits, "target": target} | ({} if weight is None else {"weight": weight})


cross_entropy = CrossEntropy(
    "cross_entropy",
    example="""
    >>> logits, labels = np.log([[1.0, 3.0], [1.0, 1.0]]), np.array([1, 0])
    >>> nl.cross_entropy(logits, labels, reduction="none")
    array([0.28768207, 0.69314718])
    >>> nl.cross_entropy.backward(1.0, logits, labels)
    array([[ 0.125, -0.125],
           [-0.25 ,  0.25 ]])
    """,
)
