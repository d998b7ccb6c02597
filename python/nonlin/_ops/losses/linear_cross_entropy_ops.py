"""A linear layer with its cross-entropy, and their gradients, as ops."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import InitVar, dataclass, field, replace
from typing import Any

from nonlin._array.types import FLOAT64, Array, DType, result_type
from nonlin._device.device import Device
from nonlin._ops.dispatch import call
from nonlin._ops.losses import cross_entropy_ops, entry_reductions
from nonlin._ops.losses.cross_entropy_ops import Reduction
from nonlin._ops.losses.output_layer import LAYER, Call, OutputLayer
from nonlin._ops.losses.row_scores import CrossEntropy
from nonlin._ops.op import OUT, Blocks, Gradient, Op, Values, given, refuse_gradient
from nonlin._ops.scratch_math import DIVIDE, fill, unary
from nonlin._ops.signature import Shapes


@dataclass
class LinearLoss(OutputLayer):
    function: str
    ignore_index: int
    label_smoothing: float
    scale: float
    softcap: float | None
    reduction: Reduction
    dtype: str | None = None
    autocast: str | None = None
    need: tuple[str, ...] = ()
    is_unrounded: bool = False
    #: How many first axes a vmap has added, which a sum or a mean keeps.
    batch_rank: int = 0
    is_ensemble: bool = field(default=False, kw_only=True)
    #: Some saved programs name it, and leave it empty.
    statistics: InitVar[object] = None

    @property
    def of_logits(self) -> cross_entropy_ops.Loss:
        options = self.ignore_index, self.label_smoothing, self.reduction
        return cross_entropy_ops.Backward(self.function, -1, *options, batch_rank=self.batch_rank)

    def for_batches(self, shapes: Shapes) -> Op | None:
        rank = self.batch_rank + self.of_logits.is_reduced()
        return super().for_batches(shapes) and replace(self, batch_rank=rank)

    def saves(self, values: Collection[str], need: Collection[str]) -> Collection[str]:
        refuse_gradient(self, need, "class_weight")
        return values

    def run(self, device: Device, values: Values, outs: Values) -> dict[str, Array]:
        call = Call(self, device, values)
        arrays, reduction = call.arrays, call.reduction
        loss_shape = self.of_logits.loss_axes(call.rows_shape)
        dloss = cross_entropy_ops.checked_dloss(
            device, self.function, values.get("dloss", 1.0), loss_shape, call.wide
        )
        class_weight, wide = arrays.get("class_weight"), call.wide
        divisor = arrays.get("divisor", call.divisor(class_weight))
        if reduction == "mean" and class_weight is not None:
            # Their scale does not change a mean, but could spoil it on the way.
            unit = cross_entropy_ops.unit_of_weights(device, divisor, arrays["target"].size)
            scaled = device.empty(class_weight.shape, FLOAT64)
            fill(device, scaled, DIVIDE, class_weight, unit)
            # The entries of a batch share that unit, and their weights may be far apart.
            wide = FLOAT64 if self.batch_rank else wide
            class_weight = device.copy(scaled, wide)
            if "divisor" in arrays:
                divisor = device.empty((), FLOAT64)
                fill(device, divisor, DIVIDE, arrays["divisor"], unit)
            else:  # The first sum of the weights may have overflowed.
                divisor = call.divisor(class_weight)

        results, loss = {}, None
        if OUT in self.results:
            results[OUT] = device.empty(loss_shape, call.loss_type)
            loss = call.of_rows(results[OUT]) if reduction == "none" else results[OUT]
        rank, scale, divisors = self.batch_rank, 1.0, None
        if reduction == "mean":
            # As in scale_of_mean(), a row's loss stays in range, even if it has all the weight.
            scale = 0.5 ** (1 if class_weight is None else 2 + arrays["target"].size.bit_length())
            unscaled = call.divisors(class_weight, rank) if rank else divisor
            divisors = device.empty(unscaled.shape, FLOAT64)
            fill(device, divisors, unary("scale", scale), unscaled)
        if rank:  # Each row is scored alone.
            dloss = entry_reductions.row_slopes(device, dloss, divisors, call.rows_shape)
            if loss is not None or wide != call.wide:  # The kernel computes in the losses' type.
                loss = device.empty(call.rows_shape, wide)
        score = call.score(
            CrossEntropy, wide, loss, dloss if self.need else None, call.smoothing,
            class_weight, None if rank else divisors, scale,
        )  # fmt: skip
        results = call.run([score], results)
        if rank and loss is not None and OUT in results:
            entry_reductions.reduce_into(device, results[OUT], loss, divisors)
        return results

    def gradient_terms(self, xp: Any, z: Any, values: Values) -> Iterable[Any]:
        scored = given(
            target=values["target"], weight=values.get("class_weight"), dloss=values.get("dloss")
        )
        yield self.of_logits.formula(xp, {"logits": z, **scored})[OUT]

    def in_blocks(self, blocks: Blocks, values: Values, types: Mapping[str, DType]) -> Values:
        """Each block of a mean gets one `divisor`, which counts the labels of them all."""
        if self.batch_rank and self.reduction == "mean":
            return blocks.map(self, values, types)
        classes = values["weight"].shape[-2]
        values, divisor = self.of_logits.labels_in_blocks(blocks, values, "class_weight", classes)
        if self.reduction == "none":
            return blocks.map(self, values, types)
        if self.reduction == "mean":
            values["divisor"] = divisor
        # A block's share of a sum must not be rounded to 16 bits.
        is_double = self.dtype == "float64" or any(
            result_type(values[name]) == FLOAT64 for name in LAYER if name in values
        )
        return blocks.map(replace(self, dtype="float64" if is_double else "float32"), values, types)


class Forward(LinearLoss):
    """Takes x, weight and target, and perhaps bias and class_weight. With `need`, it gives the
    gradients of the loss's sum as well."""

    stored_name = "linear_cross_entropy.Forward"

    @property
    def results(self) -> tuple[str, ...]:
        return OUT, *self.need

    @property
    def by_formula(self) -> tuple[str, ...]:
        return tuple(self.need)

    def with_residuals(self, need: Mapping[str, int]) -> Op:
        if self.need or self.batch_rank or not self.of_logits.is_reduced():
            return self
        sizes = {size for name, size in need.items() if name in LAYER}
        if 2 in sizes and 8 in sizes:  # There is no one unrounded type for the compiler to expect.
            return self
        return replace(self, need=tuple(n for n in LAYER if n in need), is_unrounded=2 in sizes)

    def gradients(self, incoming: Values, saved: Values, need: Collection[str]) -> Values:
        op = replace(Backward(**vars(self)), function=f"{self.function}.backward", need=tuple(need))
        return call(op, {**saved, "dloss": incoming[OUT]}, {})


class Backward(LinearLoss, Gradient):
    """Takes dloss and the forward's values."""

    stored_name = "linear_cross_entropy.Backward"

    @property
    def results(self) -> tuple[str, ...]:
        return tuple(self.need)
