"""Units, masks and gradients, which NumPy's conversion to an array would drop in silence."""

import functools
import importlib
import operator
from collections import UserList, deque
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

_PLAIN = {np.ndarray, float, int, bool, *np.sctypeDict.values()}
_SEQUENCES = (list, tuple, deque, UserList)

#: Takes what a message calls the value, and the value.
_Unwrap = Callable[[str, Any], Any]


def bare(function: str, name: str, value: Any) -> Any:
    """The true value of a dimensionless quantity or an angle. Any other unit, or a mask, raises."""
    return value if type(value) in _PLAIN else _bare(f"{function}: {name}", value)


def bare_array(function: str, name: str, value: Any) -> Any:
    """As np.asarray, but with `bare` applied at every depth."""
    if type(value) in _PLAIN:
        return np.asarray(value)
    try:
        return np.asarray(_bare_items(f"{function}: {name}", value))
    except RecursionError:
        raise ValueError("it is nested too deep") from None


def may_have_unit(value: object) -> bool:
    return type(value) not in _PLAIN and bool(_unwrap_for(type(value)))  # type: ignore[arg-type]


def _bare(subject: str, value: Any) -> Any:
    unwrap = _unwrap_for(type(value))  # type: ignore[arg-type]
    return unwrap(subject, value) if unwrap else value


def _bare_items(subject: str, value: Any) -> Any:
    value = _bare(subject, value)
    if isinstance(value, _SEQUENCES):
        return _bare_sequence(subject, value)
    # What `__array__` returns may have a mask, as a netCDF variable's does.
    return _bare(subject, np.asanyarray(value)) if hasattr(value, "__array__") else value


def _bare_sequence(subject: str, nested: Any) -> Any:
    """Level by level, so that no Python runs for each row of plain numbers."""
    items, shape, firsts = nested, [len(nested)], set()
    while (kinds := set(map(type, items))) and kinds <= {list, tuple}:
        if id(items[0]) in firsts:
            raise RecursionError
        firsts.add(id(items[0]))
        if len(lengths := set(map(len, items))) > 1:
            return nested  # For NumPy to refuse.
        items = functools.reduce(operator.iconcat, items, [])
        shape += lengths
    if kinds == {float}:  # This wins back most of the time that the search took.
        return np.fromiter(items, float, len(items)).reshape(shape)
    return nested if kinds <= _PLAIN else [_bare_items(subject, item) for item in nested]


def _refuse_mask(subject: str, value: Any) -> NoReturn:
    raise TypeError(
        f"{subject} is a masked array or holds one, whose mask would be lost; "
        "expected a plain array, such as its filled(). Softmax and logsumexp take a mask as where="
    )


def _refuse_unit(subject: str, unit: object, remedy: str) -> NoReturn:
    raise TypeError(
        f"{subject} has the unit {unit}, which would be lost; "
        f"expected the bare numbers, such as its {remedy}"
    ) from None


def _from_astropy(subject: str, quantity: Any) -> Any:
    units = importlib.import_module("astropy.units")
    try:
        return quantity.to_value(units.one, units.dimensionless_angles())
    except ValueError:
        _refuse_unit(subject, quantity.unit, "to_value(unit)")


def _from_astropy_column(subject: str, column: Any) -> Any:
    return column if column.unit is None else _bare(subject, column.quantity)


def _from_astropy_data(subject: str, data: Any) -> Any:
    if data.mask is not None:
        _refuse_mask(subject, data)
    return _bare(subject, data.data if data.unit is None else data.data << data.unit)


def _from_pint(subject: str, quantity: Any) -> Any:
    if not quantity.dimensionless:
        _refuse_unit(subject, quantity.units, "m_as(unit)")
    return _bare(subject, quantity.m_as("dimensionless"))


def _from_subclass(subject: str, array: Any) -> Any:
    if (unit := getattr(array, "units", getattr(array, "unit", None))) is not None:
        _refuse_unit(subject, unit, "view(numpy.ndarray)")
    return array


#: By a class's package and name, so that none has to be imported. The first that fits is used.
_UNWRAPS: dict[str, _Unwrap] = {
    "numpy.MaskedArray": _refuse_mask,
    "astropy.Masked": _refuse_mask,
    "astropy.Quantity": _from_astropy,
    "astropy.Column": _from_astropy_column,
    "astropy.NDData": _from_astropy_data,
    "pint.PlainQuantity": _from_pint,
    "numpy.ndarray": _from_subclass,
    # These have adapters, and come here only inside a list or as a Tensor's data.
    "xarray.AbstractArray": lambda subject, array: _bare(subject, array.data),
    "pandas.Series": lambda subject, series: _bare(subject, series.values),
    "pint_pandas.PintArray": lambda subject, array: _bare(subject, array.quantity),
    "dask.Array": lambda subject, array: _bare(subject, array.compute()),
    "nonlin.Tensor": lambda subject, tensor: tensor._as_constant(subject),
}


@functools.lru_cache(256)
def _unwrap_for(cls: type) -> _Unwrap | None:
    names = {f"{base.__module__.partition('.')[0]}.{base.__name__}" for base in cls.__mro__}
    return next((unwrap for name, unwrap in _UNWRAPS.items() if name in names), None)
