"""Cross-entropy and its gradient, as ops."""

import functools
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from nonlin._array.axes import checked_axis
from nonlin._array.layouts import broadcast_view
from nonlin._array.parameters import real_parameter
from nonlin._array.shapes import Shape, broadcast_like
from nonlin._array.types import FLOAT64, Array, DType, compute_type, result_type, rounded_number
from nonlin._device.device import Device, Host
from nonlin._device.dlpack import bfloat16
from nonlin._ops import rows
from nonlin._ops.dispatch import apply
from nonlin._ops.looped import for_each_entry
from nonlin._ops.losses import entry_reductions
from nonlin._ops.op import OUT, Blocks, Gradient, Op, Underived, Values, given
from nonlin._ops.scratch_math import DIVIDE, UNLESS_ZERO, chain, fill, unary
from nonlin._ops.signature import Axes, Shapes, Signature
from nonlin._ops.softmax import softmax, softmax_ops
from nonlin._ops.tensor_math.arithmetic import Binary, Scale, multiply
from nonlin._ops.tensor_math.moves import Reshape
from nonlin._runtime.arguments import choice, integer

Reduction = Literal["mean", "sum", "none"]
_INT64 = np.iinfo(np.int64)
#: The means of a batch can share one scale if their class weights are within this factor of 1.
_MODERATE_WEIGHT = 2.0**16


