"""What a Tensor remembers of how it was computed."""

import itertools
import os
import threading
import weakref
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np

from nonlin import _core
from nonlin._array.layouts import may_overlap, owner_of
from nonlin._array.overlaps import OverlapIndex
from nonlin._array.shapes import Shape
from nonlin._array.types import Array, DType
from nonlin._device.gpu import device_name, device_named
from nonlin._device.recording import buffer_of
from nonlin._ops.op import OUT, Op

is_taping = ContextVar("is_taping", default=True)
_core.key_by_setting(is_taping)


@contextmanager
def no_grad() -> Iterator[None]:
    """Tape nothing in this thread or task. Results then require no gradient."""
    token = is_taping.set(False)
    try:
        yield
    finally:
        is_taping.reset(token)


def _is_intact(reference: "weakref.ref[Saved]") -> bool:
    return (saved := reference()) is not None and not saved.overwritten_by


#: The saved values by address. They wait in `_unindexed`, since most meet no write.
_index = OverlapIndex(_is_intact)
_unindexed: set["weakref.ref[Saved]"] = set()
_forget = _unindexed.discard
_lock = threading.RLock()
os.register_at_fork(
    before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
)

#: By id, the owners of memory that another library can reach, and so write unnoticed.
_shared: weakref.WeakValueDictionary[int, object] = weakref.WeakValueDictionary()


class Saved:
    """A value that a gradient needs, and that knows whether it has been overwritten."""

    __slots__ = (
        "__weakref__", "array", "function", "is_preferred", "is_tensor", "name", "overwritten_by",
        "value",
    )  # fmt: skip

    def __init__(self, function: str, name: str, value: Any, array: Array | None) -> None:
        self.function, self.name = function, name
        self.value, self.array = value, array
        #: Whether the gradient gets a Tensor of the value. Anything else is saved as a snapshot.
        self.is_tensor = value is array
        #: Whether the gradient can do without it, as Op.prefers says.
        self.is_preferred = False
        self.overwritten_by: str | None = None
        if array is not None:
            _unindexed.add(weakref.ref(self, _forget))

    def keep_copy(self) -> None:
        """For a Tensor, in case of a write that nobody notices."""
        self.value = device_named(device_name(self.value)).copy(self.value)

    def check(self, recorded_writer: str | None = None) -> None:
        if writer := self.overwritten_by or recorded_writer:
            raise RuntimeError(
                f"grad: {self.function} saved its {'result' if self.name == OUT else self.name}, "
                f"which {writer} has since overwritten; take the gradient before writing"
            )


def saved_in(arrays: Iterable[Array]) -> list[Saved]:
    """The saved values that share memory with these, and have not been overwritten."""
    found = []
    for array in arrays:
        with _lock:
            for reference in _unindexed.copy():
                _unindexed.discard(reference)
                if (saved := reference()) and saved.array is not None:
                    _index.add(saved.array, weakref.ref(saved))
            near = [reference() for reference in _index.near(array)]
        found += [saved for saved in near if saved and _overlap(saved.array, array)]
    return found


def _overlap(a: Any, b: Array) -> bool:
    # Each recording hands out the same addresses.
    return buffer_of(a) is buffer_of(b) and may_overlap(a, b)


def note_writes(function: str, arrays: Iterable[Array]) -> None:
    for saved in saved_in(arrays):
        saved.overwritten_by = function


def is_shared(array: Array) -> bool:
    owner = owner_of(array)
    # Any other owner only passes memory on, as a DLPack capsule does.
    is_known = isinstance(owner, np.ndarray) or type(owner).__module__.startswith("nonlin")
    return not is_known or id(owner) in _shared


def note_shared(array: Array, *, is_new: bool = False) -> None:
    """From now on NumPy or another library can write to its memory."""
    if not is_shared(array):
        _shared[id(owner_of(array))] = owner_of(array)
        for saved in () if is_new else saved_in([array]):
            if saved.is_preferred:
                saved.keep_copy()


node_numbers = itertools.count()


class Node:
    """A value that has a gradient. A leaf has no op."""

    __slots__ = (
        "__weakref__",
        "dtype",
        "number",
        "op",
        "parents",
        "residuals",
        "result",
        "saved",
        "shape",
    )

    def __init__(
        self,
        array: Array,
        op: Op | None = None,
        parents: Mapping[str, "Node"] | None = None,
        saved: Mapping[str, Saved] | None = None,
        result: str = OUT,
        residuals: Mapping[str, Array] | None = None,
    ) -> None:
        self.shape: Shape = array.shape
        self.dtype: DType = array.dtype
        self.op, self.parents, self.saved = op, parents or {}, saved or {}
        #: Which of the op's results this is.
        self.result = result
        #: For the op's first result, those of Op.with_residuals, until the first walk takes them.
        self.residuals = residuals or {}
        if residuals and op and op.stand_ins:
            self.saved = {
                n: s for n, s in self.saved.items() if op.stand_ins.get(n) not in residuals
            }
        #: Higher than its parents'.
        self.number = next(node_numbers)

    def take_residuals(self) -> Mapping[str, Array]:
        """Only those that stand in for a saved value stay for another walk."""
        taken, lasting = self.residuals, self.op.stand_ins.values() if self.op else ()
        self.residuals = {name: array for name, array in taken.items() if name in lasting}
        return taken


_core.key_by_attributes(Node, [])
