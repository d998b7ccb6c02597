"""linear_cross_entropy against PyTorch's linear layer and cross-entropy in float64."""

from unittest import mock

import nonlin as nl
import numpy as np
import pytest
import torch
from arrays import assert_close, assert_same_bits, every_type, normal
from ml_dtypes import bfloat16
from nonlin._ops import chunked_loss
from torch.nn import functional as F

ROWS, WIDTH, CLASSES = (3, 13), 6, 17
LABELS = np.arange(39).reshape(ROWS) % CLASSES
LABELS[0, 2:9] = LABELS[2, -1] = -100
OPTIONS = {
    "plain": {},
    "smoothed": {"label_smoothing": 0.2, "class_weight": np.linspace(0.5, 2, CLASSES)},
    "scaled": {"scale": -0.7},
    "capped": {"scale": 2.0, "softcap": 1.5},
}
every_reduction = pytest.mark.parametrize("reduction", ["mean", "sum", "none"])


@pytest.fixture(params=[108 << 20, 4096], ids=["whole", "chunks"])
def chunks(request, monkeypatch):
    monkeypatch.setattr(chunked_loss, "CHUNK_BYTES", request.param)
    monkeypatch.setattr(chunked_loss, "PANEL_BYTES", request.param // 27)


def layer(dtype=np.float64):
    shapes = (*ROWS, WIDTH), (CLASSES, WIDTH), (CLASSES,)
    return [(normal(shape, seed=seed) / 3).astype(dtype) for seed, shape in enumerate(shapes)]


def leaves(arrays, dtype=torch.float64):
    return [torch.tensor(a.astype(np.float64), dtype=dtype, requires_grad=True) for a in arrays]


def composed(x, weight, bias, labels=LABELS, scale=1, softcap=None, class_weight=None, **options):
    z = scale * F.linear(x, weight, bias)
    z = z if softcap is None else softcap * torch.tanh(z / softcap)
    weights = None if class_weight is None else torch.tensor(class_weight)
    return F.cross_entropy(z.movedim(-1, 1), torch.tensor(labels), weights, **options)


def exact(arrays, dloss=1.0, **options):
    tensors = leaves(arrays)
    loss = composed(*tensors, **options)
    gradients = torch.autograd.grad((loss * torch.tensor(dloss)).sum(), tensors)
    return [result.detach().numpy() for result in (loss, *gradients)]


def assert_all_close(found, expected, dtype):
    for got, wanted in zip(found, expected, strict=True):
        assert got.dtype == dtype
        assert_close(np.asarray(got), wanted, dtype, scale=2 * abs(wanted).max())


@every_type
@every_reduction
@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_the_loss_and_its_gradients(kernels, chunks, dtype, reduction, options):
    x, weight, bias = arrays = layer(dtype)
    expected = exact(arrays, reduction=reduction, **options)
    options = options | {"bias": bias, "reduction": reduction}
    loss, gradients = nl.linear_cross_entropy.value_and_grad(x, weight, LABELS, **options)
    assert_all_close([loss, *gradients], expected, dtype)
    apart = nl.linear_cross_entropy.backward(1, x, weight, LABELS, **options)
    assert_all_close(
        [nl.linear_cross_entropy(x, weight, LABELS, **options), *apart], expected, dtype
    )


def test_each_row_has_its_own_dloss(chunks):
    (x, weight, bias), dloss = layer(), normal(ROWS, seed=9)
    found = nl.linear_cross_entropy.backward(dloss, x, weight, LABELS, bias=bias, reduction="none")
    assert_all_close(found, exact(layer(), dloss, reduction="none")[1:], np.float64)

    found = nl.linear_cross_entropy.backward(
        [0, 3], [[1], [2]], [[0], [1]], [0, 1], reduction="none"
    )
    assert found.x.ravel() == pytest.approx([0, -0.35760877])
    assert found.weight.ravel() == pytest.approx([0.71521753, -0.71521753])


def test_layouts_and_lists_change_nothing(chunks):
    x, weight, bias = layer()
    expected = exact(layer())
    for form in (np.asfortranarray, np.ndarray.tolist, lambda a: a.astype(a.dtype.newbyteorder())):
        given = form(x), form(weight), form(LABELS)
        loss, gradients = nl.linear_cross_entropy.value_and_grad(*given, bias=form(bias))
        assert_all_close([loss, *gradients], expected, np.float64)


def test_one_row_without_an_axis_for_it():
    x, weight, _ = layer()
    loss, gradients = nl.linear_cross_entropy.value_and_grad(x[1, 1], weight, 3, reduction="none")
    dz = np.exp(nl.log_softmax(weight @ x[1, 1])) - np.eye(CLASSES)[3]
    assert_all_close([loss, gradients.x], [-np.log(dz[3] + 1), dz @ weight], np.float64)


@pytest.mark.parametrize("rows", [0, 4])
def test_with_no_row_to_score_the_mean_is_nan_and_the_gradients_are_zero(kernels, rows):
    x, (_, weight, bias) = np.full((rows, WIDTH), 7.0), layer()
    loss, gradients = nl.linear_cross_entropy.value_and_grad(
        x, weight, np.full(rows, -100), bias=bias
    )
    assert np.isnan(loss)
    assert not any(gradient.any() for gradient in gradients)


def test_on_the_cpu_an_ignored_row_may_hold_nan():
    x, weight, bias = layer()
    x[LABELS == -100] = np.nan
    loss, gradients = nl.linear_cross_entropy.value_and_grad(x, weight, LABELS, bias=bias)
    assert_all_close([loss, *gradients], exact(layer()), np.float64)


def test_a_16_bit_gradient_is_summed_in_float32(chunks):
    x, weight = np.ones((2048, 1), bfloat16), np.zeros((2, 1), bfloat16)
    found = nl.linear_cross_entropy.backward(1, x, weight, np.zeros(2048, int), reduction="sum")
    assert found.weight.tolist() == [[-1024], [1024]]


def test_the_threads_change_no_bit():
    x, weight, labels = normal((300, 70), np.float32), normal((900, 70), np.float32), np.arange(300)
    results = []
    for threads in (1, 3):
        nl.set_num_threads(threads)
        loss, gradients = nl.linear_cross_entropy.value_and_grad(x, weight, labels)
        results.append([np.asarray(loss), *gradients[:2]])
    for one, three in zip(*results, strict=True):
        assert_same_bits(one, three)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"weight": np.ones(3)}, ValueError, r"weight has shape \(3,\)"),
        ({"x": np.ones((2, 4))}, ValueError, r"x has shape \(2, 4\); expected \(2, 3\)"),
        ({"target": [0]}, ValueError, r"target has shape \(1,\)"),
        ({"target": [0, 5]}, ValueError, "5"),
        ({"target": [0.0, 1.0]}, TypeError, "expected integer labels"),
        ({"bias": np.ones(3)}, ValueError, "bias has shape"),
        ({"class_weight": np.ones(3)}, ValueError, "class_weight has shape"),
        ({"softcap": 0}, ValueError, "softcap is 0"),
        ({"scale": np.nan}, ValueError, "scale"),
        ({"label_smoothing": 2}, ValueError, "label_smoothing is 2"),
        ({"reduction": "max"}, ValueError, "reduction"),
    ],
)
def test_bad_arguments(change, error, message):
    arguments = {"x": np.ones((2, 3)), "weight": np.ones((5, 3)), "target": [0, 1]}
    with pytest.raises(error, match=f"^linear_cross_entropy: .*{message}"):
        nl.linear_cross_entropy(**arguments | change)


