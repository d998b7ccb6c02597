import itertools

import nonlin as nl
import numpy as np
import pytest
import references
from accuracy import BFLOAT16
from arrays import (
    activation_of,
    all_bytes,
    assert_close,
    assert_same_bits,
    assert_same_on_any_threads,
    every_activation,
    every_type,
    normal,
    padded_rows,
    random_layout,
)
from systems import linux_only

NAMES = ("x1", "x2", "weight", "bias")


def problem(batch, m, n, k, dtype=np.float32):
    """dy, and the layer's four arrays, scaled so that the result is near 1."""
    shapes = (*batch, k), (*batch, m), (*batch, n), (k, m, n), (k,)
    scales = 0.5, 0.5, 0.5, 0.5 / np.sqrt(max(m * n, 1)), 0.5
    return [
        (normal(shape, np.float64, seed) * scale).astype(dtype)
        for seed, (shape, scale) in enumerate(zip(shapes, scales, strict=True))
    ]


def assert_matches_reference(dy, *layer):
    dtype = dy.dtype.type
    assert_close(nl.bilinear(*layer), references.bilinear(*layer), dtype, scale=4)
    expected = references.bilinear_gradients(dy, *layer[:3])
    for got, wanted in zip(nl.bilinear.backward(dy, *layer), expected, strict=True):
        assert_close(got, wanted, dtype, scale=max(abs(wanted).max(), 1))


@every_type
@pytest.mark.usefixtures("kernels")
def test_random_shapes_and_layouts(dtype):
    rng = np.random.default_rng(0)
    for _ in range(40):
        batch = tuple(rng.choice([1, 3, 20], rng.integers(3)))
        arrays = problem(batch, *rng.choice([1, 2, 5, 17, 70], 3), dtype)
        assert_matches_reference(*(random_layout(rng, array) for array in arrays))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.usefixtures("kernels")
def test_every_remainder_of_a_panel(dtype):
    """Sums of small integers are exact in any order."""
    rng = np.random.default_rng(0)
    batches = ((batch, 3, 4, 5) for batch in (3, 4, 7, 8, 9, 16, 17, 33, 65, 300))
    lengths = ((35, length, 10 - length, length) for length in range(1, 10))
    blocks = ((33, m, n, 2) for m, n in ((32, 128), (33, 129), (64, 256), (70, 300)))
    longest = ((9, m, n, 1) for m, n in ((9, 2048), (2048, 9), (9, 2049)))
    for batch, m, n, k in (*batches, *lengths, *blocks, *longest, (40, 17, 19, 21)):
        shapes = (batch, m), (batch, n), (k, m, n), (k,)
        *factors, bias = (rng.integers(-3, 4, shape).astype(dtype) for shape in shapes)
        expected = np.einsum("bm,bn,kmn->bk", *factors)
        np.testing.assert_array_equal(nl.bilinear(*factors), expected)
        np.testing.assert_array_equal(nl.bilinear(*factors, bias), expected + bias)


@every_type
@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize(
    "sizes", [((3,), 35, 300, 33), ((40,), 300, 2, 5), ((40,), 20, 9, 3)], ids=str
)
def test_a_weight_in_any_order_of_axes_gives_the_same_bits(sizes, dtype):
    dy, x1, x2, weight, bias = problem(*sizes, dtype)
    assert_matches_reference(dy, x1, x2, weight, bias)

    def results(stored):
        return nl.bilinear(x1, x2, stored, bias), *nl.bilinear.backward(dy, x1, x2, stored, bias)

    orders = itertools.permutations(range(3))
    layouts = [weight.transpose(order).copy().transpose(np.argsort(order)) for order in orders]
    for stored in [*layouts, padded_rows(weight), layouts[-1][::-1].copy("F")[::-1]]:
        for got, expected in zip(results(stored), results(weight), strict=True):
            assert_same_bits(got, expected)


@pytest.mark.parametrize(
    "sizes",
    [((600,), 40, 30, 50), ((3000,), 9, 7, 1), ((3,), 700, 20, 21), ((70_000,), 40, 33, 2)],
    ids=str,
)
@pytest.mark.parametrize("dtype", [np.float32, BFLOAT16])
def test_many_tiles_and_chunks_on_any_number_of_threads(sizes, dtype):
    dy, *layer = problem(*sizes, dtype)
    assert_matches_reference(dy, *layer)
    assert_same_on_any_threads(
        lambda: (nl.bilinear(*layer), *nl.bilinear.backward(dy, *layer, activation="gelu"))
    )


