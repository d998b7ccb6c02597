"""Attention on a GPU, from products and the masked softmax, for a chunk of queries at a time.

Every array here has the axes (..., heads of keys, heads that share one, rows, columns).
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from nonlin._array.boxes import boxes
from nonlin._array.layouts import broadcast_view, owner_of
from nonlin._array.remote import RemoteArray
from nonlin._array.shapes import Shape, without_axes
from nonlin._array.types import Array, compute_type
from nonlin._core import Backend, Kernel, Pass, address_of
from nonlin._device.device import Device
from nonlin._ops import rows
from nonlin._ops.attention.problem import MASKS, Problem, heads_of
from nonlin._ops.broadcast_sums import stretched_axes
from nonlin._ops.scratch_math import ADD, UNLESS_ZERO, chain, fill, unary, zeros

#: The most elements of a chunk's scores, and of its keys and values, unless one head has more.
CHUNK_SIZE = 1 << 24
_SAFE_AND_UNSCALED = (1, 1)


def forward(device: Device, backend: Backend, problem: Problem, y: Array) -> None:
    layer = _Layer(device, backend, problem)
    for chunk in layer.chunks():
        out = chunk.of_queries(layer.grouped(y))
        sums = chunk.product("sums", chunk.dropped(chunk.weights), chunk.v)
        fill(device, out, unary("scale", problem.keep_gain), sums)


def backward(
    device: Device, backend: Backend, problem: Problem, dy: Array, results: Mapping[str, Array]
) -> None:
    layer = _Layer(device, backend, problem)
    sums = {name: zeros(device, result.shape, layer.wide) for name, result in results.items()}
    grouped = {name: layer.grouped(array) for name, array in sums.items()}
    for chunk in layer.chunks():
        chunk.add_gradients(layer.grouped(dy), grouped)
    for name, result in results.items():
        fill(device, result, unary("scale", problem.scale if name == "q" else 1), sums[name])


class _Layer:
    """What the chunks share."""

    def __init__(self, device: Device, backend: Backend, problem: Problem) -> None:
        device.load_blas()
        self.device, self.backend, self.problem = device, backend, problem
        self.wide, self._buffers = compute_type(problem.dtype), dict[str, Array]()
        self._key_heads = max(heads_of(problem.arrays[name].shape) for name in "kv")
        self._rank = max(len(problem.shape), 3)
        self.arrays = {name: self.grouped(array) for name, array in problem.arrays.items()}
        queries, keys = problem.shape[-2], problem.arrays["k"].shape[-2]
        self.rows = (*problem.shape[:-3], *self.arrays["q"].shape[-4:-1])

        # Each row of the causal mask is the one before it, moved by one place.
        steps, size = zeros(device, (queries + keys,), self.wide), self.wide.itemsize
        ones = steps[: queries + problem.diagonal, ...]
        fill(device, ones, unary("constant", 1), ones)
        self.in_reach = _view(steps, (queries, keys), (-size, size), (queries - 1) * size)

    def grouped(self, array: Array) -> Array:
        padded = array[(*[None] * (self._rank - array.ndim), ...)]
        shape, strides = list(padded.shape), list(padded.strides)
        group = max(shape[-3] // self._key_heads, 1)
        shape[-3:-2] = shape[-3] // group, group
        strides[-3:-2] = strides[-3] * group, strides[-3]
        return _view(array, shape, strides)

    def chunks(self) -> Iterator["_Chunk"]:
        """The largest comes first, so that its scratch serves all the others."""
        keys, features = self.in_reach.shape[1], sum(self.arrays[n].shape[-1] for n in "kv")
        key_heads = max(CHUNK_SIZE // (keys * features), 1)
        most = min(CHUNK_SIZE // (keys + features), key_heads * math.prod(self.rows[-2:]))
        for box, shape in reversed(list(boxes(self.rows, most))):
            yield _Chunk(self, box, shape)

    def scratch(self, name: str, shape: Shape) -> Array:
        size = math.prod(shape)
        if name not in self._buffers or self._buffers[name].size < size:
            self._buffers[name] = self.device.empty((size,), self.wide)
        return self._buffers[name][:size, ...].reshape(shape)


class _Chunk:
    """Some queries, with the keys that the diagonal leaves to them, and their probabilities."""

    def __init__(self, layer: _Layer, box: tuple[slice, ...], shape: Shape) -> None:
        self._layer, self._device, self._box = layer, layer.device, box
        problem, arrays = layer.problem, layer.arrays
        reach = min(max(box[-1].stop + problem.diagonal, 1), layer.in_reach.shape[1])
        self._keys, self._shape = slice(reach), (*shape, reach)
        self._masks = {n: self._of_scores(a) for n, a in arrays.items() if n not in ("q", "k", "v")}
        for name in filter(self._masks.__contains__, MASKS):  # Elementwise kernels take floats.
            booleans = self._masks[name]
            self._masks[name] = layer.scratch(name, booleans.shape)
            self._device.own_backend.copy(booleans, self._masks[name])

        # What takes no part may hold anything, and so must not reach a product.
        self._seen = seen = self._find_seen()
        self._sees_any = None if seen is None else self._summed("sees any", seen, (seen.ndim - 1,))
        self._q = self._copy("q", self.of_queries(arrays["q"]), problem.scale, self._sees_any)
        self._k, self.v = self._of_keys(arrays["k"]), self._of_keys(arrays["v"])
        if seen is not None:
            is_seen = _transposed(self._summed("is seen", seen, (seen.ndim - 3, seen.ndim - 2)))
            self._k = self._copy("k", self._k, 1, is_seen)
            self.v = self._copy("v", self.v, 1, is_seen)

        self._products = self.product("products", self._q, _transposed(self._k), self._shape)
        links: list[tuple[Any, ...]] = []
        if problem.softcap:
            links.append((self._cap(Pass.forward), self._products))
        if "bias" in self._masks:
            links.append((ADD, None if links else self._products, self._masks["bias"]))
        self.weights = layer.scratch("weights", self._shape)
        if links:
            chain(self._device, self.weights, *links)
        self._softmax(self.weights if links else self._products, seen, self.weights)

    def add_gradients(self, dy: Array, sums: Mapping[str, Array]) -> None:
        """That of q is left to be scaled."""
        dy = self._copy("dy", self.of_queries(dy), self._layer.problem.keep_gain, self._sees_any)
        if sums.keys() - {"v"}:
            dz = self.dropped(self.product("dz", dy, _transposed(self.v), self._shape))
            rows.run(
                self._layer.backend, "scaled_softmax_backward", _SAFE_AND_UNSCALED, (dz.ndim - 1,),
                self.weights, dz, dz, aux=(self._seen,),
            )  # fmt: skip
            if "bias" in sums:
                dbias = self._of_scores(sums["bias"])
                axes = stretched_axes(dbias.shape, dz.shape)
                fill(self._device, dbias, ADD, dbias, self._summed("dbias", dz, axes))
            if self._layer.problem.softcap:
                fill(self._device, dz, self._cap(Pass.first), self._products, dz)
            if "q" in sums:
                self._multiply(dz, self._k, self.of_queries(sums["q"]), True)
            if "k" in sums:
                self._multiply(_transposed(dz), self._q, self._of_keys(sums["k"]), True)
        if "v" in sums:
            weights = _transposed(self.dropped(self.weights))
            self._multiply(weights, dy, self._of_keys(sums["v"]), True)

    def of_queries(self, array: Array) -> Array:
        return _part(array, (*self._box, slice(None)))

    def dropped(self, terms: Array) -> Array:
        """In place, and without the gain."""
        if "keep" in self._masks:
            fill(self._device, terms, UNLESS_ZERO, self._masks["keep"], terms)
        return terms

    def product(self, name: str, a: Array, b: Array, shape: Shape = ()) -> Array:
        out = self._layer.scratch(name, shape or (*a.shape[:-1], b.shape[-1]))
        self._multiply(a, b, out, False)
        return out

    def _of_keys(self, array: Array) -> Array:
        return _part(array, (*self._box[:-1], self._keys, slice(None)))

    def _of_scores(self, array: Array) -> Array:
        return _part(array, (*self._box, self._keys))

    def _find_seen(self) -> Array | None:
        """Above 0 where a query sees a key, and 0 elsewhere. None if each sees them all."""
        layer, shape, masks = self._layer, self._shape, self._masks
        seen: Array = broadcast_view(layer.in_reach[self._box[-1], self._keys, ...], shape)
        if "where" not in masks and "bias" not in masks:
            return seen if self._box[-1].start + layer.problem.diagonal < shape[-1] - 1 else None
        if "where" in masks:
            in_reach, seen = seen, layer.scratch("seen", shape)
            fill(self._device, seen, UNLESS_ZERO, masks["where"], in_reach)
        if "bias" in masks:
            # This is 0 only for -inf. A softmax takes it as its mask, which gets rid of any NaN.
            shown, before = layer.scratch("weights", shape), seen
            raised = unary("affine", 0.5, float(np.finfo(layer.wide).max)), masks["bias"]
            chain(self._device, shown, raised, (unary("relu"), None), (UNLESS_ZERO, before, None))
            self._softmax(before, shown, seen := layer.scratch("seen", shape))
        return seen

    def _cap(self, which: Pass) -> Kernel:
        cap = self._layer.problem.softcap
        return Kernel("stanh", (1 / cap, cap), which)

    def _softmax(self, x: Array, seen: Array | None, out: Array) -> None:
        backend, axes = self._layer.backend, (x.ndim - 1,)
        rows.run(backend, "scaled_softmax", _SAFE_AND_UNSCALED, axes, x, None, out, aux=(seen,))

    def _summed(self, name: str, terms: Array, axes: tuple[int, ...]) -> Array:
        """The axes stay, with a length of 1."""
        if not axes:
            return terms
        shape = tuple(1 if axis in axes else length for axis, length in enumerate(terms.shape))
        sums = self._layer.scratch(name, shape)
        rows.run(self._device.own_backend, "sum", [1], axes, terms, values=without_axes(sums, axes))
        return sums

    def _copy(self, name: str, array: Array, factor: float, counts: Array | None) -> Array:
        """Times the factor, and with zeros in the rows whose count is 0."""
        rows_shape = (array if counts is None else counts).shape[:-1]
        out = self._layer.scratch(name, (*rows_shape, array.shape[-1]))
        cleared = [] if counts is None else [(UNLESS_ZERO, counts, None)]
        chain(self._device, out, (unary("scale", factor), array), *cleared)
        return out

    def _multiply(self, a: Array, b: Array, out: Array, accumulates: bool) -> None:
        """For each head."""
        for index in np.ndindex(self._shape[:-2]):
            matrices = (_part(array, index) for array in (a, b, out))
            self._device.own_backend.matmul(*matrices, accumulates)


def _part(array: Array, index: Sequence[Any]) -> Array:
    """An axis of length 1 is broadcast."""
    pairs = zip(index, array.shape, strict=False)
    own: Any = (at if n != 1 else 0 if isinstance(at, int) else slice(None) for at, n in pairs)
    return array[(*own, ...)]


def _transposed(array: Array) -> Array:
    return array.transpose([*range(array.ndim - 2), array.ndim - 1, array.ndim - 2])


def _view(array: Any, shape: Sequence[int], strides: Sequence[int], offset: int = 0) -> Array:
    address = address_of(array) + offset
    return RemoteArray.at(array.device, owner_of(array), address, shape, strides, array.dtype)
