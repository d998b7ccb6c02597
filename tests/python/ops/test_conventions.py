"""What the manual's tables of other libraries say about PyTorch and ONNX, checked against them."""

import nonlin as nl
import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from arrays import normal
from onnx import helper
from torch.nn import functional

INF, NAN = np.inf, np.nan
SHAPE = (2, 7, 3, 4)
SOFTMAXES = [
    (nl.softmax, "Softmax", functional.softmax),
    (nl.log_softmax, "LogSoftmax", functional.log_softmax),
]
both_softmaxes = pytest.mark.parametrize(
    ("ours", "operator", "theirs"), SOFTMAXES, ids=["softmax", "log_softmax"]
)
every_reduction = pytest.mark.parametrize("reduction", ["mean", "sum", "none"])


def assert_agree(got, expected):
    tolerance = 1e-5 if got.dtype == np.float32 else 1e-12
    assert got.shape == expected.shape
    np.testing.assert_allclose(got, expected, tolerance, tolerance)


def run_onnx(operator, *inputs, opset=13, **attributes):
    feed = {f"input{i}": array for i, array in enumerate(inputs)}
    graph = helper.make_graph(
        [helper.make_node(operator, list(feed), ["y"], **attributes)],
        operator,
        [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(a.dtype), a.shape)
            for name, a in feed.items()
        ],
        [helper.make_empty_tensor_value_info("y")],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=8)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 4  # Some tests expect a refusal.
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), options, providers=["CPUExecutionProvider"]
    )
    return session.run(None, feed)[0]


def run_torch(function, *inputs, dy=1):
    """The result, and then the gradient for each input."""
    tensors = [torch.tensor(array, requires_grad=True) for array in inputs]
    y = function(*tensors)
    gradients = torch.autograd.grad(y, tensors, torch.tensor(dy, dtype=y.dtype).expand_as(y))
    return y.detach().numpy(), *(gradient.numpy() for gradient in gradients)


def torch_cross_entropy(logits, target, weight=None, **options):
    target, weight = torch.tensor(target), None if weight is None else torch.tensor(weight)
    return run_torch(lambda x: functional.cross_entropy(x, target, weight, **options), logits)


def labels_with(ignored):
    labels = np.random.default_rng(0).integers(7, size=(2, 3, 4))
    labels.flat[::5] = ignored
    return labels


@both_softmaxes
def test_onnx_softmax_coerces_up_to_opset_12(ours, operator, theirs):
    x = normal(SHAPE)
    assert_agree(ours(x), run_onnx(operator, x, opset=13))
    assert_agree(ours(x, axis=1, coerce=True), run_onnx(operator, x, opset=12))
    for axis in (0, 1, -2):
        assert_agree(ours(x, axis), run_onnx(operator, x, opset=13, axis=axis))
        assert_agree(ours(x, axis, coerce=True), run_onnx(operator, x, opset=12, axis=axis))


@both_softmaxes
@pytest.mark.parametrize("dim", [0, 1, -1])
def test_torch_softmax(ours, operator, theirs, dim):
    x, dy = normal(SHAPE, np.float64), normal(SHAPE, np.float64, 1)
    y, dx = run_torch(lambda x: theirs(x, dim), x, dy=dy)
    assert_agree(ours(x, dim), y)
    assert_agree(ours.backward(dy, y=y, axis=dim), dx)


def test_the_peers_round_a_far_leader_to_zero():
    x = np.float32([[30, 0]])
    assert nl.log_softmax(x)[0, 0] == pytest.approx(-np.exp(-30), rel=1e-5, abs=0)
    assert run_onnx("LogSoftmax", x)[0, 0] == 0
    assert functional.log_softmax(torch.tensor(x), -1)[0, 0] == 0


@every_reduction
def test_onnx_cross_entropy(reduction):
    logits, weight = normal(SHAPE), abs(normal(7, seed=1))
    for labels, options in ((labels_with(0), {}), (labels_with(2), {"ignore_index": 2})):
        options["reduction"] = reduction
        assert_agree(
            nl.cross_entropy(logits, labels, axis=1, **options),
            run_onnx("SoftmaxCrossEntropyLoss", logits, labels, **options),
        )
        assert_agree(
            nl.cross_entropy(logits, labels, axis=1, weight=weight, **options),
            run_onnx("SoftmaxCrossEntropyLoss", logits, labels, weight, **options),
        )


def test_onnx_cross_entropy_has_no_smoothing_and_ignores_nothing_by_default():
    attributes = onnx.defs.get_schema("SoftmaxCrossEntropyLoss").attributes
    assert set(attributes) == {"ignore_index", "reduction"}
    with pytest.raises(Exception, match=r"[Oo]ut of range"):
        run_onnx("SoftmaxCrossEntropyLoss", normal(SHAPE), labels_with(-100))


@every_reduction
@pytest.mark.parametrize("smoothing", [0, 0.2])
@pytest.mark.parametrize("weight", [None, np.linspace(0, 2, 7)], ids=["plain", "weighted"])
def test_torch_cross_entropy(reduction, smoothing, weight):
    logits = normal(SHAPE, np.float64)
    options = {"weight": weight, "label_smoothing": smoothing, "reduction": reduction}
    for x, target, axis in (
        (logits, labels_with(-100), 1),
        (logits, abs(normal(SHAPE, np.float64, 1)), 1),
        (logits[0, :, 0, 0], np.array(3), 0),
    ):
        loss, gradient = nl.cross_entropy.value_and_grad(x, target, axis=axis, **options)
        their_loss, their_gradient = torch_cross_entropy(x, target, **options)
        assert_agree(loss, their_loss)
        assert_agree(gradient, their_gradient)