def products_in(step):
    """In units of one whole product of the rows that are scored."""
    total, multiply = [], torch.mm

    def counted(a, b, **out):
        total.append(a.numel() * b.shape[1])
        return multiply(a, b, **out)

    with (
        mock.patch.object(torch, "mm", counted),
        mock.patch.object(torch.Tensor, "addmm_", lambda out, a, b: out.add_(counted(a, b))),
    ):
        step()
    return sum(total) / ((LABELS != -100).sum() * WIDTH * CLASSES)


def test_no_product_is_wasted(chunks):
    x, weight, _ = leaves(layer())

    def train(x, weight, **options):
        return lambda: nl.linear_cross_entropy(x, weight, LABELS, **options).sum().backward()

    assert products_in(torch.no_grad()(lambda: nl.linear_cross_entropy(x, weight, LABELS))) == 1
    assert products_in(train(x, weight)) == 3
    assert products_in(train(x, weight.detach())) == 2
    assert products_in(train(x, weight, reduction="none")) == 4


@pytest.mark.parametrize("library", ["torch", "tape"])
def test_a_second_backward_has_its_own_dloss(library):
    if library == "torch":
        tensors = leaves(layer())

        def grad(y, tensors):
            return torch.autograd.grad(y, tensors, retain_graph=True)
    else:
        tensors, grad = [nl.Tensor(array, requires_grad=True) for array in layer()], nl.grad
    loss = nl.linear_cross_entropy(*tensors[:2], LABELS, bias=tensors[2])
    found = {dloss: grad(loss * dloss, tensors) for dloss in (3.0, -0.5)}
    for dloss, gradients in found.items():
        assert_all_close([g.numpy() for g in gradients], exact(layer(), dloss)[1:], np.float64)


