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
    #: If the call has become a node of autograd, what gives its results that node.
    attach: Finish | None = None

    def __init__(self, array_of: Callable[[torch.Tensor], Any], device: Device) -> None:
        self._array_of, self.max_threads = array_of, torch.get_num_threads
        self.gpu = device if isinstance(device, TorchGpu) else None

    def array_of(self, operand: Any) -> Any:
        return self._array_of(operand) if isinstance(operand, torch.Tensor) else operand

    def allocator(self, like: Any, result: Any) -> tuple[Any, Any]:
        layout = tuple(result.shape), result.stride()
        if self.gpu:
            make = functools.partial(
                torch.empty_strided, *layout, dtype=result.dtype, device=result.device
            )
        elif result.nbytes < storages.LARGE:
            make = functools.partial(private.empty_on_cpu, *layout, result.dtype)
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

    def finish(self, run: Run) -> Finish | None:
        if self.attach:
            return self.attach

        def with_versions(results: tuple[Any, ...], *_: object) -> tuple[Any, ...]:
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


#: While these give these answers, nothing watches and autocast is off. C++ asks them, since a frame
#: of Python would be a tenth of a small call.
_USUAL = (
    (private.compiler_hook, None),
    (private.dispatch_mode_count, 0),
    (private.function_mode_count, 0),
    (private.is_jit_tracing, False),
    (private.is_under_torch_func, False),
    (private.dual_level, -1),
    (private.is_under_autocast, False),
)


def _describe_modes() -> tuple[Any, ...] | None:
    """None if PyTorch has to see the call, or else the types of autocast."""
    if modes.is_watched():
        return None
    return (
        torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu"),
        torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda"),
    )


def _describe_device(tensor: torch.Tensor) -> tuple[int, int] | None:
    if not tensor.is_cuda:
        return None
    return (index := tensor.get_device()), private.current_stream(index)


for _kind in modes.PLAIN_TYPES:
    _core.key_as_tensor(_kind, _USUAL, _describe_modes, _describe_device, modes.is_taping)
for _kind in (torch.dtype, torch.Size):
    _core.key_by_identity(_kind)
