"""nonlin.torch against torch.nn and torch.nn.functional."""

import contextlib
import inspect
import pickle

import nonlin as nl
import nonlin.torch as nt
import numpy as np
import pytest
import torch
from mirrored_calls import CASES, X
from nonlin import _core
from nonlin._interop.torch import memory
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.autograd import gradcheck, gradgradcheck
from torch.nn import functional as F
from torch_support import leaves, needs_torch, normal

FUNCTIONS = [name for name in nt.__all__ if hasattr(F, name)]
MODULES = [name for name in nt.__all__ if hasattr(nn, name)]
LABELS, WEIGHTS = torch.tensor([1, 3, 0]), torch.tensor([0.5, 2, 1, 3]).double()

WITH_PARAMETERS = {"PReLU": 4, "LayerNorm": (4, 5), "RMSNorm": 5}
cases = pytest.mark.parametrize(("name", "module", "shapes", "options"), CASES)
in_place_cases = pytest.mark.parametrize(
    ("name", "module", "shapes", "options"),
    [case for case in CASES if "inplace" in inspect.signature(getattr(nt, case[0])).parameters],
)


class Unplanned(torch.Tensor):
    pass


def with_gradients(function, tensors):
    inputs = [tensor.detach().requires_grad_() for tensor in tensors]
    y = function(*(tensor * 1 for tensor in inputs))
    return y, torch.autograd.grad(y, inputs, normal(y.shape)[0].to(y.dtype))


def spread(shapes, dtype=torch.float64):
    return [(3 * tensor).to(dtype) for tensor in normal(*shapes)]


def test_the_cases_cover_everything():
    functions = {name.rstrip("_") for name in FUNCTIONS}
    assert {case[0] for case in CASES} == functions - {"linear_cross_entropy"}
    assert {case[1] for case in CASES} - {None} == set(MODULES) - {
        "Bilinear",
        "LinearCrossEntropyLoss",
        "Softmax2d",
        *WITH_PARAMETERS,
    }
    assert {name for name in vars(nt) if name[0] != "_"} == {
        *FUNCTIONS,
        *MODULES,
        "optimize",
        "swap",
        "unswap",
        "logsumexp",
    }


@pytest.mark.parametrize("name", [n for n in FUNCTIONS if inspect.isfunction(getattr(F, n))])
def test_signatures(name):
    def defaults(library):
        parameters = inspect.signature(getattr(library, name)).parameters.values()
        return [(parameter.name, parameter.default) for parameter in parameters]

    assert defaults(nt) == defaults(F)


@cases
@pytest.mark.parametrize(
    ("dtype", "tolerance"),
    [(torch.float64, 1e-12), (torch.float32, 1e-5), (torch.bfloat16, 0.1)],
    ids=str,
)
def test_agreement(name, module, shapes, options, dtype, tolerance):
    if name == "hardswish" and dtype is torch.bfloat16 and torch.__version__ < "2.5":
        pytest.skip("some inputs round to a kink, where this PyTorch takes the other side's slope")
    tensors = spread(shapes, dtype)
    found = with_gradients(lambda *a: getattr(nt, name)(*a, **options), tensors)
    doubles = [tensor.double() for tensor in tensors]
    expected = with_gradients(lambda *a: getattr(F, name)(*a, **options), doubles)
    assert found[0].dtype is dtype
    if name == "hardsigmoid":  # PyTorch's derivative is 1/6 in float32, whatever the type.
        tolerance = max(tolerance, 1e-7)
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance, check_dtype=False)
    if module:
        of_module = with_gradients(getattr(nt, module)(**options), tensors)
        torch.testing.assert_close(of_module, found, rtol=0, atol=0)


@cases
def test_second_order(name, module, shapes, options):
    inputs = [tensor.requires_grad_() for tensor in spread(shapes)]
    for check in (gradcheck, gradgradcheck):
        assert check(lambda *a: getattr(nt, name)(*a, **options), inputs, fast_mode=True)


