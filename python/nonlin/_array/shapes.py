"""Rules about shapes."""

import math
import operator
import sys
from collections.abc import Collection, Iterable, Mapping
from itertools import zip_longest
from typing import Any

from nonlin._array.layouts import broadcast_view
from nonlin._array.types import Array

Shape = tuple[int, ...]
PartialShape = tuple[int | None, ...] | None


def check_broadcast(
    function: str, name: str, shape: Shape, target_name: str, target: Shape
) -> None:
    if not broadcasts_to(shape, target):
        raise ValueError(
            f"{function}: {name} has shape {shape}; expected one that broadcasts to the shape of "
            f"{target_name}, {target}"
        )


def broadcast_like(
    function: str, name: str, array: Array, target_name: str, target: Shape
) -> Array:
    if array.shape == target:
        return array
    check_broadcast(function, name, array.shape, target_name, target)
    return broadcast_view(array, target)


def spread(array: Array, axes: Collection[int], shape: Shape) -> Array:
    """An array that has only these axes of a shape, broadcast along the others."""
    index = (slice(None) if axis in axes else None for axis in range(len(shape)))
    return broadcast_view(array[(*index, ...)], shape)


def without_axes(array: Array, axes: Collection[int]) -> Array:
    """The view at index 0 of these axes."""
    return array[(*(0 if axis in axes else slice(None) for axis in range(array.ndim)), ...)]


def broadcast_shape(*shapes: Shape) -> Shape:
    """The one that these broadcast to, if they do. NumPy's own takes only 32 axes."""
    columns = zip_longest(*map(reversed, shapes), fillvalue=1)
    return tuple(next((n for n in lengths if n != 1), 1) for lengths in columns)[::-1]


def broadcasts_to(shape: Shape, target: Shape) -> bool:
    aligned = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(length in (1, wanted) for length, wanted in aligned)


def broadcast_together(function: str, arrays: Mapping[str, Array]) -> Array:
    """An array of the shape that all of these broadcast to."""
    shape = broadcast_shape(*(array.shape for array in arrays.values()))
    try:
        views = [broadcast_view(array, shape) for array in arrays.values()]
    except ValueError:
        limit = ", to fewer than 2^63 elements" * (math.prod(shape) > sys.maxsize)
        shapes = " and ".join(f"{name} has shape {array.shape}" for name, array in arrays.items())
        raise ValueError(
            f"{function}: {shapes}; expected them to broadcast together{limit}"
        ) from None
    return views[0]


def reshaped(shape: Shape, asked: tuple[Any, ...], *, zero_keeps: bool) -> Shape:
    """The lengths that a call to reshape means, given one by one or as a sequence."""
    try:
        is_sequence = len(asked) == 1 and isinstance(asked[0], Iterable)
        given = tuple(map(operator.index, asked[0] if is_sequence else asked))
    except TypeError:
        raise TypeError(f"reshape: shape is {asked!r}; expected integers") from None
    problem = f"reshape: shape is {given}, for a tensor of shape {shape}; expected"
    if min(given, default=0) < -1 or given.count(-1) > 1:
        raise ValueError(f"{problem} no negative length but one -1")
    if zero_keeps and 0 in given[len(shape) :]:
        raise ValueError(f"{problem} a 0 only where there is a dimension to keep")
    lengths = [shape[i] if length == 0 and zero_keeps else length for i, length in enumerate(given)]
    size, known = math.prod(shape), math.prod(length for length in lengths if length != -1)
    if -1 in lengths and known == 0:
        raise ValueError(f"{problem} no -1 beside a length of 0")
    result = tuple(size // known if length == -1 else length for length in lengths)
    if math.prod(result) != size:
        raise ValueError(f"{problem} one of {size} elements")
    return result


def partial_shape(function: str, name: str, shape: Iterable[int | None] | None) -> PartialShape:
    if shape is None:
        return None
    try:
        lengths = tuple(None if length is None else operator.index(length) for length in shape)
    except TypeError:
        raise TypeError(
            f"{function}: {name} is {shape!r}; expected None or a sequence of integers and None"
        ) from None
    if any(length is not None and length < 0 for length in lengths):
        raise ValueError(f"{function}: {name} is {lengths}; expected no negative dimension")
    return lengths


def merge_shapes(function: str, of_input: PartialShape, of_output: PartialShape) -> PartialShape:
    """All that is known of a shape that the input and the output share."""
    if of_input is None or of_output is None:
        return of_output if of_input is None else of_input
    pairs = list(zip(of_input, of_output, strict=False))
    if len(of_input) != len(of_output) or any(None not in (a, b) and a != b for a, b in pairs):
        raise ValueError(
            f"{function}: input_shape is {of_input} and output_shape is {of_output}; "
            "expected them to agree"
        )
    return tuple(b if a is None else a for a, b in pairs)
