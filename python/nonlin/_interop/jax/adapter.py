"""JAX arrays. Concrete ones are read through DLPack, and none is ever written."""

from typing import Any

import jax
import jax.dlpack
import jax.numpy as jnp
import numpy as np

from nonlin._array.types import Array, real_array
from nonlin._device import dlpack
from nonlin._device.gpu import device_name, device_named
from nonlin._interop.checks import check_real, out_name
from nonlin._ops.dispatch import call_plain
from nonlin._ops.op import Op, Values
from nonlin._tensor.tensor import Tensor

_ALIGNMENT = 64


def call(op: Op, values: Values, outs: Values) -> dict[str, Any]:
    function = op.function
    for name, out in outs.items():
        if _is_jax(out):
            raise ValueError(
                f"{function}: {out_name(op, name)} is a JAX array, which is read-only; "
                "expected none, or a NumPy array"
            )
    if any(isinstance(value, jax.core.Tracer) for value in values.values()):
        return _call_traced(op, values, outs)
    views = {name: _view(function, name, v) for name, v in values.items() if _is_jax(v)}
    if not views:
        return call_plain(op, values, outs)
    # A GPU if any array is on one, since it refuses the others.
    first = max(views, key=lambda name: device_name(views[name]))
    device, (place,) = device_named(device_name(views[first])), values[first].devices()

    results = op.compute(device, {**values, **views}, outs)
    made = {
        name: _as_jax(device.in_c_order(result), place)
        for name, result in results.items()
        if name not in outs
    }
    return {**made, **outs}


def _call_traced(op: Op, values: Values, outs: Values) -> dict[str, Any]:
    # Only this needs an experimental part of JAX.
    from nonlin._interop.jax import traced

    function = op.function
    if outs:
        name = next(iter(outs))
        raise TypeError(
            f"{function}: {out_name(op, name)} is given beside a JAX tracer, which has no values "
            "yet; expected none"
        )
    numbers = {name: value for name, value in values.items() if type(value) in (int, float, bool)}
    arrays = {
        name: _as_array(function, name, v) for name, v in values.items() if name not in numbers
    }
    return (
        dict(op.formula(jnp, {**arrays, **numbers}))
        if op.is_arithmetic
        else traced.call(op, arrays, numbers)
    )


def _as_array(function: str, name: str, value: Any) -> Any:
    if _is_jax(value):
        check_real(function, name, value.dtype)
        return value
    array = np.asarray(real_array(function, name, value))
    return jnp.asarray(array.astype(array.dtype.type))


def _is_jax(value: object) -> bool:
    return isinstance(value, (jax.Array, jax.core.Tracer))


def _as_jax(result: Array, place: Any) -> Any:
    """Unless x64 is on, JAX rounds a float64 result to float32 here."""
    if isinstance(result, np.ndarray) and result.ctypes.data % _ALIGNMENT:
        # Only a small one. JAX would copy it through DLPack too, and 0.6 logs a warning for it.
        return jax.device_put(result, place)
    return jax.dlpack.from_dlpack(Tensor._of(result), device=place)


def _view(function: str, name: str, array: Any) -> Array:
    check_real(function, name, array.dtype)
    if array.is_deleted():
        raise ValueError(f"{function}: {name} has been deleted or donated; expected a live array")
    if (count := len(array.devices())) > 1:
        raise ValueError(
            f"{function}: {name} lies on {count} devices; expected one, "
            "so pass each of its addressable_shards, or move it with jax.device_put"
        )
    return dlpack.imported(function, array)
