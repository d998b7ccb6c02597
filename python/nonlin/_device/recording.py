"""A device that runs nothing: it hands out placeholders, and lists the calls to its backends."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from nonlin import _core
from nonlin._array import trees
from nonlin._array.layouts import extent
from nonlin._array.remote import RemoteArray
from nonlin._array.types import Array
from nonlin._core import Backend
from nonlin._device.device import Device

#: No memory has an address this high.
_FIRST_ADDRESS = 1 << 62
#: On a GPU, the order of a sum depends on whether the data is aligned to this.
PACK_BYTES = 16


@dataclass(eq=False)
class Buffer:
    """The owner of placeholders: addresses with no memory behind them."""

    address: int
    size: int


def buffer_of(array: object) -> Buffer | None:
    owner = array.owner if isinstance(array, RemoteArray) else None
    return owner if isinstance(owner, Buffer) else None


def is_array(value: object) -> bool:
    return isinstance(value, (np.ndarray, RemoteArray))


@dataclass(eq=False)
class Step:
    """A call to a backend."""

    backend: str
    method: str
    args: tuple[Any, ...]
    #: Labels that the call checks, and what raises the error for a bad one.
    labels: tuple[Array, Callable[[Any], None]] | None = None

    @property
    def reads(self) -> list[Array]:
        return self._arrays(written=False)

    @property
    def writes(self) -> list[Array]:
        return self._arrays(written=True)

    @property
    def has_labels(self) -> bool:
        return self.method == "rows" and self.args[10] is not None

    def _arrays(self, *, written: bool) -> list[Array]:
        kinds = _core.IS_WRITTEN[self.method]
        args = [arg for arg, kind in zip(self.args, kinds, strict=True) if kind == written]
        return list(filter(is_array, trees.leaves(args)))


class Recording(Device):
    def __init__(self, real: Device) -> None:
        self.real, self.name, self.backend_names = real, real.name, real.backend_names
        self.steps: list[Step] = []
        self.buffers: set[Buffer] = set()
        self._next_address = _FIRST_ADDRESS

    def named_backend(self, name: str) -> Backend:
        return cast(Backend, _Recorder(self.steps, name))

    def allocate(self, size: int) -> tuple[Buffer, int]:
        buffer = Buffer(self._next_address, size)
        self.buffers.add(buffer)
        self._next_address += (size // 4096 + 2) * 4096
        return buffer, buffer.address

    def placeholder(self, array: Array) -> RemoteArray:
        """A placeholder with the same strides and alignment."""
        before, size = extent(array)
        skew = (_core.address_of(array) - before) % PACK_BYTES
        buffer, address = self.allocate(skew + size)
        address += skew
        layout = array.shape, array.strides, array.dtype
        writable = array.flags.writeable
        return RemoteArray.at(self.name, buffer, address + before, *layout, writable=writable)

    def load_blas(self) -> None:
        self.real.load_blas()

    def admit(self, function: str, name: str, array: Array) -> Array:
        return self.real.admit(function, name, array)

    def check_holds(self, function: str, name: str, array: Array) -> None:
        self.real.check_holds(function, name, array)

    @contextmanager
    def checking_labels(self, labels: Array, check: Callable[[Any], None]) -> Iterator[None]:
        yield
        # A GPU does not check, and probabilities are no labels.
        if self.name == "cpu" and self.steps[-1].has_labels:
            self.steps[-1].labels = labels, check


class _Recorder:
    def __init__(self, steps: list[Step], backend: str) -> None:
        self._steps, self._backend = steps, backend

    def __getattr__(self, method: str) -> Callable[..., None]:
        return lambda *args: self._steps.append(Step(self._backend, method, args))
