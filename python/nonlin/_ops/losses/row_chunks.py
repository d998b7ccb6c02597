"""The rows of a loss, a limited number at a time, out of arrays of any layout."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from nonlin._array.boxes import boxes, even_slices
from nonlin._array.shapes import Shape
from nonlin._array.types import Array
from nonlin._device.device import Device

#: So many labels are searched at once, which keeps the lists of their places short.
_SEARCHED = 1 << 16


class Chunk:
    """A box of rows. The arrays' first axes count the rows, and a buffer has one axis for them."""

    def __init__(self, device: Device, index: tuple[Any, ...], count: int) -> None:
        self._device, self._index, self.count = device, index, count

    def take(self, array: Array, buffer: Array) -> Array:
        """The start of the buffer, filled with these rows."""
        source, packed = array[self._index], buffer[: self.count, ...]
        self._device.own_backend.copy(source, packed.reshape(source.shape))
        return packed

    def put(self, packed: Array, array: Array) -> None:
        target = array[self._index]
        self._device.own_backend.copy(packed.reshape(target.shape), target)

    def members(self) -> Iterator[tuple[int, slice]]:
        """Each index of the first axis that it has, with the part of a buffer for those rows."""
        cut = self._index[0]
        each = self.count // (cut.stop - cut.start)
        return enumerate((slice(i, i + each) for i in range(0, self.count, each)), cut.start)


class _Picked(Chunk):
    """Single rows, by NumPy's lists of indices."""

    def put(self, packed: Array, array: Any) -> None:
        array[self._index] = self._device.copy(packed, array.dtype)

    def members(self) -> Iterator[tuple[int, slice]]:
        members, starts = np.unique(self._index[0], return_index=True)
        parts = itertools.starmap(slice, itertools.pairwise([*starts.tolist(), self.count]))
        return zip(members.tolist(), parts, strict=True)


def all_rows(device: Device, shape: Shape, most: int) -> Iterator[Chunk]:
    for index, lengths in boxes(shape, most):
        yield Chunk(device, (*index, ...), math.prod(lengths))


def largest_count(shape: Shape, most: int) -> int:
    """Of the chunks of `all_rows`."""
    return max((math.prod(lengths) for _, lengths in boxes(shape, most)), default=1)


def scored_rows(device: Device, labels: Any, ignore_index: int, most: int) -> Iterator[Chunk]:
    """For labels that the host can read."""
    for index, _ in boxes(labels.shape, _SEARCHED):
        found = np.nonzero(labels[index] != ignore_index)
        for part in even_slices(len(found[0]), most):
            places = [along[part] + cut.start for along, cut in zip(found, index, strict=True)]
            yield _Picked(device, tuple(places), part.stop - part.start)
