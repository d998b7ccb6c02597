"""Arrays to and from DLPack, with its rules for streams."""

import contextlib
import importlib
import sys
from typing import Any

import numpy as np

from nonlin import _core
from nonlin._array.layouts import dense_strides, owner_of
from nonlin._array.remote import RemoteArray
from nonlin._array.types import Array, DType
from nonlin._core import BackendError
from nonlin._device.borrowed import Borrowed
from nonlin._device.device import HOST
from nonlin._device.gpu import LEGACY_STREAM, device_name, device_named, transfer
from nonlin._runtime.cuda import cuda

CPU, _CUDA, _PINNED, _MANAGED = 1, 2, 3, 13
_CODES = {"i": 0, "u": 1, "f": 2, "b": 6}
_BFLOAT = 4
_NO_ORDERING = -1


def bfloat16(function: str) -> DType:
    try:
        module = sys.modules.get("ml_dtypes") or importlib.import_module("ml_dtypes")
        dtype: DType = np.dtype(module.bfloat16)
    except ImportError:
        raise TypeError(f"{function}: bfloat16 needs the package ml_dtypes; install it") from None
    return dtype


def device_of(array: Array) -> tuple[int, int]:
    index = device_name(array).partition(":")[2]
    return (_CUDA, int(index)) if index else (CPU, 0)


def imported(function: str, source: Any, stream: int | None = None) -> Array:
    """A view of another library's array. On a GPU, its producer makes our stream wait for it.

    That is the legacy default stream, unless `stream` gives the producer's own.
    """
    if not hasattr(source, "__dlpack_device__"):
        raise TypeError(
            f"{function}: got a {type(source).__name__}, which is on no device; "
            "expected an array with memory, such as JAX's are outside jit, grad and vmap"
        )
    device_type = source.__dlpack_device__()[0]
    if device_type not in (CPU, _CUDA, _PINNED, _MANAGED):
        raise BackendError(
            f"{function}: the array is on DLPack's device type {int(device_type)}; "
            "expected the CPU or CUDA, so move it there"
        )
    on_gpu = device_type in (_CUDA, _MANAGED)
    options = {"stream": stream or LEGACY_STREAM} if on_gpu else {}
    # PyTorch exports a tensor only while its GPU is the current one.
    torch: Any = sys.modules.get("torch")
    is_torchs = on_gpu and torch and isinstance(source, torch.Tensor)
    with torch.cuda.device_of(source) if is_torchs else contextlib.nullcontext():
        try:
            capsule = source.__dlpack__(max_version=(1, 0), **options)
        except TypeError:  # The protocol's way to find a producer from before version 1.
            capsule = source.__dlpack__(**options)
    owner, address, (_, index), dl_type, shape, steps, writable = _core.from_capsule(capsule)
    dtype = _dtype(function, *dl_type)
    steps = dense_strides(shape, 1, range(len(shape))) if steps is None else steps
    # CuPy divides a negative stride by the item's size as if it had no sign. Wrapping undoes that.
    strides = [(step * dtype.itemsize + 2**63) % 2**64 - 2**63 for step in steps]
    if not on_gpu:
        return _core.array_at(owner, address, shape, strides, dtype, writable)
    if stream is None:
        owner = Borrowed(owner, index)
    return RemoteArray.at(f"cuda:{index}", owner, address, shape, strides, dtype, writable=writable)


def exported(
    array: Array,
    stream: int | None,
    max_version: tuple[int, int] | None,
    dl_device: tuple[int, int] | None,
    copy: bool | None,
) -> object:
    """A capsule, for the arguments of __dlpack__."""
    versioned = max_version is not None and max_version[0] >= 1
    target = device_of(array) if dl_device is None else tuple(dl_device)
    if target not in (device_of(array), (CPU, 0)):
        raise BufferError(
            f"__dlpack__: dl_device is {dl_device}; expected the tensor's, or the CPU"
        )
    if stream is not None and (target[0] == CPU or stream == 0 or stream < _NO_ORDERING):
        expected = "None on the CPU" if target[0] == CPU else "-1, 1, 2 or a stream's address"
        raise ValueError(f"__dlpack__: stream is {stream}; expected {expected}")

    moves = target != device_of(array)
    must_copy = (
        moves
        or any(stride % array.dtype.itemsize for stride in array.strides)
        or not (versioned or array.flags.writeable)
    )
    if must_copy and copy is False:
        raise BufferError("__dlpack__: copy is False, but this device or layout needs a copy")
    # Some consumers end the process on a negative stride.
    copies = must_copy or (min(array.strides, default=0) < 0 if copy is None else copy)
    if copies:
        array = transfer(array, HOST) if moves else device_named(device_name(array)).copy(array)

    if stream not in (None, LEGACY_STREAM):
        lend(array)
        if stream is not None and stream != _NO_ORDERING:
            cuda.order(target[1], LEGACY_STREAM, stream)
    code = _BFLOAT if array.dtype.name == "bfloat16" else _CODES[array.dtype.kind]
    read_only = not array.flags.writeable
    return _core.to_capsule(array, device_of(array), code, versioned, read_only, bool(copies))


def lend(array: Array) -> None:
    """Let a stream that is not ours use a GPU array."""
    if isinstance(memory := owner_of(array), cuda.Memory):
        memory.share()


def _dtype(function: str, code: int, bits: int, lanes: int) -> DType:
    if (code, bits, lanes) == (_BFLOAT, 16, 1):
        return bfloat16(function)
    for dtype in map(np.dtype, "?bhiqBHIQefd"):
        if (code, bits, lanes) == (_CODES[dtype.kind], 8 * dtype.itemsize, 1):
            return np.dtype(dtype.name)
    raise TypeError(
        f"{function}: the array has DLPack's type code {code}, with {lanes} x {bits} bits; "
        "expected float16, bfloat16, float32, float64, integers or booleans"
    )
