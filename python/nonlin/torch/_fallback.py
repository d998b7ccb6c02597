"""Where nonlin's kernels cannot take a call, PyTorch's own function does."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch.compiler import is_dynamo_compiling

from nonlin._core import BackendError, backend_choice
from nonlin._interop.torch import private

Function = TypeVar("Function", bound=Callable[..., Any])

#: nonlin raises these before it has written anything.
_REFUSALS = (TypeError, ValueError, BackendError, NotImplementedError)


def mirrors(theirs: Callable[..., Any]) -> Callable[[Function], Function]:
    """For a function with the arguments of `theirs`."""

    def decorate(ours: Function) -> Function:
        @functools.wraps(ours)
        def either(*args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling():  # It cannot follow the rest.
                return ours(*args, **kwargs)
            # A trace or an ONNX file has to run without nonlin.
            if private.is_jit_tracing() or (
                private.dispatch_mode_count() and torch.onnx.is_in_onnx_export()
            ):
                return theirs(*args, **kwargs)
            try:
                return ours(*args, **kwargs)
            except _REFUSALS as refusal:
                if backend_choice.get():  # A backend that is chosen by name never falls back.
                    raise
                try:
                    return theirs(*args, **kwargs)
                except Exception:
                    raise refusal from None

        private.script_as(either, theirs)
        return cast(Function, either)

    return decorate
