"""A linear layer, fused with each row's log-probability, entropy, logsumexp and argmax."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, NoReturn

from numpy.typing import DTypeLike

from nonlin._array.types import float_type_name
from nonlin._ops.dispatch import call
from nonlin._ops.gradients import named_gradients
from nonlin._ops.layer import Layer
from nonlin._ops.losses.linear_log_probs_ops import Backward, Forward
from nonlin._ops.losses.output_layer import INCOMING, as_values
from nonlin._ops.op import Values, given
from nonlin._runtime.arguments import choice


class LogProbs(NamedTuple):
    """Each has the target's shape. An ignored row has 0, and ignore_index as its argmax."""

    log_probs: Any
    entropy: Any
    logsumexp: Any
    argmax: Any


class LinearLogProbsGradients(NamedTuple):
    """None for a gradient that was not needed, or for a bias that was not there."""

    x: Any
    weight: Any
    bias: Any


class LinearLogProbs(Layer):
    """Each row's log-probability, entropy, logsumexp and argmax, of logits that never exist whole.

    The logits are z = scale * (x @ weight.T + bias).
    """

    def __call__(
        self,
        x: Any,
        weight: Any,
        target: Any,
        *,
        bias: Any = None,
        ignore_index: int = -100,
        scale: float = 1.0,
        softcap: float | None = None,
        dtype: DTypeLike | None = None,
        **unknown: NoReturn,
    ) -> LogProbs:
        """Returns a named tuple of log_softmax(z) at the target, the entropy of softmax(z),
        logsumexp(z), and the first index of z's maximum. The first three are differentiable.

        x             An array or a tensor of shape (..., H).
        weight        Of shape (V, H), for V classes.
        target        Integer labels, of shape (...).
        bias          Of shape (V,).
        ignore_index  A label whose rows give 0, this as their argmax, and no gradient.
        scale         What multiplies the logits, such as 1 / temperature.
        softcap       With this, the scaled logits z become softcap * tanh(z / softcap).
        dtype         Of the first three results. By default it is the promoted type of x, weight
                      and bias, or float32 if that has 16 bits.
        """
        if unknown:
            self._refuse(self.__call__, unknown)
        op = Forward(self.__name__, ignore_index, scale, softcap, self._name_of(dtype))
        return LogProbs(**call(op, _values(x, weight, target, bias), {}))

    def backward(
        self,
        dy: Mapping[str, Any],
        x: Any,
        weight: Any,
        target: Any,
        *,
        bias: Any = None,
        ignore_index: int = -100,
        scale: float = 1.0,
        softcap: float | None = None,
        dtype: DTypeLike | None = None,
        need: Iterable[str] = ("x", "weight", "bias"),
        **unknown: NoReturn,
    ) -> LinearLogProbsGradients:
        """The gradients, as a named tuple. Each has its argument's shape and type.

        dy    A dict with the gradient of any of "log_probs", "entropy" and "logsumexp". Each
              broadcasts to the shape of the target.
        need  The gradients to compute. The others are None.
        """
        if unknown:
            self._refuse(self.backward, unknown)
        function = f"{self.__name__}.backward"
        op = Backward(function, ignore_index, scale, softcap, self._name_of(dtype))
        values = _values(x, weight, target, bias) | as_values(_checked(function, dy))
        return named_gradients(LinearLogProbsGradients, op, values, need, None)

    def _name_of(self, dtype: object) -> str | None:
        return None if dtype is None else float_type_name(self.__name__, dtype)


def _values(x: Any, weight: Any, target: Any, bias: Any) -> dict[str, Any]:
    return {"x": x, "weight": weight, "target": target, **given(bias=bias)}


def _checked(function: str, dy: object) -> Values:
    """The gradients that are not None."""
    expected = f"expected a dict with a gradient for any of {', '.join(map(repr, INCOMING))}"
    if not isinstance(dy, Mapping):
        raise TypeError(f"{function}: dy is a {type(dy).__name__}; {expected}")
    for name in dy:
        choice(function, "a key of dy", name, tuple(INCOMING))
    if not (incoming := given(**dy)):
        raise ValueError(f"{function}: dy holds no gradient; {expected}")
    return incoming


linear_log_probs = LinearLogProbs(
    "linear_log_probs",
    example="""
    >>> x, weight, labels = np.array([[1.0], [2.0]]), np.array([[0.0], [1.0]]), np.array([0, 1])
    >>> rows = nl.linear_log_probs(x, weight, labels)
    >>> rows.log_probs, rows.argmax
    (array([-1.31326169, -0.12692801]), array([1, 1]))
    >>> nl.linear_log_probs.backward({"log_probs": [0, 3]}, x, weight, labels).weight
    array([[-0.71521753],
           [ 0.71521753]])
    """,
)
