"""RMS norm, layer norm and their gradients, as ops."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from nonlin._array.axes import Axis, from_the_end, row_axes
from nonlin._array.parameters import real_parameter
from nonlin._array.shapes import broadcast_like, spread
from nonlin._array.types import Array, compute_type, result_type
from nonlin._core import MOMENTS
from nonlin._device.device import Device
from nonlin._device.outputs import unaliased, unaliased_or_same
from nonlin._ops import rows
from nonlin._ops.dispatch import call
from nonlin._ops.gradients import gradient_arrays
from nonlin._ops.looped import for_each_entry
from nonlin._ops.op import OUT, Gradient, Op, Values
from nonlin._ops.signature import Shapes, Signature

_AFFINE = ("weight", "bias")
#: The moments of a shorter row would take too large a share of its memory.
_LEAST_WITH_MOMENTS = 64
#: From so many elements for each weight, a call for each costs less than more passes over them all.
_LEAST_FOR_OWN_CALL = 4096


@dataclass
class Norm(Op):
    function: str
    #: Whether it takes the mean away, as a layer norm does.
    is_centred: bool
    eps: float
    axis: Axis
    #: The other axes of x that the weight and the bias have, as under a vmap. They are negative.
    ensemble_axes: tuple[int, ...] = field(default=(), kw_only=True)
    shared = _AFFINE

    def axes(self, rank: int) -> tuple[int, ...]:
        return tuple(sorted(row_axes(self.function, self.axis, rank, coerce=False)))

    def affine_axes(self, rank: int) -> tuple[int, ...]:
        along = self.axes(rank)
        if not self.ensemble_axes:
            return along
        return tuple(sorted((*along, *(rank + axis for axis in self.ensemble_axes))))

    def signature(self, shapes: Shapes) -> Signature:
        whole = tuple(range(len(shapes["x"])))
        along, affine = self.axes(len(whole)), self.affine_axes(len(whole))
        axes = {"x": whole, "weight": affine, "bias": affine, "dy": whole}
        like = {name: "x" if name == OUT else name for name in self.results}
        results = {name: axes[argument] for name, argument in like.items()}
        return Signature(shapes, axes, results, along, like, own_types=self.results)

    def for_batches(self, shapes: Shapes) -> "Norm":
        rank = len(shapes["x"])
        return replace(self, axis=from_the_end(self.axes(rank), rank))

    def for_ensembles(self, shapes: Shapes) -> Op:
        axes = -1 - len(shapes["x"]), *self.ensemble_axes
        return replace(self.for_batches(shapes), ensemble_axes=axes)

    def _checked(self, device: Device, values: Values) -> tuple[dict[str, Array], list[float]]:
        """The arrays, and the kernel's parameters."""
        function = self.function
        arrays = {name: device.array(function, name, value) for name, value in values.items()}
        x = arrays["x"]
        row_shape = tuple(x.shape[axis] for axis in self.axes(x.ndim))
        expected = tuple(x.shape[axis] for axis in self.affine_axes(x.ndim))
        for name in _AFFINE:
            if name in arrays and arrays[name].shape != expected:
                raise ValueError(
                    f"{function}: {name} has shape {arrays[name].shape}; expected {expected}, "
                    f"that of the normalized axes of x, whose shape is {x.shape}"
                )
        eps = real_parameter(function, "eps", self.eps, compute_type(result_type(x)))
        if eps < 0:
            raise ValueError(f"{function}: eps is {self.eps}; expected 0 or more")
        return arrays, [eps, math.prod(row_shape), self.is_centred]

    def _aux(self, array: Array | None, x: Array) -> Array | None:
        return None if array is None else spread(array, self.affine_axes(x.ndim), x.shape)


class Forward(Norm):
    """Takes x, and perhaps weight and bias."""

    stored_name = "norm.Forward"

    def run(self, device: Device, values: Values, outs: Values) -> dict[str, Array]:
        arrays, params = self._checked(device, values)
        x, out = arrays["x"], outs.get(OUT)
        axes, aux = self.axes(x.ndim), tuple(self._aux(arrays.get(n), x) for n in _AFFINE)
        residuals = self._residuals(device, x, axes)
        y = rows.mapped(
            device, self.function, "norm", params, axes, [x], result_type(x), out, aux, **residuals
        )
        return {OUT: y, **residuals}

    def _residuals(self, device: Device, x: Array, axes: tuple[int, ...]) -> dict[str, Array]:
        return {}

    def with_residuals(self, need: Mapping[str, int]) -> Op:
        return _WithMoments(**vars(self))

    def saves(self, values: Collection[str], need: Collection[str]) -> Collection[str]:
        return [name for name in values if name != "bias" or name in need]

    def gradients(self, incoming: Values, saved: Values, need: Collection[str]) -> Values:
        options = self.is_centred, self.eps, self.axis, tuple(need)
        op = Backward(f"{self.function}.backward", *options, ensemble_axes=self.ensemble_axes)
        return call(op, {"dy": incoming[OUT], **saved}, {})


