"""Attention, alone and with its backward, on shapes that are drawn from a seed."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import nonlin as nl
import nonlin.torch as nt
import numpy as np
import processes
import torch
from attention_peers import DROPOUT, forward_peers, jax_step, torch_attention
from cells import COPY, Cell, disagreements
from timing import OURS, Call, seconds_per_call

#: The share of the scores that a query sees.
CASES = {"no mask": 1, "causal": 0.5, "padding": 0.5, "dropout": 1, "bias": 1, "soft cap": 1}
NAMES = [*CASES, "memory"]
TOKENS, FEATURES, SHAPES = (128, 8192), (32, 128), 4
#: Short sequences get so many heads that each product has this many multiplications.
LEAST_WORK = 1 << 28
#: The backward makes five, with that of the scores.
PRODUCTS = {"forward": 2, "with its backward": 7}


def _shapes(rng: np.random.Generator) -> Iterator[tuple[int, int, int, int]]:
    """One from each part of the tokens' range, on a logarithmic scale."""
    for place in (np.arange(SHAPES) + rng.random(SHAPES)) / SHAPES:
        tokens = round(TOKENS[0] * (TOKENS[1] / TOKENS[0]) ** place)
        features = 8 * int(rng.integers(FEATURES[0] // 8, FEATURES[1] // 8, endpoint=True))
        count = math.ceil(LEAST_WORK / (tokens * tokens * features))
        batch = math.ceil(count / 12)
        yield batch, math.ceil(count / batch), tokens, features


def _options(case: str, rng: np.random.Generator, shape: tuple[int, ...]) -> dict[str, Any]:
    batch, heads, tokens, _ = shape
    if case == "padding":
        return {"where": np.tile(np.arange(tokens) < tokens // 2, (batch, 1, 1, 1))}
    if case == "bias":
        return {"bias": rng.standard_normal((1, heads, tokens, tokens), np.float32)}
    plain: dict[str, dict[str, Any]] = {
        "causal": {"causal": True},
        "dropout": {"dropout": DROPOUT},
        "soft cap": {"softcap": 50.0},
    }
    return plain.get(case, {})


def _ours(q: Any, k: Any, v: Any, **options: Any) -> Any:
    if "dropout" not in options:
        return nl.attention(q, k, v, **options)
    torch.manual_seed(0)
    return nt.scaled_dot_product_attention(q, k, v, dropout_p=options["dropout"])


def _on_tensors(attend: Any, arrays: Any, options: dict[str, Any], dy: Any = None) -> Call:
    """With `dy`, it also takes every gradient, and returns that for q."""
    tensors = [torch.from_numpy(array) for array in arrays]
    given = {n: torch.from_numpy(v) if isinstance(v, np.ndarray) else v for n, v in options.items()}
    if dy is None:
        return lambda: attend(*tensors, **given)
    leaves = [t.requires_grad_() for t in (*tensors, given.get("bias")) if t is not None]
    dy = torch.from_numpy(dy)
    return lambda: torch.autograd.grad(attend(*tensors, **given), leaves, dy)[0]


def _seconds_per_multiplication(threads: int) -> float:
    """In the faster of NumPy's and PyTorch's products of two large matrices."""
    a = np.ones((2048, 2048), np.float32)
    b = torch.from_numpy(a)
    calls = {OURS: lambda: a @ a, "torch": lambda: b @ b}
    return min(seconds_per_call(calls, ["torch"], threads, most_rounds=5).values()) / 2048**3


def _race(label: str, calls: dict[str, Call], threads: int, draws: bool) -> dict[str, float]:
    peers = {name: call for name, call in calls.items() if name != OURS}
    # JAX draws other numbers.
    checked = {name: call for name, call in peers.items() if not (draws and name == "jax")}
    for name, count in disagreements(np.asarray(calls[OURS]()), checked).items():
        raise AssertionError(f"{label}: {name} disagrees in {count} elements")
    return seconds_per_call(calls, list(peers), threads, rough=True, most_rounds=5)


def _long_step(attend: Any, tokens: int) -> Call:
    *arrays, dy = np.random.default_rng(0).standard_normal((4, 1, 2, tokens, 64), np.float32)
    step = _on_tensors(attend, arrays, {"causal": True}, dy)
    return lambda: step().norm()


def _memory_cells(threads: int) -> Iterator[Cell]:
    for tokens in (2048, 20480):
        ways = {OURS: _ours, "torch": torch_attention}
        found = processes.measure({n: partial(_long_step, f, tokens) for n, f in ways.items()}, 1)
        seconds = {name: each.seconds for name, each in found.items()}
        mib = {name: each.peak_mib for name, each in found.items()}
        yield Cell("memory", f"{tokens:,} tokens", tokens, threads, seconds, mib=mib)


def cells(names: list[str], threads: int, seed: int = 0) -> Iterator[Cell]:
    at_full_rate = _seconds_per_multiplication(threads)
    for case in filter(CASES.__contains__, names):
        rng = np.random.default_rng([seed, threads, *case.encode()])
        for shape in _shapes(rng):
            *arrays, dy = (rng.standard_normal(shape, np.float32) for _ in range(4))
            options = _options(case, rng, shape)
            for job, products in PRODUCTS.items():
                given = None if job == "forward" else dy
                calls = {
                    name: _on_tensors(attend, arrays, options, given)
                    for name, attend in {OURS: _ours, "torch": torch_attention}.items()
                }
                if given is None:
                    calls |= forward_peers(arrays, options, threads)
                else:
                    calls["jax"] = jax_step(arrays, options, dy)
                table = f"{case}, {job}"
                seconds = _race(f"{table} {shape}", calls, threads, case == "dropout")
                seconds[COPY] = at_full_rate * products * CASES[case] * dy.size * shape[2]
                yield Cell(table, str(shape), dy.size, threads, seconds)
    if "memory" in names and threads > 1:
        yield from _memory_cells(threads)
