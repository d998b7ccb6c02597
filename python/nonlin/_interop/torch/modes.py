"""What PyTorch is doing to a call, besides running it."""

from collections.abc import Iterable

import torch
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from nonlin._interop.torch import private

#: Any other subclass may have no memory of its own, or want to see what is done to it.
PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)


def is_traced() -> bool:
    """Whether anything records operators: the compiler, an export, or a dispatch mode."""
    return bool(private.dispatch_mode_count() or private.is_jit_tracing())


def may_be_transformed() -> bool:
    return bool(private.is_under_torch_func() or private.dual_level() >= 0)


def is_watched() -> bool:
    """Either of those two, or that the compiler is reading this code. In one frame, for speed."""
    return (  # type: ignore[no-any-return]
        is_dynamo_compiling()
        or private.dispatch_mode_count() > 0
        or private.is_jit_tracing()
        or private.is_under_torch_func()
        or private.dual_level() >= 0
    )


def refuse_transforms(function: str, tensors: Iterable[torch.Tensor]) -> None:
    """Reading the memory would drop a tangent or a batch in silence."""
    if private.is_under_torch_func():
        found = "a transform of torch.func"
    elif any(forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors):
        found = "forward-mode differentiation"
    else:
        return
    raise NotImplementedError(
        f"{function}: it was called under {found}; expected torch.autograd's reverse mode"
    )
