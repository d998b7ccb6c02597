"""Where nonlin's kernels cannot take a call, PyTorch's own function does."""

import dis
import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch.compiler import is_dynamo_compiling

from nonlin._core import BackendError, backend_choice
from nonlin._interop.torch import private
from nonlin._ops.plans import planned
from nonlin.torch import _autocast

Function = TypeVar("Function", bound=Callable[..., Any])

#: The types of a refusal, which comes before anything has been written.
_REFUSALS = (TypeError, ValueError, BackendError, NotImplementedError)


def mirrors(
    theirs: Callable[..., Any], sample: _autocast.Sample | None = lambda x: ()
) -> Callable[[Function], Function]:
    """For a function with the arguments of `theirs`. Without a sample, it sees to autocast."""

    def decorate(ours: Function) -> Function:
        signature = inspect.signature(ours)
        names = list(signature.parameters)

        def under_autocast(*args: Any, **kwargs: Any) -> Any:
            given = dict(zip(names, args, strict=False)) | kwargs
            is_regular = len(given) == len(args) + len(kwargs) and names[0] in given
            if not (sample and is_regular) or given.get("inplace"):
                return ours(*args, **kwargs)
            return ours(**_autocast.applied(theirs, sample, {names[0]: None} | given))

        @planned
        def ours_or_theirs(*args: Any, **kwargs: Any) -> Any:
            # A trace or an ONNX file has to run without nonlin.
            if private.is_jit_tracing() or (
                private.dispatch_mode_count() and torch.onnx.is_in_onnx_export()
            ):
                return theirs(*args, **kwargs)
            try:
                return (under_autocast if private.is_under_autocast() else ours)(*args, **kwargs)
            except _REFUSALS as refusal:
                # A backend that is chosen by name never falls back.
                if backend_choice.get() or not (
                    _is_deliberate(refusal)
                    or any(map(_is_foreign, (*args, *kwargs.values())))
                    or not _fit(signature, args, kwargs)
                ):
                    raise
                try:
                    return theirs(*args, **kwargs)
                except Exception:
                    raise refusal from None

        @functools.wraps(ours)
        def either(*args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling():  # It cannot follow the rest, but takes this call whole.
                return either(*args, **kwargs)
            # Even an empty dict would be copied.
            return ours_or_theirs(*args, **kwargs) if kwargs else ours_or_theirs(*args)

        # Compiled code tells one function from another by its code alone.
        function: Any = either
        function.__code__ = function.__code__.replace(co_name=ours.__name__)
        private.script_as(either, theirs)
        return cast(Function, either)

    return decorate


def _is_deliberate(error: Exception) -> bool:
    """Whether one of nonlin's checks has raised it.

    What Python, NumPy, PyTorch or a kernel raises further in is a fault of ours, and has to show.
    """
    last: Any = error.__traceback__
    while last.tb_next:
        last = last.tb_next
    module: str = last.tb_frame.f_globals.get("__name__", "")
    instruction = dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]]
    return module.startswith("nonlin.") and instruction == "RAISE_VARARGS"


def _fit(signature: inspect.Signature, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    try:
        signature.bind(*args, **kwargs)
    except TypeError:
        return False
    return True


def _is_foreign(value: object) -> bool:
    """Whether it decides for itself what an operator does, and so may not know ours."""
    if isinstance(value, torch.Tensor):
        return (
            private.has_own_dispatch(value) or value.layout is not torch.strided or value.is_nested
        )
    return hasattr(value, "__torch_function__")
