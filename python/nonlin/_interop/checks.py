"""Refusals that several adapters share."""

from typing import Any

import numpy as np

from nonlin._array.types import is_real_type
from nonlin._ops.op import OUT, Op


def out_name(op: Op, name: str) -> str:
    """What the caller wrote, for a key of `outs`."""
    return OUT if name == OUT else f"{'into' if op.adds_to_outs else 'out'}[{name!r}]"


def type_name(value: object) -> str:
    """With its package, since many a class is called Array or Tensor."""
    return f"{type(value).__module__.partition('.')[0]}.{type(value).__name__}"


def check_real(function: str, name: str, dtype: Any) -> None:
    """`dtype` may be another library's own."""
    if not (isinstance(dtype, np.dtype) and is_real_type(dtype)):
        raise TypeError(
            f"{function}: {name} has dtype {dtype}; expected "
            "float16, bfloat16, float32, float64, integers or booleans"
        )
