"""Every function under the transforms of PyTorch and JAX, against PyTorch's plain autograd."""

import jax
import jax.numpy as jnp
import nonlin as nl
import numpy as np
import pytest
import torch
from arithmetic import Exact, mp
from jax_support import quick_jit
from records import DEFAULT_CASES, Case
from torch import func
from torch.autograd.functional import hessian, jacobian
from torch.testing import assert_close
from torch_support import CALLS, normal

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*(deprecated|not supported)")
every_call = pytest.mark.parametrize("name", CALLS)
SWEPT = [Case(c.record, args) for c in DEFAULT_CASES for args in (c.args, *c.record.swept)]


@pytest.fixture(autouse=True)
def _in_float64():
    with jax.enable_x64():
        yield


def called(name):
    function, shapes = CALLS[name]
    return (lambda *a: tuple(function(*a))), tuple(normal(*shapes)), tuple(range(len(shapes)))


def total(function):
    return lambda *arrays: sum((result**3).sum() for result in function(*arrays))


def batches(inputs):
    """With every argument mapped, and then with each alone."""
    for axes in {
        (-1,) * len(inputs),
        *(tuple(-1 if i == n else None for i in range(len(inputs))) for n in range(len(inputs))),
    }:
        calls = [
            [x if axis is None else x * scale for x, axis in zip(inputs, axes, strict=True)]
            for scale in (1, -1, 0.5)
        ]
        stacked = [
            each[0] if axis is None else torch.stack(each, -1)
            for axis, *each in zip(axes, *calls, strict=True)
        ]
        yield axes, stacked, calls


def one_by_one(function, calls):
    return tuple(map(torch.stack, zip(*(function(*each) for each in calls), strict=True)))


def to_jax(tree):
    return jax.tree.map(lambda tensor: jax.device_put(tensor.numpy()), tree)


def to_torch(tree):
    return jax.tree.map(lambda array: torch.tensor(np.asarray(array)), tree)


@every_call
def test_torch_func(name):
    function, inputs, every = called(name)
    for axes, stacked, calls in batches(inputs):
        assert_close(
            func.vmap(function, axes)(*stacked), one_by_one(function, calls), equal_nan=True
        )
    expected = jacobian(function, inputs)
    assert_close(func.jacrev(function, every)(*inputs), expected)
    assert_close(func.jacfwd(function, every)(*inputs), expected)
    assert_close(func.hessian(total(function), every)(*inputs), hessian(total(function), inputs))


@pytest.mark.heavy
@every_call
def test_jax(name):
    function, inputs, every = called(name)
    axes, stacked, calls = max(batches(inputs), key=lambda batch: batch[0].count(None))

    @quick_jit
    def transformed(inputs, stacked):
        transforms = jax.jacrev, jax.jacfwd
        derived = [transform(function, every)(*inputs) for transform in transforms]
        mapped = jax.vmap(function, axes)(*stacked)
        return function(*inputs), mapped, *derived, jax.hessian(total(function), every)(*inputs)

    first = jacobian(function, inputs)
    expected = (
        function(*inputs),
        one_by_one(function, calls),
        first,
        first,
        hessian(total(function), inputs),
    )
    assert_close(to_torch(transformed(*to_jax((inputs, stacked)))), expected, equal_nan=True)


@pytest.mark.parametrize("case", SWEPT, ids=str)
def test_third_and_fourth_derivatives(case):
    activation = nl.ACTIVATIONS[case.record.name].with_params(**case.params)
    points = [x for x in (-7.3, -0.7, 0.2, 0.8, 2.6) if np.isfinite(activation(x))]
    x = torch.tensor(points, dtype=torch.float64, requires_grad=True)
    args = [arg if isinstance(arg, str) else mp.mpf(arg) for arg in case.args]
    result = activation(x)
    for order in range(1, 5):
        (result,) = torch.autograd.grad((result + 0 * x**9).sum(), x, create_graph=True)
        if order > 2:
            exact = [
                mp.diff(lambda x: case.record.second(Exact, x, *args), p, order - 2) for p in points
            ]
            np.testing.assert_allclose(result.detach(), np.array(exact, float), 1e-9, 1e-14)


@pytest.mark.parametrize("name", [name for name, f in nl.ACTIVATIONS.items() if f.saves == "y"])
def test_third_derivatives_from_y(name):
    ddx, dy, x = normal(*[(4,)] * 3)
    y = nl.ACTIVATIONS[name](x.abs() + 0.1).requires_grad_()
    assert torch.autograd.gradcheck(lambda y: nl.ACTIVATIONS[name].double_backward(ddx, dy, y=y), y)


def test_jax_keeps_our_tails_and_our_backward():
    x = jnp.float32(-10)
    for slope in (jax.grad(nl.gelu), jax.jit(jax.grad(nl.gelu)), jax.jacfwd(nl.gelu)):
        assert slope(x) == nl.gelu.backward(1.0, x=np.float32(-10)) != 0
    logits = jnp.float32([[[30, 0]]])
    for gradient in (
        jax.grad(lambda x: jax.vmap(lambda x: nl.cross_entropy(x, [0]))(x).sum()),
        jax.vmap(jax.grad(lambda x: nl.cross_entropy(x, [0]))),
    ):
        np.testing.assert_allclose(gradient(logits)[0, 0], [-np.exp(-30), np.exp(-30)], 1e-5)


@pytest.mark.heavy
@pytest.mark.parametrize("dtype", [jnp.float64, jnp.bfloat16])
def test_scan_and_checkpoint(dtype):
    def loss(activation, softmax, weights):
        step = jax.checkpoint(lambda h, w: (softmax(activation(h @ w)), None))
        return (jax.lax.scan(step, weights[0], weights)[0] ** 2).sum()

    weights = to_jax(normal((3, 4, 4))[0]).astype(dtype)
    ours, theirs = (
        jax.jit(jax.value_and_grad(lambda w, pair=pair: loss(*pair, w)))(weights)
        for pair in ((nl.silu, nl.softmax), (jax.nn.silu, jax.nn.softmax))
    )
    for found, expected in zip(ours, theirs, strict=True):
        assert found.dtype == dtype
        np.testing.assert_allclose(
            found.astype(float),
            expected.astype(float),
            atol=1e-12 if dtype == jnp.float64 else 0.05,
        )


def test_a_bad_call_fails_as_it_is_traced():
    with pytest.raises(ValueError, match="softplus: beta is -1"):
        jax.eval_shape(lambda x: nl.softplus(x, -1), jnp.ones(2))
    with pytest.raises(TypeError, match="out is given beside a JAX tracer"):
        jax.jit(lambda x: nl.relu(x, out=np.ones(2)))(jnp.ones(2))


def test_forward_mode_leaves_out_the_entries_of_xlogy_that_it_does_not_vary():
    x, y = (
        torch.ones(4, dtype=torch.float64),
        torch.tensor([0, np.inf, -1, np.e], dtype=torch.float64),
    )
    expected = torch.diag(y.log())
    for transform in (func.jacfwd, func.jacrev):
        assert_close(transform(nl.xlogy)(x, y), expected, equal_nan=True)
    for transform in (jax.jacfwd, jax.jacrev):
        assert_close(
            to_torch(jax.jit(transform(nl.xlogy))(*to_jax((x, y)))), expected, equal_nan=True
        )
