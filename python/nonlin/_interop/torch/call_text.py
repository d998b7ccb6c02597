"""A call as JSON, which a graph can hold, and which means the same in another process.

Users save such graphs, so the names of the ops and their fields are a stored format.
"""

import functools
import json
import numbers
from typing import Any

import numpy as np
import torch

from nonlin._array.units import bare
from nonlin._interop.torch.autograd import Call
from nonlin._ops.stored import restored, stored


def text_of(call: Call) -> str:
    parts = *stored(call.op), call.names, call.others
    return json.dumps(parts, default=functools.partial(_plain, call.op.function))


@functools.lru_cache(1024)
def call_of(text: str) -> Call:
    name, fields, names, others = json.loads(text)
    return Call(restored(name, fields), names, others)


def _plain(function: str, value: Any) -> object:
    """Reading a symbolic number makes the compiler specialize on it."""
    value = bare(function, "a parameter", value)
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, torch.SymInt):
        return int(value)
    if isinstance(value, torch.SymFloat | numbers.Real):
        return float(value)
    raise TypeError(f"{function}: a parameter is a {type(value).__name__}; expected a number")
