"""Every function in float32, on shapes that are drawn from a seed, so that none is tuned for."""

import math
from collections.abc import Iterator
from typing import Any

import activations
import layers
import nonlin as nl
import numpy as np
import transformer
import transformer_peers
from activation_peers import PEERS
from cells import Cell, Job, race
from layers import normal
from peers import COMPILED
from shapes import Shape, draw, with_rows
from tables import CLEAR_LOSS

NAMES = [*nl.ACTIVATIONS, *layers.NAMES, *transformer.NAMES]
#: The range of the number of elements.
SIZES = 1 << 16, 1 << 23
#: For each layer and each number of threads. An activation has one.
SHAPES = 4


def _shapes(name: str, threads: int, seed: int) -> list[Shape]:
    if name in nl.ACTIVATIONS:
        sizes = draw(np.random.default_rng([seed, threads]), len(nl.ACTIVATIONS), SIZES)
        return [sizes[NAMES.index(name)]]
    rng = np.random.default_rng([seed, threads, *name.encode()])
    if name == "bilinear":
        return draw(rng, SHAPES, (16, 1024), (16, 256), (16, 256), (2, 128))
    rests: list[Shape]
    if name == "lrn":
        rests = [(c, side, side) for c, side in draw(rng, SHAPES, (16, 384), (7, 64))]
    elif name == "masked_softmax":
        rests = [tokens * 2 for tokens in draw(rng, SHAPES, (32, 512))]
    else:
        is_features = name.endswith(("gated", "norm"))
        rests = draw(rng, SHAPES, (64, 8192) if is_features else (8, 65536))
    return with_rows(rng, rests, SIZES)


def _jobs(name: str, shape: Shape, threads: int) -> Iterator[tuple[str, Job]]:
    if name in layers.NAMES:
        jobs = layers.FAMILIES[name][0][0]
        for table, _, _, job in jobs((shape, -1) if name == "softmax" else shape, threads):
            yield table, job
        return
    x, dy = normal(shape, shape)
    if name in nl.ACTIVATIONS:
        x = PEERS[name].domain(x)
        yield f"{name} forward", activations.forward(name, x, threads, compiles=True)
        yield f"{name} backward", activations.backward(name, x, dy, compiles=True)
        return
    arguments: Any
    if name == "gated":
        arguments = "swish", x, dy, dy[::-1].copy(), threads
    elif name == "masked_softmax":
        arguments = x, dy, np.tri(shape[-1], dtype=bool), threads
    elif name == "logsumexp":
        arguments = x, threads
    elif name == "sigmoid_cross_entropy":
        arguments = x, (dy > 0).astype(x.dtype)
    else:
        arguments = x, dy, x[0].copy(), threads
    for case in getattr(transformer_peers, name)(*arguments):
        yield f"{name} {case.direction}", (case.ours, case.peers)


def cells(names: list[str], threads: int, eager: bool = False, seed: int = 0) -> Iterator[Cell]:
    for name in names:
        for shape in _shapes(name, threads, seed):
            size = 0 if name == "bilinear" else math.prod(shape)
            for table, (ours, peers) in _jobs(name, shape, threads):
                if eager:
                    peers.pop(COMPILED, None)
                for rough in (True, False):
                    seconds = race(f"{table} {shape}", ours, peers, threads, rough=rough)
                    cell = Cell(table, f"{shape}", size, threads, seconds)
                    if cell.ratio >= CLEAR_LOSS:
                        break
                yield cell
