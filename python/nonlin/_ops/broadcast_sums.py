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

    # The first tile is the largest.
    first: Any = (*(cuts[axis][0] for axis in range(like.ndim)), ...)
    all_terms = device.empty_like(like[first], wide)
    if not is_one_tile:
        shape = [all_terms.shape[axis] for axis in kept]
        shares, totals = device.empty(shape, wide), device.empty(shape, FLOAT64)

    for outer in _tiles(cuts, kept):
        place: Any = (*outer.values(), ...)
        sums = target[place]
        for number, inner in enumerate(_tiles(cuts, axes)):
            tile: Any = (*((outer | inner)[axis] for axis in range(like.ndim)), ...)
            terms = _corner(all_terms, like[tile].shape)
            fill(tile, terms)
            share = sums if is_one_tile else _corner(shares, sums.shape)
            rows.run(backend, "sum", [1], axes, terms, values=share)
            if is_one_tile:
                continue
            total = _corner(totals, sums.shape)
            if number:
                backend.elementwise([(Kernel("add", (), Pass.binary), (total, share))], [total])
            else:
                backend.copy(share, total)
        if not is_one_tile:
            backend.copy(total, sums)


def _corner(array: Array, shape: Shape) -> Array:
    place: Any = (*map(slice, shape), ...)
    return array[place]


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
