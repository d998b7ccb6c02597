"""What PyTorch is doing to a call, besides running it."""

import operator

import torch
from torch.compiler import is_dynamo_compiling

from nonlin._interop.torch import private

#: Any other subclass may have no memory of its own, or want to see what is done to it.
PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)

#: Whether autograd records, which in inference mode it does not even under enable_grad(). A plan's
#: key asks, so this is made of parts that need no frame of Python.
is_taping = map(
    operator.gt, iter(torch.is_grad_enabled, None), iter(torch.is_inference_mode_enabled, None)
).__next__


def is_traced() -> bool:
    """Whether anything records operators: the compiler, an export, or a dispatch mode."""
    return bool(
        private.dispatch_mode_count()
        or (private.function_mode_count() and private.is_before_dispatch())
        or private.is_jit_tracing()
    )


def is_watched() -> bool:
    """That, a transform, or that the compiler is reading this code. In one frame, for speed."""
    return (  # type: ignore[no-any-return]
        is_dynamo_compiling()
        or private.dispatch_mode_count() > 0
        or (private.function_mode_count() > 0 and private.is_before_dispatch())
        or private.is_jit_tracing()
        or private.is_under_torch_func()
        or private.dual_level() >= 0
    )


def is_transformed() -> bool:
    """The same, but for a dispatch mode that only looks on, as a counter of operations does."""
    return is_watched() and (
        not private.dispatch_mode_count()
        or private.is_recording_graph()
        or private.is_jit_tracing()
        or private.is_under_torch_func()
        or private.dual_level() >= 0
    )
