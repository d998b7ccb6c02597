"""The one path from a function over rows to a backend."""

from collections.abc import Sequence

from nonlin._array.axes import rows_last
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
    order = rows_last(x.strides, axes)
    split = x.ndim - len(axes)

    def ordered(array: Array | None, own: tuple[int, ...] = order) -> Array | None:
        if array is None or array.ndim < 2:
            return array
        return array.transpose(own if own is order else [sorted(own).index(axis) for axis in own])

    backend.rows(
        struct, params, len(axes), x.transpose(order), ordered(other), ordered(out),
        ordered(values, order[:split]), ordered(dvalues, order[:split]), reduction,
        ordered(weights, order[split:]), ordered(labels, order[:split]), ignore_index,
    )  # fmt: skip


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
    run(backend, struct, params, axes, *inputs, out=result)  # type: ignore[misc]
    return result
