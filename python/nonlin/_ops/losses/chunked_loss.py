"""The scores of a linear layer's logits and their gradients, for a few rows at a time."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from nonlin._array.boxes import even_slices
from nonlin._array.layouts import broadcast_view
from nonlin._array.types import FLOAT64, Array, DType, compute_type
from nonlin._core import Pass
from nonlin._device.device import HOST, Device, Host
from nonlin._ops import rows
from nonlin._ops.elementwise import Recipe
from nonlin._ops.losses import row_chunks
from nonlin._ops.losses.row_chunks import Chunk
from nonlin._ops.losses.row_scores import Score
from nonlin._ops.scratch_math import ADD, UNLESS_ZERO, ZERO, fill, unary, zeros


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


class _Scoring(NamedTuple):
    """A score, with room for a chunk's values and for their gradients, if it has those."""

    score: Score
    values: Array | None
    slopes: Array | None


def _by_member(chunk: Chunk, has_members: bool) -> list[tuple[Any, slice]]:
    """Each index into a weight or a bias, with the part of the chunk's rows that it is for."""
    return [((i,), own) for i, own in chunk.members()] if has_members else [((), slice(None))]


@dataclass
class ChunkedLoss:
    """A checked call. The arrays for rows have at least one axis for them."""

    device: Device
    x: Array
    #: Either may start with the first axis of the rows, for an ensemble. Then so does its gradient.
    weight: Array
    bias: Array | None
    target: Array
    #: Of the factors of the logits' product.
    factor_type: DType
    ignore_index: int
    scale: float
    #: The soft cap of the scaled logits, as a function of the unscaled ones.
    cap: Recipe | None
    #: With gradients to compute, at least one has a gradient coming in, and otherwise none.
    scores: Sequence[Score]

    def __post_init__(self) -> None:
        self._classes: int = self.weight.shape[-2]
        self._width: int = self.weight.shape[-1]
        self._sum_type = compute_type(self.factor_type)
        # The logits' gradients are small numbers, which float16 would lose.
        self._logit_type = self._sum_type if self.factor_type == np.float16 else self.factor_type
        self._is_widened = self.device.widens(self.factor_type)
        self._has_terms = sum(score.incoming is not None for score in self.scores) > 1
        self._budget = budget = ON_CPU if self.device.name == HOST.name else ON_GPU
        logit_bytes = max(self._classes, 1) * self._logit_type.itemsize
        other_bytes = (3 + self._is_widened) * self._width * self._sum_type.itemsize
        other_bytes += 64 * self.target.ndim + 32 * (1 + len(self.scores))
        block = max(budget.block // logit_bytes, 1)
        # There is a spare block, one for the capped logits, and one for a term of their gradient.
        room = budget.chunk - (1 + bool(self.cap) + self._has_terms) * block * logit_bytes
        room -= 3 * budget.panel * (not self._is_weight_plain())
        self._most = max(min(room // (logit_bytes + other_bytes), self.target.size), 1)
        self._reads_labels = isinstance(self.device, Host)
        if not self._reads_labels:
            self._most = row_chunks.largest_count(self.target.shape, self._most)
        self._block = min(block, self._most)

    def run(self, gradients: Mapping[str, Array]) -> None:
        """Fills the scores' results, and these gradients."""
        device, most, width = self.device, self._most, self._width
        spare = self._block if gradients else 0
        logits = self._new_logits(spare + most)
        capped = self._new_logits(self._block * bool(self.cap))
        term = self._new_logits(self._block * self._has_terms)
        inputs = device.empty((most, width), self.factor_type)
        dx_type = self._logit_type if self._is_weight_plain() else self._sum_type
        dinputs = device.empty((most * ("x" in gradients), width), dx_type)
        labels = device.empty((most,), np.dtype(self.target.dtype.type))
        dbias = (
            zeros(device, gradients["bias"].shape, self._sum_type) if "bias" in gradients else None
        )
        dweight = gradients.get("weight")
        if dweight is not None and dweight.dtype != self._sum_type:
            dweight = device.empty(dweight.shape, self._sum_type)
        if "x" in gradients and self._reads_labels:  # It leaves the ignored rows out.
            fill(device, gradients["x"], ZERO, gradients["x"])
        scorings = [self._start(score) for score in self.scores]
        minds_ignored = bool(gradients) or not all(score.skips_ignored for score in self.scores)

        panels = list(self._panels(self._is_weight_plain()))
        unstarted = set(np.ndindex(self.weight.shape[:-2]))
        for chunk in self._chunks():
            count, x = chunk.count, chunk.take(self.x, inputs)
            own_labels = chunk.take(self.target, labels)
            is_scored = self._is_scored(own_labels) if minds_ignored else None
            if gradients and is_scored is not None:
                # Their logits' gradient is 0, but its product with a NaN would not be.
                fill(device, x, UNLESS_ZERO, is_scored[:, None, ...], x)
            if self._is_widened:  # Once, and not for each panel.
                x = device.copy(x, self._sum_type)
            z, dz = logits[spare : spare + count, ...], logits[:count, ...]
            weights = _by_member(chunk, self.weight.ndim > 2)
            for (member, own), panel in itertools.product(weights, panels):
                weight = self.weight[(*member, panel, ...)]
                device.multiply(x[own, ...], weight.transpose(), z[own, panel, ...])
            if self.bias is not None and self.bias.ndim > 1:  # A shared one is added in the cache.
                for member, own in _by_member(chunk, True):
                    fill(device, z[own, ...], ADD, z[own, ...], self.bias[(*member, ...)])

            for scoring in scorings:
                self._take_slopes(scoring, chunk, is_scored)
            for block in even_slices(count, self._block):
                self._score(scorings, block, z, own_labels, dz if gradients else None, capped, term)
            for scoring in scorings:
                self._store_values(scoring, chunk, own_labels, is_scored)

            if "x" in gradients:
                dx = dinputs[:count, ...]
                for (member, own), panel in itertools.product(weights, panels):
                    weight = self.weight[(*member, panel, ...)]
                    device.multiply(dz[own, panel, ...], weight, dx[own, ...], panel.start > 0)
                chunk.put(dx, gradients["x"])
            if dweight is not None:
                cuts = self._panels(dz.dtype == dweight.dtype)
                for (member, own), panel in itertools.product(weights, cuts):
                    terms, total = dz[own, panel, ...].transpose(), dweight[(*member, panel, ...)]
                    device.multiply(terms, x[own, ...], total, member not in unstarted)
                unstarted.difference_update(member for member, _ in weights)
            if dbias is not None:
                for member, own in _by_member(chunk, dbias.ndim > 1):
                    self._add_sum(dz[own, ...], dbias[(*member, ...)])

        if dweight is not None:
            for member in unstarted:
                fill(device, dweight[(*member, ...)], ZERO, dweight[(*member, ...)])
        for score in self.scores:
            score.finish()
        for summed, name in ((dweight, "weight"), (dbias, "bias")):
            if summed is not None and gradients.get(name, summed) is not summed:
                device.own_backend.copy(summed, gradients[name])

    def _chunks(self) -> Iterator[Chunk]:
        if self._reads_labels:
            return row_chunks.scored_rows(self.device, self.target, self.ignore_index, self._most)
        return row_chunks.all_rows(self.device, self.target.shape, self._most)

    def _is_weight_plain(self) -> bool:
        flags = (self.weight[:1, ...] if self.weight.ndim > 2 else self.weight).flags
        has_type = self.weight.dtype == self._logit_type and not self._is_widened
        return bool(has_type and flags.forc and self.weight.flags.aligned)

    def _panels(self, is_direct: bool) -> Iterator[slice]:
        """Runs of classes. A product that converts nothing takes them all at once."""
        if is_direct:
            return even_slices(self._classes, self._classes)
        dtype = self._sum_type if self._is_widened else self._logit_type
        most = self._budget.panel // dtype.itemsize // max(self._width, self._most)
        return even_slices(self._classes, most, _PANEL_STEP if most >= _PANEL_STEP else 1)

    def _new_logits(self, count: int) -> Array:
        return self.device.scratch_matrix(count, self._classes, self._logit_type)

    def _is_scored(self, labels: Array) -> Array | None:
        """0 for an ignored row, and for no other. None where a chunk has no such rows."""
        if self._reads_labels:
            return None
        distances = self.device.empty(labels.shape, FLOAT64)
        fill(self.device, distances, unary("affine", 1, -self.ignore_index), labels)
        return self.device.copy(distances, self._sum_type)

    def _start(self, score: Score) -> _Scoring:
        score.start(self._most, self._classes, self._logit_type)
        if score.result is not None and self._reads_labels:
            np.asarray(score.result)[...] = score.if_ignored
        return _Scoring(
            score,
            None if score.result is None else self.device.empty((self._most,), score.dtype),
            None if score.incoming is None else self.device.empty((self._most,), FLOAT64),
        )

    def _take_slopes(self, scoring: _Scoring, chunk: Chunk, is_scored: Array | None) -> None:
        score, _, slopes = scoring
        if score.incoming is None or slopes is None:
            return
        taken = chunk.take(broadcast_view(score.incoming, self.target.shape), slopes)
        if not self.cap and self.scale != 1:
            fill(self.device, taken, unary("scale", self.scale), taken)
        if is_scored is not None and not score.skips_ignored:
            fill(self.device, taken, UNLESS_ZERO, is_scored, taken)

    def _store_values(
        self, scoring: _Scoring, chunk: Chunk, labels: Array, is_scored: Array | None
    ) -> None:
        if scoring.values is None:
            return
        values = scoring.values[: chunk.count, ...]
        if is_scored is not None and not scoring.score.skips_ignored:
            scoring.score.mend_ignored(values, labels, is_scored)
        scoring.score.store(chunk, values)

    def _score(
        self,
        scorings: Sequence[_Scoring],
        block: slice,
        z: Array,
        labels: Array,
        dz: Array | None,
        capped: Array,
        term: Array,
    ) -> None:
        """From a block of a chunk's products, which it may overwrite, the values and dz."""
        device, count = self.device, block.stop - block.start
        at: Any = block, ...
        logits = z = z[at]
        if self.bias is not None and self.bias.ndim == 1:
            fill(device, z, ADD, z, self.bias)
        if self.cap:
            logits = capped[:count, ...]
            fill(device, logits, self.cap.kernel(Pass.forward), z)
        elif self.scale != 1:
            fill(device, z, unary("scale", self.scale), z)

        total = None
        for score, values, slopes in scorings:
            given = logits, labels[at], None if values is None else values[at]
            if slopes is None or dz is None:
                score.of_block(*given, None, None)
            elif total is None:
                score.of_block(*given, slopes[at], total := dz[at])
            else:
                score.of_block(*given, slopes[at], term[:count, ...])
                fill(device, total, ADD, total, term[:count, ...])
        if self.cap and total is not None:
            fill(device, total, self.cap.kernel(Pass.first), z, total)

    def _add_sum(self, terms: Array, total: Array) -> None:
        share = self.device.empty(total.shape, total.dtype)
        rows.run(self.device.own_backend, "sum", [1], (0,), terms, values=share)
        fill(self.device, total, ADD, total, share)
