"""A GPU as PyTorch uses it: with its current stream, and with its allocator for all memory."""

import functools
from collections.abc import Sequence

import torch

from nonlin._array.layouts import dense_strides
from nonlin._array.remote import RemoteArray
from nonlin._array.types import Array, DType
from nonlin._device.gpu import Gpu
from nonlin._interop.torch import private
from nonlin._interop.torch.products import TorchProducts


class TorchGpu(TorchProducts, Gpu):
    """The owner of each array that it makes is a tensor of that very layout."""

    def __init__(self, device: torch.device, index: int, stream: int) -> None:
        super().__init__(index, stream, functools.partial(allocate, device))
        self.device = device

    def _dense(self, shape: Sequence[int], dtype: DType, order: Sequence[int]) -> Array:
        steps = dense_strides(shape, 1, order)
        tensor = torch.empty_strided(shape, steps, dtype=torch_type(dtype), device=self.device)
        strides = [step * dtype.itemsize for step in steps]
        return RemoteArray.at(self.name, tensor, tensor.data_ptr(), shape, strides, dtype)


@functools.cache
def torch_type(dtype: DType) -> torch.dtype:
    return getattr(torch, dtype.name)


def allocate(device: torch.device, size: int) -> tuple[torch.Tensor, int]:
    memory = torch.empty(size, dtype=torch.uint8, device=device)
    return memory, memory.data_ptr()


_gpu = functools.lru_cache(256)(TorchGpu)


def gpu_of(tensor: torch.Tensor) -> TorchGpu:
    index = tensor.get_device()
    return _gpu(tensor.device, index, private.current_stream(index))
