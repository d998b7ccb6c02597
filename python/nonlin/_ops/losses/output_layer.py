"""What the ops on a linear layer's logits have in common: their checks, axes and formula."""

import functools
import math
from abc import abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from nonlin._array.parameters import real_parameter
from nonlin._array.shapes import Shape, broadcast_like
from nonlin._array.types import FLOAT64, Array, DType, compute_type, result_type, rounded_number
from nonlin._device.device import Device, Host
from nonlin._ops.broadcast_sums import summed_formula
from nonlin._ops.elementwise import Recipe
from nonlin._ops.losses import cross_entropy_ops, entry_reductions
from nonlin._ops.losses.chunked_loss import ChunkedLoss
from nonlin._ops.losses.cross_entropy_ops import named_type
from nonlin._ops.losses.row_scores import STATISTICS, Score
from nonlin._ops.op import OUT, Op, Values
from nonlin._ops.signature import Shapes, Signature
from nonlin._ops.softmax import softmax
from nonlin._ops.tensor_math.arithmetic import MAX_BLAS_LENGTH

LAYER = ("x", "weight", "bias")
#: For each statistic that is differentiable, the value that is its gradient.
INCOMING = {name: f"dy[{name!r}]" for name in STATISTICS if name != "argmax"}
#: Of those that each member of an ensemble may have for itself.
_RANKS = {"weight": 2, "bias": 1}
#: From so many elements in a member's x and weight, a call for each costs little. One call for all
#: may copy a shared x or weight for each member, as autocast and JAX's reverse mode do.
_LEAST_FOR_OWN_CALL = 1 << 18


