"""A linear layer's cross-entropy and its gradients, with the logits of a few rows at a time."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from nonlin._array.layouts import broadcast_view
from nonlin._array.types import FLOAT64, Array, DType, compute_type
from nonlin._core import Kernel, Pass
from nonlin._device.device import HOST, Device, Host
from nonlin._ops import rows
from nonlin._ops.elementwise import Recipe
from nonlin._ops.losses import row_chunks
from nonlin._ops.losses.row_chunks import Chunk, even_slices


class Budget(NamedTuple):
    """The scratch memory, in bytes."""

    #: For a chunk's logits and all else that it has for each row. Fewer rows make slower products.
    chunk: int
    #: For a part of the weight or of a product, where either needs another type or layout.
    panel: int
    #: The logits become their gradient in blocks, each of which takes the place of the one before.
    block: int


ON_CPU = Budget(108 << 20, 4 << 20, 6 << 20)
#: There a launch takes as long as moving megabytes, and needs hundreds of rows to fill the GPU.
ON_GPU = Budget(880 << 20, 128 << 20, 176 << 20)
#: A panel starts at a multiple of this many classes, as the fastest products need aligned factors.
_PANEL_STEP = 64
#: No sum of fewer than 2^64 losses up to this size overflows. What a loss has beyond it is summed
#: apart, in units of `_CARRY`.
_LARGE_LOSS, _CARRY = 2.0**959, 2.0**64

_ADD, _DIVIDE = Kernel("add", (), Pass.binary), Kernel("divide", (), Pass.binary)
_ZERO = Kernel("constant", (0.0,), Pass.forward)
#: Its second operand, or 0 wherever its first is 0, even in the place of a NaN.
_UNLESS_ZERO = Kernel("hard_shrink", (0.0,), Pass.first)


def _function(name: str, *params: float) -> Kernel:
    return Kernel(name, params, Pass.forward)


@dataclass
class ChunkedLoss:
    """A checked call. The arrays for rows have at least one axis for them."""

    device: Device
    function: str
    x: Array
    weight: Array
    bias: Array | None
    target: Array
    class_weight: Array | None
    #: Of the factors of the logits' product, and of each row's loss.
    factor_type: DType
    loss_type: DType
    ignore_index: int
    smoothing: float
    scale: float
    #: The soft cap of the scaled logits, as a function of the unscaled ones.
    cap: Recipe | None

    def __post_init__(self) -> None:
        self._classes: int = self.weight.shape[0]
        self._width: int = self.weight.shape[1]
        self._sum_type = compute_type(self.factor_type)
        # The logits' gradients are small numbers, which float16 would lose.
        self._logit_type = self._sum_type if self.factor_type == np.float16 else self.factor_type
        self._is_widened = self.device.widens(self.factor_type)
        self._budget = budget = ON_CPU if self.device.name == HOST.name else ON_GPU
        logit_bytes = max(self._classes, 1) * self._logit_type.itemsize
        other_bytes = (3 + self._is_widened) * self._width * self._sum_type.itemsize
        other_bytes += 64 * (1 + self.target.ndim)
        block = max(budget.block // logit_bytes, 1)
        # There is a spare block, and another for the capped logits.
        room = budget.chunk - (1 + bool(self.cap)) * block * logit_bytes
        room -= 3 * budget.panel * (not self._is_weight_plain())
        self._most = max(min(room // (logit_bytes + other_bytes), self.target.size), 1)
        self._reads_labels = isinstance(self.device, Host)
        if not self._reads_labels:
            self._most = row_chunks.largest_count(self.target.shape, self._most)
        self._block = min(block, self._most)

    def divisor(self) -> Array:
        """That of a mean. On the CPU this checks the labels."""
        divisor, unread = self.device.empty((), FLOAT64), self.device.empty((), FLOAT64)
        rows.run(
            self.device.backend(self.function), "label_cross_entropy", (1, 0), (self.target.ndim,),
            broadcast_view(unread, (*self.target.shape, self._classes)), values=divisor,
            reduction="divisor", weights=self.class_weight, labels=self.target,
            ignore_index=self.ignore_index,
        )  # fmt: skip
        return divisor

    def rescale_class_weight(self, divisor: Array) -> Array:
        """For a mean, which their scale does not change, but could spoil on the way.

        Returns what they were divided by. It takes the divisor to between 1 and the number of rows,
        and is 1 for a divisor of 0.
        """
        assert self.class_weight is not None
        middle, unit = math.log(max(self.target.size, 1)) / 2, self.device.empty((), FLOAT64)
        self._chain(
            unit, (_function("abs"), divisor), (_function("log"), None),
            (_function("affine", 1, -middle), None), (_function("softshrink", middle), None),
            (_function("brelu", -700, 700), None), (_UNLESS_ZERO, divisor, None),
            (_function("exp"), None),
        )  # fmt: skip
        scaled = self.device.empty((self._classes,), FLOAT64)
        self._map(_DIVIDE, scaled, self.class_weight, unit)
        self.class_weight = self.device.copy(scaled, self.loss_type)
        return unit

    def run(
        self,
        loss: Array | None,
        dloss: Array | None,
        gradients: Mapping[str, Array],
        divisor: Array | None,
    ) -> None:
        """Fills the loss, reduced if it is 0-d, and the gradients. `dloss` has the loss's shape."""
        device, most, width = self.device, self._most, self._width
        spare = self._block if gradients else 0
        logits = device.empty((spare + most, self._classes), self._logit_type)
        capped = device.empty((self._block if self.cap else 0, self._classes), self._logit_type)
        inputs = device.empty((most, width), self.factor_type)
        dx_type = self._logit_type if self._is_weight_plain() else self._sum_type
        dinputs = device.empty((most * ("x" in gradients), width), dx_type)
        labels = device.empty((most,), np.dtype(self.target.dtype.type))
        losses, slopes = device.empty((most,), self.loss_type), device.empty((most,), FLOAT64)
        is_reduced = loss is not None and not loss.ndim
        totals = self._zeros(((1 + (self.loss_type == FLOAT64)) * is_reduced, most), FLOAT64)
        dbias = self._zeros((self._classes * ("bias" in gradients),), self._sum_type)
        dweight = gradients.get("weight")
        if dweight is not None and dweight.dtype != self._sum_type:
            dweight = device.empty(dweight.shape, self._sum_type)
        for of_rows in (loss, gradients.get("x")):
            if of_rows is not None and self._reads_labels:  # It leaves the ignored rows out.
                self._map(_ZERO, of_rows, of_rows)
        if dloss is not None and divisor is not None:
            dloss = device.copy(dloss, FLOAT64)
            self._map(_DIVIDE, dloss, dloss, divisor)

        has_started = False
        for chunk in self._chunks():
            count, x = chunk.count, chunk.take(self.x, inputs)
            chunk.take(self.target, labels)
            if gradients and not self._reads_labels:
                self._clear_ignored(x, labels[:count, ...])
            if self._is_widened:  # Once, and not for each panel.
                x = device.copy(x, self._sum_type)
            z, dz = logits[spare : spare + count, ...], logits[:count, ...]
            for panel in self._panels(self._is_weight_plain()):
                device.multiply(x, self.weight[panel, ...].transpose(), z[:, panel, ...])
            if dloss is not None:
                taken = chunk.take(broadcast_view(dloss, self.target.shape), slopes)
                if not self.cap and self.scale != 1:
                    self._map(_function("scale", self.scale), taken, taken)
            for block in even_slices(count, self._block):
                at: Any = block, ...
                self._score(
                    z[at], capped, labels[at], None if loss is None else losses[at],
                    *((slopes[at], dz[at]) if gradients else (None, None)),
                )  # fmt: skip

            if is_reduced:
                self._add_losses(losses[:count, ...], totals[:, :count, ...])
            elif loss is not None:
                chunk.put(losses[:count, ...], loss)
            if "x" in gradients:
                dx = dinputs[:count, ...]
                for panel in self._panels(self._is_weight_plain()):
                    device.multiply(dz[:, panel, ...], self.weight[panel, ...], dx, panel.start > 0)
                chunk.put(dx, gradients["x"])
            if dweight is not None:
                for panel in self._panels(dz.dtype == dweight.dtype):
                    device.multiply(
                        dz[:, panel, ...].transpose(), x, dweight[panel, ...], has_started
                    )
            if "bias" in gradients:
                self._add_sum(dz, dbias)
            has_started = True

        if dweight is not None and not has_started:
            self._map(_ZERO, dweight, dweight)
        if loss is not None and is_reduced:
            device.own_backend.copy(self._reduced(totals, divisor), loss)
        for summed, name in ((dweight, "weight"), (dbias, "bias")):
            if summed is not None and gradients.get(name, summed) is not summed:
                device.own_backend.copy(summed, gradients[name])

    def _chunks(self) -> Iterator[Chunk]:
        if self._reads_labels:
            return row_chunks.scored_rows(self.device, self.target, self.ignore_index, self._most)
        return row_chunks.all_rows(self.device, self.target.shape, self._most)

    def _is_weight_plain(self) -> bool:
        flags = self.weight.flags
        has_type = self.weight.dtype == self._logit_type and not self._is_widened
        return bool(has_type and flags.forc and flags.aligned)

    def _panels(self, is_direct: bool) -> Iterator[slice]:
        """Runs of classes. A product that converts nothing takes them all at once."""
        if is_direct:
            return even_slices(self._classes, self._classes)
        most = self._budget.panel // self._logit_type.itemsize // max(self._width, self._most)
        return even_slices(self._classes, most, _PANEL_STEP if most >= _PANEL_STEP else 1)

    def _clear_ignored(self, x: Array, labels: Array) -> None:
        """Their logits' gradient is 0, but its product with a NaN would not be."""
        distances = self.device.empty(labels.shape, FLOAT64)
        self._map(_function("affine", 1, -self.ignore_index), distances, labels)
        self._map(_UNLESS_ZERO, x, self.device.copy(distances, self._sum_type)[:, None, ...], x)

    def _score(
        self,
        z: Array,
        capped: Array,
        labels: Array,
        losses: Array | None,
        slopes: Array | None,
        dz: Array | None,
    ) -> None:
        """From a block of products, which it may overwrite, the losses and the gradient."""
        scores = z
        if self.bias is not None:
            self._map(_ADD, z, z, self.bias)
        if self.cap:
            scores = capped[: z.shape[0], ...]
            self._map(self.cap.kernel(Pass.forward), scores, z)
        elif self.scale != 1:
            self._map(_function("scale", self.scale), z, z)
        rows.run(
            self.device.backend(self.function),
            "dense_cross_entropy" if self.smoothing else "label_cross_entropy",
            (1 - self.smoothing, self.smoothing / max(self._classes, 1)), (1,), scores, None, dz,
            values=losses, dvalues=slopes, weights=self.class_weight, labels=labels,
            ignore_index=self.ignore_index,
        )  # fmt: skip
        if self.cap and dz is not None:
            self._map(self.cap.kernel(Pass.first), dz, z, dz)

    def _add_losses(self, losses: Array, totals: Array) -> None:
        """`totals` has a row for the sums, and for float64 losses a second for their carries."""
        sums = totals[0, ...]
        if totals.shape[0] == 1:
            self._map(_ADD, sums, losses, sums)
            return
        for total, part, unit in (
            (sums, _function("brelu", -_LARGE_LOSS, _LARGE_LOSS), 1),
            (totals[1, ...], _function("softshrink", _LARGE_LOSS), _CARRY),
        ):
            scale = _function("scale", 1 / unit)
            self._chain(total, (part, losses), (scale, None), (_ADD, None, total))

    def _reduced(self, totals: Array, divisor: Array | None) -> Array:
        parts = self.device.empty(totals.shape[:1], FLOAT64)
        rows.run(self.device.own_backend, "sum", [1], (1,), totals, values=parts)
        if divisor is not None:
            self._map(_DIVIDE, parts, parts, divisor)
        total = parts[0, ...]
        if parts.shape[0] > 1:
            self._chain(total, (_function("scale", _CARRY), parts[1, ...]), (_ADD, None, total))
        return total

    def _add_sum(self, terms: Array, total: Array) -> None:
        share = self.device.empty(total.shape, total.dtype)
        rows.run(self.device.own_backend, "sum", [1], (0,), terms, values=share)
        self._map(_ADD, total, total, share)

    def _zeros(self, shape: tuple[int, ...], dtype: DType) -> Array:
        array = self.device.empty(shape, dtype)
        self._map(_ZERO, array, array)
        return array

    def _map(self, kernel: Kernel, out: Array, *inputs: Array) -> None:
        self._chain(out, (kernel, *inputs))

    def _chain(self, out: Array, *links: tuple[Any, ...]) -> None:
        """Each link is a kernel and its operands, where None is the result of the link before."""
        outs = [*[None] * (len(links) - 1), out]
        self.device.own_backend.elementwise([(link[0], link[1:]) for link in links], outs)
