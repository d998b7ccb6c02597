"""Subnormal results under PyTorch: nonlin.torch's own flushing, and where the setting goes."""

import io

import nonlin as nl
import nonlin.torch as nt
import pytest
import torch
from torch import nn

pytestmark = pytest.mark.filterwarnings(r"ignore:`torch\.jit\.\w+` is (deprecated|not supported)")

#: A function, and where both its value and its derivative are subnormal.
GATED = {
    "gelu": (nt.gelu, -13.6),
    "gelu_tanh": (lambda x: nt.gelu(x, approximate="tanh"), -10.4),
    "silu": (nt.silu, -98.0),
    "silu in place": (lambda x: nt.silu(x * 1, inplace=True), -98.0),
    "mish": (nt.mish, -98.0),
}
OTHERS = {"sigmoid": (nt.sigmoid, -95.0), "softplus": (nt.softplus, -95.0)}
every_function = pytest.mark.parametrize("name", [*GATED, *OTHERS])


def kept(function, x):
    """Whether the value and the gradient are not 0."""
    y = function(x.requires_grad_())
    (dx,) = torch.autograd.grad(y, x, torch.ones_like(y))
    assert max(y.abs().max(), dx.abs().max()) < torch.finfo(torch.float32).tiny
    return bool(y.all()), bool(dx.all())


@every_function
@pytest.mark.parametrize("shape", [(), (3,), (1 << 14,)], ids=str)
def test_gradients_and_gated_values_are_flushed_unless_told_otherwise(name, shape):
    function, at = (GATED | OTHERS)[name]
    x = torch.full(shape, at)
    assert kept(function, x) == (name in OTHERS, False)
    with nl.flush_subnormals():
        assert kept(function, x) == (False, False)
    with nl.flush_subnormals(False):
        assert kept(function, x) == (True, True)


def test_the_functions_of_nl_keep_their_subnormals():
    assert kept(nl.silu, torch.tensor([-98.0])) == (True, True)


def test_log_softmax_keeps_its_values():
    assert nt.log_softmax(torch.tensor([0.0, -95.0]), 0).all()


@pytest.mark.parametrize("function", [nl.sigmoid, nt.sigmoid])
@pytest.mark.parametrize("enabled", [False, True])
def test_a_backward_follows_its_forward(function, enabled):
    x = torch.tensor([-95.0], requires_grad=True)
    with nl.flush_subnormals(enabled):
        y = function(x)
    with nl.flush_subnormals(not enabled):
        (dx,) = torch.autograd.grad(y, x)
    assert (dx == 0) == enabled


def test_a_compiled_function_flushes_as_the_eager_one():
    torch.compiler.reset()
    for name, (function, at) in (GATED | OTHERS).items():
        compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
        assert kept(compiled, torch.full((3,), at)) == (name in OTHERS, False)


@pytest.mark.parametrize("enabled", [False, True])
def test_an_exported_program_keeps_the_setting_of_its_trace(enabled):
    x, file = torch.tensor([-95.0, 0.0]), io.BytesIO()
    with nl.flush_subnormals(enabled):
        torch.export.save(torch.export.export(nn.Sequential(nt.LogSoftmax(0)), (x,)), file)
    file.seek(0)
    with nl.flush_subnormals(not enabled):
        assert (torch.export.load(file).module()(x)[1] == 0) == enabled
