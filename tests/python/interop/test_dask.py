"""Dask arrays stay lazy, and compute to what NumPy's would."""

import re
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import nonlin as nl
import numpy as np
import pytest
from arrays import activation_of, assert_close, assert_same_bits, every_activation, normal

dask = pytest.importorskip("dask")
da = pytest.importorskip("dask.array")

some_types = pytest.mark.parametrize(
    "dtype", [np.float32, np.float64, ml_dtypes.bfloat16], ids=lambda dtype: dtype.__name__
)


def refuse_to_compute(*args, **kwargs):
    raise AssertionError("the call computed something")


@pytest.fixture(autouse=True)
def _only_explicit_computes():
    with dask.config.set({"scheduler": refuse_to_compute, "tokenize.ensure-deterministic": True}):
        yield


def computed(lazy):
    """Also checks that what Dask was promised is what the blocks are."""
    assert isinstance(lazy, da.Array)
    whole, blocks = dask.compute(lazy, list(lazy.to_delayed().flat), scheduler="sync")
    assert (whole.shape, whole.dtype) == (lazy.shape, lazy.dtype)
    for index, block in zip(np.ndindex(lazy.numblocks), blocks, strict=True):
        assert block.shape == tuple(c[i] for c, i in zip(lazy.chunks, index, strict=True))
        assert block.dtype == lazy.dtype
    return whole


def assert_matches(lazy, expected):
    assert_close(computed(lazy), expected, expected.dtype.type, roundings=8)


def largest_block(array):
    return np.prod(array.chunksize)


@every_activation
def test_activations_in_all_three_passes(case):
    f = activation_of(case)
    x, dy, ddx = normal((5, 7)), normal((5, 7), seed=1), normal(7, seed=2)
    lazy_x, lazy_dy = da.from_array(x, (2, 4)), da.from_array(dy, (3, 5))
    got = f(lazy_x), f.backward(lazy_dy, x=lazy_x), *f.double_backward(ddx, lazy_dy, x=lazy_x)
    expected = f(x), f.backward(dy, x=x), *f.double_backward(ddx, dy, x=x)
    assert all(lazy.chunks == lazy_x.chunks for lazy in got)
    for result, wanted in zip(dask.compute(*got, scheduler="sync"), expected, strict=True):
        assert_same_bits(result, wanted)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.int8, bool, ">f4"])
def test_types_and_python_numbers(dtype):
    x = normal((4, 6), dtype)
    lazy = nl.elu.backward(0.1, x=da.from_array(x, 3), alpha=2)
    assert_same_bits(computed(lazy), nl.elu.backward(0.1, x=x, alpha=2))


@pytest.mark.parametrize("shape", [(), (6,), (4, 1), (1, 6), (4, 6)])
@pytest.mark.parametrize("lazy", ["dy", "y", "dy y"])
def test_either_argument_may_be_numpy_and_dy_broadcasts(shape, lazy):
    arrays = {"dy": normal(shape, np.float64), "y": nl.tanh(normal((4, 6), seed=1))}
    mixed = {n: da.from_array(a, 3) if n in lazy.split() else a for n, a in arrays.items()}
    assert_same_bits(computed(nl.tanh.backward(**mixed)), nl.tanh.backward(**arrays))
    assert_matches(nl.softmax.backward(**mixed), nl.softmax.backward(**arrays))


def test_gradients_that_broadcast_against_each_other():
    ddx, dy = normal((4, 1)), normal(6)
    got = nl.identity.double_backward(da.from_array(ddx, 3), da.from_array(dy, 4))
    for lazy, expected in zip(got, nl.identity.double_backward(ddx, dy), strict=True):
        assert_same_bits(computed(lazy), expected)


@pytest.mark.parametrize(
    ("shape", "chunks"),
    [((), ()), ((0, 4), 2), ((4, 0), 2), ((1, 4), ((0, 1), 2)), ((4, 3), ((2, 0, 2), (0, 3)))],
)
def test_empty_and_0d_arrays_and_empty_chunks(shape, chunks):
    x = normal(shape)
    for f in (nl.gelu, nl.softmax):
        assert_matches(f(da.from_array(x, chunks)), f(x))


@pytest.mark.parametrize("f", [nl.softmax, nl.log_softmax, nl.softmax_passthrough])
@pytest.mark.parametrize(
    "options", [{}, {"axis": 0}, {"axis": (0, 2)}, {"axis": None}, {"axis": 1, "coerce": True}]
)
def test_softmax_across_chunk_borders(f, options):
    x, dy = normal((4, 5, 6)), normal((4, 5, 6), seed=1)
    y = f(da.from_array(x, (3, 2, 4)), **options)
    assert_matches(y, f(x, **options))
    dx = f.backward(da.from_array(dy, 3), y=y, **options)
    assert_matches(dx, f.backward(dy, y=computed(y), **options))


