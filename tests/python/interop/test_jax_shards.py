"""Every function on two devices, under shard_map and under a plain jit."""

import contextlib
import functools
import itertools
import re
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
from nonlin._interop.jax import meshes, traced  # noqa: E402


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


def on_shards(function, arrays, specs, kind):
    """The results, and the collectives other than sums that their program has."""
    mesh = mesh_of(kind=kind)
    placed = [jax.device_put(x, NamedSharding(mesh, s)) for x, s in zip(arrays, specs, strict=True)]
    with jax.set_mesh(mesh) if kind == AxisType.Explicit else contextlib.nullcontext():
        compiled = quick_jit(function).lower(*placed).compile()
    moves = re.findall(r"all-gather|all-to-all|collective-permute", compiled.as_text())
    return compiled(*placed), moves


def with_gradients(function):
    def both(*arrays):
        results, backward = jax.vjp(function, *arrays)
        gradients = backward(results)
        return results, [dx for dx in gradients if dx.dtype != jax.dtypes.float0]

    return both


LABELS = np.array([[0, -100, 2, 1], [-100, -100, -100, 3]]).T
CLASS_WEIGHTS = np.array([0.5, 2, 1, 3, 1, 1])
#: Each takes x of shape (4, 2, 6), labels for its rows, and a weight of shape (6, 6).
ON_ROWS = {
    "gelu": lambda x, labels, w: nl.gelu(x),
    "softmax": lambda x, labels, w: nl.softmax(x, where=labels[..., None] != w[0]),
    "logsumexp": lambda x, labels, w: nl.logsumexp(x, -1, keepdims=True),
    "prelu": lambda x, labels, w: nl.prelu(x, w[None, :1]),
    "layer_norm": lambda x, labels, w: nl.layer_norm(x, w[0], w[1]),
    "lrn": lambda x, labels, w: nl.lrn(x, axis=-1),
    "bilinear": lambda x, labels, w: nl.bilinear(x, x, w[..., None] * w, activation="tanh"),
    "attention": lambda x, labels, w: nl.attention(x, w, w * w, bias=w[0], causal=True),
    "mean": lambda x, labels, w: nl.cross_entropy(x, labels, axis=-1, weight=CLASS_WEIGHTS),
    "sum": lambda x, labels, w: nl.cross_entropy(x, labels, axis=-1, reduction="sum"),
    "binary mean": lambda x, labels, w: nl.sigmoid_cross_entropy(x, x * x),
    "linear mean": lambda x, labels, w: nl.linear_cross_entropy(
        x, w, labels, class_weight=CLASS_WEIGHTS
    ),
    "log_probs": lambda x, labels, w: nl.linear_log_probs(x, w, labels)[:3],
    "examples": lambda x, labels, w: jax.vmap(nl.linear_cross_entropy, (0, None, 0))(
        x, w, labels % 6
    ),
    "loop": lambda x, labels, w: jax.vmap(
        lambda x, labels: nl.cross_entropy(x, labels % 6, weight=CLASS_WEIGHTS)
    )(x, labels),
    "own gradients": lambda x, labels, w: jax.vmap(
        lambda x: nl.rms_norm.backward(x, x, w[0]).weight
    )(x),
}


@pytest.mark.heavy
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("name", ON_ROWS)
def test_rows_stay_on_their_devices(name, kind):
    x, weight = (each.numpy() for each in torch_support.normal((4, 2, 6), (6, 6)))
    step, arrays = with_gradients(ON_ROWS[name]), (x, LABELS, weight)
    found, moves = on_shards(step, arrays, (P("i"), P("i"), P()), kind)
    assert not moves
    assert found[1][0].sharding.shard_shape(x.shape) == (2, 2, 6)
    np.testing.assert_allclose(flat(found), flat(quick_jit(step)(*arrays)), 1e-12, 1e-13, False)


@pytest.mark.heavy
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_other_transforms_of_sharded_rows_and_weights(kind):
    def loss(x, w):
        layer = jax.checkpoint(lambda h, _: (jax.vmap(nl.rms_norm, (0, None))(h, w), None))
        return (jax.lax.scan(layer, x, length=2)[0] ** 3).sum()

    def slopes(x, w):
        each = jax.vmap(lambda row: jax.jvp(nl.softmax, (row,), (row,))[1])
        return jax.jvp(jax.grad(loss, (0, 1)), (x, w), (x, w)), jax.grad(
            lambda x: (each(x) ** 2).sum()
        )(x)

    arrays = [each.numpy() for each in torch_support.normal((4, 6), (6,))]
    # With explicit axes, JAX's vmap refuses a shared weight that is cut as the batch is.
    found, _ = on_shards(slopes, arrays, (P("i"), P("i") if kind == AxisType.Auto else P()), kind)
    np.testing.assert_allclose(flat(found), flat(quick_jit(slopes)(*arrays)), 1e-11, 1e-12, False)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("name", CALLS)
def test_a_batch_of_every_function_stays_on_its_devices(name, kind):
    function, shapes = CALLS[name]
    for mapped in {0, len(shapes) - 1}:
        axes = [0 if i == mapped else None for i in range(len(shapes))]
        sizes = [(4, *shape) if i == mapped else shape for i, shape in enumerate(shapes)]
        arrays = [each.numpy() for each in torch_support.normal(*sizes)]
        step = with_gradients(jax.vmap(function, axes))
        found, moves = on_shards(step, arrays, [P() if a is None else P("i") for a in axes], kind)
        assert not moves
        np.testing.assert_allclose(flat(found), flat(quick_jit(step)(*arrays)), 1e-9, 1e-12)


