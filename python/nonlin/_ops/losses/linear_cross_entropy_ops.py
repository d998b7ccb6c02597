"""A linear layer with its cross-entropy, and their gradients, as ops."""

import functools
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from nonlin._array.parameters import real_parameter
from nonlin._array.shapes import Shape
from nonlin._array.types import FLOAT64, Array, DType, compute_type, result_type
from nonlin._device.device import Device
from nonlin._ops.dispatch import call
from nonlin._ops.elementwise import Recipe
from nonlin._ops.losses import cross_entropy_ops
from nonlin._ops.losses.chunked_loss import ChunkedLoss
from nonlin._ops.losses.cross_entropy_ops import Reduction, named_type
from nonlin._ops.op import OUT, Blocks, Gradient, Op, Values, given, refuse_gradient
from nonlin._ops.signature import Shapes, Signature
from nonlin._ops.tensor_math.arithmetic import MAX_BLAS_LENGTH

_LAYER = ("x", "weight", "bias")


@dataclass
class LinearLoss(Op):
    function: str
    ignore_index: int
    label_smoothing: float
    scale: float
    softcap: float | None
    reduction: Reduction
    #: The names of the loss's type, and of autocast's for the products.
    dtype: str | None = None
    autocast: str | None = None
    #: The gradients among the results.
    need: tuple[str, ...] = ()
    #: Whether 16-bit gradients stay in float32.
    is_unrounded: bool = False
    shared = ("weight", "bias", "class_weight")
    uses_library_products = True

    def signature(self, shapes: Shapes) -> Signature:
        *rows, classes, features = range(max(len(shapes["x"]), 1) + 1)
        loss = tuple(rows) if isinstance(self.reduction, str) and self.reduction == "none" else ()
        axes = {"x": (*rows, features), "weight": (classes, features), "target": tuple(rows)}
        axes |= {"bias": (classes,), "class_weight": (classes,), "dloss": loss, "divisor": ()}
        types = dict.fromkeys(self.need if self.is_unrounded else (), "float32")
        return Signature(
            shapes,
            axes,
            {name: axes.get(name, loss) for name in self.results},
            reduced=(classes, features),
            like={name: name for name in self.need},
            untyped=("target", "class_weight", "dloss", "divisor"),
            indices=("target",),
            types=types | ({OUT: self.dtype} if self.dtype else {}),
            own_types=() if self.is_unrounded else tuple(self.need),
        )

    def for_batches(self, shapes: Shapes) -> Op:
        return self

    def under_autocast(self, type_name: str) -> Op:
        return replace(self, autocast=type_name, dtype=self.dtype or "float32")

    def saves(self, values: Collection[str], need: Collection[str]) -> Collection[str]:
        refuse_gradient(self, need, "class_weight")
        return values

    def run(self, device: Device, values: Values, outs: Values) -> dict[str, Array]:
        function = self.function
        arrays, dtype = device.arrays(function, {n: values[n] for n in _LAYER if n in values})
        arrays |= {
            n: device.array(function, n, values[n])
            for n in ("target", "class_weight", "divisor")
            if n in values
        }
        rows_shape = self._checked_shapes({name: array.shape for name, array in arrays.items()})
        loss_type = named_type(function, self.dtype) if self.dtype else dtype
        wide = FLOAT64 if loss_type == FLOAT64 else compute_type(dtype)
        reduction, ignore_index, smoothing = self._of_logits.checked_options(wide)
        scale, cap = self._checked_scale(compute_type(dtype))
        target = cross_entropy_ops.checked_labels(device, function, arrays["target"])
        loss_shape = rows_shape if reduction == "none" else ()
        dloss = cross_entropy_ops.checked_dloss(
            device, function, values.get("dloss", 1.0), loss_shape, wide
        )

        def of_rows(array: Array) -> Array:
            return array if rows_shape else array[None, ...]

        factor_type = named_type(function, self.autocast) if self.autocast else dtype
        weight = arrays["weight"]
        if self.autocast and weight.dtype != factor_type:
            weight = device.copy(weight, factor_type)
        chunked = ChunkedLoss(
            device, function, of_rows(arrays["x"]), weight, arrays.get("bias"), of_rows(target),
            arrays.get("class_weight"), device.product_type(factor_type), wide, ignore_index,
            smoothing, scale, cap,
        )  # fmt: skip
        check = functools.partial(self._of_logits.check_labels, weight.shape[0])
        with device.checking_labels(target, check):
            divisor: Any = arrays.get("divisor", chunked.divisor())
        if reduction == "mean" and "class_weight" in arrays:
            unit = chunked.rescale_class_weight(divisor)
            # The first sum of the weights may have overflowed.
            divisor = np.asarray(divisor / unit) if "divisor" in arrays else chunked.divisor()

        results = {name: self._new_gradient(device, name, arrays[name]) for name in self.need}
        gradients = {
            name: of_rows(array) if name == "x" else array for name, array in results.items()
        }
        loss = None
        if OUT in self.results:
            loss = results[OUT] = device.empty(loss_shape, loss_type)
        chunked.run(
            of_rows(loss) if loss is not None and reduction == "none" else loss,
            dloss if gradients else None,
            gradients,
            divisor if reduction == "mean" else None,
        )
        return {name: results[name] for name in self.results}

    def formula(self, xp: Any, values: Values) -> Values:
        is_scored = values["target"][..., None] != self.ignore_index
        x, weight = xp.where(is_scored, values["x"], 0), values["weight"]
        z, slope = float(self.scale) * (x @ weight.T + values.get("bias", 0)), float(self.scale)
        if self.softcap is not None:
            squashed = xp.tanh(z / float(self.softcap))
            z, slope = float(self.softcap) * squashed, slope * (1 - squashed * squashed)
        scored = given(
            target=values["target"], weight=values.get("class_weight"), dloss=values.get("dloss")
        )
        dz = slope * self._of_logits.formula(xp, {"logits": z, **scored})[OUT]
        count = math.prod(x.shape[:-1])
        flat = dz.reshape(count, dz.shape[-1])
        found = {
            "x": dz @ weight,
            "weight": flat.T @ x.reshape(count, x.shape[-1]),
            "bias": flat.sum(0),
        }
        return {name: found[name] for name in self.need}

    def in_blocks(self, blocks: Blocks, values: Values, types: Mapping[str, DType]) -> Values:
        """Each block of a mean gets one `divisor`, which counts the labels of them all."""
        target, divisor = self._of_logits.labels_in_blocks(
            blocks, values["target"], values.get("class_weight"), values["weight"].shape[0]
        )
        values = {**values, "target": target}
        if self.reduction == "none":
            return blocks.map(self, values, types)
        if self.reduction == "mean":
            values["divisor"] = divisor
        # A block's share of a sum must not be rounded to 16 bits.
        return blocks.map(replace(self, dtype="float64"), values, types)

    @property
    def _of_logits(self) -> cross_entropy_ops.Loss:
        options = self.ignore_index, self.label_smoothing, self.reduction
        return cross_entropy_ops.Backward(self.function, -1, *options)

    def _checked_shapes(self, shapes: Shapes) -> Shape:
        """Returns that of the rows."""
        weight, rows = shapes["weight"], shapes["x"][:-1]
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

    def _checked_scale(self, dtype: DType) -> tuple[float, Recipe | None]:
        scale = real_parameter(self.function, "scale", self.scale, dtype)
        if self.softcap is None:
            return scale, None
        softcap = real_parameter(self.function, "softcap", self.softcap, dtype)
        if softcap <= 0:
            raise ValueError(f"{self.function}: softcap is {self.softcap}; expected more than 0")
        gain = real_parameter(self.function, "scale / softcap", scale / softcap, dtype)
        return scale, Recipe("stanh", gain, softcap)

    def _new_gradient(self, device: Device, name: str, value: Array) -> Array:
        dtype = compute_type(result_type(value)) if self.is_unrounded else result_type(value)
        # The products add up in the weight's, for which that must be in C order.
        return device.empty_like(value, dtype) if name == "x" else device.empty(value.shape, dtype)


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
        if self.need or not isinstance(self.reduction, str) or self.reduction == "none":
            return self
        sizes = {size for name, size in need.items() if name in _LAYER}
        if 2 in sizes and 8 in sizes:  # There is no one unrounded type for the compiler to expect.
            return self
        return replace(self, need=tuple(n for n in _LAYER if n in need), is_unrounded=2 in sizes)

    def gradients(self, incoming: Values, saved: Values, need: Collection[str]) -> Values:
        op = replace(Backward(**vars(self)), function=f"{self.function}.backward", need=tuple(need))
        return call(op, {**saved, "dloss": incoming[OUT]}, {})


class Backward(LinearLoss, Gradient):
    """Takes dloss and the forward's values."""

    stored_name = "linear_cross_entropy.Backward"

    @property
    def results(self) -> tuple[str, ...]:
        return tuple(self.need)
