"""An op as tasks on blocks. Whatever goes into a graph here can be pickled and tokenized."""

from functools import partial
from typing import Any

import dask.array as da
import numpy as np

from nonlin._array.types import FLOAT64, Array, DType
from nonlin._device.device import HOST
from nonlin._interop.dask.chunks import Chunks, common_chunks
from nonlin._interop.signatures import Axes, signature_of
from nonlin._ops.op import Op, Values


def is_number(value: object) -> bool:
    """Such a one takes the arrays' type, and so must not become an array."""
    return type(value) in (float, int, bool)


def map_op(op: Op, values: Values, dtype: DType) -> dict[str, Any]:
    """The results of a checked call: of this type, or float64 where blocks had to be added up."""
    numbers = {name: value for name, value in values.items() if is_number(value)}
    arrays = {name: value for name, value in values.items() if name not in numbers}
    signature = signature_of(op, {name: np.shape(value) for name, value in values.items()})
    chunks = common_chunks(op.function, signature, arrays, dtype)
    axes = tuple(sorted(chunks))

    pairs: list[Any] = []
    for name, array in arrays.items():
        pairs += _chunked(array, signature.arguments[name], chunks), signature.arguments[name]
    # Each block of this is a dict of all the results.
    packed = _blockwise(
        op.function, partial(_run, op, tuple(arrays), numbers), chunks, dtype, pairs
    )

    results = {}
    for name, own in signature.results.items():
        summed = {a: (1,) * len(chunks[a]) for a in axes if a not in own and len(chunks[a]) > 1}
        kept = summed | {axis: chunks[axis] for axis in own}
        places = tuple(i for i, axis in enumerate(sorted(kept)) if axis in summed)
        pick = partial(_pick, name, places)
        shares = _blockwise(f"{op.function}-{name}", pick, kept, dtype, [packed, axes])
        results[name] = total(shares, places) if places else shares
    return results


def cast(array: Any, dtype: DType) -> Any:
    """To a float type, lazily for a Dask array, and with no warning of an overflow."""
    if not isinstance(array, da.Array):
        return _converted(dtype, array)
    return array if array.dtype == dtype else map_blocks(partial(_converted, dtype), dtype, array)


def total(array: Any, axes: Axes | None = None) -> Any:
    """The sum in float64."""
    meta = np.empty((0,) * (0 if axes is None else array.ndim - len(axes)))
    return da.reduction(array, _sum, _sum, axes, dtype=FLOAT64, meta=meta, name="total")


def map_blocks(function: Any, dtype: DType, *arrays: Any) -> Any:
    # Given a meta, Dask does not try the function out.
    return da.map_blocks(function, *arrays, dtype=dtype, meta=np.empty((), dtype))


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
        adjust_chunks=dict(sorted(chunks.items())),
        align_arrays=False,
        meta=np.empty((0,) * len(chunks), dtype),
    )


def _run(op: Op, names: tuple[str, ...], numbers: Values, *blocks: Any) -> dict[str, Array]:
    return op.run(HOST, {**numbers, **dict(zip(names, blocks, strict=True))}, {})


def _pick(name: str, new_axes: Axes, results: Any) -> Any:
    while isinstance(results, list):  # One level for each axis that is dropped.
        (results,) = results
    return _as_block(np.expand_dims(results[name], new_axes))


def _converted(dtype: DType, block: Any) -> Any:
    array = np.asarray(block)
    return _as_block(array if array.dtype == dtype else HOST.copy(array, dtype))


def _as_block(array: Any) -> Any:
    """So that a 0-d result computes to a scalar."""
    return array if array.ndim else array[()]


def _sum(block: Any, axis: Axes, keepdims: bool) -> Any:
    with np.errstate(all="ignore"):
        return np.sum(block, axis, FLOAT64, keepdims=keepdims)
