"""GPT-2's forward pass in NumPy and nonlin, timed beside the same code in plain NumPy.

It downloads the published weights, and checks its logits against those of transformers. So it
needs that package and PyTorch, though the model here uses neither.
"""

import argparse
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import nonlin as nl
import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


@dataclass
class Layers:
    """All that differs between the two runs."""

    layer_norm: Callable[[Array, Array, Array], Array]
    attention: Callable[[Array, Array, Array, Array], Array]
    gelu: Callable[[Array], Array]


WITH_NONLIN = Layers(
    nl.layer_norm,
    lambda queries, keys, values, out: nl.attention(queries, keys, values, causal=True, out=out),
    lambda x: nl.gelu_tanh(x, out=x),
)


def plain_layer_norm(x: Array, weight: Array, bias: Array) -> Any:
    centred = x - x.mean(-1, keepdims=True)
    return centred / np.sqrt((centred * centred).mean(-1, keepdims=True) + 1e-5) * weight + bias


def plain_attention(queries: Array, keys: Array, values: Array, out: Array) -> Any:
    tokens, features = keys.shape[-2:]
    scores = queries * features**-0.5 @ keys.swapaxes(1, 2)
    scores = np.where(np.tri(tokens, dtype=bool), scores, -np.inf)
    powers = np.exp(scores - scores.max(-1, keepdims=True))
    return np.matmul(powers / powers.sum(-1, keepdims=True), values, out=out)


def plain_gelu(x: Array) -> Any:
    return 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))


PLAIN = Layers(plain_layer_norm, plain_attention, plain_gelu)


@dataclass
class Gpt2:
    weights: dict[str, Array]
    blocks: int
    heads: int
    layers: Layers
    seconds_in_products: float = 0

    def logits(self, tokens: Array) -> Array:
        x = self.weights["wte.weight"][tokens] + self.weights["wpe.weight"][: len(tokens)]
        for block in (f"h.{number}" for number in range(self.blocks)):
            x += self.attention(f"{block}.attn", self.norm(f"{block}.ln_1", x))
            hidden = self.linear(f"{block}.mlp.c_fc", self.norm(f"{block}.ln_2", x))
            x += self.linear(f"{block}.mlp.c_proj", self.layers.gelu(hidden))
        return self.product(self.norm("ln_f", x), self.weights["wte.weight"].T)

    def attention(self, name: str, x: Array) -> Array:
        by_head = self.linear(f"{name}.c_attn", x).reshape(len(x), 3, self.heads, -1)
        queries, keys, values = by_head.transpose(1, 2, 0, 3)
        out = x.reshape(len(x), self.heads, -1).swapaxes(0, 1)
        self.layers.attention(queries, keys, values, out)
        return self.linear(f"{name}.c_proj", x)

    def norm(self, name: str, x: Array) -> Array:
        weight, bias = self.weights[f"{name}.weight"], self.weights[f"{name}.bias"]
        return self.layers.layer_norm(x, weight, bias)

    def linear(self, name: str, x: Array) -> Array:
        y = self.product(x, self.weights[f"{name}.weight"])
        y += self.weights[f"{name}.bias"]
        return y

    def product(self, a: Array, b: Array) -> Array:
        start = time.perf_counter()
        result: Array = a @ b
        self.seconds_in_products += time.perf_counter() - start
        return result


def timed(model: Gpt2, tokens: Array) -> tuple[float, float]:
    """The seconds of one pass, and those outside its products with the weights."""
    model.seconds_in_products, start = 0, time.perf_counter()
    logits = model.logits(tokens)
    seconds = time.perf_counter() - start
    del logits
    return seconds, seconds - model.seconds_in_products


def main() -> None:
    import torch
    from transformers import GPT2LMHeadModel

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--tokens", type=int, default=512)
    parser.add_argument("--passes", type=int, default=7)
    options = parser.parse_args()
    published = GPT2LMHeadModel.from_pretrained(options.model)
    config = published.config
    if not 0 < options.tokens <= config.n_positions:
        parser.error(f"--tokens must be from 1 to {config.n_positions}")
    tokens = np.random.default_rng(0).integers(config.vocab_size, size=options.tokens)
    with torch.no_grad():
        expected = published(torch.from_numpy(tokens[None])).logits[0].numpy()
    weights = {name: array.numpy() for name, array in published.transformer.state_dict().items()}

    # NumPy's BLAS has threads of its own, which keep the cores busy after each product.
    nl.set_num_threads(1)
    models = {
        name: Gpt2(weights, config.n_layer, config.n_head, layers)
        for name, layers in {"plain NumPy": PLAIN, "with nonlin": WITH_NONLIN}.items()
    }
    errors = [abs(model.logits(tokens) - expected).max() for model in models.values()]
    passes = [[timed(model, tokens) for model in models.values()] for _ in range(options.passes)]
    medians = 1000 * np.median(passes, axis=0)
    print(f"{options.tokens} tokens   one pass   outside products   logits differ by")
    for name, (whole, outside), error in zip(models, medians, errors, strict=True):
        print(f"{name} {whole:7.0f} ms {outside:15.1f} ms {error:18.1e}")
    whole, outside = medians[0] / medians[1]
    print(f"speed-up    {whole:9.2f}× {outside:17.1f}×")


if __name__ == "__main__":
    main()
