"""nonlin inside torch.compile and jax.jit, where a call is a step that the compiler cannot fuse."""

import copy
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import nonlin as nl
import numpy as np
import torch
from cells import Cell, race
from labels import size_label
from timing import Call
from torch import nn

NAMES = ["torch_compile", "jax_jit"]
PEER = "peer"
#: The batch and the width of a perceptron. The first is all overhead.
PERCEPTRONS = [(1, 4), (64, 256), (4096, 64), (512, 1024)]
LAYERS = 4
JAX_SIZES = [1 << 10, 1 << 14, 1 << 16, 1 << 20]


def _compiled_steps(model: nn.Module, x: torch.Tensor) -> dict[str, Call]:
    compiled = torch.compile(model, fullgraph=True, dynamic=False)
    parameters = list(model.parameters())

    def infer() -> Any:
        with torch.no_grad():
            return compiled(x).numpy()

    def train() -> Any:
        return torch.autograd.grad(compiled(x), parameters, x)[0].numpy()

    return {"inference": infer, "forward and backward": train}


def _torch_compile(threads: int) -> Iterator[Cell]:
    import nonlin.torch

    torch.manual_seed(0)
    for batch, width in PERCEPTRONS:
        torch.compiler.reset()
        model = nn.Sequential(
            *(part for _ in range(LAYERS) for part in (nn.Linear(width, width), nn.GELU()))
        )
        swapped = copy.deepcopy(model, {id(p): p for p in model.parameters()})
        nonlin.torch.swap(swapped)
        x = torch.randn(batch, width)
        ours, theirs = _compiled_steps(swapped, x), _compiled_steps(model, x)
        for name in ours:
            row = f"{batch} × {width}, {name}"
            seconds = race(row, ours[name], {PEER: theirs[name]}, threads)
            yield Cell("`torch.compile`, a perceptron after `swap`", row, 0, threads, seconds)


def _jax_jit(threads: int) -> Iterator[Cell]:
    import jax

    def with_gradient(function: Callable[..., Any]) -> Callable[..., Any]:
        def both(x: Any, dy: Any) -> Any:
            y, backward = jax.vjp(function, x)
            return backward(dy)[0], y

        return both

    def call(function: Callable[..., Any], *given: Any) -> Call:
        jitted = jax.jit(function)
        return lambda: np.asarray(jax.block_until_ready(jitted(*given))[0])

    gelu = partial(jax.nn.gelu, approximate=False)
    jobs = {
        "gelu and its gradient": (with_gradient(nl.gelu), with_gradient(gelu)),
        "relu(x + b) · b": (
            lambda x, b: [nl.relu(x + b) * b],
            lambda x, b: [jax.nn.relu(x + b) * b],
        ),
    }
    for name, (ours, theirs) in jobs.items():
        for size in JAX_SIZES:
            given = list(jax.random.normal(jax.random.key(0), (2, size)))
            seconds = race(name, call(ours, *given), {PEER: call(theirs, *given)}, threads)
            yield Cell("`jax.jit`", f"{name}, {size_label(size)}", 0, threads, seconds)


def cells(names: list[str], threads: int) -> Iterator[Cell]:
    for name in names:
        yield from {"torch_compile": _torch_compile, "jax_jit": _jax_jit}[name](threads)