@dataclass
class Loss(Op):
    function: str
    axis: int
    ignore_index: int
    label_smoothing: float
    reduction: Reduction
    #: The name of the loss's type, if that is not the logits'.
    dtype: str | None = None
    #: How many first axes a vmap has added, which a sum or a mean keeps.
    batch_rank: int = 0
    shared = ("weight",)

    def is_reduced(self) -> bool:
        return not (isinstance(self.reduction, str) and self.reduction == "none")

    def loss_axes(self, rows: tuple[int, ...]) -> tuple[int, ...]:
        """Those of the rows' axes, or of their lengths, that the loss has."""
        return rows[: self.batch_rank] if self.is_reduced() else rows

    def within_an_entry(self, rows: Axes) -> Axes:
        """The rows' axes that cannot be cut, since no block would know its entry's divisor."""
        return rows[self.batch_rank :] if self.batch_rank and self.reduction == "mean" else ()

    def signature(self, shapes: Shapes) -> Signature:
        axes = tuple(range(len(shapes["logits"])))
        classes = checked_axis(self.function, self.axis, len(axes))
        others = axes[:classes] + axes[classes + 1 :]
        loss = self.loss_axes(others)
        has_labels = len(shapes["target"]) != len(axes)
        target = others if has_labels else axes
        return Signature(
            shapes,
            {"logits": axes, "target": target, "weight": (classes,), "dloss": loss},
            {name: axes if name in self.by_formula else loss for name in self.results},
            reduced=(classes, *self.within_an_entry(others)),
            like=dict.fromkeys(self.by_formula, "logits"),
            untyped=("target", "weight", "dloss"),
            indices=("target",) * has_labels,
            types={OUT: self.dtype} if self.dtype and OUT not in self.by_formula else {},
        )

    def for_batches(self, shapes: Shapes) -> Op:
        rank = len(shapes["logits"])
        axis = checked_axis(self.function, self.axis, rank) - rank
        return replace(self, axis=axis, batch_rank=self.batch_rank + self.is_reduced())

    def saves(self, values: Collection[str], need: Collection[str]) -> Collection[str]:
        if "weight" in need:
            raise ValueError(
                f"{self.function}: weight requires a gradient, which class weights do not get; "
                "expected its detach()"
            )
        return [name for name in values if name != "target" or "logits" in need]

    def formula(self, xp: Any, values: Values) -> Values:
        """The gradient for the logits."""
        moveaxis = getattr(xp, "movedim", xp.moveaxis)  # PyTorch's vmap knows only that name.
        logits, target = moveaxis(values["logits"], self.axis, -1), values["target"]
        classes, smoothing = logits.shape[-1], float(self.label_smoothing)
        weight, ones = values.get("weight", 1), xp.ones_like(logits)
        if target.ndim == logits.ndim:
            p, kept = moveaxis(target, self.axis, -1), ones > 0
            divisor = math.prod(logits.shape[self.batch_rank : -1])
        else:
            kept = target[..., None] != self.ignore_index
            p = ones * (
                kept
                & (target[..., None] == xp.arange(classes, device=getattr(target, "device", None)))
            )
            entry = {"axis": tuple(range(self.batch_rank, logits.ndim)), "keepdims": True}
            divisor = xp.where(xp.sum(kept, **entry) > 0, xp.sum(p * weight, **entry), 1)
        lacking = logits.ndim - len(self.loss_axes(logits.shape[:-1]))
        slope = values["dloss"][(..., *[None] * lacking)] if "dloss" in values else ones
        slope = xp.where(kept, slope / divisor if self.reduction == "mean" else slope, 0)
        q = weight * ((1 - smoothing) * p + smoothing / max(classes, 1))
        dlogits = softmax.softmax(xp.where(kept, logits, 0)) * xp.sum(q, axis=-1, keepdims=True) - q
        return dict.fromkeys(self.by_formula, moveaxis(slope * dlogits, -1, self.axis))

    def in_blocks(self, blocks: Blocks, values: Values, types: Mapping[str, DType]) -> Values:
        """A mean is the blocks' sums over one divisor, which counts the labels of them all."""
        values, shape = dict(values), values["logits"].shape
        if self.batch_rank and self.reduction == "mean":
            return blocks.map(self, values, types)
        count = math.prod(np.delete(shape, self.axis).tolist())
        divisor: Any = np.float64(count)
        if np.ndim(values["target"]) < len(shape):
            values, divisor = self.labels_in_blocks(blocks, values, "weight", shape[self.axis])
        # A sum over blocks, or one that is yet to be divided, must not be rounded to 16 bits.
        is_double = self.dtype == "float64" or result_type(values["logits"]) == FLOAT64
        wide = replace(self, dtype="float64" if is_double else "float32")
        if self.reduction != "mean":
            return blocks.map(wide if self.reduction == "sum" else self, values, types)

        summed, results = vars(replace(wide, reduction="sum")), {}
        for name, dtype in types.items():
            if name in self.by_formula:
                scaled = values | {
                    "dloss": divided(blocks, values.get("dloss", 1), divisor, FLOAT64)
                }
                results[name] = blocks.map(Backward(**summed), scaled, {OUT: dtype})[OUT]
            else:
                share = _ShareOfMean(**summed, count=count)
                total = blocks.map(share, values, {OUT: FLOAT64})[OUT]
                mean_weight = divided(blocks, divisor, max(count, 1), FLOAT64)
                results[name] = divided(blocks, total, mean_weight, dtype)
        return results

    def labels_in_blocks(
        self, blocks: Blocks, values: Values, weight_name: str, classes: int
    ) -> tuple[dict[str, Any], Any]:
        """The values, whose labels are checked as they are computed, and a mean's divisor."""
        labels = blocks.checked(values["target"], functools.partial(self.check_labels, classes))

        def divisor(weight: Any) -> Any:
            op, counted = (
                _LabelWeight(**vars(self), classes=classes),
                given(target=labels, weight=weight),
            )
            return blocks.map(op, counted, {OUT: FLOAT64})[OUT]

        weight = values.get(weight_name)
        if weight is not None and self.reduction == "mean":
            # Their scale does not change a mean, but could spoil it on the way.
            op = _RescaledWeights(self.function, math.prod(np.shape(labels)))
            weight = blocks.map(op, {"weight": weight, "divisor": divisor(weight)}, {OUT: FLOAT64})[
                OUT
            ]
        return {**values, "target": labels, **given(**{weight_name: weight})}, divisor(weight)

    def label_weight(
        self, device: Device, labels: Array, weight: Array | None, classes: int, out: Array
    ) -> None:
        """What a mean over these labels divides by. On the CPU this checks them."""
        given, labels = labels, labels if labels.ndim else labels[None, ...]
        unread = broadcast_view(device.empty((), FLOAT64), (*labels.shape, classes))
        with device.checking_labels(given, functools.partial(self.check_labels, classes)):
            rows.run(
                device.backend(self.function), "label_cross_entropy", (1, 0), (labels.ndim,),
                unread, values=out, reduction="divisor", weights=weight, labels=labels,
                ignore_index=self.ignore_index,
            )  # fmt: skip

    def checked_options(self, dtype: DType) -> tuple[str, int, float]:
        """The reduction, the ignored label and the smoothing, for this compute type."""
        function = self.function
        reduction = choice(function, "reduction", self.reduction, ("mean", "sum", "none"))
        ignored = integer(function, "ignore_index", self.ignore_index, _INT64.min, _INT64.max - 1)
        smoothing = real_parameter(function, "label_smoothing", self.label_smoothing, dtype)
        if not 0 <= smoothing <= 1:
            raise ValueError(
                f"{function}: label_smoothing is {self.label_smoothing}; expected 0 to 1"
            )
        return reduction, ignored, smoothing

    def check_labels(self, classes: int, labels: Any, origin: Any = 0) -> None:
        """`origin` is where the labels start, if they are a block of a larger array."""
        if (bad := ((labels < 0) | (labels >= classes)) & (labels != self.ignore_index)).any():
            position = tuple(int(i) for i in np.unravel_index(np.argmax(bad), labels.shape))
            raise ValueError(
                f"{self.function}: target{np.add(position, origin).tolist() or ''} is "
                f"{labels[position]}; expected a label from 0 to {classes - 1}, "
                f"or ignore_index ({self.ignore_index})"
            ) from None


