"""linear_cross_entropy against PyTorch's linear layer and cross-entropy in float64."""

from unittest import mock

import gpu
import nonlin as nl
import numpy as np
import pytest
import torch
from arrays import assert_close, assert_same_bits, every_type, normal
from ml_dtypes import bfloat16
from nonlin._device.gpu import device_named
from nonlin._ops import rows
from nonlin._ops.losses import chunked_loss
from nonlin._ops.losses.linear_cross_entropy_ops import Forward
from nonlin._runtime.cuda import cuda
from systems import linux_only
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


@pytest.fixture(params=["whole", "chunks"])
def chunks(request, monkeypatch):
    if request.param == "chunks":
        for name in ("ON_CPU", "ON_GPU"):
            monkeypatch.setattr(chunked_loss, name, chunked_loss.Budget(4096, 150, 300))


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


@pytest.mark.parametrize(("count", "options"), [(0, "plain"), (4, "plain"), (4, "smoothed")])
def test_with_no_row_to_score_the_mean_is_nan_and_the_gradients_are_zero(kernels, count, options):
    x, (_, weight, bias) = np.full((count, WIDTH), 7.0), layer()
    loss, gradients = nl.linear_cross_entropy.value_and_grad(
        x, weight, np.full(count, -100), bias=bias, **OPTIONS[options]
    )
    assert np.isnan(loss)
    assert not any(gradient.any() for gradient in gradients)


def with_garbage_in_ignored_rows(dtype=np.float64):
    x, weight, bias = layer(dtype)
    x[LABELS == -100] = np.resize([np.nan, np.inf, -np.inf, 6e4], (8, 1))
    return x, weight, bias


@every_type
@pytest.mark.parametrize("wrap", [lambda f: f, nl.capture], ids=["plain", "captured"])
@pytest.mark.parametrize(("options", "ignored"), [("smoothed", -100), ("capped", 2**40 + 1)])
def test_an_ignored_row_may_hold_anything(device, chunks, dtype, wrap, options, ignored):
    options, expected = dict(OPTIONS[options]), exact(layer(dtype), **OPTIONS[options])
    if "class_weight" in options:
        options["class_weight"] = nl.Tensor(options["class_weight"], device=device)

    def step(x, weight, bias, labels):
        loss = nl.linear_cross_entropy(
            x, weight, labels, bias=bias, ignore_index=ignored, **options
        )
        return loss, *nl.grad(loss, [x, weight, bias])

    arrays = with_garbage_in_ignored_rows(dtype)
    tensors = [nl.Tensor(array, device=device, requires_grad=True) for array in arrays]
    found = wrap(step)(*tensors, nl.Tensor(np.where(LABELS < 0, ignored, LABELS), device=device))
    assert_all_close([tensor.numpy() for tensor in found], expected, dtype)


def test_an_ignored_row_spoils_no_second_derivative():
    def second(loss, tensors):
        first = torch.autograd.grad(loss, tensors, create_graph=True)
        return torch.autograd.grad(sum(g.square().sum() for g in first), tensors)

    ours, theirs = leaves(with_garbage_in_ignored_rows()), leaves(layer())
    loss = nl.linear_cross_entropy(*ours[:2], LABELS, bias=ours[2], softcap=2)
    torch.testing.assert_close(second(loss, ours), second(composed(*theirs, softcap=2), theirs))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_mean_whose_sum_is_out_of_range(kernels, chunks, dtype):
    """A row's loss is its x."""
    x = np.linspace(0.25, 0.75, 301, dtype=dtype)[:, None] * np.finfo(dtype).max
    weight, labels = np.array([[0], [1]], dtype), np.where(np.arange(301) == 150, -100, 0)
    loss, gradients = nl.linear_cross_entropy.value_and_grad(x, weight, labels)
    expected = np.finfo(dtype).max / 2
    found = np.array([loss, gradients.weight[1, 0], gradients.x[0, 0]])
    np.testing.assert_allclose(found, [expected, expected, 1 / 300], 16 * np.finfo(dtype).eps)
    assert nl.linear_cross_entropy(x, weight, labels, reduction="sum") == np.inf