@pytest.mark.skipif("linear_cross_entropy" not in FUNCTIONS, reason="this PyTorch lacks it")
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_linear_cross_entropy(reduction):
    options = {"weight": WEIGHTS, "reduction": reduction, "label_smoothing": 0.1}
    tensors = spread([(3, 5), (4, 5)])
    ours, theirs = (
        with_gradients(lambda *a, f=f: f(*a, LABELS, **options), tensors)
        for f in (nt.linear_cross_entropy, F.linear_cross_entropy)
    )
    torch.testing.assert_close(ours, theirs, rtol=1e-12, atol=1e-12)
    module = nt.LinearCrossEntropyLoss(5, 4, **options).double()
    module.linear.weight.data = tensors[1]
    torch.testing.assert_close(module(tensors[0], LABELS), theirs[0], rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize(("name", "size"), WITH_PARAMETERS.items())
def test_modules_with_parameters(name, size):
    ours, theirs = (getattr(library, name)(size).double() for library in (nt, nn))
    for parameter in theirs.parameters():
        parameter.data = normal(parameter.shape)[0]
    ours.load_state_dict(theirs.state_dict())
    (x,), found = leaves(X), []
    for module in (ours, theirs):
        y = module(x)
        found.append((y, *torch.autograd.grad(y.square().sum(), [x, *module.parameters()])))
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("options", [{"dim": 1}, {"dim": (0, 2), "keepdim": True}])
def test_logsumexp(options):
    found, expected = (
        with_gradients(lambda x, f=f: f(x, **options), spread([X]))
        for f in (nt.logsumexp, torch.logsumexp)
    )
    torch.testing.assert_close(found, expected)
    out = torch.empty(0).double()
    assert nt.logsumexp(*spread([X]), **options, out=out) is out
    torch.testing.assert_close(out, expected[0])


def test_swap_takes_the_norms_gates_and_losses():
    later = nn.CELU(), nn.GLU(), nn.LayerNorm(2), nn.PReLU(), nn.RMSNorm(2), nn.Softmin(0)
    assert nt.swap(nn.Sequential(*later, nn.BCEWithLogitsLoss())) == 7


def test_a_norms_backward_leaves_dy_alone():
    (x, r), (dy,) = leaves(X, X), normal(X)
    (r + nt.rms_norm(x, [5])).backward(dy)
    torch.testing.assert_close((dy, r.grad), (normal(X)[0],) * 2, rtol=0, atol=0)


def test_second_derivatives_far_out_are_0():
    x = torch.tensor([-800.0, 800.0], dtype=torch.float64)
    assert not torch.autograd.functional.hessian(lambda x: nl.logaddexp(x[0], x[1]), x).any()
    assert not torch.autograd.functional.hessian(nl.logsumexp, x * torch.inf).any()


@in_place_cases
def test_in_place(name, module, shapes, options):
    expected = with_gradients(lambda x: getattr(nt, name)(x, **options), spread(shapes))
    forms = [getattr(nt, module)(**options, inplace=True)]
    if hasattr(F, f"{name}_"):
        forms.append(lambda x: getattr(nt, f"{name}_")(x, **options))
    for form in forms:

        def overwritten(x, form=form):
            assert form(x) is x
            return x

        torch.testing.assert_close(with_gradients(overwritten, spread(shapes)), expected)
        with torch.inference_mode():
            assert torch.equal(overwritten(*spread(shapes)), expected[0])


@pytest.mark.parametrize("inplace", [False, True])
def test_a_sparse_gradient_comes_in(inplace):
    def gradient(module, row):
        (x,) = leaves((4, 3))
        F.embedding(torch.tensor([row]), module.silu(x * 1, inplace), sparse=True).sum().backward()
        return x.grad.to_dense()

    for step in range(20):  # Enough for a plan.
        torch.testing.assert_close(gradient(nt, step % 4), gradient(F, step % 4))


@cases
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_autograd(name, module, shapes, options, mode):
    inputs = leaves(*shapes)
    with mode():
        y = getattr(nt, name)(*inputs, **options)
    assert not y.requires_grad
    assert y.is_inference() == (mode is torch.inference_mode)
    assert torch.equal(y, getattr(nt, name)(*inputs, **options))


@contextlib.contextmanager
def autocast(device):
    """For a GPU with stand-in tensors, as torch.autocast turns itself off without a real one."""
    with FakeTensorMode() if device == "cuda" else contextlib.nullcontext():
        torch.set_autocast_enabled(device, True)
        try:
            yield torch.get_autocast_dtype(device)
        finally:
            torch.set_autocast_enabled(device, False)


@cases
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_autocast_gives_pytorchs_types(name, module, shapes, options, device):
    with autocast(device) as low:
        for dtype in (low, torch.float32, torch.float64):
            tensors = [torch.ones(shape, dtype=dtype, device=device) for shape in shapes]
            ours, theirs = (getattr(library, name)(*tensors, **options) for library in (nt, F))
            assert (ours.dtype, ours.device) == (theirs.dtype, theirs.device)


@pytest.mark.heavy
@needs_torch("2.7", "has register_autocast")
def test_autocasts_rules_are_those_of_the_installed_pytorch(python):
    """In this one, silu widens and rms_norm narrows."""
    code = """
import torch, nonlin.torch as nt
torch.library.register_autocast("aten::silu", "cpu", torch.float32)
torch.library.register_autocast("aten::rms_norm", "cpu", torch.bfloat16)
x = torch.ones(2, 3)
with torch.autocast("cpu"):
    for f in (nt, torch.nn.functional):
        results = f.silu(x.bfloat16()), f.silu(x.bfloat16(), True), f.rms_norm(x, [3], x[0])
        print(*(y.dtype for y in results))
"""
    assert python(code).split() == ["torch.float32", "torch.bfloat16", "torch.bfloat16"] * 2


def test_training_under_autocast():
    def gradient(library):
        x, weight = (tensor.float() for tensor in normal((3, 5), (4, 5)))
        with torch.autocast("cpu"):
            logits = library.gelu(F.linear(x, weight.requires_grad_()))
            loss = library.cross_entropy(logits, LABELS, WEIGHTS.float())
        return loss, torch.autograd.grad(loss, weight)

    torch.testing.assert_close(gradient(nt), gradient(F), rtol=0.02, atol=0.01)


@pytest.mark.parametrize(
    ("shape", "target", "options"),
    [
        ((3, 4), LABELS, {"weight": WEIGHTS, "ignore_index": 3, "label_smoothing": 0.2}),
        ((3, 4, 2), LABELS.expand(2, 3).T, {"reduction": "sum"}),
        ((4,), LABELS[0], {}),
        ((4,), LABELS[1], {"reduction": "none"}),
    ],
)
def test_cross_entropy_with_labels(shape, target, options):
    losses = nt.CrossEntropyLoss(**options), nn.CrossEntropyLoss(**options)
    torch.testing.assert_close(
        *(with_gradients(lambda x, loss=loss: loss(x, target), normal(shape)) for loss in losses)
    )


def test_deprecated_arguments_work_and_warn():
    x, logits = normal(X, (3, 4))
    with pytest.warns(UserWarning, match="size_average and reduce"):
        assert nt.cross_entropy(logits, LABELS, reduce=False).shape == (3,)
    for tensor, dim in ((x, 0), (logits, 1)):
        for softmax in (nt.softmax, nt.Softmax()):
            with pytest.warns(UserWarning, match="implicit choice of dim") as caught:
                assert torch.equal(softmax(tensor), nt.softmax(tensor, dim))
            assert caught[0].filename == __file__


def test_softmax_casts_first():
    x = torch.arange(4)
    torch.testing.assert_close(*(f(x, 0, dtype=torch.float64) for f in (nt.softmax, F.softmax)))


def test_the_remaining_modules():
    x, x1, x2 = normal(X, (2, 3), (2, 4))
    torch.testing.assert_close(nt.Softmax2d()(x), nn.Softmax2d()(x))
    layer = nt.Bilinear(3, 4, 5, dtype=torch.float64)
    assert torch.equal(layer(x1, x2), nl.bilinear(x1, x2, layer.weight, layer.bias))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@needs_torch("2.13", "an older PyTorch has another derivative of hardswish at -3 and 3")
def test_kinks_are_pytorchs_but_for_leaky_relu(dtype):
    kinks = [torch.tensor([-3, -1, -0.5, 0, 0.5, 1, 3, 6], dtype=dtype)]
    names = "relu relu6 hardtanh leaky_relu elu selu hardswish hardsigmoid hardshrink softshrink"
    differing = {
        name
        for name in names.split()
        if not torch.allclose(*(with_gradients(getattr(f, name), kinks)[1][0] for f in (nt, F)))
    }
    assert differing == {"leaky_relu"}


@pytest.mark.parametrize(("name", "from_the_left"), [("elu", 1), ("selu", 1.7580993)])
def test_the_second_derivative_at_zero_is_not_pytorchs(name, from_the_left):
    def second(library):
        return torch.autograd.functional.hessian(getattr(library, name), torch.zeros(())).item()

    assert (second(nt), second(F)) == (pytest.approx(from_the_left), 0)


def test_the_shortcut_takes_any_gradient_and_sees_overwriting():
    (x,) = leaves((2, 3))
    expected = nl.gelu.backward(1.0, x=x)
    assert torch.equal(torch.autograd.grad(nt.gelu(x).sum(), x)[0], expected)
    negated = torch.complex(*torch.ones(2, 2, 3).double()).conj().imag
    assert torch.equal(torch.autograd.grad(nt.gelu(x), x, negated)[0], -expected)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        nt.tanh(x).mul_(2).sum().backward()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: nt.relu(x.numpy()), TypeError, "relu: input is a ndarray"),
        (lambda x: nt.gelu(x.long()), TypeError, "gelu: input has dtype torch.int64"),
        (lambda x: nt.gelu(x.to_sparse()), TypeError, "gelu: x has the layout"),
        (lambda x: nt.hardtanh(x, 1, -1), ValueError, "expected t_min <= t_max"),
        (lambda x: nt.relu(x.requires_grad_(), True), RuntimeError, "relu: out is a leaf"),
        (lambda x: nt.gelu(x, "fast"), ValueError, "gelu: approximate is 'fast'"),
        (lambda x: nt.elu(x, "1", True), TypeError, "elu: alpha is a str"),
        (lambda x: nt.softmax(x, 2), IndexError, "softmax: axis 2 is out of bounds"),
        (lambda x: nt.Softmax2d()(x), ValueError, "Softmax2d: input has 2 axes"),
        (lambda x: nt.cross_entropy(x, LABELS + 1), ValueError, r"target\[1\] is 4"),
        (lambda x: nt.local_response_norm(x, 3), ValueError, "input has 2 axes"),
        (lambda x: nt.local_response_norm(x[None], 2.5), TypeError, "size is 2.5"),
        (lambda x: nt.bilinear(x, x, x), ValueError, "bilinear: weight has shape"),
        (lambda x: nt.swap([nn.ReLU()]), TypeError, "swap: model is a list"),
        (lambda x: nt.unswap(None), TypeError, "unswap: model is a NoneType"),
    ],
)
def test_misuse(call, error, message):
    (x,) = normal((3, 4))
    with pytest.raises(error, match=message):
        call(x)
    assert torch.equal(x, *normal((3, 4)))


