"""NumPy's functions read a Tensor, but never cut it off the tape in silence."""

import io
import operator
from collections import deque

import nonlin as nl
import numpy as np
import pytest
from accuracy import BFLOAT16

VALUES, PLAIN = np.array([[0.25, 0.5], [0.75, 0.125]]), np.array([[1.0, 2.0], [3.0, 4.0]])
REFUSED = r"requires a gradient.*detach\(\)"


def cases(*expressions):
    return pytest.mark.parametrize("expression", expressions)


def run(expression, w, a=PLAIN):
    return eval(expression, {"np": np, "nl": nl, "deque": deque, "w": w, "a": a})


@pytest.fixture
def w():
    return nl.Tensor(VALUES.copy(), requires_grad=True)


@cases(
    "np.exp(w)", "np.maximum(a, w)", "np.multiply(w, 2)", "np.modf(w)", "a ** w", "a // w",
    "np.add.reduce(w, None)", "np.multiply.outer(a, w)", "np.add(a, w, dtype='f4')",
    "np.take(w, [1, 1], 0)", "np.sum(w)", "np.mean(a=w, axis=0)", "np.dot(a, w)", "np.transpose(w)",
    "np.where(a > 2, w, 0)", "np.clip(a, w, 2)", "np.einsum('ij,jk', a, w)", "np.split(w, 2)",
    "np.linalg.norm(w)", "np.linalg.svd(w)", "np.fft.fft(w)", "np.full_like(a, w)",
    "np.average(a, weights=w)", "np.stack([a, w])", "np.concatenate(deque([a, w]))",
    "np.block([[a], [w]])", "np.hstack((nl.Tensor(a), w))", "np.fmin(nl.Tensor(a), w)",
    "nl.relu([w, w])", "nl.Tensor(a) * [[w]]",
)  # fmt: skip
def test_floats_are_computed_only_off_the_tape(expression, w):
    for on_the_tape in (w, w * 1):
        with pytest.raises(TypeError, match=REFUSED):
            run(expression, on_the_tape)
    found = [run(expression, w.detach())]
    with nl.no_grad():
        found.append(run(expression, w))
    expected = run(expression, VALUES)
    for got in found:
        np.testing.assert_equal(
            np.asarray(got) if isinstance(got, nl.Tensor) else got,
            np.asarray(expected) if isinstance(expected, nl.Tensor) else expected,
        )


@pytest.mark.parametrize("dtype", [np.float16, BFLOAT16, np.float32], ids=lambda t: t.__name__)
def test_every_ufunc(dtype):
    values, ufuncs = VALUES.astype(dtype), {f for f in vars(np).values() if type(f) is np.ufunc}
    refused = 0
    for ufunc in ufuncs - {np.invert, np.ldexp, np.isnat}:
        if not any(types.startswith("d" * ufunc.nin) for types in ufunc.types):
            continue
        tensors = [nl.Tensor(values, requires_grad=True)] * ufunc.nin
        with np.errstate(all="ignore"):
            expected = ufunc(*[values] * ufunc.nin)
            if np.asarray(expected).dtype == bool:
                np.testing.assert_array_equal(ufunc(*tensors), expected, strict=True)
            else:
                with pytest.raises(TypeError, match=rf"{ufunc.__name__}: .*{REFUSED}"):
                    ufunc(*tensors)
                refused += 1
    assert refused > 50


@cases(
    "np.asarray(w)", "np.array([w, w])", "np.isfinite(w)", "a > w", "np.argmax(w)", "np.nonzero(w)",
    "np.argsort(w, 0)", "np.allclose(w, a)", "np.array_equal(w, w)", "np.any(w)", "np.shape(w)",
    "np.zeros_like(w)", "np.full_like(w, 2)", "np.result_type(w, 1)", "np.array2string(w)",
    "np.shares_memory(w, a)", "np.greater(w, 0.3, out=np.empty((2, 2), bool))",
    "nl.Tensor([w, w]).numpy()", "np.testing.assert_allclose(w, w)",
)  # fmt: skip
def test_reading(expression, w):
    np.testing.assert_equal(run(expression, w), run(expression, VALUES))


def test_saving(w):
    np.savez(file := io.BytesIO(), w, named=w)
    file.seek(0)
    np.testing.assert_equal(dict(np.load(file)), {"arr_0": VALUES, "named": VALUES})


@pytest.mark.parametrize("name", ["add", "sub", "mul", "truediv", "matmul"])
def test_an_array_on_the_left_of_an_operator_stays_on_the_tape(name, w):
    combine = getattr(operator, name)
    lefts = [PLAIN, PLAIN.view(np.recarray)] + [np.float64(3), np.array(3.0)] * (name != "matmul")
    for left in lefts:
        found, expected = (nl.grad(combine(a, w).sum(), [w])[0] for a in (left, nl.Tensor(left)))
        np.testing.assert_array_equal(found, expected)


@cases(
    "np.exp(w, out=a)", "np.exp(w, a)", "a.__iadd__(w)", "np.add.at(a, [0, 1], w)",
    "np.copyto(a, w)", "np.copyto(dst=a, src=w)", "np.putmask(a, a > 0, w)",
    "np.take(w, [1, 0], 0, out=a)",
)  # fmt: skip
def test_a_refused_call_writes_nothing(expression, w):
    a, expected = PLAIN.copy(), PLAIN.copy()
    with pytest.raises(TypeError, match=REFUSED):
        run(expression, w, a)
    np.testing.assert_array_equal(a, PLAIN)
    run(expression, w.detach(), a), run(expression, VALUES, expected)
    np.testing.assert_array_equal(a, expected)


@cases("np.exp(a, out=w)", "np.copyto(w, a)", "np.add.at(w, 0, 1)", "np.cumsum(a, 0, None, w)")
def test_numpy_does_not_write_to_a_tensor(expression, w):
    with pytest.raises((TypeError, ValueError), match=r"assign|read-only"):
        run(expression, w.detach())
    np.testing.assert_array_equal(w, VALUES)


def test_under_capture(w):
    for expression in ("np.exp(w)", "np.take(w, 0)", "np.stack([w])", "np.isfinite(w)"):
        with pytest.raises(RuntimeError, match="cannot be read on the host"):
            nl.capture(lambda expression=expression: run(expression, w))()
    step = nl.capture(lambda: nl.grad((PLAIN * w).sum() / np.size(w), [w])[0])
    np.testing.assert_array_equal(step(), PLAIN / 4)


def test_a_shape_is_known_on_any_device(device):
    tensor = nl.Tensor(VALUES, device=device, requires_grad=True)
    assert (np.shape(tensor), np.ndim(tensor), np.result_type(tensor)) == ((2, 2), 2, float)
    assert (np.float64(2) * tensor).requires_grad


def test_beside_pandas_and_xarray(w):
    pd, xr = pytest.importorskip("pandas"), pytest.importorskip("xarray")
    for product in (pd.DataFrame(PLAIN) * w, (xr.DataArray(PLAIN) * w).data):
        np.testing.assert_array_equal(nl.grad(product.sum(), [w])[0], PLAIN)
    assert xr.DataArray(w.detach())[0, 1] == 0.5
    assert pd.DataFrame(np.asarray(w)).iloc[0, 1] == 0.5


def test_a_masked_array_leaves_an_operator_to_the_tensor(w):
    with pytest.raises(TypeError, match="multiply: a is a masked array"):
        np.ma.masked_less(PLAIN, 2) * w


def test_as_the_values_of_sparse_rows(w):
    with pytest.raises(TypeError, match=REFUSED):
        nl.SelectedRows([0, 1], w, 5)
