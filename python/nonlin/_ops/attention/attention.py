"""attention."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, NoReturn

from nonlin._ops.attention.attention_ops import Backward, Forward
from nonlin._ops.dispatch import apply
from nonlin._ops.gradients import named_gradients
from nonlin._ops.layer import Layer
from nonlin._ops.op import given


class AttentionGradients(NamedTuple):
    """None for a gradient that was not needed, or for an argument that was not there."""

    q: Any
    k: Any
    v: Any
    bias: Any


class Attention(Layer):
    """softmax(scale * q @ k.T + bias) @ v for each head, without an array of all the scores."""

    def __call__(
        self,
        q: Any,
        k: Any,
        v: Any,
        *,
        scale: float | None = None,
        causal: bool = False,
        where: Any = None,
        bias: Any = None,
        softcap: float | None = None,
        dropout: float = 0.0,
        keep: Any = None,
        out: Any = None,
        **unknown: NoReturn,
    ) -> Any:
        """Returns an array of the shape (..., H, L, F). A query that sees no key gives zeros.

        q        The queries, (..., H, L, E). Leading axes broadcast, and 2 axes are one head.
        k        The keys, (..., G, S, E). Each run of H / G heads of q shares one of its heads.
        v        The values, (..., G, S, F).
        scale    What multiplies the products. By default it is 1 / sqrt(E).
        causal   Query i sees only the keys j <= i + S - L, and so the last sees them all.
        where    Booleans that broadcast to (..., H, L, S). A query sees a key where it is true.
        bias     Broadcasts likewise, and is added to the scores. -inf hides a key.
        softcap  Above 0. A score z becomes softcap * tanh(z / softcap), before the bias.
        dropout  From 0 to 1. A probability is multiplied by keep / (1 - dropout).
        keep     Booleans that broadcast like `where`, which the caller draws for the dropout.
        out      An array of the result's shape and type, which is filled and returned.
        """
        if unknown:
            self._refuse(self.__call__, unknown)
        values = {"q": q, "k": k, "v": v, **given(bias=bias, where=where, keep=keep)}
        return apply(Forward(self.__name__, scale, causal, softcap, dropout), values, out)

    def backward(
        self,
        dy: Any,
        q: Any,
        k: Any,
        v: Any,
        *,
        scale: float | None = None,
        causal: bool = False,
        where: Any = None,
        bias: Any = None,
        softcap: float | None = None,
        dropout: float = 0.0,
        keep: Any = None,
        need: Iterable[str] = ("q", "k", "v", "bias"),
        out: Mapping[str, Any] | None = None,
        **unknown: NoReturn,
    ) -> AttentionGradients:
        """The gradients, as a named tuple. Each has its argument's shape.

        need  The gradients to compute. The others are None.
        out   Arrays by a gradient's name, which are filled and returned.
        """
        if unknown:
            self._refuse(self.backward, unknown)
        values = {"q": q, "k": k, "v": v, **given(bias=bias, where=where, keep=keep), "dy": dy}
        op = Backward(f"{self.__name__}.backward", scale, causal, softcap, dropout)
        return named_gradients(AttentionGradients, op, values, need, out)


attention = Attention(
    "attention",
    example="""
    >>> q, v = np.zeros((3, 4)), np.array([[3.0], [5.0], [10.0]])
    >>> nl.attention(q, q, v, causal=True)
    array([[3.],
           [4.],
           [6.]])
    >>> nl.attention.backward(1.0, q, q, v, where=[True, False, True]).v.T
    array([[1.5, 0. , 1.5]])
    """,
)
