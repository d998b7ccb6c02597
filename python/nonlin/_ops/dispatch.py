"""The one path from a public function to an op, by way of the adapter for its kind of array.

An adapter is a module with `call(op, values, outs)`, imported only when such an array arrives.
"""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import numpy as np

from nonlin import _core
from nonlin._device.device import HOST
from nonlin._ops.flush import as_chosen
from nonlin._ops.op import OUT, Op, Values
from nonlin._ops.plans import Kind, Run, observed, planned

Adapter = Callable[[Op, Values, Values], dict[str, Any]]

#: A class of arrays, or the package that defines it, and that kind's adapter. Where kinds
#: are mixed, the first here takes the call.
_KINDS = (
    ("nonlin.SelectedRows", "_interop.sparse.rows_adapter"),
    ("scipy.sparse", "_interop.sparse.scipy_adapter"),
    ("xarray", "_interop.labelled.xarray"),
    ("pandas", "_interop.labelled.pandas"),
    ("dask", "_interop.dask.adapter"),
    ("torch", "_interop.torch.adapter"),
    ("nonlin.Tensor", "_tensor.adapter"),
    ("cupy", "_interop.cupy"),
    ("jax", "_interop.jax.adapter"),
    ("jaxlib", "_interop.jax.adapter"),
)


@planned
def call(op: Op, values: Values, outs: Values) -> dict[str, Any]:
    """The op's results by name. One that `outs` names is that very object."""
    if (flushes := _core.flush_choice.get()) is not None:
        op = as_chosen(op, flushes)
    best = len(_KINDS)
    for value in (*values.values(), *outs.values()):
        if type(value) is not np.ndarray:
            best = min(best, _kind(type(value)))  # type: ignore[arg-type]
    return _adapter(best)(op, values, outs)


def apply(op: Op, values: Values, out: Any = None) -> Any:
    """For an op with one result."""
    return call(op, values, {} if out is None else {OUT: out})[OUT]


def call_plain(op: Op, values: Values, outs: Values) -> dict[str, Any]:
    """For whatever NumPy can make arrays of. A 0-d result is a scalar, as a ufunc's is."""
    results = {
        name: outs[name] if name in outs else result if result.ndim else np.asarray(result)[()]
        for name, result in op.compute(HOST, values, outs).items()
    }
    if (runs := observed.get()) is not None:
        runs.append(Run(Kind(), op, values, outs, results))
    return results


def package_of(value: object) -> str | None:
    """The top-level package of the value's kind, or None if it has no adapter."""
    kind = _kind(type(value))  # type: ignore[arg-type]
    return _KINDS[kind][0].partition(".")[0] if kind < len(_KINDS) else None


@functools.lru_cache(256)
def _kind(cls: type) -> int:
    modules = [f"{base.__module__}.{base.__name__}." for base in cls.__mro__]
    for index, (package, _) in enumerate(_KINDS):
        if any(module.startswith(f"{package}.") for module in modules):
            return index
    return len(_KINDS)


@functools.cache
def _adapter(kind: int) -> Adapter:
    if kind == len(_KINDS):
        return call_plain
    adapter: Adapter = importlib.import_module(f"nonlin.{_KINDS[kind][1]}").call
    return adapter
