"""The tape and PyTorch's autograd keep a derivative's tail, and survive a write to the input."""

import math

import gpu
import nonlin as nl
import nonlin.torch as nt
import numpy as np
import pytest
import torch
from nonlin import _core
from nonlin._ops.activations.ops import Backward
from nonlin._ops.dispatch import apply
from torch.autograd import forward_ad
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torch_support import normal

pytestmark = pytest.mark.filterwarnings(
    r"ignore:`torch\.jit\.\w+` is (deprecated|not supported)",
    "ignore:Guards may run slower on Python 3.13.0",
    "ignore:The .grad attribute of a Tensor that is not a leaf",
)

#: The float32 result at x is that of a flat part, and the derivative is not 0.
TAILS = [
    (nl.sigmoid, 20, 2.0611536e-9),
    (nl.tanh, 10, 8.2446145e-9),
    (nl.hard_sigmoid.with_params(slope=0.25), 2 - 2**-23, 0.25),
    (nl.soft_relu.with_params(threshold=2**-10), 2**-10 - 2**-33, 0.50024414),
]
MIRRORED = [(nt.sigmoid, 20, 2.0611536e-9), (nt.tanh, 10, 8.2446145e-9)]
SLOPE = math.cosh(0.5) ** -2
every_tanh = pytest.mark.parametrize("tanh", [nl.tanh, nt.tanh], ids=["nl", "nt"])


def close(value):
    return pytest.approx(value, rel=1e-6, abs=0)


def leaf(value):
    return torch.tensor([float(value)], requires_grad=True)


def slope(y, x, **options):
    return torch.autograd.grad(y.sum(), x, **options)[0]


@pytest.mark.parametrize("wrap", [lambda f: f, nl.capture], ids=["plain", "captured"])
@pytest.mark.parametrize(("function", "at", "expected"), TAILS)
def test_the_tail_on_the_tape(device, wrap, function, at, expected):
    x = nl.Tensor(np.float32([at]), device=device, requires_grad=True)
    for gradient in wrap(lambda x: nl.grad(function(x), x) + nl.grad(function(x * 1), x))(x):
        assert gradient.item() == close(expected)


@pytest.mark.parametrize("wrap", [lambda f: f, nl.capture], ids=["plain", "captured"])
def test_the_tape_falls_back_on_the_result(wrap):
    def step(x):
        first, second = x * 1, x * 1
        y = nl.tanh(first) + nl.tanh(second, out=second) + nl.tanh(x)
        first.assign(9)
        x.assign(9)
        return nl.grad(y, x)

    assert wrap(step)(nl.Tensor([0.5], requires_grad=True))[0].item() == close(3 * SLOPE)


def test_a_replay_overwrites_the_input_of_a_tape_from_outside():
    x = nl.Tensor([0.5], requires_grad=True)
    h = x * 1
    y = nl.tanh(h)
    step = nl.capture(lambda: (nl.grad(y, x)[0], h.assign(9)))
    assert [step()[0].item() for _ in range(2)] == [close(SLOPE)] * 2


def test_numpy_refills_the_input_of_the_tape():
    buffer = np.array([0.5])
    x = nl.Tensor(buffer, requires_grad=True)
    early, late = x * 1, x * 1
    view = np.from_dlpack(early)
    y = nl.tanh(x.T) + nl.tanh(early) + nl.tanh(late)
    buffer[:] = late.numpy()[:] = 9
    torch.from_dlpack(early).fill_(9)
    assert (view[0], nl.grad(y, x)[0].item()) == (9, close(3 * SLOPE))


@pytest.mark.parametrize(("function", "at", "expected"), TAILS + MIRRORED)
def test_the_tail_in_torch(function, at, expected):
    shared = torch.from_numpy(np.float32([at])).requires_grad_()
    for x in (leaf(at), shared):
        assert slope(function(x), x).item() == close(expected)
        assert slope(function(x), x, create_graph=True).item() == close(expected)
        assert slope(checkpoint(function, x, use_reentrant=False), x).item() == close(expected)


@every_tanh
def test_the_tail_of_the_second_derivative(tanh):
    x = leaf(10)
    h = x * 1
    first = slope(tanh(h), x, create_graph=True)
    h.zero_()
    assert slope(first, x).item() == close(-2 * 8.2446145e-9)


