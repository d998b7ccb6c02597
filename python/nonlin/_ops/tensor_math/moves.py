"""Ops that change where numbers lie, or their type, and compute nothing."""

import itertools
from abc import abstractmethod
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np

from nonlin._array.layouts import broadcast_view, is_broadcast, owner_of
from nonlin._array.shapes import Shape, check_broadcast
from nonlin._array.types import Array, DType, is_float_type, real_array
from nonlin._device.device import Device
from nonlin._device.gpu import device_named, transfer
from nonlin._device.outputs import checked_out, unaliased_or_same
from nonlin._ops.dispatch import apply
from nonlin._ops.op import OUT, Op, Underived, Values
from nonlin._ops.signature import Shapes, Signature, same_shape


class Linear(Op):
    """Linear in its x, so that the gradient saves nothing. By default it keeps the shape."""

    @abstractmethod
    def transposed(self, dy: Any) -> Any:
        """The gradient for x."""

    def signature(self, shapes: Shapes) -> Signature:
        return same_shape(shapes, self.results)

    def saves(self, values: Collection[str], need: Collection[str]) -> Collection[str]:
        return ()

    def gradients(self, incoming: Values, saved: Values, need: Collection[str]) -> Values:
        return {"x": self.transposed(incoming[OUT])}


def new_axes(shapes: Shapes, rank: int) -> Signature:
    """For a result of this rank, none of whose axes is one of x's."""
    axes = tuple(range(len(shapes["x"])))
    return Signature(shapes, {"x": axes}, {OUT: tuple(range(len(axes), len(axes) + rank))}, axes)


@dataclass
class Reshape(Linear):
    """Takes x, which has the shape `before` if it is to have a gradient. A view if in C order."""

    shape: Shape
    before: Shape = ()
    function = "reshape"
    is_arithmetic = flushes_itself = True
    stored_name = "moves.Reshape"

    def signature(self, shapes: Shapes) -> Signature:
        return new_axes(shapes, len(self.shape))

    def formula(self, xp: Any, values: Values) -> Values:
        return {OUT: xp.reshape(values["x"], self.shape)}

    def run(self, device: Device, values: Values, outs: Values) -> dict[str, Array]:
        x = device.array(self.function, "x", values["x"])
        return {OUT: device.in_c_order(x).reshape(self.shape)}

    def transposed(self, dy: Any) -> Any:
        return apply(Reshape(self.before, self.shape), {"x": dy})


class Transpose(Linear):
    """Takes x, and reverses its axes."""

    function = "T"
    stored_name = "moves.Transpose"
    flushes_itself = True

    def signature(self, shapes: Shapes) -> Signature:
        return new_axes(shapes, len(shapes["x"]))

    def run(self, device: Device, values: Values, outs: Values) -> dict[str, Array]:
        return {OUT: device.array(self.function, "x", values["x"]).transpose()}

    def transposed(self, dy: Any) -> Any:
        return apply(self, {"x": dy})


@dataclass
class Broadcast(Underived):
    """Takes x, and broadcasts it."""

    shape: Shape
    function = "broadcast"
    stored_name = "moves.Broadcast"
    flushes_itself = True

    def signature(self, shapes: Shapes) -> Signature:
        return new_axes(shapes, len(self.shape))

    def run(self, device: Device, values: Values, outs: Values) -> dict[str, Array]:
        return {OUT: broadcast_view(device.array(self.function, "x", values["x"]), self.shape)}


class Separate(Underived):
    """Gives each of its values, in a copy unless it is writable and has memory of its own."""

    function = "grad"
    stored_name = "moves.Separate"
    flushes_itself = True

    def signature(self, shapes: Shapes) -> Signature:
        numbers = itertools.count()
        axes = {name: tuple(next(numbers) for _ in shape) for name, shape in shapes.items()}
        return Signature(shapes, axes, axes)

    def run(self, device: Device, values: Values, outs: Values) -> dict[str, Array]:
        results, owners = {}, set()
        for name, array in values.items():
            is_own = (
                array.flags.writeable
                and not is_broadcast(array)
                and id(owner_of(array)) not in owners
            )
            results[name] = array.transpose(range(array.ndim)) if is_own else device.copy(array)
            owners.add(id(owner_of(array)))
        return results


@dataclass
class Move(Linear):
    """Takes x, from one device to another."""

    source: str
    target: str
    function = "to"
    stored_name = "moves.Move"
    flushes_itself = True

    def run(self, device: Device, values: Values, outs: Values) -> dict[str, Array]:
        return {OUT: transfer(values["x"], device_named(self.target))}

    def transposed(self, dy: Any) -> Any:
        return apply(Move(self.target, self.source), {"x": dy})


@dataclass
class Cast(Linear):
    """Takes x, and copies it into a float type. The tape casts the gradient back."""

    dtype: DType
    function = "astype"
    stored_name = "moves.Cast"

    def run(self, device: Device, values: Values, outs: Values) -> dict[str, Array]:
        return {OUT: device.copy(device.array(self.function, "x", values["x"]), self.dtype)}

    def transposed(self, dy: Any) -> Any:
        return dy


@dataclass
class Copy(Underived):
    """Takes `value`, and gives it the shape of `like` and this type, in OUT or in a new array."""

    function: str
    dtype: DType
    #: What messages call the value and the destination.
    names: tuple[str, str] = ("value", "the tensor")
    stored_name = "moves.Copy"

    def signature(self, shapes: Shapes) -> Signature:
        return same_shape(shapes, self.results)

    def run(self, device: Device, values: Values, outs: Values) -> dict[str, Array]:
        function, like, value = self.function, values["like"], values["value"]
        if type(value) in (int, bool) and is_float_type(self.dtype):
            value = device.arrays(function, {self.names[0]: value})[0][self.names[0]]
        elif type(value) in (int, bool, list, tuple) and not is_float_type(self.dtype):
            value = _exactly(real_array(function, self.names[0], value), self.dtype)
        source = device.array(function, self.names[0], value)
        if not is_float_type(self.dtype) and source.dtype.type is not self.dtype.type:
            raise TypeError(
                f"{function}: {self.names[0]} has dtype {source.dtype}; expected {self.dtype}, "
                "since only a float type can be converted to"
            )
        check_broadcast(function, self.names[0], source.shape, self.names[1], like.shape)
        if OUT in outs:
            result = checked_out(device, function, outs[OUT], like.shape, self.dtype, self.names[1])
            source = unaliased_or_same(device, source, result)
        else:
            result = device.empty_like(like, self.dtype)
        device.own_backend.copy(source, result)
        return {OUT: result}


def _exactly(array: Array, dtype: DType) -> Array:
    """Python's integers have no type of their own."""
    given = np.asarray(array)
    if is_float_type(given.dtype) or not np.array_equal(given.astype(dtype), given):
        return given
    return given.astype(dtype)
