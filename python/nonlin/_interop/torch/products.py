"""PyTorch's own matrix products, for the devices that stand for its tensors."""

import torch

from nonlin import _core
from nonlin._array.layouts import owner_of
from nonlin._array.types import Array, DType
from nonlin._device.device import Device
from nonlin._interop.torch import private

_CACHE_LINE = 64
#: Shorter rows stay packed, so that a kernel can take several at once.
_LONG_ROW = 1 << 14
#: BLAS goes over its result several times, so a part of that should stay in the cache. A part
#: with fewer columns would not pay for packing the first factor again.
_CACHED_BYTES, _FEWEST_COLUMNS = 4 << 20, 2048


class TorchProducts(Device):
    """They follow PyTorch's threads and its settings of precision."""

    def product_type(self, dtype: DType) -> DType:
        return dtype

    def multiply(self, a: Array, b: Array, out: Array, accumulates: bool = False) -> None:
        first, second, result = map(self._tensor_at, (a, b, out))
        dtype = torch.promote_types(first.dtype, second.dtype)
        if dtype.itemsize == 2 and self.widens(a.dtype):
            dtype = torch.float32
        first, second = first.to(dtype), second.to(dtype)
        # With `out`, autocast leaves a product alone.
        if result.dtype is not dtype:
            product = torch.mm(first, second, out=first.new_empty(result.shape))
            result.add_(product) if accumulates else result.copy_(product)
        elif accumulates:
            result.addmm_(first, second)
        else:
            torch.mm(first, second, out=result)

    def _tensor_at(self, array: Array) -> torch.Tensor:
        """A view if the memory is a tensor's and no axis is reversed, and otherwise a copy."""
        if not isinstance(owner_of(array), torch.Tensor) or min(array.strides) < 0:
            array = self.copy(array)
        owner: torch.Tensor = owner_of(array)
        size = array.dtype.itemsize
        # Not through untyped_storage(), after which autograd would not add to it in place.
        offset = (_core.address_of(array) - owner.data_ptr()) // size if array.size else 0
        steps = [stride // size for stride in array.strides]
        return owner.detach().as_strided(array.shape, steps, owner.storage_offset() + offset)


class TorchCpuProducts(TorchProducts):
    def widens(self, dtype: DType) -> bool:
        return not private.cpu_multiplies(getattr(torch, dtype.name))

    def scratch_matrix(self, rows: int, columns: int, dtype: DType) -> Array:
        """A row takes an odd number of cache lines, so that a column is spread over the cache."""
        line = _CACHE_LINE // dtype.itemsize
        pitch = (-(-columns // line) | 1) * line if columns > _LONG_ROW else columns
        return self.empty((rows, pitch), dtype)[:, :columns, ...]

    def multiply(self, a: Array, b: Array, out: Array, accumulates: bool = False) -> None:
        rows, columns = out.shape
        lines = _CACHED_BYTES // (max(rows, 1) * out.dtype.itemsize * _CACHE_LINE)
        # The parts share `a`, which may have to be converted for each. So none is smaller.
        step = max(lines * _CACHE_LINE, _FEWEST_COLUMNS, a.shape[1])
        for first in range(0, columns, step):
            part = slice(first, first + step)
            super().multiply(a, b[:, part, ...], out[:, part, ...], accumulates)