def test_a_safe_row_is_judged_whole():
    x = np.array([[-np.inf] * 4, [-np.inf, -np.inf, 0, 0]])
    assert computed(nl.softmax(da.from_array(x, 2), safe=True)).tolist() == [
        [0, 0, 0, 0],
        [0, 0, 0.5, 0.5],
    ]


@pytest.mark.parametrize(
    "options", [{}, {"size": 4, "pad_before": 3, "axis": 3}, {"size": 3, "mode": "within"}]
)
def test_lrn_across_chunk_borders(options):
    x, dy = normal((3, 7, 4, 5)), normal((3, 7, 4, 5), seed=1)
    lazy, options = da.from_array(x, (2, 3, 2, 3)), {"alpha": 1.0, **options}
    assert_matches(nl.lrn(lazy, **options), nl.lrn(x, **options))
    dx = nl.lrn.backward(da.from_array(dy, 4), lazy, **options)
    assert_matches(dx, nl.lrn.backward(dy, x, **options))


@some_types
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("case", ["labels", "weights", "numpy logits", "probabilities"])
def test_cross_entropy(dtype, reduction, case):
    rng = np.random.default_rng(0)
    logits, target = normal((7, 5, 3), dtype), rng.integers(5, size=(7, 3))
    options = {"axis": 1, "reduction": reduction}
    if case != "labels":
        options |= {"weight": rng.random(5), "label_smoothing": 0.2}
    if case == "probabilities":
        target = nl.softmax(normal(logits.shape, np.float64, 1), 1)
    else:
        target[:3] = options["ignore_index"] = 2  # Whole blocks are ignored.
    lazy_logits = logits if case == "numpy logits" else da.from_array(logits, (3, 2, 2))
    lazy = lazy_logits, target if case == "labels" else da.from_array(target, 4)
    lazy_options = dict(options)
    if case == "weights":
        lazy_options["weight"] = da.from_array(options["weight"], 2)

    loss, dlogits = nl.cross_entropy.value_and_grad(logits, target, **options)
    assert_matches(nl.cross_entropy(*lazy, **lazy_options), loss)
    got = nl.cross_entropy.value_and_grad(*lazy, **lazy_options)
    assert_matches(got[0], loss)
    assert_matches(got[1], dlogits)
    dloss = normal(loss.shape, np.float64, 2)
    assert_matches(
        nl.cross_entropy.backward(da.from_array(dloss, 5), *lazy, **lazy_options),
        nl.cross_entropy.backward(dloss, logits, target, **options),
    )


@pytest.mark.parametrize(
    ("shape", "target", "options"),
    [
        ((4, 3), [-100] * 4, {}),
        ((4, 3), [0, 0, 1, -100], {"weight": [0, 0, 1]}),
        ((0, 3), [], {}),
        ((0, 3), [], {"reduction": "sum"}),
        ((3,), 1, {"weight": [1, 2, 3]}),
        ((3,), [0, 1, 0], {}),
    ],
)
def test_cross_entropy_with_no_divisor_no_rows_or_one_row(shape, target, options):
    logits = normal(shape)
    expected = nl.cross_entropy.value_and_grad(logits, target, **options)
    lazy = da.from_array(logits, 2), da.from_array(np.array(target), 2)
    got = nl.cross_entropy.value_and_grad(*lazy, **options)
    for result, wanted in zip(got, expected, strict=True):
        np.testing.assert_allclose(computed(result), wanted, 1e-6)


def test_a_float16_mean_whose_sum_and_count_do_not_fit():
    logits, labels = normal((100_000, 4), np.float16), np.zeros(100_000, np.uint8)
    got = nl.cross_entropy.value_and_grad(da.from_array(logits, (70_000, 2)), labels)
    for lazy, expected in zip(got, nl.cross_entropy.value_and_grad(logits, labels), strict=True):
        assert_matches(lazy, expected)


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("label", [5, -1])
def test_a_bad_label_is_placed_in_the_whole_array(reduction, label):
    logits, labels = da.zeros((8, 6, 5), chunks=3), np.zeros((8, 6), int)
    labels[7, 4] = label
    message = re.escape(f"target[7, 4] is {label}; expected a label from 0 to 4")
    options = {"weight": np.ones(5), "reduction": reduction}
    for lazy in nl.cross_entropy.value_and_grad(logits, da.from_array(labels, 2), **options):
        with pytest.raises(ValueError, match=message):
            computed(lazy)
    with pytest.raises(ValueError, match=message):
        nl.cross_entropy(logits, labels, **options)


