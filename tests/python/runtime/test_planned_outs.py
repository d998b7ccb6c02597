"""A repeated call with `out=` runs its plan, and keeps the rules for `out`."""

import sys

import nonlin as nl
import numpy as np
import pytest
from arrays import assert_same_bits, normal
from nonlin import _core

WEIGHT = normal(6, seed=9)
CALLS = {
    "layer_norm": lambda x, out: nl.layer_norm(x, WEIGHT, WEIGHT, out=out),
    "softmax": lambda x, out: nl.softmax(x, 0, out=out),
    "softmax.backward": lambda x, out: nl.softmax.backward(WEIGHT, y=x, out=out),
    "gated": lambda x, out: nl.gated(x, WEIGHT, out=out),
    "rms_norm.backward": lambda x, out: (
        nl.rms_norm.backward(x, x, out=None if out is None else {"x": out}).x
    ),
}
every_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)


def plan(call):
    for _ in range(_core.CALLS_BEFORE_PLANNING):
        call()


def functions_run(call):
    names = []
    sys.setprofile(lambda frame, event, _: event == "call" and names.append(frame.f_code.co_name))
    try:
        return call(), names
    finally:
        sys.setprofile(None)


@every_call
@pytest.mark.parametrize("in_place", [False, True])
def test_it_fills_out_and_runs_no_op(call, in_place):
    def fresh(seed):
        x = normal((4, 6), seed=seed)
        return x, x if in_place else np.empty_like(x)

    plan(lambda: call(*fresh(0)))
    x, out = fresh(1)
    expected = call(x, None)
    got, names = functions_run(lambda: call(x, out))
    assert got is out
    assert "compute" not in names
    assert_same_bits(out, expected)


@every_call
def test_an_out_that_overlaps_or_is_read_only(call):
    plan(lambda: call(normal((4, 6)), normal((4, 6))))
    for start in (0, 1, 6, 18, 42, 47):
        memory = normal(72)
        x, out = memory[24:48].reshape(4, 6), memory[start : start + 24].reshape(4, 6)
        expected = call(x, None)
        assert_same_bits(call(x, out), expected)
    out = np.zeros((4, 6), np.float32)
    out.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        call(x, out)
    assert not out.any()


@every_call
def test_a_tensor_as_out_is_planned_and_the_tape_hears_of_the_write(call):
    x, out = nl.Tensor(normal((4, 6))), nl.Tensor(np.ones((4, 6), np.float32))
    plan(lambda: call(nl.Tensor(normal((4, 6), seed=1)), out))
    leaf = nl.Tensor(normal((4, 6)), requires_grad=True)
    total = (leaf * out).sum()
    got, names = functions_run(lambda: call(x, out))
    assert got is out
    assert "compute" not in names
    assert_same_bits(out.numpy(), call(x, None).numpy())
    with pytest.raises(RuntimeError, match="overwritten"):
        nl.grad(total, [leaf])
    frozen = np.zeros((4, 6), np.float32)
    frozen.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        call(x, nl.Tensor(frozen))


def test_a_planned_write_takes_a_result_off_the_tape_and_leaves_a_leaf_on_it():
    x, leaf = nl.Tensor(normal((4, 6))), nl.Tensor(normal((4, 6)), requires_grad=True)
    plan(lambda: nl.softmax(x, out=leaf))
    assert nl.softmax(x, out=leaf).requires_grad
    for _ in range(2 * _core.CALLS_BEFORE_PLANNING):
        assert not nl.softmax(x, out=leaf * 2).requires_grad
