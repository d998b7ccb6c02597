"""The ULP bounds, for every activation, type, pass and instruction set."""

import functools

import gpu
import nonlin as nl
import numpy as np
import pytest
from accuracy import assert_accurate, formulas, reference, rounded_args, samples
from arithmetic import Exact, mp
from arrays import activation_of, derivative, every_case, every_type
from folding import shared
from nonlin import _core
from records import CASES, RECORDS

from_y_cases = pytest.mark.parametrize("case", [c for c in CASES if c.record.from_y], ids=str)
#: As the outermost decorator it changes first, and so neighbouring cases share their references.
every_way = pytest.mark.parametrize("ways", ["here", "neon", gpu.CUDA], indirect=True)
shared_reference = shared(reference)


@pytest.fixture
def ways(request):
    """Each way to evaluate a derivative: on this CPU's instruction sets, emulated NEON or a GPU."""

    def on(isa, *args, **saved):
        _core.select_isa(isa)
        return derivative(*args, **saved)

    if request.param == "here":
        yield [functools.partial(on, isa) for isa in nl.info()["isas"]]
    elif request.param == "neon":
        yield [request.getfixturevalue("neon").derivative]
    else:
        with gpu.numpy_calls_on("cuda"):
            yield [derivative]


def inputs(case, dtype):
    # mpmath is the reference for float64, and is some thousand times slower than NumPy.
    return samples(case, dtype, 100 if dtype == np.float64 else 5000)


@every_way
@pytest.mark.parametrize("case", CASES, ids=str)
@every_type
def test_value_and_derivatives_from_x(case, dtype, ways):
    x, args = inputs(case, dtype), rounded_args(case, dtype)
    expected = [shared_reference(formula, x, args) for formula in formulas(case)]
    for evaluate in ways:
        for order in range(3):
            got = evaluate(activation_of(case), order, case.params, x=x)
            assert_accurate(case, order, x, got, expected[order])
            if order == 0:
                with np.errstate(over="ignore"):
                    low, high = np.array(case.record.range(*args)).astype(dtype)
                numbers = got[~np.isnan(got)]
                assert ((low <= numbers) & (numbers <= high)).all()


@every_way
@from_y_cases
@every_type
def test_derivatives_from_y(case, dtype, ways):
    activation, args = activation_of(case), rounded_args(case, dtype)
    for evaluate in ways:
        y = evaluate(activation, 0, case.params, x=inputs(case, dtype))
        y = y[np.isfinite(y.astype(np.float64))]
        # A clamp's ends are the forward's own results there. An infinite threshold has none.
        ends = evaluate(activation, 0, case.params, x=np.array([-np.inf, np.inf], dtype))
        flat = np.isin(y, ends) & (case.record.flat_at is not None)
        for order, formula in enumerate(case.record.from_y, 1):
            if case.record.name == "soft_relu" and args[0] == np.inf:
                flat[:] = False
            expected = np.where(flat, 0, shared_reference(formula, y, args))
            assert_accurate(case, order, y, evaluate(activation, order, case.params, y=y), expected)


def test_every_activation_has_one_record():
    assert sorted(record.name for record in RECORDS) == sorted(nl.ACTIVATIONS)


@every_case
def test_the_records_derivatives_are_those_of_their_values(case):
    args = [arg if isinstance(arg, str) else mp.mpf(arg) for arg in case.args]
    unit = 1 / mp.mpf(case.record.gain(*case.args) or 1)
    value, first, second = (lambda x, f=f: f(Exact, x, *args) for f in formulas(case))
    for x in (unit * mp.mpf(point) for point in ("-2.31", "-0.43", "0.27", "0.91", "4.2")):
        if not mp.isfinite(value(x)):
            continue
        for function, slope in ((value, first), (first, second)):
            numeric = mp.diff(function, x, h=unit * mp.mpf(2) ** -60)
            assert abs(numeric - slope(x)) <= 1e-20 * (abs(numeric) + abs(function(x) / unit))
        if case.record.from_y and first(x) != 0:
            slope, curvature = (f(Exact, value(x), *args) for f in case.record.from_y)
            assert mp.almosteq(slope, first(x), 1e-20)
            assert mp.almosteq(curvature * slope, second(x), 1e-20)


@pytest.mark.parametrize("lowest", [2.0**-104, 2.0**-77, 1.0, 2.0**126])
def test_float32_square_roots_are_correctly_rounded(lowest):
    """Two binades hold every case of rounding. Through float64, rounding twice does no harm."""
    x = (np.float32(lowest).view(np.uint32) + np.arange(1 << 24, dtype=np.uint32)).view(np.float32)
    assert np.array_equal(nl.sqrt(x), np.sqrt(x, dtype=np.float64).astype(np.float32))
