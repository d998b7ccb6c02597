"""The activations, forward and backward, in float32."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import jax
import nonlin as nl
import numpy as np
from activation_peers import PEERS
from cells import Cell, Job, race
from peers import (
    COMPILED,
    Function,
    compiled_call,
    jax_call,
    onnx_calls,
    torch_autograd_call,
    torch_call,
    torch_vjp,
)
from timing import OURS, seconds_per_call

SMALL = 16
SIZES = (1 << 16, 1 << 20, 1 << 24)
NAMES = list(nl.ACTIVATIONS)


def cells(names: list[str], threads: int, sizes: Sequence[int] = SIZES) -> Iterator[Cell]:
    if threads == 1:
        yield from small_call_cells(names)
    for size in sizes:
        for name, direction, seconds in races(names, size, threads):
            yield Cell(direction, name, size, threads, seconds)


def races(
    names: list[str], size: int, threads: int, prepare: Function = np.asarray, rough: bool = False
) -> Iterator[tuple[str, str, dict[str, float]]]:
    """Each name and direction with its times. `prepare` gives the data its type and layout.

    A rough race is not worth the time that torch.compile takes.
    """
    normal, dy = np.random.default_rng(0).standard_normal((2, size), np.float32)
    for name in names:
        x, gradient = prepare(PEERS[name].domain(normal)), prepare(dy)
        jobs = {
            "forward": partial(forward, name, x, threads),
            "backward": partial(backward, name, x, gradient, prepare),
        }
        for direction, job in jobs.items():
            ours, theirs = job(compiles=not rough)
            yield name, direction, race(f"{name} {direction}", ours, theirs, threads, rough=rough)


def small_call_cells(names: list[str]) -> Iterator[Cell]:
    """What a call costs before any arithmetic counts, beside np.exp."""
    x = np.random.default_rng(0).standard_normal(SMALL, np.float32)
    for name in names:
        calls = {OURS: partial(nl.ACTIVATIONS[name], x), "np.exp": partial(np.exp, x)}
        yield Cell("small", name, SMALL, 1, seconds_per_call(calls, ["np.exp"], threads=1))


def forward(name: str, x: Any, threads: int, *, compiles: bool = False) -> Job:
    peers = PEERS[name]
    activation = nl.ACTIVATIONS[name].with_params(**peers.params)
    calls = {"jax": jax_call(peers.jax, x)}
    if peers.torch:
        calls["torch"] = torch_call(peers.torch, x)
    if compiles and (function := peers.torch or peers.torch_formula):
        # One kernel for every size saves two thirds of the time to compile.
        calls[COMPILED] = compiled_call(lambda x: function(x), x, dynamic=True)
    if peers.onnx:
        calls |= onnx_calls(peers.onnx, x, threads)
    if peers.numpy:
        calls["numpy"] = partial(peers.numpy, x)
    if peers.scipy and x.itemsize > 2:  # It has no 16-bit results.
        calls["scipy"] = partial(peers.scipy, x)
    return lambda: activation(x), calls


def backward(
    name: str, x: Any, dy: Any, prepare: Function = np.asarray, *, compiles: bool = False
) -> Job:
    peers = PEERS[name]
    activation = nl.ACTIVATIONS[name].with_params(**peers.params)
    y = prepare(activation(x))
    if peers.jax_backward:
        calls = {"jax": jax_call(peers.jax_backward, dy, y)}
    else:
        calls = {"jax": jax_call(lambda dy, x: jax.vjp(peers.jax, x)[1](dy)[0], dy, x)}
    if peers.torch_backward:
        calls["torch"] = torch_call(peers.torch_backward, dy, x, y)
    elif peers.torch:
        calls["torch"] = torch_autograd_call(peers.torch, dy, x)
    if compiles and (kernel := peers.torch_backward_formula or peers.torch_backward):
        calls[COMPILED] = compiled_call(kernel, dy, x, y, dynamic=True)
    elif compiles and (function := peers.torch or peers.torch_formula):
        calls[COMPILED] = compiled_call(torch_vjp(function), dy, x, dynamic=True)
    if activation.saves == "y":
        return lambda: activation.backward(dy, y=y), calls
    return lambda: activation.backward(dy, x=x), calls
