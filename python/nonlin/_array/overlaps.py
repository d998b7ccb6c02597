"""Finds, among many arrays, the few that may share memory with one."""

import itertools
from bisect import bisect_left, insort
from collections.abc import Callable, Iterator
from typing import Generic, NamedTuple, TypeVar

from nonlin._array.layouts import span
from nonlin._array.types import Array

Item = TypeVar("Item")


class _Footprint(NamedTuple):
    """`size` bytes from `start`, of which only the first `width` of each `period` are used."""

    start: int
    size: int
    period: int
    width: int


def _footprint(array: Array) -> _Footprint:
    start, end = span(array)
    if not array.flags.forc:
        axes = zip(array.shape, array.strides, strict=True)
        period, length = max((abs(stride), n) for n, stride in axes if n > 1)
        if (width := end - start - period * (length - 1)) < period:
            return _Footprint(start, end - start, period, width)
    return _Footprint(start, end - start, 0, 0)


class OverlapIndex(Generic[Item]):
    """Items by their arrays' addresses. It tells the rows of a matrix apart, and its columns."""

    def __init__(self, is_live: Callable[[Item], bool]) -> None:
        self._is_live = is_live
        #: Sorted by start, for each period and for powers of two above the size and the width.
        self._groups: dict[tuple[int, int, int], list[tuple[int, int, Item]]] = {}
        self._numbers = itertools.count()
        self._until_sweep = 0

    def add(self, array: Array, item: Item) -> None:
        if self._until_sweep == 0:
            self._sweep()
        self._until_sweep -= 1
        start, size, period, width = _footprint(array)
        key = period, 1 << size.bit_length(), 1 << width.bit_length()
        insort(self._groups.setdefault(key, []), (start, next(self._numbers), item))

    def near(self, array: Array) -> Iterator[Item]:
        """All the live items that overlap it, and perhaps a few more."""
        start, size, period, width = _footprint(array)
        for (their_period, longest, widest), entries in self._groups.items():
            index = bisect_left(entries, (start - longest,))
            while index < len(entries) and entries[index][0] < start + size:
                at, _, item = entries[index]
                phase = (at - start + widest) % period if period == their_period != 0 else 0
                if phase >= widest + width:
                    index = bisect_left(entries, (at + period - phase,), index)
                elif self._is_live(item):
                    yield item
                    index += 1
                else:
                    del entries[index]

    def _sweep(self) -> None:
        live = {k: [e for e in group if self._is_live(e[2])] for k, group in self._groups.items()}
        self._groups = {key: entries for key, entries in live.items() if entries}
        self._until_sweep = 64 + sum(map(len, live.values()))