def test_loss_scaling_saves_float16_gradients_from_underflow():
    arrays = layer(np.float16)
    arrays[0] *= np.float16(2**-12)
    options = {"scale": 2.0**-12, "reduction": "mean"}
    x, weight, bias = leaves(arrays, torch.float16)
    loss = nl.linear_cross_entropy(x, weight, LABELS, bias=bias, dtype="float32", **options)
    (loss * 2**24).backward()
    assert_all_close([weight.grad.numpy()], exact(arrays, 2.0**24, **options)[2:3], np.float16)


def test_a_reversed_view_of_a_tensors_memory():
    x, weight, _ = layer()
    reversed_rows = torch.tensor(weight[::-1].copy()).numpy()[::-1]
    loss = nl.linear_cross_entropy(torch.tensor(x), reversed_rows, LABELS)
    torch.testing.assert_close(loss, composed(*leaves([x, weight]), None))


def test_the_products_follow_autocast(chunks):
    ours, theirs = leaves(layer(), torch.float32), leaves(layer(), torch.float32)
    with torch.autocast("cpu"):
        loss, expected = nl.linear_cross_entropy(*ours[:2], LABELS), composed(*theirs[:2], None)
    torch.testing.assert_close(loss, expected)
    assert abs(loss - composed(*theirs[:2], None)) > 1e-5
    found, wanted = torch.autograd.grad(loss, ours[:2]), torch.autograd.grad(expected, theirs[:2])
    torch.testing.assert_close(found, wanted, rtol=0, atol=max(w.abs().max() for w in wanted) / 64)


@pytest.mark.heavy
@pytest.mark.parametrize("library", ["numpy", "torch"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_scratch_is_under_128_mib(python, library, dtype):
    """The logits would take 750 MiB in float32."""
    code = f"""
import re, ml_dtypes, numpy as np, nonlin as nl
x, weight = np.ones((4000, 8), "{dtype}"), np.ones((49152, 8), "{dtype}")
if "{library}" == "torch":
    import torch
    x, weight = (torch.ones(a.shape, dtype=torch.{dtype}) for a in (x, weight))
def peak():
    return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) >> 10
nl.linear_cross_entropy.value_and_grad(x[:2], weight, [0, 1])
before = peak()
nl.linear_cross_entropy.value_and_grad(x, weight, np.arange(4000), softcap=30.0)
print(peak() - before)"""
    assert 16 < int(python(code)) < 128
