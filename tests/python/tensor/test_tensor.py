"""The Tensor, and its arithmetic against NumPy's."""

import copy
import itertools
import operator
import pickle

import ml_dtypes
import nonlin as nl
import numpy as np
import pytest
from arrays import (
    assert_close,
    assert_same_bits,
    assert_same_on_any_threads,
    every_layout,
    every_type,
    normal,
    random_layout,
    random_shape,
)

OPERATORS = [operator.add, operator.sub, operator.mul, operator.truediv]


def test_it_shares_memory_where_it_can():
    array = normal((2, 3))
    tensor = nl.Tensor(array[:, ::-1])
    assert (tensor.shape, tensor.ndim, tensor.size, len(tensor)) == ((2, 3), 2, 6, 2)
    assert (tensor.dtype, tensor.device, tensor.requires_grad) == (np.float32, "cpu", False)
    for view in (tensor, tensor.T, tensor.detach(), nl.Tensor(tensor, dtype="f4", device="cpu")):
        assert np.shares_memory(np.asarray(view), array)
    assert np.shares_memory(nl.Tensor(array).reshape(-1).numpy(), array)
    assert not np.shares_memory(np.array(tensor), array)
    assert tensor.to("cpu") is tensor


@every_type
@every_layout
def test_a_round_trip(device, dtype, layout):
    array = layout(normal((3, 4, 5), dtype))
    tensor = nl.Tensor(array, device=device)
    assert tensor.device == {"cpu": "cpu", "cuda": "cuda:0"}[device]
    assert tensor.dtype == np.dtype(dtype)
    for back in (tensor.to("cpu"), pickle.loads(pickle.dumps(tensor)), copy.deepcopy(tensor)):
        assert_same_bits(back.numpy(), array)
    assert_same_bits(tensor.T.reshape(5, -1).numpy(), array.T.reshape(5, -1))


@pytest.mark.parametrize("data", [[[1, 2], [3, 4]], [True, False], 3, np.zeros((0, 2), np.uint8)])
def test_integers_stay_integers(device, data):
    tensor = nl.Tensor(data, device=device)
    np.testing.assert_array_equal(
        tensor.T.reshape(-1).numpy(), np.transpose(data).ravel(), strict=True
    )
    np.testing.assert_array_equal(
        nl.square(tensor).numpy(), np.square(data, dtype=float), strict=True
    )


def test_a_conversion_rounds_once(device):
    # Each is just past a tie that a float32 on the way would land on.
    for dtype, bits in ((np.float16, 11), (ml_dtypes.bfloat16, 8)):
        tensor = nl.Tensor([1 + 2.0**-bits + 2.0**-40, -1e300, np.nan], device=device)
        got = nl.Tensor(tensor, dtype=dtype).numpy().astype(float)
        np.testing.assert_array_equal(got, [1 + 2.0 ** (1 - bits), -np.inf, np.nan])
    assert nl.Tensor([1.9], dtype=np.int8, device=device).item() == 1


