"""Copies of arguments that are used after the call, by when the caller may have changed them."""

import copy
from typing import Any, TypeVar

import numpy as np

from nonlin._array.layouts import unbroadcast
from nonlin._array.types import real_array
from nonlin._array.units import may_have_unit

Holder = TypeVar("Holder")

_IMMUTABLE = {float, int, bool, str, type(None)}


def snapshot(function: str, name: str, value: Any) -> Any:
    """Of an array argument. A number stays one, and a broadcast array is not expanded."""
    if type(value) in _IMMUTABLE:
        return value
    array = np.asarray(real_array(function, name, value))
    if 0 not in array.strides:
        return array.copy("K")
    return np.broadcast_to(np.asarray(unbroadcast(array)).copy("K"), array.shape)


def with_own_fields(op: Holder) -> Holder:
    """A parameter may be a 0-d array, and an axis a list."""
    return copy.deepcopy(op) if may_change(vars(op).values()) else op


def may_change(values: Any) -> bool:
    for value in values:
        if type(value) in _IMMUTABLE:
            continue
        if isinstance(value, (dict, tuple)):
            if may_change(value.values() if isinstance(value, dict) else value):
                return True
        elif isinstance(value, (list, np.ndarray)) or may_have_unit(value):
            return True
    return False
