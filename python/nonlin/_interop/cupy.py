"""CuPy arrays. The work is queued on CuPy's current stream, and the memory is its allocator's."""

from typing import Any

import cupy

from nonlin._device import dlpack
from nonlin._device.gpu import Gpu
from nonlin._interop.checks import check_real
from nonlin._ops.dispatch import call_plain
from nonlin._ops.op import Op, Values


def call(op: Op, values: Values, outs: Values) -> dict[str, Any]:
    arrays = [v for v in (*values.values(), *outs.values()) if isinstance(v, cupy.ndarray)]
    if not arrays:
        return call_plain(op, values, outs)
    # The stream and the allocator are those of the current device.
    with cupy.cuda.Device(arrays[0].device.id) as device:
        gpu = Gpu(device.id, cupy.cuda.get_current_stream().ptr, _allocate)
        results = op.compute(gpu, _views(op.function, gpu, values), _views(op.function, gpu, outs))
        return {name: outs[name] if name in outs else _wrapped(r) for name, r in results.items()}


def _allocate(size: int) -> tuple[object, int]:
    memory = cupy.cuda.alloc(size)
    return memory, memory.ptr


def _views(function: str, gpu: Gpu, values: Values) -> Values:
    views = dict(values)
    for name, value in values.items():
        if isinstance(value, cupy.ndarray):
            check_real(function, name, value.dtype)
            views[name] = dlpack.imported(function, value, gpu.stream)
    return views


def _wrapped(result: Any) -> Any:
    """A new result, which starts where its owner from _allocate does."""
    return cupy.ndarray(result.shape, result.dtype, result.owner, result.strides)
