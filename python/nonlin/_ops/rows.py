"""The one path from a function over rows to a backend."""

import functools
from collections.abc import Sequence

from nonlin._array.axes import outermost_first
from nonlin._array.layouts import broadcast_view, may_overlap, unbroadcast
from nonlin._array.shapes import Shape, broadcast_like
from nonlin._array.types import Array, DType
from nonlin._core import ROW_OPS, Backend
from nonlin._device.device import Device
from nonlin._device.outputs import result_array, unaliased_or_same
from nonlin._ops.op import Values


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
    aux: tuple[Array | None, ...] = (),
    batch_sums: tuple[Array | None, ...] = (),
    moments: Array | None = None,
    known_moments: Array | None = None,
) -> None:
    """Run a struct of cpp/ops/rows/list.h, with these axes of x as a row.

    cpp/core/rows.h describes the arrays. One with an element for each row has x's other axes, and
    one with an element for each place has the row's axes, in x's order. The moments have an axis of
    length _core.MOMENTS, and then x's other axes.
    """
    if orders := _orders(x.strides, axes):
        whole, across, along = orders
        x, other, out = x.transpose(whole), _ordered(other, whole), _ordered(out, whole)
        values, dvalues, labels = (_ordered(a, across) for a in (values, dvalues, labels))
        weights, aux = _ordered(weights, along), tuple(_ordered(a, whole) for a in aux)
        batch_sums = tuple(_ordered(a, along) for a in batch_sums)
        by_moment = [0, *(axis + 1 for axis in across)]
        moments, known_moments = _ordered(moments, by_moment), _ordered(known_moments, by_moment)
    backend.rows(
        ROW_OPS[struct], params, len(axes), x, other, out,
        values, dvalues, reduction, weights, labels, ignore_index, aux, batch_sums,
        moments, known_moments,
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
    aux: tuple[Array | None, ...] = (),
    moments: Array | None = None,
) -> Array:
    """For a struct that maps x, or x and another array of its shape, to one result like x."""
    backend = device.backend(function)
    result = result_array(device, function, out, inputs[0], dtype)
    if out is not None:
        inputs = [unaliased_or_same(device, array, result) for array in inputs]
        aux = tuple(None if each is None else unaliased_aux(device, each, result) for each in aux)
    other = inputs[1] if inputs[1:] else None
    run(backend, struct, params, axes, inputs[0], other, result, aux=aux, moments=moments)
    return result


def unaliased_aux(device: Device, array: Array, out: Array) -> Array:
    """A copy, if one is needed, has none of the axes along which the input is broadcast."""
    if not may_overlap(array, out):
        return array
    return broadcast_view(device.copy(unbroadcast(array)), array.shape)


def mask(device: Device, function: str, values: Values, name: str, shape: Shape) -> Array | None:
    """The value `where` as an auxiliary input, for the array of this name and shape."""
    if "where" not in values:
        return None
    where = device.array(function, "where", values["where"])
    if where.dtype != bool and where.size:  # An empty list has no type.
        raise TypeError(f"{function}: where has dtype {where.dtype}; expected booleans")
    return broadcast_like(function, "where", where, name, shape)
