"""What many tests share."""

import tracemalloc

import ml_dtypes
import nonlin as nl
import numpy as np
import pytest
from accuracy import FLOAT_TYPES, compute_type
from folding import looped
from nonlin import _core
from records import CASES, DEFAULT_CASES

every_type = pytest.mark.parametrize("dtype", FLOAT_TYPES, ids=lambda dtype: dtype.__name__)
every_case = looped("case", CASES)
every_activation = pytest.mark.parametrize("case", DEFAULT_CASES, ids=str)


def activation_of(case):
    return nl.ACTIVATIONS[case.record.name]


def derivative(activation, order, params, **saved):
    """The value, or the first or second derivative, from x or from y."""
    if order == 0:
        return activation(saved["x"], **params)
    if order == 1:
        return activation.backward(1.0, **saved, **params)
    return activation.double_backward(1.0, 1.0, **saved, **params)[1]


def normal(shape, dtype=np.float32, seed=0):
    return np.random.default_rng(seed).normal(0, 2, shape).astype(dtype)


def native(array):
    """A clean copy: contiguous, aligned and in native byte order."""
    return np.array(array, dtype=array.dtype.type, order="C")


def assert_same_bits(got, expected):
    got, expected = np.asarray(got), np.asarray(expected)
    assert got.dtype.type is expected.dtype.type, (got.dtype, expected.dtype)
    assert got.shape == expected.shape, (got.shape, expected.shape)
    got, expected = (native(array).view(f"u{array.itemsize}") for array in (got, expected))
    if (got != expected).any():  # NumPy's assertions take many passes, so they only explain.
        np.testing.assert_array_equal(got, expected)


def misaligned(array):
    moved = np.empty(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    moved[...] = array
    return moved


def spread(array):
    """With a gap after every element and every row."""
    wide = np.zeros([2 * length + 1 for length in array.shape], array.dtype)
    view = wide[(slice(1, None, 2),) * array.ndim]
    view[...] = array
    return view


def padded_rows(array):
    wide = np.zeros((*array.shape[:-1], array.shape[-1] + 3), array.dtype)
    wide[..., :-3] = array
    return wide[..., :-3]


def byte_swapped(array):
    if array.dtype.kind != "f":
        return array.copy()  # ml_dtypes has one byte order.
    return array.astype(array.dtype.newbyteorder())


#: Each makes a new array of the same values.
LAYOUTS = {
    "contiguous": np.copy,
    "fortran": lambda array: array.copy(order="F"),
    "channels_last": lambda array: np.moveaxis(np.moveaxis(array, 1, -1).copy(), -1, 1),
    "reversed": lambda array: np.flip(np.flip(array).copy()),
    "spread": spread,
    "padded_rows": padded_rows,
    "misaligned": misaligned,
    "byte_swapped": byte_swapped,
}
every_layout = pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)


def random_shape(rng, rank, lengths=(1, 2, 3, 5, 8), longer=(17, 40, 70, 300)):
    shape = rng.choice(lengths, rank)
    shape[rng.integers(rank)] = rng.choice(longer)
    return tuple(map(int, shape))


def random_layout(rng, array):
    """The same values with the axes in a random order in memory, and perhaps not dense."""
    order = rng.permutation(array.ndim)
    layout = rng.choice([np.copy] * 3 + [spread, padded_rows, misaligned, byte_swapped])
    return layout(array.transpose(order).copy()).transpose(np.argsort(order))


def assert_close(got, expected, dtype, roundings=32, scale=None):
    """Within so many roundings of the largest expected value, and one more for a 16-bit type."""
    got, expected = np.asarray(got), np.asarray(expected, np.float64)
    assert got.dtype.type is dtype, got.dtype
    assert got.shape == expected.shape, (got.shape, expected.shape)
    scale = np.abs(expected).max(initial=0) if scale is None else scale
    info = ml_dtypes.finfo(dtype)
    tolerance = roundings * np.finfo(compute_type(dtype)).eps * scale + float(
        info.smallest_subnormal
    )
    got, relative = got.astype(np.float64), float(info.eps)
    with np.errstate(all="ignore"):
        is_close = abs(got - expected) < tolerance + relative * abs(expected)
    if not is_close.all():  # It may yet pass, with equal infinities or NaNs.
        np.testing.assert_allclose(got, expected, relative, tolerance)


def assert_same_on_any_threads(call):
    nl.set_num_threads(1)
    expected = call()
    for threads in (2, 3, 8):
        nl.set_num_threads(threads)
        for got, wanted in zip(call(), expected, strict=True):
            assert_same_bits(got, wanted)


def peak_bytes(call):
    """Of NumPy's arrays and Python's objects."""
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def all_bytes(call):
    """peak_bytes, and the scratch, which is in the cache after the second of two calls."""
    call()  # The cache keeps only the sizes that recur.
    nl.empty_cache()
    kept = []
    return peak_bytes(lambda: kept.append(call())) + _core.cached_bytes()
