"""The choice of a backend by name."""

from collections.abc import Iterator
from contextlib import contextmanager

from nonlin import _core
from nonlin._core import BackendError
from nonlin._runtime.arguments import choice
from nonlin._runtime.info import AVAILABLE, BACKEND_NAMES, backend_state

BackendError.__module__ = "nonlin"
BackendError.__doc__ = "A backend is missing or cannot do a call, or the data is on another device."


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Run the layers on this backend, in this thread or task. "auto" lets the data's device choose.

    A backend chosen by name never falls back: what it cannot do raises BackendError.
    """
    is_named = choice("use_backend", "name", name, ("auto", *BACKEND_NAMES)) != "auto"
    if is_named and (state := backend_state(name)) != AVAILABLE:
        raise BackendError(f"use_backend: {name!r} is missing: {state}")
    token = _core.backend_choice.set(name if is_named else None)
    try:
        yield
    finally:
        _core.backend_choice.reset(token)
