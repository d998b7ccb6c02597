"""Arrays that the host cannot read: those on a GPU, and those of a graph that is being recorded."""

from collections.abc import Sequence
from types import EllipsisType
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from nonlin import _core


class RemoteArray:
    """As much of an ndarray as a call needs, over memory that `owner` keeps alive.

    `layout` is an ndarray at the remote address, so that NumPy works out views and overlaps.
    Reading an element of it would crash: it must never reach the user, or a function that copies.
    """

    __slots__ = ("device", "layout", "owner")
    __iter__ = None

    def __init__(self, layout: NDArray[Any], device: str, owner: object) -> None:
        self.layout, self.device, self.owner = layout, device, owner

    @classmethod
    def at(
        cls,
        device: str,
        owner: object,
        address: int,
        shape: Sequence[int],
        strides: Sequence[int],
        dtype: np.dtype[Any],
        *,
        writable: bool = True,
    ) -> "RemoteArray":
        layout = _core.array_at(owner, address, shape, strides, dtype, writable)
        return cls(layout.view(_Unprintable), device, owner)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.layout.shape

    @property
    def strides(self) -> tuple[int, ...]:
        return self.layout.strides

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.layout.dtype

    @property
    def ndim(self) -> int:
        return self.layout.ndim

    @property
    def size(self) -> int:
        return self.layout.size

    @property
    def nbytes(self) -> int:
        return self.layout.nbytes

    @property
    def flags(self) -> Any:
        return self.layout.flags

    def __getitem__(self, index: tuple[slice | EllipsisType | int | None, ...]) -> "RemoteArray":
        """With an ellipsis among them, these give a view and read nothing."""
        assert ... in index
        return self._view(self.layout[index])

    def transpose(self, axes: Sequence[int] | None = None) -> "RemoteArray":
        return self._view(self.layout.transpose(axes))

    def broadcast_to(self, shape: Sequence[int]) -> "RemoteArray":
        return self._view(np.broadcast_to(self.layout, shape, subok=True))

    def reshape(self, shape: Sequence[int]) -> "RemoteArray":
        if not self.flags.c_contiguous:
            raise ValueError("only a C-contiguous array can be reshaped without a copy")
        return self._view(self.layout.reshape(shape))

    def _view(self, layout: NDArray[Any]) -> "RemoteArray":
        return RemoteArray(layout, self.device, self.owner)

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError("the host cannot read this array")


class _Unprintable(np.ndarray[Any, Any]):
    """Debuggers and tracebacks print what they find."""

    def __repr__(self) -> str:
        return f"<layout {self.shape} {self.dtype}>"

    __str__ = __repr__
