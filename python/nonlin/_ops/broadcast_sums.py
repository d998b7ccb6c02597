"""The gradient of an argument that was broadcast, without an array of the full shape."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from types import EllipsisType
from typing import Any

from nonlin._array.axes import outermost_first
from nonlin._array.shapes import Shape, without_axes
from nonlin._array.types import FLOAT64, Array, compute_type
from nonlin._core import Kernel, Pass
from nonlin._device.device import Device
from nonlin._ops import rows

Tile = tuple[slice | EllipsisType, ...]

#: The terms of one tile stay in a CPU's cache. A GPU needs more to fill it.
_CPU_TILE, _GPU_TILE = 1 << 18, 1 << 24


def stretched_axes(shape: Shape, full: Shape) -> tuple[int, ...]:
    """Those of `full` that an array of this shape is broadcast along."""
    padded = (1,) * (len(full) - len(shape)) + tuple(shape)
    return tuple(axis for axis, n in enumerate(padded) if n == 1 and full[axis] != 1)


def summed_formula(xp: Any, terms: Any, shape: Shape) -> Any:
    """The same sum, for an op's `formula`."""
    axes = stretched_axes(shape, terms.shape)
    return (xp.sum(terms, axis=axes) if axes else terms).reshape(shape)


def sum_into(
    device: Device, result: Array, like: Array, fill: Callable[[Tile, Array], None]
) -> None:
    """Sums terms of the shape of `like`. fill(tile, array) writes those of one tile."""
    backend, wide = device.own_backend, compute_type(result.dtype)
    axes = stretched_axes(result.shape, like.shape)
    target = without_axes(result[(*[None] * (like.ndim - result.ndim), ...)], axes)
    cuts = _cuts(like, _CPU_TILE if device.name == "cpu" else _GPU_TILE)
    kept = [axis for axis in range(like.ndim) if axis not in axes]
    is_one_tile = all(len(cuts[axis]) == 1 for axis in axes)

    for outer in _tiles(cuts, kept):
        place: Any = (*outer.values(), ...)
        sums = target[place]
        total: Array | None = None
        for inner in _tiles(cuts, axes):
            tile: Any = (*((outer | inner)[axis] for axis in range(like.ndim)), ...)
            terms = device.empty_like(like[tile], wide)
            fill(tile, terms)
            share = sums if is_one_tile else device.empty(sums.shape, wide)
            rows.run(backend, "sum", [1], axes, terms, values=share)
            total = share if total is None else _wide_sum(device, total, share)
        if total is not None and not is_one_tile:
            backend.copy(total, sums)


def _wide_sum(device: Device, a: Array, b: Array) -> Array:
    total = device.empty(a.shape, FLOAT64)
    device.own_backend.elementwise([(Kernel("add", (), Pass.binary), (a, b))], [total])
    return total


def _cuts(like: Array, most: int) -> dict[int, list[slice]]:
    """For each axis. A tile takes all that it can of the innermost ones."""
    cuts = {}
    for axis in reversed(outermost_first(like.strides, range(like.ndim))):
        length = like.shape[axis]
        step = max(min(length, most), 1)
        cuts[axis] = [slice(start, start + step) for start in range(0, length or 1, step)]
        most //= step
    return cuts


def _tiles(cuts: dict[int, list[slice]], axes: Sequence[int]) -> Iterator[dict[int, slice]]:
    for parts in itertools.product(*(cuts[axis] for axis in axes)):
        yield dict(zip(axes, parts, strict=True))
