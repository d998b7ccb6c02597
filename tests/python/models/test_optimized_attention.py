"""Attention in an optimized model."""

import copy
from unittest import mock

import nonlin.torch as nt
import pytest
import torch
from nonlin._interop.torch.private import cpu_multiplies
from nonlin._ops.attention import fused
from nonlin.torch import _attention
from small_models import TOKENS, assert_agree, gradients, pair, report_of, said
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torch_support import needs_torch

pytestmark = [pytest.mark.heavy, needs_torch("2.13", "lets nonlin see its hooks and inner calls")]
LOWEST = torch.finfo(torch.float32).min
CAUSAL = torch.ones(256, 256).tril().bool()


class Block(nn.Module):
    """Its attention has four heads, and `after` gets the arguments of that."""

    def __init__(self, bias=None, after=lambda *_: None, **options):
        super().__init__()
        self.qkv, self.after, self.options = nn.Linear(128, 384), after, options
        self.bias = None if bias is None else nn.Parameter(bias)

    def forward(self, x, mask=None):
        q, k, v = self.qkv(x).unflatten(-1, (3, 4, 32)).permute(2, 0, 3, 1, 4)
        q, k, mask = q * 1, k * 1, mask if self.bias is None else self.bias * 1
        y = F.scaled_dot_product_attention(query=q, key=k, value=v, attn_mask=mask, **self.options)
        self.after(q, k, mask)
        return y


def twins(make):
    torch.manual_seed(0)
    nt.optimize(ours := copy.deepcopy(theirs := make()))
    return ours, theirs


def inputs(batch=4, tokens=256):
    return torch.randn(batch, tokens, 128, generator=torch.Generator().manual_seed(0))


def run(model, call):
    torch.manual_seed(1)
    model.zero_grad()
    y = call(model)
    y.float().square().mean().backward()
    return {"y": y.detach(), "next random numbers": torch.rand(4), **gradients(model)}


def watching_the_kernel():
    return mock.patch.object(_attention, "_attend", wraps=_attention._attend)


def agree(models, call, calls=1, tolerance=2e-5):
    with watching_the_kernel() as kernel:
        found = run(models[0], call)
    assert (kernel.call_count, "attention" in said(models[0])) == (calls, calls > 0)
    expected = run(models[1], call)
    assert_agree(found, expected, tolerance)
    return found, expected, kernel


@pytest.mark.parametrize(
    ("options", "mask"),
    [
        ({}, None),
        ({"is_causal": True, "scale": 0.1}, None),
        ({"dropout_p": 0.1}, None),
        ({}, CAUSAL),
        ({"dropout_p": 0.1}, CAUSAL[-40].expand(4, 1, 256, 256)),
        ({"bias": torch.linspace(0, 9000, 4 * 256 * 256).sin().view(1, 4, 256, 256)}, None),
    ],
)
def test_it_agrees_and_no_bit_depends_on_the_grad_mode(options, mask):
    models = twins(lambda: Block(**options))
    found, expected, _ = agree(models, lambda model: model(inputs(), mask))
    assert found["y"].stride() == expected["y"].stride()
    builds_scores = "dropout_p" in options or "bias" in options
    arrays = 3 if "dropout_p" in options else builds_scores
    assert report_of(models[0]).saved_bytes == arrays * 4 * 4 * 256 * 256 * 4
    for mode in (torch.no_grad, torch.inference_mode):
        torch.manual_seed(1)
        with mode():
            assert torch.equal(models[0](inputs(), mask), found["y"])


@pytest.mark.parametrize(("batch", "tokens"), [(1024, 1), (32, 32)])
def test_pytorch_makes_a_call_that_would_not_gain(batch, tokens):
    agree(twins(Block), lambda model: model(inputs(batch, tokens)), calls=0)


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_checkpoint_draws_the_same_again(is_reentrant):
    def call(model):
        x = inputs().requires_grad_()
        return checkpoint(model, x, CAUSAL, use_reentrant=is_reentrant)

    models = twins(lambda: Block(dropout_p=0.1))
    found, *_ = agree(models, call, calls=2)
    assert_agree(run(models[0], lambda model: model(inputs(), CAUSAL)), found, 0)


