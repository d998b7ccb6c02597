"""linear_log_probs against PyTorch's linear layer and log_softmax in float64."""

import pickle
from unittest import mock

import mpmath
import nonlin as nl
import numpy as np
import pytest
import torch
from arrays import assert_close, every_type, normal
from ml_dtypes import bfloat16
from nonlin._device.device import Device
from nonlin._interop.torch.products import TorchProducts
from nonlin._ops.losses import chunked_loss, row_scores
from systems import linux_only
from torch.nn import functional as F

ROWS, WIDTH, CLASSES = (2, 7), 6, 17
LABELS = np.arange(14).reshape(ROWS) * 3 % CLASSES
LABELS[0, 2:5] = LABELS[1, -1] = -100
FLOATS = "log_probs", "entropy", "logsumexp"
DY = {name: normal(ROWS, np.float32, seed=seed) for seed, name in enumerate(FLOATS, 5)}
CAPPED = {"scale": -2.0, "softcap": 1.5}
WHOLE = chunked_loss.ON_CPU


@pytest.fixture(autouse=True)
def several_chunks_blocks_and_panels(monkeypatch):
    for name in ("ON_CPU", "ON_GPU"):
        monkeypatch.setattr(chunked_loss, name, chunked_loss.Budget(4096, 150, 300))


def layer(dtype=np.float64):
    shapes = (*ROWS, WIDTH), (CLASSES, WIDTH), (CLASSES,)
    return [(normal(shape, seed=seed) / 3).astype(dtype) for seed, shape in enumerate(shapes)]


def leaves(arrays, dtype=torch.float64):
    return [torch.tensor(a.astype(np.float64), dtype=dtype, requires_grad=True) for a in arrays]


def composed(x, weight, bias, scale=1, softcap=None):
    z = scale * F.linear(x, weight, bias)
    z = z if softcap is None else softcap * torch.tanh(z / softcap)
    labels, log_p = torch.tensor(LABELS), z.log_softmax(-1)
    picked = log_p.gather(-1, labels.clamp(min=0)[..., None])[..., 0]
    floats = picked, -(log_p.exp() * log_p).sum(-1), z.logsumexp(-1)
    return *(each.where(labels >= 0, 0) for each in floats), z.argmax(-1).where(labels >= 0, labels)


def fused(x, weight, bias, **options):
    return nl.linear_log_probs(x, weight, LABELS, bias=bias, **options)


def weighted(results, dy=DY, convert=torch.tensor):
    return sum((results[FLOATS.index(name)] * convert(dy[name])).sum() for name in dy)


def exact(arrays, dy=DY, **options):
    """The four results, and then the three gradients."""
    tensors = leaves(arrays)
    results = composed(*tensors, **options)
    gradients = torch.autograd.grad(weighted(results, dy), tensors)
    return [each.detach().numpy() for each in (*results, *gradients)]


def assert_right(found, expected, dtype):
    wide = np.float64 if dtype == np.float64 else np.float32
    types = [wide] * 3 + [np.int64] + [dtype] * 3
    for got, wanted, kind in zip(map(np.asarray, found), expected, types, strict=True):
        assert got.dtype == kind
        if kind == np.int64:
            np.testing.assert_array_equal(got, wanted)
        else:
            assert_close(got, wanted, kind, scale=2 * abs(wanted).max())


def of_logits(z, labels):
    """With a weight of one column, the product is exact."""
    return nl.linear_log_probs(np.ones((len(labels), 1), z.dtype), z[:, None], labels)


@every_type
@pytest.mark.parametrize("options", [{"scale": 0.7}, CAPPED], ids=["scaled", "capped"])
def test_the_results_and_their_gradients(kernels, dtype, options):
    x, weight, bias = arrays = layer(dtype)
    gradients = nl.linear_log_probs.backward(DY, x, weight, LABELS, bias=bias, **options)
    assert_right([*fused(*arrays, **options), *gradients], exact(arrays, **options), dtype)