class OutputLayer(Op):
    """Takes x, weight and target, and perhaps bias and the values of INCOMING.

    Its results may be statistics of each row, the layer's gradients, and a loss.
    """

    ignore_index: int
    scale: float
    softcap: float | None
    #: The names of the results' type, and of autocast's for the products.
    dtype: str | None
    autocast: str | None
    #: The gradients among the results.
    need: tuple[str, ...]
    #: Whether the weight and the bias may start with the first axis of x, as under a vmap.
    is_ensemble: bool
    #: Whether 16-bit gradients stay in float32.
    is_unrounded = False
    shared = ("weight", "bias", "class_weight")
    uses_library_products = True

    @property
    @abstractmethod
    def of_logits(self) -> cross_entropy_ops.Loss:
        """The backward of a cross-entropy with the same options."""

    def signature(self, shapes: Shapes) -> Signature:
        *others, classes, features = range(max(len(shapes["x"]), 1) + 1)
        rows, of_logits = tuple(others), self.of_logits
        loss = of_logits.loss_axes(rows)
        axes = {"x": (*rows, features), "weight": (classes, features), "target": rows}
        axes |= {"bias": (classes,), "class_weight": (classes,), "dloss": loss, "divisor": ()}
        axes |= dict.fromkeys(INCOMING.values(), rows)
        axes |= {name: (rows[0], *axes[name]) for name in self._of_each_member(shapes)}
        types = dict.fromkeys(self.need if self.is_unrounded else (), "float32")
        types |= dict.fromkeys((OUT, *INCOMING), self.dtype) if self.dtype else {}
        return Signature(
            shapes,
            axes,
            {name: loss if name == OUT else axes.get(name, rows) for name in self.results},
            reduced=(classes, features, *of_logits.within_an_entry(rows)),
            like={name: name for name in self.need},
            untyped=tuple(name for name in axes if name not in LAYER),
            indices=("target",),
            types=types | {"argmax": "int64"},
            own_types=() if self.is_unrounded else tuple(self.need),
            unrounded=tuple(INCOMING),
            broadcast=tuple(_RANKS),
        )

    def _of_each_member(self, shapes: Shapes) -> list[str]:
        ranks = _RANKS if self.is_ensemble else {}
        return [name for name, rank in ranks.items() if len(shapes.get(name, ())) > rank]

    def for_batches(self, shapes: Shapes) -> Op | None:
        return None if self.is_ensemble else self

    def for_ensembles(self, shapes: Shapes) -> Op | None:
        self.checked_shapes(shapes)  # An axis too many would be taken for the members'.
        size = math.prod(shapes["x"]) + math.prod(shapes["weight"])
        op: Any = self.for_batches(shapes)
        if not op or "class_weight" in shapes or size >= _LEAST_FOR_OWN_CALL:
            return None
        whole: Op = replace(op, is_ensemble=True)
        return whole

    def under_autocast(self, type_name: str) -> Op:
        changed: Any = {"autocast": type_name, "dtype": self.dtype or "float32"}
        return replace(self, **changed)

    def formula(self, xp: Any, values: Values) -> Values:
        is_scored = values["target"][..., None] != self.ignore_index
        x, weight = xp.where(is_scored, values["x"], 0), values["weight"]
        members = x.shape[: self.is_ensemble]

        def flat(of_rows: Any) -> Any:
            count = math.prod(x.shape[len(members) : -1])
            return of_rows.reshape(*members, count, of_rows.shape[-1])

        def times(of_rows: Any, matrix: Any) -> Any:
            if matrix.ndim == 2:
                return of_rows @ matrix
            return (flat(of_rows) @ matrix).reshape(*x.shape[:-1], matrix.shape[-1])

        bias = values.get("bias", 0)
        if getattr(bias, "ndim", 0) > 1:
            bias = bias[(slice(None), *[None] * (x.ndim - 2))]
        z, slope = float(self.scale) * (times(x, weight.mT) + bias), float(self.scale)
        if self.softcap is not None:
            squashed = xp.tanh(z / float(self.softcap))
            z, slope = float(self.softcap) * squashed, slope * (1 - squashed * squashed)
        dz = slope * functools.reduce(xp.add, self.gradient_terms(xp, z, values))
        found = {"x": times(dz, weight), "weight": flat(dz).mT @ flat(x), "bias": flat(dz).sum(-2)}
        return {name: summed_formula(xp, found[name], values[name].shape) for name in self.need}

    def gradient_terms(self, xp: Any, z: Any, values: Values) -> Iterable[Any]:
        """For `formula`. Their sum is the gradient for the logits z."""
        target = values["target"]
        is_scored = target[..., None] != self.ignore_index
        slopes = {name: values[key] for name, key in INCOMING.items() if key in values}
        if "log_probs" in slopes:
            plain = replace(self.of_logits, label_smoothing=0.0, reduction="none", batch_rank=0)
            scored = {"logits": z, "target": target, "dloss": -slopes.pop("log_probs")}
            yield plain.formula(xp, scored)[OUT]
        for name, slope in slopes.items():
            log_p = softmax.log_softmax(xp.where(is_scored, z, 0))
            derivative = p = xp.exp(log_p)
            if name == "entropy":
                log_p = xp.where(p > 0, log_p, 0)
                derivative = p * (xp.sum(p * log_p, axis=-1, keepdims=True) - log_p)
            yield xp.where(is_scored, slope[..., None], 0) * derivative

    def checked_shapes(self, shapes: Shapes) -> Shape:
        """Returns that of the rows."""
        rows, own = shapes["x"][:-1], self._of_each_member(shapes)
        shapes = {n: shape[n in own and shape[:1] == rows[:1] :] for n, shape in shapes.items()}
        weight = shapes["weight"]
        if len(weight) != 2 or max(weight) > MAX_BLAS_LENGTH:
            raise ValueError(
                f"{self.function}: weight has shape {weight}; expected (V, H), each below 2^31"
            )
        expected = {
            "x": (*rows, weight[1]),
            "target": rows,
            "bias": weight[:1],
            "class_weight": weight[:1],
        }
        for name, shape in expected.items():
            if shapes.get(name, shape) != shape:
                raise ValueError(
                    f"{self.function}: {name} has shape {shapes[name]}; expected {shape}, "
                    f"for x's leading axes and a weight of shape {weight}"
                )
        return rows

    def checked_scale(self, dtype: DType) -> tuple[float, Recipe | None]:
        scale = real_parameter(self.function, "scale", self.scale, dtype)
        if self.softcap is None:
            return scale, None
        softcap = real_parameter(self.function, "softcap", self.softcap, dtype)
        if softcap <= 0:
            raise ValueError(f"{self.function}: softcap is {self.softcap}; expected more than 0")
        gain = real_parameter(self.function, "scale / softcap", scale / softcap, dtype)
        return scale, Recipe("stanh", gain, softcap)


def as_values(incoming: Values) -> dict[str, Any]:
    """The gradients of statistics among these, as a backward takes them."""
    return {key: incoming[name] for name, key in INCOMING.items() if name in incoming}


