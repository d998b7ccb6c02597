"""scipy.sparse. No format goes by way of one that takes memory for each row, unless it does too."""

import functools
from typing import Any

import numpy as np
import scipy.sparse

from nonlin._interop.sparse.entries import Entries, Places, call_sparse


class _Stored(Entries):
    kind, densify = "scipy.sparse array or matrix", "toarray"

    def __init__(self, array: Any) -> None:
        self._format = array.format
        # These two have no array of values.
        array = array.tocoo() if array.format in ("lil", "dok") else array
        if array.format != "dia" and not array.has_canonical_format:
            array = array.copy()
            array.sum_duplicates()
        self._merged = array
        self.values = array.data.reshape(-1)

    @staticmethod
    def takes(value: object) -> bool:
        return bool(scipy.sparse.issparse(value))

    def places(self) -> Places:
        merged = self._merged
        if merged.format != "dia":
            return tuple(merged.tocoo(copy=False).coords)
        # The padding of a diagonal gets places outside the array, where it does no harm.
        columns = np.broadcast_to(np.arange(merged.data.shape[1]), merged.data.shape)
        return (columns - merged.offsets[:, None]).reshape(-1), columns.reshape(-1)

    def with_values(self, values: Any) -> Any:
        merged = self._merged
        # The indices are copied, since SciPy's methods change them in place.
        if merged.format == "coo":
            indices: tuple[Any, ...] = (tuple(index.copy() for index in merged.coords),)
        elif merged.format == "dia":
            indices = (merged.offsets.copy(),)
        else:
            indices = merged.indices.copy(), merged.indptr.copy()
        result = type(merged)((values.reshape(merged.data.shape), *indices), shape=merged.shape)
        if merged.format != "dia":
            result.has_canonical_format = True
        return result.asformat(self._format)


call = functools.partial(call_sparse, _Stored)
