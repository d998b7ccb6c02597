"""PyTorch's tensors on the short path of _ops/plans.py."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from nonlin import _core
from nonlin._device.device import Device
from nonlin._interop.torch import modes, private, storages
from nonlin._interop.torch.gpus import TorchGpu
from nonlin._ops.plans import Finish, Kind, Run


class TorchKind(Kind):
    #: If the call has become a node of autograd, what makes one of the results and then the values.
    attach: Callable[..., Any] | None = None

    def __init__(self, array_of: Callable[[torch.Tensor], Any], device: Device) -> None:
        self._array_of, self.max_threads = array_of, torch.get_num_threads()
        self.gpu = device if isinstance(device, TorchGpu) else None

    def array_of(self, operand: Any) -> Any:
        return self._array_of(operand) if isinstance(operand, torch.Tensor) else operand

    def allocator(self, like: Any, result: Any) -> tuple[Any, Any]:
        layout = tuple(result.shape), result.stride()
        if self.gpu:
            make = functools.partial(
                torch.empty_strided, *layout, dtype=result.dtype, device=result.device
            )
        elif result.numel() < _core.MIN_TO_RELEASE_GIL:  # The fastest, but it keeps a tensor.
            make = functools.partial(torch.empty_like, torch.empty_like(result))
        else:
            make = functools.partial(storages.empty, *layout, result.dtype, result.nbytes)
        return make, torch.Tensor.data_ptr

    def scratch(self, size: int) -> tuple[Any, Any]:
        if not isinstance(self.gpu, TorchGpu):
            return super().scratch(size)
        make = functools.partial(torch.empty, size, dtype=torch.uint8, device=self.gpu.device)
        return make, torch.Tensor.data_ptr

    def writer(self, out: Any) -> Callable[[Any], bool] | None:
        if not isinstance(out, torch.Tensor):
            return None
        return _is_own_result if self.attach else _is_writable

    def finish(self, run: Run, places: dict[str, int]) -> Finish | None:
        if attach := self.attach:
            numbers = tuple(None if name in places else v for name, v in run.values.items())
            order = [places.get(name, at) for at, name in enumerate(run.values, -len(numbers))]

            def with_node(results: tuple[Any, ...], operands: tuple[Any, ...]) -> tuple[Any, ...]:
                attach(results[:count], *map((operands + numbers).__getitem__, order))
                return results

            count = len(run.results)
            return with_node

        def with_versions(results: tuple[Any, ...], _: object) -> tuple[Any, ...]:
            for place in written:
                torch.autograd.graph.increment_version(results[place])
            return results

        written = [place for place, name in enumerate(run.results) if name in run.outs]
        return with_versions if written else None


def _is_writable(out: torch.Tensor) -> bool:
    return not out.is_inference() or torch.is_inference_mode_enabled()


def _is_own_result(out: torch.Tensor) -> bool:
    """Autograd has rules of its own for a write to a leaf or a view."""
    return not out.is_leaf and private.base_of(out) is out


def _describe_library() -> tuple[Any, ...] | None:
    """None if PyTorch has to see the call."""
    return None if modes.is_watched() else (torch.is_grad_enabled(), torch.get_num_threads())


def _describe(tensor: torch.Tensor) -> tuple[Any, ...] | None:
    """None unless its memory holds its values."""
    if tensor.is_cpu:
        gpu = None
    elif tensor.is_cuda:
        gpu = (index := tensor.get_device()), private.current_stream(index)
    else:
        return None
    try:
        address = tensor.data_ptr()
        # Without memory, the address is just the offset.
        if address <= 8 * tensor.storage_offset() or tensor.is_neg():
            return None
        return address, tensor.dtype, tensor.shape, tensor.stride(), tensor.requires_grad, gpu
    except RuntimeError:  # It is sparse or nested.
        return None


for _kind in modes.PLAIN_TYPES:
    _core.key_by_layout(_kind, _describe, _describe_library)
for _kind in (torch.dtype, torch.Size):
    _core.key_by_identity(_kind)
