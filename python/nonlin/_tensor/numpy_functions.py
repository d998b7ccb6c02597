"""NumPy's functions on Tensors. They read the values, unless a gradient would be lost."""

from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np

from nonlin._tensor.tape import is_taping

#: `array * tensor` and its kin arrive as these.
_OPERATORS = {
    np.add: "__radd__", np.subtract: "__rsub__", np.multiply: "__rmul__",
    np.true_divide: "__rtruediv__", np.matmul: "__rmatmul__",
}  # fmt: skip
#: These use no value of the Tensor, which may be on a GPU or in a recording.
_OF_LAYOUT = {
    np.shape, np.ndim, np.size, np.result_type, np.can_cast, np.common_type, np.iscomplexobj,
    np.isrealobj, np.empty_like, np.zeros_like, np.ones_like, np.full_like,
}  # fmt: skip
#: Those that write to their first argument, with its name.
_WRITERS = {
    np.copyto: "dst", np.put: "a", np.putmask: "a", np.place: "arr", np.put_along_axis: "arr",
    np.fill_diagonal: "a",
}  # fmt: skip
_NO_ARRAY = np.empty(0)


def is_taped(tensor: Any) -> bool:
    return bool(tensor.requires_grad and is_taping.get())


def cut_off(subject: str) -> TypeError:
    return TypeError(
        f"{subject} a Tensor that requires a gradient, which would be lost; expected its detach(), "
        "or else use nonlin's functions and the Tensor's operators on the Tensor itself"
    )


def call_ufunc(tensor: Any, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
    is_operator = ufunc in _OPERATORS and method == "__call__" and not options
    if is_operator and isinstance(inputs[0], (np.ndarray, np.generic)):
        return getattr(tensor, _OPERATORS[ufunc])(inputs[0])
    targets = inputs[:1] if method == "at" else options.get("out", ())
    return _call(tensor, ufunc.__name__, getattr(ufunc, method), inputs, options, targets)


def call_function(tensor: Any, function: Any, types: Any, args: Any, options: Any) -> Any:
    if function in _OF_LAYOUT:
        return _NO_ARRAY.__array_function__(function, (), args, options)
    if function in _WRITERS:
        target = args[0] if args else options[_WRITERS[function]]
    else:
        target = options.get("out")
    return _call(tensor, function.__name__, function, args, options, [target])


class NoneOnObjects:
    """Holds `__array_ufunc__`, which NumPy looks up on the class.

    Masked arrays look on the object, and leave an operator to it only if they find None.
    """

    def __get__(self, tensor: Any, owner: type | None = None) -> Any:
        return call_ufunc if tensor is None else None


class ShownIfTaped:
    """Holds `__array_function__`, which NumPy looks up on the class.

    xarray looks on the object. If it finds one it holds the Tensor, and otherwise reads it.
    """

    def __get__(self, tensor: Any, owner: type | None = None) -> Any:
        if tensor is not None and not is_taped(tensor):
            raise AttributeError("__array_function__")
        return call_function if tensor is None else call_function.__get__(tensor)


def _call(
    tensor: Any, name: str, function: Callable[..., Any], args: Any, options: Any, targets: Any
) -> Any:
    kind, found = type(tensor), []

    def read(value: Any) -> Any:
        if isinstance(value, (list, tuple, deque)):
            return (tuple if isinstance(value, tuple) else list)(map(read, value))
        if not isinstance(value, kind):
            return value
        found.append(value)
        # The tape would not notice a write.
        array = np.asarray(value)
        array.flags.writeable = False
        return array

    if any(isinstance(target, kind) for target in targets):
        raise TypeError(f"{name}: NumPy cannot write to a Tensor; expected an array, or use assign")
    args, options = read(args), {key: read(value) for key, value in options.items()}
    if not found:
        return NotImplemented
    is_guarded = any(map(is_taped, found))
    if is_guarded and _has_floats(targets):
        raise cut_off(f"{name}: got")
    result = function(*args, **options)
    if is_guarded and _has_floats(result):
        raise cut_off(f"{name}: got")
    return result


def _has_floats(result: Any) -> bool:
    """A kind of object that is not known here counts as having them."""
    if isinstance(result, (list, tuple)):
        return any(map(_has_floats, result))
    if isinstance(getattr(result, "dtype", None), np.dtype):
        return result.dtype.kind not in "biuSU"
    return not (result is None or isinstance(result, (int, str, np.dtype)))
