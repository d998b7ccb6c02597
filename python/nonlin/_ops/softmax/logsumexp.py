"""The logarithm of a sum of exponentials."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any, NoReturn

from nonlin._array.axes import Axis, from_the_end, row_axes
from nonlin._array.layouts import broadcast_view
from nonlin._array.shapes import broadcast_like, broadcast_together, without_axes
from nonlin._array.types import Array, compute_type
from nonlin._core import Kernel, Pass
from nonlin._device.device import Device
from nonlin._ops import rows
from nonlin._ops.broadcast_sums import stretched_axes, summed_formula
from nonlin._ops.dispatch import apply, call
from nonlin._ops.layer import Layer, Varied
from nonlin._ops.op import OUT, Gradient, Op, Values, given, refuse_gradient
from nonlin._ops.signature import Shapes, Signature, broadcast_axes, padded
from nonlin._ops.softmax.softmax import softmax
from nonlin._runtime.arguments import flag

#: WeightedLogSumExp::Wanted in cpp/ops/rows/logsumexp.h.
_LOGARITHM, _LOGARITHM_OF_MAGNITUDE, _SIGN = range(3)


class LogSumExp(Layer):
    """log(sum(b * exp(a))), with SciPy's arguments."""

    def __call__(
        self,
        a: Any,
        axis: Axis = None,
        b: Any = None,
        keepdims: bool = False,
        return_sign: bool = False,
        *,
        where: Any = None,
        **unknown: NoReturn,
    ) -> Varied:
        """Returns one number for each row, in the arguments' kind and promoted float type.

        a            An array, a tensor or a nested list.
        axis         The axes that make a row: an integer, a tuple of them, or None for all.
        b            Factors that broadcast with a. An entry whose factor is 0 is left out.
        keepdims     Keeps those axes, with a length of 1.
        return_sign  Returns log(abs(sum)) and the sum's sign. Otherwise a negative sum gives NaN.
        where        Booleans that broadcast to a. An entry that is False is left out.
        """
        if unknown:
            self._refuse(self.__call__, unknown)
        op = Forward(self.__name__, axis, keepdims, flag(self.__name__, "return_sign", return_sign))
        results = call(op, {"a": a, **given(b=b, where=where)}, {})
        return (results[OUT], results["sign"]) if return_sign else results[OUT]

    def backward(
        self,
        ds: Any,
        a: Any,
        axis: Axis = None,
        b: Any = None,
        keepdims: bool = False,
        *,
        where: Any = None,
        **unknown: NoReturn,
    ) -> Any:
        """The gradient of log(abs(sum)) for a. `ds` broadcasts to the shape of the result."""
        if unknown:
            self._refuse(self.backward, unknown)
        op = Backward(f"{self.__name__}.backward", axis, keepdims)
        return apply(op, {"ds": ds, "a": a, **given(b=b, where=where)})


@dataclass
class Reduced(Op):
    function: str
    axis: Axis
    keepdims: bool

    def axes(self, rank: int) -> tuple[int, ...]:
        flag(self.function, "keepdims", self.keepdims)
        return row_axes(self.function, self.axis, rank, coerce=False)

    def signature(self, shapes: Shapes) -> Signature:
        whole, own = broadcast_axes(shapes, [name for name in ("a", "b") if name in shapes])
        reduced = tuple(whole[axis] for axis in sorted(self.axes(len(whole))))
        collapsed = {axis + 1: axis for axis in reduced if self.keepdims}
        result = tuple(sorted({*whole, *collapsed}.difference(reduced)))
        is_gradient = "ds" in shapes
        a = padded(own["a"], whole) if is_gradient else whole
        return Signature(
            shapes,
            {"a": a, "b": whole, "where": whole, "ds": result},
            dict.fromkeys(self.results, own["a"] if is_gradient else result),
            reduced,
            {OUT: "a"} if is_gradient else {},
            untyped=("where", "ds"),
            collapsed=collapsed,
            broadcast=("b", "where"),
        )

    def for_batches(self, shapes: Shapes) -> Op:
        rank = max(len(shapes[name]) for name in ("a", "b") if name in shapes)
        return replace(self, axis=from_the_end(self.axes(rank), rank))

    def saves(self, values: Collection[str], need: Collection[str]) -> Collection[str]:
        refuse_gradient(self, need, "b")
        return values


