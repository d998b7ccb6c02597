"""The one path from a function over rows to a backend."""

import functools
from collections.abc import Sequence

from nonlin._array.axes import outermost_first
from nonlin._array.types import Array, DType
from nonlin._core import Backend
from nonlin._device.device import Device
from nonlin._device.outputs import result_array, unaliased_or_same


def run(
    backend: Backend,
    struct: str,
    params: Sequence[float],
    axes: tuple[int, ...],
    x: Array,
    other: Array | None = None,
    out: Array | None = None,
    *,
    values: Array | None = None,
    dvalues: Array | None = None,
    reduction: str = "none",
    weights: Array | None = None,
    labels: Array | None = None,
    ignore_index: int = -1,
) -> None:
    """Run a struct of cpp/ops/rows/list.h, with these axes of x as a row.

    cpp/core/rows.h describes the arrays. One with an element for each row has x's other axes, and
    `weights` has the row's axes, in x's order.
    """
    if orders := _orders(x.strides, axes):
        whole, across, along = orders
        x, other, out = x.transpose(whole), _ordered(other, whole), _ordered(out, whole)
        values, dvalues, labels = (_ordered(a, across) for a in (values, dvalues, labels))
        weights = _ordered(weights, along)
    backend.rows(
        struct, params, len(axes), x, other, out,
        values, dvalues, reduction, weights, labels, ignore_index,
    )  # fmt: skip


@functools.lru_cache(64)
def _orders(strides: tuple[int, ...], axes: tuple[int, ...]) -> list[list[int]] | None:
    """Memory order with the row's axes last: for x, for its other axes, and for the row's own."""
    across = outermost_first(strides, (axis for axis in range(len(strides)) if axis not in axes))
    along = outermost_first(strides, axes)
    if across + along == sorted(across + along):
        return None
    return [across + along, *([sorted(own).index(a) for a in own] for own in (across, along))]


def _ordered(array: Array | None, order: list[int]) -> Array | None:
    return array.transpose(order) if array is not None and array.ndim > 1 else array


def mapped(
    device: Device,
    function: str,
    struct: str,
    params: Sequence[float],
    axes: tuple[int, ...],
    inputs: Sequence[Array],
    dtype: DType,
    out: object = None,
) -> Array:
    """For a struct that maps x, or x and another array of its shape, to one result like x."""
    backend = device.backend(function)
    result = result_array(device, function, out, inputs[0], dtype)
    if out is not None:
        inputs = [unaliased_or_same(device, array, result) for array in inputs]
    run(backend, struct, params, axes, inputs[0], inputs[1] if inputs[1:] else None, result)
    return result
