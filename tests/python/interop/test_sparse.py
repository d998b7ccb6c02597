"""SelectedRows and scipy.sparse: the dense array's results, at the cost of the stored values."""

import pickle

import nonlin as nl
import numpy as np
import pytest
import scipy.sparse as sp
from arrays import activation_of, assert_same_bits, every_case, every_type, normal, peak_bytes

FORMATS = ("coo", "csr", "csc", "bsr", "dia", "lil", "dok")
CLASSES = [getattr(sp, f"{name}_{kind}") for name in FORMATS for kind in ("array", "matrix")]
TALL = 2**62


def selected(rows, seed=0, height=8, dtype=np.float32):
    return nl.SelectedRows(rows, normal((len(rows), 3), dtype, seed), height)


def scattered(cls, seed, shape=(6, 8)):
    dense = normal(shape, seed=seed) * (np.random.default_rng(seed).random(shape) < 0.3)
    return cls(dense, blocksize=(2, 2)) if "bsr" in cls.__name__ else cls(dense)


def dense(array):
    return array.to_dense() if isinstance(array, nl.SelectedRows) else array.toarray()


def test_the_object():
    values = np.array([[1], [2], [4]], np.int8) * 30
    x = nl.SelectedRows([3, 0, 3], values, 5)
    assert (x.shape, x.height, x.dtype, x.rows.tolist()) == ((5, 1), 5, np.int8, [3, 0, 3])
    assert np.shares_memory(x.values, values)
    assert (x.merged().rows.tolist(), x.merged().values.tolist()) == ([0, 3], [[60], [150]])
    assert x.to_dense().tolist() == [[60], [0], [0], [150], [0]]
    assert b"_selected_rows" not in pickle.dumps(x)
    assert_same_bits(pickle.loads(pickle.dumps(x)).to_dense(), x.to_dense())
    with pytest.raises(TypeError, match="to_dense"):
        np.asarray(x)


@pytest.mark.parametrize(
    ("rows", "values", "height", "error", "message"),
    [
        ([0, 4], [1, 2], 4, ValueError, r"rows\[1\] is 4; expected .* the height, 4"),
        ([-1], [1], 4, ValueError, r"rows\[0\] is -1"),
        (np.array([2**63], np.uint64), [1], 4, ValueError, rf"rows\[0\] is {2**63}"),
        ([0.0], [1], 4, TypeError, "rows has dtype float64"),
        ([True], [1], 4, TypeError, "rows has dtype bool"),
        ([[0]], [1], 4, ValueError, r"rows has shape \(1, 1\)"),
        ([0], [1, 2], 4, ValueError, r"values has shape \(2,\)"),
        ([0], 1, 4, ValueError, r"values has shape \(\)"),
        ([0], [1j], 4, TypeError, "values .*complex128"),
        ([], [], -1, ValueError, "height is -1"),
        ([], [], 4.0, TypeError, "height is 4.0"),
    ],
)
def test_bad_parts_are_refused(rows, values, height, error, message):
    with pytest.raises(error, match=f"SelectedRows: {message}"):
        nl.SelectedRows(rows, values, height)


def test_the_rows_cannot_go_out_of_range_later():
    rows = np.array([1])
    x = nl.SelectedRows(rows, [1.0], 2)
    rows[0] = 7
    with pytest.raises(ValueError, match="read-only"):
        x.rows[0] = 7
    assert x.to_dense().tolist() == [0, 1]


def test_repeats_are_summed_first_and_the_input_is_kept():
    assert nl.square(nl.SelectedRows([0, 0], [[1], [2]], 1)).to_dense() == 9
    data, zeros = np.array([1.0, 2.0]), np.zeros(2, np.int32)
    for x in (
        sp.coo_array((data, (zeros, zeros))),
        sp.csr_array((data, zeros, [0, 2])),
        sp.csc_matrix((data, zeros, [0, 2])),
        sp.bsr_array((data.reshape(2, 1, 1), zeros, [0, 2])),
    ):
        assert nl.square(x).toarray() == 9
        assert nl.square.backward(x, x=x).toarray() == 18
        assert x.data.ravel().tolist() == [1, 2]


def test_any_number_of_repeats_adds_up():
    rng = np.random.default_rng(0)
    rows = rng.permutation(np.repeat(np.arange(40), np.arange(40)))
    values, expected = rng.integers(100, size=(len(rows), 2)).astype(float), np.zeros((40, 2))
    x = nl.SelectedRows(rows, values, 40)
    merged = x.to_dense()
    np.add.at(expected, rows, values)
    assert_same_bits(merged, expected)


@every_type
def test_repeats_are_rounded_once(dtype):
    x = nl.SelectedRows([0] * 4096, np.ones((4096, 2), dtype), 1)
    assert_same_bits(nl.relu(x).values, np.full((1, 2), 4096, dtype))


@every_case
def test_an_activation_takes_them_exactly_if_it_keeps_zero(case):
    f = activation_of(case).with_params(**case.params)
    for x in (selected([5, 1, 5, 2]), scattered(sp.csr_array, 0)):
        if f(np.float32(0)) == 0:
            np.testing.assert_array_equal(dense(f(x)), f(dense(x)), strict=True)
        else:
            with pytest.raises(ValueError, match=rf"{f.__name__}: x is a .* but f\(0\) is"):
                f(x)


