"""The binary cross-entropy and its gradient, as ops."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

from nonlin._array.shapes import broadcast_like
from nonlin._array.types import FLOAT64, Array, DType, result_type
from nonlin._device.device import Device
from nonlin._ops import rows
from nonlin._ops.activations.catalog import sigmoid, softplus
from nonlin._ops.dispatch import apply
from nonlin._ops.losses.cross_entropy_ops import Reduction, named_type
from nonlin._ops.op import OUT, Blocks, Gradient, Op, Values, refuse_gradient
from nonlin._ops.signature import Shapes, Signature
from nonlin._ops.tensor_math.arithmetic import Binary, Scale, multiply, negate
from nonlin._runtime.arguments import choice

_WEIGHTS = ("weight", "pos_weight")


@dataclass
class Loss(Op):
    function: str
    reduction: Reduction
    #: The name of the loss's type, if that is not the logits'.
    dtype: str | None
    #: What a mean divides by, if the logits are only a block of a larger array.
    count: int | None = None
    #: How many first axes a vmap has added, which a sum or a mean keeps.
    batch_rank: int = 0

    def is_reduced(self) -> bool:
        return choice(self.function, "reduction", self.reduction, ("mean", "sum", "none")) != "none"

    def divisor(self, logits: Any) -> int:
        if self.reduction != "mean":
            return 1
        return self.count or math.prod(logits.shape[self.batch_rank :])

    def beside(self, logits: Any, dloss: Any) -> Any:
        """dloss, with the axes that make it broadcast to the logits."""
        if not (self.batch_rank and getattr(dloss, "ndim", 0)):
            return dloss
        return dloss[(..., *[None] * (logits.ndim - self.batch_rank))]

    def signature(self, shapes: Shapes) -> Signature:
        axes = tuple(range(len(shapes["logits"])))
        loss = axes[: self.batch_rank] if self.is_reduced() else axes
        results = {name: axes if name in self.by_formula else loss for name in self.results}
        return Signature(
            shapes,
            dict.fromkeys(("logits", "target", *_WEIGHTS), axes) | {"dloss": loss},
            results,
            like={name: "logits" for name in results if results[name] == axes},
            untyped=("target", *_WEIGHTS, "dloss"),
            types={OUT: self.dtype} if self.dtype and OUT not in self.by_formula else {},
            broadcast=_WEIGHTS,
        )

    def for_batches(self, shapes: Shapes) -> Op:
        return replace(self, batch_rank=self.batch_rank + 1) if self.is_reduced() else self

    def saves(self, values: Collection[str], need: Collection[str]) -> Collection[str]:
        refuse_gradient(self, need, *_WEIGHTS)
        return values

    def formula(self, xp: Any, values: Values) -> Values:
        """The gradient for the logits."""
        x, target = values["logits"], values["target"]
        slope = (1 - target) * sigmoid(x) - values.get("pos_weight", 1) * target * sigmoid(-x)
        dloss = self.beside(x, values.get("dloss", 1))
        factor = dloss * values.get("weight", 1) / max(self.divisor(x), 1)
        return dict.fromkeys(self.by_formula, slope * factor)

    def in_blocks(self, blocks: Blocks, values: Values, types: Mapping[str, DType]) -> Values:
        """Each block gives its share of a mean, which must not be rounded to 16 bits."""
        if not self.is_reduced():
            return blocks.map(self, values, types)
        is_double = self.dtype == "float64" or result_type(values["logits"]) == FLOAT64
        wide = "float64" if is_double else "float32"
        return blocks.map(
            replace(self, dtype=wide, count=self.divisor(values["logits"])), values, types
        )


class Forward(Loss):
    """Takes logits, target, and perhaps weight and pos_weight."""

    stored_name = "sigmoid_cross_entropy.Forward"

    def run(self, device: Device, values: Values, outs: Values) -> dict[str, Array]:
        call = _Call(self, device, values)
        loss = call.new_loss()
        call.run(loss, None)
        return {OUT: loss}

    def gradients(self, incoming: Values, saved: Values, need: Collection[str]) -> Values:
        dy = incoming[OUT]
        gradients = {"target": self._target_gradient(dy, saved)} if "target" in need else {}
        if "logits" in need:
            op = replace(Backward(**vars(self)), function=f"{self.function}.backward")
            gradients["logits"] = apply(op, {"dloss": dy, **saved})
        return gradients

    def _target_gradient(self, dloss: Any, saved: Values) -> Any:
        x = saved["logits"]
        gradient = negate(x)
        if "pos_weight" in saved:
            for_one = multiply(softplus(gradient), saved["pos_weight"])
            gradient = apply(Binary("subtract"), {"a": for_one, "b": softplus(x)})
        if "weight" in saved:
            gradient = multiply(gradient, saved["weight"])
        gradient = multiply(gradient, self.beside(x, dloss))
        return apply(Scale(1 / max(self.divisor(x), 1)), {"x": gradient})


class ValueAndGrad(Forward):
    """Gives dlogits as well."""

    stored_name = "sigmoid_cross_entropy.ValueAndGrad"
    results = (OUT, "dlogits")
    by_formula = ("dlogits",)

    def run(self, device: Device, values: Values, outs: Values) -> dict[str, Array]:
        call = _Call(self, device, values)
        loss, dlogits = call.new_loss(), call.new_gradient()
        if self.is_reduced():
            call.run(loss, dlogits)
        else:  # The kernel writes one array.
            call.run(loss, None)
            call.run(None, dlogits)
        return {OUT: loss, "dlogits": dlogits}


class Backward(Loss, Gradient):
    """Takes dloss and the forward's values."""

    stored_name = "sigmoid_cross_entropy.Backward"

    def run(self, device: Device, values: Values, outs: Values) -> dict[str, Array]:
        call = _Call(self, device, values)
        dlogits = call.new_gradient()
        call.run(None, dlogits)
        return {OUT: dlogits}


