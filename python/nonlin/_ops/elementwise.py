"""The one path from an elementwise call to a backend."""

from nonlin._array.types import Array, DType
from nonlin._core import Kernel, Pass
from nonlin._device.device import Device
from nonlin._device.outputs import result_array, unaliased_or_same


class Recipe:
    """The struct of cpp/ops/list.h that computes a function, and the parameters that it takes.

    `slope` is the derivative if that is a constant. The backward then reads only the gradient.
    """

    def __init__(self, struct: str, *params: float, slope: float | None = None) -> None:
        self.struct, self.params, self.slope = struct, params, slope

    def route(self, which: Pass) -> tuple[str, tuple[float, ...], Pass]:
        """The struct, the parameters and the pass that a backend runs for this pass."""
        if which is Pass.forward or self.slope is None:
            return self.struct, self.params, which
        if self.slope == 0 or which in (Pass.second, Pass.second_from_y):
            return "constant", (0.0,), Pass.forward
        return "scale", (self.slope,), Pass.forward

    def kernel(self, which: Pass) -> Kernel:
        return Kernel(*self.route(which))


def run(
    device: Device,
    function: str,
    kernel: Kernel,
    inputs: tuple[Array, ...],
    like: Array,
    dtype: DType,
    out: object = None,
    *,
    flush: bool = False,
) -> Array:
    """Run `kernel` on inputs that broadcast to `like`, which gives a new result its layout."""
    backend = device.backend(function)
    result = result_array(device, function, out, like, dtype)
    if out is not None:
        inputs = tuple(unaliased_or_same(device, array, result) for array in inputs)
    backend.elementwise([(kernel.flushing(result) if flush else kernel, inputs)], [result])
    return result


def flush_in_place(device: Device, array: Array) -> None:
    kernel = Kernel("identity", (), Pass.forward).flushing(array)
    device.own_backend.elementwise([(kernel, (array,))], [array])