@pytest.mark.parametrize(
    "activation", [None, "tanh", "silu", nl.elu.with_params(alpha=0.3)], ids=str
)
def test_finite_differences(activation):
    dy, *layer = problem((2, 4), 3, 5, 6, np.float64)
    gradients = nl.bilinear.backward(dy, *layer, activation=activation)
    for i, gradient in enumerate(gradients):

        def forward(changed, i=i):
            return nl.bilinear(*layer[:i], changed, *layer[i + 1 :], activation=activation)

        references.assert_is_gradient(gradient, forward, layer[i], dy)


@every_activation
def test_every_activation_with_and_without_y(case):
    activation = activation_of(case)
    dy, *layer = problem((300,), 4, 3, 200)
    z, y = nl.bilinear(*layer), nl.bilinear(*layer, activation=case.record.name)
    assert_same_bits(y, activation(z))
    for given, saved in ((None, {"x": z}), (y, {"y": y} if activation.saves == "y" else {"x": z})):
        expected = nl.bilinear.backward(activation.backward(dy, **saved), *layer)
        got = nl.bilinear.backward(dy, *layer, activation=activation, y=given)
        for pair in zip(got, expected, strict=True):
            np.testing.assert_array_equal(*pair)


@pytest.mark.parametrize("dtype", [np.float16, BFLOAT16])
def test_16_bit_types_round_once(dtype):
    dy, *layer = problem((50,), 9, 8, 7, dtype)
    wide = [array.astype(np.float32) for array in (dy, *layer)]
    expected = nl.bilinear(*wide[1:], activation="gelu")
    assert_same_bits(nl.bilinear(*layer, activation="gelu"), expected.astype(dtype))
    expected = nl.bilinear.backward(*wide, activation="gelu")
    for got, wanted in zip(
        nl.bilinear.backward(dy, *layer, activation="gelu"), expected, strict=True
    ):
        assert_same_bits(got, wanted.astype(dtype))


def test_a_clamps_end_is_taken_in_the_type_of_y():
    ones = np.ones(1, np.float16), np.ones(1, np.float16), np.ones((1, 1, 1), np.float16)
    clamp = nl.relu6.with_params(threshold=0.1)
    y = nl.bilinear(*ones, activation=clamp)
    assert nl.bilinear.backward(1, *ones, activation=clamp, y=y).weight == 0


def test_only_what_is_needed():
    dy, *layer = problem((300,), 30, 20, 40)
    everything = nl.bilinear.backward(dy, *layer)
    for count in range(4):
        for need in itertools.combinations(NAMES, count):
            some = nl.bilinear.backward(dy, *layer, need=need)
            for name, got, expected in zip(NAMES, some, everything, strict=True):
                if name in need:
                    assert_same_bits(got, expected)
                else:
                    assert got is None
    assert nl.bilinear.backward(dy, *layer[:3]).bias is None


@every_type
@pytest.mark.parametrize(
    "sizes", [((5,), 3, 4, 2), ((600,), 40, 30, 50), ((9,), 600, 3, 20)], ids=str
)
def test_into_accumulates(sizes, dtype):
    rng = np.random.default_rng(0)
    dy, *layer = problem(*sizes, dtype)
    expected = references.bilinear_gradients(dy, *layer[:3])
    for layout in (np.copy, lambda array: random_layout(rng, array)):
        into = {name: layout(array) for name, array in zip(NAMES, layer, strict=True)}
        got = nl.bilinear.backward(dy, *layer, into=into)
        for name, start, gradient in zip(NAMES, layer, expected, strict=True):
            assert getattr(got, name) is into[name]
            assert_close(into[name], start.astype(np.float64) + gradient, dtype)


def test_outputs_may_share_memory_with_inputs_and_each_other():
    dy, x, _, weight, _ = problem((600,), 30, 30, 30)
    gradients, y = nl.bilinear.backward(dy, x, x, weight), nl.bilinear(x, x, weight)
    shared, own = np.zeros_like(x), weight.copy()
    nl.bilinear.backward(dy, x, x, own, into={"x1": shared, "x2": shared, "weight": own})
    assert_close(shared, gradients.x1 + gradients.x2, np.float32)
    assert_close(own, weight + gradients.weight, np.float32)
    assert nl.bilinear(x, x, weight, out=x) is x
    assert_same_bits(x, y)


