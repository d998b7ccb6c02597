"""Small random models of Hugging Face's, and what the tests of `optimize` do with them."""

import copy
import re
from unittest import mock

import nonlin as nl
import nonlin.torch as nt
import pytest
import torch
from nonlin.torch._optimize.logits import product
from nonlin.torch._replaced import replacement_of

transformers = pytest.importorskip("transformers")

VOCABULARY = 601
_DECODER = {
    "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4,
    "num_key_value_heads": 2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2,
}  # fmt: skip
_HEADS = _DECODER | {"head_dim": 16}
_T5 = {"d_model": 64, "d_ff": 96, "d_kv": 8, "num_layers": 2, "decoder_start_token_id": 0}
_CAUSAL = "AutoModelForCausalLM"
#: By the model's type: its class and settings, and what the report has to name after a step.
FAMILIES = {
    "llama": (_CAUSAL, _DECODER | {"tie_word_embeddings": True}, "rms_norm gated"),
    "mistral": (_CAUSAL, _DECODER, "rms_norm gated"),
    "qwen2": (_CAUSAL, _DECODER, "rms_norm gated"),
    "qwen3": (_CAUSAL, _HEADS, "rms_norm gated"),
    "gemma": (_CAUSAL, _HEADS, "rms_norm gated"),
    "gemma2": (_CAUSAL, _HEADS | {"final_logit_softcapping": 2.0}, "rms_norm gated"),
    "gemma3_text": (_CAUSAL, _HEADS, "rms_norm gated"),
    "phi3": (_CAUSAL, _DECODER | {"resid_pdrop": 0.1}, "rms_norm gated"),
    "phi": (_CAUSAL, _DECODER, "layer_norm gelu_tanh"),
    "olmo": (_CAUSAL, _DECODER, "gated"),
    "olmo2": (_CAUSAL, _DECODER, "rms_norm gated"),
    "cohere": (_CAUSAL, _DECODER | {"logit_scale": 0.5}, "gated"),
    "granite": (_CAUSAL, _DECODER | {"logits_scaling": 3.0}, "rms_norm gated"),
    "mixtral": (
        _CAUSAL,
        _DECODER | {"num_local_experts": 4, "output_router_logits": True},
        "rms_norm",
    ),
    "qwen2_moe": (
        _CAUSAL,
        _DECODER
        | {"num_experts": 4, "moe_intermediate_size": 16, "shared_expert_intermediate_size": 40},
        "rms_norm gated",
    ),
    "gpt2": (_CAUSAL, {"n_embd": 64, "n_layer": 2, "n_head": 4}, "layer_norm gelu_tanh"),
    "t5": (
        "AutoModelForSeq2SeqLM",
        _T5 | {"feed_forward_proj": "gated-gelu"},
        "rms_norm gelu_tanh mask",
    ),
    "bert": ("AutoModelForMaskedLM", _DECODER, "layer_norm gelu mask"),
    "modernbert": (
        "AutoModelForMaskedLM",
        _DECODER | {"mlp_dropout": 0.1},
        "layer_norm mask",
    ),
}
#: Just enough for `optimize` to watch these models. In 16 bits a corner of them is enough.
TOKENS = torch.randint(3, VOCABULARY, (64, 32), generator=torch.Generator().manual_seed(0))
LABELS = TOKENS.masked_fill(torch.arange(32) < 3, -100)


def small_model(family="llama", **settings):
    """No weight is 0 or 1, as a norm's would be."""
    kind, defaults, _ = FAMILIES[family]
    config = transformers.AutoConfig.for_model(family, vocab_size=VOCABULARY, **defaults | settings)
    torch.manual_seed(0)
    model = getattr(transformers, kind).from_config(config)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) * 0.1)
    return model.train()


def pair(family="llama", **settings):
    """An optimized model and its untouched twin."""
    theirs = small_model(family, **settings)
    ours = copy.deepcopy(theirs)
    nt.optimize(ours)
    return ours, theirs


def report_of(model):
    return next(filter(None, map(replacement_of, model.modules()))).report


def said(model):
    """The words of its report on what nonlin did."""
    return set(re.findall(r"\w+", " ".join(report_of(model).replaced.values())))


def gradients(model):
    return {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def step(model, reads_logits=False, rows=None, **arguments):
    """The loss and every gradient, with the same dropout each time."""
    torch.manual_seed(1)
    model.zero_grad()
    outputs = model(TOKENS[:rows], **{"labels": LABELS[:rows]} | arguments)
    loss = outputs[0] + outputs[1].square().mean() if reads_logits else outputs[0]
    loss.backward()
    return {"loss": loss.detach(), **gradients(model)}


def assert_agree(found, expected, tolerance=2e-5):
    """Relative to each tensor's largest element, or for one that is all rounding, to the rest."""
    assert found.keys() == expected.keys()
    floor = max(tensor.abs().max().item() for tensor in expected.values()) / 100
    for name, wanted in expected.items():
        atol = tolerance * max(wanted.abs().max().item(), floor)
        torch.testing.assert_close(
            found[name], wanted, rtol=0, atol=atol, msg=lambda m, n=name: f"{n}: {m}"
        )


def counting_reads():
    """Its `call_count` says how often deferred logits were computed."""
    compute = product.Product.compute
    return mock.patch.object(product.Product, "compute", autospec=True, side_effect=compute)


def assert_fused(model, expected, tolerance=2e-5, **arguments):
    """The step agrees, and has built no logits."""
    with counting_reads() as reads, counting_losses() as losses:
        assert_agree(step(model, **arguments), expected, tolerance)
    assert (reads.call_count, losses.call_count) == (0, 1)


def counting_losses():
    return mock.patch.object(nl, "linear_cross_entropy", wraps=nl.linear_cross_entropy)