@pytest.mark.parametrize(
    ("shape", "asked", "options", "expected"),
    [
        ((2, 3, 4), (0, -1), {}, (2, 12)),
        ((2, 3, 4), ((-1, 0, 2),), {}, (4, 3, 2)),
        ((2, 3, 4), (np.array([24]),), {}, (24,)),
        ((1, 1), ((),), {}, ()),
        ((0, 3), (3, 0), {"allowzero": True}, (3, 0)),
        ((0, 3), (-1, 0), {}, (0, 3)),
    ],
)
def test_reshape(shape, asked, options, expected):
    assert nl.Tensor(np.zeros(shape)).reshape(*asked, **options).shape == expected


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda t: t.reshape(-1, -1), ValueError, "but one -1"),
        (lambda t: t.reshape(4, -1), ValueError, "one of 6 elements"),
        (lambda t: t.reshape(2, 3, 0), ValueError, "a dimension to keep"),
        (lambda t: t.reshape(0, -1, allowzero=True), ValueError, "no -1 beside"),
        (lambda t: t.reshape(2.0, 3), TypeError, "expected integers"),
        (lambda t: t.item(), ValueError, "expected one element"),
        (lambda t: t.to("gpu"), ValueError, "expected 'cpu', 'cuda'"),
        (lambda t: t.to("cuda:99"), nl.BackendError, "'cuda:99'"),
        (lambda t: t + np.ones(2), ValueError, "add: a has shape"),
        (lambda t: t * "2", TypeError, "multiply: b"),
        (lambda t: t @ t, ValueError, r"expected \(M, K\) and \(K, N\)"),
        (lambda t: t.sum(2), np.exceptions.AxisError, "axis 2"),
        (lambda t: t.assign(np.ones(2)), ValueError, "assign: value has shape"),
        (lambda t: operator.isub(t, 1), TypeError, "assign"),
        (lambda t: nl.Tensor([1j]), TypeError, "complex"),
        (lambda t: nl.Tensor(t, dtype=complex), TypeError, "complex"),
        (lambda t: nl.Tensor([1], requires_grad=True), TypeError, "expected a float"),
        (lambda t: nl.Tensor([1]).assign(0.5), TypeError, "expected int64"),
        (lambda t: nl.Tensor(np.int8([1])).assign(300), TypeError, "expected int8"),
        (lambda t: nl.Tensor(np.broadcast_to(1.0, ())).assign(2), ValueError, "read-only"),
    ],
)
def test_misuse(call, error, message):
    tensor = nl.Tensor(np.ones((2, 3)))
    with pytest.raises(error, match=message):
        call(tensor)
    assert (tensor.numpy() == 1).all()


@every_type
@pytest.mark.parametrize("combine", OPERATORS)
@pytest.mark.parametrize("shapes", [((70, 3), (70, 3)), ((5, 1), (3,)), ((), (4,)), ((0, 2), (2,))])
def test_operators_are_exact(device, dtype, combine, shapes):
    a, b = normal(shapes[0], dtype), normal(shapes[1], dtype, seed=1)
    left, right = nl.Tensor(a, device=device), nl.Tensor(b, device=device)
    assert_same_bits(combine(left, right).numpy(), combine(a, b))
    assert_same_bits(combine(0.1, right).numpy(), combine(np.array(0.1, dtype), b))
    assert_same_bits(combine(left, 3).numpy(), combine(a, np.array(3, dtype)))
    assert_same_bits((-left).numpy(), -a)


def test_numpy_arrays_join_in_on_the_cpu():
    tensor = nl.Tensor(np.float32([[1, 2]]))
    for result in (np.ones(2) + tensor, np.ones((1, 1)) @ tensor + 1, np.float64(1) + tensor):
        assert isinstance(result, nl.Tensor)
        assert_same_bits(result.numpy(), np.array([[2.0, 3.0]]))


@every_type
@pytest.mark.parametrize("seed", range(12))
def test_sum_and_mean(device, dtype, seed):
    rng = np.random.default_rng(seed)
    x = random_layout(rng, normal(random_shape(rng, rng.integers(1, 5)), dtype, seed))
    axes = tuple(int(axis) for axis in rng.permutation(x.ndim)[: rng.integers(x.ndim + 1)])
    tensor, wide = nl.Tensor(x, device=device), x.astype(np.float64)
    for name, axis, keepdims in (
        ("sum", axes, seed % 2),
        ("mean", axes, True),
        ("mean", None, False),
    ):
        scale = getattr(abs(wide), name)(axis).max()
        expected = getattr(wide, name)(axis, keepdims=bool(keepdims))
        assert_close(getattr(tensor, name)(axis, keepdims).numpy(), expected, dtype, 8, scale)


def test_long_and_empty_sums(device):
    tenths = nl.Tensor(np.full((1_000_003, 3), 0.1, np.float32), device=device)
    assert_close(tenths.mean(0).numpy(), [np.float32(0.1)] * 3, np.float32, 2)
    assert_close(tenths.mean().numpy(), np.float32(0.1), np.float32, 2)
    empty = nl.Tensor(np.zeros((2, 0)), device=device)
    np.testing.assert_array_equal(empty.sum(1).numpy(), [0, 0])
    assert np.isnan(empty.mean().item())
    assert empty.sum(0).shape == (0,)
    assert nl.Tensor([np.inf, 1], device=device).sum().item() == np.inf