@pytest.mark.parametrize("name", FLOATS)
def test_a_gradient_for_one_result_which_broadcasts(name):
    (x, weight, bias), dy = layer(), {name: DY[name][0]}
    found = nl.linear_log_probs.backward(
        dict.fromkeys(FLOATS) | dy, x, weight, LABELS, bias=bias, need=["weight"]
    )
    assert (found.x, found.bias) == (None, None)
    np.testing.assert_allclose(found.weight, exact(layer(), dy)[5], atol=1e-14)


@pytest.mark.parametrize("third", [[], [-np.inf]])
def test_a_confident_row_keeps_its_digits(kernels, third):
    x, weight = np.float32([[1]]), np.float32([[40], [0], *[[0]] * len(third)])
    bias = np.float32([0, 0, *third])
    found = np.ravel(nl.linear_log_probs(x, weight, [0], bias=bias))
    np.testing.assert_allclose(found, [-4.2483543e-18, 1.7418252e-16, 40, 0], 56 * 2.0**-23)
    dbias = nl.linear_log_probs.backward({"entropy": 1}, x, weight, [0], bias=bias).bias
    np.testing.assert_allclose(dbias, np.array([-40, 40, 0])[: len(bias)] * np.exp(-40), 1e-5)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("lead", [3, 30, 80])
def test_a_row_that_is_summed_in_blocks(kernels, dtype, lead):
    """The blocks have maxima of their own, and the first is masked whole."""
    z = np.repeat(np.array([-np.inf, 0, 1], dtype), [20000, 30000, 20001])
    z[55000] = lead
    values, numbers = np.unique(z[20000:], return_counts=True)
    with mpmath.workdps(80):
        terms = [(int(n), mpmath.mpf(float(v))) for v, n in zip(values, numbers, strict=True)]
        total = mpmath.log(sum(n * mpmath.exp(v) for n, v in terms))
        entropy = sum(n * mpmath.exp(v - total) * (total - v) for n, v in terms)
        expected = [float(lead - total), float(entropy), float(total), 55000]
    with mock.patch.multiple(chunked_loss, **dict.fromkeys(("ON_CPU", "ON_GPU"), WHOLE)):
        found = np.ravel(of_logits(z, [55000]))
    np.testing.assert_allclose(found, expected, (16 + lead) * np.finfo(dtype).eps)