@every_tanh
@pytest.mark.parametrize(
    "overwrite",
    [
        lambda h: h.add_(1),
        lambda h: h.detach()[:1].zero_(),
        lambda h: nt.elu_(h.neg_()),
        lambda h: h.detach().numpy().fill(9),
        lambda h: h.untyped_storage().resize_(0),
        lambda h: h.data.neg_(),
    ],
)
def test_torch_falls_back_on_the_result(tanh, overwrite):
    x = leaf(0.5)
    h = x * 1
    y = tanh(h)
    overwrite(h)
    first = slope(y, x, create_graph=True)
    assert (first.item(), slope(first, x).item()) == close((SLOPE, -2 * math.tanh(0.5) * SLOPE))


#: Each function that saturates, and its formula.
FORMULAS = {
    "tanh": (nl.tanh, torch.tanh),
    "nt.tanh": (nt.tanh, torch.tanh),
    "sigmoid": (nl.sigmoid, torch.sigmoid),
    "nt.sigmoid": (nt.sigmoid, torch.sigmoid),
    "exp": (nl.exp, torch.exp),
    "soft_relu": (nl.soft_relu.with_params(threshold=2), lambda x: F.softplus(x.clamp(-2, 2))),
    "hard_sigmoid": (nl.hard_sigmoid, lambda x: (0.2 * x + 0.5).clamp(0, 1)),
    "nt.hardsigmoid": (nt.hardsigmoid, lambda x: (x / 6 + 0.5).clamp(0, 1)),
}
TYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
every_formula = pytest.mark.parametrize(("function", "formula"), FORMULAS.values(), ids=FORMULAS)


