"""Which axes of a call stay cut between devices: all that the op does not reduce over."""

import math
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp

from nonlin._ops.signature import Axes, Signature


class Shards:
    """One way to cut all of a call's arrays, which follows the first array that cuts an axis."""

    def __init__(self, signature: Signature, mesh: Any, specs: Iterable[tuple[Axes, Any]]) -> None:
        """`specs` has the axes of some of the arrays, each with its PartitionSpec."""
        self._signature, self.mesh = signature, mesh
        self._lengths = signature.lengths()
        #: The mesh's axes for each axis that is cut.
        self._cuts: dict[int, tuple[str, ...]] = {}
        for axes, spec in specs:
            for axis, part in zip(axes, spec, strict=False):
                names = part if isinstance(part, tuple) else () if part is None else (part,)
                count = math.prod(mesh.shape[name] for name in names)
                if (
                    names
                    and axis not in (*signature.reduced, *self._cuts)
                    and self._lengths.get(axis, 1) % count == 0
                    and not any(name in used for used in self._cuts.values() for name in names)
                ):
                    self._cuts[axis] = names

    def of_argument(self, name: str) -> Any:
        """Its sharding. An axis along which it is broadcast stays whole."""
        pairs = zip(self._signature.arguments[name], self._signature.shapes[name], strict=False)
        cuts = (self._cuts.get(a) if n == self._lengths[a] else None for a, n in pairs)
        return jax.NamedSharding(self.mesh, jax.P(*cuts))

    def of_result(self, name: str) -> Any:
        cuts = map(self._cuts.get, self._signature.results[name])
        return jax.NamedSharding(self.mesh, jax.P(*cuts))

    def summed_over(self, name: str) -> tuple[str, ...]:
        """The mesh's axes along which each device has only a share of this result."""
        own = self._signature.results[name]
        return tuple(n for axis, names in self._cuts.items() if axis not in own for n in names)


def resharded(array: Any, sharding: Any) -> Any:
    is_alike = jax.typeof(array).sharding.spec == sharding.spec
    return array if is_alike else jax.reshard(array, sharding)


def repeated(array: Any, shape: tuple[int, ...], batch: Any, axis: int) -> Any:
    """Broadcast along a first axis that is cut as this axis of the sharding `batch` is.

    A later cut would make the gradient gather all its terms.
    """
    if (cut := batch.spec[axis]) is None:
        return jnp.broadcast_to(array, shape)
    own = (None,) * (len(shape) - 1 - array.ndim) + tuple(jax.typeof(array).sharding.spec)
    return jnp.broadcast_to(array, shape, out_sharding=batch.update(spec=jax.P(cut, *own)))
