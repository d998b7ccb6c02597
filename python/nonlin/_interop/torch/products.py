"""PyTorch's own matrix products, for the devices that stand for its tensors."""

import torch

from nonlin import _core
from nonlin._array.layouts import owner_of
from nonlin._array.types import Array, DType
from nonlin._device.device import Device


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
