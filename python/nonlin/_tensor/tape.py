"""What a Tensor remembers of how it was computed."""

import itertools
import weakref
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np

from nonlin._array.layouts import may_overlap, owner_of
from nonlin._array.shapes import Shape
from nonlin._array.types import Array, DType
from nonlin._device.gpu import device_name, device_named
from nonlin._ops.op import OUT, Op

is_taping = ContextVar("is_taping", default=True)


@contextmanager
def no_grad() -> Iterator[None]:
    """Tape nothing in this thread or task. Results then require no gradient."""
    token = is_taping.set(False)
    try:
        yield
    finally:
        is_taping.reset(token)


class _Watchers(dict[int, "weakref.ref[Saved]"]):
    """The saved values in one owner's memory. They keep it alive, and its id with it."""


_watchers: weakref.WeakValueDictionary[int, _Watchers] = weakref.WeakValueDictionary()
#: Stands for the owners that only pass memory on, as a DLPack capsule does. It may be anyone's.
_BORROWED = 0


def _owner_key(array: Array) -> int:
    owner = owner_of(array)
    is_known = isinstance(owner, np.ndarray) or type(owner).__module__.startswith("nonlin")
    return id(owner) if is_known else _BORROWED


#: By id, the owners of memory that another library can reach, and so write unnoticed.
_shared: weakref.WeakValueDictionary[int, object] = weakref.WeakValueDictionary()


class Saved:
    """A value that a gradient needs, and that knows whether it has been overwritten."""

    __slots__ = (
        "__weakref__", "array", "function", "is_preferred", "name", "overwritten_by", "value",
        "watchers",
    )  # fmt: skip

    def __init__(self, function: str, name: str, value: Any, array: Array | None) -> None:
        self.function, self.name, self.value, self.array = function, name, value, array
        #: Whether the gradient can do without it, as Op.prefers says.
        self.is_preferred = False
        self.overwritten_by: str | None = None
        self.watchers = _Watchers()
        if array is not None:
            self.watchers = _watchers.setdefault(_owner_key(array), self.watchers)
            self.watchers[id(self)] = weakref.ref(self)

    def keep_copy(self) -> None:
        """For a Tensor, in case of a write that nobody notices."""
        array = self.value._array
        self.value._array = device_named(device_name(array)).copy(array)

    def check(self, recorded_writer: str | None = None) -> None:
        if writer := self.overwritten_by or recorded_writer:
            raise RuntimeError(
                f"grad: {self.function} saved its {'result' if self.name == OUT else self.name}, "
                f"which {writer} has since overwritten; take the gradient before writing"
            )

    def __del__(self) -> None:
        self.watchers.pop(id(self), None)


def saved_in(arrays: Iterable[Array]) -> Iterator[Saved]:
    """The saved values that share memory with these."""
    for array in arrays if _watchers else ():
        key = _owner_key(array)
        for owner in list(_watchers.copy()) if key == _BORROWED else (key, _BORROWED):
            for reference in _watchers.get(owner, _Watchers()).copy().values():
                saved = reference()
                if saved and saved.array is not None and may_overlap(saved.array, array):
                    yield saved


def note_writes(function: str, arrays: Iterable[Array]) -> None:
    for saved in saved_in(arrays):
        saved.overwritten_by = function
        saved.watchers.pop(id(saved), None)


def is_shared(array: Array) -> bool:
    return (key := _owner_key(array)) == _BORROWED or key in _shared


def note_shared(array: Array) -> None:
    """From now on NumPy or another library can write to its memory."""
    if not is_shared(array):
        _shared[_owner_key(array)] = owner_of(array)
        for saved in saved_in([array]):
            if saved.is_preferred:
                saved.keep_copy()


node_numbers = itertools.count()


class Node:
    """A value that has a gradient. A leaf has no op."""

    __slots__ = ("__weakref__", "dtype", "number", "op", "parents", "result", "saved", "shape")

    def __init__(
        self,
        array: Array,
        op: Op | None = None,
        parents: Mapping[str, "Node"] | None = None,
        saved: Mapping[str, Saved] | None = None,
        result: str = OUT,
    ) -> None:
        self.shape: Shape = array.shape
        self.dtype: DType = array.dtype
        self.op, self.parents, self.saved = op, parents or {}, saved or {}
        #: Which of the op's results this is.
        self.result = result
        #: Higher than its parents'.
        self.number = next(node_numbers)
