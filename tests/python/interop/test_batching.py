"""A vmap is one call, which gives what the calls give one by one under PyTorch's plain autograd."""

import functools
import itertools
from unittest import mock

import jax
import jax.numpy as jnp
import nonlin as nl
import numpy as np
import pytest
import torch
import torch_support
from jax_support import quick_jit
from nonlin._ops import batching
from nonlin._ops.dispatch import call
from nonlin._ops.losses import cross_entropy_ops, linear_cross_entropy_ops
from nonlin._ops.norms import norm_ops
from torch import func
from torch.testing import assert_close
from torch_support import WEIGHTS, normal

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*(deprecated|not supported)")
CALLS = torch_support.CALLS | {
    "one head": (lambda *a: [nl.attention(*a, causal=True)], [(2, 2), (3, 2), (3, 4)]),
}
#: No kernel takes a matrix or class weights for each entry, or sums their gradients apart.
LOOPED = ("bilinear", "linear", "loss")


@pytest.fixture(autouse=True)
def _in_float64():
    with jax.enable_x64():
        yield


def total(function):
    return lambda *arrays: sum((result**3).sum() for result in function(*arrays))


def stacked(inputs, axes, scales):
    return [
        x if axis is None else torch.stack([x * scale for scale in scales], axis)
        for x, axis in zip(inputs, axes, strict=True)
    ]


def looped(function, axes):
    """The reference for vmap."""

    def each(*arrays):
        pairs = list(zip(arrays, axes, strict=True))
        size = next(x.shape[axis] for x, axis in pairs if axis is not None)
        calls = [
            function(*(x if axis is None else x.select(axis, i) for x, axis in pairs))
            for i in range(size)
        ]
        return [torch.stack(results) for results in zip(*calls, strict=True)]

    return each


def plain_grad(function, argnums):
    def gradient(*arrays):
        leaves = [x.view_as(x) if x.requires_grad else x.clone().requires_grad_() for x in arrays]
        wanted = [leaves[i] for i in argnums]
        return torch.autograd.grad(
            function(*leaves), wanted, create_graph=True, materialize_grads=True
        )

    return gradient


def transformed(vmap, grad, function, axes, arrays):
    """Values, the gradient of their sum, and each entry's own gradient."""
    every = tuple(range(len(arrays)))
    for each in axes[:-1]:
        function = vmap(function, each)
    mapped = vmap(function, axes[-1])
    return jax.tree.leaves(
        [
            mapped(*arrays),
            grad(total(mapped), every)(*arrays),
            vmap(grad(total(function), every), axes[-1])(*arrays),
        ]
    )


def choices(count):
    """Every argument mapped, each alone, and all but each. The batch is their last axis."""
    picks = {(-1,) * count}
    for i, (this, others) in itertools.product(range(count), [(-1, None), (None, -1)]):
        picks.add(tuple(this if n == i else others for n in range(count)))
    return sorted(picks - {(None,) * count}, key=str)


def in_jax(function, axes, arrays):
    step = quick_jit(functools.partial(transformed, jax.vmap, jax.grad, function, axes))
    return [torch.tensor(np.asarray(y)) for y in step([x.numpy() for x in arrays])]


def in_torch(function, axes, arrays):
    return transformed(func.vmap, func.grad, function, axes, arrays)


def compare(library, function, inputs, axes):
    for level, scales in zip(axes, [(1, -1, 0.5), (0.7, 2)], strict=False):
        inputs = stacked(inputs, level, scales)
    expected = transformed(looped, plain_grad, function, axes, inputs)
    assert_close(library(function, axes, inputs), expected, equal_nan=True, rtol=1e-9, atol=1e-11)


