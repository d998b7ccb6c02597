"""nonlin.special returns the kind of object that scipy.special does, with the same nulls."""

import pickle

import nonlin as nl
import numpy as np
import pytest
from arrays import all_bytes, assert_same_bits, normal
from nonlin import special

scipy_special = pytest.importorskip("scipy.special")
pd, xr, pl, da = map(pytest.importorskip, ["pandas", "xarray", "polars", "dask.array"])

pytestmark = pytest.mark.filterwarnings("ignore:the matrix subclass")
ROW, TABLE = [0.25, 0.5, 0.75], np.array([[0.25, 0.5], [0.125, 0.75]])
WITH_NULL = [0.25, None, 0.75]
OVER_ROWS = ["softmax", "log_softmax", "logsumexp"]
ELEMENTWISE = [name for name in special.__all__ if name not in OVER_ROWS]


class Subclass(np.ndarray):
    pass


INPUTS = {
    "number": lambda: 0.25,
    "list": lambda: ROW,
    "0-d": lambda: np.array(0.25, np.float32),
    "subclass": lambda: TABLE.view(Subclass),
    "Series": lambda: pd.Series(ROW, list("abc"), np.float32, "p"),
    "nullable Series": lambda: pd.Series(WITH_NULL, dtype="Float64"),
    "Index": lambda: pd.Index(ROW, name="p"),
    "pandas.array": lambda: pd.array(WITH_NULL, "Float32"),
    "DataFrame": lambda: pd.DataFrame(TABLE, ["r", "s"], ["a", "b"]),
    "DataArray": lambda: xr.DataArray(TABLE, {"r": [1, 2], "c": [3, 4]}, name="p", attrs={"a": 1}),
    "lazy DataArray": lambda: xr.DataArray(da.from_array(TABLE, 1), name="p"),
    "Variable": lambda: xr.Variable("x", ROW),
    "polars.Series": lambda: pl.Series("p", WITH_NULL),
    "polars.Series of integers": lambda: pl.Series("p", [1, None, 0]),
    "polars.DataFrame": lambda: pl.DataFrame({"a": WITH_NULL, "b": ROW}),
}
ONLY_ELEMENTWISE = {
    "matrix": lambda: np.matrix(TABLE),
    "Dataset": lambda: xr.Dataset({"a": ("x", ROW), "b": ("y", TABLE[0])}),
    "Dask": lambda: da.from_array(TABLE, 1),
}


def assert_same(got, expected):
    assert type(got) is type(expected)
    if isinstance(got, pd.DataFrame):
        pd.testing.assert_frame_equal(got, expected)
    elif isinstance(got, pd.Series):
        pd.testing.assert_series_equal(got, expected)
    elif isinstance(got, (xr.DataArray, xr.Dataset, xr.Variable)):
        xr.testing.assert_allclose(got, expected)
        assert (got.attrs, got.chunks) == (expected.attrs, expected.chunks)
    else:
        assert got.dtype == expected.dtype
        np.testing.assert_allclose(np.asarray(got), np.asarray(expected), 1e-6, strict=True)
    assert getattr(got, "name", 0) == getattr(expected, "name", 0) or isinstance(got, da.Array)
    if isinstance(got, pl.Series):
        assert got.is_null().to_list() == expected.is_null().to_list()
    if isinstance(got, np.ndarray):
        assert got.flags.writeable


def assert_as_scipy(name, *args, **options):
    with np.errstate(all="ignore"):
        expected = getattr(scipy_special, name)(*args, **options)
    assert_same(getattr(special, name)(*args, **options), expected)


@pytest.mark.parametrize("kind", INPUTS | ONLY_ELEMENTWISE)
def test_elementwise(kind):
    x = (INPUTS | ONLY_ELEMENTWISE)[kind]()
    for name in ELEMENTWISE:
        two = (
            np.float32(2)
            if isinstance(getattr(x, "dtype", 0), (np.dtype, pd.Float32Dtype))
            else 2.0
        )
        for args in [(x, x), (two, x), (x, two)] if name == "xlogy" else [(x,)]:
            assert_as_scipy(name, *args)


@pytest.mark.parametrize("kind", INPUTS)
def test_over_rows(kind):
    x = INPUTS[kind]()
    for name in OVER_ROWS:
        assert_as_scipy(name, x)
        if np.ndim(x):
            assert_as_scipy(name, x, axis=-1)
    assert_as_scipy("logsumexp", x, b=x)
    assert_as_scipy("logsumexp", x, keepdims=True)