@pytest.mark.parametrize("places", [1 << 24, 0], ids=["float32", "float64"])
@pytest.mark.parametrize("classes", [5, 300])
def test_the_argmax_is_numpys_for_ties_and_special_values(kernels, monkeypatch, places, classes):
    monkeypatch.setattr(row_scores, "_FLOAT32_PLACES", places)
    monkeypatch.setattr(chunked_loss, "ON_GPU", WHOLE)
    lowest, inf, nan = np.finfo(np.float32).min, np.inf, np.nan
    for rest, *some in [
        (0, 2, 1, 2),
        (-inf,) * 4,
        (-inf, -inf, lowest, lowest),
        (1, inf, nan, nan),
    ]:
        z = np.full(classes, rest, np.float32)
        z[[1, classes // 2, -1]] = some
        assert of_logits(z, [0]).argmax == z.argmax()


@pytest.mark.parametrize("dtype", [bfloat16, np.float64])
@pytest.mark.parametrize("wrap", [lambda f: f, nl.capture], ids=["plain", "captured"])
def test_an_ignored_row_may_hold_anything(device, dtype, wrap):
    ignored, arrays, expected = -(2**40) - 1, layer(dtype), exact(layer(dtype))
    arrays[0][LABELS < 0] = np.resize([np.nan, np.inf, 6e4], (4, 1))
    dy = {n: nl.Tensor(np.where(LABELS < 0, np.nan, DY[n]), device=device) for n in FLOATS}

    def step(x, weight, bias, labels):
        results = nl.linear_log_probs(x, weight, labels, bias=bias, ignore_index=ignored)
        assert not results.argmax.requires_grad
        return *results, *nl.grad(weighted(results, dy, lambda each: each), [x, weight, bias])

    tensors = [nl.Tensor(array, device=device, requires_grad=True) for array in arrays]
    labels = nl.Tensor(np.where(LABELS < 0, ignored, LABELS), device=device)
    expected[3] = np.where(LABELS < 0, ignored, expected[3])
    assert_right([each.numpy() for each in wrap(step)(*tensors, labels)], expected, dtype)


@pytest.mark.parametrize(("rows", "classes"), [((), 3), ((0,), 3), ((2,), 0)])
def test_no_axis_no_rows_and_no_classes(kernels, rows, classes):
    given = np.ones((*rows, 2)), np.ones((classes, 2)), np.full(rows, -100)
    results = nl.linear_log_probs(*given, dtype=np.float16)
    assert [(r.shape, r.dtype) for r in results] == [(rows, t) for t in ("f2", "f2", "f2", "i8")]
    assert not np.any(results[:3])
    assert np.all(results.argmax == -100)
    assert not np.any(nl.linear_log_probs.backward({"entropy": 1}, *given).weight)


@pytest.fixture
def products(monkeypatch):
    """How many there have been, in units of a whole product of the rows that are scored."""
    sizes = []
    for kind in (Device, TorchProducts):

        def counted(device, a, b, *others, multiply=kind.multiply):
            sizes.append(a.size * b.shape[1])
            multiply(device, a, b, *others)

        monkeypatch.setattr(kind, "multiply", counted)
    return lambda: sum(sizes) / ((LABELS >= 0).sum() * WIDTH * CLASSES)


def test_the_tape_takes_one_backward_for_all_the_results(products):
    tensors = [nl.Tensor(array, requires_grad=True) for array in layer()]
    total = weighted(fused(*tensors), DY, nl.Tensor)
    assert products() == 1
    nl.grad(total, tensors)
    assert products() == 4


@pytest.mark.filterwarnings("ignore:.*torch.jit.*(deprecated|not supported)")
def test_pytorchs_derivatives_of_two_orders_and_both_modes():
    def derivatives(function):
        tensors = leaves(layer())
        first = torch.autograd.grad(
            weighted(function(*tensors, **CAPPED)), tensors, None, True, True
        )
        second = torch.autograd.grad(sum(each.square().sum() for each in first), tensors)
        x, weight, bias = (tensor.detach() for tensor in tensors)
        _, moved = torch.func.jvp(lambda w: function(x, w, bias)[:3], (weight,), (weight.cos(),))
        mapped = torch.vmap(lambda each: tuple(function(each, weight, bias)))(torch.stack([x, -x]))
        return first, second, moved, mapped

    torch.testing.assert_close(derivatives(fused), derivatives(composed))


def test_a_masked_class_spoils_no_second_derivative():
    x, weight, _ = leaves(layer())
    bias = torch.tensor([0.0] * CLASSES + [-np.inf], dtype=torch.float64)

    def second(results):
        (first,) = torch.autograd.grad(weighted(results), x, create_graph=True)
        return torch.autograd.grad(first.square().sum(), x)

    found = second(fused(x, torch.cat([weight, weight[:1]]), bias))
    torch.testing.assert_close(found, second(composed(x, weight, None)))


@pytest.mark.parametrize("autocasts", [False, True])
def test_a_traced_graph_knows_the_types(autocasts):
    from torch.fx.experimental.proxy_tensor import make_fx

    def step(x, weight, labels):
        with torch.autocast("cpu", enabled=autocasts):
            results = nl.linear_log_probs(x, weight, labels)
        return *results, *torch.autograd.grad(sum(results[:3]).sum(), [x, weight])

    given = (
        *leaves(layer()[:2], torch.float32 if autocasts else torch.bfloat16),
        torch.tensor(LABELS),
    )
    graph, expected = make_fx(step, tracing_mode="symbolic")(*given), step(*given)
    assert sum("nonlin" in str(node.target) for node in graph.graph.nodes) == 2
    described = [node.meta["val"].dtype for node in graph.graph.output_node().args[0]]
    assert described == [torch.float32] * 3 + [torch.int64] + [given[0].dtype] * 2
    torch.testing.assert_close(graph(*given), expected, rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:.*torch.jit.*(deprecated|not supported)")
@pytest.mark.filterwarnings("ignore:Guards may run slower")
def test_it_compiles_into_one_graph():
    import nonlin.torch  # noqa: F401

    def step(x, weight, bias, labels):
        results = nl.linear_log_probs(x, weight, labels, bias=bias)
        return results.log_probs, results.entropy, results.logsumexp, results.argmax

    tensors = leaves(layer())
    found = torch.compile(step, backend="aot_eager", fullgraph=True)(*tensors, torch.tensor(LABELS))
    found = *found, *torch.autograd.grad(weighted(found), tensors)
    assert_right([each.detach() for each in found], exact(layer()), np.float64)


def test_jax_under_jit_and_grad():
    jax = pytest.importorskip("jax")

    def total(*arrays):
        results = fused(*arrays)
        return weighted(results, DY, np.asarray), results

    gradients, results = jax.jit(jax.grad(total, (0, 1, 2), has_aux=True))(*layer(np.float32))
    assert results.argmax.dtype == jax.numpy.zeros((), int).dtype
    found = *results[:3], np.int64(results.argmax), *gradients
    assert_right(found, exact(layer(np.float32)), np.float32)


def test_dasks_blocks():
    da = pytest.importorskip("dask.array")
    x, weight, bias = layer()
    given = da.from_array(x, (1, 4, WIDTH)), weight, da.from_array(LABELS, (1, 4))
    with nl.flush_subnormals():
        results = nl.linear_log_probs(*given, bias=bias)
    gradients = nl.linear_log_probs.backward(DY, *given, bias=bias)
    assert_right(da.compute(*results, *gradients), exact(layer()), np.float64)
    with pytest.raises(ValueError, match=r"target\[(0, [24]|1, 6)\] is -100"):
        nl.linear_log_probs(*given, ignore_index=-1).entropy.compute()


def test_the_named_tuples_have_lasting_names():
    results = fused(*layer())
    gradients = nl.linear_log_probs.backward(DY, *layer()[:2], LABELS)
    for each, module in (
        (results, b"nonlin._ops.linear_log_probs"),
        (gradients, b"nonlin._gradients"),
    ):
        assert module in pickle.dumps(each)
        assert type(pickle.loads(pickle.dumps(each))) is type(each)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": np.ones((2, 4))}, ValueError, r"x has shape \(2, 4\); expected \(2, 3\)"),
        ({"target": [0, 5]}, ValueError, r"target\[1\] is 5"),
        ({"target": [0.0, 1.0]}, TypeError, "expected integer labels"),
        ({"softcap": 0}, ValueError, "softcap is 0"),
        ({"ignore_index": 2**53 + 1}, ValueError, "that a float64 holds"),
        ({"dtype": int}, TypeError, "expected a float type"),
        ({"temperature": 2}, TypeError, "pass scale=1 / temperature"),
        ({"dy": np.ones(2)}, TypeError, "dy is a ndarray; expected a dict"),
        ({"dy": {}}, ValueError, "dy holds no gradient"),
        ({"dy": {"argmax": 1}}, ValueError, "a key of dy is 'argmax'"),
        ({"dy": {"entropy": np.ones(3)}}, ValueError, r"dy\['entropy'\] has shape \(3,\)"),
    ],
)
def test_bad_arguments(change, error, message):
    arguments = {"x": np.ones((2, 3)), "weight": np.ones((5, 3)), "target": [0, 1]}
    method = nl.linear_log_probs.backward if "dy" in change else nl.linear_log_probs
    with pytest.raises(error, match=f"^linear_log_probs.*: .*{message}"):
        method(**arguments | change)


@pytest.mark.heavy
@linux_only
def test_the_scratch_is_under_128_mib(python):
    """The logits would take 281 MiB."""
    code = """
import re, numpy as np, nonlin as nl
x, weight = np.ones((1500, 8), "float32"), np.ones((49152, 8), "float32")
def peak():
    return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) >> 10
nl.linear_log_probs(x[:2], weight, [0, 1])
before, given = peak(), (x, weight, np.arange(1500))
results = nl.linear_log_probs(*given, softcap=30.0)
nl.linear_log_probs.backward(dict.fromkeys(results._fields[:3], 1), *given, softcap=30.0)
print(peak() - before)"""
    assert 16 < int(python(code)) < 128
