"""nl.grad, against finite differences and PyTorch, and what the tape keeps and refuses."""

import weakref

import nonlin as nl
import numpy as np
import pytest
import torch
from arrays import activation_of, assert_close, assert_same_bits, every_case, every_type, normal
from random_graphs import random_function, random_inputs
from references import assert_is_gradient


def leaf(data, **options):
    return nl.Tensor(data, requires_grad=True, **options)


@pytest.mark.parametrize("seed", range(25))
def test_random_graphs(device, seed):
    arrays, function = random_inputs(seed), random_function(seed, device)
    leaves = [leaf(array, device=device) for array in arrays]
    gradients = nl.grad(function(*leaves), leaves)
    on_cpu = random_function(seed, "cpu")
    for index, gradient in enumerate(gradients):
        assert (gradient.shape, gradient.device) == (leaves[index].shape, leaves[index].device)

        def of_one(array, index=index):
            return on_cpu(*map(nl.Tensor, [*arrays[:index], array, *arrays[index + 1 :]])).numpy()

        assert_is_gradient(gradient.numpy(), of_one, arrays[index])


@every_case
def test_an_activation_is_differentiated_from_what_it_saves(case):
    activation, x, dy = activation_of(case), leaf(normal(50)), normal(50, seed=1)
    y = activation(x, **case.params)
    saturates = activation.__name__ in ("sigmoid", "tanh", "exp", "soft_relu", "hard_sigmoid")
    saved = {"y": y.numpy()} if activation.saves == "y" and not saturates else {"x": x.numpy()}
    expected = activation.backward(dy, **saved, **case.params)
    assert_same_bits(nl.grad(y, [x], dy)[0].numpy(), expected)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_probabilities_get_a_gradient(device, reduction):
    arrays = normal((2, 3, 4), np.float64), abs(normal((2, 3, 4), np.float64, 1))
    weight, options = np.array([1, 2, 0.5]), {"label_smoothing": 0.2, "reduction": reduction}
    theirs = [torch.tensor(array, requires_grad=True) for array in arrays]
    expected = torch.nn.functional.cross_entropy(*theirs, torch.tensor(weight), **options)
    ours = [leaf(array, device=device) for array in arrays]
    loss = nl.cross_entropy(*ours, axis=1, weight=nl.Tensor(weight, device=device), **options)
    wanted = torch.autograd.grad((expected**2).sum(), theirs)
    for got, gradient in zip(nl.grad(nl.square(loss).sum(), ours), wanted, strict=True):
        assert_close(got.numpy(), gradient.numpy(), np.float64)


@every_type
def test_a_gradient_has_its_inputs_type_and_device(device, dtype):
    x = leaf(np.ones((300, 300), dtype))
    wide = x.to(device) * nl.Tensor(np.float64([3]), device=device)
    assert_same_bits(nl.grad(wide.sum(), x)[0].numpy(), np.full(x.shape, 3, dtype))
    assert_close(nl.grad(x.mean(), x)[0].numpy(), np.full(x.shape, 1 / 90000), dtype)


def test_each_gradient_has_memory_of_its_own():
    a, b, unused, dy = leaf([1.0, 2.0]), leaf([3.0, 4.0]), leaf([5.0]), np.ones(2)
    middle = a + b
    for gradients in (
        nl.grad(middle, [a, b, middle, unused], dy),
        nl.grad(middle.sum(), [a, b, a, unused]),
    ):
        for index, gradient in enumerate(gradients):
            assert not gradient.requires_grad
            assert (gradient.numpy() == (index < 3)).all()
            gradient.assign(7)
    assert (dy == 1).all()


def test_passthrough_and_value_and_grad():
    x = leaf(normal((2, 3)))
    assert_same_bits(nl.grad(nl.softmax_passthrough(x), [x], x)[0].numpy(), x.numpy())
    loss, dlogits = nl.cross_entropy.value_and_grad(x, [0, 2])
    assert_same_bits(nl.grad(loss, [x])[0].numpy(), dlogits.numpy())
    with pytest.raises(NotImplementedError, match="first order"):
        nl.grad(dlogits.sum(), [x])


def test_no_grad_and_detach():
    x = leaf([2.0])
    with nl.no_grad():
        assert not (x * x).requires_grad
    assert nl.grad(x * x.detach(), [x])[0].item() == 2
    assert x.assign(x * x).requires_grad
    assert nl.grad(x * 1, [x])[0].item() == 1


@pytest.mark.parametrize(
    ("function", "keeps_x", "keeps_y"),
    [
        (nl.tanh, True, True),
        (nl.relu, False, True),
        (nl.gelu, True, False),
        (nl.round, False, False),
        (nl.axpb, False, False),
        (nl.softmax, False, True),
        (nl.softmax_passthrough, False, False),
        (nl.lrn, True, False),
        (lambda x: x * 2 + 1, False, False),
        (lambda x: x @ np.ones((2, 2)), False, False),
        (lambda x: x.mean(0), False, False),
    ],
)
def test_the_tape_keeps_only_what_an_op_saves(function, keeps_x, keeps_y):
    x = leaf(np.ones((2, 2))) + 1
    y = function(x)
    loss, memory = y.sum(), [weakref.ref(tensor.numpy().base) for tensor in (x, y)]
    del x, y
    assert [reference() is not None for reference in memory] == [keeps_x, keeps_y]
    del loss
    assert [reference() for reference in memory] == [None, None]


@pytest.mark.heavy
def test_a_long_tape():
    x = y = leaf(1.0)
    for _ in range(20_000):
        y = y + x
    assert nl.grad(y, [x])[0].item() == 20_001


