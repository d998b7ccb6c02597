"""What the tests of the norms, logsumexp and the scaled softmax share."""

import numpy as np
import pytest
from accuracy import ulp

#: One for each way in which a backend takes rows, which here run along axis 1.
SHAPES = [
    (1100, 1), (131, 2), (70, 7), (37, 13), (41, 64), (23, 100), (70, 777), (3, 8200), (2, 70_001),
    (2, 602, 3), (2, 300, 40), (1, 40_001, 2), (2, 30, 150), (1, 1100, 257), (7, 21, 9),
]  # fmt: skip
every_shape = pytest.mark.parametrize("shape", SHAPES, ids=str)
wide_types = pytest.mark.parametrize("dtype", [np.float32, np.float64], ids=["float32", "float64"])


def long(array):
    return np.asarray(array).astype(np.float64).astype(np.longdouble)


def assert_within(got, expected, bound, size=None):
    """In ULP of `size`, by default the result. A 16-bit type gets 1, and a subnormal one more."""
    got = np.asarray(got)
    dtype = got.dtype.type
    assert got.shape == np.shape(expected), (got.shape, np.shape(expected))
    wide = np.float64 if dtype is np.float64 else np.float32
    with np.errstate(all="ignore"):
        allowed = bound * ulp(expected if size is None else size, wide)
        allowed = np.maximum(allowed, ulp(expected, dtype))
        allowed = allowed + np.finfo(wide).tiny * (abs(expected) < np.finfo(wide).tiny)
        rounded = np.asarray(expected).astype(np.float64).astype(dtype)
        is_same = (got == rounded) | (np.isnan(got) & np.isnan(rounded))
        share = np.where(is_same, 0, abs(long(got) - expected) / allowed)
    if share.size:
        worst = np.unravel_index(share.argmax(), share.shape)  # A NaN, if there is one.
        assert share[worst] <= 1, (worst, got[worst], np.asarray(expected)[worst], share[worst])
