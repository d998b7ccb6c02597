"""The rest of a transformer's nonlinear work, from the second-level cache to main memory."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import ml_dtypes
import numpy as np
import transformer_peers as peers
from cells import Cell, race

NAMES = ["gated", "rms_norm", "layer_norm", "masked_softmax", "logsumexp", "sigmoid_cross_entropy"]
SIZES = (1 << 16, 1 << 20, 1 << 24)
#: The one size at which bfloat16 is measured.
HALF_SIZE = 1 << 20


def _cases(name: str, size: int, dtype: Any, threads: int) -> Iterator[tuple[str, peers.Case]]:
    rng = np.random.default_rng(0)

    def normal(length: int) -> Any:
        return rng.standard_normal((size // length, length), np.float32).astype(dtype)

    def labelled(label: str, cases: Iterator[peers.Case]) -> Iterator[tuple[str, peers.Case]]:
        return ((label, case) for case in cases)

    if name == "gated":
        for activation in ("swish", "gelu"):
            yield from labelled(
                activation,
                peers.gated(activation, normal(2048), normal(2048), normal(2048), threads),
            )
    elif name.endswith("norm"):
        for length in (64, 1024, 8192):
            cases = getattr(peers, name)(normal(length), normal(length), normal(length)[0], threads)
            yield from labelled(f"rows of {length}", cases)
    elif name == "masked_softmax":
        tokens = 2 * round(math.sqrt(math.sqrt(size) * 16))
        shape = 2, -1, tokens, tokens
        padding = np.arange(tokens) < np.array([0.9, 0.6]).reshape(2, 1, 1, 1) * tokens
        for label, kept in (("causal", np.tri(tokens, dtype=bool)), ("padding", padding)):
            x, dy = normal(tokens).reshape(shape), normal(tokens).reshape(shape)
            yield from labelled(label, peers.masked_softmax(x, dy, kept, threads))
    elif name == "logsumexp":
        for length in (128, 32768):
            yield from labelled(f"rows of {length}", peers.logsumexp(normal(length), threads))
    else:
        yield from labelled(
            "mean", peers.sigmoid_cross_entropy(normal(256), (normal(256) > 0).astype(dtype))
        )


def cells(names: list[str], threads: int, sizes: Sequence[int] = SIZES) -> Iterator[Cell]:
    runs = [(size, np.float32) for size in sizes] + [(HALF_SIZE, ml_dtypes.bfloat16)] * (
        HALF_SIZE in sizes
    )
    for name in names:
        for size, dtype in runs:
            for row, (direction, ours, theirs, traffic) in _cases(name, size, dtype, threads):
                table = f"{name} {direction}" + ", bfloat16" * (dtype is not np.float32)
                yield Cell(
                    table,
                    row,
                    size,
                    threads,
                    race(f"{table}, {row}", ours, theirs, threads, limit=traffic),
                )
