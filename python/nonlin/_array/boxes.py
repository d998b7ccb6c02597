"""Cuts a shape into parts of a limited size."""

import math
from collections.abc import Iterator

from nonlin._array.shapes import Shape


def even_slices(length: int, most: int, step: int = 1) -> Iterator[slice]:
    """A short last one would make a slow product. Each starts at a multiple of `step`."""
    steps = -(-length // step)
    count = -(-steps // max(most // step, 1))
    for i in range(count):
        yield slice(steps * i // count * step, min(steps * (i + 1) // count * step, length))


def boxes(shape: Shape, most: int) -> Iterator[tuple[tuple[slice, ...], Shape]]:
    """The index and the shape of each. The last is the largest along every axis."""
    if not shape:
        yield (), ()
    elif inner := math.prod(shape[1:]):
        for cut in even_slices(shape[0], most // inner):
            for index, lengths in boxes(shape[1:], most):
                yield (cut, *index), (cut.stop - cut.start, *lengths)
