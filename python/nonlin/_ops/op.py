"""The one description of a function, which plain calls, the tape, graphs and adapters all use."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from typing import Any

from nonlin._array.types import Array
from nonlin._device.device import Device

#: Array arguments by name, of any kind. One that is None is left out.
Values = Mapping[str, Any]

#: The name of an op's main result, which is the one that has a derivative.
OUT = "out"


class Op(ABC):
    """A function with its other arguments bound, not yet checked. It holds no array."""

    #: What messages call it.
    function: str

    @abstractmethod
    def run(self, device: Device, values: Values, outs: Values) -> dict[str, Array]:
        """Check everything, and then compute the results by name.

        The arrays among `values` and `outs` are NumPy's or remote. A result that `outs` names goes
        into that array.
        """

    def saves(self, values: Collection[str], need: Collection[str]) -> Collection[str]:
        """Which of these values, and whether OUT, the gradients for those in `need` take.

        Raises if one of them can have none.
        """
        return ()

    def gradients(self, dy: Any, saved: Values, need: Collection[str]) -> dict[str, Any]:
        """From `dy` for OUT, by calling other ops, so that it works for any kind of array.

        A gradient may have the shape that its value was broadcast to, and a wider type.
        """
        raise NotImplementedError(f"{self.function} has no derivative: gradients are first order")
