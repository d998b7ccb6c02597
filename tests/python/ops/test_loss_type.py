"""cross_entropy's `dtype`, for each kind of array."""

import jax.numpy as jnp
import nonlin as nl
import nonlin.torch
import numpy as np
import pytest
import torch
from accuracy import FLOAT_TYPES
from arrays import assert_close, every_type, normal
from ml_dtypes import bfloat16
from torch._subclasses import FakeTensorMode
from torch.nn import functional as F

LABELS = np.arange(40) % 5
every_reduction = pytest.mark.parametrize("reduction", ["mean", "sum", "none"])


def exact(logits, **options):
    """The loss and its gradient, from PyTorch in float64."""
    x = torch.tensor(logits.astype(np.float64), requires_grad=True)
    loss = F.cross_entropy(x, torch.tensor(LABELS), **options)
    return loss.detach().numpy(), torch.autograd.grad(loss.sum(), x)[0].numpy()


@every_type
@every_reduction
@pytest.mark.parametrize("loss_type", FLOAT_TYPES)
@pytest.mark.parametrize("smoothing", [0, 0.1])
def test_the_loss_has_the_digits_of_its_type(kernels, dtype, loss_type, reduction, smoothing):
    logits, options = normal((40, 5), dtype), {"reduction": reduction, "label_smoothing": smoothing}
    expected, gradient = exact(logits, **options)
    options["dtype"] = loss_type
    loss, dlogits = nl.cross_entropy.value_and_grad(logits, LABELS, **options)
    for each in (loss, nl.cross_entropy(logits, LABELS, **options)):
        assert_close(np.asarray(each), expected, loss_type)
    for each in (dlogits, nl.cross_entropy.backward(1, logits, LABELS, **options)):
        assert_close(each, gradient, dtype)


@every_reduction
@pytest.mark.parametrize("chunks", [3, 40])
@pytest.mark.parametrize(
    ("dtype", "loss_type"),
    [(bfloat16, np.float32), (np.float32, np.float64), (np.float64, bfloat16)],
)
def test_dask(dtype, loss_type, chunks, reduction):
    da = pytest.importorskip("dask.array")
    logits = normal((40, 5), dtype)
    lazy = nl.cross_entropy.value_and_grad(
        da.from_array(logits, chunks), LABELS, reduction=reduction, dtype=loss_type
    )
    expected = exact(logits, reduction=reduction)
    for result, wanted, kind in zip(lazy, expected, (loss_type, dtype), strict=True):
        assert result.dtype == kind
        assert_close(np.asarray(result.compute()), wanted, kind)


def test_a_mean_over_one_block_whose_sum_overflows():
    da = pytest.importorskip("dask.array")
    logits = da.from_array(np.float16([[0, 60000]] * 4), -1)
    assert nl.cross_entropy(logits, [0] * 4).compute() == 60000


@pytest.mark.parametrize("wrap", [lambda f: f, nl.capture], ids=["plain", "captured"])
def test_the_tape(device, wrap):
    def step(x, labels):
        loss = nl.cross_entropy(x, labels, dtype="f4")
        return loss, *nl.grad(loss * 2**17, x)  # Beyond float16, as a loss scale is.

    logits = normal((40, 5), np.float16)
    x = nl.Tensor(logits, device=device, requires_grad=True)
    loss, dlogits = wrap(step)(x, nl.Tensor(LABELS, device=device))
    assert_close(loss.numpy(), exact(logits)[0], np.float32)
    assert_close(dlogits.numpy(), exact(logits)[1] * 2**17, np.float16)


@pytest.mark.filterwarnings("ignore:Guards may run slower on Python 3.13.0")
@pytest.mark.parametrize("compiles", [False, True])
def test_torch(compiles):
    def loss_of(x, labels):
        return nl.cross_entropy(x, labels, dtype=torch.float32)

    logits = normal((40, 5), np.float16)
    x = torch.tensor(logits, requires_grad=True)
    function = torch.compile(loss_of, fullgraph=True, backend="aot_eager") if compiles else loss_of
    loss = function(x, torch.tensor(LABELS))
    assert_close(loss.detach().numpy(), exact(logits)[0], np.float32)
    assert_close(torch.autograd.grad(loss, x)[0].numpy(), exact(logits)[1], np.float16)


def test_fake_tensors():
    with FakeTensorMode():
        arguments = torch.empty(4, 3, dtype=torch.bfloat16), torch.zeros(4, dtype=torch.int64)
        results = nl.cross_entropy.value_and_grad(*arguments, dtype=torch.float64)
        backward = nl.cross_entropy.backward(results[0], *arguments, dtype=torch.float64)
    assert [t.dtype for t in (*results, backward)] == [torch.float64, *[torch.bfloat16] * 2]


@pytest.mark.parametrize("name", ["bfloat16", bfloat16, jnp.bfloat16, torch.bfloat16])
def test_any_name_of_a_type(name):
    assert nl.cross_entropy(jnp.ones((1, 2)), [0], dtype=name).dtype == bfloat16


@pytest.mark.parametrize("bad", [int, complex, np.longdouble, torch.int64, "x.float32", 3])
def test_only_a_float_type(bad):
    with pytest.raises(TypeError, match=r"^cross_entropy: dtype is .*expected a float type"):
        nl.cross_entropy([[1, 2]], [0], dtype=bad)


@every_reduction
@pytest.mark.parametrize(("loss_type", "spacing"), [(np.float16, 2**-4), (bfloat16, 2**-1)])
@pytest.mark.usefixtures("kernels")
def test_a_float64_loss_is_rounded_to_16_bits_once(loss_type, spacing, reduction):
    # By way of float32 each would become a tie, and go to the even neighbour.
    for gap in (64 + spacing / 2 + 1e-9, 64 + 3 * spacing / 2 - 1e-9):
        loss = nl.cross_entropy([[gap, 0]], [1], reduction=reduction, dtype=loss_type)
        assert loss == 64 + spacing


@pytest.mark.parametrize(("dtype", "spacing"), [(np.float16, 2**-10), (bfloat16, 2**-7)])
@pytest.mark.usefixtures("kernels")
def test_the_gradient_beside_a_float64_loss_is_rounded_once(dtype, spacing):
    weight = [2 + spacing + 1e-9, 1]
    _, dlogits = nl.cross_entropy.value_and_grad(
        np.zeros((1, 2), dtype), [0], weight=weight, reduction="sum", dtype=np.float64
    )
    assert dlogits.astype(float).tolist() == [[-1 - spacing, 1 + spacing]]
