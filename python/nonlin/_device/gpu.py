"""A GPU as a device."""

import functools
import re
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nonlin import _core
from nonlin._array.layouts import owner_of, result_order
from nonlin._array.remote import RemoteArray
from nonlin._array.types import Array
from nonlin._core import Backend, BackendError, Kernel, Pass
from nonlin._device.device import HOST, Device
from nonlin._runtime.cuda import cuda, load_cublas, load_cudnn

LEGACY_STREAM = 1


class Gpu(Device):
    """Another library's arrays come with its stream, and with its way to allocate."""

    backend_names = ("cuda", "cudnn")

    def __init__(
        self,
        index: int,
        stream: int = LEGACY_STREAM,
        allocate: Callable[[int], tuple[object, int]] | None = None,
    ) -> None:
        self.name = f"cuda:{index}"
        self.index, self.stream, self._allocate = index, stream or LEGACY_STREAM, allocate

    def named_backend(self, name: str) -> Backend:
        if name == "cuda":
            return cuda.backend(self.index, self.stream, self._allocate)
        load_cudnn()
        return cuda.cudnn_backend(self.index, self.stream, self._allocate)

    def allocate(self, size: int) -> tuple[object, int]:
        if self._allocate:
            return self._allocate(size)
        memory = cuda.Memory(self.index, size, self.stream)
        return memory, memory.address

    def load_blas(self) -> None:
        load_cublas()

    def admit(self, function: str, name: str, array: Array) -> Array:
        return admitted(self, function, name, array)

    def check_holds(self, function: str, name: str, array: Array) -> None:
        if device_name(array) != self.name:
            raise mixed_devices(function, name, device_name(array), self.name)


def admitted(device: Device, function: str, name: str, array: Array) -> Array:
    """For a GPU, or a recording of one."""
    if not (isinstance(array, np.ndarray) and array.ndim == 0):
        device.check_holds(function, name, array)
        return array
    # A number travels as a kernel's argument, since an upload might wait for the stream.
    # Its bytes are the first of a float64, which the kernel stores as it is.
    dtype, carrier = np.dtype(array.dtype.type), np.zeros(1)
    carrier.view(dtype)[0] = array
    stored = device.empty((), carrier.dtype)
    fill = Kernel("constant", carrier.tolist(), Pass.forward)
    device.own_backend.elementwise([(fill, (stored,))], [stored])
    return RemoteArray.at(device.name, owner_of(stored), _core.address_of(stored), (), (), dtype)


def mixed_devices(function: str, name: str, found: str, expected: str) -> BackendError:
    return BackendError(
        f"{function}: {name} is on {found}, but other data is on {expected}; data never moves by "
        f"itself, so move it first, as with nonlin.Tensor(...).to({expected!r})"
    )


def device_name(array: Array) -> str:
    return array.device if isinstance(array, RemoteArray) else HOST.name


@functools.cache
def device_named(name: str) -> Device:
    return HOST if name == HOST.name else Gpu(int(name.partition(":")[2]))


def checked_device(function: str, name: object) -> Device:
    expected = "expected 'cpu', 'cuda', 'cuda:1' and so on"
    if not isinstance(name, str):
        raise TypeError(f"{function}: device is {name!r}; {expected}")
    if name == HOST.name:
        return HOST
    if not (match := re.fullmatch(r"cuda(?::([0-9]{1,9}))?", name)):
        raise ValueError(f"{function}: device is {name!r}; {expected}")
    try:
        index, count = int(match[1] or 0), cuda.device_count()
    except BackendError as error:
        raise BackendError(f"{function}: device is {name!r}, but {error}") from None
    if index >= count:
        raise BackendError(f"{function}: device is {name!r}; expected up to cuda:{count - 1}")
    return device_named(f"cuda:{index}")


def transfer(array: Array, target: Device) -> Array:
    """A copy on another device, with the axes in the same order in memory."""
    source, order = device_named(device_name(array)), result_order(array)
    packed = source.in_c_order(array.transpose(order))
    moved = target.empty(packed.shape, packed.dtype)
    if isinstance(source, Gpu) and isinstance(target, Gpu):
        addresses = _core.address_of(packed), _core.address_of(moved)
        cuda.move(source.index, addresses[0], target.index, addresses[1], moved.nbytes)
    elif isinstance(source, Gpu):
        cuda.download(source.index, _core.address_of(packed), _bytes(moved))
    elif isinstance(target, Gpu):
        cuda.upload(_bytes(packed), target.index, _core.address_of(moved))
    return moved.transpose([order.index(axis) for axis in range(array.ndim)])


def _bytes(array: Array) -> NDArray[Any]:
    return np.asarray(array).reshape(-1).view(np.uint8)
