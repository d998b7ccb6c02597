"""Elementwise functions that take a ufunc's options, and that other libraries can override.

A real ufunc would cut strided and mixed arrays into pieces too small for threads, and could not
hand a call to PyTorch's or JAX's autograd.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from nonlin._array.types import checked_type, real_array, real_arrays
from nonlin._array.units import bare
from nonlin._interop.checks import type_name
from nonlin._ops.dispatch import package_of

_PLAIN = {np.ndarray, float, int, np.float32, np.float64}
_OPTIONS = ("where", "dtype", "casting", "order", "subok")


def unary(module: str, name: str, compute: Any, doc: str) -> Callable[..., Any]:
    def ufunc(x: Any, out: Any = None, **options: Any) -> Any:
        # One more frame would cost as much as the call on a small array.
        if type(x) is np.ndarray and not options:
            if out is None:
                return compute(x)
            is_like_x = type(out) is np.ndarray and out.dtype is x.dtype and out.shape == x.shape
            if is_like_x and x.dtype.kind == "f":
                return compute(x, out=out)
        return call(ufunc, compute, out, options, x)

    ufunc.__module__, ufunc.__name__, ufunc.__qualname__, ufunc.__doc__ = module, name, name, doc
    describe(ufunc, 1)
    return ufunc


def describe(function: Callable[..., Any], inputs: int) -> None:
    """Gives it what pandas, xarray and polars read from a ufunc."""
    types = [f"{code * inputs}->{code}" for code in "fd"]
    vars(function).update(nin=inputs, nout=1, nargs=inputs + 1, types=types, signature=None)


def call(ufunc: Any, compute: Any, out: Any, options: dict[str, Any], *inputs: Any) -> Any:
    """`compute` is the function of nonlin's that `ufunc` stands for."""
    x, y = inputs[0], inputs[-1]
    if not options:
        if out is None and type(x) in _PLAIN and type(y) in _PLAIN:
            return compute(*inputs)
        is_plain = type(x) is type(y) is type(out) is np.ndarray and out.dtype.kind == "f"
        if is_plain and x.dtype is y.dtype is out.dtype and x.shape == y.shape == out.shape:
            return compute(*inputs, out=out)
    function = ufunc.__name__
    if isinstance(out, tuple) and len(out) == 1:
        (out,) = out
    if options and (unknown := [name for name in options if name not in _OPTIONS]):
        # polars tries one of its own, and looks for Python's words.
        raise TypeError(
            f"{function}: got an unexpected keyword argument {unknown[0]!r}; "
            f"expected only out, {', '.join(_OPTIONS)}"
        )
    others = [x for x in (*inputs, out) if x is not None and type(x) not in _PLAIN]
    if not others:
        return _on_arrays(function, compute, inputs, out, options)

    adapted = [x for x in others if package_of(x) not in (None, "pandas", "xarray")]
    if adapted and options:
        raise TypeError(
            f"{function}: got {next(iter(options))} beside a {type_name(adapted[0])}; "
            "expected no option but out"
        )
    if adapted:
        return compute(*inputs, out=out)
    # A quantity knows only real ufuncs.
    inputs = tuple(x if package_of(x) else bare(function, "an argument", x) for x in inputs)
    if overriding := [x for x in (*inputs, out) if _overrides(x)]:
        given = options if out is None else {**options, "out": (out,)}
        # polars picks the result's type, and would take float32 for its short integers.
        if any(getattr(getattr(x, "dtype", None), "is_integer", bool)() for x in overriding):
            given = {"dtype": np.float64, **given}
        for x in overriding:
            result = x.__array_ufunc__(ufunc, "__call__", *inputs, **given)
            if result is not NotImplemented:
                return result
        names = " and ".join(map(type_name, overriding))
        raise TypeError(f"{function}: {names} declined the call; expected arrays of one kind")

    result = _on_arrays(function, compute, inputs, out, options)
    subclassed = [x for x in inputs if isinstance(x, np.ndarray) and type(x) is not np.ndarray]
    if subclassed and out is None and options.get("subok", True):
        first = max(subclassed, key=lambda x: x.__array_priority__)
        return first.__array_wrap__(np.asarray(result))
    return result


def _overrides(value: object) -> bool:
    method = getattr(type(value), "__array_ufunc__", None)
    return method is not None and method is not np.ndarray.__array_ufunc__


def _on_arrays(function: str, compute: Any, inputs: Any, out: Any, options: dict[str, Any]) -> Any:
    if (dtype := options.pop("dtype", None)) is not None:
        dtype = checked_type(function, dtype, only_float=True)
        casting = options.get("casting", "same_kind")
        arrays = (np.asarray(real_array(function, "an argument", x)) for x in inputs)
        inputs = [array.astype(dtype, casting=casting, copy=False) for array in arrays]
    if not options and (out is None or _fits(function, inputs, out)):
        return compute(*inputs, out=out)
    # NumPy's own rules for the rest: this copies the result.
    return np.positive(compute(*inputs), out=out, **options)


def _fits(function: str, inputs: Any, out: Any) -> bool:
    """Whether the result needs no cast and no broadcast. A bad `out` is for nonlin to refuse."""
    if type(out) is not np.ndarray:
        return True
    arrays, dtype = real_arrays(function, dict(zip("xy", inputs, strict=False)))
    shapes = [array.shape for array in arrays.values()]
    return bool(out.dtype == dtype and out.shape == np.broadcast_shapes(*shapes))
