"""PyTorch's tensors as arrays and back, without a copy, and an op run on them."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch

from nonlin._array.layouts import dense_strides, result_order
from nonlin._array.remote import RemoteArray
from nonlin._array.shapes import Shape
from nonlin._array.types import Array, DType, real_array
from nonlin._core import BackendError, array_at, limit_threads
from nonlin._device.device import Device, Host
from nonlin._device.dlpack import bfloat16
from nonlin._interop.checks import check_real
from nonlin._interop.torch import private, storages
from nonlin._interop.torch.gpus import gpu_of, torch_type
from nonlin._interop.torch.plans import TorchKind
from nonlin._interop.torch.products import TorchCpuProducts
from nonlin._ops.op import Op, Values
from nonlin._ops.plans import Run, observed, planned

_NUMPY_TYPES: dict[torch.dtype, DType] = {
    getattr(torch, dtype.name): np.dtype(dtype.name) for dtype in map(np.dtype, "?bhiqBHIQefd")
}


def check_tensor(function: str, name: str, tensor: torch.Tensor) -> None:
    if tensor.layout is not torch.strided or tensor.is_nested:
        found = "is nested" if tensor.is_nested else f"has the layout {tensor.layout}"
        raise TypeError(f"{function}: {name} {found}; expected a dense tensor")
    if tensor.dtype is torch.bfloat16:
        bfloat16(function)
    elif tensor.dtype not in _NUMPY_TYPES:
        check_real(function, name, tensor.dtype)
    if not (tensor.is_cpu or (tensor.is_cuda and not torch.version.hip)):
        raise BackendError(
            f"{function}: {name} is on the device {tensor.device}; expected the CPU or an NVIDIA "
            "GPU, so move it there"
        )


def array_of(function: str, name: str, tensor: torch.Tensor) -> Array:
    """Not by numpy(), after which the tensor's storage could never be resized."""
    if tensor.is_neg() or private.is_zero_tensor(tensor):  # Its memory does not hold its values.
        tensor = tensor.clone()
    dtype = _NUMPY_TYPES.get(tensor.dtype) or bfloat16(function)
    address, item_size = tensor.data_ptr(), dtype.itemsize
    if address == tensor.storage_offset() * item_size and tensor.numel():
        raise ValueError(f"{function}: {name} has had its storage freed; expected one with data")
    strides = [step * item_size for step in tensor.stride()]
    if tensor.is_cpu:
        return array_at(tensor, address, tensor.shape, strides, dtype, True)
    return RemoteArray.at(
        f"cuda:{tensor.get_device()}", tensor, address, tensor.shape, strides, dtype
    )


def tensor_of(result: Array) -> torch.Tensor:
    """Of a new array. It is no view to autograd, which would forbid changing it in place."""
    if isinstance(result, RemoteArray):
        memory: torch.Tensor = result.owner
        steps = tuple([stride // result.dtype.itemsize for stride in result.strides])
        dtype = torch_type(result.dtype)
        if (memory.dtype, memory.shape, memory.stride()) == (dtype, result.shape, steps):
            return memory
        return memory.new_empty(0, dtype=dtype).set_(
            memory.untyped_storage(), 0, result.shape, steps
        )
    if not isinstance(result.base, torch.Tensor):  # A view, or NumPy's own.
        result = np.asarray(_HOST.copy(result))
    return result.base


def as_tensor(function: str, name: str, value: object) -> torch.Tensor:
    """For PyTorch's own operators. A list or an array is copied, as it may have any layout."""
    if isinstance(value, torch.Tensor):
        return value
    array = np.asarray(real_array(function, name, value))
    array = array.astype(array.dtype.newbyteorder("="), order="C")
    # Under the compiler, only from_numpy() makes a constant with values.
    if array.dtype.kind == "V":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


class _Host(TorchCpuProducts, Host):
    """Each array that it allocates is a view of a tensor, its `base`."""

    def __init__(self, allocate: Callable[..., torch.Tensor]) -> None:
        self._allocate = allocate

    def empty(self, shape: Sequence[int], dtype: DType, order: Shape = ()) -> Array:
        shape, steps, kind, size, strides = _layout(tuple(shape), dtype, order)
        tensor = self._allocate(shape, steps, kind, size)
        return array_at(tensor, tensor.data_ptr(), shape, strides, dtype, True)

    def empty_like(self, like: Array, dtype: DType) -> Array:
        order = () if like.flags.c_contiguous else tuple(result_order(like))
        return self.empty(like.shape, dtype, order)


_HOST = _Host(storages.empty)
#: Beside matrix products a page fault costs little, and kept memory would add to a model's peak.
_HOST_FOR_PRODUCTS = _Host(storages.unkept)


@functools.lru_cache(256)
def _layout(
    shape: Shape, dtype: DType, order: Shape
) -> tuple[Shape, Shape, torch.dtype, int, Shape]:
    # NumPy refuses a shape whose size overflows, and makes Python's integers of its lengths.
    like = np.broadcast_to(np.empty((), dtype), shape)
    steps = tuple(dense_strides(like.shape, 1, order or range(like.ndim)))
    strides = tuple(step * dtype.itemsize for step in steps)
    return like.shape, steps, getattr(torch, dtype.name), like.nbytes, strides


def device_for(values: Iterable[object]) -> Device:
    """The device itself refuses what lies elsewhere."""
    for value in values:
        if isinstance(value, torch.Tensor) and not value.is_cpu:
            return gpu_of(value)
    return _HOST


@planned
def run(op: Op, values: Values, outs: Values) -> dict[str, Any]:
    """Below autograd, which learns only that the tensors among `outs` have changed."""
    device = device_for((*outs.values(), *values.values()))
    if device is _HOST and op.uses_library_products:
        device = _HOST_FOR_PRODUCTS
    limit = limit_threads(torch.get_num_threads())
    try:
        results = op.compute(device, _arrays(op.function, values), _arrays(op.function, outs))
    finally:
        limit_threads(limit)
    for out in outs.values():
        if isinstance(out, torch.Tensor):
            torch.autograd.graph.increment_version(out)
    tensors = {name: outs[name] if name in outs else tensor_of(a) for name, a in results.items()}
    if (runs := observed.get()) is not None:
        kind = TorchKind(functools.partial(array_of, op.function, "an operand"), device)
        runs.append(Run(kind, op, values, outs, tensors))
    return tensors


def _arrays(function: str, values: Values) -> dict[str, Any]:
    return {
        name: array_of(function, name, value) if isinstance(value, torch.Tensor) else value
        for name, value in values.items()
    }
