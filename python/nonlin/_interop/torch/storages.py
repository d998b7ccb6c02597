"""New CPU tensors on PyTorch's own memory, which alone can be resized.

PyTorch gives a large block back to the system, and the page faults of the next one cost more than
most activations. So we keep the storages of large results whose size recurs, and reuse those that
nobody holds. Any new size says that the shapes have changed, and that the kept ones are of no use.
"""

import collections
import ctypes
import mmap
import os
import sys
from collections.abc import Sequence

import torch

from nonlin import _core
from nonlin._interop.torch import private
from nonlin._runtime import settings

#: Below this many bytes, malloc reuses memory well enough.
LARGE = 1 << 20

_CPU = torch.device("cpu")
_madvise = ctypes.CDLL(None).madvise
_madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def ask_for_huge_pages(address: int, size: int) -> None:
    if size >= 4 << 20 and hasattr(mmap, "MADV_HUGEPAGE"):
        skew = -address % mmap.PAGESIZE
        _madvise(address + skew, size - skew, mmap.MADV_HUGEPAGE)


class _Block:
    def __init__(self, size: int) -> None:
        try:
            self.storage = torch.UntypedStorage(size, device=_CPU)
        except RuntimeError:
            raise MemoryError(f"a result of {size} bytes could not be allocated") from None
        self.size, self._address = size, self.storage.data_ptr()
        self.handle = private.handle_of(self.storage)
        # A tensor holds the storage in C++, and untyped_storage() hands out our very object.
        self.idle_uses, self._idle_references = (
            private.use_count(self.handle),
            sys.getrefcount(self.storage),
        )
        ask_for_huge_pages(self._address, size)

    def is_free(self) -> bool:
        is_unused = private.use_count(self.handle) == self.idle_uses
        return bool(is_unused and sys.getrefcount(self.storage) == self._idle_references)

    def is_as_new(self) -> bool:
        """Not resized, moved to shared memory or pinned to its size by numpy()."""
        storage = self.storage
        place = storage.data_ptr(), storage.nbytes()
        return place == (self._address, self.size) and storage.resizable()


#: By id, the latest last. A thread takes one by popping it, which needs no lock.
_blocks: dict[int, _Block] = {}
#: The latest sizes that differ. More of them would take lengths that vary for a cycle.
_sizes: collections.deque[int] = collections.deque(maxlen=16)


def empty(
    shape: Sequence[int], steps: Sequence[int], dtype: torch.dtype, size: int
) -> torch.Tensor:
    """A dense tensor of `size` bytes."""
    if size < LARGE:
        return torch.empty_strided(shape, steps, dtype=dtype, device=_CPU)
    if size not in _sizes:
        _sizes.append(size)
        _release()
    elif size <= settings.cache_limit and private.use_count:
        found = _reused(size)
        block = found or _new(size)
        tensor = torch.empty(0, dtype=dtype, device=_CPU).set_(block.storage, 0, shape, steps)
        _blocks[id(block)] = block
        if not found:
            _give_way(0)
        return tensor
    return unkept(shape, steps, dtype, size)


def unkept(
    shape: Sequence[int], steps: Sequence[int], dtype: torch.dtype, size: int
) -> torch.Tensor:
    """The same, but it is freed with its last use, and autograd may add to it in place."""
    try:
        tensor = torch.empty_strided(shape, steps, dtype=dtype, device=_CPU)
    except RuntimeError:
        raise MemoryError(f"a result of {size} bytes could not be allocated") from None
    ask_for_huge_pages(tensor.data_ptr(), size)
    return tensor


def forget(storage: torch.UntypedStorage) -> None:
    """It is then freed with its last use."""
    for block in list(_blocks.values()):
        if block.storage is storage:
            _blocks.pop(id(block), None)
            _give_way(0)


def _reused(size: int) -> _Block | None:
    for block in reversed(list(_blocks.values())):
        if block.size != size or private.use_count(block.handle) != block.idle_uses:
            continue
        # Another thread may have used it and put it back meanwhile.
        if _blocks.pop(id(block), None) and block.is_free() and block.is_as_new():
            return block
    return None


def _new(size: int) -> _Block:
    # Such as those that a data loader's worker has moved to shared memory.
    for block in list(_blocks.values()):
        if not block.is_as_new():
            _blocks.pop(id(block), None)
    _give_way(size + _held() - settings.cache_limit)
    return _Block(size)


def _held() -> int:
    return sum(block.size for block in list(_blocks.values()))


def _give_way(size: int) -> None:
    """Let go of so many bytes, the oldest first, and tell the cache in C++ what is left."""
    for block in list(_blocks.values()):
        if size <= 0:
            break
        _blocks.pop(id(block), None)
        size -= block.size
    _core.share_cache(_held(), _give_way)


def _release() -> None:
    _give_way(sys.maxsize)


settings.releases.append(_release)
# A child would have to copy each page that it reused.
os.register_at_fork(after_in_child=_release)
