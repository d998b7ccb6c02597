"""Cross-entropy, fused with its log-softmax."""

from typing import Any

from nonlin._ops.cross_entropy_ops import Backward, Forward, Reduction, ValueAndGrad
from nonlin._ops.dispatch import apply, call
from nonlin._ops.layer import Layer
from nonlin._ops.op import OUT


class CrossEntropy(Layer):
    """The cross-entropy of softmax(logits) along `axis`, with PyTorch's weights and smoothing.

    A `target` without the class axis holds integer labels, and one of the logits' shape holds
    probabilities. The result has the logits' type. See also `backward` and `value_and_grad`.
    """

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
    ) -> Any:
        options = axis, ignore_index, label_smoothing, reduction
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
    ) -> Any:
        """The gradient for the logits. `dloss` broadcasts to the shape of the loss."""
        options = axis, ignore_index, label_smoothing, reduction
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
    ) -> tuple[Any, Any]:
        """The loss, and the gradient of its sum for the logits, in one pass."""
        options = axis, ignore_index, label_smoothing, reduction
        op = ValueAndGrad(f"{self.__name__}.value_and_grad", *options)
        results = call(op, _values(logits, target, weight), {})
        return results[OUT], results["dlogits"]


def _values(logits: Any, target: Any, weight: Any) -> dict[str, Any]:
    return {"logits": logits, "target": target} | ({} if weight is None else {"weight": weight})


cross_entropy = CrossEntropy("cross_entropy")
