"""Makes our threads known to threadpoolctl, whenever somebody else imports it.

That takes a finder in sys.meta_path. Importing threadpoolctl ourselves would change the process's
environment, and its own control of OpenMP reaches only the calling thread, where our limit is the
whole process's.
"""

import importlib
import os
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from nonlin import _core

_NAME = "threadpoolctl"


def register_when_imported() -> None:
    if sys.modules.get(_NAME):
        _register(importlib.import_module(_NAME))  # This waits if another thread is importing it.
    else:
        # threadpoolctl has no entry points for plug-ins, so only its import can tell us.
        sys.meta_path.insert(0, _Finder())


def _register(threadpoolctl: Any) -> None:
    if not hasattr(threadpoolctl, "register"):  # Before version 3.2.
        return

    class NonlinController(threadpoolctl.LibController):  # type: ignore[misc]
        user_api = "openmp"
        internal_api = "nonlin"
        filename_prefixes = (os.path.basename(_core.__file__).lower(),)
        # Other packages have an extension of the same name.
        check_symbols = ("nonlin_get_num_threads",)

        def get_num_threads(self) -> int:
            return int(self.dynlib.nonlin_get_num_threads())

        def set_num_threads(self, num_threads: int) -> None:
            self.dynlib.nonlin_set_num_threads(num_threads)

        def get_version(self) -> str:
            return _core.version

    threadpoolctl.register(NonlinController)


class _Finder:
    """Finds what the other finders would. It stays, as removing it could upset another thread."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != _NAME:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec and spec.loader:
                spec.loader = _Loader(spec)  # type: ignore[assignment]
                return spec
        return None


class _Loader:
    """Stands for the module's own loader until the module runs."""

    def __init__(self, spec: ModuleSpec) -> None:
        self._spec = spec
        self._loader: Any = spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._spec.loader = self._loader
        self._loader.exec_module(module)
        _register(module)