@pytest.mark.parametrize(
    "sizes", [((0,), 2, 3, 4), ((5,), 0, 3, 4), ((5,), 2, 0, 4), ((5,), 2, 3, 0)]
)
def test_empty_axes(sizes):
    dy, *layer = problem(*sizes)
    assert_same_bits(nl.bilinear(*layer), np.broadcast_to(layer[3], dy.shape))
    *others, bias = nl.bilinear.backward(dy, *layer)
    for gradient, array in zip(others, layer, strict=False):
        assert_same_bits(gradient, np.zeros_like(array))
    assert_close(bias, dy.sum(0), np.float32)


def test_lists_and_mixed_types():
    assert_same_bits(nl.bilinear([1, 2], [3], [[[4], [5]]], [6]), np.array([48.0]))
    y = nl.bilinear(np.ones(2, np.float16), np.ones(1, np.float32), np.ones((1, 2, 1), BFLOAT16))
    assert_same_bits(y, np.array([2], np.float32))


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_scratch_does_not_grow_with_the_batch(dtype):
    nl.set_num_threads(8)
    _, *layer = problem((1,), 4, 4, 500, dtype)
    layer[:2] = (np.broadcast_to(x, (100_000, 4)) for x in layer[:2])
    assert all_bytes(lambda: nl.bilinear.backward(1, *layer, activation="gelu")) < 64 << 20


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"x1": np.ones((5, 4))}, ValueError, r"x1 has shape \(5, 4\); expected \(5, 2\)"),
        ({"x2": np.ones((1, 3))}, ValueError, r"x2 has shape \(1, 3\); expected \(5, 3\)"),
        (
            {"weight": np.ones((2, 3))},
            ValueError,
            r"weight has shape \(2, 3\); expected \(K, M, N\)",
        ),
        ({"bias": 1.0}, ValueError, r"bias has shape \(\); expected \(4,\)"),
        ({"activation": "softmax"}, ValueError, "activation is 'softmax'"),
        ({"activation": np.tanh}, TypeError, "activation is <ufunc"),
        ({"dy": np.ones(5)}, ValueError, r"dy has shape \(5,\)"),
        ({"activation": "tanh", "y": np.ones(4)}, ValueError, r"y has shape \(4,\)"),
        ({"need": ["x1", "w"]}, ValueError, "a name in need is 'w'"),
        ({"need": ["weight"]}, ValueError, "into has the key 'x1'"),
        ({"into": {"weight": np.ones(4)}}, ValueError, r"into\['weight'\] has shape \(4,\)"),
        ({"into": {"bias": np.ones(4, "f")}}, TypeError, r"into\['bias'\] has dtype float32"),
    ],
)
def test_bad_arguments(changes, error, message):
    dy, *layer = problem((5,), 2, 3, 4, np.float64)
    arguments = dict(zip(NAMES, layer, strict=True)) | changes
    out, total = np.full((5, 4), 7.0), np.full((5, 2), 7.0)
    if not changes.keys() & {"dy", "y", "need", "into"}:
        with pytest.raises(error, match=f"^bilinear: {message}"):
            nl.bilinear(**arguments, out=out)
    arguments["into"] = {"x1": total} | changes.get("into", {})
    with pytest.raises(error, match=f"^bilinear.backward: {message}"):
        nl.bilinear.backward(**{"dy": dy} | arguments)
    assert (out == 7).all()
    assert (total == 7).all()


@linux_only
def test_the_blas_starts_no_thread_and_ends_no_process(python):
    code = """
import os, resource, numpy as np, nonlin as nl
x, weight = np.ones((300, 300), "f"), np.ones((2, 300, 300), "f")
threads = len(os.listdir("/proc/self/task"))
nl.bilinear([1], [1], [[[1]]])
print(len(os.listdir("/proc/self/task")) - threads, flush=True)
os.system("echo [$OPENBLAS_NUM_THREADS]")
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
for room in (16 << 20, 200 << 20):
    resource.setrlimit(resource.RLIMIT_AS, (used + room, resource.RLIM_INFINITY))
    try:
        print(nl.bilinear(x, x, weight)[0, 0])
    except MemoryError as error:
        print("OpenBLAS's working memory" in str(error))
"""
    printed = python(code, NONLIN_NUM_THREADS="1", OPENBLAS_NUM_THREADS="2")
    assert printed.split() == ["0", "[2]", "True", "90000.0"]
