"""Attention and its gradients, as ops."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, fields
from types import ModuleType
from typing import Any, ClassVar

import numpy as np

from nonlin._array.layouts import broadcast_view, unbroadcast
from nonlin._array.parameters import real_parameter
from nonlin._array.shapes import broadcast_like
from nonlin._array.types import FLOAT64, Array, compute_type
from nonlin._device.device import Device
from nonlin._device.outputs import checked_out
from nonlin._ops import rows
from nonlin._ops.attention import composed, formula, fused
from nonlin._ops.attention.problem import (
    KEEP_BITS,
    MASKS,
    Problem,
    default_scale,
    heads_of,
    keep_gain,
    result_shape,
)
from nonlin._ops.dispatch import call
from nonlin._ops.gradients import gradient_arrays
from nonlin._ops.op import OUT, Gradient, Op, Values, refuse_gradient
from nonlin._ops.scratch_math import ZERO, fill
from nonlin._ops.signature import Shapes, Signature, with_stretched
from nonlin._runtime.arguments import flag

_UNTYPED = (*MASKS, KEEP_BITS)


@dataclass
class Attention(Op):
    function: str
    scale: float | None
    causal: bool
    softcap: float | None
    dropout: float
    #: Whether a causal query i sees the keys j <= i, as PyTorch's does, whatever their numbers.
    aligns_first: bool = False

    def signature(self, shapes: Shapes) -> Signature:
        rank = max(2, *(len(shapes[name]) for name in "qkv"))
        *leading, heads, key_heads, queries, keys, key_bytes, features, value_features = range(
            0, 2 * max(rank, 3) + 8, 2
        )
        is_grouped = any(heads_of(shapes[n]) not in (1, heads_of(shapes["q"])) for n in "kv")
        of_keys = key_heads if is_grouped else heads
        last = dict.fromkeys(shapes, (heads, queries, keys)) | {
            "q": (heads, queries, features),
            "k": (of_keys, keys, features),
            "v": (of_keys, keys, value_features),
            KEEP_BITS: (heads, queries, key_bytes),
            **dict.fromkeys(("dy", OUT), (heads, queries, value_features)),
        }
        whole = {name: (*leading, *axes)[-rank:] for name, axes in last.items()}
        axes = with_stretched(shapes, {name: whole[name] for name in shapes})
        reduced = (
            *(heads, key_heads) * is_grouped,
            *(queries,) * bool(self.causal),
            *(keys, key_bytes, features, value_features),
        )
        results = {
            name: whole[OUT] if name == OUT else axes[name][rank - len(shapes[name]) :]
            for name in self.results
        }
        like = {name: name for name in self.results if name != OUT}
        fills_result = len(shapes["q"]) == rank and axes["q"] == whole["q"]
        if OUT in results and fills_result and shapes["q"][-1:] == shapes["v"][-1:]:
            like[OUT] = "q"
        others = tuple(name for name in shapes if name != "q")
        return Signature(shapes, axes, results, reduced, like, untyped=_UNTYPED, broadcast=others)

    def for_batches(self, shapes: Shapes) -> Op:
        return self

    def _diagonal(self, queries: int, keys: int) -> int:
        if not flag(self.function, "causal", self.causal):
            return keys
        return 0 if self.aligns_first else keys - queries

    def _checked(self, device: Device, values: Values) -> Problem:
        function = self.function
        typed = {name: value for name, value in values.items() if name not in _UNTYPED}
        arrays, dtype = device.arrays(function, typed)
        for name in filter(values.__contains__, _UNTYPED):
            mask = arrays[name] = device.array(function, name, values[name])
            if name in MASKS and mask.dtype != bool and mask.size:  # An empty list has no type.
                hint = ", and numbers to add as bias" * (name == "where")
                raise TypeError(
                    f"{function}: {name} has dtype {mask.dtype}; expected booleans{hint}"
                )
        if "bias" in arrays and arrays["bias"].dtype == bool:  # As 0 and 1, it would hide nothing.
            raise TypeError(
                f"{function}: bias has dtype bool; expected numbers to add, and a mask as where"
            )
        shape, wide = result_shape(function, arrays), compute_type(dtype)
        (queries, features), keys = arrays["q"].shape[-2:], arrays["k"].shape[-2]

        scale = default_scale(features) if self.scale is None else self.scale
        scale, cap = real_parameter(function, "scale", scale, wide), 0.0
        if self.softcap is not None:
            cap = real_parameter(function, "softcap", self.softcap, wide)
            # The kernels multiply by scale / softcap, where a small scale may count as up to 2.
            least = max(abs(scale), 2) / float(np.finfo(wide).max)
            if cap <= least:
                bound = f"{least:.3g} in {wide}" if self.softcap > 0 else 0
                raise ValueError(
                    f"{function}: softcap is {self.softcap}; expected one above {bound}"
                )
        dropout = real_parameter(function, "dropout", self.dropout, FLOAT64)
        if not 0 <= dropout <= 1:
            raise ValueError(f"{function}: dropout is {self.dropout}; expected 0 to 1")
        if dropout and "keep" not in values and KEEP_BITS not in values:
            raise ValueError(
                f"{function}: dropout is {self.dropout}, and there is no keep; expected the "
                "booleans that you have drawn, such as rng.random(shape_of_scores) >= dropout"
            )
        diagonal = self._diagonal(queries, keys)
        return Problem(arrays, shape, dtype, diagonal, scale, cap, keep_gain(dropout))


def _way(device: Device) -> ModuleType:
    return fused if device.name == "cpu" else composed


def _unaliased(device: Device, problem: Problem, out: Array) -> Problem:
    arrays = {name: rows.unaliased_aux(device, a, out) for name, a in problem.arrays.items()}
    return problem._replace(arrays=arrays)


class Forward(Attention):
    """Takes q, k and v, and perhaps bias, where and keep."""

    stored_name = "attention.Forward"
    stand_ins: ClassVar[Mapping[str, str]] = {"keep": KEEP_BITS}

    def run(self, device: Device, values: Values, outs: Values) -> dict[str, Array]:
        problem, backend = self._checked(device, values), device.backend(self.function)
        q, shape, dtype = problem.arrays["q"], problem.shape, problem.dtype
        if OUT in outs:
            y = checked_out(device, self.function, outs[OUT], shape, dtype)
            problem = _unaliased(device, problem, y)
        else:
            y = device.empty_like(q, dtype) if q.shape == shape else device.empty(shape, dtype)
        residuals = self._residuals(device, problem)
        if problem.arrays["k"].shape[-2] == 0:
            fill(device, y, ZERO, y)
        elif y.size:
            problem = problem._replace(arrays={**problem.arrays, **residuals})
            _way(device).forward(device, backend, problem, y)
        return {OUT: y, **residuals}

    def _residuals(self, device: Device, problem: Problem) -> dict[str, Array]:
        return {}

    def with_residuals(self, need: Mapping[str, int]) -> Op:
        return _WithKeepBits(**vars(self))

    def saves(self, values: Collection[str], need: Collection[str]) -> Collection[str]:
        refuse_gradient(self, need, *MASKS)
        return values

    def gradients(self, incoming: Values, saved: Values, need: Collection[str]) -> Values:
        options = {field.name: getattr(self, field.name) for field in fields(Attention)}
        options |= {"function": f"{self.function}.backward", "flush": ""}
        return call(Backward(**options, need=tuple(need)), {**saved, "dy": incoming[OUT]}, {})


class _WithKeepBits(Forward):
    """Also gives `keep` as bits, on a CPU and if it differs from key to key."""

    def _residuals(self, device: Device, problem: Problem) -> dict[str, Array]:
        keep = problem.arrays.get("keep")
        if device.name != "cpu" or keep is None or keep.size == 0:
            return {}
        distinct = unbroadcast(keep)
        if distinct.shape[-1:] in ((), (1,)):
            return {}
        return {KEEP_BITS: fused.packed(device, distinct)}


@dataclass
class Backward(Attention, Gradient):
    """Takes the forward's values and dy. The bits of `keep` may come in its place."""

    need: tuple[str, ...] = ()
    stored_name = "attention.Backward"

    @property
    def results(self) -> tuple[str, ...]:
        return tuple(self.need)

    def run(self, device: Device, values: Values, outs: Values) -> dict[str, Array]:
        problem, backend = self._checked(device, values), device.backend(self.function)
        broadcast_like(self.function, "dy", problem.arrays["dy"], "the result", problem.shape)
        like = {name: (problem.arrays[name], problem.dtype) for name in self.need}
        results = gradient_arrays(device, self.function, like, outs)
        for name in outs:
            problem = _unaliased(device, problem, results[name])

        keys, to_compute = problem.arrays["k"].shape[-2], {}
        for name, result in results.items():
            # What is added to all of a query's scores changes nothing.
            is_idle = name == "bias" and result.shape[-1:] in ((), (1,))
            if not is_idle and keys * math.prod(problem.shape) * result.size:
                to_compute[name] = result
        if to_compute:
            dy = broadcast_view(problem.arrays["dy"], problem.shape)
            _way(device).backward(device, backend, problem, dy, to_compute)
        for name, result in results.items():
            if name not in to_compute:
                fill(device, result, ZERO, result)
        return results

    def formula(self, xp: Any, values: Values) -> Values:
        (queries, features), keys = values["q"].shape[-2:], values["k"].shape[-2]
        found = formula.gradients(
            xp,
            self.function,
            values,
            self._diagonal(queries, keys),
            default_scale(features) if self.scale is None else float(self.scale),
            float(self.softcap or 0),
            keep_gain(float(self.dropout)),
        )
        return {name: found[name] for name in self.need}
