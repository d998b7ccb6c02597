"""pandas and xarray keep their labels, and labels that disagree are refused."""

import nonlin as nl
import numpy as np
import pytest
from arrays import assert_same_bits, normal, peak_bytes

pd = pytest.importorskip("pandas")
xr = pytest.importorskip("xarray")

SAME_SHAPE = {
    "gelu": nl.gelu,
    "backward": lambda x: nl.gelu.backward(x, x=x),
    "backward of a number": lambda x: nl.gelu.backward(2.0, x=x),
    "backward of numpy": lambda x: nl.gelu.backward(x, x=np.ones(x.shape, np.float32)),
    "double_backward": lambda x: nl.gelu.double_backward(x, x, x=x)[1],
    "softmax": lambda x: nl.softmax(x, 0),
    "softmax.backward": lambda x: nl.softmax.backward(x, y=x),
    "lrn": lambda x: nl.lrn(x, axis=0),
    "cross_entropy": lambda x: nl.cross_entropy.value_and_grad(x, x)[1],
}
same_shape = pytest.mark.parametrize("f", SAME_SHAPE.values(), ids=SAME_SHAPE)


@pytest.fixture
def frame():
    index = pd.MultiIndex.from_product([["p", "q"], [1, 2]], names=["site", "day"])
    frame = pd.DataFrame(normal((4, 3)), index, pd.Index(["a", "b", "c"], name="class"))
    frame.attrs["source"] = "test"
    return frame


@pytest.fixture
def field():
    coords = {"time": [10, 20, 30, 40], "height": ("site", [1.5, 2.5, 3.5]), "run": 7}
    return xr.DataArray(normal((4, 3)), coords, ("time", "site"), "signal", {"source": "test"})


@same_shape
def test_pandas_keeps_its_labels(f, frame):
    expected = pd.DataFrame(f(frame.to_numpy()), frame.index, frame.columns)
    pd.testing.assert_frame_equal(f(frame), expected, check_exact=True)
    assert f(frame).attrs == frame.attrs
    series = frame["b"]
    expected = pd.Series(f(series.to_numpy()), frame.index, name="b")
    pd.testing.assert_series_equal(f(series), expected, check_exact=True)


@same_shape
def test_xarray_keeps_its_labels(f, field, frame):
    for x in (field, field.variable, xr.DataArray(frame, dims=["row", "class"])):
        xr.testing.assert_identical(f(x), x.copy(data=f(x.data)))


@same_shape
def test_xarray_on_dask_stays_lazy(f, field):
    dask = pytest.importorskip("dask")
    field.name = None
    with dask.config.set(scheduler=lambda *args, **kwargs: pytest.fail("it computed")):
        lazy = f(field.chunk(2))
    assert lazy.chunks
    assert lazy.name is None
    xr.testing.assert_allclose(lazy.compute(scheduler="sync"), f(field), atol=1e-6)


def test_nothing_is_copied():
    x = normal((1000, 1000))
    for labelled in (pd.DataFrame(x), pd.Series(x.ravel()), xr.DataArray(x)):
        assert x.nbytes <= peak_bytes(lambda y=labelled: nl.gelu(y)) < 1.2 * x.nbytes


@pytest.mark.parametrize(
    ("given", "dtype"), [("Float32", "Float32"), ("Int64", "Float64"), ("boolean", "Float64")]
)
@pytest.mark.parametrize("last", [None, 1])
def test_nullable_types_keep_what_is_missing(given, dtype, last):
    x = pd.Series([0, 1, last], dtype=given)
    expected = pd.Series([3, 5, last and 5], dtype=dtype)
    pd.testing.assert_series_equal(nl.axpb(x, a=2, b=3), expected)
    pd.testing.assert_frame_equal(nl.axpb(x.to_frame(), a=2, b=3), expected.to_frame())


def test_columns_promote_together():
    x = pd.DataFrame({"a": np.float32([-1, 1]), "b": np.int8([2, -2]), "c": [True, False]})
    expected = pd.DataFrame({"a": [0.0, 1.0], "b": [2.0, 0.0], "c": [1.0, 0.0]})
    pd.testing.assert_frame_equal(nl.relu(x), expected)
    x["c"], expected["c"] = pd.array([1, None], "Int8"), [1, None]
    pd.testing.assert_frame_equal(nl.relu(x), expected.astype("Float64"))
    assert nl.relu(x[[]]).shape == (2, 0)


def test_what_has_no_labels_gives_numpy():
    assert nl.relu(pd.Index([-1, 2])).tolist() == [0, 2]
    np.testing.assert_array_equal(nl.relu(pd.array([-1, None], "Int8")), [0, np.nan])


def test_a_series_broadcasts_along_the_columns(frame):
    dy = frame.iloc[0]
    assert_same_bits(nl.tanh.backward(dy, x=frame), nl.tanh.backward(dy.values, x=frame.values))
    assert nl.tanh.backward(dy, x=frame.values).columns.equals(frame.columns)


