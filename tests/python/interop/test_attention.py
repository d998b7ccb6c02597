"""Attention under autograd, on a GPU, and on other libraries' arrays."""

import weakref

import nonlin as nl
import numpy as np
import pytest
import torch
from arrays import assert_same_bits, normal
from planning import OFTEN

SHAPES = (2, 4, 5, 3), (2, 2, 19, 3), (2, 2, 19, 2)
SCORES = (2, 4, 5, 19)


def booleans(shape, seed=0):
    return np.random.default_rng(seed).random(shape) < 0.7


def arrays(shapes=SHAPES, dtype=np.float64):
    return [normal(shape, dtype, seed) for seed, shape in enumerate(shapes)]


def leaves(shapes=SHAPES):
    return [torch.tensor(array, requires_grad=True) for array in arrays(shapes)]


@pytest.mark.parametrize(
    ("shape", "bits"),
    [(SCORES, (2, 4, 5, 3)), ((4, 1, 19), (1, 4, 1, 3)), ((5, 1), None), ((), None)],
)
def test_autograd_keeps_a_bit_for_each_of_keep(shape, bits):
    given, saved = leaves(), []
    for seed in range(OFTEN):
        keep = torch.tensor(booleans(shape, seed)).expand(SCORES)
        expected = nl.attention.backward(1.0, *arrays(), dropout=0.3, keep=keep.numpy())
        y = nl.attention(*given, dropout=0.3, keep=keep)
        saved = y.grad_fn.saved_tensors[3:]
        wanted = (torch.uint8, bits) if bits else (torch.bool, SCORES)
        assert [(each.dtype, each.shape) for each in saved] == [wanted]
        for _ in range(2):
            found = torch.autograd.grad(y, given, torch.ones_like(y), retain_graph=True)
            for got, right in zip(found, expected, strict=False):
                assert_same_bits(got.numpy(), right)


@pytest.mark.parametrize("kind", [np.asarray, nl.Tensor])
def test_the_tape_keeps_a_bit_for_each_of_keep(kind):
    given = [nl.Tensor(array, requires_grad=True) for array in arrays()]

    def step(keep):
        y = nl.attention(*given, dropout=0.3, keep=keep)
        assert sorted(y._node.saved) == ["k", "q", "v"]
        assert [bits.nbytes for bits in y._node.residuals.values()] == [2 * 4 * 5 * 3]
        return *nl.grad(y, given, 1.0), *nl.grad(y, given, 1.0)

    for call in (step, nl.capture(step)):
        for seed in range(OFTEN):
            keep = booleans(SCORES, seed)
            expected = nl.attention.backward(1.0, *arrays(), dropout=0.3, keep=keep)
            for got, right in zip(call(kind(keep)), expected[:3] * 2, strict=True):
                assert_same_bits(np.asarray(got), right)


def test_the_bits_serve_second_order_and_batches_of_gradients():
    given, keep = leaves([(2, 2, 2), (1, 9, 2), (1, 9, 1)]), torch.tensor(booleans((2, 2, 9)))

    def call(*tensors):
        return nl.attention(*tensors, dropout=0.3, keep=keep)

    assert torch.autograd.gradcheck(call, given, check_batched_grad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(call, given, check_batched_grad=True, fast_mode=True)
    own = keep.clone()
    y, reference = nl.attention(*given, dropout=0.3, keep=own), weakref.ref(own)
    del own
    assert y.grad_fn
    assert reference() is None
