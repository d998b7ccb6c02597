"""The bilinear tensor layer."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, NoReturn

from nonlin._ops.activations.activation import Activation, declaration_for
from nonlin._ops.activations.declaration import Declaration
from nonlin._ops.bilinear.bilinear_ops import NAMES, Backward, Forward
from nonlin._ops.dispatch import apply, call
from nonlin._ops.gradients import needed, outs_by_name
from nonlin._ops.layer import Layer


class BilinearGradients(NamedTuple):
    """None for a gradient that was not needed, or for a bias that was not there."""

    x1: Any
    x2: Any
    weight: Any
    bias: Any


class Bilinear(Layer):
    """y[..., k] = activation(x1[..., :] @ weight[k] @ x2[..., :] + bias[k])."""

    def __call__(
        self,
        x1: Any,
        x2: Any,
        weight: Any,
        bias: Any = None,
        *,
        activation: Activation | str | None = None,
        out: Any = None,
        **unknown: NoReturn,
    ) -> Any:
        """Returns an array of shape (..., K), in the arguments' kind and promoted float type.

        x1, x2      Arrays or tensors of shapes (..., M) and (..., N), with equal leading axes.
        weight      Of shape (K, M, N).
        bias        Of shape (K,).
        activation  An activation, or its name.
        out         An array of the result's shape and type, which is filled and returned.
        """
        if unknown:
            self._refuse(self.__call__, unknown)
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
        **unknown: NoReturn,
    ) -> BilinearGradients:
        """The gradients, as a named tuple of x1, x2, weight and bias. It needs those arguments.

        y     The result. It spares computing that again, where the activation saves "y".
        need  The gradients to compute. The others are None.
        into  Arrays by a gradient's name, to which that gradient is added in place.
        """
        if unknown:
            self._refuse(self.backward, unknown)
        function = f"{self.__name__}.backward"
        chosen = _activation(function, activation)
        values = _layer_values(x1, x2, weight, bias) | {"dy": dy}
        if y is not None and chosen and chosen.saves == "y":
            values["y"] = y
        need = needed(function, need, NAMES, values)
        gradients = call(
            Backward(function, chosen, need), values, outs_by_name(function, "into", into, need)
        )
        return BilinearGradients(*map(gradients.get, NAMES))


def _activation(function: str, activation: object) -> Declaration | None:
    return None if activation is None else declaration_for(function, activation)


def _layer_values(x1: object, x2: object, weight: object, bias: object) -> dict[str, object]:
    return {"x1": x1, "x2": x2, "weight": weight} | ({} if bias is None else {"bias": bias})


bilinear = Bilinear(
    "bilinear",
    example="""
    >>> x1, x2, weight = np.array([1.0, 2.0]), np.array([3.0]), np.ones((1, 2, 1))
    >>> nl.bilinear(x1, x2, weight, activation="relu")
    array([9.])
    >>> nl.bilinear.backward([1.0], x1, x2, weight, activation="relu").x1
    array([3., 3.])
    """,
)
