"""An elementwise function of two arrays that broadcast, and its gradients, as ops."""

import functools
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from nonlin._array.layouts import broadcast_view
from nonlin._array.shapes import broadcast_like, broadcast_together
from nonlin._array.types import Array
from nonlin._device.device import Device
from nonlin._device.outputs import result_array, unaliased, unaliased_or_same
from nonlin._ops import elementwise
from nonlin._ops.activations.declaration import Declaration
from nonlin._ops.broadcast_sums import Tile, stretched_axes, sum_into, summed_formula
from nonlin._ops.dispatch import apply, call
from nonlin._ops.gradients import gradient_arrays
from nonlin._ops.op import OUT, Gradient, Op, Values
from nonlin._ops.signature import Shapes, Signature, broadcast_axes, padded
from nonlin._ops.two_arrays.two_array_rules import RULES, Chain, Rule


@dataclass
class TwoArrays(Op):
    function: str
    #: A key of RULES.
    name: str
    activation: Declaration | None

    @property
    def rule(self) -> Rule:
        return RULES[self.name](self.function, self.activation)

    def for_batches(self, shapes: Shapes) -> Op:
        return self

    def _like(self, arrays: dict[str, Array]) -> Array:
        """An array with the result's shape and layout."""
        first, second = pair = [arrays[name] for name in self.rule.names]
        if first.shape == second.shape:
            return first
        both = broadcast_together(self.function, dict(zip(self.rule.names, pair, strict=True)))
        return next((array for array in pair if array.shape == both.shape), both)

    def _run_chain(self, device: Device, chain: Chain, out: Array | None) -> None:
        """With `out`, what the chain stores is flushed if the op says so."""
        links = [
            (
                kernel.flushing(out)
                if self.flush == "all" and out is not None and to is not None
                else kernel,
                operands,
            )
            for kernel, operands, to in chain
        ]
        device.backend(self.function).elementwise(links, [to for _, _, to in chain])


class Forward(TwoArrays):
    """Takes the two arrays, under the names that its rule has for them."""

    stored_name = "two_arrays.Forward"
    flushes_itself = True

    def signature(self, shapes: Shapes) -> Signature:
        axes, own = broadcast_axes(shapes, self.rule.names)
        whole = [name for name in own if own[name] == axes]
        like = {OUT: whole[0]} if whole else {}
        return Signature(
            shapes, dict.fromkeys(own, axes), {OUT: axes}, like=like, broadcast=tuple(own)
        )

    def run(self, device: Device, values: Values, outs: Values) -> dict[str, Array]:
        arrays, dtype = device.arrays(self.function, values)
        result = result_array(device, self.function, outs.get(OUT), self._like(arrays), dtype)
        a, b = (arrays[name] for name in self.rule.names)
        if outs:
            a, b = unaliased_or_same(device, a, result), unaliased_or_same(device, b, result)
        self._run_chain(device, self.rule.value(dtype, a, b, result), result)
        return {OUT: result}

    def saves(self, values: Collection[str], need: Collection[str]) -> Collection[str]:
        return values

    def gradients(self, incoming: Values, saved: Values, need: Collection[str]) -> Values:
        op = Backward(f"{self.function}.backward", self.name, self.activation, tuple(need))
        return call(op, {**saved, "dy": incoming[OUT]}, {})


@dataclass
class Backward(TwoArrays, Gradient):
    """Takes dy and the forward's values."""

    need: tuple[str, ...]
    stored_name = "two_arrays.Backward"

    @property
    def results(self) -> tuple[str, ...]:
        return tuple(self.need)

    def signature(self, shapes: Shapes) -> Signature:
        axes, own = broadcast_axes(shapes, self.rule.names)
        results = {name: own[name] for name in self.need}
        arguments = {name: padded(own[name], axes) for name in own} | {"dy": axes}
        like = {name: name for name in results}
        return Signature(shapes, arguments, results, like=like, broadcast=tuple(own))

    def compute(self, device: Device, values: Values, outs: Values) -> dict[str, Array]:
        """`run` flushes too, but not the sums that an adapter makes of its results."""
        return self.run(device, values, outs)

    def run(self, device: Device, values: Values, outs: Values) -> dict[str, Array]:
        arrays, dtype = device.arrays(self.function, values)
        like, rule = self._like(arrays), self.rule
        broadcast_like(self.function, "dy", arrays["dy"], "the result", like.shape)
        reads_before_writing = rule.struct(dtype) is not None
        results = gradient_arrays(
            device, self.function, {n: (arrays[n], dtype) for n in self.need}, outs
        )
        whole = {n: r for n, r in results.items() if not stretched_axes(r.shape, like.shape)}
        for name in outs:
            may_be_same = name in whole and (len(whole) == 1 or reads_before_writing)
            separate = unaliased_or_same if may_be_same else unaliased
            arrays = {n: separate(device, array, results[name]) for n, array in arrays.items()}
        operands = [arrays[name] for name in (*rule.names, "dy")]

        def fill(name: str, tile: Tile, terms: Array) -> None:
            a, b, dy = (broadcast_view(array, like.shape)[tile] for array in operands)
            first, second = (terms if name == each else None for each in rule.names)
            self._run_chain(device, rule.partials(dtype, a, b, dy, first, second), None)

        # These come first, since the others may take the place of an operand.
        for name in [name for name in results if name not in whole]:
            sum_into(device, results[name], like, functools.partial(fill, name))
            if self.flush == "all":
                elementwise.flush_in_place(device, results[name])
        if whole:
            full = {n: r[(*[None] * (like.ndim - r.ndim), ...)] for n, r in whole.items()}
            (a, b, dy), (first, second) = operands, map(full.get, rule.names)
            chain = rule.partials(dtype, a, b, dy, first, second)
            self._run_chain(device, chain, next(iter(whole.values())))
        return results

    def formula(self, xp: Any, values: Values) -> Values:
        shape = xp.broadcast_shapes(*(value.shape for value in values.values()))
        a, b, dy = (xp.broadcast_to(values[name], shape) for name in (*self.rule.names, "dy"))
        forward, names = Forward(self.function, self.name, self.activation), self.rule.names
        partials = self.rule.formula(
            xp, lambda *pair: apply(forward, dict(zip(names, pair, strict=True))), a, b, dy
        )
        terms = dict(zip(names, partials, strict=True))
        return {name: summed_formula(xp, terms[name], values[name].shape) for name in self.need}
