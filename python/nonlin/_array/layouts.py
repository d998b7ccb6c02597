"""Where an array's elements lie in memory, whether the host can read them or not."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nonlin import _core
from nonlin._array.remote import RemoteArray
from nonlin._array.types import Array

# Whether two strided arrays overlap is NP-hard. This bounds the search to milliseconds.
_OVERLAP_EFFORT = 100_000


def layout_of(array: Array) -> NDArray[Any]:
    return array.layout if isinstance(array, RemoteArray) else array


def owner_of(array: Array) -> object:
    """What all views of the same memory have in common, as far as that can be told."""
    if isinstance(array, RemoteArray):
        return array.owner
    owner: object = array
    while isinstance(owner, np.ndarray) and owner.base is not None:
        owner = owner.base
    return owner


def broadcast_view(array: Array, shape: Sequence[int]) -> Array:
    if isinstance(array, RemoteArray):
        return array.broadcast_to(shape)
    return np.broadcast_to(array, shape)


def is_broadcast(array: Array) -> bool:
    return any(s == 0 and n > 1 for n, s in zip(array.shape, array.strides, strict=True))


def unbroadcast(array: Array) -> Array:
    """The view with a length of 1 along each axis that it is broadcast along."""
    return array[(*(slice(None if stride else 1) for stride in array.strides), ...)]


def dense_strides(shape: Sequence[int], item_size: int, order: Iterable[int]) -> list[int]:
    """`order` lists the axes from the outermost."""
    strides = [0] * len(shape)
    for axis in reversed(list(order)):
        strides[axis] = item_size
        item_size *= shape[axis] or 1
    return strides


def result_order(like: Array) -> list[int]:
    """The order of the axes that _core.new_result gives, which is NumPy's "K"."""
    axes = list(range(like.ndim))
    if like.flags.c_contiguous or is_broadcast(like):
        return axes
    if like.flags.f_contiguous:
        return axes[::-1]
    return sorted(axes, key=lambda axis: -abs(like.strides[axis]))


def extent(array: Array) -> tuple[int, int]:
    """How many bytes lie before the array's address, and how many it spans in all."""
    if array.size == 0:
        return 0, 0
    steps = [
        stride * (length - 1) for length, stride in zip(array.shape, array.strides, strict=True)
    ]
    return -sum(step for step in steps if step < 0), sum(map(abs, steps)) + array.dtype.itemsize


def span(array: Array) -> tuple[int, int]:
    """The address of its first byte, and the one after its last."""
    before, size = (0, array.nbytes) if array.flags.forc else extent(array)
    start = _core.address_of(array) - before
    return start, start + size


def may_overlap(a: Array, b: Array) -> bool:
    return bool(np.may_share_memory(layout_of(a), layout_of(b), _OVERLAP_EFFORT))  # type: ignore[arg-type]


def same_elements(a: Array, b: Array) -> bool:
    def place(view: Array) -> tuple[object, ...]:
        axes = [axis for axis in zip(view.shape, view.strides, strict=True) if axis[0] != 1]
        return _core.address_of(view), view.dtype.itemsize, axes

    return a is b or place(a) == place(b)


def overlaps_itself(array: Array) -> bool:
    if array.flags.forc:
        return False
    # With the widest stride first, an ordinary view is cleared by its bounds alone.
    view = layout_of(array).transpose(np.argsort([-abs(stride) for stride in array.strides]))
    # Two indices of one element differ first on some axis, and can be moved to start from 0 there.
    while view.ndim:
        if may_overlap(view[:1], view[1:]):
            return True
        view = view[0, ...]
    return False
