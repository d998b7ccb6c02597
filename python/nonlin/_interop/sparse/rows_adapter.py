"""SelectedRows: an entry is a whole row."""

import functools
from typing import Any

from nonlin._interop.sparse.entries import Entries, Places, call_sparse
from nonlin._interop.sparse.selected_rows import SelectedRows


class _Rows(Entries):
    kind, densify = "SelectedRows", "to_dense"

    def __init__(self, array: SelectedRows) -> None:
        self._merged = array.merged()
        self.values = self._merged.values

    @staticmethod
    def takes(value: object) -> bool:
        return isinstance(value, SelectedRows)

    def places(self) -> Places:
        return (self._merged.rows,)

    def with_values(self, values: Any) -> SelectedRows:
        return SelectedRows(self._merged.rows, values, self._merged.height)


call = functools.partial(call_sparse, _Rows)
