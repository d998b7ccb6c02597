"""gated, prelu, logaddexp and xlogy."""

import nonlin as nl
import numpy as np
import pytest
from accuracy import BFLOAT16, allowed_error, formulas, reference, rounded_args, samples, ulp
from arrays import (
    activation_of,
    all_bytes,
    assert_close,
    assert_same_bits,
    assert_same_on_any_threads,
    every_activation,
    every_layout,
    every_type,
    normal,
)
from folding import shared
from rows import assert_within, long, wide_types

INF, NAN = np.inf, np.nan
on_all_kernels = pytest.mark.usefixtures("kernels")
FORMS = {
    "swish": (nl.gated, ()), "tanh": (nl.gated, ("tanh",)), "prelu": (nl.prelu, ()),
    "logaddexp": (nl.logaddexp, ()), "xlogy": (nl.xlogy, ()),
}  # fmt: skip
every_form = pytest.mark.parametrize(("layer", "options"), FORMS.values(), ids=FORMS)
shared_reference = shared(reference)


def every_magnitude(dtype, seed, count=6000):
    rng = np.random.default_rng(seed)
    with np.errstate(all="ignore"):
        x = np.frombuffer(rng.bytes(count * np.dtype(dtype).itemsize), dtype)
        usual = rng.normal(0, rng.choice([1e-6, 1, 20], count)).astype(dtype)
        return np.where(np.isfinite(x) & (rng.random(count) < 0.5), x, usual)


@every_activation
@pytest.mark.parametrize("dtype", [np.float32, np.float64, BFLOAT16], ids=lambda t: t.__name__)
@on_all_kernels
def test_gated_is_within_its_activations_bounds(case, dtype):
    gate = samples(case, dtype, 12 if dtype is np.float64 else 200)[
        :: 37 if dtype is BFLOAT16 else 1
    ]
    value, dy = (normal(gate.size, dtype, seed) for seed in range(2))
    found = nl.gated.backward(dy, gate, value, activation_of(case))
    checks = [
        (nl.gated(gate, value, case.record.name), 0, long(value), 1),
        (found.value, 0, long(dy), 1),
        (found.gate, 1, long(dy) * long(value), 2),
    ]
    for got, order, factor, more in checks:
        with np.errstate(all="ignore"):
            f = shared_reference(formulas(case)[order], gate, rounded_args(case, dtype))
            # In ULP of the product, which may lie at the other end of its binade.
            allowed = 2 * allowed_error(case, order, gate, f) * abs(factor)
            allowed = allowed * (dtype is not BFLOAT16 or abs(f) < 1e-3) + more * ulp(
                f * factor, dtype
            )
            is_in_range = (abs(f * factor) < 1e38) & (abs(f) < 1e38)
            assert (abs(long(got) - f * factor) <= allowed)[is_in_range].all(), order


@pytest.mark.parametrize("name", ["swish", "gelu", "gelu_tanh", "sigmoid", "tanh", "exp", "relu"])
@wide_types
@on_all_kernels
def test_finite_inputs_give_gated_no_nan(name, dtype):
    dy, gate, value = (every_magnitude(dtype, seed) for seed in range(3))
    dy[::7] = value[::5] = 0
    assert not np.isnan(
        [nl.gated(gate, value, name), *nl.gated.backward(dy, gate, value, name)]
    ).any()


@on_all_kernels
def test_gated_does_not_overflow_on_the_way():
    big, gate = np.float32(1e30), np.float32(-60)
    assert nl.gated.backward(big, gate, big, "sigmoid").gate == pytest.approx(1e60 * np.exp(-60))
    assert nl.gated.backward(big, gate, big, "elu").gate == pytest.approx(1e60 * np.exp(-60))
    assert nl.gated.backward(1 / big, -gate, 1 / big, "exp").gate == pytest.approx(
        1e-60 * np.exp(60), 1e-6, 0
    )
    assert nl.gated.backward(INF, -1, 2, "relu").gate == 0
    assert nl.gated(np.float16(12), np.float16(2**-10), "exp") == np.float16(np.exp(12) / 1024)