def test_a_frame_less_its_logsumexp():
    frame = INPUTS["DataFrame"]()
    found = frame - special.logsumexp(frame, axis=1, keepdims=True)
    np.testing.assert_allclose(np.exp(found).sum(axis=1), [1, 1])


def test_arguments_meet_as_in_scipy():
    first, second = pd.Series([1.0, 2.0], ["a", "b"]), pd.Series([3.0, 4.0], ["b", "c"])
    assert_as_scipy("xlogy", first, second)
    assert_as_scipy("logsumexp", first, b=second)
    assert_as_scipy("xlogy", xr.DataArray(ROW, dims="x"), xr.DataArray(TABLE[0], dims="y"))
    assert_as_scipy("xlogy", pl.Series([None, 1.0, 2.0]), pl.Series(WITH_NULL))
    assert_as_scipy("expit", pl.Series([1, None], dtype=pl.Int8))
    assert_as_scipy("xlogy", np.array(ROW), pl.Series(WITH_NULL))
    assert_as_scipy("expit", pd.DataFrame({"a": np.float32(ROW), "b": pd.array(WITH_NULL)}))


def test_expressions_of_polars():
    frame, x = pl.DataFrame({"x": WITH_NULL, "y": ROW}), pl.col("x")
    for name in ELEMENTWISE:
        args = (x, pl.col("y")) if name == "xlogy" else (x,)
        found, expected = (getattr(module, name)(*args) for module in (special, scipy_special))
        assert_same(
            frame.select(found).to_series(), frame.lazy().select(expected).collect().to_series()
        )


@pytest.mark.parametrize("name", ELEMENTWISE)
def test_the_options_of_a_ufunc(name):
    args = [np.float32(ROW)] * (1 + (name == "xlogy"))
    assert_as_scipy(name, *args, dtype=np.float64)
    for like, options in [
        (np.ones(3, np.float32), {}),
        (np.ones((2, 3)), {}),
        (np.ones(3, int), {"casting": "unsafe"}),
    ]:
        out, expected = like.copy(), like.copy()
        assert getattr(special, name)(*args, out=(out,), **options) is out
        assert_same(out, getattr(scipy_special, name)(*args, out=expected, **options))
    # SciPy 1.17 skips the last of these elements, so it cannot be the reference.
    kept, out = [True, False, True], np.ones(3, np.float32)
    getattr(special, name)(*args, out=out, where=kept)
    assert_same(out, np.where(kept, getattr(scipy_special, name)(*args), np.float32(1)))
    for options in ({"out": np.ones(3, int)}, {"dtype": int}, {"axis": 0}):
        with pytest.raises(TypeError):
            getattr(special, name)(*args, **options)


@pytest.mark.parametrize("kind", [np.asarray, pd.Series, pl.Series, xr.DataArray])
def test_the_bits_are_nonlins_and_nothing_is_copied(kind):
    x = normal(1 << 18)
    given = kind(x)
    assert_same_bits(np.asarray(special.erf(given)), nl.erf(x))
    assert all_bytes(lambda: special.erf(given)) < 1.1 * x.nbytes
    assert all_bytes(lambda: special.xlogy(2, x, out=x)) < 0.1 * x.nbytes


def test_arrays_that_have_gradients_keep_them():
    torch, jax = pytest.importorskip("torch"), pytest.importorskip("jax")

    def total(x):
        return special.expit(x).sum() + special.xlogy(x, 1.0).sum() + special.logsumexp(x)

    w = nl.Tensor(np.zeros(2), requires_grad=True)
    assert nl.grad(total(w), [w])[0].numpy().tolist() == [0.75, 0.75]
    assert torch.func.grad(total)(torch.zeros(2)).tolist() == [0.75, 0.75]
    assert jax.grad(total)(np.zeros(2, np.float32)).tolist() == [0.75, 0.75]
    assert special.expit(w.detach(), out=(out := nl.Tensor(np.ones(2)))) is out
    with pytest.raises(TypeError, match=r"expit: got where beside a torch\.Tensor"):
        special.expit(torch.zeros(2), where=[True, False])


def test_units_and_masks_are_not_dropped():
    units = pytest.importorskip("astropy.units")
    for function in (special.expit, special.softmax):
        assert_same(function([50, 25] * units.percent), function([0.5, 0.25]))
        for x in (ROW * units.m, xr.DataArray(ROW * units.m), np.ma.masked_less(ROW, 0.3)):
            with pytest.raises(TypeError, match="would be lost"):
                function(x)


def test_pickles():
    for name in special.__all__:
        stored = f"cnonlin.special\n{name}\n.".encode()
        assert pickle.loads(stored) is pickle.loads(pickle.dumps(getattr(special, name)))
