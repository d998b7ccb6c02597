"""Where a call runs: what allocates its results, and which backend fills them."""

import functools
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nonlin import _core
from nonlin._array.layouts import dense_strides, result_order
from nonlin._array.remote import RemoteArray
from nonlin._array.types import Array, DType, compute_type, real_array, real_arrays
from nonlin._core import Backend, BackendError

_BYTE = np.dtype(np.uint8)


class Device(ABC):
    #: "cpu", or "cuda:0" and so on.
    name: str
    #: The backends that can run here. The first is the default.
    backend_names: tuple[str, ...]

    @abstractmethod
    def named_backend(self, name: str) -> Backend: ...

    @abstractmethod
    def allocate(self, size: int) -> tuple[object, int]:
        """The owner and the address of so many new bytes."""

    @abstractmethod
    def load_blas(self) -> None: ...

    def admit(self, function: str, name: str, array: Array) -> Array:
        """An argument as a backend here can read it."""
        return array

    def check_holds(self, function: str, name: str, array: Array) -> None:  # noqa: B027
        """Raise unless a backend here can write this array."""

    @property
    def own_backend(self) -> Backend:
        """For copies and arithmetic, which use_backend() does not govern."""
        return self.named_backend(self.backend_names[0])

    def backend(self, function: str) -> Backend:
        chosen = _core.backend_choice.get() or self.backend_names[0]
        if chosen not in self.backend_names:
            raise BackendError(
                f"{function}: the backend is {chosen!r}, but the data is on {self.name}; "
                "move it with Tensor.to(), or use the backend 'auto'"
            )
        return self.named_backend(chosen)

    def array(self, function: str, name: str, value: object) -> Array:
        return self.admit(function, name, real_array(function, name, value))

    def arrays(self, function: str, values: Mapping[str, Any]) -> tuple[dict[str, Array], DType]:
        """The arguments as arrays, each in its own type, and the type that they promote to."""
        arrays, dtype = real_arrays(function, values)
        return {name: self.admit(function, name, array) for name, array in arrays.items()}, dtype

    def empty(self, shape: Sequence[int], dtype: DType) -> Array:
        return self._dense(shape, dtype, range(len(shape)))

    def empty_like(self, like: Array, dtype: DType) -> Array:
        return self._dense(like.shape, dtype, result_order(like))

    def product_type(self, dtype: DType) -> DType:
        """The type in which this device's library keeps a product of factors of this one."""
        return compute_type(dtype)

    def widens(self, dtype: DType) -> bool:
        """For a product type: whether `multiply` has to copy its factors to float32 first."""
        return False

    def scratch_matrix(self, rows: int, columns: int, dtype: DType) -> Array:
        """In the layout that `multiply` reads and writes fastest. Its rows may be padded."""
        return self.empty((rows, columns), dtype)

    def multiply(self, a: Array, b: Array, out: Array, accumulates: bool = False) -> None:
        """out = a @ b, or out += a @ b for one that is packed float32 or float64."""
        self.load_blas()
        self.own_backend.matmul(a, b, out, accumulates)

    def copy(self, array: Array, dtype: DType | None = None) -> Array:
        result = self.empty_like(array, np.dtype(array.dtype.type) if dtype is None else dtype)
        self.own_backend.copy(array, result)
        return result

    def in_c_order(self, array: Array) -> Array:
        if array.flags.c_contiguous:
            return array
        result = self.empty(array.shape, array.dtype)
        self.own_backend.copy(array, result)
        return result

    @contextmanager
    def checking_labels(self, labels: Array, check: Callable[[Any], None]) -> Iterator[None]:
        """Around a backend's call that may find a bad label, for which `check` then raises."""
        try:
            yield
        except IndexError:
            check(labels)
            raise

    def _dense(self, shape: Sequence[int], dtype: DType, order: Sequence[int]) -> Array:
        # NumPy refuses a shape whose size overflows.
        size = np.broadcast_to(np.empty((), dtype), shape).nbytes
        strides = dense_strides(shape, dtype.itemsize, order)
        return RemoteArray.at(self.name, *self.allocate(size), shape, strides, dtype)


class Host(Device):
    name = "cpu"
    backend_names = ("cpu",)

    def named_backend(self, name: str) -> Backend:
        return _core.cpu

    def allocate(self, size: int) -> tuple[NDArray[Any], int]:
        memory = _core.empty((size,), _BYTE)
        return memory, _core.address_of(memory)

    def load_blas(self) -> None:
        _load_openblas()

    def arrays(self, function: str, values: Mapping[str, Any]) -> tuple[dict[str, Array], DType]:
        return real_arrays(function, values)

    def empty(self, shape: Sequence[int], dtype: DType) -> Array:
        return _core.empty(shape, dtype)

    def empty_like(self, like: Array, dtype: DType) -> Array:
        return _core.new_result(like, dtype)


HOST = Host()


@functools.cache
def _load_openblas() -> None:
    # OpenBLAS starts a thread for each CPU as it loads, unless this says otherwise.
    setting = "OPENBLAS_NUM_THREADS"
    os.putenv(setting, "1")
    try:
        _core.load_openblas(str(Path(_core.__file__).with_name(_core.BLAS_FILE)))
    finally:
        if setting in os.environ:
            os.putenv(setting, os.environ[setting])
        else:
            os.unsetenv(setting)