@every_type
@on_all_kernels
def test_the_other_three_at_every_magnitude(dtype):
    dy, a, b = (every_magnitude(dtype, seed) for seed in range(3))
    wide_dy, x, y = long(dy), long(a), long(b)
    with np.errstate(all="ignore"):
        assert_within(nl.prelu(a, b), np.where(x < 0, x * y, x), 0.5)
        found = nl.prelu.backward(dy, a, b)
        assert_within(found.x, wide_dy * np.where(x < 0, y, 1), 0.5)
        assert_within(found.slope, wide_dy * np.minimum(x, 0), 0.5)

        expected = np.logaddexp(x, y)
        assert_within(
            nl.logaddexp(a, b), expected, 4, np.maximum(abs(expected), abs(np.maximum(x, y)))
        )
        # Long double's own difference is rounded, which shows far out in float64.
        slack = np.minimum(abs(x - y), 750) / 1024
        for got, lead in zip(nl.logaddexp.backward(1, a, b), (x - y, y - x), strict=True):
            assert_within(got, 1 / (1 + np.exp(-lead)), 8 + slack)

        b, y = np.where(b == 0, 1, abs(b)).astype(dtype), np.where(y == 0, 1, abs(y))
        assert_within(nl.xlogy(a, b), x * np.log(y), 4)
        found = nl.xlogy.backward(dy, a, b)
        assert_within(found.x, wide_dy * np.log(y), 8)
        assert_within(found.y, wide_dy * x / y, 8)


@on_all_kernels
def test_special_values():
    check = np.testing.assert_array_equal
    check(nl.prelu([INF, -INF, 1.5, -INF, NAN], [0.25, 0.5, INF, 0, 1]), [INF, -INF, 1.5, 0, NAN])
    check(nl.prelu.backward(INF, [-1, 0, NAN], [0, 2, 2]), [[0, INF, NAN], [-INF, 0, NAN]])
    same = [-4, 1e30, INF, -INF]
    check(nl.logaddexp.backward(1, same, same), np.full((2, 4), 0.5))
    check(
        nl.logaddexp([INF, -INF, INF, 1, NAN], [INF, -INF, -INF, NAN, INF]),
        [INF, -INF, INF, NAN, NAN],
    )
    x, y = [0, 0, 0, 0, 1, 1, 1], [0, -1, NAN, 1, -0.0, -1, INF]
    check(nl.xlogy(x, y), [0, 0, NAN, 0, -INF, NAN, INF])
    check(nl.xlogy.backward(1, x, y), [[0, 0, NAN, 0, -INF, NAN, INF], [0, 0, NAN, 0, INF, NAN, 0]])
    assert nl.xlogy.backward(1, 0, 2) == pytest.approx((np.log(2), 0))


@every_type
@on_all_kernels
def test_an_entry_of_xlogy_that_is_not_used_gives_x_no_gradient(dtype):
    x, y = np.array(np.meshgrid([1, 0, -INF, NAN], [0, -0.0, INF, -1, NAN, 2]), dtype)
    for dy in (0.0, -0.0):
        assert (nl.xlogy.backward(dy, x, y).x == 0).all()
    dy, one, y = (np.array(each, dtype) for each in ([0, 0, 1], [1], [0, INF, 1]))
    assert nl.xlogy.backward(dy, one, y).x == 0


@every_form
@every_type
@every_layout
def test_bits_do_not_depend_on_the_layout(layer, options, dtype, layout):
    dy, a, b = (
        normal((3, 70, 5), dtype),
        normal((3, 70, 5), dtype, 1),
        abs(normal((3, 70, 5), dtype, 2)),
    )
    assert_same_bits(layer(layout(a), b, *options), layer(a, b, *options))
    found = layer.backward(dy, layout(a), layout(b), *options)
    assert_same_bits(np.stack(found), np.stack(layer.backward(dy, a, b, *options)))


