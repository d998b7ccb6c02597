"""An argument that is no tensor may change between the forward and the backward."""

import nonlin as nl
import nonlin.torch as nt
import numpy as np
import pytest
import torch
from arrays import normal, peak_bytes
from numpy.testing import assert_allclose
from torch.nn import functional as F

X = normal((2, 3), np.float64)


def loss(x, labels):
    return F.cross_entropy(x, torch.tensor(labels))


#: Ours, PyTorch's, and what makes the other argument.
CASES = {
    "labels": (nl.cross_entropy, loss, lambda: np.array([2, 1])),
    "list": (nl.cross_entropy, loss, lambda: [2, 1]),
    "probabilities": (nl.cross_entropy, loss, lambda: np.eye(3)[1:]),
    "weight": (
        lambda x, w: nl.cross_entropy(x, [0, 1], weight=w),
        lambda x, w: F.cross_entropy(x, torch.tensor([0, 1]), torch.tensor(w)),
        lambda: np.array([1.0, 2, 3]),
    ),
    "bilinear": (
        lambda x, w: nl.bilinear(x, x, w),
        lambda x, w: F.bilinear(x, x, torch.tensor(w)),
        lambda: normal((2, 3, 3), np.float64),
    ),
    "parameter": (nl.elu, lambda x, a: F.elu(x, float(a)), lambda: np.array(2.0)),
    "lrn": (
        lambda x, a: nl.lrn(x, 3, a),
        lambda x, a: F.local_response_norm(x[..., None], 3, float(a)),
        lambda: np.array(2.0),
    ),
    "axis": (nl.softmax, lambda x, a: F.softmax(x, *a), lambda: [1]),
}


def cleared(argument):
    if isinstance(argument, list):
        argument[:] = [0] * len(argument)
    else:
        argument[...] = 0


def torch_gradient(function, argument):
    x = torch.tensor(X, requires_grad=True)
    y = function(x, argument)
    cleared(argument)
    return torch.autograd.grad(y.square().sum(), x)[0]


def tape_gradient(function, argument):
    x = nl.Tensor(X, requires_grad=True)
    y = function(x, argument)
    cleared(argument)
    return nl.grad(nl.square(y).sum(), x)[0]


@pytest.mark.parametrize("gradient", [torch_gradient, tape_gradient])
@pytest.mark.parametrize("name", CASES)
def test_the_gradient_is_that_of_the_forward(gradient, name):
    ours, theirs, make = CASES[name]
    assert_allclose(gradient(ours, make()).numpy(), torch_gradient(theirs, make()).numpy())


def test_a_parameter_of_the_mirror():
    _, theirs, make = CASES["parameter"]
    torch.testing.assert_close(torch_gradient(nt.elu, make()), torch_gradient(theirs, make()))


def test_a_capture_keeps_the_parameter_that_it_recorded():
    alpha = np.array(2.0)
    step = nl.capture(lambda x: nl.leaky_relu(x, alpha))
    step(-np.ones(2))
    cleared(alpha)
    assert step(np.full(4, -1.0)[::2]).numpy().tolist() == [-2, -2]


def test_the_copy_of_a_broadcast_array_is_small():
    x = nl.Tensor(np.ones((500, 500)), requires_grad=True)
    target = np.broadcast_to(np.full(500, 1 / 500), x.shape)
    assert peak_bytes(lambda: nl.cross_entropy(x, target)) < target.nbytes / 10
