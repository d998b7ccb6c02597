"""Which axes a layer works along, and the order in which a backend is given them."""

import operator
from collections.abc import Iterable, Sequence
from typing import Any, SupportsIndex

from numpy.exceptions import AxisError

Axis = SupportsIndex | Sequence[SupportsIndex] | None


def checked_axis(function: str, axis: Any, rank: int) -> int:
    """From 0 to rank - 1."""
    try:
        if isinstance(axis, bool):
            raise TypeError
        index = operator.index(axis)
    except TypeError:
        raise TypeError(f"{function}: axis is {axis!r}; expected an integer") from None
    if not -rank <= index < rank:
        raise AxisError(index, rank, function)
    return index % rank


def row_axes(function: str, axis: Any, rank: int, *, coerce: bool) -> tuple[int, ...]:
    """The axes that make a row of a softmax. A 0-d array is one row, with no axis to name."""
    if axis is None:
        return tuple(range(rank))
    if not isinstance(axis, (tuple, list)):
        first = checked_axis(function, axis, rank or 1)
        return tuple(range(first, rank)) if coerce or not rank else (first,)
    if coerce:
        raise ValueError(f"{function}: axis is {axis!r} with coerce=True; expected one integer")
    axes = tuple(checked_axis(function, item, rank or 1) for item in axis)
    if len(set(axes)) < len(axes):
        raise ValueError(f"{function}: axis is {axis!r}; expected no axis twice")
    return axes if rank else ()


def outermost_first(strides: tuple[int, ...], axes: Iterable[int]) -> list[int]:
    """These axes in the order in which an array lies in memory, and a result like it will."""
    if 0 in strides:
        return sorted(axes)
    return sorted(axes, key=lambda axis: (-abs(strides[axis]), axis))


def from_the_end(axes: Iterable[int], rank: int) -> tuple[int, ...]:
    """The same axes as negative numbers, which hold whatever axes are put before them."""
    return tuple(axis - rank for axis in axes)
