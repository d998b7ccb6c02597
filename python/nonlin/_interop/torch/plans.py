"""PyTorch's tensors on the short path of _ops/plans.py."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from nonlin import _core
from nonlin._interop.torch import modes
from nonlin._ops.op import Op, Values
from nonlin._ops.plans import Kind


class TorchKind(Kind):
    #: Those follow PyTorch's number of threads, and take their results from a pool.
    plans_long_calls = False

    def __init__(self, array_of: Callable[[torch.Tensor], Any]) -> None:
        self._array_of = array_of

    def array_of(self, operand: Any) -> Any:
        return self._array_of(operand) if isinstance(operand, torch.Tensor) else operand

    def allocator(self, like: Any, result: Any) -> tuple[Any, Any]:
        return functools.partial(torch.empty_like, torch.empty_like(result)), torch.Tensor.data_ptr

    def finish(self, op: Op, values: Values, places: dict[str, int], result: Any) -> None:
        return None


def _describe(tensor: torch.Tensor) -> tuple[Any, ...] | None:
    """None unless it is small, its memory holds its values, and PyTorch need not see the call."""
    if (
        (tensor.requires_grad and torch.is_grad_enabled())
        or modes.is_watched()
        or tensor.numel() >= _core.MIN_TO_RELEASE_GIL
        or not tensor.is_cpu
        or tensor.is_neg()
    ):
        return None
    try:
        address = tensor.data_ptr()
        # Without memory, the address is just the offset.
        has_memory = address > 8 * tensor.storage_offset()
        return (address, tensor.dtype, tensor.shape, tensor.stride()) if has_memory else None
    except RuntimeError:  # It is sparse or nested.
        return None


for _kind in modes.PLAIN_TYPES:
    _core.key_by_layout(_kind, _describe)
for _kind in (torch.dtype, torch.Size):
    _core.key_by_identity(_kind)
