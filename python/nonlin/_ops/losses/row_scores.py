"""What a chunked loss can compute of each row of logits, a block of rows at a time."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

from nonlin._array.layouts import broadcast_view
from nonlin._array.types import FLOAT64, Array, DType, compute_type
from nonlin._core import Backend
from nonlin._device.device import Device
from nonlin._ops import rows
from nonlin._ops.losses.row_chunks import Chunk
from nonlin._ops.scratch_math import (
    ADD,
    DIVIDE,
    SUBTRACT,
    UNLESS_ZERO,
    chain,
    countdown,
    fill,
    unary,
    zeros,
)

#: No sum of fewer than 2^64 losses up to this size overflows. What a loss has beyond it is summed
#: apart, in units of `_CARRY`.
_LARGE_LOSS, _CARRY = 2.0**959, 2.0**64
#: A float32 tells so many places apart.
_FLOAT32_PLACES = 1 << 24


@dataclass
class Score(ABC):
    """One number for each row."""

    device: Device
    backend: Backend
    ignore_index: int
    #: The float type in which it is computed.
    dtype: DType
    #: What it fills, and the gradient that comes in for that. It may lack either.
    result: Array | None
    incoming: Array | None
    #: Whether its kernel gives an ignored row no value and no gradient.
    skips_ignored: ClassVar[bool] = False

    @property
    def if_ignored(self) -> int:
        return 0

    def start(self, most: int, classes: int, logit_type: DType) -> None:  # noqa: B027
        """Before the first chunk, of at most so many rows."""

    @abstractmethod
    def of_block(
        self, z: Array, labels: Array, values: Array | None, slopes: Array | None, dz: Array | None
    ) -> None:
        """Fills the values, and from their gradients `slopes`, the gradient for z."""

    def mend_ignored(self, values: Array, labels: Array, is_scored: Array) -> None:
        """Gives those rows the value `if_ignored`."""
        fill(self.device, values, UNLESS_ZERO, is_scored, values)

    def store(self, chunk: Chunk, values: Array) -> None:
        assert self.result is not None
        chunk.put(values, self.result)

    def finish(self) -> None:  # noqa: B027
        """After the last chunk."""


@dataclass
class CrossEntropy(Score):
    """A result that is 0-d is the losses' sum, over the divisor if there is one."""

    smoothing: float = 0.0
    class_weight: Array | None = None
    divisor: Array | None = None
    #: A factor for each row's loss.
    scale: float = 1.0
    skips_ignored = True
    sign: ClassVar[int] = 1

    def start(self, most: int, classes: int, logit_type: DType) -> None:
        self._is_reduced = self.result is not None and not self.result.ndim
        if self._is_reduced:
            # A row for the sums, and for float64 losses a second for their carries.
            self._totals = zeros(self.device, (1 + (self.dtype == FLOAT64), most), FLOAT64)
        if self.incoming is not None and self.divisor is not None:
            self.incoming = self.device.copy(self.incoming, FLOAT64)
            fill(self.device, self.incoming, DIVIDE, self.incoming, self.divisor)

    def of_block(
        self, z: Array, labels: Array, values: Array | None, slopes: Array | None, dz: Array | None
    ) -> None:
        shares = 1 - self.smoothing, self.smoothing / max(z.shape[1], 1)
        rows.run(
            self.backend, "dense_cross_entropy" if self.smoothing else "label_cross_entropy",
            [self.sign * self.scale * share for share in shares], (1,), z, None, dz,
            values=values, dvalues=slopes, weights=self.class_weight, labels=labels,
            ignore_index=self.ignore_index,
        )  # fmt: skip

    def store(self, chunk: Chunk, values: Array) -> None:
        if not self._is_reduced:
            return super().store(chunk, values)
        totals = self._totals[:, : chunk.count, ...]
        sums = totals[0, ...]
        if totals.shape[0] == 1:
            return fill(self.device, sums, ADD, sums, values)
        for total, part, unit in (
            (sums, unary("brelu", -_LARGE_LOSS, _LARGE_LOSS), 1),
            (totals[1, ...], unary("softshrink", _LARGE_LOSS), _CARRY),
        ):
            scale = unary("scale", 1 / unit)
            chain(self.device, total, (part, values), (scale, None), (ADD, None, total))

    def finish(self) -> None:
        if self.result is None or not self._is_reduced:
            return
        device = self.device
        parts = device.empty(self._totals.shape[:1], FLOAT64)
        rows.run(device.own_backend, "sum", [1], (1,), self._totals, values=parts)
        if self.divisor is not None:
            fill(device, parts, DIVIDE, parts, self.divisor)
        total = parts[0, ...]
        if parts.shape[0] > 1:
            chain(device, total, (unary("scale", _CARRY), parts[1, ...]), (ADD, None, total))
        device.own_backend.copy(total, self.result)


class LogProbability(CrossEntropy):
    sign = -1


class Entropy(Score):
    def of_block(
        self, z: Array, labels: Array, values: Array | None, slopes: Array | None, dz: Array | None
    ) -> None:
        rows.run(self.backend, "entropy", (), (1,), z, None, dz, values=values, dvalues=slopes)


class LogSumExp(Score):
    def of_block(
        self, z: Array, labels: Array, values: Array | None, slopes: Array | None, dz: Array | None
    ) -> None:
        if values is not None:
            rows.run(self.backend, "logsumexp", (), (1,), z, values=values)
        if dz is not None:
            rows.run(self.backend, "logsumexp_backward", (), (1,), z, None, dz, dvalues=slopes)


class Argmax(Score):
    """Its `dtype` is float64, which holds any place and any ignored label."""

    @property
    def if_ignored(self) -> int:
        return self.ignore_index

    def start(self, most: int, classes: int, logit_type: DType) -> None:
        dtype = compute_type(logit_type) if classes <= _FLOAT32_PLACES else FLOAT64
        self._places = countdown(self.device, classes, dtype)
        self._maxima, self._found = (self.device.empty((most,), dtype) for _ in range(2))

    def of_block(
        self, z: Array, labels: Array, values: Array | None, slopes: Array | None, dz: Array | None
    ) -> None:
        assert values is not None
        maxima, found = self._maxima[: z.shape[0], ...], self._found[: z.shape[0], ...]
        rows.run(self.backend, "largest", [False], (1,), z, values=maxima)
        aux = broadcast_view(maxima[:, None, ...], z.shape), broadcast_view(self._places, z.shape)
        rows.run(self.backend, "largest", [True], (1,), z, values=found, aux=aux)
        self.device.own_backend.copy(found, values)

    def mend_ignored(self, values: Array, labels: Array, is_scored: Array) -> None:
        super().mend_ignored(values, labels, is_scored)
        chain(
            self.device, values, (UNLESS_ZERO, is_scored, labels), (SUBTRACT, labels, None),
            (ADD, None, values),
        )  # fmt: skip


#: The scores that have a value for each row whatever the reduction, by their results' names.
STATISTICS: dict[str, type[Score]] = {
    "log_probs": LogProbability,
    "entropy": Entropy,
    "logsumexp": LogSumExp,
    "argmax": Argmax,
}
