"""Activations on the stored entries of any kind of sparse array."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nonlin._device.device import HOST
from nonlin._interop.checks import out_name, type_name
from nonlin._ops.op import OUT, Op, Values

Places = tuple[NDArray[Any], ...]


class Entries(ABC):
    """What a sparse array stores, with repeats summed."""

    #: What messages call this kind, and its method that gives a dense array.
    kind: str
    densify: str
    #: The first axis counts the entries.
    values: NDArray[Any]

    @abstractmethod
    def __init__(self, array: Any) -> None: ...

    @staticmethod
    @abstractmethod
    def takes(value: object) -> bool: ...

    @abstractmethod
    def places(self) -> Places:
        """For each sparse axis, the index of each entry."""

    @abstractmethod
    def with_values(self, values: Any) -> Any:
        """A new array of the same kind and format, with these values at the same places."""


def call_sparse(kind: type[Entries], op: Op, values: Values, outs: Values) -> dict[str, Any]:
    _check(kind, op, values, outs)
    entries = {name: kind(value) for name, value in values.items()}
    lead = entries[str(op.keeps_zeros_of)]
    if len(entries) == 1:
        _check_keeps_zero(kind, op, lead.values.dtype)
    stored = {name: _values_at(own, lead) for name, own in entries.items()}
    return {name: lead.with_values(result) for name, result in op.compute(HOST, stored, {}).items()}


def _check(kind: type[Entries], op: Op, values: Values, outs: Values) -> None:
    function = op.function
    for name in outs:
        raise TypeError(
            f"{function}: got {out_name(op, name)} in a call with a {kind.kind}; expected none, "
            "since a sparse result is always new"
        )
    first = next((name for name, value in values.items() if kind.takes(value)), None)
    if first and not op.keeps_zeros_of:
        raise TypeError(
            f"{function}: {first} is a {kind.kind}, which only activations take; "
            f"expected a dense array, such as its {kind.densify}()"
        )
    for name, value in values.items():
        if not (first and kind.takes(value)):
            raise TypeError(
                f"{function}: {name} is a {type_name(value)}; "
                f"expected every array to be a {kind.kind}, or none"
            )
        if value.shape != values[first].shape:
            raise ValueError(
                f"{function}: {name} has shape {value.shape}; "
                f"expected that of {first}, {values[first].shape}"
            )


def _check_keeps_zero(kind: type[Entries], op: Op, dtype: np.dtype[Any]) -> None:
    name = str(op.keeps_zeros_of)
    at_zero = float(np.asarray(op.run(HOST, {name: np.zeros((), dtype)}, {})[OUT]))
    if at_zero != 0:
        raise ValueError(
            f"{op.function}: {name} is a {kind.kind}, but f(0) is {at_zero:g} with these "
            f"parameters, so the result would be dense; expected f(0) = 0, "
            f"or {name}.{kind.densify}()"
        )


def _values_at(source: Entries, wanted: Entries) -> NDArray[Any]:
    """The source's values at the other's places, and 0 where it stores none."""
    if source is wanted:
        return source.values
    have, want = source.places(), wanted.places()
    if all(map(np.array_equal, have, want)):
        return source.values
    # Not by a flat index, which may overflow. The sort is stable, so a shared place gives a pair
    # of neighbours with the source's first.
    both = [np.concatenate(pair) for pair in zip(have, want, strict=True)]
    order = np.lexsort(both[::-1])
    shared = np.logical_and.reduce([np.diff(index[order]) == 0 for index in both])
    found = np.zeros(wanted.values.shape, source.values.dtype)
    found[order[1:][shared] - len(source.values)] = source.values[order[:-1][shared]]
    return found
