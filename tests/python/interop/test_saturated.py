"""The tape and PyTorch's autograd keep a derivative's tail, and survive a write to the input."""

import math

import nonlin as nl
import nonlin.torch as nt
import numpy as np
import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint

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
    ],
)
def test_torch_falls_back_on_the_result(tanh, overwrite):
    x = leaf(0.5)
    h = x * 1
    y = tanh(h)
    overwrite(h)
    first = slope(y, x, create_graph=True)
    assert (first.item(), slope(first, x).item()) == close((SLOPE, -2 * math.tanh(0.5) * SLOPE))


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
