"""The CUDA extension and its libraries, which are loaded on first use."""

import functools
import importlib
import sys
from typing import TYPE_CHECKING, Any

from nonlin._core import BackendError

_HOW_TO_BUILD = 'install nonlin with NONLIN_CUDA=1 pip install ".[cuda]"'

if TYPE_CHECKING:
    from nonlin import _cuda

    cuda = _cuda
else:

    class _Extension:
        def __getattr__(self, name: str) -> Any:
            try:
                module = sys.modules.get("nonlin._cuda") or importlib.import_module("nonlin._cuda")
                return getattr(module, name)
            except ModuleNotFoundError:
                raise BackendError(f"this build has no CUDA backend; {_HOW_TO_BUILD}") from None

    cuda = _Extension()


def _library_path(name: str) -> str:
    try:
        from cuda.pathfinder import load_nvidia_dynamic_lib

        return str(load_nvidia_dynamic_lib(name).abs_path)
    except (ImportError, RuntimeError) as error:
        reason = str(error).partition("\n")[0]
        raise BackendError(f"{name} cannot be loaded ({reason}); {_HOW_TO_BUILD}") from None


@functools.cache
def load_cudnn() -> None:
    cuda.load_cudnn(_library_path("cudnn"))


@functools.cache
def load_cublas() -> None:
    cuda.load_cublas(_library_path("cublas"))
