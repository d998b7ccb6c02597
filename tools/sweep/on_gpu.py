"""Every finite float32 input through every activation's CUDA kernels. It needs a GPU and CuPy.

The tests' formulas are turned into a kernel that works in float64, with CUDA's own functions. That
finds the worst input of each cell of consecutive inputs, and the host then measures only those.
"""

import argparse
import math
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import nonlin as nl
import numpy as np

from .contract import ORDERS, Array, Case, Product, Worst, accuracy, bound, records, unit
from .references import Wide, evaluate
from .stages import swept_cases

CELL, BATCH, THREADS = 1 << 18, 1 << 27, 256
TINY = float(np.finfo(np.float32).tiny)


def _text(value: object) -> str:
    if isinstance(value, Term):
        return value.text
    number = float(value)  # type: ignore[arg-type]
    if math.isfinite(number):
        return f"({number.hex()})"
    return f"__longlong_as_double({np.float64(number).view(np.int64)}LL)"


def _spelled(pattern: str) -> Callable[..., "Term"]:
    return lambda *operands: Term(f"({pattern.format(*map(_text, operands))})")


class Term:
    """An expression of C++ in the double x."""

    __array_ufunc__ = None

    def __init__(self, text: str) -> None:
        self.text = text

    def __bool__(self) -> bool:
        raise TypeError("a formula cannot branch on x")

    __neg__, __abs__, __invert__ = map(_spelled, ("-{}", "fabs({})", "!{}"))
    __pow__ = _spelled("pow({}, {})")


for _name, _sign in {
    "add": "+",
    "sub": "-",
    "mul": "*",
    "truediv": "/",
    "and": "&&",
    "or": "||",
}.items():
    setattr(Term, f"__{_name}__", _spelled(f"{{0}} {_sign} {{1}}"))
    setattr(Term, f"__r{_name}__", _spelled(f"{{1}} {_sign} {{0}}"))
for _name, _sign in {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}.items():
    setattr(Term, f"__{_name}__", _spelled(f"{{}} {_sign} {{}}"))


class Source:
    """The arithmetic in which a formula writes itself down. Other names are CUDA's too."""

    number, pi = float, math.pi
    where = staticmethod(_spelled("{} ? {} : {}"))
    power, inverse = staticmethod(_spelled("pow({}, {})")), staticmethod(_spelled("1 / {}"))

    def __getattr__(self, name: str) -> Callable[..., Term]:
        return _spelled(f"{name}({{}})")


def kernel_source(case: Case, order: int) -> str:
    """A block takes a cell, whose entry of `worst` gets an error's bits and then its input's."""
    formula = accuracy.formulas(case)[order](
        Source(), Term("x"), *accuracy.rounded_args(case, np.float32)
    )
    least_unit = 0 if case.record.exact else TINY / accuracy.ULP_BOUNDS[order]
    return f"""
__device__ double sign(double x) {{ return (x > 0) - (x < 0); }}
__device__ double minus_tanh(double x) {{
  const double z = x * x;
  return z < 1e-4 ? x * z * (1.0 / 3 - z * (2.0 / 15 - z * 17 / 315)) : x - tanh(x);
}}
__device__ double clipped(double x) {{ return fabs(x) > 0x1p128 ? copysign(0x1p128, x) : x; }}

extern "C" __global__ void find_worst(const float* inputs, const float* results,
                                      const double* floors, unsigned long long* worst) {{
  unsigned long long found = 0;
  const int start = blockIdx.x * {CELL};
  for (int at = start + threadIdx.x; at < start + {CELL}; at += blockDim.x) {{
    const double x = inputs[at], got = clipped(results[at]), exact = clipped({_text(formula)});
    const double size = fmin(fmax(fabs(exact), 0x1p-126), 0x1p127);
    const double ulp = __longlong_as_double(__double_as_longlong(size) >> 52 << 52) * 0x1p-23;
    const double if_tiny = fabs(exact) < 0x1p-126 ? {_text(least_unit)} : 0;
    const double unit = fmax(fmax(ulp, floors[blockIdx.x]), if_tiny);
    const float error = got != got && exact != exact ? 0 : fmin(fabs(got - exact) / unit, 1e30);
    const unsigned long long rank = __float_as_uint(error);
    const unsigned long long both = rank << 32 | __float_as_uint(inputs[at]);
    if (fabs(x) < 0x1p128 && both > found) found = both;
  }}
  atomicMax(worst + blockIdx.x, found);
}}"""


def floors(case: Case, order: int, bits: range) -> Array:
    """For each cell, the unit that an allowance gives to all of it."""
    starts = np.arange(bits.start, bits.stop, CELL).astype(np.uint32)
    ends = [(starts + np.uint32(offset)).view(np.float32) for offset in (0, CELL - 1)]
    return np.minimum(*(unit(case, order, x, np.full(x.shape, TINY)) for x in ends))


def product_of(case: Case) -> Product:
    activation = nl.ACTIVATIONS[case.record.name].with_params(**case.params)
    return lambda x: (
        activation(x),
        activation.backward(1.0, x=x),
        activation.double_backward(1.0, 1.0, x=x)[1],
    )


def sweep(cupy: Any, case: Case, product: Product, kernels: list[Any], bits: range) -> list[Worst]:
    least = [cupy.asarray(floors(case, order, bits)) for order in ORDERS]
    found = cupy.zeros((len(ORDERS), len(bits) // CELL), np.uint64)
    for start in range(0, len(bits), BATCH):
        count = min(BATCH, len(bits) - start)
        x = (cupy.arange(count, dtype=np.uint32) + np.uint32(bits.start + start)).view(np.float32)
        for order, got in enumerate(product(x)):
            cells = slice(start // CELL, None)
            kernels[order](
                (count // CELL,), (THREADS,), (x, got, least[order][cells], found[order, cells])
            )

    worst = [Worst() for _ in ORDERS]
    for order in ORDERS:
        x = cupy.asnumpy(found[order]).astype(np.uint32).view(np.float32)
        got = cupy.asnumpy(product(cupy.asarray(x))[order])
        worst[order].compare(case, order, x, got, evaluate(Wide, case, order, x))
    return worst


def main() -> int:
    import cupy

    parser = argparse.ArgumentParser(prog="python -m tools.sweep.on_gpu", description=__doc__)
    parser.add_argument("names", nargs="*", help="only these activations")
    names = parser.parse_args().names or [record.name for record in records.RECORDS]
    cases = [case for case in swept_cases() if case.record.name in names]

    def compiled(case: Case) -> list[Any]:
        kernels = [
            cupy.RawKernel(
                kernel_source(case, order), "find_worst", ("--std=c++17", "--fmad=false")
            )
            for order in ORDERS
        ]
        for kernel in kernels:
            kernel.compile()
        return kernels

    failed = False
    with ThreadPoolExecutor(8) as compilers, np.errstate(all="ignore"):
        for case, kernels in zip(cases, compilers.map(compiled, cases), strict=True):
            line = f"{case!s:28}"
            for order, worst in enumerate(
                sweep(cupy, case, product_of(case), kernels, range(1 << 32))
            ):
                over = worst.ulps > bound(case, order)
                line += f"  {worst.ulps:6.3f} at {worst.x:<15.9g}{' TOO LARGE' * over}"
                failed |= over
            print(line, flush=True)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
