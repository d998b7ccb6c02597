"""A linear layer's cross-entropy and its gradients, with the logits of a few rows at a time."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from nonlin._array.layouts import broadcast_view
from nonlin._array.types import FLOAT64, Array, DType, compute_type
from nonlin._core import Kernel, Pass
from nonlin._device.device import Device, Host
from nonlin._ops import row_chunks, rows
from nonlin._ops.elementwise import Recipe
from nonlin._ops.row_chunks import Chunk, even_slices

#: For a chunk's logits and all else that it has for each row. Fewer rows make slower products.
CHUNK_BYTES = 108 << 20
#: For a part of the weight or of a product, where either needs another type or layout.
PANEL_BYTES = 4 << 20
#: The logits become their gradient in blocks, each of which takes the place of the one before.
_BLOCKS = 16

_ADD, _DIVIDE = Kernel("add", (), Pass.binary), Kernel("divide", (), Pass.binary)
_ZERO = Kernel("constant", (0.0,), Pass.forward)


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
        # With room for a spare block, and another for the capped logits.
        logit_bytes = (
            self._classes * self._logit_type.itemsize * (1 + (1 + bool(self.cap)) / _BLOCKS)
        )
        other_bytes = 3 * self._width * self._sum_type.itemsize + 64 * self.target.ndim
        budget = CHUNK_BYTES - 3 * PANEL_BYTES * (not self._is_weight_plain())
        self._most = max(min(int(budget // (logit_bytes + other_bytes)), self.target.size), 1)
        # Short rows would make the blocks too small to be worth a call.
        self._block = min(
            self._most, max(self._most // _BLOCKS, CHUNK_BYTES // 256 // max(self._classes, 1), 1)
        )

    def divisor(self) -> Array:
        """That of a mean. On the CPU this checks the labels."""
        divisor = self.device.empty((), FLOAT64)
        unread = self._zeros((), FLOAT64)
        rows.run(
            self.device.backend(self.function), "label_cross_entropy", (1, 0), (self.target.ndim,),
            broadcast_view(unread, (*self.target.shape, self._classes)), values=divisor,
            reduction="divisor", weights=self.class_weight, labels=self.target,
            ignore_index=self.ignore_index,
        )  # fmt: skip
        return divisor

    def run(
        self,
        loss: Array | None,
        dloss: Array | None,
        gradients: Mapping[str, Array],
        divisor: Array | None,
    ) -> None:
        """Fills the loss, reduced if it is 0-d, and the gradients. `dloss` has each row's."""
        device, most, width = self.device, self._most, self._width
        spare = self._block if gradients else 0
        logits = device.empty((spare + most, self._classes), self._logit_type)
        capped = device.empty((self._block if self.cap else 0, self._classes), self._logit_type)
        inputs = device.empty((most, width), self.factor_type)
        dinputs = device.empty((most * ("x" in gradients), width), self._sum_type)
        labels = device.empty((most,), np.dtype(self.target.dtype.type))
        losses, slopes = device.empty((most,), self.loss_type), device.empty((most,), FLOAT64)
        total, dbias = (
            self._zeros((), FLOAT64),
            self._zeros((self._classes * ("bias" in gradients),), self._sum_type),
        )
        dweight = gradients.get("weight")
        if dweight is not None and dweight.dtype != self._sum_type:
            dweight = device.empty(dweight.shape, self._sum_type)
        for of_rows in (loss, gradients.get("x")):
            if of_rows is not None:
                self._map(_ZERO, of_rows, of_rows)

        has_started = False
        for chunk in self._chunks():
            count, x = chunk.count, chunk.take(self.x, inputs)
            z, dz = logits[spare : spare + count, ...], logits[:count, ...]
            for panel in self._panels(self._is_weight_plain()):
                device.multiply(x, self.weight[panel, ...].transpose(), z[:, panel, ...])
            chunk.take(self.target, labels)
            if dloss is not None:
                self._scale_slopes(chunk.take(dloss, slopes), divisor)
            for block in even_slices(count, self._block):
                at: Any = block, ...
                self._score(
                    z[at], capped, labels[at], None if loss is None else losses[at],
                    *((slopes[at], dz[at]) if gradients else (None, None)),
                )  # fmt: skip

            if loss is not None and loss.ndim:
                chunk.put(losses[:count, ...], loss)
            elif loss is not None:
                self._add_sum(losses[:count, ...], total)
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
        if divisor is not None:
            self._map(_DIVIDE, total, total, divisor)
        reduced = None if loss is None or loss.ndim else loss
        for summed, result in (
            (total, reduced),
            (dweight, gradients.get("weight")),
            (dbias, gradients.get("bias")),
        ):
            if summed is not None and result is not None and result is not summed:
                device.own_backend.copy(summed, result)

    def _chunks(self) -> Iterator[Chunk]:
        if isinstance(self.device, Host):
            return row_chunks.scored_rows(self.device, self.target, self.ignore_index, self._most)
        return row_chunks.all_rows(self.device, self.target.shape, self._most)

    def _is_weight_plain(self) -> bool:
        flags = self.weight.flags
        return bool(self.weight.dtype == self._logit_type and flags.forc and flags.aligned)

    def _panels(self, is_direct: bool) -> Iterator[slice]:
        """Runs of classes. A product that converts nothing takes them all at once."""
        most = PANEL_BYTES // self._sum_type.itemsize // max(self._width, self._most)
        return even_slices(self._classes, self._classes if is_direct else most)

    def _scale_slopes(self, slopes: Array, divisor: Array | None) -> None:
        if divisor is not None:
            self._map(_DIVIDE, slopes, slopes, divisor)
        if not self.cap and self.scale != 1:
            self._map(Kernel("scale", (self.scale,), Pass.forward), slopes, slopes)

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
            self._map(Kernel("scale", (self.scale,), Pass.forward), z, z)
        rows.run(
            self.device.backend(self.function),
            "dense_cross_entropy" if self.smoothing else "label_cross_entropy",
            (1 - self.smoothing, self.smoothing / max(self._classes, 1)), (1,), scores, None, dz,
            values=losses, dvalues=slopes, weights=self.class_weight, labels=labels,
            ignore_index=self.ignore_index,
        )  # fmt: skip
        if self.cap and dz is not None:
            self._map(self.cap.kernel(Pass.first), dz, z, dz)

    def _add_sum(self, terms: Array, total: Array) -> None:
        share = self.device.empty(total.shape, total.dtype)
        rows.run(self.device.own_backend, "sum", [1], (0,), terms, values=share)
        self._map(_ADD, total, total, share)

    def _zeros(self, shape: tuple[int, ...], dtype: DType) -> Array:
        array = self.device.empty(shape, dtype)
        self._map(_ZERO, array, array)
        return array

    def _map(self, kernel: Kernel, out: Array, *inputs: Array) -> None:
        self.device.own_backend.elementwise([(kernel, inputs)], [out])
