"""The checks that integers, flags and names get as arguments."""

import operator
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

Flag: TypeAlias = "int | np.bool_ | np.integer[Any]"


def integer(function: str, name: str, value: Any, low: int, high: int) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{function}: {name} is {value!r}; expected an integer") from None
    if not low <= number <= high:
        raise ValueError(f"{function}: {name} is {number}; expected {low} to {high}")
    return number


def flag(function: str, name: str, value: object) -> bool:
    if not isinstance(value, (int, np.bool_, np.integer)):
        raise TypeError(f"{function}: {name} is {value!r}; expected True or False")
    return bool(value)


def choice(function: str, name: str, value: object, options: Sequence[str]) -> str:
    if isinstance(value, str) and value in options:
        return str(value)
    error = ValueError if isinstance(value, str) else TypeError
    raise error(f"{function}: {name} is {value!r}; expected {' or '.join(map(repr, options))}")
