"""Each kind of call on the tape, under capture, and on Dask's and xarray's arrays."""

import nonlin as nl
import numpy as np
import pytest
import torch
from accuracy import BFLOAT16
from arrays import assert_close, assert_same_bits, normal
from test_dask import computed, da
from torch_support import CALLS

every_call = pytest.mark.parametrize(("call", "shapes"), CALLS.values(), ids=CALLS)
#: The tape has only first derivatives.
FORWARDS = {name: case for name, case in CALLS.items() if "backward" not in name}


def arrays(shapes, dtype=np.float64):
    return [normal(shape, dtype, seed) for seed, shape in enumerate(shapes)]


@pytest.mark.parametrize(("call", "shapes"), FORWARDS.values(), ids=FORWARDS)
def test_the_tape_and_a_replay_agree_with_autograd(call, shapes):
    def step(*tensors):
        y = call(*tensors)[0]
        return nl.grad((y * y).sum(), tensors)

    theirs = [torch.tensor(array, requires_grad=True) for array in arrays(shapes)]
    expected = torch.autograd.grad(call(*theirs)[0].square().sum(), theirs)
    ours, captured = [nl.Tensor(a, requires_grad=True) for a in arrays(shapes)], nl.capture(step)
    for found in (step(*ours), captured(*ours), captured(*ours)):
        for got, wanted in zip(found, expected, strict=True):
            assert_close(
                got.numpy(), wanted.numpy(), np.float64, scale=1 + float(abs(wanted).max())
            )


@pytest.mark.parametrize("activation", ["swish", "tanh"])
def test_a_replay_fuses_around_a_gate_and_sums_in_tiles(activation):
    def step(x, slope):
        y = nl.gated(nl.exp(x), nl.abs(x), activation)
        dgate, dvalue = nl.gated.backward(nl.relu(y), x, nl.sin(x), activation)
        unused_value = nl.gated.backward(y, x, y, activation)
        return (
            nl.tanh(dgate),
            dvalue,
            nl.abs(unused_value.gate),
            nl.prelu.backward(y, x, slope).slope,
        )

    given = normal((300, 2000), BFLOAT16), normal(2000, BFLOAT16)
    for got, expected in zip(nl.capture(step)(*given), step(*given), strict=True):
        assert_same_bits(np.asarray(got), expected)


@every_call
@pytest.mark.parametrize("dtype", [np.float64, BFLOAT16], ids=["float64", "bfloat16"])
def test_dask(call, shapes, dtype):
    given = arrays(shapes, dtype)
    lazy = call(*(da.from_array(array, 1) for array in given))
    for got, expected in zip(lazy, call(*given), strict=True):
        assert_close(computed(got), expected, expected.dtype.type)


def test_dask_does_not_round_the_shares_of_a_weights_gradient():
    x = da.from_array(np.tile([-1, 1], (4095, 1)).astype(BFLOAT16), (1365, 1))
    found = nl.layer_norm.backward(1.0, x, np.ones(2, BFLOAT16), np.ones(2, np.float32))
    assert computed(found.weight).tolist() == [-4096, 4096]
    assert computed(found.bias).tolist() == [4095, 4095]


def test_labels_follow_the_axes():
    xr = pytest.importorskip("xarray")
    x = xr.DataArray(normal((2, 3)), {"row": [5, 6], "class": list("abc")})
    assert nl.logsumexp(x, 1).row.values.tolist() == [5, 6]
    assert nl.logsumexp(x, 1, keepdims=True).sizes == {"row": 2, "class": 1}
    assert nl.rms_norm.backward(x, x, x[0]).weight["class"].values.tolist() == list("abc")
    assert nl.prelu.backward(x, x, x[:1]).slope.sizes == {"row": 1, "class": 3}
    with pytest.raises(ValueError, match="axis 0 of weight has the name 'row'"):
        nl.rms_norm(x, x[:, 0])