@pytest.mark.parametrize("p", [0, 0.1])
def test_the_model_may_overwrite_what_pytorch_would_not_keep(p):
    def overwrite(*tensors):
        for tensor in tensors if p else tensors[2:]:
            tensor.detach().zero_()

    models = twins(lambda: Block(after=overwrite, dropout_p=p))
    agree(models, lambda model: model(inputs(), CAUSAL.clone()))


def test_layers_share_the_copy_of_a_mask_unless_it_has_changed():
    class Layers(nn.Module):
        def __init__(self):
            super().__init__()
            self.block = Block()

        def forward(self, x, mask):
            y = self.block(x, mask) + self.block(x, mask)
            mask.data[:, 0] = True
            mask.data[1:, 1] = False
            return y + self.block(x, mask)

    *_, kernel = agree(twins(Layers), lambda model: model(inputs(), CAUSAL.clone()), calls=3)
    first, second, third = (call.args[3].data_ptr() for call in kernel.call_args_list)
    assert first == second != third


def test_the_lowest_number_hides_a_key_unless_it_fills_a_row():
    mask = torch.where(CAUSAL.roll(1, 0) & CAUSAL.tril(-1), 0, LOWEST)
    models = twins(lambda: Block(bias=mask))
    *_, kernel = agree(models, lambda model: model(inputs()))
    given = kernel.call_args.args[3]
    assert torch.equal(given[0], mask[0])
    assert torch.equal(given[1:].isinf(), mask[1:] == LOWEST)


@pytest.mark.parametrize("p", [0, 0.1])
def test_autocast(p):
    def call(model):
        with torch.autocast("cpu"):
            return model(inputs(), torch.where(CAUSAL, 0, LOWEST))

    is_taken = bool(p) or not cpu_multiplies(torch.bfloat16)
    found, *_ = agree(twins(lambda: Block(dropout_p=p)), call, int(is_taken), tolerance=0.03)
    assert found["y"].dtype is torch.bfloat16


def test_a_gradient_penalty():
    def call(model):
        x = inputs(8, 128).requires_grad_()
        return torch.autograd.grad(model(x).square().sum(), x, create_graph=True)[0]

    agree(twins(lambda: Block(dropout_p=0.1)), call)


def test_pytorchs_errors_stay():
    for model in twins(lambda: Block(dropout_p=0.1, is_causal=True)):
        with pytest.raises(RuntimeError, match="attn_mask should not be set"):
            model(inputs(), CAUSAL)


def test_pytorchs_own_transformer_in_training():
    models = twins(lambda: nn.TransformerEncoderLayer(128, 4, 32, batch_first=True))
    padding = torch.arange(64).expand(16, 64) > 50
    agree(
        models, lambda model: model(inputs(16, 64), src_key_padding_mask=padding) * inputs(16, 64)
    )


@pytest.mark.parametrize(("family", "calls"), [("bert", 2), ("gpt2", 2), ("t5", 6), ("llama", 2)])
def test_padded_batches_in_transformers(family, calls):
    tokens = TOKENS.view(-1, 512 if family == "llama" else 32)
    mask = torch.arange(tokens.shape[1]) < torch.linspace(20, 500, len(tokens))[:, None]
    agree(pair(family), lambda model: model(tokens, attention_mask=mask, labels=tokens)[0], calls)


@pytest.mark.filterwarnings("ignore")
def test_a_compiled_language_model_with_checkpoints():
    ours, theirs = pair(num_hidden_layers=1, use_cache=False)
    torch.compiler.reset()
    ours.activation_checkpointing_enable()
    ours.compile(backend="aot_eager")
    tokens, mask = TOKENS.view(4, 512), torch.arange(512) < torch.linspace(20, 500, 4)[:, None]

    def call(model):
        return model(tokens, attention_mask=mask, labels=tokens)[0]

    with mock.patch.object(fused, "backward", wraps=fused.backward) as kernel:
        found = run(ours, call)
    assert kernel.call_count == 1
    assert_agree(found, run(theirs, call))