@some_types
@pytest.mark.parametrize("activation", [None, "tanh", nl.elu.with_params(alpha=2)])
@pytest.mark.parametrize("lazy", [(0, 1, 2, 3), (0,), (2,)])
def test_bilinear(dtype, activation, lazy):
    shapes = (5, 2, 3), (5, 2, 4), (6, 3, 4), (6,)
    layer = [(normal(shape, seed=i) / 4).astype(dtype) for i, shape in enumerate(shapes)]
    mixed = [da.from_array(a, 2 + i % 2) if i in lazy else a for i, a in enumerate(layer)]
    y, dy = nl.bilinear(*layer, activation=activation), normal((5, 1, 6), dtype, 5)
    assert_matches(nl.bilinear(*mixed, activation=activation), y)
    got = nl.bilinear.backward(da.from_array(dy, 4), *mixed, activation=activation, y=y)
    expected = nl.bilinear.backward(dy, *layer, activation=activation, y=y)
    for result, wanted in zip(got, expected, strict=True):
        assert_matches(result, wanted)


def test_bilinear_gives_what_is_needed_and_rounds_a_sum_once():
    x1 = da.from_array(np.array([[6e4], [6e4], [-6e4], [-6e4], [1]], np.float16), 2)
    x2, weight = np.ones((5, 1), np.float16), np.ones((1, 1, 1), np.float16)
    gradients = nl.bilinear.backward(1, x1, x2, weight, need=["weight", "bias"])
    assert (gradients.x1, gradients.x2, gradients.bias) == (None, None, None)
    assert computed(gradients.weight).item() == 1
    assert nl.bilinear.backward(1, x1, x2, weight, need=()) == (None,) * 4


def test_joining_one_axis_cuts_the_others():
    columns = da.zeros((200_000, 50_000), chunks=(200_000, 500), dtype=np.float32)
    labels = np.zeros(200_000, int)
    results = nl.softmax(columns), nl.lrn(columns), nl.cross_entropy.backward(1, columns, labels)
    for lazy in results:
        assert lazy.chunks[1] == (50_000,)
        assert largest_block(columns) / 2 < largest_block(lazy) <= largest_block(columns)


def test_a_result_or_a_numpy_argument_larger_than_the_blocks_is_cut():
    x, weight = normal((64, 2)), normal((100, 2, 2))
    with dask.config.set({"array.chunk-size": "1 KiB"}):
        y = nl.bilinear(da.from_array(x), x, weight)
        dx = nl.tanh.backward(da.ones(2, np.float32), x=weight)
    assert max(largest_block(y), largest_block(dx)) <= 256
    assert_matches(y, nl.bilinear(x, x, weight))


def test_a_row_too_long_for_a_block_warns():
    with pytest.warns(da.PerformanceWarning, match="softmax: .* blocks of 1000000000 elements"):
        assert nl.softmax(da.zeros((3, 10**9), chunks=(3, 10**7))).chunksize == (1, 10**9)


def test_unknown_chunk_sizes():
    x = normal(9)
    lazy = da.from_array(x, 4)
    positive = lazy[lazy > 0]
    assert_same_bits(nl.log(positive).compute(scheduler="sync"), nl.log(x[x > 0]))
    dx = nl.log.backward(np.float32(2), x=positive)
    assert_same_bits(dx.compute(scheduler="sync"), nl.log.backward(2, x=x[x > 0]))
    for call in (nl.softmax, lambda x: nl.log.backward(lazy, x=x)):
        with pytest.raises(ValueError, match=r"x has shape \(nan,\).*compute_chunk_sizes"):
            call(positive)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: nl.elu(x, alpha=np.nan),
        lambda x: nl.elu(x, beta=1),
        lambda x: nl.gelu.backward(x, y=x),
        lambda x: nl.gelu.backward(x[:3], x=x),
        lambda x: nl.softmax(x, axis=2),
        lambda x: nl.lrn(x, size=0),
        lambda x: nl.lrn(x, mode="within"),
        lambda x: nl.cross_entropy(x, x[:, 0]),
        lambda x: nl.cross_entropy(x, [0, 1]),
        lambda x: nl.cross_entropy(x, x, reduction="all"),
        lambda x: nl.cross_entropy(x, x, weight=[1]),
        lambda x: nl.cross_entropy.backward(x, x, x),
        lambda x: nl.bilinear(x, x, np.ones((2, 6, 5))),
    ],
)
def test_bad_arguments_fail_at_the_call_as_they_do_for_numpy(call):
    x = normal((4, 6))
    with pytest.raises((TypeError, ValueError)) as plain:
        call(x)
    with pytest.raises(plain.type, match=re.escape(str(plain.value))):
        call(da.from_array(x, 2))


