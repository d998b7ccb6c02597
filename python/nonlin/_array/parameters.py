"""The check that a real parameter gets."""

import math
import numbers

import numpy as np

from nonlin._array.types import DType, is_real_type, rounded_number
from nonlin._array.units import bare


def real_parameter(
    function: str, name: str, value: object, dtype: DType, *, may_be_infinite: bool = False
) -> float:
    """`value`, rounded to the compute type and then checked."""
    value = bare(function, name, value)
    if isinstance(value, np.ndarray | np.generic):
        is_real = value.ndim == 0 and is_real_type(value.dtype)
    else:
        is_real = isinstance(value, numbers.Real)
    if not is_real:
        raise TypeError(f"{function}: {name} is a {type(value).__name__}; expected a real number")
    number = float(rounded_number(function, name, value, dtype))
    if math.isnan(number) or (math.isinf(number) and not may_be_infinite):
        expected = "a number" if may_be_infinite else f"a number that is finite in {dtype}"
        raise ValueError(f"{function}: {name} is {value}; expected {expected}")
    # -0 and 0 are one key to a cache, so they must be one parameter.
    return number + 0.0
