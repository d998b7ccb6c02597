"""Turns what callers pass into arrays, and settles the type of the result."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nonlin._array.remote import RemoteArray
from nonlin._array.units import bare_array

Array = NDArray[Any] | RemoteArray
DType = np.dtype[Any]

FLOAT32, FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)
_FLOAT_NAMES = ("float16", "bfloat16", "float32", "float64")
_PYTHON_NUMBERS = (float, int, bool)


def is_float_type(dtype: DType) -> bool:
    # By name, so that ml_dtypes need not be installed.
    return dtype.type in (np.float32, np.float64, np.float16) or dtype.type.__name__ == "bfloat16"


def is_real_type(dtype: DType) -> bool:
    return is_float_type(dtype) or dtype.kind in "iub"


def compute_type(dtype: DType) -> DType:
    return FLOAT64 if dtype.itemsize == 8 else FLOAT32


def checked_type(function: str, dtype: Any, *, only_float: bool = False) -> DType:
    """A `dtype` argument, in the native byte order."""
    try:
        found: DType | None = None if dtype is None else np.dtype(dtype)
    except (TypeError, ValueError, SyntaxError):
        found = None
    if found is None or not (is_float_type if only_float else is_real_type)(found):
        expected = "a float type" if only_float else "a float, integer or boolean type"
        shown = repr(dtype) if found is None else found
        raise TypeError(f"{function}: dtype is {shown}; expected {expected} of up to 64 bits")
    return np.dtype(found.type)


def float_type_name(function: str, dtype: object) -> str:
    """Of a `dtype` argument, which may be PyTorch's. A saved program can hold a name."""
    name = dtype if isinstance(dtype, str) else str(dtype).removeprefix("torch.")
    return name if name in _FLOAT_NAMES else checked_type(function, dtype, only_float=True).name


def real_array(function: str, name: str, value: object) -> Array:
    if isinstance(value, RemoteArray):
        return value
    try:
        array: NDArray[Any] = bare_array(function, name, value)
    except ValueError as error:
        raise ValueError(f"{function}: {name} cannot be made into an array: {error}") from None
    if not is_real_type(array.dtype):
        raise TypeError(
            f"{function}: {name} ({type(value).__name__}) has dtype {array.dtype}; expected "
            "float16, bfloat16, float32, float64, integers or booleans"
        )
    return array


def result_type(array: Array) -> DType:
    """Integers and booleans give float64. The kernels convert them as they go."""
    return np.dtype(array.dtype.type) if is_float_type(array.dtype) else FLOAT64


def rounded_number(function: str, name: str, value: Any, dtype: DType) -> NDArray[Any]:
    """A 0-d array. A number that is too large for the type becomes infinite."""
    try:
        number = float(value)
    except OverflowError:
        raise ValueError(f"{function}: {name} is too large; expected it to fit a float64") from None
    with np.errstate(all="ignore"):
        return np.array(number, dtype)


def real_arrays(function: str, values: Mapping[str, Any]) -> tuple[dict[str, Array], DType]:
    """The arguments as arrays, each in its own type, and the type that they promote to."""
    dtype: DType | None = _plain_type(values.values())
    if dtype is not None:
        return dict(values), dtype
    arrays = {
        name: real_array(function, name, value)
        for name, value in values.items()
        if type(value) not in _PYTHON_NUMBERS
    }
    types = {result_type(array).type for array in arrays.values()}
    if len(types) == 1:
        dtype = np.dtype(types.pop())
    else:
        # float16 with bfloat16 gives float32 too, as in a ufunc.
        dtype = FLOAT64 if not types or np.float64 in types else FLOAT32
    return {
        name: arrays[name] if name in arrays else rounded_number(function, name, value, dtype)
        for name, value in values.items()
    }, dtype


def _plain_type(values: Iterable[Any]) -> DType | None:
    """For the usual call, with nothing to convert: all float32 arrays, or all float64 arrays."""
    shared = None
    for value in values:
        if type(value) is not np.ndarray or (shared is not None and value.dtype is not shared):
            return None
        shared = value.dtype
    return shared if shared is FLOAT32 or shared is FLOAT64 else None
