"""The arguments `need` and `out` of a backward that has several results."""

import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from nonlin._array.layouts import may_overlap
from nonlin._array.types import Array, DType
from nonlin._device.device import Device
from nonlin._device.outputs import checked_out
from nonlin._ops.dispatch import call
from nonlin._ops.op import Values
from nonlin._runtime.arguments import choice

Named = TypeVar("Named", bound=NamedTuple)


def named_gradients(kind: type[Named], op: Any, values: Values, need: object, out: object) -> Named:
    """Sets the op's field `need`, and calls it."""
    op.need = needed(op.function, need, kind._fields, values)
    found = call(op, values, outs_by_name(op.function, "out", out, op.need))
    return kind._make(map(found.get, kind._fields))


def needed(function: str, need: object, names: Sequence[str], values: Values) -> tuple[str, ...]:
    """Those of `names` that `need` lists, and that the call has."""
    if not np.iterable(need):
        raise TypeError(f"{function}: need is {need!r}; expected a collection of names")
    listed: Any = [need] if isinstance(need, str) else need
    chosen = {choice(function, "a name in need", name, names) for name in listed}
    return tuple(sorted(chosen.intersection(values)))


def outs_by_name(function: str, argument: str, outs: object, need: Collection[str]) -> Values:
    if outs is None:
        return {}
    if not isinstance(outs, Mapping):
        raise TypeError(
            f"{function}: {argument} is a {type(outs).__name__}; expected a dict of arrays"
        )
    for name in outs:
        if name not in need:
            raise ValueError(
                f"{function}: {argument} has the key {name!r}; "
                f"expected only gradients that are computed: {sorted(need)}"
            )
    return outs


def gradient_arrays(
    device: Device, function: str, like: Mapping[str, tuple[Array, DType]], outs: Values
) -> dict[str, Array]:
    """For each argument and type, its checked array among `outs`, or else a new one."""
    checked = {
        name: checked_out(device, function, outs[name], array.shape, dtype, f"out[{name!r}]")
        for name, (array, dtype) in like.items()
        if name in outs
    }
    for first, second in itertools.combinations(checked, 2):
        if may_overlap(checked[first], checked[second]):
            raise ValueError(
                f"{function}: out[{first!r}] overlaps out[{second!r}]; "
                "expected memory of its own for each"
            )
    return {n: checked[n] if n in checked else device.empty_like(*like[n]) for n in like}
