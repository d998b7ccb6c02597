"""Elementwise steps on the scratch arrays of an op that is composed of several calls."""

from typing import Any

from nonlin._array.types import Array, DType
from nonlin._core import Kernel, Pass
from nonlin._device.device import Device


def unary(name: str, *params: float) -> Kernel:
    return Kernel(name, params, Pass.forward)


ADD, SUBTRACT, MULTIPLY, DIVIDE = (
    Kernel(name, (), Pass.binary) for name in ("add", "subtract", "multiply", "divide")
)
ZERO = unary("constant", 0.0)
#: Its second operand, or 0 wherever its first is 0, even in the place of a NaN.
UNLESS_ZERO = Kernel("hard_shrink", (0.0,), Pass.first)


def chain(device: Device, out: Array, *links: tuple[Any, ...]) -> None:
    """Each link is a kernel and its operands, where None is the result of the link before."""
    outs = [*[None] * (len(links) - 1), out]
    device.own_backend.elementwise([(link[0], link[1:]) for link in links], outs)


def fill(device: Device, out: Array, kernel: Kernel, *inputs: Array) -> None:
    chain(device, out, (kernel, *inputs))


def zeros(device: Device, shape: tuple[int, ...], dtype: DType) -> Array:
    array = device.empty(shape, dtype)
    fill(device, array, ZERO, array)
    return array


def countdown(device: Device, count: int, dtype: DType) -> Array:
    """0, -1, -2 and so on. Each step squares the length, as a GPU can be handed no table."""
    numbers = zeros(device, (2,), dtype)
    fill(device, numbers[1:, ...], unary("affine", 1, -1), numbers[1:, ...])
    while (known := numbers.size) < count:
        table = device.empty((min(known, -(-count // known)), known), dtype)
        starts = numbers[: table.shape[0], None, ...]
        chain(device, table, (unary("scale", known), starts), (ADD, None, numbers))
        numbers = table.reshape((table.size,))
    return numbers[:count, ...]
