"""DataArrays and Variables. What they hold keeps its own kind, so Dask's stays lazy."""

import copy
from collections.abc import Hashable, Sequence
from itertools import count
from typing import Any

import xarray as xr

from nonlin._interop.checks import type_name
from nonlin._interop.labelled.labels import Argument, AxisLabels, Library
from nonlin._ops.dispatch import package_of
from nonlin._ops.op import Op, Values
from nonlin._ops.signature import Axes


class _Xarray(Library):
    remedy = "transpose, broadcast or align one of them, or pass its data"

    def owns(self, value: object) -> bool:
        # pandas too, or its labels would never be compared with these.
        return package_of(value) in ("xarray", "pandas")

    def data(self, function: str, name: str, value: Any) -> Any:
        if not isinstance(value, (xr.DataArray, xr.Variable)):
            advice = ", so use its map()" if isinstance(value, xr.Dataset) else ""
            raise TypeError(
                f"{function}: {name} is a {type_name(value)}; expected an xarray.DataArray{advice}"
            )
        return value.data

    def labels(self, value: Any) -> list[AxisLabels]:
        indexed = getattr(value, "xindexes", ())
        return [
            AxisLabels(dim, value[dim].to_index() if dim in indexed else None) for dim in value.dims
        ]

    def with_numbered_axes(self, op: Op, values: Values) -> Op:
        axis = getattr(op, "axis", None)
        is_several = isinstance(axis, (tuple, list))
        items = list(axis) if isinstance(axis, (tuple, list)) else [axis]
        if not any(isinstance(item, str) for item in items):
            return op
        # Axes pair up from the end, so those of the highest rank have all the names.
        dims = max((getattr(value, "dims", ()) for value in values.values()), key=len)
        for name in items:
            if isinstance(name, str) and name not in dims:
                raise ValueError(f"{op.function}: axis is {name!r}; expected one of {dims}")
        numbers = [
            dims.index(item) - len(dims) if isinstance(item, str) else item for item in items
        ]
        op = copy.copy(op)
        vars(op)["axis"] = tuple(numbers) if is_several else numbers[0]
        return op

    def labelled(
        self, result: Any, axes: Axes, labels: Sequence[AxisLabels | None], given: list[Argument]
    ) -> Any:
        if package_of(result) in ("nonlin", "torch"):  # xarray would take it off the tape.
            return result
        dims = _dims(labels)
        like = next((array for array, own in given if own == axes), None)
        attrs = None if like is None else like.attrs
        coords = [_coords(each, axes) for each in given if isinstance(each.array, xr.DataArray)]
        if not coords:
            return xr.Variable(dims, result, attrs)
        # As in xarray's arithmetic, a coordinate with no index is dropped where it conflicts.
        merged = xr.merge(coords, compat="minimal", join="exact") if coords[1:] else coords[0]
        wrapped = xr.DataArray(result, merged.coords, dims, attrs=attrs)
        wrapped.name = getattr(like, "name", None)  # The constructor would take a Dask array's.
        return wrapped


def _dims(labels: Sequence[AxisLabels | None]) -> list[Hashable]:
    """An axis that no argument names gets xarray's default name, or the next that is free."""
    dims = [axis.name if axis else None for axis in labels]
    for place, axis in enumerate(labels):
        if axis is None:
            dims[place] = next(f"dim_{i}" for i in count(place) if f"dim_{i}" not in dims)
    return dims


def _coords(argument: Argument, kept: Axes) -> Any:
    """A Dataset of those that lie along these axes only."""
    array, axes = argument
    gone = [dim for dim, axis in zip(array.dims, axes, strict=True) if axis not in kept]
    return array.coords.to_dataset().drop_dims(gone, errors="ignore")


call = _Xarray().call
