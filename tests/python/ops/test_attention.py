"""Attention's kernels for the CPU, against long double."""

import nonlin as nl
import numpy as np
import pytest
from accuracy import BFLOAT16, FLOAT_TYPES
from arrays import (
    LAYOUTS,
    all_bytes,
    assert_same_bits,
    assert_same_on_any_threads,
    normal,
)
from nonlin import _core
from plain_attention import shares_of_allowed

LOWEST = np.finfo(np.float32).min


def arguments(heads=(2,), queries=40, keys=300, features=24, dtype=np.float32, key_heads=None):
    """dy, q, k and v."""
    of_keys = (*(key_heads or heads), keys)
    shapes = [(*heads, queries, 20), (*heads, queries, features), (*of_keys, features)]
    return [normal(shape, dtype, seed) for seed, shape in enumerate([*shapes, (*of_keys, 20)])]


def results(dy, *arrays, **options):
    gradients = nl.attention.backward(dy, *arrays, **options)._asdict()
    found = {name: array for name, array in gradients.items() if array is not None}
    return {"y": nl.attention(*arrays, **options), **found}


def assert_right(*arrays, **options):
    """On every instruction set."""
    found = []
    for isa in _core.usable_isas():
        _core.select_isa(isa)
        found.append(results(*arrays, **options))
    shares = shares_of_allowed(found, *arrays, **options)
    assert all(share <= 1 for each in shares for share in each.values()), shares


def assert_same_results(found, expected):
    assert found.keys() == expected.keys()
    for name in expected:
        assert_same_bits(found[name], expected[name])


def drawn(shape, share, seed=7):
    return np.random.default_rng(seed).random(shape) < share


