"""The code under test."""

import ctypes
import functools
import importlib
import os
import shlex
from collections.abc import Iterator
from contextlib import contextmanager

import nonlin as nl
import numpy as np
from nonlin import _core

from . import native
from .contract import ORDERS, ROOT, Array, Case, Product

#: The structs that use cpp/math/tables.h, by the activation whose defaults choose them.
LOOKUP_STRUCTS = {
    "gelu": "Gelu",
    "gelu_tanh": "GeluTanh",
    "swish": "Silu",
    "mish": "Mish",
    "logsigmoid": "LogSigmoid",
    "softplus": "UnitSoftplus",
    "sqrt_softplus": "SqrtSoftplus",
    "soft_relu": "SoftRelu",
    "tanh": "Tanh",
    "stanh": "ScaledTanh",
    "tanh_shrink": "TanhShrink",
    "erf": "Erf",
}
NEON_COMMAND = shlex.split(os.environ.get("NONLIN_TEST_NEON", ""))


@functools.lru_cache(1)
def _ones(shape: tuple[int, ...], dtype: np.dtype[np.floating]) -> Array:
    return np.ones(shape, dtype)


def installed(case: Case, isa: str) -> Product:
    activation = nl.ACTIVATIONS[case.record.name].with_params(**case.params)

    def evaluate(x: Array) -> tuple[Array, ...]:
        _core.select_isa(isa)
        ones = _ones(x.shape, x.dtype)
        return activation(x), *activation.double_backward(ones, ones, x=x)

    return evaluate


def _lookup(case: Case) -> Product:
    flags = ["-std=c++20", "-O2", "-ffp-contract=off", "-DNL_TARGET_AVX2", f"-I{ROOT / 'cpp'}"]
    run = native.load("lookup.cpp", *flags, f"-DOP={LOOKUP_STRUCTS[case.record.name]}").run
    run.argtypes = [*[ctypes.c_double] * 2, *[ctypes.c_void_p] * 2, ctypes.c_size_t]
    parameters = (*case.args, 0, 0)[:2]

    def evaluate(x: Array) -> tuple[Array, ...]:
        assert (x.dtype, x.size % 64, x.flags.c_contiguous) == (np.dtype(np.float32), 0, True)
        out = np.empty((len(ORDERS), *x.shape), np.float32)
        run(*parameters, x.ctypes.data, out.ctypes.data, x.size)
        return tuple(out)

    return evaluate


@contextmanager
def product(case: Case, isa: str) -> Iterator[Product]:
    """On one of this CPU's instruction sets, on "lookup" (see lookup.cpp), or on emulated NEON."""
    if isa in nl.info()["isas"]:
        yield installed(case, isa)
    elif isa == "lookup":
        yield _lookup(case)
    else:
        activation = nl.ACTIVATIONS[case.record.name]
        with importlib.import_module("emulated").EmulatedCpu(NEON_COMMAND) as cpu:
            yield lambda x: tuple(cpu.derivative(activation, n, case.params, x=x) for n in ORDERS)