@pytest.mark.parametrize(
    "call",
    [
        lambda library, x: library.relu(x.long()),
        lambda library, x: library.relu(x.to_sparse()).to_dense(),
        lambda library, x: library.hardtanh_(x, 1, -1),
        lambda library, x: library.softplus(x, 0),
    ],
)
def test_what_only_pytorch_takes_goes_to_it_unless_a_backend_is_named(call):
    assert torch.equal(call(nt, *normal((3, 4))), call(F, *normal((3, 4))))
    with nl.use_backend("cpu"), pytest.raises((TypeError, ValueError)):
        call(nt, *normal((3, 4)))


@cases
@pytest.mark.parametrize(
    "fault",
    [
        lambda *_: len(0),
        lambda *_: np.ones(2) + np.ones(3),
        lambda *_: _core.Kernel("missing", (), _core.Pass.forward),
    ],
    ids=["TypeError", "NumPy's ValueError", "the extension's ValueError"],
)
def test_a_fault_of_nonlins_is_not_hidden(name, module, shapes, options, fault, monkeypatch):
    if options.get("value"):
        pytest.skip("no kernel of nonlin's is involved")
    monkeypatch.setattr(memory, "array_at", fault)
    # No plan has this type, which would skip the fault.
    tensors = [tensor.as_subclass(Unplanned) for tensor in spread(shapes)]
    with pytest.raises((TypeError, ValueError), match=r"has no len|broadcast|no kernel named"):
        getattr(nt, name)(*tensors, **options)


