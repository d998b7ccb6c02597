"""JAX arrays, outside its transformations. They are read through DLPack, and never written."""

from typing import Any

import jax
import jax.dlpack
import numpy as np

from nonlin._array.types import Array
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


def _is_jax(value: object) -> bool:
    return isinstance(value, (jax.Array, jax.core.Tracer))


def _as_jax(result: Array, place: Any) -> Any:
    """Unless x64 is on, JAX rounds a float64 result to float32 here."""
    if isinstance(result, np.ndarray) and result.ctypes.data % _ALIGNMENT:
        # Only a small one. JAX would copy it through DLPack too, and 0.6 logs a warning for it.
        return jax.device_put(result, place)
    return jax.dlpack.from_dlpack(Tensor._of(result), device=place)


def _view(function: str, name: str, array: Any) -> Array:
    if isinstance(array, jax.core.Tracer):
        raise TypeError(
            f"{function}: {name} is a JAX tracer, which has no memory to read; expected a concrete "
            "array. Call nonlin outside jit, grad and vmap, or wrap the call in jax.pure_callback, "
            "with jax.custom_vjp for its backward"
        )
    check_real(function, name, array.dtype)
    if array.is_deleted():
        raise ValueError(f"{function}: {name} has been deleted or donated; expected a live array")
    if (count := len(array.devices())) > 1:
        raise ValueError(
            f"{function}: {name} lies on {count} devices; expected one, "
            "so pass each of its addressable_shards, or move it with jax.device_put"
        )
    return dlpack.imported(function, array)
