"""LRN, the bilinear layer and models after `swap`, through autograd, against PyTorch's own."""

import copy
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from statistics import median
from typing import Any

import torch
from cells import Cell, race
from timing import OURS, Call

LRN = [(32, 96, 55, 55), (8, 256, 27, 27)]
BILINEAR = [(128, 20, 30, 40), (256, 128, 128, 64), (1024, 100, 100, 4), (64, 256, 256, 256)]
MODELS = {
    "distilbert/distilgpt2": "AutoModelForCausalLM",
    "distilbert/distilbert-base-uncased": "AutoModelForMaskedLM",
}
TOKENS, MODEL_ROUNDS = 128, 5
PEER = "torch"

#: The table, the row, and the seconds that each contender took.
Timing = tuple[str, str, dict[str, float]]


def _normal(*shapes: tuple[int, ...]) -> list[torch.Tensor]:
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator) for shape in shapes]


def _race(name: str, make_call: Callable[[Any], Call], threads: int) -> dict[str, float]:
    import nonlin.torch

    ours, theirs = (make_call(getattr(m, name)) for m in (nonlin.torch, torch.nn.functional))
    return race(name, ours, {PEER: theirs}, threads)


def _both_ways(
    name: str, dy: torch.Tensor, *inputs: torch.Tensor, threads: int, **options: Any
) -> dict[str, float]:
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]

    def make_call(function: Any) -> Call:
        return lambda: torch.autograd.grad(function(*leaves, **options), leaves, dy)[0].numpy()

    return _race(name, make_call, threads)


def _layers(threads: int) -> Iterator[Timing]:
    for shape in LRN:
        dy, x = _normal(shape, shape)
        yield "LRN", f"{shape}", _both_ways("local_response_norm", dy, x, threads=threads, size=5)
    for b, m, n, k in BILINEAR:
        dy, x1, x2, weight, bias = _normal((b, k), (b, m), (b, n), (k, m, n), (k,))
        seconds = _both_ways("bilinear", dy, x1, x2, weight / (m * n) ** 0.5, bias, threads=threads)
        yield "bilinear", f"{b, m, n, k}", seconds


def _infer(model: Any, tokens: torch.Tensor) -> torch.Tensor:
    with torch.inference_mode():
        return model(tokens).logits


def _train(model: Any, tokens: torch.Tensor) -> torch.Tensor:
    loss = model(tokens, labels=tokens).loss
    torch.autograd.grad(loss, list(model.parameters()))
    return loss.detach()


def _alternate(ours: Call, theirs: Call) -> dict[str, float]:
    """For calls so long that one is a burst."""
    torch.testing.assert_close(ours(), theirs(), rtol=1e-4, atol=1e-3)
    times: dict[str, list[float]] = {OURS: [], PEER: []}
    for _ in range(MODEL_ROUNDS):
        for name, call in ((OURS, ours), (PEER, theirs)):
            start = time.perf_counter()
            call()
            times[name].append(time.perf_counter() - start)
    return {name: median(seconds) for name, seconds in times.items()}


def _models(threads: int) -> Iterator[Timing]:
    import nonlin.torch
    import transformers

    tokens = torch.randint(1000, 20000, (1, TOKENS), generator=torch.Generator().manual_seed(0))
    for name, kind in MODELS.items():
        try:
            original = getattr(transformers, kind).from_pretrained(name)
        except OSError:
            print(f"{name} cannot be downloaded, and is left out", file=sys.stderr)
            continue
        # With the same weights, so that where they lie in memory favours neither side.
        swapped = copy.deepcopy(original, {id(p): p for p in original.parameters()})
        nonlin.torch.swap(swapped)
        for row, step in (("inference", _infer), ("forward and backward", _train)):
            seconds = _alternate(partial(step, swapped, tokens), partial(step, original, tokens))
            yield f"`{name}` after `swap`", row, seconds


_PARTS = {
    "torch_layers": _layers,
    "torch_models": _models,
}
NAMES = list(_PARTS)


def cells(names: list[str], threads: int) -> Iterator[Cell]:
    for name in names:
        for table, row, seconds in _PARTS[name](threads):
            yield Cell(table, row, 0, threads, seconds)
