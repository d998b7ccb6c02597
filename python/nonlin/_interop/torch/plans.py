"""PyTorch's tensors on the short path of _ops/plans.py."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from nonlin import _core
from nonlin._device.device import Device
from nonlin._interop.torch import modes, private
from nonlin._interop.torch.gpus import TorchGpu
from nonlin._ops.op import Op, Values
from nonlin._ops.plans import Kind


class TorchKind(Kind):
    def __init__(self, array_of: Callable[[torch.Tensor], Any], device: Device) -> None:
        self._array_of = array_of
        self.gpu = device if isinstance(device, TorchGpu) else None
        # On the CPU those follow PyTorch's number of threads, and take their results from a pool.
        self.plans_long_calls = self.gpu is not None

    def array_of(self, operand: Any) -> Any:
        return self._array_of(operand) if isinstance(operand, torch.Tensor) else operand

    def allocator(self, like: Any, result: Any) -> tuple[Any, Any]:
        if not isinstance(self.gpu, TorchGpu):
            make = functools.partial(torch.empty_like, torch.empty_like(result))
        elif result is None:
            make = functools.partial(torch.empty, like, dtype=torch.uint8, device=self.gpu.device)
        else:
            layout = tuple(result.shape), result.stride()
            make = functools.partial(
                torch.empty_strided, *layout, dtype=result.dtype, device=result.device
            )
        return make, torch.Tensor.data_ptr

    def finish(self, op: Op, values: Values, places: dict[str, int], result: Any) -> None:
        return None


def _describe(tensor: torch.Tensor) -> tuple[Any, ...] | None:
    """None unless its memory holds its values, PyTorch need not see the call, and a plan pays."""
    if (tensor.requires_grad and torch.is_grad_enabled()) or modes.is_watched() or tensor.is_neg():
        return None
    if tensor.is_cpu:
        if tensor.numel() >= _core.MIN_TO_RELEASE_GIL:
            return None
        index = stream = None
    elif tensor.is_cuda:
        index = tensor.get_device()
        stream = private.current_stream(index)
    else:
        return None
    try:
        address = tensor.data_ptr()
        # Without memory, the address is just the offset.
        if address <= 8 * tensor.storage_offset():
            return None
        return address, tensor.dtype, tensor.shape, tensor.stride(), index, stream
    except RuntimeError:  # It is sparse or nested.
        return None


for _kind in modes.PLAIN_TYPES:
    _core.key_by_layout(_kind, _describe)
for _kind in (torch.dtype, torch.Size):
    _core.key_by_identity(_kind)