def every_option(queries, keys, dtype=np.float32):
    lead, shape = np.arange(keys) - np.arange(queries)[:, None], (queries, keys)
    bias = normal((2, *shape), dtype, 5)
    return {
        "plain": {},
        "causal": {"causal": True},
        "padding": {"where": np.arange(keys) < np.array([keys // 2, keys - 1])[:, None, None]},
        "left padding": {"where": np.arange(keys) > keys * 0.9, "causal": True},
        "window": {"where": abs(lead - keys // 2) < 70},
        "holes": {"where": drawn(shape, 0.3)},
        "bias": {"bias": bias},
        "hiding bias": {"bias": np.where(drawn(shape, 0.5), bias, dtype(-np.inf))},
        "cap": {"softcap": 2.0},
        "dropout": {"dropout": 0.25, "keep": drawn((2, *shape), 0.75)},
        "negative scale": {"scale": -1.3},
        "all": {
            "causal": True,
            "where": drawn(keys, 0.8),
            "bias": bias[0],
            "softcap": 3.0,
            "dropout": 0.5,
            "keep": drawn(shape, 0.5),
            "scale": 0.3,
        },
    }


@pytest.mark.parametrize("name", every_option(1, 1))
def test_each_option(name):
    assert_right(*arguments(), **every_option(40, 300)[name])


@pytest.mark.parametrize("dtype", FLOAT_TYPES[1:])
@pytest.mark.parametrize("name", ["plain", "all"])
def test_each_type(name, dtype):
    assert_right(*arguments(dtype=dtype), **every_option(40, 300, dtype)[name])


@pytest.mark.parametrize(
    ("queries", "keys", "features"),
    [(1, 3000, 64), (4, 700, 33), (5, 257, 7), (400, 130, 16), (20, 64, 600), (7, 16000, 8)],
)
@pytest.mark.parametrize("name", ["plain", "all"])
def test_sizes_on_each_side_of_the_blocks(name, queries, keys, features):
    """The last has more weights than the backward keeps between its passes."""
    arrays = arguments((2, 2), queries, keys, features)
    assert_right(*arrays, **every_option(queries, keys)[name])


@pytest.mark.parametrize("queries", [2, 30])
@pytest.mark.parametrize(
    ("q", "k", "v", "bias"),
    [
        ((2, 6), (2, 3), (2, 3), (6, 1)),
        ((2, 4), (1,), (), (2, 1, 1)),
        ((4,), (3, 2), (3, 1), (1, 1, 1)),
        ((), (2, 1), (1, 1), ()),
    ],
)
def test_groups_and_broadcasting(q, k, v, bias, queries):
    arrays = [normal((*q, queries, 16)), normal((*k, 70, 16), seed=1), normal((*v, 70, 9), seed=2)]
    dy = normal(nl.attention(*arrays).shape, seed=3)
    assert_right(dy, *arrays, bias=normal((*bias, 70), seed=4), causal=True)


def test_as_many_axes_as_numpy_allows():
    arrays = arguments((2, 2), 5, 9)
    ones = (1,) * (60 if int(np.__version__.split(".")[0]) > 1 else 28)
    found = results(*(array.reshape(2, *ones, *array.shape[1:]) for array in arrays))
    assert_same_results({name: a.squeeze() for name, a in found.items()}, results(*arrays))


def test_one_key_with_all_the_weight_gives_exact_zeros():
    dy, q, k, v = arguments(keys=40)
    found = results(dy, q, k, v, where=np.eye(40, dtype=bool))
    assert_same_bits(found["y"], v)
    assert not found["q"].any()
    assert not found["k"].any()


def test_a_query_with_no_key_gives_zeros_whatever_it_holds():
    dy, q, k, v = arguments()
    where = (np.arange(40) % 3 > 0)[:, None]
    expected = results(dy, q, k, v, where=where)
    q[:, ::3] = dy[:, ::3] = np.nan
    assert_same_results(results(dy, q, k, v, where=where), expected)
    assert not expected["y"][:, ::3].any()
    assert not expected["q"][:, ::3].any()


@pytest.mark.parametrize("queries", [1, 40])
@pytest.mark.parametrize("hider", ["where", "bias"])
@pytest.mark.parametrize("rest", [{}, {"softcap": 5.0}])
def test_keys_that_no_query_sees_may_hold_anything(queries, hider, rest):
    dy, q, k, v = arguments(queries=queries, keys=900)
    seen = drawn(900, 0.7) & (abs(np.arange(900) - 570) < 290)
    mask = {hider: seen if hider == "where" else np.where(seen, 0, -np.inf).astype("f4"), **rest}
    expected = results(dy, q, k, v, **mask)
    k[:, ~seen], v[:, ~seen] = np.inf, np.nan
    assert_same_results(results(dy, q, k, v, **mask), expected)
    assert not expected["k"][:, ~seen].any()
    assert not expected["v"][:, ~seen].any()


@pytest.mark.parametrize("spoiled", ["k", "v"])
@pytest.mark.parametrize("name", ["causal", "window", "holes", "hiding bias"])
def test_a_nan_reaches_only_the_queries_that_see_it(name, spoiled):
    arrays, options = arguments(queries=300), every_option(300, 300)[name]
    if "bias" in options:
        options["bias"][:, [0, -1]] = 0
    expected = results(*arrays, **options)
    sees = nl.attention(*arrays[1:3], np.eye(300, dtype="f4"), **options)[..., 200] > 0
    arrays[2 + (spoiled == "v")][:, 200, 3] = np.nan
    found = results(*arrays, **options)
    for each in "yq":
        assert np.isnan(found[each][sees]).any(-1).all()
        assert_same_bits(found[each][~sees], expected[each][~sees])


def test_the_last_causal_query_sees_every_key():
    v = np.arange(5.0)[:, None]
    assert nl.attention(np.zeros((1, 2)), np.zeros((5, 2)), v, causal=True).item() == 2
    y = nl.attention(np.zeros((4, 2)), np.zeros((2, 2)), [[1.0], [3.0]], causal=True)
    assert y.ravel().tolist() == [0, 0, 1, 2]


def test_scores_that_overflow_16_bits():
    q, v = np.full((9, 64), 300, np.float16), np.float16(np.arange(18).reshape(9, 2))
    assert nl.attention(q, q, v).tolist() == [[8, 9]] * 9


def test_a_bias_of_the_lowest_number_is_no_mask():
    bias = np.zeros((40, 300), np.float32)
    bias[::2] = LOWEST
    dy, q, k, v = arguments()
    found = results(dy, q, k, v, bias=bias)
    np.testing.assert_allclose(found["y"][:, 0], v.mean(1), atol=1e-6)
    assert_right(dy, q, k, v, bias=bias)


def test_values_near_the_largest_number_do_not_overflow():
    _, q, k, v = arguments()
    y = nl.attention(q, k, np.full_like(v, 3e38))
    np.testing.assert_allclose(y, 3e38, rtol=1e-5)


def test_large_scores_that_are_exact_lose_nothing():
    rng = np.random.default_rng(0)
    dy, q, k, v = arguments(features=16)
    q[:], k[:] = rng.integers(-1, 2, q.shape), rng.integers(-1, 2, k.shape)
    q[..., 0] = k[..., 0] = 1000
    assert_right(dy, q, k, v)


@pytest.mark.parametrize(
    ("heads", "queries", "keys"), [((1,), 1, 40000), ((1,), 300, 2000), ((3,), 100, 1500)]
)
def test_no_bit_depends_on_the_threads(heads, queries, keys):
    arrays, bias = arguments(heads, queries, keys), normal(keys)
    assert_same_on_any_threads(lambda: results(*arrays, causal=True, bias=bias).values())


@pytest.mark.parametrize("queries", [1, 50])
def test_no_bit_depends_on_other_heads(queries):
    dy, q, k, v = arguments((2, 6), queries, 1100, key_heads=(2, 2))
    first = np.random.default_rng(0).integers(600, size=(2, 6, 1, 1))
    where = abs(np.arange(1100) - first - 250) < 250
    whole = results(dy, q, k, v, where=where)
    alone = results(dy[1, 4], q[1, 4], k[1, 1], v[1, 1], where=where[1, 4])
    group = results(dy[1, 3:], q[1, 3:], k[1, 1], v[1, 1], where=where[1, 3:])
    for name in "yq":
        assert_same_bits(whole[name][1, 4], alone[name])
    for name in "kv":
        assert_same_bits(whole[name][1, 1], group[name])


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("queries", [2, 40])
def test_no_bit_depends_on_the_layout(layout, queries):
    arrays, options, change = (
        arguments(queries=queries),
        every_option(queries, 300),
        LAYOUTS[layout],
    )
    changed = {n: change(v) if np.ndim(v) > 1 else v for n, v in options["all"].items()}
    expected = results(*arrays, **options["all"])
    assert_same_results(results(*map(change, arrays), **changed), expected)

    outs = {name: change(np.zeros_like(array)) for name, array in expected.items()}
    if all(out.flags.writeable for out in outs.values()):
        y = nl.attention(*arrays[1:], **options["all"], out=outs.pop("y"))
        nl.attention.backward(*arrays, **options["all"], out=outs)
        assert_same_results({"y": y, **outs}, expected)


def test_out_may_be_an_argument():
    _, q, k, v = arguments(queries=300, features=20)
    expected = results(q, q, k, v)
    target = v.copy()
    assert_same_bits(nl.attention(q, k, target, out=target), expected["y"])
    found = nl.attention.backward(q, q, k, v, out={"q": q, "k": v, "v": k})
    assert_same_bits(np.stack([found.q, found.k]), np.stack([expected["q"], expected["k"]]))


@pytest.mark.parametrize("name", ["q", "k", "v", "bias"])
def test_one_gradient_alone(name):
    arrays, options = arguments(), every_option(40, 300)["all"]
    found = nl.attention.backward(*arrays, **options, need=[name])
    assert sum(each is not None for each in found) == 1
    assert_same_bits(getattr(found, name), results(*arrays, **options)[name])


@pytest.mark.parametrize("dtype", [np.float32, BFLOAT16])
def test_the_heads_of_one_projection_are_not_copied(dtype):
    projection = normal((2048, 3, 32, 64), dtype)
    q, k, v = projection.transpose(1, 2, 0, 3)
    where = np.arange(2048) < 100
    assert all_bytes(lambda: nl.attention(q, k, v, where=where)) < 1.5 * q.nbytes
    assert nl.attention(q, k, v, where=where).transpose(1, 0, 2).flags.c_contiguous


def test_scratch_does_not_grow_with_the_keys():
    nl.set_num_threads(1)
    dy, q, k, v = arguments((1,), 200, 60000, 8)
    assert all_bytes(lambda: nl.attention(q, k, v, causal=True)) < 1 << 20
    assert all_bytes(lambda: nl.attention.backward(dy, q, k, v, need=["q"])) < 7 << 20


@pytest.mark.parametrize("empty", ["heads", "queries", "keys", "features"])
def test_empty_arrays(empty):
    dy, q, k, v = arguments(**{empty: (0,) if empty == "heads" else 0})
    found = results(dy, q, k, v)
    assert [a.shape for a in found.values()] == [a.shape for a in (dy, q, k, v)]
    if empty == "features":
        assert_right(dy, q, k, v)
    else:
        assert not any(array.any() for array in found.values())


def test_a_dropout_of_1_gives_zeros():
    assert not any(a.any() for a in results(*arguments(), dropout=1, keep=False).values())


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"q": np.ones(24)}, ValueError, r"q has shape \(24,\); expected \(\.\.\., heads"),
        ({"q": np.ones((2, 4, 5))}, ValueError, "as many features in each"),
        ({"v": np.ones((2, 299, 5))}, ValueError, "as many keys as values"),
        ({"v": np.ones((3, 300, 5))}, ValueError, "as many heads in each"),
        ({"q": np.ones((3, 4, 24))}, ValueError, "the 3 heads of q to be a multiple of its 2"),
        ({"q": np.ones((2, 2, 4, 24)), "v": np.ones((3, 2, 300, 1))}, ValueError, "broadcast"),
        ({"where": np.ones((40, 299), bool)}, ValueError, r"where .* scores, \(2, 40, 300\)"),
        ({"bias": np.ones((5, 2, 40, 300))}, ValueError, "bias has shape"),
        ({"where": np.ones(300)}, TypeError, "expected booleans, and numbers to add as bias"),
        ({"bias": np.tri(40, 300, dtype=bool)}, TypeError, "bias has dtype bool; .* as where"),
        ({"bias": [True] * 300}, TypeError, "bias has dtype bool"),
        ({"dropout": 0.1}, ValueError, "there is no keep"),
        ({"dropout": 1.5, "keep": True}, ValueError, "expected 0 to 1"),
        ({"softcap": 0}, ValueError, "softcap is 0; expected one above 0"),
        ({"softcap": 1e-50}, ValueError, "expected one above 5.88e-39 in float32"),
        ({"softcap": 1e-40}, ValueError, "expected one above 5.88e-39 in float32"),
        ({"softcap": 1e-3, "scale": 1e38}, ValueError, "expected one above 0.294 in float32"),
        ({"scale": np.nan}, ValueError, "scale is nan"),
        ({"causal": "yes"}, TypeError, "causal is 'yes'"),
    ],
)
def test_bad_arguments(changes, error, message):
    dy, *arrays = arguments()
    out = dy.copy()
    with pytest.raises(error, match=f"attention: .*{message}"):
        nl.attention(**dict(zip("qkv", arrays, strict=True)) | changes, out=out)
    assert_same_bits(out, dy)
