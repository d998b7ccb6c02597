"""The accuracy contract: where to sample, what the right results are, and the error allowed."""

import ml_dtypes
import numpy as np
from arithmetic import Exact, Wide, mp, to_longdouble

BFLOAT16 = ml_dtypes.bfloat16
FLOAT_TYPES = (np.float32, np.float64, np.float16, BFLOAT16)
ULP_BOUNDS = (4, 8, 16)


def compute_type(dtype):
    return np.float64 if dtype == np.float64 else np.float32


def rounded_args(case, dtype):
    number = compute_type(dtype)
    return [arg if isinstance(arg, str) else float(number(arg)) for arg in case.args]


def formulas(case):
    return case.record.value, case.record.first, case.record.second


def exact(formula, x, args):
    """By mpmath, as long doubles. NaN at a pole or outside the domain."""
    args = [arg if isinstance(arg, str) else mp.mpf(arg) for arg in args]
    return np.array([to_longdouble(formula(Exact, mp.mpf(item), *args)) for item in x])


def wide(formula, x, args):
    with np.errstate(all="ignore"):
        return np.asarray(formula(Wide, x.astype(np.float64), *args), np.float64)


def reference(formula, x, args):
    return exact(formula, x.tolist(), args) if x.dtype == np.float64 else wide(formula, x, args)


def samples(case, dtype, count, seed=0):
    """Finite inputs: every one of a 16-bit type, or else about 7 * count."""
    with np.errstate(all="ignore"):
        if np.dtype(dtype).itemsize == 2:
            x = np.arange(1 << 16, dtype=np.uint16).view(dtype)
            return x[np.isfinite(x)]
        rng = np.random.default_rng(seed)
        info = np.finfo(dtype)
        underflow = -np.log(float(info.tiny))
        curve = [
            rng.uniform(-1.2, 1.2, count),
            rng.uniform(-6, 6, count),
            rng.uniform(-1.1, 1.1, count) * np.sqrt(2 * underflow),  # To the end of a normal tail,
            rng.uniform(-1.1, 1.1, count) * underflow,  # of an exponential one,
            rng.uniform(-3, 3, count // 4) * underflow,  # and of one with a huge factor.
            rng.choice([-1, 1], count) * 2 ** rng.uniform(-info.nmant - 4, 32, count),
        ]
        gain = case.record.gain(*case.args) or 1
        every_magnitude = np.frombuffer(rng.bytes(2 * count * info.bits // 8), dtype)
        subnormal = rng.uniform(-2, 2, count // 8) * info.tiny
        marks = np.array([0, info.max, -info.max, *case.record.marks(*case.args)], dtype)
        above, below = [marks], [marks]
        for _ in range(3):
            above.append(np.nextafter(above[-1], dtype(np.inf)))
            below.append(np.nextafter(below[-1], dtype(-np.inf)))
        parts = [np.concatenate(curve) / gain, every_magnitude, subnormal, *above, *below[1:]]
        x = np.concatenate([part.astype(dtype) for part in parts])
        return x[np.isfinite(x)]


def wider_type(dtype):
    """It has bits to spare. Long double is slow, so it is only for float64."""
    return np.longdouble if np.dtype(dtype).type is np.float64 else np.float64


def ulp(value, dtype):
    info, value = ml_dtypes.finfo(dtype), np.asarray(value)
    with np.errstate(all="ignore"):
        rounded = abs(value.astype(np.float64))
        # One step back where rounding went up, since that may have led into the next binade.
        below = (rounded.view(np.int64) - (rounded > abs(value))).view(np.float64)
        exponent = np.frexp(np.clip(below, float(info.tiny), float(info.max)))[1]
    return np.ldexp(1.0, exponent - 1 - info.nmant).astype(wider_type(dtype))


def allowed_error(case, order, x, expected):
    dtype, compute = x.dtype.type, compute_type(x.dtype.type)
    args = rounded_args(case, dtype)
    bound = ULP_BOUNDS[order] if dtype is compute else 1
    allowed = bound * ulp(expected, dtype)
    if case.record.exact:
        # A threshold may still need rounding to a 16-bit type.
        return allowed / 2 if dtype is not compute else 0 * allowed

    tiny = float(np.finfo(compute).tiny)
    allowed = np.where(abs(expected) < tiny, np.maximum(allowed, tiny), allowed)
    if np.any(near_zero := case.record.crosses_zero(order, x.astype(np.float64), *args)):
        size = 0.25 * (max(1, abs(case.record.gain(*args))) if order == 2 else 1)
        allowed = np.maximum(allowed, near_zero * ULP_BOUNDS[order] * ulp(size, compute))
    if order == 0 and case.record.name == "axpb":
        allowed = np.maximum(allowed, bound * ulp(args[2], dtype))
    return allowed


def share_of_allowed(case, order, x, got, expected):
    """Each element's error over the error allowed. More than 1 breaks the contract."""
    with np.errstate(all="ignore"):
        info = ml_dtypes.finfo(got.dtype)
        overflow = np.ldexp(wider_type(got.dtype)(1), info.maxexp)  # Stands for infinity.
        got = np.clip(got.astype(np.float64), -overflow, overflow)
        expected = np.clip(expected, -overflow, overflow)
        error = abs(got - expected)
        share = np.where(error == 0, 0, error / allowed_error(case, order, x, expected))
        if not np.isnan(share).any():
            return share
        # mpmath has no value at a pole. Those are among the special values.
        at_pole = np.isnan(expected) & (abs(got) == overflow) & np.isin(x, (-1, 0, 1))
        agree = (np.isnan(got) & np.isnan(expected)) | at_pole
        return np.where(agree, 0, np.where(np.isnan(share), np.inf, share))


def assert_accurate(case, order, x, got, expected):
    assert got.dtype == x.dtype
    share = share_of_allowed(case, order, x, got, expected)
    worst = share.argmax()
    assert share[worst] <= 1, (
        f"derivative {order} of {case} at {x[worst]!r} is {got[worst]!r}, not {expected[worst]!r}: "
        f"{share[worst]:.3g} times the error allowed"
    )
