"""The chunks that all the arrays of a call are given."""

import math
import warnings

import dask
import dask.array as da
from dask.utils import parse_bytes

from nonlin._array.types import DType
from nonlin._ops.op import Values
from nonlin._ops.signature import Axes, Signature

Chunks = dict[int, tuple[int, ...]]


def common_chunks(function: str, signature: Signature, arrays: Values, dtype: DType) -> Chunks:
    """For each axis, those of the largest Dask array that has it, or one where it must be whole.

    The other axes are then cut, until no block is larger than both the largest that came and
    Dask's array.chunk-size.
    """
    lazy = [name for name in signature.arguments if isinstance(arrays.get(name), da.Array)]
    lazy.sort(key=lambda name: -arrays[name].size)
    chunks: Chunks = dict.fromkeys(signature.collapsed, (1,))
    for name in (*lazy, *arrays):
        array = arrays[name]
        own = array.chunks if name in lazy else [(length,) for length in array.shape]
        for axis, lengths in zip(signature.arguments[name], own, strict=True):
            # A length of 1 may be broadcast, and so gives way to any other.
            if axis not in chunks or sum(chunks[axis]) == 1:
                is_one = axis in signature.reduced or sum(lengths) == 1
                chunks[axis] = (sum(lengths),) if is_one else lengths
    if any(math.isnan(sum(lengths)) for lengths in chunks.values()):
        return chunks

    allowed = parse_bytes(dask.config.get("array.chunk-size")) // dtype.itemsize
    most = max(1, allowed, *(math.prod(arrays[name].chunksize) for name in lazy))
    every = (*signature.arguments.values(), *signature.results.values())
    for axes in every:
        for axis in axes:
            if axis not in signature.reduced and (size := _block_size(chunks, axes)) > most:
                chunks[axis] = _cut(chunks[axis], max(1, max(chunks[axis]) * most // size))
    if (size := max(_block_size(chunks, axes) for axes in every)) > most:
        warnings.warn(
            f"{function}: the axes that it reduces over need blocks of {size} elements, which is "
            "more than Dask's array.chunk-size; a worker has to hold a few of them",
            da.PerformanceWarning,
            stacklevel=2,
        )
    return chunks


def _block_size(chunks: Chunks, axes: Axes) -> int:
    return math.prod(max(chunks[axis]) for axis in axes)


def _cut(lengths: tuple[int, ...], most: int) -> tuple[int, ...]:
    """Into nearly equal parts. The old borders stay, so that less data has to move."""
    counts = (-(-length // most) for length in lengths)
    return tuple(
        (length + part) // count
        for length, count in zip(lengths, counts, strict=True)
        for part in range(count)
    )
