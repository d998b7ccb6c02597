"""What Tensors do, and refuse to do, while `capture` is tracing a function."""

import weakref
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable
from contextvars import ContextVar

from nonlin import _core
from nonlin._array.layouts import owner_of
from nonlin._array.types import Array
from nonlin._core import BackendError
from nonlin._device.device import Device
from nonlin._device.gpu import device_name, device_named
from nonlin._device.recording import buffer_of
from nonlin._ops.op import Op, Values
from nonlin._tensor.tape import Node, Saved, node_numbers


class Tracer(ABC):
    """Takes the calls on Tensors in place of their device."""

    def __init__(self, function: str) -> None:
        self.function = function
        #: The tape's nodes that the function uses.
        self.nodes: set[Node] = set()
        #: What its writes would overwrite, and what it takes from a tape that is older than it.
        self.overwritten: weakref.WeakKeyDictionary[Saved, str] = weakref.WeakKeyDictionary()
        self.saved_outside: set[Saved] = set()
        self.first_node = next(node_numbers)
        #: The memory of the Tensors that it makes from other data, by its owner's id.
        self.constants: dict[int, object] = {}

    def note_nodes(self, nodes: Iterable[Node | None]) -> None:
        self.nodes.update(filter(None, nodes))

    @abstractmethod
    def note_saved(self, saved: Iterable[Saved]) -> None:
        """The tape holds these from now on."""

    @abstractmethod
    def recalled(self, saved: Saved, array: Array) -> Array:
        """For a gradient that is about to read the array of a saved Tensor."""

    @abstractmethod
    def run(
        self, op: Op, device: Device, values: Values, outs: Values, *plain: Collection[str]
    ) -> dict[str, Array]:
        """As Op.compute. `plain` names the values, and then the outs, that were not Tensors."""


current: ContextVar[Tracer | None] = ContextVar("trace", default=None)
_core.key_by_setting(current)


def constant(array: Array) -> Array:
    """For a Tensor that is being made from other data, which a replay will not do again."""
    if trace := current.get():
        array = device_named(device_name(array)).copy(array)
        trace.constants[id(owner_of(array))] = array
    return array


def is_readable(array: Array) -> bool:
    return current.get() is None and buffer_of(array) is None


def refuse_read(function: str, array: Array) -> None:
    if trace := current.get():
        raise RuntimeError(
            f"{function}: a value cannot be read on the host while {trace.function} is recording; "
            "return the Tensor, and read it afterwards"
        )
    refuse_stray(function, array)


def refuse_stray(function: str, value: object) -> None:
    if buffer_of(value):
        raise RuntimeError(
            f"{function}: a Tensor was made while a function was being captured, and has no value "
            "outside it; return it from that function, alone or in a tuple, list or dict"
        )


def refuse_move(array: Array, target: str) -> None:
    if trace := current.get():
        raise two_devices("to", trace.function, device_name(array), target)


def two_devices(function: str, captured: str, first: str, second: str) -> BackendError:
    return BackendError(
        f"{function}: the captured function {captured} uses both {first} and {second}; a graph "
        "runs on one device, so move the data before the call"
    )