def test_refusals():
    x, weight = da.ones((4, 2), chunks=2), np.ones((1, 2, 2))
    with pytest.raises(TypeError, match=r"relu: got out in a call with a Dask.*dask\.array\.store"):
        nl.relu(x, out=np.empty((4, 2)))
    with pytest.raises(TypeError, match="relu: got out"):
        nl.relu(np.ones((4, 2)), out=x)
    with pytest.raises(TypeError, match=r"got into\['weight'\]"):
        nl.bilinear.backward(1.0, x, x, weight, into={"weight": weight})
    with pytest.raises(TypeError, match=r"bilinear: weight is a nonlin\.Tensor"):
        nl.bilinear(x, x, nl.Tensor(weight))
    with pytest.raises(TypeError, match=r"relu: x .*has dtype complex128"):
        nl.relu(x * 1j)
    with pytest.raises(TypeError, match=r"relu: x has blocks of numpy\.MaskedArray"):
        nl.relu(da.ma.masked_less(x, 0))


def test_a_parameter_is_read_at_the_call():
    alpha = np.array(2.0)
    y = nl.leaky_relu(-da.ones(1), alpha)
    alpha[...] = 3
    assert computed(y) == -2


NAMES = """
import dask.array as da, nonlin as nl, numpy as np
x, labels, weight = da.ones((4, 3), chunks=2), da.arange(4, chunks=3) % 3, np.ones((2, 3, 3))
results = [
    nl.elu(x), nl.elu(x, 2), nl.elu.with_params(alpha=3)(x), nl.selu(x), nl.elu(x + 1),
    nl.elu.backward(1.0, x=x), nl.elu.backward(2.0, x=x), *nl.elu.double_backward(x, x, x=x),
    nl.tanh.backward(x, x=x), nl.tanh.backward(x, y=x),
    nl.softmax(x), nl.softmax(x, safe=True), nl.log_softmax(x), nl.lrn(x), nl.lrn(x, 3),
    nl.cross_entropy(x, labels), nl.cross_entropy(x, labels, ignore_index=0),
    *nl.cross_entropy.value_and_grad(x, labels, weight=[1, 2, 3]),
    nl.bilinear(x, x, weight), nl.bilinear(x, x, 2 * weight),
    nl.bilinear(x, x, weight, activation="tanh"), *nl.bilinear.backward(1, x, x, weight)[:3],
    nl.softmax(x, scale=2, where=x > 0), nl.rms_norm(x), *nl.layer_norm.backward(x, x, x[0], x[1]),
    nl.logsumexp(x, 0, keepdims=True), nl.gated(x, x), nl.gated(x, x, "gelu"), nl.xlogy(x, x),
    *nl.prelu.backward(x, x, x[:1]), *nl.sigmoid_cross_entropy.value_and_grad(x, x),
]
names = [result.name for result in results]
"""


@pytest.mark.heavy
def test_task_names_depend_on_the_call_alone(python):
    here = {}
    exec(NAMES, here)
    assert len(set(here["names"])) == len(here["names"])
    assert python(f"{NAMES}print(*names)", PYTHONHASHSEED="1").split() == here["names"]
    assert dask.utils.key_split(here["names"][0]).startswith("elu")


@pytest.mark.heavy
def test_every_kind_of_task_runs_on_a_cluster(python, tmp_path):
    pytest.importorskip("distributed")
    code = f"""{NAMES}
import dask, distributed
expected = dask.compute(*results, scheduler="sync")
with distributed.Client(
    n_workers=1, host="127.0.0.1", dashboard_address=None, local_directory={str(tmp_path)!r},
    scheduler_kwargs={{"dashboard": False, "dashboard_address": "127.0.0.1:0"}},
):
    print(all(map(np.array_equal, dask.compute(*results), expected)))
"""
    assert python(code) == "True"


@pytest.mark.heavy
def test_the_example_streams_more_than_its_workers_may_hold():
    pytest.importorskip("distributed")
    example = Path(__file__).parents[3] / "examples/dask_cluster.py"
    command = [sys.executable, example, "--array-mib", "576", "--worker-mib", "256"]
    printed = subprocess.check_output(command, text=True, timeout=300)
    figures = {name: float(n) for name, n in re.findall(r"^(.+): +(\S+)", printed, re.M)}
    assert figures["logits"] > figures["memory limit of all workers"]
    assert figures["peak memory of a worker"] < 256
    assert figures["loss"] == pytest.approx(figures["loss, from NumPy on a sample"], rel=0.02)