def test_a_mean_over_dasks_blocks_whose_sum_is_out_of_range():
    x = pytest.importorskip("dask.array").full((30, 1), 1e308, chunks=7)
    loss = nl.linear_cross_entropy(x, [[0.0], [1.0]], [0] * 30, class_weight=[4.0, 1.0])
    assert loss.compute() == pytest.approx(1e308, rel=1e-15)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("end", ["max", "smallest_subnormal"])
def test_the_scale_of_the_class_weights_does_not_change_a_mean(kernels, dtype, end):
    (x, weight, bias), shares = layer(dtype), np.arange(1.0, CLASSES + 1)
    unit = getattr(np.finfo(dtype), end) / dtype(32 if end == "max" else 1)
    loss, gradients = nl.linear_cross_entropy.value_and_grad(
        x, weight, LABELS, bias=bias, class_weight=(shares * unit).astype(dtype)
    )
    assert_all_close([loss, *gradients], exact(layer(dtype), class_weight=shares), dtype)


@pytest.mark.parametrize(("dtype", "lead"), [(np.float32, 87), (np.float64, 708)])
def test_a_mean_of_the_smallest_normal_losses(kernels, chunks, dtype, lead):
    x, weight = np.full((1000, 1), lead, dtype), np.array([[0], [1]], dtype)
    loss = nl.linear_cross_entropy(x, weight, np.ones(1000, int))
    np.testing.assert_allclose(loss, np.exp(-float(lead)), 16 * np.finfo(dtype).eps)


@pytest.fixture
def idle_gpu():
    """The simulation only logs its launches, and touches no memory."""
    gpu.require_simulation()
    cuda.set_runs_work(False)
    cuda.take_log(), cuda.take_peak_bytes()
    yield
    cuda.set_runs_work(True)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(8192,), (4, 2048)])
def test_a_gpu_gets_few_launches_of_many_rows(idle_gpu, shape):
    """Llama 3.2 1B's head. PyTorch's kernels are counted, and not run."""
    x, weight = (torch.empty(*s, 2048, dtype=torch.bfloat16) for s in (shape, [128256]))
    theirs = mock.Mock(side_effect=lambda *_, out=None: out)
    with (
        gpu.torch_device(),
        mock.patch.object(torch, "mm", theirs),
        mock.patch.multiple(torch.Tensor, addmm_=theirs, add_=theirs, copy_=theirs),
        mock.patch.object(rows, "run", wraps=rows.run) as over_rows,
    ):
        nl.linear_cross_entropy.value_and_grad(x, weight, torch.empty(shape, dtype=torch.long))
    scored = [c.args[4].shape[0] for c in over_rows.call_args_list if c.kwargs.get("dvalues")]
    assert len(cuda.take_log()) + theirs.call_count < 100
    assert sum(scored) == 8192
    assert min(scored) >= 512  # An H100 has 132 multiprocessors, and a row keeps one busy.
    # cuBLAS has its fast kernels only for matrices that are aligned.
    factors = [factor for call in theirs.call_args_list for factor in call.args]
    assert not any(factor.data_ptr() % 16 for factor in factors)


@pytest.mark.gpu
@pytest.mark.parametrize("softcap", [None, 30.0])
@pytest.mark.parametrize("dtype", [np.float32, bfloat16])
def test_the_scratch_on_a_gpu_is_under_1_gib(idle_gpu, dtype, softcap):
    """The logits would take 16 GiB in float32."""
    place = device_named("cuda:0")
    x, weight = (place.empty((count, 2048), np.dtype(dtype)) for count in (32768, 128256))
    values = {"x": x, "weight": weight, "target": place.empty((32768,), np.dtype(int))}
    cuda.take_peak_bytes()
    Forward("loss", -100, 0, 1, softcap, "mean", need=("x", "weight")).run(place, values, {})
    unrounded = 4 * weight.size * (dtype is bfloat16)
    assert 1 << 29 < cuda.take_peak_bytes() - x.nbytes - weight.nbytes - unrounded < 1 << 30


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
@linux_only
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
    assert 16 < int(python(code, OMP_WAIT_POLICY="passive")) < 128
