"""A tall array of which only some rows are stored."""

from typing import Any, NoReturn, SupportsIndex

import numpy as np
from numpy.typing import NDArray

from nonlin._array.shapes import Shape
from nonlin._array.types import DType, compute_type, is_float_type, real_array
from nonlin._runtime.arguments import integer

_FUNCTION = "SelectedRows"


class SelectedRows:
    """An array of `height` rows in which row `rows[i]` is `values[i]`, and the others are 0.

    Repeated rows add up, as in an embedding's gradient. `values` is not copied. An activation with
    f(0) = 0 takes one and returns one.
    """

    __module__ = "nonlin"
    __slots__ = ("_height", "_rows", "_values")

    def __init__(self, rows: Any, values: Any, height: SupportsIndex) -> None:
        self._height = integer(_FUNCTION, "height", height, 0, np.iinfo(np.int64).max)
        self._rows = _checked_rows(rows, self._height)
        # A view of our own, whose shape nobody else can set.
        self._values = np.asarray(real_array(_FUNCTION, "values", values)).view()
        if self._values.shape[:1] != self._rows.shape:
            raise ValueError(
                f"{_FUNCTION}: values has shape {self._values.shape}; "
                f"expected a first axis of {len(self._rows)}, the length of rows"
            )

    @property
    def rows(self) -> NDArray[np.int64]:
        return self._rows.view()

    @property
    def values(self) -> NDArray[Any]:
        return self._values.view()

    @property
    def height(self) -> int:
        return self._height

    @property
    def shape(self) -> Shape:
        """That of the dense array."""
        return (self._height, *self._values.shape[1:])

    @property
    def dtype(self) -> DType:
        return self._values.dtype

    def merged(self) -> "SelectedRows":
        """The same array with each row once, in rising order. This one, if it is so already."""
        if np.all(self._rows[1:] > self._rows[:-1]):
            return self
        order = np.argsort(self._rows, kind="stable")
        rows, values = self._rows[order], self._values[order]
        starts = np.flatnonzero(np.diff(rows, prepend=-1))
        if len(starts) < len(rows):
            values = _sums(values, starts)
        return SelectedRows(rows[starts], values, self._height)

    def to_dense(self) -> NDArray[Any]:
        """A new NumPy array of the whole height."""
        merged = self.merged()
        dense = np.zeros(self.shape, merged.dtype.type)
        dense[merged._rows] = merged._values
        return dense

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError("a SelectedRows never becomes dense by itself; call its to_dense()")

    def __repr__(self) -> str:
        return f"<SelectedRows of shape {self.shape}, {self.dtype}, {len(self._rows)} stored>"

    def __reduce__(self) -> tuple[Any, ...]:
        return SelectedRows, (self._rows, self._values, self._height)


def _checked_rows(given: object, height: int) -> NDArray[np.int64]:
    rows = np.asarray(real_array(_FUNCTION, "rows", given))
    if rows.size and rows.dtype.kind not in "iu":  # An empty list has no type.
        raise TypeError(f"{_FUNCTION}: rows has dtype {rows.dtype}; expected integers")
    if rows.ndim != 1:
        raise ValueError(f"{_FUNCTION}: rows has shape {rows.shape}; expected one axis")
    # A copy that nobody can write, so that the check holds for good. Too large turns negative.
    own = rows.astype(np.int64)
    own.flags.writeable = False
    if (bad := np.flatnonzero((own < 0) | (own >= height))).size:
        raise ValueError(
            f"{_FUNCTION}: rows[{bad[0]}] is {rows[bad[0]]}; "
            f"expected 0 or more, and less than the height, {height}"
        )
    return own


def _sums(values: NDArray[Any], starts: NDArray[Any]) -> NDArray[Any]:
    """Of the rows from each start to the next, which are overwritten. Integers widen to 64 bits."""
    is_float = is_float_type(values.dtype)
    wide = compute_type(values.dtype) if is_float else np.sum(values[:0]).dtype
    sums = values.astype(wide, copy=False)
    # In pairs, then pairs of pairs: numpy.add.reduceat walks down each column, which is slow.
    counts = np.diff(starts, append=len(values))
    first, end = np.repeat(starts, counts), np.repeat(starts + counts, counts)
    takers, step = np.arange(len(values)), 1
    with np.errstate(all="ignore"):
        while takers.size:
            leads_a_pair = (takers - first[takers]) % (2 * step) == 0
            takers = takers[leads_a_pair & (takers + step < end[takers])]
            sums[takers] += sums[takers + step]
            step *= 2
        return np.asarray(sums[starts], values.dtype.type if is_float else wide)
