"""rms_norm and layer_norm, against long double."""

import pickle

import nonlin as nl
import numpy as np
import pytest
from accuracy import BFLOAT16
from arrays import (
    all_bytes,
    assert_close,
    assert_same_bits,
    assert_same_on_any_threads,
    every_layout,
    every_type,
    normal,
)
from folding import shared
from rows import assert_within, every_shape, long, wide_types

both = pytest.mark.parametrize("norm", [nl.rms_norm, nl.layer_norm], ids=["rms", "layer"])
on_all_kernels = pytest.mark.usefixtures("kernels")


@shared
def standardized(norm, x, eps, axis):
    d = long(x)
    for _ in range(2 * (norm is nl.layer_norm)):
        d = d - d.mean(axis, keepdims=True)
    with np.errstate(all="ignore"):
        inverse = 1 / np.sqrt((d * d).mean(axis, keepdims=True) + eps)
        return d * inverse, inverse


def assert_standardizes(norm, x, eps, axis=1):
    z, _ = standardized(norm, x, long(np.asarray(eps, "f8" if x.itemsize == 8 else "f4"))[()], axis)
    size = np.maximum(abs(z), 1) if norm is nl.layer_norm else z
    assert_within(norm(x, eps=eps, axis=axis), z, 8, size)


def assert_right_gradients(norm, x, dy, eps=2.0**-17):
    dtype, along = x.dtype.type, (-1, *[1] * (x.ndim - 2))
    affine = [normal(x.shape[1], dtype, seed) for seed in range(2, 4 - (norm is nl.rms_norm))]
    z, inverse = standardized(norm, x, eps, 1)
    weight, *bias = (long(each).reshape(along) for each in affine)
    assert_close(norm(x, *affine, eps=eps, axis=1), z * weight + sum(bias), dtype)

    g, others = long(dy) * weight, (0, *range(2, x.ndim))
    dx = g - z * (g * z).mean(1, keepdims=True) - len(bias) * g.mean(1, keepdims=True)
    found = norm.backward(dy, x, *affine, eps=eps, axis=1)
    assert_within(found.x, dx * inverse, 32, abs(g).max(1, keepdims=True) * inverse + 0 * dx)
    for got, terms in zip(found[1:], (long(dy) * z, long(dy)), strict=False):
        assert_close(got, terms.sum(others), dtype, 8, float(abs(long(dy)).sum(others).max()))


