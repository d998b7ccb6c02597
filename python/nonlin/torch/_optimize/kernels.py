"""Whether nonlin's kernels can take a tensor in the middle of someone else's model."""

import functools

import torch
from torch import Tensor

from nonlin._core import BackendError, backend_choice
from nonlin._interop.torch import memory, modes
from nonlin._ops.activations.catalog import relu
from nonlin._ops.activations.ops import Forward


def can_take(x: Tensor) -> bool:
    """A backend that is chosen by name has few of the functions, and never falls back."""
    return (
        type(x) in modes.PLAIN_TYPES
        and x.is_floating_point()
        and x.layout is torch.strided
        and not (x.is_nested or modes.is_transformed() or backend_choice.get())
        and refusal(x.device, x.dtype) is None
    )


@functools.cache
def refusal(device: torch.device, dtype: torch.dtype) -> str | None:
    """Such as that this build has no CUDA, or that bfloat16 lacks its package."""
    x = torch.empty(0, dtype=dtype, device=device)
    try:
        memory.check_tensor("optimize", "a weight", x)
        memory.run(Forward("optimize", relu._declaration, {}), {"x": x}, {})
    except (TypeError, BackendError) as error:
        return str(error).removeprefix("optimize: ")
    return None
