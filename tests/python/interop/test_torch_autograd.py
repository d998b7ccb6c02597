"""nonlin's own functions in PyTorch's autograd."""

import weakref

import nonlin as nl
import numpy as np
import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torch_support import CALLS, LAYER, leaves, normal


@pytest.mark.parametrize("name", nl.ACTIVATIONS)
def test_activations_to_second_order(name):
    activation = nl.ACTIVATIONS[name]
    params = {"factor": 2.5} if name == "pow" else {}
    points = [0.2, 0.7, -0.3, -0.8, 1.7, -3.3]
    in_domain = [point for point in points if np.isfinite(activation(point, **params))]
    x = torch.tensor(in_domain, dtype=torch.float64, requires_grad=True)
    assert gradcheck(lambda x: activation(x, **params), x)
    assert gradgradcheck(lambda x: activation(x, **params), x)


@pytest.mark.parametrize("name", CALLS)
def test_every_function_to_second_order(name):
    function, shapes = CALLS[name]
    inputs = leaves(*shapes)
    assert gradcheck(lambda *a: tuple(function(*a)), inputs)
    assert gradgradcheck(lambda *a: tuple(function(*a)), inputs)


@pytest.mark.parametrize("wanted", range(4))
def test_bilinear_with_numpy_arrays_for_the_rest(wanted):
    arrays = [tensor.numpy() for tensor in normal(*LAYER)]

    def layer(tensor):
        return nl.bilinear(*arrays[:wanted], tensor, *arrays[wanted + 1 :], activation="mish")

    tensor = torch.tensor(arrays[wanted], requires_grad=True)
    assert gradcheck(layer, tensor)
    assert gradgradcheck(layer, tensor)


def test_probabilities_alone_get_a_gradient():
    logits, target = normal((2, 3), (2, 3))
    assert gradgradcheck(lambda p: nl.cross_entropy(logits, p) ** 2, target.requires_grad_())


def test_the_passthrough_hands_its_gradient_on():
    x, dy = leaves((2, 3), (2, 3))
    assert torch.equal(torch.autograd.grad(nl.softmax_passthrough(x), x, dy)[0], dy)


def second_derivative(function, x):
    (first,) = torch.autograd.grad(function(x), x, create_graph=True)
    return torch.autograd.grad(first.square().sum(), x)[0]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: nl.softmax(x, safe=True).square().sum(),
        lambda x: nl.log_softmax(x, safe=True).exp().square().sum(),
        lambda x: nl.cross_entropy(x, [1, -100][: len(x)]),
    ],
)
def test_a_masked_row_has_no_second_derivative(function):
    x = torch.tensor([[0.5, 1, -np.inf], [-np.inf] * 3], requires_grad=True)
    expected = F.pad(second_derivative(function, x[:1]), (0, 0, 0, 1))
    assert expected.any()
    torch.testing.assert_close(second_derivative(function, x), expected)


@pytest.mark.parametrize("name", ["elu", "softmax", "loss", "lrn", "bilinear of one x"])
def test_second_order_in_bfloat16(name):
    function, shapes = CALLS[name]
    x, *others = (tensor.bfloat16() for tensor in normal(*shapes))

    def in_type(dtype):
        def total(x):
            return function(x, *(other.to(dtype) for other in others))[0].square().sum()

        return second_derivative(total, x.to(dtype).requires_grad_())

    expected = in_type(torch.float64)
    tolerance = 0.05 * expected.abs().max().item()
    torch.testing.assert_close(in_type(torch.bfloat16), expected.bfloat16(), rtol=0, atol=tolerance)


def test_hessian_vector_product():
    x, v = normal((5,), (5,))
    ours, theirs = (
        torch.autograd.functional.hvp(lambda x, f=f: f(x).square().sum(), x, v)[1]
        for f in (nl.mish, F.mish)
    )
    torch.testing.assert_close(ours, theirs)


def test_class_weights_get_no_gradient():
    logits, weight = leaves((2, 3), (3,))
    with pytest.raises(ValueError, match="weight requires a gradient"):
        nl.cross_entropy(logits, [0, 1], weight=weight)


@pytest.mark.parametrize("function", [*nl.ACTIVATIONS.values(), nl.softmax], ids=repr)
def test_only_what_an_op_saves_is_kept(function):
    x, saved = leaves((3,))[0] * 1, []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.data_ptr()), id):
        y = function(x)
    saves = None if function is nl.axpb else getattr(function, "saves", "y")
    saturating = nl.sigmoid, nl.tanh, nl.exp, nl.soft_relu, nl.hard_sigmoid
    also = [x.data_ptr()] * (function in saturating)
    assert saved == {"x": [x.data_ptr()], "y": [y.data_ptr(), *also], None: []}[saves]
    reference = weakref.ref(x)
    del x
    assert reference() is None


@pytest.mark.parametrize("function", [nl.tanh, nl.gelu, nl.floor, nl.softmax, nl.lrn], ids=repr)
@pytest.mark.parametrize(
    "places",
    [
        lambda h: (h, h),
        lambda h: (h[1:],) * 2,
        lambda h: (h[1:], h[:-1]),
        lambda h: (h[:1], h[1:2]),
        lambda h: (h, h * 2),
        lambda h: (h, torch.zeros_like(h)),
        lambda h: (h[:1].detach().round(decimals=2), h[1:2]),
    ],
    ids=["in place", "view", "overlapping", "beside", "result", "buffer", "no gradient"],
)
def test_out_takes_part_in_autograd(function, places):
    def with_out(x):
        h = x * 1
        source, out = places(h)
        assert function(source, out=out) is out
        return h, out

    def with_copy(x):
        h = x * 1
        source, out = places(h)
        return h, out.copy_(function(source.clone()))

    (x,) = leaves((3, 2))
    torch.testing.assert_close(with_out(x), with_copy(x))
    assert gradcheck(with_out, x)
    assert gradgradcheck(with_out, x)


def test_a_saved_array_outlives_a_write_to_its_memory():
    (dy,), x = leaves((3,)), np.array([-1.0, 0.5, 2.0])
    expected = torch.from_numpy(nl.gelu.backward(1, x=x))
    nl.gelu.backward(dy, x=x, out=torch.from_numpy(x)).sum().backward()
    assert torch.equal(dy.grad, expected)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing(use_reentrant):
    def block(x):
        return nl.softmax(nl.gelu(x)).square().sum()

    (x,) = leaves((2, 3))
    checkpoint(block, x, use_reentrant=use_reentrant).backward()
    assert torch.equal(x.grad, torch.autograd.grad(block(x), x)[0])