@every_form
@pytest.mark.parametrize(
    "shapes",
    [((4, 5), (5,)), ((4, 1), (1, 5)), ((), (3,)), ((1, 3), (3,)), ((0, 3), (3,)),
     ((3, 70, 2000), (70, 1)), ((2, 300_001), (300_001,)), ((600_001,), ())],
    ids=str,
)  # fmt: skip
@pytest.mark.parametrize("dtype", [np.float32, BFLOAT16], ids=["float32", "bfloat16"])
def test_a_broadcast_argument_gets_a_sum(layer, options, shapes, dtype, device):
    a, b = normal(shapes[0], dtype), np.asarray(abs(normal(shapes[1], dtype, 1)))
    if device == "cuda":  # Its tiles are larger than any of these.
        a, b = (x[..., :9] if x.ndim else x for x in (a, b))
    full = np.broadcast_shapes(a.shape, b.shape)
    dy = normal(full, dtype, 2)
    terms = layer.backward(*(np.broadcast_to(x.astype("f8"), full) for x in (dy, a, b)), *options)
    found = layer.backward(*(nl.Tensor(x, device=device) for x in (dy, a, b)), *options)
    for got, each, like in zip(found, terms, (a, b), strict=True):
        padded = (1,) * (len(full) - like.ndim) + like.shape
        axes = tuple(axis for axis, n in enumerate(padded) if n == 1)
        size = abs(each).sum(axes).max(initial=0)
        assert_close(got.numpy(), each.sum(axes).reshape(like.shape), dtype, 8, size)


@every_form
@pytest.mark.parametrize("places", [(1, 2), (2, 1), (0, 1), (2, 0)], ids=str)
def test_gradients_may_take_any_arguments_place(layer, options, places, device):
    given = [nl.Tensor(abs(normal((5, 1100), seed=seed)), device=device) for seed in range(3)]
    expected = layer.backward(*given, *options)
    for name, wanted in expected._asdict().items():
        alone = layer.backward(*given, *options, need=name)
        assert sum(each is None for each in alone) == 1
        assert_same_bits(getattr(alone, name).numpy(), wanted.numpy())
    out = {name: given[place] for name, place in zip(expected._fields, places, strict=True)}
    layer.backward(*given, *options, out=out)
    for got, wanted in zip(out.values(), expected, strict=True):
        assert_same_bits(got.numpy(), wanted.numpy())


@every_form
def test_threads_and_memory(layer, options):
    both = abs(normal((4096, 2048)))
    a, b = np.split(both, 2, axis=1)
    assert_same_on_any_threads(
        lambda: [*layer.backward(a, a, b, *options), *layer.backward(a, a, b[0], *options)]
    )
    nl.set_num_threads(2)
    assert all_bytes(lambda: layer(a, b, *options, out=a)) < a.nbytes / 16
    name = layer.backward(1, 1, 1, *options)._fields[1]
    assert all_bytes(lambda: layer.backward(a, a, b[0], *options, need=name)) < a.nbytes / 2


@pytest.mark.slow
def test_offsets_past_32_bits():
    x = np.ones(2**31 + 2048, BFLOAT16)
    assert (nl.gated(x, x, out=x)[-4096:] == 0.73046875).all()


def test_errors_overwrite_nothing():
    x = np.ones((2, 3))
    with pytest.raises(ValueError, match=r"gate has shape \(2, 3\) and value has shape \(2,\)"):
        nl.gated(x, [1, 2], out=x)
    with pytest.raises(ValueError, match="activation is 'swiglu'"):
        nl.gated(x, x, "swiglu", out=x)
    with pytest.raises(ValueError, match="dy has shape"):
        nl.prelu.backward(np.ones(2), x, 1, out={"x": x})
    with pytest.raises(TypeError, match=r"out\['slope'\] has dtype float32"):
        nl.prelu.backward(2, x, [1], out={"x": x, "slope": np.ones(1, "f4")})
    assert (x == 1).all()
