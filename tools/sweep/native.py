"""Compiles native.cpp, and calls it."""

import ctypes
import functools
import os
import shlex
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from .contract import Array

TERMS = 6
#: What an infinity and a NaN count as, so that a polynomial can stand for them.
OVERFLOW, NAN = 2.0**128, 2.0**130


def load(name: str, *flags: str) -> ctypes.CDLL:
    """Compiles a file of this folder for this CPU."""
    compiler = shlex.split(os.environ.get("CXX", "c++"))
    with tempfile.TemporaryDirectory() as folder:
        source, built = Path(__file__).with_name(name), f"{folder}/library.so"
        command = [*compiler, *flags, "-march=native", "-shared", "-fPIC", str(source), "-o", built]
        subprocess.run(command, check=True)
        return ctypes.CDLL(built)


@functools.cache
def _library() -> ctypes.CDLL:
    library = load("native.cpp", "-O3", "-ffp-contract=fast", "-fno-trapping-math")
    address, size, double = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_double
    library.distances.argtypes = [address] * 3 + [size] * 2 + [double] * 2 + [address]
    library.long_erf.argtypes = [address, size, ctypes.c_bool]
    return library


def distances(results: Array, polynomials: Array, position: Array) -> Array:
    """The largest distance of each row of `results` from its polynomial in `position`."""
    cells, length = results.shape
    assert results.dtype == np.float32
    assert (polynomials.shape, position.shape, length % 32) == ((cells, TERMS), (length,), 0)
    inputs = [np.ascontiguousarray(array) for array in (results, polynomials, position)]
    out = np.empty(cells)
    addresses = (array.ctypes.data for array in inputs)
    _library().distances(*addresses, cells, length, OVERFLOW, NAN, out.ctypes.data)
    return out


def long_erf(x: Array, complement: bool = False) -> Array:
    values = np.array(x, np.longdouble, order="C")
    _library().long_erf(values.ctypes.data, values.size, complement)
    return values
