"""Softmax, cross-entropy, LRN and the bilinear layer, in float32."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import layer_peers
import nonlin as nl
import numpy as np
from cells import Cell, Job, race
from shapes import Shape
from tables import NEARBY

#: The table, the row, the number of elements, and the job.
Entry = tuple[str, str, int, Job]

# Each family's second list has sizes near the first's, to show that nothing is tuned to those.
SOFTMAX: list[tuple[Shape, int]] = [
    ((65536, 10), -1), ((4096, 128), -1), ((1024, 1000), -1), ((64, 50257), -1),
    ((1, 1 << 22), -1), ((8, 21, 128, 128), 1),
]  # fmt: skip
SOFTMAX_NEARBY: list[tuple[Shape, int]] = [
    ((50000, 19), -1), ((3001, 197), -1), ((1500, 777), -1), ((24, 128256), -1),
    ((2, 1_500_007), -1), ((5, 19, 97, 161), 1),
]  # fmt: skip
LOSS, LOSS_NEARBY = [(4096, 1000), (256, 50257)], [(5000, 777), (100, 128256)]
LRN, LRN_NEARBY = [(32, 96, 55, 55), (8, 256, 27, 27)], [(20, 64, 56, 56), (11, 192, 28, 28)]
BILINEAR = [(128, 20, 30, 40), (256, 128, 128, 64), (1024, 100, 100, 4), (64, 256, 256, 256)]
BILINEAR_NEARBY = [(100, 25, 33, 50), (300, 150, 110, 50), (900, 90, 120, 3), (50, 300, 200, 220)]


def normal(*shapes: Shape) -> list[Any]:
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape, np.float32) for shape in shapes]


def softmax_jobs(case: tuple[Shape, int], threads: int) -> Iterator[Entry]:
    shape, axis = case
    row = f"{shape}" + (f", axis {axis}" if axis != -1 else "")
    x, dy = normal(shape, shape)
    yield "softmax forward", row, x.size, layer_peers.softmax(x, axis, threads, compiles=True)
    job = layer_peers.softmax_backward(dy, nl.softmax(x, axis), axis, compiles=True)
    yield "softmax backward", row, x.size, job


def loss_jobs(shape: Shape, threads: int) -> Iterator[Entry]:
    (logits,) = normal(shape)
    labels = np.random.default_rng(0).integers(shape[1], size=shape[0])
    job = layer_peers.cross_entropy_with_gradient(logits, labels, compiles=True)
    yield "cross_entropy with its gradient", f"{shape}", logits.size, job


def lrn_jobs(shape: Shape, threads: int) -> Iterator[Entry]:
    x, dy = normal(shape, shape)
    yield "lrn forward", f"{shape}", x.size, layer_peers.lrn(x, threads, compiles=True)
    yield "lrn backward", f"{shape}", x.size, layer_peers.lrn_backward(dy, x, compiles=True)


def other_lrn_jobs(shape: Shape, threads: int) -> Iterator[Entry]:
    x, dy = normal(shape, shape)
    last_x, last_dy = (np.moveaxis(np.moveaxis(a, 1, -1).copy(), -1, 1) for a in (x, dy))
    calls = {
        "channels-last": partial(nl.lrn, last_x),
        "channels-last, backward": partial(nl.lrn.backward, last_dy, last_x),
        "within": partial(nl.lrn, x, mode="within"),
        "within, backward": partial(nl.lrn.backward, dy, x, mode="within"),
    }
    for name, call in calls.items():
        yield "other forms of LRN, against a copy", f"{shape}, {name}", x.size, (call, {})


def bilinear_jobs(sizes: Shape, threads: int) -> Iterator[Entry]:
    b, m, n, k = sizes
    x1, x2, weight, bias, dy = normal((b, m), (b, n), (k, m, n), (k,), (b, k))
    weight /= np.sqrt(m * n)
    layer = x1, x2, weight, bias
    yield "bilinear forward", f"{sizes}", 0, layer_peers.bilinear(*layer, compiles=True)
    job = layer_peers.bilinear_backward(dy, *layer)
    yield "bilinear backward", f"{sizes}", 0, job


FAMILIES: dict[str, list[tuple[Callable[[Any, int], Iterator[Entry]], list[Any], list[Any]]]] = {
    "softmax": [(softmax_jobs, SOFTMAX, SOFTMAX_NEARBY)],
    "cross_entropy": [(loss_jobs, LOSS, LOSS_NEARBY)],
    "lrn": [(lrn_jobs, LRN, LRN_NEARBY), (other_lrn_jobs, LRN, [])],
    "bilinear": [(bilinear_jobs, BILINEAR, BILINEAR_NEARBY)],
}
NAMES = list(FAMILIES)


def cells(names: list[str], threads: int) -> Iterator[Cell]:
    for name in names:
        for jobs, shapes, nearby in FAMILIES[name]:
            for shape in shapes + nearby:
                for table, row, size, (ours, peers) in jobs(shape, threads):
                    seconds = race(f"{table} {row}", ours, peers, threads)
                    yield Cell(table, row + NEARBY * (shape in nearby), size, threads, seconds)