def check_all_passes(x, dy, ddx, stored):
    """`stored` gives an array's stored places as a dense mask."""
    before = [dense(array) for array in (x, dy, ddx)]
    got = nl.gelu(x), nl.gelu.backward(dy, x=x), *nl.gelu.double_backward(ddx, dy, x=x)
    expected = (
        nl.gelu(before[0]),
        nl.gelu.backward(before[1], x=before[0]),
        *nl.gelu.double_backward(before[2], before[1], x=before[0]),
    )
    for result, wanted, like in zip(got, expected, (x, dy, ddx, ddx), strict=True):
        assert type(result) is type(like)
        np.testing.assert_array_equal(dense(result), wanted, strict=True)
        assert stored(result) == stored(like)
    for array, kept in zip((x, dy, ddx), before, strict=True):
        assert_same_bits(dense(array), kept)


@pytest.mark.parametrize("rows", [[5, 1, 5, 2], [7, 0, 2, 7], [1, 2, 5], []])
def test_all_passes_on_selected_rows(rows):
    x, dy, ddx = selected([5, 1, 5, 2]), selected(rows, 1), selected([6, 2, 2, 7, 1], 2)
    check_all_passes(x, dy, ddx, lambda array: set(array.rows))
    check_all_passes(dy, x, ddx, lambda array: set(array.rows))


@pytest.mark.parametrize("cls", CLASSES, ids=lambda cls: cls.__name__)
def test_all_passes_on_every_format(cls):
    x, dy, ddx = (scattered(cls, seed) for seed in range(3))
    check_all_passes(x, dy, ddx, lambda array: array.nnz)
    check_all_passes(x, scattered(sp.csc_array, 1), cls((6, 8), dtype=x.dtype), lambda a: a.nnz)


@pytest.mark.parametrize(
    ("cls", "shape"), [(sp.csr_array, 40), (sp.dok_array, 40), (sp.coo_array, (3, 4, 5))]
)
def test_other_ranks(cls, shape):
    check_all_passes(*(scattered(cls, seed, shape) for seed in range(3)), lambda array: array.nnz)


def test_backward_from_y_or_nothing_and_integers():
    dy, x = sp.csr_array([[1, 2, 0]]), sp.csr_array([[0, -3, 4]])
    assert nl.relu(x).dtype == np.float64
    assert nl.tanh.backward(dy, y=nl.tanh(x)).toarray() == pytest.approx(
        nl.tanh.backward(dy.toarray(), x=x.toarray())
    )
    assert nl.axpb.backward(dy, a=3).toarray().tolist() == [[3, 6, 0]]
    assert nl.sigmoid.backward(dy, x=x)[0, 0] == 0.25


def test_a_result_shares_no_indices_with_the_input():
    x = sp.csr_array([[-1.0, 2.0], [3.0, 0.0]])
    nl.relu(x).eliminate_zeros()
    assert x.toarray().tolist() == [[-1, 2], [3, 0]]


def tall_scipy(rows, columns=2):
    return sp.coo_array((np.ones(2), (rows, [1, columns - 1])), shape=(TALL, columns))


@pytest.mark.parametrize(
    "make",
    [
        lambda rows: nl.SelectedRows(rows, np.ones((2, 1)), TALL),
        lambda rows: tall_scipy(rows, TALL),
        lambda rows: tall_scipy(rows).tocsc(),
        lambda rows: tall_scipy(rows).todok(),
        lambda rows: sp.dia_array((np.ones((2, 1)), np.negative(rows)), shape=(TALL, 1)),
    ],
    ids=["rows", "coo", "csc", "dok", "dia"],
)
def test_the_height_costs_nothing(make):
    x, dy = make([3, TALL - 1]), make([4, TALL - 1])
    dx = nl.square.backward(dy, x=x)
    if isinstance(dx, sp.dok_array):
        dx = dx.tocoo()
    values = dx.values if isinstance(dx, nl.SelectedRows) else dx.data
    assert (dx.shape, values.sum()) == (x.shape, 2)
    assert peak_bytes(lambda: (nl.square(x), nl.square.double_backward(dy, dy, x=x))) < 100_000


@pytest.mark.parametrize("x", [selected([1], height=3), sp.eye_array(3)], ids=["rows", "scipy"])
def test_refusals(x):
    plain, other = np.ones((3, 3)), sp.eye_array(3) if x.dtype == np.float32 else selected([1])
    for call in (
        lambda: nl.softmax(x),
        lambda: nl.lrn.backward(plain, x),
        lambda: nl.cross_entropy(plain, x),
        lambda: nl.bilinear(x, x, np.ones((1, 3, 3))),
        lambda: nl.Tensor(plain) * x,
    ):
        with pytest.raises(TypeError, match="which only activations take; expected a dense"):
            call()
    for dy in (1.0, plain, other):
        with pytest.raises(TypeError, match="expected every array to be a"):
            nl.relu.backward(dy, x=x)
    for given, out in ((x, plain), (x, x), (plain, x)):
        with pytest.raises(TypeError, match="relu: got out"):
            nl.relu(given, out=out)
    assert (plain == 1).all()
    with pytest.raises(TypeError, match="got only y"):
        nl.gelu.backward(x, y=x)


def test_shapes_and_types_are_checked():
    with pytest.raises(ValueError, match=r"x has shape \(9, 3\); expected that of dy, \(8, 3\)"):
        nl.relu.backward(selected([1]), x=selected([1], height=9))
    with pytest.raises(TypeError, match=r"relu: x .*complex128"):
        nl.relu(sp.eye_array(2, dtype=complex))
