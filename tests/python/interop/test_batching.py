"""A vmap is one call, which gives what the calls give one by one under PyTorch's plain autograd."""

import contextlib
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
from nonlin._ops import rows as rows_module
from nonlin._ops.dispatch import call
from nonlin._ops.losses import chunked_loss, cross_entropy_ops, linear_cross_entropy_ops
from nonlin._ops.norms import norm_ops
from torch import func
from torch.testing import assert_close
from torch_support import WEIGHTS, normal

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*(deprecated|not supported)")
CALLS = torch_support.CALLS | {
    "one head": (lambda *a: [nl.attention(*a, causal=True)], [(2, 2), (3, 2), (3, 4)]),
    "linear, no class weights": (
        lambda x, weight, bias: [
            nl.linear_cross_entropy(x, weight, [[2, -100], [0, 1]], bias=bias)
        ],
        [(2, 2, 2), (3, 2), (3,)],
    ),
}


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
        assert not loops.called or name.startswith(("bilinear", "linear loss"))
        for axes in {(picks[0], picks[-1]), (picks[-1], picks[len(picks) // 2])}:
            compare(in_torch, function, normal(*shapes), axes)
    assert not loops.called or name.startswith(("bilinear", "linear"))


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


@pytest.mark.parametrize(
    "name",
    ["loss", "binary loss", "lrn within", "layer_norm", "linear loss", "linear, no class weights"],
)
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
        assert not loops.called


@contextlib.contextmanager
def loss_kernels():
    """Lists the calls of those kernels that compute, and are not just recorded."""
    calls, run = [], rows_module.run

    def counted(backend, struct, *args, **options):
        if "cross_entropy" in struct and options.get("reduction") != "divisor":
            calls.extend([struct] * isinstance(args[2], np.ndarray))
        run(backend, struct, *args, **options)

    with mock.patch.object(rows_module, "run", counted):
        yield calls


def each_with_its_gradient(library, loss, axes, argnums, arrays):
    if library == "torch":
        gradients, value = func.vmap(func.grad_and_value(loss, argnums), axes)(*arrays)
        return [value, *gradients]
    step = quick_jit(jax.vmap(jax.value_and_grad(loss, argnums), axes))
    found = step(*(x.numpy() for x in arrays))
    return [torch.tensor(np.asarray(y)) for y in jax.tree.leaves(found)]


@pytest.mark.parametrize("library", ["torch", "jax"])
@pytest.mark.parametrize("smoothing", [0.0, 0.2])
def test_weighted_means_take_one_kernel_each_way(library, smoothing):
    (x,), weight = normal((9, 4, 3)), np.array([0.01, 0, 70])
    labels = torch.randint(3, (9, 4), generator=torch.Generator().manual_seed(0))
    labels[:, 0], labels[::2, 1] = 0, -100

    def theirs(x, labels):
        options = {"weight": torch.tensor(weight), "label_smoothing": smoothing}
        return torch.nn.functional.cross_entropy(x, labels, **options)

    ours = functools.partial(nl.cross_entropy, weight=weight, label_smoothing=smoothing)
    with loss_kernels() as calls:
        found = each_with_its_gradient(library, ours, 0, (0,), [x, labels])
    assert len(calls) == 2
    assert_close(found, each_with_its_gradient("torch", theirs, 0, (0,), [x, labels]))


def assert_means_of_one_class(weight, logit):
    """An entry's labels are of one class, so its mean is the unweighted one."""
    logits = np.float32([[[-logit, logit], [0, 0], [0, 0]], [[logit, -logit], [0, 0], [0, 0]]])
    op = cross_entropy_ops.ValueAndGrad("loss", -1, -1, 0.0, "mean", batch_rank=1)
    labels, slopes = np.uint8([[0] * 3, [1] * 3]), np.array([[-2, 2], [-1, 1], [-1, 1]]) / 6
    found = call(op, {"logits": logits, "target": labels, "weight": np.float32(weight)}, {})
    np.testing.assert_allclose(found["out"], [2 * (logit + np.log(2)) / 3] * 2, 1e-6)
    np.testing.assert_allclose(found["dlogits"], [slopes, -slopes], 1e-6)


def test_weighted_means_take_any_weights(kernels):
    """The first calls are enough for a plan, which must not keep what it has read of them."""
    for weight in [(1, 2)] * 20 + [(3, 1), (1e-30, 1e30), (3e38, 1e-44)]:
        assert_means_of_one_class(weight, 20)


def test_fused_means_whose_weights_are_far_apart(kernels):
    options = "fused", -1, 0.0, 1.0, None, "mean"
    values = {"x": np.zeros((2, 1, 2), np.float32), "weight": np.eye(2, dtype=np.float32)}
    values |= {"target": np.array([[0], [1]]), "class_weight": np.float32([1e-30, 1e30])}
    found = call(linear_cross_entropy_ops.Forward(*options, batch_rank=1), values, {})
    np.testing.assert_allclose(found["out"], np.log([2, 2]), 1e-6)
    op = linear_cross_entropy_ops.Backward(*options, need=("x",), batch_rank=1)
    found = call(op, values | {"dloss": 1.0}, {})
    np.testing.assert_allclose(found["x"], [[[-0.5, 0.5]], [[0.5, -0.5]]], 1e-6)


@pytest.mark.parametrize("weight", [(1, 6e4), (2e-5, 3)], ids=str)
def test_weighted_means_stay_in_range(weight):
    assert_means_of_one_class(weight, 3e38)


def test_jax_does_not_copy_a_weight_for_each_of_its_gradients():
    x, weight, bias = (each.numpy() for each in normal((64, 8), (8,), (8,)))

    def gradients(norm):
        each = jax.grad(lambda *arrays: (norm(*arrays) ** 3).sum(), (1, 2))
        return jax.vmap(each, (0, None, None))

    def with_its_own_gradient(norm):
        found, backward = jax.vjp(gradients(norm), x, weight, bias)
        return (
            found,
            backward(found),
            jax.vmap(gradients(norm), 0)(x[None], weight[None], bias[None]),
        )

    def plain(x, weight, bias):
        return (x - x.mean()) / jnp.sqrt(x.var() + 1e-5) * weight + bias

    steps = jax.make_jaxpr(gradients(nl.layer_norm))(x, weight, bias).eqns
    backward = [step for step in steps if step.primitive.name == "nonlin_call"][-1]
    assert sorted(each.aval.ndim for each in backward.invars) == [1, 1, 2, 2]
    found, expected = (
        jax.tree.leaves(quick_jit(functools.partial(with_its_own_gradient, norm))())
        for norm in (nl.layer_norm, plain)
    )
    for result, wanted in zip(found, expected, strict=True):
        np.testing.assert_allclose(result, wanted, 1e-9, 1e-11)


@pytest.mark.parametrize("library", ["torch", "jax"])
@pytest.mark.parametrize("axes", [(0, None, None, 0), (0, 0, 0, 0), (None, None, 0, 0)], ids=str)
def test_an_output_layer_for_each_example_takes_one_kernel_each_way(library, axes):
    arrays = normal((9, 4, 2), (9, 3, 2), (9, 3))
    arrays.append(torch.randint(3, (9, 4), generator=torch.Generator().manual_seed(0)))
    arrays[-1][::2, 1] = arrays[-1][[0, 4]] = -100
    arrays = [x if axis == 0 else x[0] for x, axis in zip(arrays, axes, strict=True)]

    def theirs(x, weight, bias, labels):
        return torch.nn.functional.cross_entropy(x @ weight.T + bias, labels, reduction="sum")

    def ours(x, weight, bias, labels):
        return nl.linear_cross_entropy(x, weight, labels, bias=bias, reduction="sum")

    with loss_kernels() as calls:
        found = each_with_its_gradient(library, ours, axes, (0, 1, 2), arrays)
    assert len(calls) == 2
    assert_close(found, each_with_its_gradient("torch", theirs, axes, (0, 1, 2), arrays))


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("chunk", [700, 2500])
@pytest.mark.parametrize("shapes", [((5, 4, 2), (5, 4)), ((4, 2), (5, 4)), ((5, 4, 2), (4,))])
def test_members_across_chunks_and_panels(kernels, monkeypatch, dtype, chunk, shapes):
    """A chunk holds a part of a member, or several. One member has no labels."""
    for name in ("ON_CPU", "ON_GPU"):
        monkeypatch.setattr(chunked_loss, name, chunked_loss.Budget(chunk, 32, 32))
    rng = np.random.default_rng(0)
    layer = [rng.standard_normal(shape).astype(dtype) for shape in ((5, 4, 2), *shapes)]
    labels = rng.integers(-1, 4, (5, 4))
    labels[2] = -1

    def plain(x, weight, bias):
        logits, target = (x @ weight.mT + bias[..., None, :]).mT, torch.tensor(labels)
        options = {"ignore_index": -1, "reduction": "none"}
        return torch.nn.functional.cross_entropy(logits, target, **options).sum(1)

    loss, backward = func.vjp(plain, *(torch.tensor(x, dtype=torch.float64) for x in layer))
    need = ("x", "weight", "bias")
    op = linear_cross_entropy_ops.Forward(
        "fused", -1, 0.0, 1.0, None, "sum", need=need, batch_rank=1, is_ensemble=True
    )
    found = call(op, dict(zip(need, layer, strict=True), target=labels), {})
    for result, wanted in zip(found.values(), [loss, *backward(loss * 0 + 1)], strict=True):
        bound = (1 if dtype == np.float16 else 8) * np.finfo(dtype).eps * float(wanted.abs().max())
        np.testing.assert_allclose(result, wanted.numpy(), 0, bound)


@pytest.mark.parametrize("shapes", [((2,), (5, 1)), ((5, 3, 2), (5, 3))])
def test_a_bad_weight_is_not_taken_for_an_ensemble(shapes):
    x, weight, bias = normal((4, 2), *shapes)
    with pytest.raises(ValueError, match="weight has shape"):
        func.vmap(lambda bias: nl.linear_cross_entropy(x, weight, [0] * 4, bias=bias))(bias)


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


@pytest.mark.parametrize(
    "name", ["loss", "bilinear", "layer_norm", "linear loss", "linear log_probs"]
)
def test_an_empty_batch(name):
    function, shapes = CALLS[name]
    inputs = [torch.empty(0, *shape) for shape in shapes]

    def gradient(*arrays):
        results, backward = func.vjp(function, *arrays)
        return backward(results)

    gradients = func.vmap(gradient)(*inputs)
    assert [dx.shape for dx in gradients] == [x.shape for x in inputs]


def test_a_bad_call_in_a_batch():
    x, labels = torch.zeros(40, 2, 3), torch.zeros(40, 2, dtype=torch.int64)
    labels[-1, 1] = 3
    with pytest.raises(ValueError, match=r"target\[39, 1\] is 3"):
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
