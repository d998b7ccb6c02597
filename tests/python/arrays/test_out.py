"""`out=`: overlap, and what is refused."""

import nonlin as nl
import numpy as np
import pytest
from arrays import assert_same_bits, normal
from numpy.lib.stride_tricks import as_strided

OVERLAPS = {
    "ahead": lambda a: (a[:-1], a[1:]),
    "behind": lambda a: (a[100:], a[:-100]),
    "reversed": lambda a: (a, a[::-1]),
    "transposed": lambda a: (a.reshape(300, 300), a.reshape(300, 300).T),
    "spreading": lambda a: (a[:45_000], a[::2]),
    "interleaved": lambda a: (a[::2], a[1::2]),
    "other byte order": lambda a: (a, a.view(a.dtype.newbyteorder())),
}


@pytest.mark.parametrize("views", OVERLAPS.values(), ids=OVERLAPS)
def test_overlap_changes_nothing(views):
    x, out = views(normal(90_000))
    expected = nl.gelu(x.copy())
    assert nl.gelu(x, out=out) is out
    assert_same_bits(out, expected)

    dy, out = views(normal(90_000))
    expected = nl.gelu.backward(dy.copy(), x=np.ones_like(dy))
    assert_same_bits(nl.gelu.backward(dy, x=np.ones_like(dy), out=out), expected)


def test_a_broadcast_gradient_inside_out():
    out, x = normal((3000, 4)), normal((3000, 4), seed=1)
    expected = nl.gelu.backward(out[0].copy(), x=x)
    assert_same_bits(nl.gelu.backward(out[0], x=x, out=out), expected)


def test_a_narrower_input_at_the_same_address():
    out = np.zeros(5000)
    dy = out.view(np.float32)[:5000]
    dy[:] = normal(5000)
    expected = 2 * dy.astype(np.float64)
    assert_same_bits(nl.square.backward(dy, x=np.ones(5000), out=out), expected)


def test_out_is_returned_as_it_came(tmp_path):
    mapped, single = np.memmap(tmp_path / "y", np.float64, "w+", shape=2), np.zeros(())
    assert nl.relu([-1, 2], out=mapped) is mapped
    assert mapped.tolist() == [0, 2]
    assert nl.relu(3.0, out=single) is single
    assert single == 3


def test_interleaved_axes_are_no_overlap():
    out = as_strided(np.zeros(8), (3, 2), (16, 24))
    assert_same_bits(nl.abs(-np.arange(6.0).reshape(3, 2), out=out), np.arange(6.0).reshape(3, 2))


def read_only(array):
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda a: read_only(a.reshape(3, 4)), ValueError, "out is read-only"),
        (lambda a: as_strided(a, (3, 4), (0, 8)), ValueError, "out overlaps itself"),
        (lambda a: as_strided(a, (3, 4), (24, 8)), ValueError, "out overlaps itself"),
        (lambda a: as_strided(a, (3, 4), (16, 4)), ValueError, "out overlaps itself"),
        (lambda a: a.reshape(4, 3), ValueError, r"shape \(4, 3\); expected .*\(3, 4\)"),
        (lambda a: a.reshape(1, 3, 4), ValueError, "out has shape"),
        (lambda a: a.view(np.float32)[:12].reshape(3, 4), TypeError, "float32; expected .*float64"),
        (lambda a: a.view(np.int64).reshape(3, 4), TypeError, "out has dtype int64"),
        (lambda a: np.ma.array(a.reshape(3, 4)), TypeError, "out is a masked array"),
        (lambda a: a.reshape(3, 4).tolist(), TypeError, "out is a list"),
    ],
)
def test_a_bad_out_is_refused_untouched(make, error, message):
    memory, x = np.full(12, 7.0), np.ones((3, 4))
    with pytest.raises(error, match=f"^gelu: .*{message}"):
        nl.gelu(x, out=make(memory))
    with pytest.raises(error, match=f"^gelu.backward: .*{message}"):
        nl.gelu.backward(x, x=x, out=make(memory))
    assert (memory == 7).all()