@pytest.mark.parametrize("name", CALLS)
def test_every_function_in_torch(name):
    function, shapes = CALLS[name]
    picks = choices(len(shapes))
    with mock.patch.object(batching, "Looped", wraps=batching.Looped) as loops:
        for axes in picks:
            compare(in_torch, function, normal(*shapes), [axes])
        for axes in {(picks[0], picks[-1]), (picks[-1], picks[len(picks) // 2])}:
            compare(in_torch, function, normal(*shapes), axes)
    assert not loops.called or (name.startswith(LOOPED) and name != "losses")


@pytest.mark.heavy
@pytest.mark.parametrize(
    "name",
    ["loss", "probabilities, value_and_grad", "binary loss", "linear loss", "layer_norm", "prelu"],
)
def test_nested_maps_in_jax(name):
    function, shapes = CALLS[name]
    picks = choices(len(shapes))
    compare(in_jax, function, normal(*shapes), [picks[-1], picks[len(picks) // 2]])


@pytest.mark.parametrize("name", CALLS)
def test_jax_has_one_step_for_a_batch(name):
    function, shapes = CALLS[name]
    arrays = [jax.ShapeDtypeStruct((5, *shape), float) for shape in shapes]
    steps = [eqn.primitive.name for eqn in jax.make_jaxpr(jax.vmap(function))(*arrays).eqns]
    assert steps.count("nonlin_call") == 1


@pytest.mark.parametrize("name", ["loss", "binary loss", "lrn within", "layer_norm", "linear loss"])
def test_second_derivatives_of_a_batch(name):
    function, shapes = CALLS[name]
    every, axes = tuple(range(len(shapes))), (0,) * len(shapes)
    inputs = stacked(normal(*shapes), axes, (1, -0.5))
    found = func.hessian(total(func.vmap(function)), every)(*inputs)
    expected = torch.autograd.functional.hessian(total(looped(function, axes)), tuple(inputs))
    assert_close(found, expected)
    each = func.vmap(func.hessian(total(function), -1))(*inputs)
    assert_close(each[1], func.hessian(total(function), -1)(*(x[1] for x in inputs)))


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("weight", [None, torch.tensor(WEIGHTS, dtype=torch.float64)])
@pytest.mark.parametrize("rows", [(), (4,), (2, 0)])
def test_each_entry_has_a_loss_of_its_own(reduction, weight, rows):
    """PyTorch's own loss is the reference. All rows of the first entry are ignored."""
    x, matrix = normal((20, *rows, 2), (3, 2))
    labels = torch.randint(-1, 3, (20, *rows), generator=torch.Generator().manual_seed(0))
    labels[0] = -1
    options = {"ignore_index": -1, "reduction": reduction, "label_smoothing": 0.1}

    def theirs(x, matrix, labels):
        logits, flat = (x @ matrix.T).reshape(-1, 3), labels.flatten()
        loss = torch.nn.functional.cross_entropy(logits, flat, weight, **options)
        return [loss.reshape(rows if reduction == "none" else ())]

    def apart(x, matrix, labels):
        return [nl.cross_entropy(x @ matrix.T, labels, axis=-1, weight=weight, **options)]

    def fused(x, matrix, labels):
        return [nl.linear_cross_entropy(x, matrix, labels, class_weight=weight, **options)]

    def results(vmap, function):
        def mapped(x, matrix):
            return vmap(function, (0, None, 0))(x, matrix, labels)[0]

        # The mean of no rows is NaN, and has no gradient to compare.
        is_scored = torch.stack([(each >= 0).any() for each in labels])
        gradient = plain_grad(lambda *arrays: (mapped(*arrays)[is_scored] ** 2).sum(), (0, 1))
        dx, dmatrix = gradient(x, matrix)
        return mapped(x, matrix), dx[is_scored], dmatrix

    def reference(x, matrix, labels):
        loss = theirs(x, matrix, labels)[0]
        return [loss if (labels >= 0).any() else loss.detach() + 0 * x.sum()]

    expected = results(looped, reference)
    for function in (apart, fused):
        with mock.patch.object(batching, "Looped", wraps=batching.Looped) as loops:
            assert_close(results(func.vmap, function), expected, equal_nan=True)
        assert loops.called == (function is apart and weight is not None and reduction == "mean")


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("rows", [(), (3,), (700,)], ids=str)
def test_members_and_entries_on_every_backend(kernels, dtype, rows):
    """A long sum is not rounded on the way, and the largest members take calls of their own."""
    rng = np.random.default_rng(0)
    x, dy = rng.standard_normal((2, 2, 3, *rows, 8)).astype(dtype)
    weight, labels = rng.standard_normal((3, 8)).astype(dtype), rng.integers(8, size=x.shape[:-1])
    wide = [torch.tensor(array, dtype=torch.float64) for array in (x, weight, weight * 0)]
    dy = abs(dy)

    def plain_norm(x, weight, bias):
        shape = (3, *[1] * len(rows), 8)
        return torch.nn.functional.layer_norm(x, [8]) * weight.view(shape) + bias.view(shape)

    y, backward = func.vjp(plain_norm, *wide)
    options = {"ensemble_axes": (-2 - len(rows),)}
    values = {"x": x, "weight": weight, "bias": weight * 0}
    found = call(norm_ops.Forward("norm", True, 1e-5, -1, **options), values, {})
    op = norm_ops.Backward("norm", True, 1e-5, -1, tuple(values), **options)
    found |= call(op, values | {"dy": dy}, {})
    expected = [y, *backward(torch.tensor(dy, dtype=torch.float64))]

    op = cross_entropy_ops.Forward("loss", -1, -1, 0.0, "mean", batch_rank=2)
    found["loss"] = call(op, {"logits": x, "target": labels}, {})["out"]
    op = linear_cross_entropy_ops.Forward("fused", -1, 0.0, 1.0, None, "mean", batch_rank=2)
    values = {"x": x, "weight": np.eye(8, dtype=dtype), "target": labels}
    found["fused"] = call(op, values, {})["out"]
    losses = -wide[0].log_softmax(-1).gather(-1, torch.tensor(labels)[..., None])
    expected += [losses.reshape(2, 3, -1).mean(-1)] * 2
    for (name, result), wanted in zip(found.items(), expected, strict=True):
        assert result.dtype == dtype
        bound = (1 if dtype == np.float16 else 8) * np.finfo(dtype).eps * float(wanted.abs().max())
        np.testing.assert_allclose(result, wanted.numpy(), 0, bound, err_msg=name)


def test_a_mean_stays_in_range():
    logits = jnp.float32([[[3e38, -3e38], [0, 0], [0, 0]], [[3e38, 0]] * 3])
    means = jax.vmap(lambda x: nl.cross_entropy(x, [1, 1, 1]))(logits)
    np.testing.assert_allclose(means, [2e38, 3e38], 1e-6)
    means = jax.vmap(lambda x: nl.sigmoid_cross_entropy(x, jnp.zeros_like(x)))(logits[..., 0])
    np.testing.assert_allclose(means, [1e38, 3e38], 1e-6)


@pytest.mark.parametrize("name", ["loss", "bilinear", "layer_norm", "linear loss"])
def test_an_empty_batch(name):
    function, shapes = CALLS[name]
    inputs = [torch.empty(0, *shape) for shape in shapes]

    def gradient(*arrays):
        results, backward = func.vjp(function, *arrays)
        return backward(results)

    gradients = func.vmap(gradient)(*inputs)
    assert [dx.shape for dx in gradients] == [x.shape for x in inputs]


def test_a_bad_call_in_a_loop():
    x, labels = torch.zeros(40, 2, 3), torch.zeros(40, 2, dtype=torch.int64)
    labels[-1, 1] = 3
    with pytest.raises(ValueError, match=r"target\[1\] is 3"):
        func.vmap(functools.partial(nl.cross_entropy, weight=WEIGHTS))(x, labels)
    with pytest.raises(ValueError, match=r"x2 has shape \(2, 3\)"):
        func.vmap(nl.bilinear)(x, x, torch.zeros(40, 1, 3, 4))


def test_a_loop_can_be_stored():
    from torch.fx.experimental.proxy_tensor import make_fx

    function, shapes = CALLS["bilinear, tanh"]
    axes = (0, 0, None, None)
    inputs = stacked(normal(*shapes), axes, (1, 2))
    gradient = func.grad(total(function), (0, 2))
    graph = make_fx(lambda *arrays: func.vmap(gradient, axes)(*arrays), tracing_mode="fake")(
        *inputs
    )
    assert "batching.Looped" in graph.code
    assert_close(list(graph(*inputs)), looped(gradient, axes)(*inputs))


@pytest.mark.parametrize("name", ["loss", "bilinear, tanh", "rms_norm"])
def test_the_older_vmap_of_autograd(name):
    function, shapes = CALLS[name]
    inputs, functional = tuple(normal(*shapes)), torch.autograd.functional

    def jacobian_of(vectorize, *arrays):
        return functional.jacobian(lambda *a: function(*a)[0], arrays, True, vectorize=vectorize)

    assert_close(
        *(
            functional.jacobian(functools.partial(jacobian_of, each), inputs, vectorize=each)
            for each in (True, False)
        )
    )