class Forward(Loss):
    """Takes logits, target and perhaps weight."""

    stored_name = "cross_entropy_ops.Forward"

    def run(self, device: Device, values: Values, outs: Values) -> dict[str, Array]:
        call = _Call(self, device, values)
        loss = call.new_loss()
        call.run(loss, None, None)
        return {OUT: loss}

    def gradients(self, incoming: Values, saved: Values, need: Collection[str]) -> Values:
        dy = incoming[OUT]
        gradients = {"target": self._target_gradient(dy, saved)} if "target" in need else {}
        if "logits" in need:
            op = replace(Backward(**vars(self)), function=f"{self.function}.backward")
            gradients["logits"] = apply(op, {"dloss": dy, **saved})
        return gradients

    def _target_gradient(self, dloss: Any, saved: Values) -> Any:
        log_softmax = softmax_ops.Forward(self.function, "log", self.axis, False, False)
        gradient = apply(log_softmax, {"x": saved["logits"]})
        shape = tuple(gradient.shape)
        axis = self.axis % len(shape)
        rows_shape = shape[:axis] + shape[axis + 1 :]
        if "weight" in saved:
            along = (shape[axis],) + (1,) * (len(shape) - axis - 1)
            gradient = multiply(gradient, apply(Reshape(along, along[:1]), {"x": saved["weight"]}))
        if self.reduction == "none":
            dloss = apply(Reshape((*shape[:axis], 1, *shape[axis + 1 :]), rows_shape), {"x": dloss})
        elif rank := self.batch_rank:
            kept = shape[:rank] + (1,) * (len(shape) - rank)
            dloss = apply(Reshape(kept, shape[:rank]), {"x": dloss})
        count = math.prod(rows_shape[self.batch_rank :]) if self.reduction == "mean" else 1
        factor = (float(self.label_smoothing) - 1) / max(count, 1)
        return apply(Scale(factor), {"x": multiply(gradient, dloss)})


class ValueAndGrad(Forward):
    """Gives dlogits as well."""

    stored_name = "cross_entropy_ops.ValueAndGrad"
    results = (OUT, "dlogits")
    by_formula = ("dlogits",)

    def run(self, device: Device, values: Values, outs: Values) -> dict[str, Array]:
        call = _Call(self, device, values)
        loss, dlogits = call.new_loss(), call.new_gradient()
        call.run(loss, call.checked_dloss(1.0), dlogits)
        return {OUT: loss, "dlogits": dlogits}


class Backward(Loss, Gradient):
    """Takes dloss and the forward's values."""

    stored_name = "cross_entropy_ops.Backward"

    def run(self, device: Device, values: Values, outs: Values) -> dict[str, Array]:
        call = _Call(self, device, values)
        dloss, dlogits = call.checked_dloss(values["dloss"]), call.new_gradient()
        call.run(None, dloss, dlogits)
        return {OUT: dlogits}


@dataclass
class _ShareOfMean(Underived, Loss):
    """Takes a block's values. Gives its losses' sum over `count`, even where the sum overflows."""

    count: int = 1
    stored_name = "cross_entropy_ops.ShareOfMean"

    def run(self, device: Device, values: Values, outs: Values) -> dict[str, Array]:
        call = _Call(replace(self, reduction="none"), device, values)
        losses, share = call.new_loss(), device.empty((), FLOAT64)
        call.run(losses, None, None)
        every_axis = tuple(range(losses.ndim))
        rows.run(device.own_backend, "sum", [max(self.count, 1)], every_axis, losses, values=share)
        return {OUT: share}


