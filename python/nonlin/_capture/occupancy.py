"""Which bytes of an arena are in use at which steps."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator

#: The starts and ends of disjoint ranges of bytes, in rising order.
_Ranges = list[int]


class Occupancy:
    """A segment tree over the steps. Its nodes join adjacent ranges, and so hold few."""

    def __init__(self, steps: int) -> None:
        self._leaves = 1 << steps.bit_length()
        #: What lives through all of a node's steps, and what starts at one of them.
        self._throughout: defaultdict[int, _Ranges] = defaultdict(list)
        self._starting: defaultdict[int, _Ranges] = defaultdict(list)

    def take(self, size: int, first: int, last: int) -> int:
        """The lowest offset at which `size` bytes are free from step `first` to `last`."""
        above, inside = list(self._above(first)), list(self._inside(first, last))
        # Another block is in the way if it is alive at `first`, or starts by `last`.
        used = [self._throughout[node] for node in above] + [self._starting[n] for n in inside]
        offset = 0
        for start, end in sorted(p for r in used for p in zip(r[::2], r[1::2], strict=True)):
            if offset + size <= start:
                break
            offset = max(offset, end)
        for node in inside:
            _add(self._throughout[node], offset, offset + size)
        for node in above:
            _add(self._starting[node], offset, offset + size)
        return offset

    def _above(self, step: int) -> Iterator[int]:
        """The nodes that hold this step."""
        return ((self._leaves + step) >> level for level in range(self._leaves.bit_length()))

    def _inside(self, first: int, last: int) -> Iterator[int]:
        """The fewest nodes that hold just these steps."""
        low, high = self._leaves + first, self._leaves + last + 1
        while low < high:
            if low % 2:
                yield low
            if high % 2:
                yield high - 1
            low, high = (low + 1) // 2, high // 2


def _add(ranges: _Ranges, start: int, end: int) -> None:
    low, high = bisect_left(ranges, start), bisect_right(ranges, end)
    ranges[low:high] = [start] * (low % 2 == 0) + [end] * (high % 2 == 0)
