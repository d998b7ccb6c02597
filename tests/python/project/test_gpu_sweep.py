"""The sweep for a GPU finds a planted error, with its kernel compiled for the host."""

import ctypes
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from records import DEFAULT_CASES

sys.path.append(str(Path(__file__).parents[3]))
from tools.sweep import on_gpu

ONE_THREAD = """#include <algorithm>
#include <bit>
#include <cmath>
#define __device__ static
#define __global__
#define __longlong_as_double(bits) std::bit_cast<double>((long long)(bits))
#define __double_as_longlong std::bit_cast<long long>
#define __float_as_uint std::bit_cast<unsigned>
#define atomicMax(to, value) *(to) = std::max(*(to), value)
struct Index { int x; } blockIdx, threadIdx{0}, blockDim{1};
"""
NUMPY = SimpleNamespace(asarray=np.asarray, asnumpy=np.asarray, zeros=np.zeros, arange=np.arange)


def kernel(case, order, folder):
    source = ONE_THREAD + on_gpu.kernel_source(case, order)
    command = ["c++", "-std=c++20", "-shared", "-fPIC", "-xc++", "-", "-o", folder / f"{order}.so"]
    subprocess.run(command, input=source, text=True, check=True)
    library = ctypes.CDLL(str(command[-1]))

    def launch(grid, _, arrays):
        for block in range(grid[0]):
            ctypes.c_int.in_dll(library, "blockIdx").value = block
            library.find_worst(*(ctypes.c_void_p(array.ctypes.data) for array in arrays))

    return launch


@pytest.mark.heavy
def test_a_planted_error_is_found(tmp_path):
    case = next(case for case in DEFAULT_CASES if case.record.name == "gelu")
    real, place = on_gpu.product_of(case), np.float32(-5.1)

    def product(x):
        value, *derivatives = real(x)
        return np.where(x == place, value * np.float32(1 + 2e-6), value), *derivatives

    start = int(np.float32(-5).view(np.uint32))
    kernels = [kernel(case, order, tmp_path) for order in range(3)]
    value, first, second = on_gpu.sweep(
        NUMPY, case, product, kernels, range(start, start + 2 * on_gpu.CELL)
    )
    assert value.x == place
    assert 12 < value.ulps < 40
    assert 0 < first.ulps < 8
    assert 0 < second.ulps < 16
