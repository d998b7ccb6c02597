"""Memory that shows any access outside it.

A block lies at one end of a region, whose neighbours cannot be read, and has guard bytes around it.
"""

import ctypes
import mmap
import random
from collections import defaultdict

from nonlin import _core
from numpy._core.multiarray import get_handler_name

#: Scratch starts on a cache line. A small result is only as aligned as malloc makes it.
_LINE, _MALLOC_ALIGNMENT = 64, 16
_UNREADABLE, _GUARD_BYTES = 1 << 20, 1024
#: In every float type, so that an element that is never written is wrong.
_NAN = 0xFF
_SIDES = "start", "end", "end"

_libc = ctypes.CDLL(None)
_libc.mmap.restype = ctypes.c_size_t


def _new_region(size):
    """Its address."""
    flags, whole = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, ctypes.c_size_t(size + 2 * _UNREADABLE)
    address = _libc.mmap(None, whole, 0, flags, -1, ctypes.c_long(0)) + _UNREADABLE
    access = mmap.PROT_READ | mmap.PROT_WRITE
    assert _libc.mprotect(ctypes.c_void_p(address), ctypes.c_size_t(size), access) == 0
    return address


class Memory:
    """It keeps its regions, since new ones would cost most of the time."""

    def __init__(self):
        self.random = random.Random()
        self.regions = defaultdict(list)
        #: By address, the blocks that the library holds.
        self.lent = {}
        #: The sizes of those that came back with their guard bytes changed.
        self.overrun = []

    def serve_the_host(self):
        """From now on, every result and all scratch come from here. There is no way back."""
        self._callbacks = (
            ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t)(self.lend),
            ctypes.CFUNCTYPE(None, ctypes.c_void_p)(self.take_back),
        )
        _core.replace_allocator(*(ctypes.cast(f, ctypes.c_void_p).value for f in self._callbacks))

    def lend(self, size):
        is_result = get_handler_name() == "nonlin"
        alignment = _MALLOC_ALIGNMENT if is_result else _LINE
        side = self.random.choice(_SIDES)
        gap = self.random.randrange(0, _LINE, alignment)
        gap += -size % alignment if side == "end" else 0
        block = Block(self, size, side, gap, fill=_NAN)
        self.lent[block.address] = block
        return block.address

    def take_back(self, address):
        block = self.lent.pop(address)
        if not block.has_its_guards():
            self.overrun.append(block.size)
        block.free()

    def has_lent(self, array):
        address = _core.address_of(array)
        return any(0 <= address - at <= block.size for at, block in self.lent.items())


class Block:
    """`size` bytes that lie `gap` bytes from the "start" or the "end" of a region.

    It uses no NumPy, whose allocator calls it.
    """

    def __init__(self, memory, size, side, gap, fill=None):
        capacity = 1 << (size + 2 * mmap.PAGESIZE).bit_length()
        self._spare = memory.regions[capacity]
        self._region = region = self._spare.pop() if self._spare else _new_region(capacity)
        self.address = region + (gap if side == "start" else capacity - gap - size)
        self.size = size
        self._first = max(self.address - _GUARD_BYTES, region)
        self._end = min(self.address + size + _GUARD_BYTES, region + capacity)
        # Each block has its own, or a copy from one's guard bytes to another's would not show.
        self._guard_byte = memory.random.randrange(1, 256)
        ctypes.memset(self._first, self._guard_byte, self._end - self._first)
        if fill is not None:
            ctypes.memset(self.address, fill, size)

    def with_guards(self):
        return ctypes.string_at(self._first, self._end - self._first)

    def has_its_guards(self):
        last = self.address + self.size
        guards = ctypes.string_at(self._first, self.address - self._first)
        guards += ctypes.string_at(last, self._end - last)
        return guards.count(self._guard_byte) == len(guards)

    def free(self):
        self._spare.append(self._region)


class Placed:
    """A copy of `values` in a block, with guard bytes in its gaps too."""

    def __init__(self, memory, values, layout):
        self._values, item = values, values.itemsize
        strides, size = layout.strides(values.shape, item)
        side = memory.random.choice(_SIDES)
        gap = memory.random.choice([0, memory.random.randrange(0, _LINE, item)])
        gap += layout.kind == "misaligned"
        self.block = Block(memory, size, side, gap)
        dtype = values.dtype
        if layout.kind == "byte_swapped" and dtype.kind != "V":
            dtype = dtype.newbyteorder()
        before = sum(
            (1 - n) * step for n, step in zip(values.shape, strides, strict=True) if step < 0
        )
        address = self.block.address + (before if size else 0)
        self.array = _core.array_at(self.block, address, values.shape, strides, dtype, True)
        self.restore()
        self._bytes = self.block.with_guards()
        self._text = f"{dtype}{list(values.shape)} by {strides}, {gap} bytes from a page's {side}"

    def restore(self):
        self.array[...] = self._values

    def is_untouched(self):
        return self.block.with_guards() == self._bytes

    def __repr__(self):
        return self._text