@pytest.mark.parametrize(
    "overwrite",
    [
        lambda x: x.assign(0),
        lambda x: x.T.detach().assign(0),
        lambda x: nl.relu(x.detach(), out=x),
        lambda x: nl.capture(lambda: x.assign(0))(),
        lambda x: nl.capture(lambda x: x.assign(0))(x),
    ],
)
def test_a_saved_tensor_that_was_overwritten(device, overwrite):
    x = leaf(np.ones((2, 2)), device=device)
    from_x, from_y = nl.gelu(x).sum(), nl.tanh(x).sum()
    overwrite(x)
    with pytest.raises(RuntimeError, match=r"gelu saved its x, which .* has since overwritten"):
        nl.grad(from_x, [x])
    assert_close(nl.grad(from_y, [x])[0].numpy(), np.full((2, 2), np.cosh(1) ** -2), np.float64)


def test_only_the_memory_that_was_written_counts():
    flat = np.ones(4)
    x = leaf(flat[:2])
    loss = nl.square(x).sum()
    nl.Tensor(flat[2:]).assign(0)
    assert nl.grad(loss, [x])[0].numpy().tolist() == [2, 2]
    nl.Tensor(flat[1:]).assign(0)
    with pytest.raises(RuntimeError, match="overwritten"):
        nl.grad(loss, [x])


def test_a_taped_result_in_place():
    x = leaf([1.0, -1.0])
    hidden = x * 3
    assert nl.grad(nl.relu(hidden, out=hidden).sum(), [x])[0].numpy().tolist() == [3, 0]
    with pytest.raises(RuntimeError, match="overwritten"):
        nl.grad(nl.gelu(hidden, out=hidden).sum(), [x])
    view = hidden.T
    for out, message in ((x, "a gradient of its own"), (hidden, "views"), (view, "views")):
        with pytest.raises(ValueError, match=message):
            nl.exp(x, out=out)
    assert x.numpy().tolist() == [1, -1]


def test_out_with_a_view_that_would_keep_its_place_on_the_tape():
    x, plain = leaf([[1.0, 2.0]]), nl.Tensor(np.zeros((1, 2)))
    taped = x * 2
    views = [plain.reshape(-1), taped.T]
    for source, out in ((x, plain), (plain, taped)):
        with pytest.raises(ValueError, match="views"):
            nl.relu(source, out=out)
    views.clear()
    assert nl.relu(x, out=plain).requires_grad


def test_a_write_through_another_import_of_the_memory():
    theirs, x = torch.ones(2), leaf([1.0, 2.0])
    for saved, alias in ((nl.Tensor(theirs), theirs), (x, torch.from_dlpack(x))):
        loss = (saved * x).sum()
        nl.Tensor(alias).assign(9)
        with pytest.raises(RuntimeError, match="overwritten"):
            nl.grad(loss, [x])


def test_a_gradient_of_one_element_is_writable():
    x = leaf([1.0])
    assert nl.grad(x.sum(), [x])[0].assign(3).item() == 3


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: nl.grad(x.sum(), [x.detach()]), ValueError, r"inputs\[0\] needs no gradient"),
        (lambda x: nl.grad(x.detach().sum(), [x]), ValueError, "output needs no gradient"),
        (lambda x: nl.grad(x.sum(), [np.ones(2)]), TypeError, "expected a Tensor"),
        (lambda x: nl.grad(x * 2, [x]), ValueError, "one element, or a dy"),
        (lambda x: nl.grad(x * 2, [x], np.ones(3)), ValueError, "dy has shape"),
        (lambda x: nl.cross_entropy([[1, 2]], [0], weight=x), ValueError, "weight requires a"),
    ],
)
def test_misuse(call, error, message):
    with pytest.raises(error, match=message):
        call(leaf([1.0, 2.0]))


@every_type
@pytest.mark.parametrize("wrap", [lambda f: f, nl.capture], ids=["plain", "captured"])
def test_a_cast_is_on_the_tape(device, wrap, dtype):
    def step(x):
        cast = x.astype(dtype)
        return cast, *nl.grad(nl.square(cast).sum(), x)

    array = normal((3, 4)).T
    cast, gradient = wrap(step)(leaf(array, device=device))
    assert_same_bits(cast.numpy(), array.astype(dtype))
    assert_same_bits(gradient.numpy(), 2 * array.astype(dtype).astype(array.dtype))


def test_a_cast_is_a_copy_and_integers_have_no_gradient():
    x = leaf([1.5, -2.5])
    labels = x.astype(np.int32)
    assert (labels.numpy().tolist(), labels.dtype, labels.requires_grad) == ([1, -2], "i4", False)
    for tensor in (x, labels):
        assert_same_bits(tensor.astype(tensor.dtype).numpy(), tensor.numpy())
        assert not np.shares_memory(tensor.astype(tensor.dtype).numpy(), tensor.numpy())
    assert_same_bits(labels.astype("f2").numpy(), np.float16([1, -2]))
    for bad in (complex, "nonsense", None):
        with pytest.raises(TypeError, match=r"^astype: dtype is"):
            x.astype(bad)


def test_the_constructor_starts_a_new_leaf():
    w = leaf(np.float32([3]))
    wide = leaf(w, dtype="f8")
    assert [each.item() for each in nl.grad(wide * wide, [w, wide])] == [0, 6]


def test_the_tape_takes_the_gradient_of_an_infinite_exp(device):
    x = nl.Tensor(np.float32([100]), device=device, requires_grad=True)
    (dx,) = nl.grad((nl.exp(x) * 1e-30).sum(), [x])
    np.testing.assert_allclose(dx.numpy(), 1e-30 * np.exp(100.0), rtol=1e-6)
