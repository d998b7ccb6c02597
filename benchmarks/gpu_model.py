"""A training step of a Llama-shaped model with random weights, in bfloat16."""

import copy
from functools import partial
from typing import Any

import torch
from timing import OURS, Call

#: Llama 3.2 1B's.
SHAPE = {
    "num_hidden_layers": 16,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
}
BATCH, TOKENS = 4, 2048


def steps(device: str) -> dict[str, Call]:
    """With and without `optimize`, on the same weights. Each returns its loss."""
    import nonlin.torch
    from transformers import LlamaConfig, LlamaForCausalLM

    with torch.device(device):
        config = LlamaConfig(**SHAPE, tie_word_embeddings=True, use_cache=False)
        untouched = LlamaForCausalLM(config).bfloat16().train()
        tokens = torch.randint(config.vocab_size, (BATCH, TOKENS))
    weights = list(untouched.parameters())
    optimized = copy.deepcopy(untouched, {id(weight): weight for weight in weights})
    nonlin.torch.optimize(optimized)

    def step(model: Any) -> Any:
        loss = model(tokens, labels=tokens).loss
        torch.autograd.grad(loss, weights)
        return loss.detach()

    return {OURS: partial(step, optimized), "torch": partial(step, untouched)}
