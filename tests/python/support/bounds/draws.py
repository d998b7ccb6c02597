"""The lengths of the sweep, and the shapes, types, layouts and numbers that a case draws."""

import math
import random
import zlib
from dataclasses import dataclass

import numpy as np
from accuracy import FLOAT_TYPES

#: Past a vector of four registers of 64 bytes.
SHORT = range(71)
#: Every tile, block and piece has one of these lengths.
EDGES = sorted([*(1 << k for k in range(7, 17)), *(3 << k for k in range(5, 13))])
#: A last block that is shorter than the way to an aligned address. Whether a fault there shows
#: depends on the options, the type and the address, so each comes several times.
SHORT_TAILS = [(1 << k) + d for k in (10, 12, 14, 16) for d in (1, 1, 1, 1, 1, 2, 3, 5)]
#: With so many float64 elements, the result is written past the caches.
STREAMED = (1 << 21) + 1
#: For the other axes.
_COUNTS = sorted(
    {*range(10), *((1 << k) + d for k in range(4, 11) for d in (-1, 0, 1)), 12, 23, 100}
)
#: Odd multiples of 1/32 are exact in every type, and miss the kinks of the activations.
GRID = np.arange(-255, 256, 2) / 32


def lengths(seed, streams):
    """Each with whether it is that of plain rows. Otherwise it is any axis of any layout."""
    rng = random.Random(seed)
    around = [edge + d for edge in EDGES for d in (-1, 0, 1, rng.randrange(2, 64))]
    both = [*SHORT, *around, 2 * EDGES[-1] + 1]
    plain = both + SHORT_TAILS + [STREAMED] * streams
    return [(n, True) for n in plain] + [(n, False) for n in both]


@dataclass
class Layout:
    kind: str
    #: Sorts the axes from the innermost to the outermost.
    depths: list

    def strides(self, shape, item):
        """And the bytes from the first element to the end of the last."""
        strides, step, size = [0] * len(shape), item * (1 + (self.kind == "spread")), item
        for axis in sorted(range(len(shape)), key=self.depths[-len(shape) :].__getitem__):
            strides[axis] = -step if self.kind == "reversed" else step
            size += step * (shape[axis] - 1)
            step *= max(shape[axis], 1)
            step += {"padded": 3 * item, "padded_to_packs": -step % 16 + 16}.get(self.kind, 0)
        return strides, size if all(shape) else 0


class Draw:
    """All that is random in one case."""

    def __init__(self, seed, length, is_plain, on_gpu):
        self.length, self.is_plain = length, is_plain
        self.random = random.Random(seed)
        self._numpy = np.random.default_rng(zlib.crc32(seed.encode()))
        self._kinds = ["packed"] * 4 + ["padded", "padded_to_packs", "spread", "reversed"]
        self._kinds += [] if on_gpu else ["misaligned", "byte_swapped"]
        self._layout = Layout("packed", [3, 2, 1, 0]) if is_plain else self._any_layout()
        self._is_mixed = not is_plain and self.chance(0.2)
        self.dtype = self.pick(np.float32, np.float64, *FLOAT_TYPES, np.float32)
        if length == STREAMED:
            self.dtype = np.float64
        self.threads = self.pick(1, 2, 3, 5)
        #: Enough for several tiles and threads, in some cases.
        self._elements = max(self.pick(*[600] * 3, 6000, 6000, 70_000), length * self.pick(2, 3))

    def chance(self, probability):
        return self.random.random() < probability

    def pick(self, *choices):
        return self.random.choice(choices)

    def options(self, **choices):
        """About half of them, each with one of its values, or with what its function returns."""
        return {
            name: values() if callable(values) else self.pick(*values)
            for name, values in choices.items()
            if self.chance(0.5)
        }

    def layout(self):
        """Most arrays of a case share one, which the quickest loops need."""
        return self._layout if self.is_plain or self.chance(0.8) else self._any_layout()

    def _any_layout(self):
        depths = self.random.sample(range(4), 4) if self.chance(0.4) else [3, 2, 1, 0]
        return Layout(self.pick(*self._kinds), depths)

    def shape(self, rank=None, room=1):
        """With this case's length in it, and `room` times the usual number of elements."""
        if self.length == STREAMED:
            return (1, STREAMED) if self.chance(0.5) else (33, STREAMED // 33 + 1)
        shape = [self.length]
        for _ in range((rank or self.pick(1, 2, 2, 2, 3)) - 1):
            most = room * self._elements // math.prod(n or 1 for n in shape)
            counts = [count for count in _COUNTS[self.chance(0.9) :] if count <= most]
            shape.insert(0, self.pick(*counts[-4:] if self.chance(0.4) else counts))
        return tuple(shape if self.is_plain else self.random.sample(shape, len(shape)))

    def axis(self, shape):
        return len(shape) - 1 if self.is_plain else self.random.randrange(len(shape))

    def axes(self, shape):
        if self.is_plain or self.chance(0.8):
            return (self.axis(shape),)
        count = self.random.randint(1, len(shape))
        return tuple(sorted(self.random.sample(range(len(shape)), count)))

    def broadcast(self, shape):
        """A shape that broadcasts to this one."""
        if self.chance(0.6) or self.length == STREAMED:
            return shape
        return tuple(self.pick(1, n) for n in shape)[self.random.randint(0, len(shape)) :]

    def float_type(self):
        return self.pick(*FLOAT_TYPES) if self._is_mixed else self.dtype

    def indices(self, shape, count):
        return self._numpy.integers(count, size=shape, dtype=np.int32)

    def numbers(self, shape, low=-4, high=4, scale=1):
        table = (GRID[(low < GRID) & (high > GRID)] * scale).astype(self.float_type())
        return np.asarray(table.take(self.indices(shape, len(table))))

    def mask(self, shape):
        return np.asarray(self.indices(self.broadcast(shape), 4) > 0)

    def labels(self, shape, classes, ignored):
        """Often the first or the last class."""
        labels = np.clip(self.indices(shape, 2 * classes + 1) - classes // 2, 0, classes - 1)
        labels = np.where((self.indices(shape, 5) == 0) | (classes == 0), ignored, labels)
        return labels.astype(self.pick(np.int64, np.int32))