@pytest.mark.heavy
def test_the_shares_of_a_sum_are_not_rounded_to_16_bits():
    """The devices' shares are 257 and -256, and a bfloat16 cannot hold the first."""
    dy = jnp.asarray([[256], [1], [-256], [0]], jnp.bfloat16)

    def sums(dy, one):
        return nl.layer_norm.backward(dy, dy, one, one).bias, nl.prelu.backward(
            dy, dy * 0 - 1, one
        )[1]

    with jax.enable_x64(False):
        found, moves = on_shards(sums, (dy, dy[1]), (P("i"), P()), AxisType.Auto)
    assert not moves
    assert [(each.dtype, float(each[0])) for each in found] == [(dy.dtype, 1), (dy.dtype, -1)]


@pytest.mark.heavy
def test_a_mean_over_shards_stays_in_range_without_x64():
    logits, specs = np.float32([[3e38, 0]] * 4), (P("i"), P("i"))
    with jax.enable_x64(False):
        arrays = logits, np.int32([1, 1, 1, -100])
        loss, _ = on_shards(nl.cross_entropy, arrays, specs, AxisType.Auto)
        assert (loss.dtype, loss) == (np.float32, logits[0, 0])


@pytest.mark.heavy
@pytest.mark.parametrize("weight", [3e38, 2e-38])
def test_the_scale_of_class_weights_does_not_change_a_mean_over_shards(weight):
    step = jax.value_and_grad(functools.partial(nl.cross_entropy, weight=np.float32([weight] * 2)))
    arrays = np.float32([[9, 0], [0, 9]] * 2), np.int32([1] * 4)
    with jax.enable_x64(False):
        found, _ = on_shards(step, arrays, (P("i"), P("i")), AxisType.Auto)
    np.testing.assert_allclose(flat(found), flat(nl.cross_entropy.value_and_grad(*arrays)), 1e-6)


@pytest.mark.heavy
def test_a_mesh_of_two_axes_and_a_bad_label_on_one_device(python):
    """The other devices would wait for that one until XLA ends the process."""
    code = """
import jax, nonlin as nl, numpy as np
mesh = jax.sharding.Mesh(np.reshape(jax.devices(), (2, 2)), ("i", "j"))
rng = np.random.default_rng(0)
x, w, labels = rng.standard_normal((4, 2, 6), "f"), np.ones(6, "f"), rng.integers(6, size=(4, 2))
loss = lambda x, w, labels: nl.cross_entropy(nl.rms_norm(x, w), labels, axis=-1)
step, rows = jax.jit(jax.value_and_grad(loss, (0, 1))), jax.NamedSharding(mesh, jax.P("j", "i"))
placed = lambda: (jax.device_put(x, rows), w, jax.device_put(labels, rows))
compiled = step.lower(*placed()).compile()
for pair in zip(*map(jax.tree.leaves, (compiled(*placed()), step(x, w, labels)))):
    np.testing.assert_allclose(*pair, 0, 1e-6)
print("all-gather" in compiled.as_text())
labels[-1, -1] = 6
try:
    jax.block_until_ready(compiled(*placed()))
except Exception as error:
    print(str(error).splitlines()[-1])
"""
    printed = python(code, JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="4")
    assert printed.startswith("False\nValueError: cross_entropy: target[1, 0] is 6")


@pytest.mark.heavy
@pytest.mark.parametrize("inside", ["jit", "shard_map"])
def test_a_program_may_have_two_meshes(inside):
    first, second = mesh_of(), mesh_of((1, 2), ("p", "q"))

    def rows(x, w):
        return nl.rms_norm(x, w, eps=0)

    if inside == "shard_map":
        rows = jax.shard_map(rows, mesh=second, in_specs=(P("q"), P()), out_specs=P("q"))
    x = jax.device_put(ROWS, NamedSharding(first, P("i")))
    w = jax.device_put(np.ones(2), NamedSharding(second, P()))
    compiled = quick_jit(jax.grad(lambda w, x: rows(x, w).sum())).lower(w, x).compile()
    assert "all-gather" not in compiled.as_text()
    np.testing.assert_allclose(compiled(w, x), [1.6, 1.6])


@pytest.mark.parametrize("shape", [(12,), (2, 6), (3, 2, 2), (2, 1, 3, 2)])
def test_a_mesh_is_found_for_any_sharding(shape):
    mesh = jax.sharding.AbstractMesh(shape, tuple("abcd"[: len(shape)]))

    def array(mesh, spec):
        return jax.ShapeDtypeStruct((12, 12), float, sharding=NamedSharding(mesh, P(*spec)))

    def tiles(array):
        return array.sharding._to_xla_hlo_sharding(2)

    other = array(jax.sharding.AbstractMesh((4, 3), ("a", "b")), ("a", "b"))
    for names in itertools.permutations(mesh.axis_names):
        for cut, end in itertools.combinations_with_replacement(range(len(names) + 1), 2):
            given = array(mesh, (names[:cut], names[cut:end]))
            found, (spec, other_spec) = meshes.mesh_and_specs(12, [given, other])
            assert tiles(array(found, spec)) == tiles(given)
            assert not other_spec or tiles(array(found, other_spec)) == tiles(other)
