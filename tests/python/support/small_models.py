"""Small random models of Hugging Face's, and what the tests of `optimize` do with them."""

import contextlib
import copy
from unittest import mock

import nonlin as nl
import nonlin.torch as nt
import pytest
import torch
from nonlin.torch._optimize import gates, mirrors, norms, product

transformers = pytest.importorskip("transformers")

VOCABULARY = 101
_DECODER = {
    "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4,
    "num_key_value_heads": 2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2,
}  # fmt: skip
_HEADS = _DECODER | {"head_dim": 8}
_T5 = {"d_model": 32, "d_ff": 48, "d_kv": 8, "num_layers": 2, "decoder_start_token_id": 0}
_CAUSAL = "AutoModelForCausalLM"
#: By the model's type: its class and settings, and what `optimize` has to find in it.
FAMILIES = {
    "llama": (_CAUSAL, _DECODER | {"tie_word_embeddings": True}, "rms_norm gated fused"),
    "mistral": (_CAUSAL, _DECODER, "rms_norm gated fused"),
    "qwen2": (_CAUSAL, _DECODER, "rms_norm gated fused"),
    "qwen3": (_CAUSAL, _HEADS, "rms_norm gated fused"),
    "gemma": (_CAUSAL, _HEADS, "1 gelu_tanh fused"),
    "gemma2": (_CAUSAL, _HEADS | {"final_logit_softcapping": 2.0}, "1 gelu_tanh fused"),
    "gemma3_text": (_CAUSAL, _HEADS, "1 gelu_tanh fused"),
    "phi3": (_CAUSAL, _DECODER | {"resid_pdrop": 0.1}, "rms_norm gated fused"),
    "phi": (_CAUSAL, _DECODER, "LayerNorm GELU fused"),
    "olmo": (_CAUSAL, _DECODER, "layer_norm gated fused"),
    "olmo2": (_CAUSAL, _DECODER, "rms_norm gated fused"),
    "cohere": (_CAUSAL, _DECODER | {"logit_scale": 0.5}, "layer_norm gated fused"),
    "granite": (_CAUSAL, _DECODER | {"logits_scaling": 3.0}, "rms_norm gated fused"),
    "mixtral": (
        _CAUSAL,
        _DECODER | {"num_local_experts": 4, "output_router_logits": True},
        "rms_norm SiLU fused",
    ),
    "qwen2_moe": (
        _CAUSAL,
        _DECODER
        | {"num_experts": 4, "moe_intermediate_size": 16, "shared_expert_intermediate_size": 40},
        "rms_norm gated fused",
    ),
    "gpt2": (_CAUSAL, {"n_embd": 32, "n_layer": 2, "n_head": 4}, "LayerNorm GELU fused"),
    "t5": ("AutoModelForSeq2SeqLM", _T5 | {"feed_forward_proj": "gated-gelu"}, "rms_norm gated"),
    "bert": ("AutoModelForMaskedLM", _DECODER, "LayerNorm GELU"),
    "modernbert": (
        "AutoModelForMaskedLM",
        _DECODER | {"mlp_dropout": 0.1},
        "LayerNorm gated fused",
    ),
}
TOKENS = torch.randint(3, VOCABULARY, (2, 12), generator=torch.Generator().manual_seed(0))
LABELS = TOKENS.masked_fill(torch.arange(12) < 3, -100)


def small_model(family="llama", **settings):
    """No weight is 0 or 1, as a norm's would be."""
    kind, defaults, _ = FAMILIES[family]
    config = transformers.AutoConfig.for_model(family, vocab_size=VOCABULARY, **defaults | settings)
    torch.manual_seed(0)
    model = getattr(transformers, kind).from_config(config)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) * 0.15)
    return model.train()


def pair(family="llama", **settings):
    """An optimized model and its untouched twin."""
    theirs = small_model(family, **settings)
    ours = copy.deepcopy(theirs)
    nt.optimize(ours)
    return ours, theirs


@contextlib.contextmanager
def kernels_at_every_size():
    """These models are so small that `optimize` would leave their calls to PyTorch."""
    with (
        mock.patch.multiple(gates, _LEAST=0),
        mock.patch.multiple(norms, _LEAST=0, _LEAST_IN_TRAINING=0),
        mock.patch.multiple(mirrors, _LEAST={}, _USUAL_LEAST=0),
    ):
        yield


def gradients(model):
    return {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def step(model, reads_logits=False, **arguments):
    """The loss and every gradient, with the same dropout each time."""
    torch.manual_seed(1)
    model.zero_grad()
    outputs = model(TOKENS, **{"labels": LABELS} | arguments)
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
