"""A linear map that is given by its transpose.

JAX derives a gradient by transposing the map of the tangents. For that to give our own backward,
the map is a primitive whose transpose is the backward. In forward mode it is differentiated back.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive, unmapped_aval
from jax.interpreters import ad, batching, mlir

from nonlin._interop.jax.shards import repeated

#: From the constants and the results' cotangents to the tangents' cotangents, all as lists.
#: That of a result which is not used may be None.
Transposed = Callable[[Sequence[Any], Sequence[Any]], list[Any]]
#: JAX's type of each result.
Types = tuple[Any, ...]

_LINEAR = Primitive("nonlin_tangents")
_LINEAR.multiple_results = True


def transpose_of(
    function: Callable[[Any, Any], Any], constants: Any, tangents: Any, like: Any
) -> Any:
    """The transpose of function(constants, a tree like `like`), applied to `tangents`."""
    (fixed, fixed_tree), (results, result_tree) = map(jax.tree.flatten, (constants, like))

    def transposed(fixed: Sequence[Any], incoming: Sequence[Any]) -> list[Any]:
        found = function(fixed_tree.unflatten(fixed), result_tree.unflatten(incoming))
        return list(jax.tree.leaves(found))

    types = tuple(map(jax.typeof, results))
    found = _LINEAR.bind(
        *fixed, *jax.tree.leaves(tangents), transposed=transposed, count=len(fixed), types=types
    )
    return result_tree.unflatten(found)


def _apply(*arrays: Any, transposed: Transposed, count: int, types: Types) -> list[Any]:
    zeros = list(map(ad.zeros_like_aval, types))
    _, backward = jax.vjp(lambda incoming: transposed(arrays[:count], incoming), zeros)
    return list(backward(list(arrays[count:]))[0])


def _transpose(
    incoming: Sequence[Any], *arrays: Any, transposed: Transposed, count: int, types: Types
) -> list[Any]:
    found = transposed(arrays[:count], [None if type(dy) is ad.Zero else dy for dy in incoming])
    pairs = zip(arrays[count:], found, strict=True)
    return [None] * count + [dx if ad.is_undefined_primal(x) else None for x, dx in pairs]


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> Any:
    given = tuple(map(ad.instantiate_zeros, tangents))
    return jax.jvp(lambda *arrays: _apply(*arrays, **params), tuple(primals), given)


def _batch(
    arrays: Sequence[Any],
    axes: Sequence[int | None],
    *,
    transposed: Transposed,
    count: int,
    types: Types,
) -> Any:
    batch, first = next(
        (jax.typeof(x), a) for x, a in zip(arrays, axes, strict=True) if a is not None
    )
    size, cut = batch.shape[first], batch.sharding.spec[first]
    # Each call has a cotangent of its own for a tangent that they share.
    tangents = [
        repeated(t, (size, *t.shape), batch.sharding, first)
        if axis is None
        else jnp.moveaxis(t, axis, 0)
        for t, axis in zip(arrays[count:], axes[count:], strict=True)
    ]
    mapped = jax.vmap(transposed, (list(axes[:count]), 0), axis_size=size)
    found = _LINEAR.bind(
        *arrays[:count],
        *tangents,
        transposed=lambda fixed, incoming: mapped(list(fixed), list(incoming)),
        count=count,
        types=tuple(unmapped_aval(size, 0, each, cut) for each in types),
    )
    return found, [0] * len(found)


_LINEAR.def_impl(_apply)
_LINEAR.def_abstract_eval(lambda *_, types, **__: types)
mlir.register_lowering(_LINEAR, mlir.lower_fun(_apply, multiple_results=True))
ad.primitive_transposes[_LINEAR] = _transpose
ad.primitive_jvps[_LINEAR] = _jvp
batching.primitive_batchers[_LINEAR] = _batch
