"""An op as tasks on blocks. Whatever goes into a graph here can be pickled and tokenized."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import dask.array as da
import numpy as np

from nonlin._array.types import FLOAT32, FLOAT64, Array, DType, real_array, result_type
from nonlin._device.device import HOST
from nonlin._interop.dask.chunks import Chunks, common_chunks
from nonlin._ops.op import Op, Values
from nonlin._ops.signature import Axes


def is_number(value: object) -> bool:
    """Such a one takes the arrays' type, and so must not become an array."""
    return type(value) in (float, int, bool)


class DaskBlocks:
    """The Blocks of _ops/op.py. Without any Dask array, the work is done at once."""

    def map(self, op: Op, values: Values, types: Mapping[str, DType]) -> dict[str, Any]:
        if not any(isinstance(value, da.Array) for value in values.values()):
            return {n: _cast(types[n], r) for n, r in op.compute(HOST, values, {}).items()}
        numbers = {name: value for name, value in values.items() if is_number(value)}
        arrays = {name: value for name, value in values.items() if name not in numbers}
        signature = op.signature({name: np.shape(value) for name, value in values.items()})
        widest = max(types.values(), key=lambda dtype: dtype.itemsize, default=FLOAT64)
        chunks = common_chunks(op.function, signature, arrays, widest)
        axes = tuple(sorted(chunks))
        summed = {
            name: {a: (1,) * len(chunks[a]) for a in axes if a not in own and len(chunks[a]) > 1}
            for name, own in signature.results.items()
        }
        # The blocks' shares of a sum must not be rounded to 16 bits.
        widened = signature.to_widen(filter(summed.__getitem__, summed), arrays)

        pairs: list[Any] = []
        for name, array in arrays.items():
            pairs += _chunked(array, signature.arguments[name], chunks), signature.arguments[name]
        # Each block of this is a dict of all the results.
        run = partial(_run, op, tuple(arrays), numbers, tuple(sorted(widened)))
        packed = _blockwise(op.function, run, chunks, widest, pairs)

        results = {}
        for name, own in signature.results.items():
            kept = summed[name] | {axis: chunks[axis] for axis in own}
            places = tuple(i for i, axis in enumerate(sorted(kept)) if axis in summed[name])
            dtype = FLOAT64 if places else types[name]
            pick = partial(_pick, name, places, dtype)
            shares = _blockwise(f"{op.function}-{name}", pick, kept, dtype, [packed, axes])
            results[name] = _total(shares, places, types[name]) if places else shares
        return results

    def checked(self, array: Any, check: Callable[[Any, Any], None]) -> Any:
        if not isinstance(array, da.Array):
            return _checked_block(check, array)
        # Given a meta, Dask does not try the function out.
        return da.map_blocks(partial(_checked_block, check), array, meta=np.empty((), array.dtype))


def _total(shares: Any, axes: Axes, dtype: DType) -> Any:
    meta = np.empty((0,) * (shares.ndim - len(axes)))
    total = da.reduction(shares, _sum, _sum, axes, dtype=FLOAT64, meta=meta, name="total")
    return da.map_blocks(partial(_cast, dtype), total, meta=np.empty((), dtype))


def _chunked(array: Any, axes: Axes, chunks: Chunks) -> Any:
    wanted = tuple(
        (1,) if length == 1 else chunks[a] for a, length in zip(axes, array.shape, strict=True)
    )
    if not isinstance(array, da.Array):
        return da.from_array(array, wanted)
    if array.size == 0:  # Dask leaves the chunks of an empty array as they are.
        return da.zeros(array.shape, dtype=array.dtype, chunks=wanted)
    return array if array.chunks == wanted else array.rechunk(wanted)


def _blockwise(token: str, function: Any, chunks: Chunks, dtype: DType, pairs: list[Any]) -> Any:
    return da.blockwise(
        function,
        tuple(sorted(chunks)),
        *pairs,
        token=token,
        new_axes={axis: 1 for axis in chunks if all(axis not in own for own in pairs[1::2])},
        adjust_chunks=dict(sorted(chunks.items())),
        align_arrays=False,
        meta=np.empty((0,) * len(chunks), dtype),
    )


def _run(
    op: Op, names: tuple[str, ...], numbers: Values, widened: tuple[str, ...], *blocks: Any
) -> dict[str, Array]:
    arrays = {n: real_array(op.function, n, block) for n, block in zip(names, blocks, strict=True)}
    values = {**numbers, **arrays}
    for name in widened:
        if name in arrays and result_type(arrays[name]).itemsize == 2:
            values[name] = _cast(FLOAT32, arrays[name])
    return op.compute(HOST, values, {})


def _pick(name: str, new_axes: Axes, dtype: DType, results: Any) -> Any:
    while isinstance(results, list):  # One level for each axis that is dropped.
        (results,) = results
    return _cast(dtype, np.expand_dims(results[name], new_axes))


def _cast(dtype: DType, block: Any) -> Any:
    """With no warning of an overflow. A 0-d block becomes a scalar."""
    array = np.asarray(block)
    return np.asarray(array if array.dtype == dtype else HOST.copy(array, dtype))[()]


def _checked_block(check: Callable[[Any, Any], None], block: Any, block_info: Any = None) -> Any:
    origin = [start for start, _ in block_info[0]["array-location"]] if block_info else 0
    check(np.asarray(block), origin)
    return block


def _sum(block: Any, axis: Axes, keepdims: bool) -> Any:
    with np.errstate(all="ignore"):
        return np.sum(block, axis, FLOAT64, keepdims=keepdims)
