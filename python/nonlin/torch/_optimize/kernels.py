"""The calls for which nonlin's kernel is faster than PyTorch's, and keeps no more."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from nonlin._core import BackendError, backend_choice
from nonlin._interop.torch import memory
from nonlin._ops.activations.catalog import relu
from nonlin._ops.activations.ops import Forward
from nonlin.torch import _functions, _layers
from nonlin.torch._optimize.saved import has_memory

#: The least number of elements. Below that, our time in Python outweighs the kernel's gain.
_LEAST = {
    0: "bilinear linear_cross_entropy local_response_norm",
    1 << 16: "celu elu logsigmoid mish rms_norm selu softplus",
    1 << 17: "cross_entropy gelu silu",
}
#: For each function of PyTorch's, ours and that number.
MIRRORS: dict[Any, tuple[Callable[..., Any], int]] = {
    getattr(functional, name): (getattr(_functions, name, None) or getattr(_layers, name), least)
    for least, names in _LEAST.items()
    for name in names.split()
    if hasattr(functional, name)
}


def choose(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """What makes this call of one of MIRRORS faster, or None."""
    ours, least = MIRRORS[function]
    if not (args and can_take(x := args[0]) and x.numel() >= least):
        return None
    if any(isinstance(v, Tensor) and not has_memory(v) for v in (*args, *kwargs.values())):
        return None
    if function is functional.gelu and kwargs.get("approximate") != "tanh":
        return None
    if function in (functional.celu, functional.elu, functional.selu) and kwargs.get("inplace"):
        return None  # PyTorch then keeps only the result.
    if function is functional.cross_entropy and args[1].dtype is torch.int32:
        return None  # PyTorch refuses them.
    ours = functools.partial(with_their_errors, ours, function)
    # PyTorch keeps something else than the input there, which the model may thus overwrite.
    if function is functional.cross_entropy or (
        function is functional.rms_norm and x.itemsize == 2
    ):
        return functools.partial(_on_a_copy, ours)
    return ours


def with_their_errors(ours: Any, theirs: Any, /, *args: Any, **kwargs: Any) -> Any:
    try:
        return ours(*args, **kwargs)
    except (TypeError, ValueError):
        theirs(*args, **kwargs)
        raise


def _on_a_copy(function: Callable[..., Tensor], x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    is_saved = x.requires_grad and torch.is_grad_enabled()
    return function(x.clone() if is_saved else x, *args, **kwargs)


def can_take(x: Any) -> bool:
    """A backend that is chosen by name has few of the functions, and never falls back."""
    return (
        has_memory(x)
        and x.is_floating_point()
        and not backend_choice.get()
        and refusal(x.device, x.dtype) is None
    )


@functools.cache
def refusal(device: torch.device, dtype: torch.dtype) -> str | None:
    """Such as that this build has no CUDA, or that bfloat16 lacks its package."""
    x = torch.empty(0, dtype=dtype, device=device)
    try:
        memory.check_tensor("optimize", "a tensor", x)
        memory.run(Forward("optimize", relu._declaration, {}), {"x": x}, {})
    except (TypeError, BackendError) as error:
        return str(error).removeprefix("optimize: ")
    return None