@dataclass
class _LabelWeight(Underived, Loss):
    """Takes checked labels as target, and perhaps weight. Gives its part of a divisor."""

    classes: int = 0
    stored_name = "cross_entropy_ops.LabelWeight"

    def signature(self, shapes: Shapes) -> Signature:
        *others, classes = range(len(shapes["target"]) + 1)
        arguments = {"target": tuple(others), "weight": (classes,)}
        return Signature(shapes, arguments, {OUT: ()}, (classes,), indices=("target",))

    def run(self, device: Device, values: Values, outs: Values) -> dict[str, Array]:
        arrays = {name: device.array(self.function, name, v) for name, v in values.items()}
        labels = checked_labels(device, self.function, arrays["target"])
        total = device.empty((), FLOAT64)
        self.label_weight(device, labels, arrays.get("weight"), self.classes, total)
        return {OUT: total}


@dataclass
class _RescaledWeights(Underived):
    """Takes class weights as weight, and the divisor that they give so many labels."""

    function: str
    count: int
    stored_name = "cross_entropy_ops.RescaledWeights"

    def signature(self, shapes: Shapes) -> Signature:
        return Signature(shapes, {"weight": (0,), "divisor": ()}, {OUT: (0,)}, (0,))

    def run(self, device: Device, values: Values, outs: Values) -> dict[str, Array]:
        weight, divisor = (device.array(self.function, n, values[n]) for n in ("weight", "divisor"))
        rescaled = device.empty(weight.shape, FLOAT64)
        fill(device, rescaled, DIVIDE, weight, unit_of_weights(device, divisor, self.count))
        return {OUT: rescaled}


def unit_of_weights(device: Device, divisor: Array, count: int) -> Array:
    """It takes the divisor to between 1 and the count of rows, and is 1 for a divisor of 0."""
    middle, unit = math.log(max(count, 1)) / 2, device.empty((), FLOAT64)
    chain(
        device, unit, (unary("abs"), divisor), (unary("log"), None),
        (unary("affine", 1, -middle), None), (unary("softshrink", middle), None),
        (unary("brelu", -700, 709), None), (UNLESS_ZERO, divisor, None), (unary("exp"), None),
    )  # fmt: skip
    return unit