@dataclass
class Forward(Reduced):
    """Takes a, and perhaps b and where."""

    return_sign: bool
    stored_name = "logsumexp.Forward"

    @property
    def results(self) -> tuple[str, ...]:
        return (OUT, "sign") if self.return_sign else (OUT,)

    def run(self, device: Device, values: Values, outs: Values) -> dict[str, Array]:
        checked = _Call(self, device, values)
        results = {name: device.empty(checked.result_shape, checked.dtype) for name in self.results}
        wanted = _LOGARITHM_OF_MAGNITUDE if self.return_sign else _LOGARITHM
        checked.run(wanted, values=checked.each_row(results[OUT]))
        if self.return_sign and checked.a.size == 0:  # SciPy gives the sign of the result, -inf.
            minus_one = Kernel("constant", (-1.0,), Pass.forward)
            device.own_backend.elementwise([(minus_one, (results[OUT],))], [results["sign"]])
        elif self.return_sign:
            checked.run(_SIGN, values=checked.each_row(results["sign"]))
        return results

    def gradients(self, incoming: Values, saved: Values, need: Collection[str]) -> Values:
        op = Backward(f"{self.function}.backward", self.axis, self.keepdims)
        return {"a": apply(op, {"ds": incoming[OUT], **saved})} if OUT in incoming else {}


class Backward(Reduced, Gradient):
    """Takes ds and the forward's values."""

    stored_name = "logsumexp.Backward"

    def run(self, device: Device, values: Values, outs: Values) -> dict[str, Array]:
        checked = _Call(self, device, values)
        ds = device.array(self.function, "ds", values["ds"])
        ds = broadcast_like(self.function, "ds", ds, "the result", checked.result_shape)
        da = device.empty_like(checked.given_a, checked.dtype)
        full = da[(*[None] * (checked.a.ndim - da.ndim), ...)]
        stretched = stretched_axes(da.shape, checked.a.shape)
        terms = device.empty_like(checked.a, compute_type(checked.dtype)) if stretched else full
        checked.run(_LOGARITHM_OF_MAGNITUDE, out=terms, dvalues=checked.each_row(ds))
        if stretched:
            sums = without_axes(full, stretched)
            rows.run(device.own_backend, "sum", [1], stretched, terms, values=sums)
        return {OUT: da}

    def formula(self, xp: Any, values: Values) -> Values:
        shape = xp.broadcast_shapes(*(values[name].shape for name in ("a", "b") if name in values))
        a, axes = xp.broadcast_to(values["a"], shape), self.axes(len(shape))
        b = values.get("b", xp.ones_like(a))
        kept = (b != 0) & (values.get("where", 1) != 0)

        def row_sum(terms: Any) -> Any:
            return xp.sum(terms, axis=axes, keepdims=True) if axes else terms

        # Entries of +inf share the gradient, whatever else changes.
        is_infinite = kept & (a == xp.inf)
        kept = kept & (is_infinite | (row_sum(is_infinite) == 0))
        terms = softmax(xp.where(is_infinite, 0, a), axes, safe=True, where=kept) * xp.where(
            kept, b, 0
        )
        total = row_sum(terms)
        each_row = [n for axis, n in enumerate(shape) if axis not in axes]
        ds = xp.broadcast_to(values["ds"], total.shape if self.keepdims else each_row)
        da = terms * (ds.reshape(total.shape) / xp.where(total == 0, 1, total))
        return {OUT: summed_formula(xp, da, values["a"].shape)}


class _Call:
    """A call's checked arguments."""

    def __init__(self, op: Reduced, device: Device, values: Values) -> None:
        function, self._keepdims = op.function, op.keepdims
        arrays, self.dtype = device.arrays(
            function, {n: values[n] for n in ("a", "b") if n in values}
        )
        self.a = self.given_a = arrays["a"]
        self._b = None
        if "b" in arrays:
            self.a = broadcast_together(function, arrays)
            self._b = broadcast_view(arrays["b"], self.a.shape)
        self._mask = rows.mask(device, function, values, "a", self.a.shape)
        self._axes, self._backend = op.axes(self.a.ndim), device.backend(function)
        lengths = [
            (1 if op.keepdims else None) if axis in self._axes else n
            for axis, n in enumerate(self.a.shape)
        ]
        self.result_shape = tuple(n for n in lengths if n is not None)

    def each_row(self, array: Array) -> Array:
        return without_axes(array, self._axes) if self._keepdims else array

    def run(self, wanted: int, **arrays: Any) -> None:
        if self._b is not None or wanted == _SIGN:
            struct = "weighted_logsumexp"
        elif self._mask is not None:
            struct = "masked_logsumexp"
        else:
            struct = "logsumexp_backward" if "out" in arrays else "logsumexp"
        rows.run(
            self._backend,
            struct,
            [wanted],
            self._axes,
            self.a,
            aux=(self._mask, self._b),
            **arrays,
        )


logsumexp = LogSumExp(
    "logsumexp",
    example="""
    >>> nl.logsumexp([[1000.0, 1000.0], [0.0, -np.inf]], axis=1)
    array([1000.69314718,    0.        ])
    >>> nl.logsumexp.backward(1.0, [1000.0, 1000.0])
    array([0.5, 0.5])
    """,
)
