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

import torch

from nonlin import _core
from nonlin._array.shapes import Shape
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
    def __init__(self, size: int, dtype: torch.dtype) -> None:
        try:
            self.storage = torch.UntypedStorage(size, device=_CPU)
        except RuntimeError:
            raise MemoryError(f"a result of {size} bytes could not be allocated") from None
        self.size, self._address = size, self.storage.data_ptr()
        self.handle = private.handle_of(self.storage)
        self.retype(dtype)
        # A tensor holds the storage in C++, and untyped_storage() hands out our very object.
        self.idle_uses, self.idle_references = (
            private.use_count(self.handle),
            sys.getrefcount(self.storage),
        )
        ask_for_huge_pages(self._address, size)

    def retype(self, dtype: torch.dtype) -> None:
        """Results are made from a tensor, since set_() takes as long as the rest of a call."""
        self.tensor, self.dtype = torch.empty(0, dtype=dtype, device=_CPU).set_(self.storage), dtype

    def is_as_new(self) -> bool:
        """Not resized, moved to shared memory or pinned to its size by numpy()."""
        storage = self.storage
        place = storage.data_ptr(), storage.nbytes()
        return place == (self._address, self.size) and storage.resizable()


#: By the id of its storage, the latest last. A thread takes one by popping it, which needs no lock.
_blocks: dict[int, _Block] = {}
#: The latest sizes that differ. More of them would take lengths that vary for a cycle.
_sizes: collections.deque[int] = collections.deque(maxlen=16)


def empty(shape: Shape, steps: Shape, dtype: torch.dtype, size: int) -> torch.Tensor:
    """A dense tensor of `size` bytes."""
    if size < LARGE:
        return private.empty_on_cpu(shape, steps, dtype)
    if size not in _sizes:
        _sizes.append(size)
        _release()
    elif size <= settings.cache_limit and private.use_count:
        found = _reused(size)
        block = found or _new(size, dtype)
        if block.dtype is not dtype:
            block.retype(dtype)
        tensor = private.reinterpret(block.tensor, shape, steps, 0)
        _blocks[id(block.storage)] = block
        if not found:
            _give_way(0)
        return tensor
    return unkept(shape, steps, dtype, size)


def unkept(shape: Shape, steps: Shape, dtype: torch.dtype, size: int) -> torch.Tensor:
    """The same, but it is freed with its last use, and autograd may add to it in place."""
    try:
        tensor = private.empty_on_cpu(shape, steps, dtype)
    except RuntimeError:
        raise MemoryError(f"a result of {size} bytes could not be allocated") from None
    ask_for_huge_pages(tensor.data_ptr(), size)
    return tensor


def forget(storage: torch.UntypedStorage) -> None:
    """It is then freed with its last use."""
    if _blocks.pop(id(storage), None):
        _give_way(0)


def is_unused(storage: torch.UntypedStorage) -> bool:
    """Whether no tensor is on it, but for that of its block."""
    return bool(private.use_count(private.handle_of(storage)) == 1 + (id(storage) in _blocks))


def _reused(size: int) -> _Block | None:
    """The latest that is free, which is the likeliest to be in the CPU's caches."""
    use_count = private.use_count
    for block in [*_blocks.values()][::-1]:
        if (
            block.size == size
            and use_count(block.handle) == block.idle_uses
            and _blocks.pop(id(block.storage), None)
            # Another thread may have used it and put it back meanwhile.
            and use_count(block.handle) == block.idle_uses
            and sys.getrefcount(block.storage) == block.idle_references
            and block.is_as_new()
        ):
            return block
    return None


def _new(size: int, dtype: torch.dtype) -> _Block:
    # Such as those that a data loader's worker has moved to shared memory.
    for block in list(_blocks.values()):
        if not block.is_as_new():
            _blocks.pop(id(block.storage), None)
    _give_way(size + _held() - settings.cache_limit)
    return _Block(size, dtype)


def _held() -> int:
    return sum(block.size for block in list(_blocks.values()))


def _give_way(size: int) -> None:
    """Let go of so many bytes, the oldest first, and tell the cache in C++ what is left."""
    for block in list(_blocks.values()):
        if size <= 0:
            break
        _blocks.pop(id(block.storage), None)
        size -= block.size
    _core.share_cache(_held(), _give_way)


def _release() -> None:
    _give_way(sys.maxsize)


settings.releases.append(_release)
# A child would have to copy each page that it reused.
os.register_at_fork(after_in_child=_release)