class _Call:
    """A call's checked arguments."""

    def __init__(self, op: Loss, device: Device, values: Values) -> None:
        self._op, self._device = op, device
        self._function = function = op.function
        self._logits = device.array(function, "logits", values["logits"])
        self._dtype = result_type(self._logits)
        self._loss_type = named_type(function, op.dtype) if op.dtype else self._dtype
        self._compute_type = FLOAT64 if op.dtype == "float64" else compute_type(self._dtype)
        shape = self._logits.shape
        self._axis = checked_axis(function, op.axis, len(shape))
        self._rows_shape = shape[: self._axis] + shape[self._axis + 1 :]
        self._classes = shape[self._axis]
        self._check_labels = functools.partial(op.check_labels, self._classes)
        self._reduction, self._ignore_index, self._smoothing = op.checked_options(
            self._compute_type
        )
        self._loss_shape, self._batch_rank = op.loss_axes(self._rows_shape), op.batch_rank
        self._target = self._checked_target(device.array(function, "target", values["target"]))
        self._weight = None
        if "weight" in values:
            self._weight = device.array(function, "weight", values["weight"])
            if self._weight.shape != (self._classes,):
                raise ValueError(
                    f"{function}: weight has shape {self._weight.shape}; "
                    f"expected one for each class, ({self._classes},)"
                )

    def checked_dloss(self, dloss: Any) -> Array:
        return checked_dloss(
            self._device, self._function, dloss, self._loss_shape, self._compute_type
        )

    def new_loss(self) -> Array:
        return self._device.empty(self._loss_shape, self._loss_type)

    def new_gradient(self) -> Array:
        return self._device.empty_like(self._logits, self._dtype)

    def run(self, loss: Array | None, dloss: Array | None, dlogits: Array | None) -> None:
        if not self._batch_rank:
            return self._run_kernel(self._reduction, 1, loss, dloss, dlogits)
        device, shape = self._device, self._rows_shape
        scale, divisor = 1.0, None
        if self._reduction == "mean":
            if not (scale := self._common_scale()):
                return self._run_each_entry(loss, dloss, dlogits)
            divisor = self._divisors()
            fill(device, divisor, unary("scale", scale), divisor)
        losses = None if loss is None else device.empty(shape, self._compute_type)
        slopes = (
            None if dloss is None else entry_reductions.row_slopes(device, dloss, divisor, shape)
        )
        self._run_kernel("none", scale, losses, slopes, dlogits)
        if loss is not None and losses is not None:
            entry_reductions.reduce_into(device, loss, losses, divisor)

    def _common_scale(self) -> float:
        """For the terms and the divisors of all entries' means, or 0 if none is known to suit all.

        As in the kernel's own mean, a term then stays in range however far apart the logits are.
        """
        if self._weight is None or self._target.ndim == self._logits.ndim:
            return 0.5
        if not isinstance(self._device, Host):
            return 0
        sizes = abs(np.asarray(self._device.copy(self._weight, FLOAT64)))
        least = sizes.min(initial=1, where=sizes != 0)
        most = sizes.max(initial=1 / _MODERATE_WEIGHT)
        is_moderate = least >= 1 / _MODERATE_WEIGHT and most <= _MODERATE_WEIGHT
        return 0.5 ** (1 + math.ceil(math.log2(most))) if is_moderate else 0

    def _divisors(self) -> Array:
        device, rank, labels = self._device, self._batch_rank, self._target
        if labels.ndim == self._logits.ndim:
            counts = device.empty(self._loss_shape, FLOAT64)
            fill(device, counts, unary("constant", math.prod(self._rows_shape[rank:])), counts)
            return counts
        return entry_reductions.divisors(device, labels, self._weight, self._ignore_index, rank)

    def _run_each_entry(
        self, loss: Array | None, dloss: Array | None, dlogits: Array | None
    ) -> None:
        op = replace(self._op, batch_rank=self._batch_rank - 1)
        mapped = given(logits=self._logits, target=self._target, dloss=dloss)
        results = dict(zip(op.results, given(loss=loss, dlogits=dlogits).values(), strict=True))
        for_each_entry(self._device, op, mapped | {"weight": self._weight}, mapped, results)

    def _run_kernel(
        self,
        reduction: str,
        scale: float,
        loss: Array | None,
        dloss: Array | None,
        dlogits: Array | None,
    ) -> None:
        has_labels = self._target.ndim < self._logits.ndim
        is_dense = self._smoothing != 0 or not has_labels
        with self._device.checking_labels(self._target, self._check_labels):
            rows.run(
                self._device.backend(self._function),
                "dense_cross_entropy" if is_dense else "label_cross_entropy",
                (scale * (1 - self._smoothing), scale * self._smoothing / max(self._classes, 1)),
                (self._axis,),
                self._logits,
                None if has_labels else self._target,
                dlogits,
                values=loss,
                dvalues=dloss,
                reduction=reduction,
                weights=self._weight,
                labels=self._target if has_labels else None,
                ignore_index=self._ignore_index,
            )

    def _checked_target(self, target: Array) -> Array:
        function = self._function
        if target.shape == self._logits.shape:
            if self._ignore_index >= 0:
                raise ValueError(
                    f"{function}: ignore_index is {self._ignore_index}, but target holds "
                    "probabilities; expected labels"
                )
            return target
        if target.shape != self._rows_shape:
            raise ValueError(
                f"{function}: target has shape {target.shape}; expected {self._rows_shape} for "
                f"labels, or {self._logits.shape} for probabilities"
            )
        return checked_labels(self._device, function, target)


def checked_labels(device: Device, function: str, target: Array) -> Array:
    if target.size == 0:  # An empty list has no type.
        return device.empty(target.shape, np.dtype(np.int64))
    if target.dtype.kind not in "iu":
        raise TypeError(f"{function}: target has dtype {target.dtype}; expected integer labels")
    return target


def checked_dloss(device: Device, function: str, dloss: Any, shape: Shape, dtype: DType) -> Array:
    if type(dloss) in (int, bool):
        dloss = rounded_number(function, "dloss", dloss, dtype)
    return broadcast_like(
        function, "dloss", device.array(function, "dloss", dloss), "the loss", shape
    )


def divided(blocks: Blocks, value: Any, divisor: Any, dtype: DType) -> Any:
    return blocks.map(Binary("divide"), {"a": value, "b": divisor}, {OUT: dtype})[OUT]


def named_type(function: str, name: str) -> DType:
    return bfloat16(function) if name == "bfloat16" else np.dtype(name)