class Call:
    """A call's checked arguments."""

    def __init__(self, op: OutputLayer, device: Device, values: Values) -> None:
        self._op, self._device, function = op, device, op.function
        arrays, self._dtype = device.arrays(function, {n: values[n] for n in LAYER if n in values})
        self.arrays = arrays | {
            name: device.array(function, name, values[name])
            for name in ("target", "class_weight", "divisor")
            if name in values
        }
        self.rows_shape = op.checked_shapes({name: a.shape for name, a in self.arrays.items()})
        #: The type of a loss, and the one in which each row's numbers are computed.
        self.loss_type = named_type(function, op.dtype) if op.dtype else self._dtype
        self.wide = FLOAT64 if self.loss_type == FLOAT64 else compute_type(self._dtype)
        self.reduction, self._ignore_index, self.smoothing = op.of_logits.checked_options(self.wide)
        if "argmax" in op.results and float(self._ignore_index) != self._ignore_index:
            raise ValueError(
                f"{function}: ignore_index is {self._ignore_index}; "
                "expected one that a float64 holds exactly"
            )
        self._scale, self._cap = op.checked_scale(compute_type(self._dtype))
        self._target = cross_entropy_ops.checked_labels(device, function, self.arrays["target"])
        self._incoming = {
            name: self._checked_incoming(key, values[key])
            for name, key in INCOMING.items()
            if key in values
        }
        self._backend = device.backend(function)

    def divisor(self, class_weight: Array | None = None) -> Array:
        """That of a mean. On the CPU this checks the labels."""
        divisor = self._device.empty((), FLOAT64)
        self._label_weight(self._target, class_weight, divisor)
        return divisor

    def divisors(self, class_weight: Array | None, batch_rank: int) -> Array:
        """Those of a batch's entries."""
        device, target = self._device, self._target
        if class_weight is None or isinstance(device, Host):
            ignored = self._ignore_index
            return entry_reductions.divisors(device, target, class_weight, ignored, batch_rank)
        divisors = device.empty(target.shape[:batch_rank], FLOAT64)
        for entry in np.ndindex(divisors.shape):
            index: Any = (*entry, ...)
            self._label_weight(target[index], class_weight, divisors[index])
        return divisors

    def _label_weight(self, labels: Array, class_weight: Array | None, out: Array) -> None:
        classes = self.arrays["weight"].shape[-2]
        self._op.of_logits.label_weight(self._device, labels, class_weight, classes, out)

    def of_rows(self, array: Array) -> Array:
        """With an axis for the rows, even if the call has a single one without."""
        return array if self.rows_shape else array[None, ...]

    def score(self, kind: type[Score], dtype: DType, result: Array | None, *others: Any) -> Score:
        return kind(self._device, self._backend, self._ignore_index, dtype, result, *others)

    def run(self, scores: Iterable[Score], results: Mapping[str, Array]) -> dict[str, Array]:
        """The op's results. Those that are given belong to these scores."""
        op, device, arrays = self._op, self._device, self.arrays
        scores, results = list(scores), dict(results)
        for name, kind in STATISTICS.items():
            result, incoming = None, self._incoming.get(name) if op.need else None
            if name in op.results:
                results[name] = device.empty(self.rows_shape, self._type_of(name))
                result = self.of_rows(results[name])
            if result is not None or incoming is not None:
                dtype = self.wide if name in INCOMING else FLOAT64
                scores.append(self.score(kind, dtype, result, incoming))
        results |= {name: self._new_gradient(name) for name in op.need}

        factor_type = named_type(op.function, op.autocast) if op.autocast else self._dtype
        weight = arrays["weight"]
        if op.autocast and weight.dtype != factor_type:
            weight = device.copy(weight, factor_type)
        chunked = ChunkedLoss(
            device, self.of_rows(arrays["x"]), weight, arrays.get("bias"),
            self.of_rows(self._target), device.product_type(factor_type), self._ignore_index,
            self._scale, self._cap, scores,
        )  # fmt: skip
        if op.results:
            chunked.run({n: self.of_rows(results[n]) if n == "x" else results[n] for n in op.need})
        return {name: results[name] for name in op.results}

    def _checked_incoming(self, name: str, value: Any) -> Array:
        function = self._op.function
        if type(value) in (int, bool):
            value = rounded_number(function, name, value, self.wide)
        array = self._device.array(function, name, value)
        return broadcast_like(function, name, array, "target", self.rows_shape)

    def _type_of(self, statistic: str) -> DType:
        if statistic not in INCOMING:
            return np.dtype(np.int64)
        return self.loss_type if self._op.dtype else self.wide

    def _new_gradient(self, name: str) -> Array:
        device, value = self._device, self.arrays[name]
        dtype = compute_type(result_type(value)) if self._op.is_unrounded else result_type(value)
        # The products add up in the weight's, for which that must be in C order.
        return device.empty_like(value, dtype) if name == "x" else device.empty(value.shape, dtype)
