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
    "keep": (
        lambda x, keep: nl.attention(x, x, x, scale=0.1, dropout=0.5, keep=keep),
        lambda x, keep: F.softmax(0.1 * x @ x.T, 1) * torch.tensor(2 * keep) @ x,
        lambda: np.array([[True, True], [False, True]]),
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


#: Each takes a NumPy array, which the compiler turns into a tensor on the same memory.
COMPILED = {
    **{name: CASES[name] for name in ("labels", "probabilities", "bilinear")},
    "mirror": (nt.cross_entropy, *CASES["labels"][1:]),
    "slice": (
        lambda x, a: nl.cross_entropy(x, a[1:]),
        lambda x, a: loss(x, a[1:]),
        lambda: np.arange(3),
    ),
    "computed": (
        lambda x, a: nl.cross_entropy(x, a + 1),
        lambda x, a: loss(x, a + 1),
        lambda: np.array([1, 0]),
    ),
    "mask": (
        lambda x, a: nl.logsumexp(x, 1, where=a),
        lambda x, a: x[:, a.copy()].logsumexp(1),
        lambda: np.array([True, False, True]),
    ),
}


@pytest.mark.filterwarnings(r"ignore:`torch\.jit\.\w+` is (deprecated|not supported)")
@pytest.mark.parametrize(
    ("name", "backend"),
    [
        *((name, "aot_eager") for name in COMPILED),
        pytest.param("labels", "inductor", marks=pytest.mark.heavy),
    ],
)
def test_so_is_that_of_a_compiled_forward(name, backend):
    ours, theirs, make = COMPILED[name]
    torch.compiler.reset()
    compiled = torch.compile(lambda x, a: ours(x, a), fullgraph=True, backend=backend)
    for _ in range(2):
        assert_allclose(torch_gradient(compiled, make()), torch_gradient(theirs, make()))


def test_compiled_code_does_not_copy_a_tensor():
    saved, target = [], torch.eye(3, dtype=torch.float64)[1:]
    torch.compiler.reset()
    compiled = torch.compile(lambda *a: nl.cross_entropy(*a), backend="aot_eager")
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.data_ptr()), id):
        compiled(torch.tensor(X, requires_grad=True), target)
    assert target.data_ptr() in saved
