"""The functions that every model has, forward and backward through autograd, against PyTorch's."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import nonlin as nl
import nonlin.torch as nt
import numpy as np
import torch
from cells import Cell, Job, disagreements
from shapes import Shape, draw, with_rows
from tables import CLEAR_LOSS
from timing import OURS, Call, seconds_per_call
from torch.nn import functional as F

#: The range of the number of elements.
SIZES = 1 << 18, 1 << 22
#: The data's standard deviation in each of a function's shapes, for one type and number of threads.
SPREADS = 1, 4, 1, 4
TYPES = {"": torch.float32, ", bfloat16": torch.bfloat16}
#: A cell that is then a clear loss is timed again in full.
ROUNDS = 7
PEER = "torch"

#: The ranges of the lengths after the first.
_FEATURES, _CLASSES, _INNER = [(64, 8192)], [(16, 32768)], [(8, 512), (16, 1024)]
#: Takes x and dy.
_MakeJob = Callable[[torch.Tensor, torch.Tensor], Job]


def _steps(ours: Any, theirs: Any, dy: torch.Tensor | None, *inputs: torch.Tensor) -> Job:
    leaves = [tensor.clone().requires_grad_() for tensor in inputs]

    def step(function: Any) -> Call:
        return lambda: torch.autograd.grad(function(*leaves), leaves, dy)[0]

    return step(ours), {PEER: step(theirs)}


def _mirrored(name: str, **options: Any) -> _MakeJob:
    functions = [partial(getattr(module, name), **options) for module in (nt, F)]
    return lambda x, dy: _steps(*functions, dy, x)


def _norm(name: str, parameters: int, x: torch.Tensor, dy: torch.Tensor) -> Job:
    def of(function: Any) -> Any:
        return lambda x, *rest: function(x, x.shape[1:], *rest)

    return _steps(of(getattr(nt, name)), of(getattr(F, name)), dy, x, *dy[:parameters])


def _gated(x: torch.Tensor, dy: torch.Tensor) -> Job:
    return _steps(nl.gated, lambda gate, value: F.silu(gate) * value, dy, x, dy.flip(0))


def _cross_entropy(x: torch.Tensor, dy: torch.Tensor) -> Job:
    labels = dy.argmax(1)
    ours, theirs = (partial(module.cross_entropy, target=labels) for module in (nt, F))
    return _steps(ours, theirs, None, x)


def _softmax_backward(x: torch.Tensor, dy: torch.Tensor) -> Job:
    y = x.softmax(1)
    theirs = partial(torch.ops.aten._softmax_backward_data.default, dy, y, 1, y.dtype)
    return partial(nl.softmax.backward, dy, y=y, axis=1), {PEER: theirs}


_FUNCTIONS: dict[str, tuple[_MakeJob, list[tuple[int, int]]]] = {
    "gelu": (_mirrored("gelu"), _FEATURES),
    "gelu_tanh": (_mirrored("gelu", approximate="tanh"), _FEATURES),
    "silu": (_mirrored("silu"), _FEATURES),
    "sigmoid": (_mirrored("sigmoid"), _FEATURES),
    "tanh": (_mirrored("tanh"), _FEATURES),
    "gated": (_gated, _FEATURES),
    "softmax": (_mirrored("softmax", dim=1), _CLASSES),
    "inner_softmax": (_mirrored("softmax", dim=1), _INNER),
    "log_softmax": (_mirrored("log_softmax", dim=1), _CLASSES),
    "layer_norm": (partial(_norm, "layer_norm", 2), _FEATURES),
    "rms_norm": (partial(_norm, "rms_norm", 1), _FEATURES),
    "cross_entropy": (_cross_entropy, _CLASSES),
    "softmax_backward": (_softmax_backward, _CLASSES),
    "inner_softmax_backward": (_softmax_backward, _INNER),
}
NAMES = list(_FUNCTIONS)


def _seconds(label: str, job: Job, threads: int) -> dict[str, float]:
    ours, peers = job
    if disagreements(ours(), peers):
        raise AssertionError(f"{label}: the gradients disagree")
    measure = partial(seconds_per_call, {OURS: ours, **peers}, [PEER], threads)
    seconds = measure(most_rounds=ROUNDS)
    return seconds if seconds[PEER] >= CLEAR_LOSS * seconds[OURS] else measure()


def cells(names: list[str], threads: int, seed: int = 0) -> Iterator[Cell]:
    samples = torch.randn(2, 2 * SIZES[1], generator=torch.Generator().manual_seed(seed))

    def normal(shape: Shape) -> torch.Tensor:
        return samples[:, : math.prod(shape)].unflatten(1, shape)

    for name in names:
        make_job, ranges = _FUNCTIONS[name]
        for suffix, dtype in TYPES.items():
            rng = np.random.default_rng([seed, threads, *(name + suffix).encode()])
            shapes = with_rows(rng, draw(rng, len(SPREADS), *ranges), SIZES)
            for shape, spread in zip(shapes, SPREADS, strict=True):
                x, dy = normal(shape)
                job = make_job((spread * x).to(dtype), dy.to(dtype, copy=True))
                table, row = name + suffix, f"{shape}, spread {spread}"
                yield Cell(table, row, x.numel(), threads, _seconds(f"{table} {row}", job, threads))
