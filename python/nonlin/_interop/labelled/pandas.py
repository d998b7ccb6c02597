"""Series and DataFrames. A missing value is computed as NaN."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from nonlin._array.types import DType, real_arrays
from nonlin._array.units import bare, may_have_unit
from nonlin._interop.checks import check_real, type_name
from nonlin._interop.labelled.labels import Argument, AxisLabels, Library
from nonlin._ops.dispatch import package_of
from nonlin._ops.signature import Axes

_NULLABLE = {"float32": "Float32", "float64": "Float64"}


class _Pandas(Library):
    remedy = "reindex one of them, or pass its to_numpy()"

    def owns(self, value: object) -> bool:
        return package_of(value) == "pandas"

    def data(self, function: str, name: str, value: Any) -> Any:
        if not hasattr(value, "isna"):
            raise TypeError(f"{function}: {name} is a {type_name(value)}; expected an array")
        value = _without_units(function, name, value)
        stored = {_stored_type(function, part, own) for own, part in _dtypes(value, name).items()}
        # Columns of several types promote as the arrays of one call do.
        _, promoted = real_arrays(function, {str(dtype): np.empty(0, dtype) for dtype in stored})
        if _is_nullable(value) and np.asarray(value.isna()).any():
            return value.to_numpy(promoted, na_value=np.nan)
        return value.to_numpy(stored.pop() if len(stored) == 1 else promoted)

    def labels(self, value: Any) -> list[AxisLabels]:
        return [AxisLabels(None, index) for index in getattr(value, "axes", ())]

    def labelled(
        self, result: Any, axes: Axes, labels: Sequence[AxisLabels | None], given: list[Argument]
    ) -> Any:
        if not (isinstance(result, np.ndarray) and result.ndim <= 2 and any(labels)):
            return result
        indexes = [axis.keys if axis else None for axis in labels]
        wrapped = (pd.Series if result.ndim == 1 else pd.DataFrame)(result, *indexes, copy=False)
        if any(_is_nullable(array) for array, _ in given) and result.dtype.name in _NULLABLE:
            wrapped = wrapped.astype(_NULLABLE[result.dtype.name])
        if like := next((argument for argument in given if argument.axes == axes), None):
            wrapped.attrs = like.array.attrs
            if result.ndim == 1:
                wrapped.name = like.array.name
        return wrapped


def _without_units(function: str, name: str, value: Any) -> Any:
    """A column may hold a quantity, whose unit to_numpy() would drop."""
    if not isinstance(value, pd.DataFrame):
        held = getattr(value, "values", value)
        return pd.Series(bare(function, name, held), copy=False) if may_have_unit(held) else value
    # The blocks are private, but taking out each column of a wide frame would outlast the call.
    if not any(may_have_unit(block.values) for block in value._mgr.blocks):
        return value
    columns = [_without_units(function, f"{name}[{key!r}]", each) for key, each in value.items()]
    return pd.concat([column.reset_index(drop=True) for column in columns], axis=1)


def _dtypes(value: Any, name: str = "") -> dict[Any, str]:
    """Each type that it holds, and what a message calls a part of that type."""
    if not isinstance(value, pd.DataFrame):
        return {value.dtype: name}
    columns = dict(zip(value.dtypes, value.columns, strict=True))
    return {dtype: f"{name}[{column!r}]" for dtype, column in columns.items()}


def _is_nullable(value: Any) -> bool:
    return any(getattr(dtype, "na_value", None) is pd.NA for dtype in _dtypes(value))


def _stored_type(function: str, name: str, dtype: Any) -> DType:
    stored: DType = getattr(dtype, "numpy_dtype", dtype)
    check_real(function, name, stored)
    return stored


PANDAS = _Pandas()
call = PANDAS.call
