"""The checked arguments of a call to attention."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from nonlin._array.shapes import Shape, broadcast_shape, broadcasts_to, check_broadcast
from nonlin._array.types import Array, DType

MASKS = ("where", "keep")
#: What an autograd saves of `keep`: a byte for eight keys, the first in its lowest bit.
KEEP_BITS = "keep_bits"


class Problem(NamedTuple):
    #: Each in its own shape and type.
    arrays: Mapping[str, Array]
    #: Of the result.
    shape: Shape
    dtype: DType
    #: Query i sees no key after i + diagonal.
    diagonal: int
    scale: float
    #: 0 if there is none.
    softcap: float
    #: What multiplies the probabilities that dropout keeps.
    keep_gain: float


def heads_of(shape: Shape) -> int:
    return shape[-3] if len(shape) > 2 else 1


def result_shape(function: str, arrays: Mapping[str, Array]) -> Shape:
    """Raises unless the arrays fit each other."""
    shapes = {name: arrays[name].shape for name in "qkv"}
    for name, shape in shapes.items():
        if len(shape) < 2:
            raise ValueError(
                f"{function}: {name} has shape {shape}; expected (..., heads, tokens, features), "
                "or (tokens, features) for one head"
            )
    q, k, v = shapes.values()

    def misfit(names: str, expected: str) -> ValueError:
        found = " and ".join(f"{name} has shape {shapes[name]}" for name in names)
        return ValueError(f"{function}: {found}; expected {expected}")

    if q[-1] != k[-1]:
        raise misfit("qk", "as many features in each, along the last axis")
    if k[-2] != v[-2]:
        raise misfit("kv", "as many keys as values, along the axis before the last")
    if heads_of(k) != heads_of(v) and 1 not in (heads_of(k), heads_of(v)):
        raise misfit("kv", "as many heads in each, along the third axis from the end")
    for name in "kv":
        heads, shared = heads_of(q), heads_of(shapes[name])
        if heads % shared if shared else heads:
            raise misfit("q" + name, f"the {heads} heads of q to be a multiple of its {shared}")
    leading = broadcast_shape(q[:-3], k[:-3], v[:-3])
    if not all(broadcasts_to(shape[:-3], leading) for shape in (q, k, v)):
        raise misfit("qkv", "the axes before the heads to broadcast together")

    rows = (*leading, heads_of(q), q[-2])[max(map(len, (q, k, v))) == 2 :]
    for name in ("bias", *MASKS):
        if name in arrays:
            check_broadcast(function, name, arrays[name].shape, "the scores", (*rows, k[-2]))
    return (*rows, v[-1])


def default_scale(features: int) -> float:
    return 1 / math.sqrt(features or 1)


def keep_gain(dropout: float) -> float:
    """A dropout of 1 gives zeros, as PyTorch's does."""
    return 0.0 if dropout == 1 else 1 / (1 - dropout)
