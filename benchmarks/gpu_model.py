"""A training step of a Llama-shaped model with random weights, in bfloat16."""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import nonlin as nl
import torch
from peers import Function
from timing import OURS, Call
from torch import nn
from torch.nn import functional as F


@dataclass(frozen=True)
class Shape:
    """Llama 3.2 1B's, but for the rotary embedding and the shared keys, which we leave out."""

    layers: int = 16
    hidden: int = 2048
    inner: int = 8192
    heads: int = 32
    vocabulary: int = 128256
    batch: int = 4
    tokens: int = 2048


class Nonlinear(NamedTuple):
    norm: Function
    gated: Function
    loss: Function


VERSIONS = {
    OURS: Nonlinear(
        nl.rms_norm,
        nl.gated,
        lambda logits, labels: nl.cross_entropy(logits, labels, dtype="float32"),
    ),
    "torch": Nonlinear(
        lambda x, weight: F.rms_norm(x, weight.shape, weight, 1e-6),
        lambda gate, value: F.silu(gate) * value,
        lambda logits, labels: F.cross_entropy(logits.float(), labels),
    ),
}


def steps(shape: Shape, device: str) -> dict[str, Call]:
    """Forward and backward in each version, on the same weights. Each returns its loss."""

    def weight(*lengths: int) -> Any:
        values = torch.randn(lengths, device=device) * 0.02 + (len(lengths) == 1)
        weights.append(nn.Parameter(values.bfloat16()))
        return weights[-1]

    weights: list[Any] = []
    h, inner = shape.hidden, shape.inner
    embedding, last_norm = weight(shape.vocabulary, h), weight(h)
    sizes = [(h,), (3 * h, h), (h, h), (h,), (inner, h), (inner, h), (h, inner)]
    layers = [[weight(*size) for size in sizes] for _ in range(shape.layers)]
    tokens, labels = torch.randint(shape.vocabulary, (2, shape.batch, shape.tokens), device=device)

    def step(use: Nonlinear) -> Any:
        x = F.embedding(tokens, embedding)
        for first_norm, qkv, mix, second_norm, gate, up, down in layers:
            heads = F.linear(use.norm(x, first_norm), qkv).unflatten(-1, (3, shape.heads, -1))
            query, key, value = heads.permute(2, 0, 3, 1, 4)
            attended = F.scaled_dot_product_attention(query, key, value, is_causal=True)
            x = x + F.linear(attended.transpose(1, 2).flatten(2), mix)
            normed = use.norm(x, second_norm)
            x = x + F.linear(use.gated(F.linear(normed, gate), F.linear(normed, up)), down)
        loss = use.loss(F.linear(use.norm(x, last_norm), embedding).flatten(0, 1), labels.flatten())
        torch.autograd.grad(loss, weights)
        return loss.detach()

    return {name: partial(step, use) for name, use in VERSIONS.items()}
