"""The types and layouts of the fused loss's products, as PyTorch makes them on a CPU."""

from unittest import mock

import nonlin as nl
import pytest
import torch
from nonlin._interop.torch import private, products
from nonlin._ops.losses import chunked_loss
from torch.nn import functional as F
from torch_support import normal

LABELS = torch.arange(40) % 23


@pytest.fixture
def factors(monkeypatch):
    """Of every product, in a call with several chunks and panels."""
    monkeypatch.setattr(chunked_loss, "ON_CPU", chunked_loss.Budget(4096, 150, 300))
    seen, mm, addmm_ = [], torch.mm, torch.Tensor.addmm_
    monkeypatch.setattr(torch, "mm", lambda *ab, out: seen.extend(ab) or mm(*ab, out=out))
    monkeypatch.setattr(torch.Tensor, "addmm_", lambda c, *ab: seen.extend(ab) or addmm_(c, *ab))
    return seen


def cpu_with_16_bit_products(has_them):
    return mock.patch.object(private, "cpu_multiplies", lambda t: has_them or t.itemsize > 2)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("autocasts", [False, True])
@pytest.mark.parametrize("has_them", [False, True])
def test_16_bit_products_are_made_only_where_the_cpu_has_them(factors, dtype, autocasts, has_them):
    stored = torch.float32 if autocasts else dtype
    ours = [(t / 2).to(stored).requires_grad_() for t in normal((40, 6), (23, 6))]
    with cpu_with_16_bit_products(has_them), torch.autocast("cpu", dtype, enabled=autocasts):
        loss = nl.linear_cross_entropy(*ours, LABELS, dtype="float32")
    assert (dtype in {factor.dtype for factor in factors}) == has_them
    # The first two are x and the weight, which autocast rounds on any CPU.
    assert all(torch.equal(factor, factor.to(dtype).to(factor.dtype)) for factor in factors[:2])
    assert has_them or factors[1].numel() < ours[1].numel()

    theirs = [t.detach().to(dtype).double().requires_grad_() for t in ours]
    expected = F.cross_entropy(F.linear(*theirs), LABELS)
    found = loss, *torch.autograd.grad(loss, ours)
    for got, wanted in zip(found, (expected, *torch.autograd.grad(expected, theirs)), strict=True):
        assert (got - wanted).abs().max() < 2 * torch.finfo(dtype).eps * wanted.abs().max()


@pytest.mark.parametrize("classes", [17 << 10, 20001])
def test_long_rows_of_logits_are_padded_and_made_in_parts(monkeypatch, classes):
    monkeypatch.setattr(products, "_CACHED_BYTES", 0)
    x, weight, bias = tensors = [t.requires_grad_() for t in normal((3, 2), (classes, 2), classes)]
    labels = torch.tensor([0, 2048, classes - 1])
    with mock.patch.object(torch, "mm", wraps=torch.mm) as mm:
        found = nl.linear_log_probs(x, weight, labels, bias=bias)
    assert [call.kwargs["out"].stride(0) % 16 for call in mm.mock_calls] == [8] * (
        classes // 2048 + 1
    )

    z = F.linear(*tensors)
    expected = -F.cross_entropy(z, labels, reduction="none")
    torch.testing.assert_close((found.log_probs, found.argmax), (expected, z.argmax(1)))
    gradients = (torch.autograd.grad(each.sum(), tensors) for each in (found.log_probs, expected))
    torch.testing.assert_close(*gradients)
