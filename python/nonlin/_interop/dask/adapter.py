"""Dask arrays: a call is checked at once, and computed later, block by block."""

import math
from typing import Any

import dask.array as da
import numpy as np

from nonlin._array.snapshots import with_own_fields
from nonlin._array.types import is_float_type, real_array
from nonlin._array.units import bare
from nonlin._device.device import HOST
from nonlin._device.recording import Recording
from nonlin._interop.checks import out_name, type_name
from nonlin._interop.dask.blocks import DaskBlocks, is_number
from nonlin._ops.activations.catalog import identity
from nonlin._ops.dispatch import package_of
from nonlin._ops.flush import as_chosen
from nonlin._ops.op import Op, Values


def call(op: Op, values: Values, outs: Values) -> dict[str, Any]:
    function = op.function
    arrays = {name: _checked(function, name, value) for name, value in values.items()}
    for name in outs:
        raise TypeError(
            f"{function}: got {out_name(op, name)} in a call with a Dask array, whose results are "
            "lazy; expected none, so use the result, or write it with dask.array.store"
        )
    _check_lengths_known(op, arrays)
    # A recording runs nothing, but finds every error in the shapes, types and parameters.
    planned = op.run(Recording(HOST), {name: _placeholder(a) for name, a in arrays.items()}, {})
    op, types = with_own_fields(op), {name: result.dtype for name, result in planned.items()}
    if op.flush != "all" or op.flushes_itself:
        return dict(op.in_blocks(DaskBlocks(), arrays, types))
    # The setting makes the copy flush what the blocks add up to, and not their shares.
    results = as_chosen(op, False).in_blocks(DaskBlocks(), arrays, types)
    return {n: identity(r) if is_float_type(types[n]) else r for n, r in results.items()}


def _checked(function: str, name: str, value: Any) -> Any:
    """A Dask array, a NumPy array or a Python number."""
    if isinstance(value, da.Array):
        if package_of(value._meta) or isinstance(value._meta, np.ma.MaskedArray):
            raise TypeError(
                f"{function}: {name} has blocks of {type_name(value._meta)}; "
                "expected plain NumPy arrays"
            )
        bare(function, name, value._meta)  # A block's unit is checked again when it is computed.
        return value
    if package_of(value):
        raise TypeError(
            f"{function}: {name} is a {type_name(value)}; "
            "expected a dask.array.Array or a NumPy array, in a call with Dask"
        )
    return value if is_number(value) else real_array(function, name, value)


def _check_lengths_known(op: Op, arrays: Values) -> None:
    shapes = {name: np.shape(array) for name, array in arrays.items()}
    # One array, with no axis to reduce over, has nothing to line up or to join.
    if sum(map(bool, shapes.values())) == 1 and not op.signature(shapes).reduced:
        return
    for name, shape in shapes.items():
        if any(map(math.isnan, shape)):
            raise ValueError(
                f"{op.function}: {name} has shape {shape}; expected known chunk sizes, "
                "so call its compute_chunk_sizes()"
            )


def _placeholder(array: Any) -> Any:
    if not isinstance(array, da.Array):
        return array
    shape = [1 if math.isnan(length) else length for length in array.shape]
    return np.broadcast_to(np.zeros((), array.dtype), shape)