@every_formula
@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_a_write_that_no_version_counts(function, formula, dtype):
    points = torch.tensor([-4, -2.25, -1, 0.25, 1.5, 2.25, 4], dtype=torch.float64)
    others = torch.tensor([-0.01, 0.01, 1, 50, -math.inf, math.nan], dtype=dtype)
    expected = slope(formula(points.requires_grad_()), points)
    # The small call comes so often that it gets a plan.
    for repeats in (10_000, *[6] * (2 + _core.CALLS_BEFORE_PLANNING)):
        x = points.detach().repeat(repeats).to(dtype).requires_grad_()
        y = function(x)
        x.data[6:] = others.repeat(x.numel() // 6 + 1)[: x.numel() - 6]
        tolerance = 16 * torch.finfo(dtype).eps if dtype.itemsize > 2 else torch.finfo(dtype).eps
        found = slope(y, x).double().view(repeats, -1)
        assert ((found - expected).abs() <= 2 * tolerance * expected.clamp_min(1)).all()


@pytest.mark.filterwarnings("ignore:invalid value encountered in cast")  # Of signalling NaNs.
@pytest.mark.parametrize("activation", [nl.tanh, nl.sigmoid, nl.exp, nl.soft_relu, nl.hard_sigmoid])
@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_the_check_gives_the_very_bits_of_the_backward_from_x_or_from_y(activation, dtype, kernels):
    """For every 16-bit number, and in the wider types for more where y saturates."""
    bits = torch.arange(-(1 << 15), 1 << 15).short()
    x = bits.view(dtype if dtype.itemsize == 2 else torch.bfloat16).to(dtype)
    if dtype.itemsize > 2:
        x = torch.cat([x, normal((1 << 16,))[0].to(dtype) * 8, torch.linspace(-800, 800, 9999)])
    x = nl.from_dlpack(x).numpy()
    dy, op = np.full_like(x, 0.001), Backward("test", activation._declaration, {})
    checked = apply(op, {"dy": dy, "x": x, "y": activation(x)})
    np.testing.assert_array_equal(checked.astype(float), activation.backward(dy, x=x).astype(float))
    overwritten = apply(op, {"dy": dy, "x": np.full_like(x, np.nan), "y": activation(x)})
    from_y = activation.backward(dy, y=activation(x))
    np.testing.assert_array_equal(overwritten.astype(float), from_y.astype(float))


def fused_step(p):
    p.grad = torch.ones_like(p)
    torch.optim.AdamW([p], lr=1, fused=True).step()


def eager(function, p):
    y = function(p)
    return lambda: slope(y, p)


def with_a_graph(function, p):
    y = function(p)
    return lambda: slope(y, p, create_graph=True)


def in_a_batch(function, p):
    y = function(p)
    return lambda: torch.autograd.grad(y, p, torch.ones(2, 1), is_grads_batched=True)[0][1]


def by_vjp(function, p):
    backward = torch.func.vjp(function, p)[1]
    return lambda: backward(torch.ones(1))[0]


def beside_a_tangent(function, p):
    with forward_ad.dual_level():
        y = forward_ad.unpack_dual(function(forward_ad.make_dual(p, torch.ones(1)))).primal
    return lambda: slope(y, p)


def on_the_tape(function, p):
    x = nl.Tensor(p.detach(), requires_grad=True)
    y = nl.tanh(x)
    return lambda: nl.grad(y, x)[0]


def exported(function, p):
    module = type("Model", (torch.nn.Module,), {"forward": lambda _, x: function(x)})()
    return eager(torch.export.export(module, (torch.ones(1),)).module(), p)


def compiled(function, p):
    torch.compiler.reset()
    return eager(torch.compile(lambda x: function(x), fullgraph=True, backend="aot_eager"), p)


@every_tanh
@pytest.mark.parametrize(
    "forward",
    [eager, with_a_graph, in_a_batch, by_vjp, beside_a_tangent, on_the_tape, exported, compiled],
)
def test_a_parameter_changes_between_any_forward_and_its_backward(tanh, forward):
    for overwrite in (lambda p: p.data.clamp_(-0.01, 0.01), fused_step):
        backward = forward(tanh, p := leaf(2))
        overwrite(p)
        assert backward().item() == pytest.approx(0.070650825, rel=3e-6)


@pytest.mark.gpu
@every_tanh
@pytest.mark.parametrize("backend", ["auto", "cudnn"])
def test_a_write_that_no_version_counts_on_a_gpu(tanh, backend):
    gpu.require(backend.replace("auto", "cuda"))
    with gpu.torch_device() as device, nl.use_backend(backend):
        for call in range(2 + _core.CALLS_BEFORE_PLANNING):
            x = torch.full((64,), 2.0, device=device, requires_grad=True)
            y = tanh(x)
            x.data[::2] = 0
            found = slope(y, x, create_graph=call == 0)
            assert found.tolist() == pytest.approx([0.070650825] * 64, rel=1e-5)


def test_the_mirrors_hardsigmoid_is_right_beside_its_kinks():
    x = torch.tensor([-3, -3 + 2**-22, -2.999, 3 - 2**-22, 3], requires_grad=True)
    expected = (x.detach().double() + 3) / 6
    for inplace in (False, True):
        y = nt.hardsigmoid(x * 1, inplace)
        torch.testing.assert_close(y.double(), expected, rtol=2e-7, atol=0)
        assert slope(y, x).tolist() == close([0, 1 / 6, 1 / 6, 1 / 6, 0])


@every_tanh
def test_numpy_refills_the_input_of_torch(tanh):
    buffer = np.array([0.5])
    x = torch.from_numpy(buffer).requires_grad_()
    y = tanh(x)
    buffer[:] = 9
    assert slope(y, x).item() == close(SLOPE)


@every_tanh
def test_a_checkpoint_and_a_backward_free_the_input(tanh):
    storages = []

    def block(x):
        h = x * 1
        storages.append(StorageWeakRef(h.untyped_storage()))
        return tanh(h)

    results = checkpoint(block, leaf(1), use_reentrant=False), block(leaf(1))
    assert [storage.expired() for storage in storages] == [True, False]
    results[1].backward()
    assert storages[1].expired()


@pytest.mark.parametrize(
    "backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.heavy)]
)
def test_compiled_code_keeps_the_tail_whoever_overwrites_the_input(backend):
    def model(given):
        inner, returned = given * 1, given * 1
        y = nl.tanh(given) + nt.tanh(inner) + nt.tanh(returned)
        inner += 1
        return y + 0 * inner, returned

    torch.compiler.reset()
    x = leaf(10)
    h = x * 1
    y, returned = torch.compile(model, fullgraph=True, backend=backend)(h)
    h.zero_()
    returned.detach().zero_()
    assert slope(y, x).item() == close(3 * 8.2446145e-9)


def test_an_exported_program_keeps_the_tail():
    program, x = torch.export.export(nt.Tanh(), (torch.ones(1),)).module(), leaf(10)
    assert slope(program(x), x).item() == close(8.2446145e-9)
    h = x / 20
    y = program(h)
    h += 1
    assert slope(y, x).item() == close(SLOPE / 20)
