"""The samples of PyTorch's own OpInfo and ModuleInfo, through nonlin.torch."""

import copy
import functools

import nonlin as nl
import nonlin.torch as nt
import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch_support import needs_torch, steps

pytestmark = [
    pytest.mark.heavy,
    pytest.mark.filterwarnings("ignore"),
    needs_torch("2.13", "has the samples that this was written for"),
]
FUNCTIONS = [
    name for name in nt.__all__ if name.islower() and not name.endswith(("_", "swap", "optimize"))
]
ATTENTION = "scaled_dot_product_attention"
MODULES = [name for name in nt.__all__ if name[0].isupper()]


@functools.cache
def databases():
    from torch.testing._internal.common_methods_invocations import op_db
    from torch.testing._internal.common_modules import module_db

    return op_db, module_db


def outcome(function, args, kwargs):
    """The result, its strides, and a gradient for the input."""
    x = args[0].detach().clone().requires_grad_(args[0].is_floating_point())
    result = function(x * 1, *args[1:], **kwargs)
    weights = torch.linspace(0.5, 1.5, result.numel(), dtype=result.dtype).view(result.shape)
    gradient = torch.autograd.grad(result, x, weights) if result.requires_grad else None
    return result, steps(result), gradient


def differences(pairs):
    found, count = [], 0
    for ours, theirs, args, kwargs in pairs:
        count += 1
        # Under a backend's name nothing falls back, so nonlin has computed all the other results.
        is_left_to_pytorch = any((kwargs.get(name) or 0) < 0 for name in ("lambd", "eps"))
        if is_left_to_pytorch:
            with nl.use_backend("cpu"), pytest.raises(ValueError, match="expected 0 or more"):
                outcome(ours, args, kwargs)
        try:
            with nl.use_backend("auto" if is_left_to_pytorch else "cpu"):
                result = outcome(ours, args, kwargs)
            assert_close(result, outcome(theirs, args, kwargs), equal_nan=True)
        except (AssertionError, TypeError, ValueError) as error:
            found.append((args, kwargs, str(error)))
    assert count
    return found


@pytest.mark.parametrize("name", [name for name in FUNCTIONS if name != ATTENTION])
def test_functions(name):
    infos = [info for info in databases()[0] if info.name in (name, f"nn.functional.{name}")]
    theirs = getattr(nn.functional, name, None) or getattr(torch, name)
    assert not differences(
        (getattr(nt, name), theirs, (each.input, *each.args), each.kwargs)
        for info in infos
        for dtype in (torch.float32, torch.float64)
        for sample in info.sample_inputs("cpu", dtype)
        for each in (sample, sample.noncontiguous())
    )


@pytest.mark.parametrize(
    "dtype", [torch.float64, torch.float32, torch.bfloat16, torch.half], ids=str
)
def test_attention(dtype):
    """Scores reach the hundreds, where PyTorch's own float32 is beyond the default tolerance."""

    def results(library, sample, dtype):
        tensors = [x.detach().to(dtype).requires_grad_() for x in (sample.input, *sample.args)]
        options = dict(sample.kwargs)
        if options.get("attn_mask") is not None:
            options["attn_mask"] = options["attn_mask"].to(dtype)
        torch.manual_seed(0)
        y = getattr(library, ATTENTION)(*tensors, **options)
        return y, *torch.autograd.grad(y, tensors, torch.randn(y.shape).bfloat16().to(dtype))

    def errors(found, exact):
        pairs = [(a, b) for a, b in zip(found, exact, strict=True) if b.numel()]
        return max(((a - b).abs().max() / b.abs().max().clamp(min=1) for a, b in pairs), default=0)

    (info,) = (info for info in databases()[0] if info.name == f"nn.functional.{ATTENTION}")
    our_errors, their_errors = [], []
    for sample in info.sample_inputs("cpu", dtype):
        for each in (sample, sample.noncontiguous()):
            with nl.use_backend("cpu"):
                ours = results(nt, each, dtype)
            theirs, exact = (results(nn.functional, each, t) for t in (dtype, torch.float64))
            assert (ours[0].dtype, steps(ours[0])) == (dtype, steps(theirs[0]))
            our_errors.append(errors(ours, exact))
            their_errors.append(errors(theirs, exact))
    assert max(our_errors) <= 2 * max(their_errors) + 1e-12


@pytest.mark.parametrize("name", MODULES)
def test_modules(name):
    def pairs(info):
        for sample in info.module_inputs_func(info, "cpu", torch.float64, False, training=True):
            made = sample.constructor_input
            theirs = info.module_cls(*made.args, **made.kwargs).double()
            ours = copy.deepcopy(theirs)
            ours.__class__ = getattr(nt, name)
            yield ours, theirs, sample.forward_input.args, sample.forward_input.kwargs

    infos = [info for info in databases()[1] if info.module_cls is getattr(nn, name)]
    if not infos:
        pytest.skip("PyTorch has no samples for it")
    assert not differences(pair for info in infos for pair in pairs(info))