@every_type
@pytest.mark.parametrize("sizes", [(1, 1, 1), (3, 0, 2), (0, 3, 2), (7, 5, 1), (150, 120, 270)])
def test_matmul(device, dtype, sizes):
    m, k, n = sizes
    rng = np.random.default_rng(m)
    a, b = normal((m, k), dtype), normal((k, n), dtype, seed=1)
    for _ in range(3):
        left, right = (nl.Tensor(random_layout(rng, array), device=device) for array in (a, b))
        assert_close((left @ right).numpy(), a.astype(float) @ b.astype(float), dtype)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_matmul_with_short_rows_or_one_long_sum(dtype):
    for m, k, n in [(1, 9001, 1), (3, 1301, 5), (15, 259, 15), (13, 700, 9), (70, 7, 9), (9, 8, 8)]:
        a, b = normal((m, k), dtype), normal((k, n), dtype, seed=1)
        for left, right in itertools.product((a, np.asfortranarray(a)), (b, np.asfortranarray(b))):
            got = (nl.Tensor(left) @ nl.Tensor(right)).numpy()
            assert_close(got, a.astype(float) @ b.astype(float), dtype)


def test_no_bit_of_a_thin_product_depends_on_the_threads():
    """The last thread gets a single column."""
    a, b = nl.Tensor(normal((1, 9001))), normal((9001, 65), seed=1)
    assert_same_on_any_threads(lambda: [a @ nl.Tensor(b), a @ nl.Tensor(np.asfortranarray(b))])


def test_no_bit_depends_on_the_threads():
    a, b = nl.Tensor(normal((700, 300))), nl.Tensor(normal((300, 500), seed=1))
    assert_same_on_any_threads(lambda: [a @ b, a.sum(), a.sum(0), a.mean(1), b.T @ a.T])


def test_assign(device):
    tensor = nl.Tensor(np.arange(9, dtype=np.float16).reshape(3, 3), device=device)
    view = tensor.reshape(-1)
    tensor.assign(tensor.T)
    np.testing.assert_array_equal(view.numpy(), [0, 3, 6, 1, 4, 7, 2, 5, 8])
    tensor.assign(nl.Tensor([0.1, 1, 2], device=device))
    assert_same_bits(tensor.numpy(), np.float16([[0.1, 1, 2]] * 3))
    assert (tensor.assign(2).numpy() == 2).all()
    assert nl.Tensor(np.int8([1])).assign(7).item() == 7


@every_type
@pytest.mark.parametrize("shape", [(300, 70), (33, 5, 2, 64), (2, 1000)], ids=str)
def test_assign_from_the_opposite_order_of_axes(shape, dtype):
    values = normal(shape, dtype)
    for source, order in [(values, "F"), (np.asfortranarray(values)[:, ::-1], "C")]:
        assert_same_bits(nl.Tensor(np.zeros(shape, dtype, order)).assign(source).numpy(), source)


def test_every_function_takes_and_returns_tensors(device):
    def results(x, w, labels, out):
        return [
            nl.elu(x, 2, out=out),
            nl.tanh.backward(2.0, y=x),
            *nl.mish.double_backward(x, 1, x=x),
            nl.softmax.backward(x, y=nl.softmax(x, 0)),
            nl.cross_entropy.backward(2, x, labels),
            *nl.cross_entropy.value_and_grad(x, labels, label_smoothing=0.1),
            nl.lrn.backward(1.0, nl.lrn(x, alpha=1), alpha=1),
            nl.bilinear(x, x, w, activation="relu6"),
            *nl.bilinear.backward(1.0, x, x, w, activation="tanh")[:3],
        ]

    arrays = normal((4, 5)), normal((3, 5, 5)) / 9, np.array([0, 4, 2, 1]), normal((4, 5))
    tensors = [nl.Tensor(array.copy(), device=device) for array in arrays]
    got = results(*tensors)
    assert got[0] is tensors[3]
    for tensor, expected in zip(got, results(*arrays), strict=True):
        assert tensor.device == tensors[0].device
        assert_close(tensor.numpy(), expected, np.float32)


def test_repr():
    assert (
        repr(nl.Tensor([1.5], requires_grad=True))
        == "Tensor([1.5], dtype=float64, requires_grad=True)"
    )