def hard_rows(shape, dtype):
    """Neighbouring rows need different frames."""
    info, rng = np.finfo(dtype), np.random.default_rng(shape)
    each_row = (shape[0], 1, *shape[2:])
    offset = rng.choice([0, 0, 1, 3, -1e3, 1e6, 1 / info.eps], each_row)
    x = (rng.normal(size=shape) + offset) / (abs(offset) + 6)
    exponents = [0, 0, info.maxexp - 1, info.maxexp // 2, info.minexp // 2, info.minexp - 5]
    return np.ldexp(x, rng.choice(exponents, each_row)).astype(dtype)


@both
@every_shape
@wide_types
@on_all_kernels
def test_every_kind_of_tile(norm, shape, dtype):
    x = hard_rows(shape, dtype)
    for eps in (0, 1e-5):
        assert_standardizes(norm, x, eps)
    assert_right_gradients(norm, x, normal(shape, dtype, 1))


@both
@on_all_kernels
@pytest.mark.parametrize("length", [8, 64, 96, 256])
def test_rows_whose_roundings_all_go_one_way(norm, length):
    """They have two values, and a mean on either side of where the sums are taken again."""
    rng, places = np.random.default_rng(length), np.arange(length)
    patterns = [
        (-1.0) ** places,
        np.where(places == 3, (length - 1) ** 0.5, -((length - 1) ** -0.5)),
    ]
    x = rng.uniform(0.5, 2, (1000, 1, 1)) * (rng.uniform(0.6, 1.25, (1000, 1, 1)) + patterns)
    for order in "CF":
        assert_standardizes(norm, np.array(x.reshape(-1, length), np.float32, order=order), 0)


@both
@every_type
@every_layout
def test_types_and_layouts(norm, dtype, layout):
    x, dy = (layout(normal((9, 70, 5), dtype, seed)) for seed in range(2))
    assert_standardizes(norm, x, 1e-5)
    assert_right_gradients(norm, x, dy)


@on_all_kernels
def test_hard_cases():
    def check(got, expected):
        np.testing.assert_allclose(
            np.float64(got), expected, rtol=5e-7 if got.itemsize == 4 else 1e-3
        )

    check(nl.layer_norm(np.float32([1e6, 1e6 + 1, 1e6 + 3])), [-1.0690415, -0.26726038, 1.3363019])
    check(nl.rms_norm(np.float32([3e25, 4e25])), [0.84852814, 1.1313708])
    check(nl.rms_norm(np.float16([300, 400])), [0.84852814, 1.1313708])
    check(nl.rms_norm(np.float32([1e30, 1e-7])), [1.4142136, 1.4142136e-37])
    x = np.float32([1e30, -1e30, 3e30, -3e30])
    check(nl.layer_norm(x), [0.4472136, -0.4472136, 1.3416408, -1.3416408])
    x, one = np.tile([-1, 1], (4096, 1)).astype(BFLOAT16), np.ones(2, BFLOAT16)
    check(nl.layer_norm.backward(1, x, one).weight, [-4096, 4096])


@wide_types
@pytest.mark.parametrize("length", [3, 49, 256, 8191])
@on_all_kernels
def test_rows_that_are_constant_or_nearly(dtype, length):
    info = np.finfo(dtype)
    values = np.array([0, 1234, 0.1, -1e-30, 1e30, info.max, -info.tiny / 3], dtype)
    x = np.repeat(values[:, None], length, 1)
    assert not nl.layer_norm(x).any()
    assert np.isnan(nl.layer_norm(x, eps=0)).all()
    assert np.isnan(nl.rms_norm(x[0], eps=0)).all()
    dy = normal(length, dtype)
    expected = np.broadcast_to(2 * (long(dy) - long(dy).mean()), x.shape)
    assert_close(nl.layer_norm.backward(dy, x, eps=0.25).x, expected, dtype)
    x[1:, 1] = np.nextafter(values[1:], dtype(0))
    assert_standardizes(nl.layer_norm, x[1:], 0)


@both
@on_all_kernels
def test_a_row_keeps_to_itself(norm):
    x = hard_rows((50, 40), np.float32)
    x[7, 3], x[9, 0] = np.nan, np.inf
    y, dx = norm(x), norm.backward(x[0], x).x
    assert np.isnan(y).any(1).nonzero()[0].tolist() == [7, 9]
    for row in {*range(50)} - {7, 9}:
        assert_same_bits(norm(x[row]), y[row])
        np.testing.assert_array_equal(norm.backward(x[0], x[row]).x, dx[row])


@pytest.mark.parametrize("shape", [(3000, 64), (130, 3000), (3, 70_001), (9, 50, 700)], ids=str)
def test_threads_change_no_bit(shape):
    x, dy, weight = normal(shape) + 3, normal(shape, seed=1), normal(shape[1])
    assert_same_on_any_threads(lambda: nl.layer_norm.backward(dy, x, weight, weight, axis=1))


@on_all_kernels
def test_several_axes_take_a_weight_in_their_own_order():
    x, weight = normal((3, 4, 5), np.float64), normal((3, 5), np.float64, 1)
    z, _ = standardized(nl.layer_norm, x, 1e-5, (0, 2))
    for array in (x, np.asfortranarray(x)):
        assert_close(nl.layer_norm(array, weight, axis=(2, 0)), z * weight[:, None], np.float64)
        found = nl.layer_norm.backward(x, array, weight, axis=(2, 0))
        assert_close(found.weight, (z * x).sum(1), np.float64)


@on_all_kernels
def test_each_result_has_its_arguments_type():
    x, weight, bias = normal((3, 4), np.float16), normal(4, np.float64), [1, 2, 3, 4]
    assert nl.layer_norm(x, weight, bias).dtype == np.float16
    assert [g.dtype for g in nl.layer_norm.backward(1, x, weight, np.float32(bias))] == [
        "f2",
        "f8",
        "f4",
    ]
    assert_same_bits(nl.rms_norm([1, 2]), nl.rms_norm([1.0, 2.0]))


@on_all_kernels
def test_empty_and_0d():
    assert nl.layer_norm(np.ones((2, 0))).shape == (2, 0)
    assert nl.rms_norm.backward(1, np.ones((0, 2)), [1, 1]).weight.tolist() == [0, 0]
    assert nl.rms_norm(-3.0, eps=0) == -1


@pytest.mark.parametrize("shape", [(40, 100), (3, 40, 100)], ids=str)
def test_need_and_out(shape, device):
    def tensors():
        shapes = shape, shape, shape[1], shape[1]
        return [nl.Tensor(normal(s, seed=i), device=device) for i, s in enumerate(shapes)]

    expected = nl.layer_norm.backward(*tensors(), axis=1)
    for name in expected._fields:
        found = nl.layer_norm.backward(*tensors(), axis=1, need=name)
        assert [g is None for g in found] == [field != name for field in found._fields]
        assert_same_bits(getattr(found, name).numpy(), getattr(expected, name).numpy())
    for place in range(2):
        given = tensors()
        out = {"x": given[place], "weight": given[2], "bias": given[3]}
        found = nl.layer_norm.backward(*given, axis=1, out=out)
        for got, name, wanted in zip(found, out, expected, strict=True):
            assert got is out[name]
            assert_same_bits(got.numpy(), wanted.numpy())


def test_out_may_hold_the_weight():
    x = normal((4, 6))
    expected = nl.layer_norm(x, x[0], x[1])
    assert_same_bits(nl.layer_norm(x, x[0], x[1], out=x), expected)


def test_no_temporary_of_the_inputs_size():
    x, weight = normal((4096, 1024)), normal(1024)
    out = {"x": np.empty_like(x)}
    assert all_bytes(lambda: nl.layer_norm.backward(x, x, weight, weight, out=out)) < x.nbytes / 8


def test_gradients_are_pickled_by_a_lasting_name():
    found = nl.rms_norm.backward(1.0, 2.0, 3.0)
    assert b"_ops" not in pickle.dumps(found)
    assert pickle.loads(pickle.dumps(found)) == found


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"weight": np.ones(2)}, ValueError, r"weight has shape \(2,\); expected \(3,\)"),
        ({"bias": np.ones((1, 3))}, ValueError, "bias has shape"),
        ({"eps": -1}, ValueError, "eps is -1"),
        ({"eps": np.nan}, ValueError, "eps is nan"),
        ({"axis": 2}, np.exceptions.AxisError, "axis 2"),
        ({"epsilon": 1}, TypeError, "nonlin calls it eps"),
        ({"need": ["z"]}, ValueError, "a name in need"),
        ({"dy": np.ones(2)}, ValueError, "dy has shape"),
        ({"need": "bias"}, ValueError, "out has the key 'x'"),
    ],
)
def test_errors_overwrite_nothing(options, error, message):
    x = np.ones((2, 3))
    with pytest.raises(error, match=message):
        nl.layer_norm.backward(**{"dy": 1, "x": x, "out": {"x": x}} | options)
    assert (x == 1).all()


def test_outputs_may_not_overlap():
    x, shared = np.ones((2, 3)), np.ones(3)
    with pytest.raises(ValueError, match=r"out\['bias'\] overlaps out\['weight'\]"):
        nl.layer_norm.backward(1, x, x[0], x[0], out={"weight": shared, "bias": shared})
