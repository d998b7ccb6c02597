"""What a call allocates, and the cache of results."""

import sys

import nonlin as nl
import numpy as np
import pytest
from arrays import assert_same_bits, every_layout, every_type, normal, peak_bytes
from nonlin import _core

SLACK = 20_000


@every_type
@every_layout
def test_a_call_allocates_its_result_alone(layout, dtype):
    x, narrow = layout(normal((300, 400), dtype)), normal(400, dtype)
    assert x.nbytes <= peak_bytes(lambda: nl.gelu(x)) < x.nbytes + SLACK
    assert peak_bytes(lambda: nl.gelu.backward(narrow, x=x)) < x.nbytes + SLACK
    assert peak_bytes(lambda: nl.gelu.double_backward(1.0, x, x=x)) < 2 * x.nbytes + SLACK
    assert peak_bytes(lambda: nl.gelu(x, out=x[...])) < SLACK


def test_mixed_types_and_interleaved_views_need_no_copy():
    x = normal(200_000, np.float64)
    dy = x.astype(np.float16)
    assert peak_bytes(lambda: nl.gelu.backward(dy, x=x, out=x)) < SLACK
    assert peak_bytes(lambda: nl.gelu(x[::2], out=x[1::2])) < SLACK


def test_a_freed_result_is_reused_and_a_live_one_is_not():
    x = normal(1 << 20)
    nl.relu(x)
    nl.empty_cache()
    first = nl.relu(x)
    address, view = first.ctypes.data, first[10:]
    assert address % 64 == 0
    del first
    kept = nl.abs(x)
    assert kept.ctypes.data != address
    assert_same_bits(view, np.maximum(x[10:], 0))
    del view
    assert _core.cached_bytes() == x.nbytes
    assert nl.relu(x[:-5]).ctypes.data == address
    nl.empty_cache()
    assert _core.cached_bytes() == 0


def test_a_result_is_an_ordinary_array():
    y = nl.identity(np.arange(50_000.0))
    y.resize(400_000, refcheck=False)
    assert_same_bits(y, np.concatenate([np.arange(50_000.0), np.zeros(350_000)]))
    nl.empty_cache()
    np.ones(1 << 20)  # NumPy's own arrays do not pass through our cache.
    assert _core.cached_bytes() == 0


@pytest.mark.parametrize(("setting", "kept"), [("0", 0), ("9", 8), ("", 16)])
def test_the_cache_keeps_to_its_limit(python, setting, kept):
    code = """
import numpy as np, nonlin as nl
results = [nl.relu(np.ones(1 << 20, "f")) for _ in range(5)]
del results
print(nl._core.cached_bytes() >> 20)
"""
    assert python(code, NONLIN_CACHE_MB=setting) == str(kept)


def test_the_cache_holds_only_what_is_being_reused(python):
    code = """
import numpy as np, nonlin as nl
def run(*mebibytes):
    for size in mebibytes:
        nl.relu(np.ones(int(size * 2**18), "f"))
    print(nl._core.cached_bytes() >> 20)
run(1, 2, 3)
run(4, 5, 4, 5, 4)
run(6, 6)
run(*[1 / 32] * 5000)
"""
    assert python(code).split() == ["0", "9", "6", "0"]


def test_calls_leak_no_references():
    x, alpha = normal(10_000), 0.123
    watched = (x, x.dtype, alpha, nl.elu)
    before = [sys.getrefcount(item) for item in watched]
    for _ in range(100):
        nl.elu(x, alpha, out=x)
        nl.elu.backward(x, x=x, alpha=alpha)
        nl.elu.backward(1.0, x=x)
        with pytest.raises(TypeError):
            nl.elu(x, beta=alpha)
    # Python's own garbage may come and go, but not once for each call.
    assert max(sys.getrefcount(item) - n for item, n in zip(watched, before, strict=True)) < 50
