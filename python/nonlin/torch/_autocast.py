"""What autocast does to a function's arguments, as the installed PyTorch shows it."""

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from nonlin._interop.torch import private

#: From an input whose lengths are all 2, a call's other arguments.
Sample = Callable[[torch.Tensor], tuple[Any, ...]]
_NARROW = {torch.float16, torch.bfloat16}


def applied(
    theirs: Callable[..., Any], sample: Sample, arguments: dict[Any, Any]
) -> dict[Any, Any]:
    """The arguments, of which the input is the first, in the types that `theirs` would work in."""
    name, x = next(iter(arguments.items()))
    if not _is_eligible(x) or not torch.is_autocast_enabled(device := x.device.type):
        return arguments
    low = torch.get_autocast_dtype(device)
    dtype = _rule(theirs, sample, x.device, low, x.ndim)
    if dtype is low:
        return {n: v.to(low) if _is_eligible(v) else v for n, v in arguments.items()}
    # The kernels widen the other arguments themselves.
    return arguments | {name: x.to(dtype)} if dtype and x.dtype in _NARROW else arguments


def _is_eligible(value: object) -> bool:
    return (
        isinstance(value, torch.Tensor)
        and (value.dtype in _NARROW or value.dtype is torch.float32)
        and (value.is_cpu or value.is_cuda)
    )


@functools.cache
def _rule(
    theirs: Callable[..., Any], sample: Sample, device: torch.device, low: torch.dtype, rank: int
) -> torch.dtype | None:
    """The type of its result, if that does not depend on the input's."""

    def result_types() -> set[torch.dtype]:
        torch.set_autocast_enabled(device.type, True)
        torch.set_autocast_dtype(device.type, low)
        with private.stand_in_tensors():
            inputs = (torch.empty([2] * rank, dtype=t, device=device) for t in (low, torch.float32))
            return {theirs(x, *sample(x)).dtype for x in inputs}

    # A new thread is under none of the caller's modes, transforms and compilers.
    with ThreadPoolExecutor(1) as thread:
        try:
            types = thread.submit(result_types).result()
        except (RuntimeError, ValueError, IndexError):  # It takes no input of this rank.
            return None
    return types.pop() if len(types) == 1 else None
