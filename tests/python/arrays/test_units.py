"""No unit and no mask is dropped in silence."""

import math
import sys
from collections import deque

import nonlin as nl
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

u, da, pd, pint, xr = map(
    pytest.importorskip, ["astropy.units", "dask.array", "pandas", "pint", "xarray"]
)
NDDataArray = pytest.importorskip("astropy.nddata").NDDataArray
Column = pytest.importorskip("astropy.table").Column
Masked = pytest.importorskip("astropy.utils.masked").Masked

PINT = pint.UnitRegistry()
X = np.array([50.0, 100.0])
every_library = pytest.mark.parametrize(
    "quantity", [u.Quantity, PINT.Quantity], ids=["astropy", "pint"]
)


class Reader:
    def __init__(self, array):
        self.array = array

    def __array__(self, dtype=None, copy=None):
        return self.array


def assigned(x):
    return nl.Tensor(np.zeros(2)).assign(x)


def in_blocks(x):
    """Dask does not know what the blocks hold."""
    return da.zeros(2).map_blocks(lambda _: x, meta=np.empty(0))


#: Ways to hand two numbers over, each of which gives them back.
ROUTES = {
    "x": nl.identity,
    "dy": lambda x: nl.relu.backward(x, x=np.ones(2)),
    "row": lambda x: nl.identity([[np.zeros(2), x]])[0, 1],
    "row beside a list": lambda x: nl.identity(([0, 0], x))[1],
    "elements": lambda x: nl.identity([[x[0], x[1]]])[0],
    "deque": lambda x: nl.identity(deque([x]))[0],
    "weight": lambda x: (
        nl.cross_entropy(np.zeros((2, 2)), [0, 1], weight=x, reduction="none") / math.log(2)
    ),
    "parameter": lambda x: [nl.axpb(np.ones(1), a=x[i])[0] for i in range(2)],
    "Tensor": nl.Tensor,
    "assign": assigned,
    "operand": lambda x: nl.Tensor(np.ones(2)) * x,
    "capture": lambda x: nl.capture(nl.identity)(x),
    "beside torch": lambda x: nl.relu.backward(x, x=torch.ones(2)),
    "SelectedRows": lambda x: nl.SelectedRows([0, 1], x, 2).to_dense(),
    "dask": lambda x: nl.identity(in_blocks(x)).compute(),
    "dask as a Tensor": lambda x: nl.Tensor(in_blocks(x)),
}
LABELLED = {
    "xarray": lambda x: nl.identity(xr.DataArray(x)),
    "xarray in a list": lambda x: nl.identity([xr.DataArray(x)])[0],
    "xarray as a Tensor": lambda x: nl.Tensor(xr.DataArray(x)),
}


@every_library
@pytest.mark.parametrize("route", ROUTES | LABELLED)
def test_a_quantity_is_taken_at_its_true_value_or_refused(quantity, route):
    through = (ROUTES | LABELLED)[route]
    assert_allclose(through(quantity(X, "percent")), [0.5, 1])
    assert_allclose(through(quantity(X, "degree")), np.radians(X))
    with pytest.raises(TypeError, match=r"has the unit m.*bare numbers"):
        through(quantity(X, "m"))


@every_library
def test_the_hard_cases(quantity):
    assert nl.exp(quantity(50, "percent")) == pytest.approx(1.6487213)
    assert nl.sin(quantity(90, "degree")) == 1
    assert nl.exp(quantity(np.float32([50]), "percent")).dtype == np.float32


@pytest.mark.parametrize("masked", [np.ma.array, Masked])
@pytest.mark.parametrize("route", ROUTES)
def test_a_mask_is_refused(masked, route):
    with pytest.raises(TypeError, match=r"masked array.*filled\(\)"):
        ROUTES[route](masked(X, mask=[False, True]))


@pytest.mark.parametrize(
    "wrap",
    [
        Reader,
        lambda x: [Reader(x)],
        lambda x: PINT.Quantity(x, "percent"),
        lambda x: Masked(x.data * u.one, x.mask),
        lambda x: NDDataArray(x.data, mask=x.mask),
    ],
)
def test_a_mask_inside_another_object(wrap):
    with pytest.raises(TypeError, match="masked array"):
        nl.softmax(wrap(np.ma.array(X, mask=[False, True])))


def test_masked_labels():
    with pytest.raises(TypeError, match="target is a masked array"):
        nl.cross_entropy(np.ones((1, 2, 3)), [np.ma.array([0, 1], mask=[False, True])])


@pytest.mark.parametrize(
    "make",
    [
        lambda unit: Column(X, unit=unit),
        lambda unit: NDDataArray(X, unit=unit),
        lambda unit: pd.Series(X * u.Unit(unit), copy=False),
        lambda unit: pd.Series(X * u.Unit(unit), ["a", "b"]).to_frame(),
        lambda unit: da.from_array(X * u.Unit(unit), 1),
    ],
)
def test_other_holders_of_a_unit(make):
    assert_allclose(np.ravel(nl.identity(make("percent"))), [0.5, 1])
    with pytest.raises(TypeError, match="has the unit m"):
        nl.identity(make("m"))


def test_the_weights_of_a_mean_over_blocks():
    logits, labels = np.array([[0.0, 1], [3, 0]]), np.array([0, 1])
    loss = nl.cross_entropy(da.from_array(logits, 1), labels, weight=in_blocks(X * u.percent))
    assert_allclose(loss, (0.5 * np.log1p(np.e) + np.log1p(np.e**3)) / 1.5)


def test_a_subclass_is_refused_only_if_it_has_a_unit():
    array = X.view(type("Measured", (np.ndarray,), {}))
    assert_allclose(nl.identity(array), X)
    array.units = "m"
    with pytest.raises(TypeError, match="has the unit m"):
        nl.identity(array)


@pytest.mark.parametrize("unit", ["percent", "rad", "m"])
def test_out_takes_no_unit_but_one(unit):
    out = X * u.Unit(unit)
    with pytest.raises(TypeError, match=r"out has (a|the) unit"):
        nl.relu(np.ones(2), out=out)
    assert_allclose(out.value, X)
    assert_allclose(nl.relu(np.ones(2), out=X * u.one), 1)


def test_plain_lists_run_no_python_for_each_row():
    def calls(rows):
        events, nested = [], [[[1.0, 2]] * 2] * rows
        sys.setprofile(lambda *_: events.append(None))
        nl.relu(nested)
        sys.setprofile(None)
        return len(events)

    calls(1)
    assert calls(1000) == calls(10)


def test_a_list_that_holds_itself():
    endless = []
    endless += [endless, endless]
    with pytest.raises(ValueError, match="nested too deep"):
        nl.relu(endless)