def test_the_loss_and_bilinear_keep_the_labels_of_the_axes_that_they_keep(frame, field):
    labels = pd.Series([0, 2, 1, 0], frame.index)
    expected = nl.cross_entropy(frame.values, labels.values, reduction="none")
    losses = nl.cross_entropy(frame, labels, reduction="none")
    assert losses.index.equals(frame.index)
    assert_same_bits(losses, expected)
    assert type(nl.cross_entropy(frame, labels.astype("Int64"))) is np.float32
    losses = nl.cross_entropy(field, labels.values, reduction="none")
    xr.testing.assert_equal(losses, field.sum("site").copy(data=expected))
    assert nl.cross_entropy(field, labels.values).dims == ()

    weight, bias, x2 = normal((2, 3, 2)), pd.Series([1.0, 2.0], ["u", "v"]), frame[["c", "a"]]
    y = nl.bilinear(frame, x2, weight, bias)
    assert y.index.equals(frame.index)
    assert list(y.columns) == ["u", "v"]
    gradients = nl.bilinear.backward(y, frame, x2, weight, bias)
    assert (list(gradients.x2.columns), list(gradients.bias.index)) == (["c", "a"], ["u", "v"])
    assert type(gradients.weight) is np.ndarray
    assert nl.bilinear(field, field[:, :2], weight).dims == ("time", "dim_1")
    assert nl.bilinear(field.rename(time="dim_1"), x2.values, weight).dims == ("dim_1", "dim_2")


def test_pandas_labels_that_disagree(frame):
    out = np.zeros((4, 3), np.float32)
    with pytest.raises(
        ValueError, match="axis 1 of dy has the label 'c' at position 1; expected 'b'"
    ):
        nl.relu.backward(frame[["a", "c", "b"]], x=frame, out=out)
    assert not out.any()
    weight = nl.Tensor(np.ones((1, 3, 3)))
    for call in (
        lambda: nl.relu.backward(frame[::-1], x=frame),
        lambda: nl.relu.backward(frame[:1], x=frame),
        lambda: nl.relu.backward(frame["a"][:3], x=frame[:3]),
        lambda: nl.cross_entropy(frame, pd.Series([0, 1, 2, 0])),
        lambda: nl.cross_entropy(frame, [0, 1, 2, 0], weight=pd.Series(1, ["c", "b", "a"])),
        lambda: nl.bilinear(frame, frame[::-1], weight),
    ):
        with pytest.raises(ValueError, match=r"axis \d of \w+ has .*label.*reindex"):
            call()


def test_xarray_labels_that_disagree(field):
    square = field[:3]
    with pytest.raises(
        ValueError, match="axis 0 of dy has the name 'site'; expected 'time' as in x"
    ):
        nl.relu.backward(square.T, x=square)
    with pytest.raises(ValueError, match="axis 0 of dy has the name 'time'; expected 'site'"):
        nl.relu.backward(square[:, 0], x=square)
    with pytest.raises(ValueError, match="the label 20 at position 0; expected 10"):
        nl.relu.backward(field[1:], x=square)
    with pytest.raises(ValueError, match=r"axis 0 of dy has the label 20 .* as in ddx"):
        nl.relu.double_backward(square, field[1:], x=square.variable)


def test_other_coordinates_merge_as_in_arithmetic(field):
    dy = field.assign_coords(run=8, extra=("time", [1, 2, 3, 4]))
    dx = nl.relu.backward(dy, x=field.drop_vars("time"))
    assert dx.coords.to_dataset().equals((dy * field).coords.to_dataset())


def test_a_tensor_or_out_takes_the_result(frame, field):
    for x in (frame, field):
        w = nl.Tensor(np.ones(3), requires_grad=True)
        assert (w * x).requires_grad
        out = np.empty((4, 3), np.float32)
        assert nl.relu(x, out=out) is out
        assert_same_bits(out, nl.relu(x.values))


def test_refusals(frame, field):
    for dtype in (str, "category", complex, object, "Sparse[float32]"):
        with pytest.raises(TypeError, match=r"relu: x\['b'\] has dtype"):
            nl.relu(frame.astype({"b": dtype}))
    with pytest.raises(TypeError, match="relu: x has dtype datetime64"):
        nl.relu(pd.Series(pd.to_datetime(["2020-01-01"])))
    with pytest.raises(TypeError, match=r"relu: x is a pandas\.NAType"):
        nl.relu(pd.NA)
    with pytest.raises(TypeError, match=r"relu: x is a xarray\.Dataset; .*map\(\)"):
        nl.relu(field.to_dataset())
    with pytest.raises(TypeError, match=r"dy is a pandas\.DataFrame; expected an xarray"):
        nl.relu.backward(frame, x=field)
    for x in (frame, field):
        with pytest.raises(TypeError, match=r"relu: out is a .*; expected a NumPy array"):
            nl.relu(x, out=x)
        with pytest.raises(np.exceptions.AxisError):
            nl.softmax(x, axis=2)
        with pytest.raises(ValueError, match=r"target has shape \(2,\)"):
            nl.cross_entropy(x, [0, 1])


@pytest.mark.parametrize(
    "f",
    [
        lambda x, axis: nl.softmax(x, axis),
        lambda x, axis: nl.log_softmax.backward(x, y=x, axis=axis),
        lambda x, axis: nl.logsumexp(x, axis=axis),
        lambda x, axis: nl.rms_norm(x, axis=axis),
        lambda x, axis: nl.lrn(x, axis=axis),
        lambda x, axis: nl.cross_entropy(x, x, axis=axis, reduction="none"),
    ],
)
@pytest.mark.parametrize(("name", "number"), [("time", 0), ("site", 1)])
def test_an_axis_may_be_a_dimensions_name(f, name, number, field):
    xr.testing.assert_identical(f(field, name), f(field, number))


def test_several_names_and_an_unknown_one(field):
    xr.testing.assert_identical(nl.softmax(field, ("site", 0)), nl.softmax(field, (0, 1)))
    with pytest.raises(ValueError, match=r"axis is 'depth'; expected one of \('time', 'site'\)"):
        nl.softmax(field, "depth")
