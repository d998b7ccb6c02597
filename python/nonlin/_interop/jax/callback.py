"""An op as a step of an XLA program, which runs on XLA's own buffers."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

from nonlin import _core
from nonlin._array.layouts import broadcast_view, may_overlap
from nonlin._array.types import Array, DType
from nonlin._device import dlpack
from nonlin._device.device import HOST, Device, Host
from nonlin._device.gpu import Gpu
from nonlin._device.recording import Recording
from nonlin._ops import derivatives
from nonlin._ops.op import Op, Values
from nonlin._ops.signature import Shapes

_NONE: Shapes = {}


def result_types(op: Op, values: Values, stretched: Shapes = _NONE) -> dict[str, Any]:
    """This checks the call, which could otherwise fail only as the program runs."""
    recording = Recording(HOST)
    stand_ins = {
        n: recording.empty(stretched.get(n, v.shape), v.dtype) if hasattr(v, "shape") else v
        for n, v in values.items()
    }
    return {
        name: jax.ShapeDtypeStruct(result.shape, jax.dtypes.canonicalize_dtype(result.dtype))
        for name, result in op.compute(recording, stand_ins, {}).items()
    }


def run(op: Op, arrays: Values, numbers: Values, stretched: Shapes) -> dict[str, Any]:
    """The op sees the arrays that `stretched` names broadcast to those shapes."""
    types = result_types(op, {**arrays, **numbers}, stretched)
    results: dict[str, Any] = buffer_callback(of_op(op, numbers, stretched), types)(arrays)
    return results


def of_op(op: Op, numbers: Values, stretched: Shapes = _NONE) -> Callable[..., None]:
    """It takes XLA's context, and the buffers of the results and of the arrays by name."""
    backend = _core.backend_choice.get()
    compute = functools.partial(_compute, op, numbers, stretched)
    return lambda *given: derivatives.settings_of(op, backend).run(compute, *given)


def _compute(
    op: Op, numbers: Values, stretched: Shapes, context: Any, outs: Values, inputs: Values
) -> None:
    kind, index = next(iter(inputs.values())).__dlpack_device__()
    if kind == dlpack.CPU:
        device: Any = _OnHost()
        view: Any = np.asarray
    else:
        device = _OnGpu(index, context.stream)
        view = functools.partial(dlpack.imported, op.function, stream=context.stream)
    targets = {name: view(outs[name]) for name in op.results}
    device.unused = list(targets.values())
    arrays = {name: view(buffer) for name, buffer in inputs.items()}
    arrays |= {name: broadcast_view(arrays[name], shape) for name, shape in stretched.items()}
    results = op.compute(device, {**numbers, **arrays}, {})
    device.unused = []
    elsewhere = {
        # It may lie in another result's buffer.
        name: device.copy(result)
        if any(may_overlap(result, t) for t in targets.values())
        else result
        for name, result in results.items()
        if not _is_same(result, targets[name])
    }
    for name, result in elsewhere.items():
        device.own_backend.copy(result, targets[name])


def _is_same(result: Array, target: Array) -> bool:
    return result.flags.c_contiguous and _core.address_of(result) == _core.address_of(target)


class _IntoBuffers(Device):
    """A new array is one of XLA's buffers for the results, if one fits."""

    unused: list[Array]

    def empty(self, shape: Sequence[int], dtype: DType) -> Array:
        for index, buffer in enumerate(self.unused):
            if (buffer.shape, buffer.dtype) == (tuple(shape), dtype):
                return self.unused.pop(index)
        return super().empty(shape, dtype)

    def empty_like(self, like: Array, dtype: DType) -> Array:
        return self.empty(like.shape, dtype)


class _OnHost(_IntoBuffers, Host):
    pass


class _OnGpu(_IntoBuffers, Gpu):
    pass
