"""Every function under shard_map on two devices, against PyTorch's autograd on each shard."""

import contextlib
import functools
from unittest import mock

import nonlin as nl
import numpy as np
import pytest

jax, torch = pytest.importorskip("jax"), pytest.importorskip("torch")

import jax.numpy as jnp  # noqa: E402
import torch_support  # noqa: E402
from jax.sharding import AxisType, Mesh, NamedSharding  # noqa: E402
from jax.sharding import PartitionSpec as P  # noqa: E402
from jax_support import quick_jit  # noqa: E402
from nonlin._interop.jax import traced  # noqa: E402


def every_activation(x):
    inside_every_domain = 0.1 + 0.8 * x * x / (1 + x * x)
    stack = torch.stack if isinstance(x, torch.Tensor) else jnp.stack
    return [stack([activation(inside_every_domain) for activation in nl.ACTIVATIONS.values()])]


CALLS = torch_support.CALLS | {"activations": (every_activation, [(3,)])}
ROWS = np.array([[1.0, 7.0], [7.0, 1.0]])


@pytest.fixture(autouse=True)
def _in_float64():
    with jax.enable_x64():
        yield


def mesh_of(shape=(2,), names=("i",), kind=AxisType.Auto):
    return Mesh(np.reshape(jax.devices("cpu"), shape), names, (kind,) * len(names))


def test_the_calls_leave_no_function_out():
    with mock.patch.object(traced, "call", wraps=traced.call) as spy:
        for function, shapes in CALLS.values():
            jax.eval_shape(function, *(jax.ShapeDtypeStruct(shape, float) for shape in shapes))
    called = {call.args[0].function.partition(".")[0] for call in spy.call_args_list}
    assert called == {each.__name__ for each in vars(nl).values() if hasattr(each, "backward")}


def derivatives(library, function, inputs):
    """Values, forward mode, gradients, and the Hessian times a vector in both modes."""
    gradient = library.grad(lambda inputs: sum((y**3).sum() for y in function(*inputs)))

    def slope(varied):
        return sum((dx * x).sum() for dx, x in zip(gradient(varied), inputs, strict=True))

    return (
        library.jvp(function, inputs, inputs),
        library.jvp(gradient, (inputs,), (inputs,)),
        library.grad(slope)(inputs),
    )


@pytest.mark.heavy
@pytest.mark.filterwarnings("ignore:.*torch.jit.*(deprecated|not supported)")
@pytest.mark.parametrize(
    ("name", "check_vma"),
    [(name, True) for name in CALLS]
    # Without the check, JAX itself sums a shared gradient, in the same way for every function.
    + [pytest.param(n, False, marks=[pytest.mark.slow] * (n != "rms_norm")) for n in CALLS],
)
def test_every_function(name, check_vma):
    function, shapes = CALLS[name]
    # One argument is sharded and the others are shared. Each of them is shared in one of the runs.
    sharded = 0 if check_vma else len(shapes) - 1
    inputs = tuple(
        torch_support.normal(*[(2, *s) if i == sharded else s for i, s in enumerate(shapes)])
    )

    def on_shard(index, *arrays):
        return [
            y[None]
            for y in function(*(x[index] if i == sharded else x for i, x in enumerate(arrays)))
        ]

    def shard_by_shard(*arrays):
        return [
            torch.cat(pair) for pair in zip(on_shard(0, *arrays), on_shard(1, *arrays), strict=True)
        ]

    mapped = jax.shard_map(
        lambda *arrays: on_shard(0, *arrays),
        mesh=mesh_of(),
        in_specs=tuple(P("i") if i == sharded else P() for i in range(len(shapes))),
        out_specs=P("i"),
        check_vma=check_vma,
    )
    step = quick_jit(functools.partial(derivatives, jax, mapped))
    found = step(tuple(x.numpy() for x in inputs))
    expected = derivatives(torch.func, shard_by_shard, inputs)
    np.testing.assert_allclose(flat(found), flat(expected), 1e-9, 1e-9, equal_nan=False)


def flat(tree):
    return np.concatenate([np.ravel(np.asarray(leaf)) for leaf in jax.tree.leaves(tree)])


@pytest.mark.parametrize(
    ("kind", "is_jitted"),
    [(AxisType.Auto, False), (AxisType.Auto, True), (AxisType.Explicit, True)],
)
def test_a_shared_weight_gets_the_sum_of_the_shards_gradients(kind, is_jitted):
    mesh = mesh_of((2, 1), ("i", "j"), kind)

    @jax.shard_map(mesh=mesh, in_specs=(P(), P("i")), out_specs=P())
    def loss(w, x):
        return jax.lax.psum(nl.rms_norm(x, w, eps=0).sum(), "i")

    @jax.shard_map(mesh=mesh, in_specs=(P(), P("i")), out_specs=P())
    def inside(w, x):
        return jax.grad(lambda w: nl.rms_norm(x, w, eps=0).sum())(w)

    x = jax.device_put(ROWS, NamedSharding(mesh, P("i")))
    with jax.set_mesh(mesh) if kind == AxisType.Explicit else contextlib.nullcontext():
        for gradient in (jax.grad(loss), inside):
            found = (jax.jit(gradient) if is_jitted else gradient)(jnp.ones(2), x)
            np.testing.assert_allclose(found, [1.6, 1.6])


@pytest.mark.heavy
def test_a_result_varies_only_if_an_argument_does():
    with pytest.raises(ValueError, match="out_specs"):
        jax.shard_map(nl.relu, mesh=mesh_of(), in_specs=P("i"), out_specs=P())(ROWS)
    shared = jax.shard_map(nl.square, mesh=mesh_of(), in_specs=P(), out_specs=P())
    np.testing.assert_array_equal(jax.jit(jax.grad(lambda x: shared(x).sum()))(ROWS), 2 * ROWS)


@pytest.mark.heavy
def test_other_transforms_inside_and_outside():
    def plain_norm(x, w, eps):
        return w * x / jnp.sqrt((x * x).mean(-1, keepdims=True) + eps)

    def second_derivatives(norm):
        @jax.shard_map(mesh=mesh_of(), in_specs=(P(), P("i")), out_specs=P())
        def loss(w, x):
            layer = jax.checkpoint(
                lambda h, _: (jax.vmap(lambda row: norm(row, w, eps=1))(h), None)
            )
            y, _ = jax.lax.scan(layer, x, length=2)
            return jax.lax.psum((jax.jacfwd(lambda w: norm(y, w, eps=1))(w) ** 3).sum(), "i")

        return quick_jit(jax.hessian(loss, (0, 1)))(np.array([0.5, 2.0]), ROWS)

    np.testing.assert_allclose(
        flat(second_derivatives(nl.rms_norm)), flat(second_derivatives(plain_norm)), 1e-9
    )


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("spec", [P("i"), P(None, "i")], ids=["rows", "columns"])
def test_a_sharded_array_outside_shard_map(kind, spec):
    mesh = mesh_of(kind=kind)
    with jax.set_mesh(mesh):
        step = jax.grad(lambda w, x: nl.rms_norm(x, w, eps=0).sum(), (0, 1))
        dw, dx = jax.jit(step)(jnp.ones(2), jax.device_put(ROWS, NamedSharding(mesh, spec)))
    np.testing.assert_allclose(dw, [1.6, 1.6])
    np.testing.assert_allclose(dx, [[0.168, -0.024], [-0.024, 0.168]])