def test_a_pickle_has_only_public_names():
    pickled = pickle.dumps([nt.ELU(0.5), nt.gelu])
    assert b"nonlin.torch._" not in pickled
    module, function = pickle.loads(pickled)
    assert (type(module), module.alpha, function) == (nt.ELU, 0.5, nt.gelu)


def test_a_layer_norm_of_a_transposed_input_is_contiguous():
    x = torch.randn(2, 4, 3).transpose(1, 2)
    assert nt.layer_norm(x, (4,)).stride() == F.layer_norm(x, (4,)).stride()


def test_a_wider_target_widens_the_binary_loss():
    logits, target = torch.full((100_000,), 2.0).half(), torch.zeros(100_000)
    loss = nt.binary_cross_entropy_with_logits(logits, target, reduction="sum")
    torch.testing.assert_close(loss, torch.tensor(212692.8))


def test_logsumexp_takes_integers_but_does_not_write_them():
    x = torch.arange(6).reshape(2, 3)
    torch.testing.assert_close(nt.logsumexp(x, np.int64(1)), torch.logsumexp(x, 1))
    with pytest.raises(TypeError, match="out"):
        nt.logsumexp(x, 1, out=torch.zeros(2, dtype=torch.int64))


@pytest.mark.parametrize("name", ["rms_norm", "layer_norm"])
@pytest.mark.parametrize("size", [1e19, 1e-25])
def test_the_second_derivative_of_a_norm_whose_squares_leave_the_range(name, size):
    def second(module, dtype):
        x = (torch.tensor([3.0, 4, -1], dtype=dtype) * size).requires_grad_()
        (g,) = torch.autograd.grad(getattr(module, name)(x, (3,), eps=0)[0], x, create_graph=True)
        return torch.autograd.grad(g[0] * size, x)[0].double() * size

    torch.testing.assert_close(
        second(nt, torch.float32), second(F, torch.float64), rtol=1e-4, atol=0
    )
