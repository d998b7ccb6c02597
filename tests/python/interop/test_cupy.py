"""CuPy arrays: on CuPy's stream, and in its allocator's memory."""

import gpu
import nonlin as nl
import numpy as np
import pytest
from arrays import assert_close, normal
from every_function import CALLS

cupy = pytest.importorskip("cupy", reason="needs CuPy, a GPU and a build with NONLIN_CUDA=1")
pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def _on_a_real_gpu():
    gpu.require_real()


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.float16])
@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_every_function(call, dtype):
    arrays = normal((4, 3), dtype), np.array([0, 2, 1, 1]), normal((2, 3, 3), dtype)
    for got, expected in zip(call(*map(cupy.asarray, arrays)), call(*arrays), strict=True):
        assert type(got) is cupy.ndarray
        assert_close(got.get(), expected, dtype)


@pytest.mark.parametrize(
    "view", [lambda x: x.T, lambda x: x[::-1, 1::2], lambda x: x[:0], lambda x: x[1, 2, ...]]
)
def test_layouts(view):
    x = normal((5, 6))
    got, expected = nl.gelu(view(cupy.asarray(x))), nl.gelu(view(x))
    assert got.flags.f_contiguous == expected.flags.f_contiguous
    assert_close(got.get(), expected, np.float32)


def test_out_is_written_in_place():
    x = cupy.array([-1.0, 2.0])
    assert nl.relu(x, out=x) is x
    assert x.tolist() == [0, 2]


def test_the_result_is_all_that_is_allocated_and_is_from_the_current_allocator():
    x, pool = cupy.ones(1 << 20, np.float32), cupy.cuda.MemoryPool()
    with cupy.cuda.using_allocator(pool.malloc):
        y = nl.gelu(x)
    assert pool.used_bytes() == pool.total_bytes() == y.nbytes
    del y
    assert pool.used_bytes() == 0


def test_work_is_queued_on_the_current_stream_without_waiting():
    source = """extern "C" __global__ void late(float* x) {
        for (long long start = clock64(); clock64() - start < 1000000000;) {}
        *x = 3;
    }"""
    late = cupy.RawKernel(source, "late")
    with cupy.cuda.Stream(non_blocking=True) as stream:
        x = cupy.zeros(1, np.float32)
        nl.square(x)  # The first launch of a kernel may wait while it is loaded.
        late((1,), (1,), (x,))
        y = nl.square(x)
        assert not stream.done
        assert y.item() == 9


def test_refusals():
    x = cupy.ones(3)
    with pytest.raises(nl.BackendError, match="dy is on cpu"):
        nl.relu.backward(np.ones(3), x=x)
    with pytest.raises(nl.BackendError, match="out is on cpu"):
        nl.relu(x, out=np.ones(3))
    with pytest.raises(TypeError, match="relu: x has dtype complex128"):
        nl.relu(x * 1j)
