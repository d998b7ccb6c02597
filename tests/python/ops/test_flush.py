"""flush_subnormals(): subnormal results become 0, wherever the call is finally run."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import ml_dtypes
import nonlin as nl
import numpy as np
import pytest
from accuracy import BFLOAT16, samples
from arrays import activation_of, assert_same_bits, every_activation, every_type, normal
from every_function import CALLS

#: The sigmoid of the first two is subnormal, and so is its derivative.
TAIL = np.float32([-95, -100, -3, 2])


def is_subnormal(array):
    array = np.asarray(array)
    size = abs(array.astype(np.float64))
    return (size > 0) & (size < float(ml_dtypes.finfo(array.dtype).tiny))


def flushed(array):
    array = np.array(array)
    if array.dtype != np.float16:
        array[is_subnormal(array)] *= array.dtype.type(0)
    return array


def assert_flushed(got, unflushed):
    assert is_subnormal(unflushed).any()
    assert_same_bits(got, flushed(unflushed))


@every_type
@every_activation
def test_only_subnormal_results_change(kernels, case, dtype):
    activation, x = activation_of(case), samples(case, dtype, 300)
    x = x[:: 1 + len(x) // 8000]
    dy = np.resize(np.array([1, -0.5, ml_dtypes.finfo(dtype).tiny], dtype), len(x))

    def results():
        forward = activation(x, *case.args)
        return forward, activation.backward(dy, x=x), *activation.double_backward(dy, dy, x=x)

    with nl.flush_subnormals(), np.errstate(invalid="ignore"):
        got = results()
    for result, unflushed in zip(got, results(), strict=True):
        assert_same_bits(result, flushed(unflushed))


@pytest.mark.parametrize("dtype", [np.float32, np.float64, BFLOAT16])
def test_the_layers(kernels, dtype):
    tiny = float(ml_dtypes.finfo(dtype).tiny)
    logits = np.array([[0, np.log(tiny) - 2, -1]], dtype)
    small, ones = np.array([[tiny, 2 * tiny, 1]], dtype), np.ones((1, 3), dtype)
    weight = np.diag([0.125, 0.125, 0]).astype(dtype)[None]
    calls = [
        lambda: nl.log_softmax(logits[:, :2]),
        lambda: nl.softmax.backward(np.array([[0.5, 0.25, 0]], dtype), y=small),
        lambda: nl.cross_entropy(logits[:, :2], [0]),
        lambda: nl.cross_entropy.value_and_grad(logits, [0])[1],
        lambda: nl.lrn(small, 1, k=16),
        lambda: nl.lrn.backward(small, ones, 1, k=16),
        lambda: nl.bilinear(small, ones, weight),
        lambda: nl.bilinear.backward(tiny, ones, ones, weight)[0],
    ]
    for call in calls:
        with nl.flush_subnormals():
            got = call()
        assert_flushed(got, call())


def test_numbers_and_out():
    out = np.empty_like(TAIL)
    with nl.flush_subnormals():
        assert nl.exp(-720.0) == nl.exp(np.float32(-95)) == 0
        nl.sigmoid(TAIL, out=out)
    assert nl.exp(-720.0) > 0
    assert_flushed(out, nl.sigmoid(TAIL))


def test_it_nests_and_ends_with_an_error():
    with suppress(ZeroDivisionError), nl.flush_subnormals():
        with nl.flush_subnormals(False):
            assert nl.exp(-720.0) > 0
        assert nl.exp(-720.0) == 0
        raise ZeroDivisionError
    assert nl.exp(-720.0) > 0


def test_it_takes_only_a_flag():
    with pytest.raises(TypeError, match="flush_subnormals: enabled"), nl.flush_subnormals("no"):
        pass


def test_other_threads_and_tasks_are_not_affected():
    async def flushing(entered, seen):
        with nl.flush_subnormals():
            entered.set()
            await seen.wait()
            return nl.exp(-720.0)

    async def plain(entered, seen):
        await entered.wait()
        seen.set()
        return nl.exp(-720.0)

    async def both():
        events = asyncio.Event(), asyncio.Event()
        return await asyncio.gather(flushing(*events), plain(*events))

    assert asyncio.run(both()) == [0, nl.exp(-720.0)]
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        with nl.flush_subnormals():
            assert pool.submit(nl.exp, -720.0).result() > 0


def test_the_workers_of_a_large_call_flush():
    x = np.resize(TAIL, 1 << 18)
    nl.set_num_threads(3)
    with nl.flush_subnormals():
        got = nl.sigmoid(x)
    assert_flushed(got, nl.sigmoid(x))


def test_a_backward_on_the_tape_follows_its_forward(device):
    x = nl.Tensor(TAIL, device=device, requires_grad=True)
    unflushed = nl.sigmoid.backward(1.0, x=TAIL)
    with nl.flush_subnormals():
        y = nl.sigmoid(x)
    assert np.count_nonzero(nl.grad(y.sum(), [x])[0].numpy()) == 2
    loss = nl.sigmoid(x).sum()
    with nl.flush_subnormals():
        (dx,) = nl.grad(loss, [x])
    np.testing.assert_allclose(dx.numpy(), unflushed, rtol=0.05)


def test_the_arithmetic_of_tensors(device):
    x = nl.Tensor(np.float32([[1e-20, 1]]), device=device)
    for call in (lambda: x * x, lambda: x / 1e20, lambda: x.T @ x, lambda: (x * 1e-20).sum(0)):
        with nl.flush_subnormals():
            got = call()
        assert_flushed(got.numpy(), call().numpy())


@pytest.mark.parametrize("enabled", [False, True])
def test_a_captured_function_keeps_the_setting_of_its_trace(device, enabled):
    def function(x):
        return nl.sigmoid(x) * 1e30, nl.log_softmax(x)

    captured, x = nl.capture(function), nl.Tensor(TAIL[::3], device=device)
    with nl.flush_subnormals(enabled):
        expected = [result.numpy() for result in function(x)]
        captured(x)
    assert (expected[0][0] == 0) == enabled
    with nl.flush_subnormals(not enabled):
        for got, wanted in zip(captured(x), expected, strict=True):
            assert_same_bits(got.numpy(), wanted)


@pytest.mark.parametrize("function", [nl.sigmoid, nl.log_softmax])
def test_it_travels_to_dask_s_workers(function):
    da = pytest.importorskip("dask.array")
    x = np.stack([TAIL[[0, 1, 1, 3]]] * 4)
    with nl.flush_subnormals():
        lazy = function(da.from_array(x, 2))
    assert_flushed(lazy.compute(), function(x))
    lazy = function(da.from_array(x, 2))
    with nl.flush_subnormals():
        computed = lazy.compute(scheduler="sync")
    assert_same_bits(computed, function(x))


def test_subnormal_shares_of_a_normal_sum_are_kept_under_dask():
    da = pytest.importorskip("dask.array")
    x = np.ones((8, 1), np.float32)
    dy, weight = x * np.float32(2.0**-128), np.ones((1, 1, 1), np.float32)
    with nl.flush_subnormals():
        dweight = nl.bilinear.backward(da.from_array(dy, 1), x, x, weight)[2]
    assert dweight.compute() == 2.0**-125


@pytest.mark.parametrize("name", CALLS)
def test_ordinary_results_keep_their_bits(name):
    arguments = normal((4, 3)), np.array([0, 2, 1, 1]), normal((2, 3, 3))
    with nl.flush_subnormals():
        got = CALLS[name](*arguments)
    for result, expected in zip(got, CALLS[name](*arguments), strict=True):
        assert_same_bits(result, expected)


def test_a_flushed_value_keeps_its_normal_gradient():
    x = nl.Tensor(np.float32([-90]), requires_grad=True)
    with nl.flush_subnormals():
        y = nl.exp(x)
    (dx,) = nl.grad((y * 1e10).sum(), [x])
    assert y.numpy() == 0
    np.testing.assert_allclose(dx.numpy(), 1e10 * np.exp(-90.0), rtol=1e-6)


def test_one_op_s_flush_leaves_another_s_gradient_alone():
    x = nl.Tensor(np.float32([1]), requires_grad=True)
    with nl.flush_subnormals():
        flushing = x * 0.0
    assert nl.grad((flushing + x * 1e-40).sum(), [x])[0].numpy() == np.float32(1e-40)
