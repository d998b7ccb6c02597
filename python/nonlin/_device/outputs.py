"""The rules for `out=`."""

import numpy as np

from nonlin._array.layouts import may_overlap, overlaps_itself, same_elements
from nonlin._array.remote import RemoteArray
from nonlin._array.types import Array, DType
from nonlin._array.units import bare
from nonlin._device.device import Device


def result_array(device: Device, function: str, out: object, like: Array, dtype: DType) -> Array:
    """A new array with the shape and layout of `like`, or else `out`, checked."""
    if out is None:
        return device.empty_like(like, dtype)
    return checked_out(device, function, out, like.shape, dtype)


def checked_out(
    device: Device,
    function: str,
    out: object,
    shape: tuple[int, ...],
    dtype: DType,
    name: str = "out",
) -> Array:
    """`out` as a plain array, if it can take a result of this shape and type."""
    subject = f"{function}: {name}"
    if not isinstance(out, (np.ndarray, RemoteArray)):
        raise TypeError(f"{subject} is a {type(out).__name__}; expected a NumPy array")
    array = out if isinstance(out, RemoteArray) else np.asarray(out)
    if array is not out and not same_elements(array, np.asarray(bare(function, name, out))):
        raise TypeError(f"{subject} has a unit, which the result lacks; expected a plain array")
    device.check_holds(function, name, array)
    if array.dtype.type is not dtype.type:
        raise TypeError(f"{subject} has dtype {array.dtype}; expected the result's, {dtype}")
    if array.shape != shape:
        raise ValueError(f"{subject} has shape {array.shape}; expected the result's, {shape}")
    if overlaps_itself(array):
        raise ValueError(
            f"{subject} overlaps itself (shape {array.shape}, strides {array.strides}); "
            "expected memory of its own for each element"
        )
    if not array.flags.writeable:
        raise ValueError(f"{subject} is read-only; expected a writable array")
    return array


def unaliased(device: Device, array: Array, out: Array) -> Array:
    """`array`, or a copy if it shares any memory with `out`."""
    return device.copy(array) if may_overlap(array, out) else array


def unaliased_or_same(device: Device, array: Array, out: Array) -> Array:
    """`array`, or a copy if writing `out` element by element could change it before it is read."""
    return array if same_elements(array, out) else unaliased(device, array, out)