class _WithMoments(Forward):
    """Also gives what it has summed of each row, which saves a CPU's backward that work."""

    def _residuals(self, device: Device, x: Array, axes: tuple[int, ...]) -> dict[str, Array]:
        if device.name != "cpu" or math.prod(x.shape[axis] for axis in axes) < _LEAST_WITH_MOMENTS:
            return {}
        others = [length for axis, length in enumerate(x.shape) if axis not in axes]
        return {"moments": device.empty((MOMENTS, *others), compute_type(result_type(x)))}


@dataclass
class Backward(Norm, Gradient):
    """Takes dy and the forward's values, and perhaps its moments."""

    need: tuple[str, ...]
    stored_name = "norm.Backward"

    @property
    def results(self) -> tuple[str, ...]:
        return tuple(self.need)

    def run(self, device: Device, values: Values, outs: Values) -> dict[str, Array]:
        arrays, params = self._checked(device, values)
        x, weight = arrays["x"], arrays.get("weight")
        dy = broadcast_like(self.function, "dy", arrays["dy"], "x", x.shape)
        backend = device.backend(self.function)
        like = {name: (arrays[name], result_type(arrays[name])) for name in self.need}
        results = gradient_arrays(device, self.function, like, outs)
        for name in outs:
            separate = unaliased_or_same if name == "x" else unaliased
            x, dy = separate(device, x, results[name]), separate(device, dy, results[name])
            weight = None if weight is None else unaliased(device, weight, results[name])

        # The kernel's sums are over all rows, which is not what an ensemble's members get.
        apart = [name for name in _AFFINE if name in results] if self.ensemble_axes else []
        if apart and x.size >= _LEAST_FOR_OWN_CALL * math.prod(
            x.shape[a] for a in self.ensemble_axes
        ):
            self._run_each_member(device, arrays | {"dy": dy}, results)
            return results
        if "x" in results or not apart:
            rows.run(
                backend, "norm_backward", params, self.axes(x.ndim), x, dy, results.get("x"),
                aux=(self._aux(weight, x),), known_moments=arrays.get("moments"),
                batch_sums=() if apart else tuple(map(results.get, _AFFINE)),
            )  # fmt: skip
        for name in apart:
            self._sum_for_each_member(
                device, params, x if name == "weight" else None, dy, results[name]
            )
        return results

    def _run_each_member(self, device: Device, arrays: Values, results: Values) -> None:
        """Along the first of the ensemble's axes, which a vmap has put before all of a row's."""
        (first, *others), rank = self.ensemble_axes, arrays["x"].ndim
        order = sorted(range(rank), key=lambda axis: axis != rank + first)

        def by_member(given: Values) -> Values:
            return {
                name: array if name in _AFFINE else array.transpose(order)
                for name, array in given.items()
                if name != "moments"
            }

        op, values = replace(self, ensemble_axes=tuple(others)), by_member(arrays)
        for_each_entry(device, op, values, tuple(values), by_member(results))

    def _sum_for_each_member(
        self, device: Device, params: list[float], x: Array | None, dy: Array, result: Array
    ) -> None:
        """Of dy, or of its products with the normalized x."""
        backend, affine = device.backend(self.function), self.affine_axes(dy.ndim)
        others = tuple(axis for axis in range(dy.ndim) if axis not in affine)
        terms = dy
        if x is not None:
            terms = device.empty_like(x, compute_type(result_type(x))) if others else result
            rows.run(backend, "norm", params, self.axes(x.ndim), x, None, terms, aux=(dy, None))
        if others:
            rows.run(device.own_backend, "sum", [1], others, terms, values=result)
        elif terms is not result:
            device.own_backend.copy(terms, result)

    def formula(self, xp: Any, values: Values) -> Values:
        x, axes = values["x"], self.axes(values["x"].ndim)
        affine = self.affine_axes(x.ndim)
        others = tuple(axis for axis in range(x.ndim) if axis not in affine)

        def mean(terms: Any) -> Any:
            return xp.mean(terms, axis=axes, keepdims=True) if axes else terms

        def centred(terms: Any) -> Any:
            return terms - mean(terms) if self.is_centred else terms

        # The second time takes away what the first mean has lost in rounding.
        deviations, dy = centred(centred(x)), xp.broadcast_to(values["dy"], x.shape)
        # In a unit near the row's spread, no square overflows or underflows.
        floor = float(self.eps) ** 0.5
        unit = 2 ** xp.floor(xp.log2(mean(abs(deviations)) + max(floor, xp.finfo(x.dtype).tiny)))
        deviations = deviations / unit
        inverse = (mean(deviations * deviations) + (floor / unit) ** 2) ** -0.5
        z, g = deviations * inverse, dy
        if "weight" in values:
            g = dy * values["weight"].reshape(
                [n if a in affine else 1 for a, n in enumerate(x.shape)]
            )
        found = {"x": (centred(g) - z * mean(g * z)) * inverse / unit}
        for name, terms in zip(_AFFINE, (dy * z, dy), strict=True):
            found[name] = xp.sum(terms, axis=others) if others else terms
        return {name: found[name] for name in self.need}
