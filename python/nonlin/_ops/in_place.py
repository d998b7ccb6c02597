"""An op that overwrites the x which its backward needs."""

from collections.abc import Collection
from dataclasses import dataclass

from nonlin._array.types import Array
from nonlin._device.device import Device
from nonlin._ops.op import OUT, Op, Values
from nonlin._ops.signature import Shapes, Signature


@dataclass
class KeepingInput(Op):
    """Also gives a copy of x. As a result, that is followed by a second derivative."""

    #: It takes x alone, and has one result.
    op: Op
    function: str
    results = (OUT, "former")
    flushes_itself = True

    @property
    def stored_name(self) -> str:
        raise TypeError(f"{self.function}: a write in place cannot be stored")

    def signature(self, shapes: Shapes) -> Signature:
        return self.op.signature(shapes)

    def run(self, device: Device, values: Values, outs: Values) -> dict[str, Array]:
        former = device.copy(device.array(self.function, "x", values["x"]))
        return self.op.compute(device, values, outs) | {"former": former}

    def saves(self, values: Collection[str], need: Collection[str]) -> Collection[str]:
        return ("former",)

    def gradients(self, incoming: Values, saved: Values, need: Collection[str]) -> Values:
        if OUT not in incoming:
            return {"x": incoming["former"]}
        dx = self.op.gradients({OUT: incoming[OUT]}, {"x": saved["former"]}, need)["x"]
        return {"x": dx + incoming["former"] if "former" in incoming else dx}