def test_torch_cross_entropy_has_nan_where_ours_has_zero():
    masked = np.array([[-INF, 2]])
    for target, weight in ((np.array([[0.0, 1]]), None), (np.array([0]), np.array([0.0, 1]))):
        assert nl.cross_entropy(masked, target, weight=weight, reduction="sum") == 0
        assert np.isnan(torch_cross_entropy(masked, target, weight, reduction="sum")[0])
    spoiled = np.array([[NAN, 2]])
    assert not nl.cross_entropy.backward(1, spoiled, [-100], reduction="sum").any()
    assert np.isnan(torch_cross_entropy(spoiled, [-100], reduction="sum")[1]).all()


@pytest.mark.parametrize("size", [1, 3, 5])
def test_onnx_lrn(size):
    x = normal(SHAPE) * 100  # Large enough for the default alpha to count.
    assert_agree(nl.lrn(x, size), run_onnx("LRN", x, size=size))
    expected = run_onnx("LRN", x, size=size, alpha=0.001, beta=0.6, bias=2.0)
    assert_agree(nl.lrn(x, size, 0.001, 0.6, k=2), expected)


@pytest.mark.parametrize("size", [2, 4])
def test_onnx_defines_an_even_window_to_reach_further_after(size):
    # ONNX Runtime refuses even sizes, so this goes by the operator's definition.
    definition = onnx.defs.get_schema("LRN").doc
    assert "c - floor((size - 1) / 2)" in definition
    assert "c + ceil((size - 1) / 2)" in definition
    x = normal(SHAPE, np.float64)
    before, after = int(np.floor((size - 1) / 2)), int(np.ceil((size - 1) / 2))
    sums = [(x[:, max(c - before, 0) : c + after + 1] ** 2).sum(1) for c in range(7)]
    assert_agree(nl.lrn(x, size, alpha=1), x / (1 + np.stack(sums, 1) / size) ** 0.75)


@pytest.mark.parametrize(
    ("shape", "attributes", "message"),
    [
        (SHAPE, {"size": 4}, "size_ % 2"),
        (SHAPE, {"size": 3, "alpha": 0.0}, "alpha_ > 0"),
        (SHAPE, {"size": 3, "beta": -1.0}, "beta_ > 0"),
        (SHAPE[:3], {"size": 3}, "== 4"),
    ],
)
def test_what_onnx_runtimes_lrn_refuses(shape, attributes, message):
    with pytest.raises(Exception, match=message):
        run_onnx("LRN", normal(shape), **attributes)


def test_a_huge_element_spoils_onnx_runtimes_later_channels():
    ones = np.ones((1, 8, 1, 1), np.float32)
    x = ones.copy()
    x[0, 1] = 1e6
    expected = nl.lrn(ones, 3, 1)[:, 3:]
    assert_agree(nl.lrn(x, 3, 1)[:, 3:], expected)
    assert not np.isclose(run_onnx("LRN", x, size=3, alpha=1.0)[:, 3:], expected).any()


@pytest.mark.parametrize("size", [2, 3, 4, 9])
@pytest.mark.parametrize("shape", [SHAPE[:3], SHAPE, (*SHAPE, 2)], ids=str)
@pytest.mark.parametrize("params", [(), (0.9, 0.6, 2)], ids=["defaults", "strong"])
def test_torch_lrn(size, shape, params):
    x, dy = normal(shape, np.float64), normal(shape, np.float64, 1)
    y, dx = run_torch(lambda x: functional.local_response_norm(x, size, *params), x, dy=dy)
    assert_agree(nl.lrn(x, size, *params, pad_before=size // 2), y)
    assert_agree(nl.lrn.backward(dy, x, size, *params, pad_before=size // 2), dx)


@pytest.mark.parametrize("scale", [1e-16, 1e18])
def test_the_lrn_gradient_is_right_where_torchs_leaves_the_range(scale):
    x, params = np.float32([[[1], [2], [3]]]) * np.float32(scale), (3, 1, 0.75, 0)
    theirs, exact = (
        run_torch(lambda x: functional.local_response_norm(x, *params), x.astype(dtype))[1]
        for dtype in (np.float32, np.float64)
    )
    np.testing.assert_allclose(nl.lrn.backward(1, x, *params), exact, 1e-5)
    assert not np.allclose(theirs, exact, rtol=0.5, atol=0)


@pytest.mark.parametrize("batch", [(), (6,), (2, 3)], ids=str)
def test_bilinear(batch):
    shapes = (*batch, 5), (*batch, 3), (*batch, 4), (5, 3, 4), (5,)
    dy, *layer = (normal(shape, np.float64, seed) for seed, shape in enumerate(shapes))
    ours = nl.bilinear(*layer), *nl.bilinear.backward(dy, *layer)
    for got, expected in zip(ours, run_torch(functional.bilinear, *layer, dy=dy), strict=True):
        assert_agree(got, expected)
    x1, x2, weight, _ = layer
    expected = run_onnx("Einsum", x1, weight, x2, equation="...m,kmn,...n->...k")
    assert_agree(nl.bilinear(x1, x2, weight), expected)


def test_onnx_has_no_bilinear_operator():
    assert not [s.name for s in onnx.defs.get_all_schemas() if "bilinear" in s.name.lower()]
