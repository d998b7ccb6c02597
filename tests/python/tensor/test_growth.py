"""The work of the tape and of `capture`, in lines of Python, grows no faster than the ops."""

import itertools
import sys

import nonlin as nl
import numpy as np
import pytest
from nonlin._array.overlaps import OverlapIndex
from nonlin._capture.occupancy import Occupancy


def lines_run(function, *args):
    counter = itertools.count()

    def trace(*_):
        next(counter)
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        function(*args)
    finally:
        sys.settrace(previous)
    return next(counter)


def assert_linear(function, n):
    function(2)
    assert lines_run(function, 8 * n) < 8.8 * lines_run(function, n)


def leaf(*shape):
    return nl.Tensor(np.full(shape, 0.5), requires_grad=True)


#: n places for a result of shape (2, 3).
OUTS = {
    "rows": lambda n: map(nl.Tensor, np.zeros((n, 2, 3))),
    "columns": lambda n: map(nl.Tensor, np.zeros((2, n, 3)).transpose(1, 0, 2)),
    "imported": lambda n: (nl.Tensor(np.from_dlpack(np.zeros((2, 3)))) for _ in range(n)),
}


@pytest.mark.parametrize("outs", OUTS)
def test_a_tape_of_calls_with_out(outs):
    def run(n):
        x = h = leaf(2, 3)
        for out in OUTS[outs](n):
            h = nl.relu(h, out=out)
        assert (nl.grad(h.sum(), x)[0].numpy() == 1).all()

    assert_linear(run, 50)


def deep(n):
    def step(x, w):
        for _ in range(n):
            x = nl.gelu(x @ w)
        return nl.grad(x.sum(), w)

    nl.capture(step)(np.ones((20, 3)), leaf(3, 3))


def wide(n):
    def step(weights):
        loss = sum(nl.tanh(w).sum() for w in weights)
        for w, dw in zip(weights, nl.grad(loss, weights), strict=True):
            w.assign(w - dw)

    nl.capture(step)([leaf(1 + i % 40) for i in range(n)])


def in_place(n):
    def step(x):
        h = x * 1
        for _ in range(n):
            nl.relu(h, out=h)
        return h

    nl.capture(step)(leaf(3))


@pytest.mark.heavy
@pytest.mark.parametrize("first_call", [deep, wide, in_place])
def test_the_first_call_of_a_captured_function(first_call):
    assert_linear(first_call, 50)


def test_the_index_misses_no_overlap():
    random, memory = np.random.default_rng(0), np.zeros((6, 20, 4), np.float32)

    def view():
        ends = [sorted(random.choice(n + 1, 2, replace=False)) for n in memory.shape]
        part = memory[tuple(slice(*each, random.integers(1, 3)) for each in ends)]
        return np.flip(part, random.integers(3)).transpose(random.permutation(3))

    views, index = [view() for _ in range(200)], OverlapIndex(lambda number: number % 5 != 0)
    for number, array in enumerate(views):
        index.add(array, number)
    for array in views:
        live = {n for n, other in enumerate(views) if n % 5 and np.shares_memory(array, other)}
        assert live <= set(index.near(array))


def test_a_block_gets_the_lowest_gap():
    random, occupancy, used = np.random.default_rng(0), Occupancy(37), np.zeros((37, 2000), bool)
    for size in random.integers(1, 9, 200).tolist():
        first, last = sorted(random.integers(37, size=2).tolist())
        life = used[first : last + 1]
        lowest = next(at for at in itertools.count() if not life[:, at : at + size].any())
        assert occupancy.take(size, first, last) == lowest
        life[:, lowest : lowest + size] = True