class _Call:
    """A call's checked arguments."""

    def __init__(self, op: Loss, device: Device, values: Values) -> None:
        self._op, self._device, function = op, device, op.function
        arrays = {name: device.array(function, name, value) for name, value in values.items()}
        self._logits, self._target = logits, target = arrays["logits"], arrays["target"]
        if target.shape != logits.shape:
            raise ValueError(
                f"{function}: target has shape {target.shape}; expected the logits', {logits.shape}"
            )
        self._batch_shape = logits.shape[: op.batch_rank]
        if "dloss" in arrays and op.is_reduced():
            broadcast_like(function, "dloss", arrays["dloss"], "the loss", self._batch_shape)
            arrays["dloss"] = op.beside(logits, arrays["dloss"])
        self._aux = tuple(
            broadcast_like(function, name, arrays[name], "logits", logits.shape)
            if name in arrays
            else None
            for name in (*_WEIGHTS, "dloss")
        )

    def new_loss(self) -> Array:
        op = self._op
        dtype = named_type(op.function, op.dtype) if op.dtype else result_type(self._logits)
        return (
            self._device.empty(self._batch_shape, dtype)
            if op.is_reduced()
            else self._device.empty_like(self._logits, dtype)
        )

    def new_gradient(self) -> Array:
        return self._device.empty_like(self._logits, result_type(self._logits))

    def run(self, loss: Array | None, dlogits: Array | None) -> None:
        op, logits = self._op, self._logits
        total, each = (loss, None) if op.is_reduced() else (None, loss)
        rows.run(
            self._device.backend(op.function),
            "sigmoid_cross_entropy",
            (loss is not None, dlogits is not None, op.divisor(logits)),
            tuple(range(op.batch_rank, logits.ndim)),
            logits,
            self._target,
            each if dlogits is None else dlogits,
            values=total,
            aux=self._aux,
        )
