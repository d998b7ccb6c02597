"""Captured training steps against eager PyTorch and jax.jit, and a fused chain against one op."""

import sys
import tracemalloc
from collections.abc import Callable, Iterator
from functools import partial
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
import nonlin as nl
import numpy as np
import torch
from cells import Cell
from layer_peers import jax_cross_entropy, jax_lrn
from layers import normal
from shapes import Shape
from timing import OURS, Call, seconds_per_call
from torch.nn import functional as F

BATCH, FEATURES, CLASSES, RATE = 32, 64, 10, 0.01
CHAIN_SIZE = 1 << 24

NONLIN = SimpleNamespace(
    gelu=nl.gelu, tanh=nl.tanh, silu=nl.silu, softmax=nl.softmax, lrn=partial(nl.lrn, alpha=1.0),
    bilinear=nl.bilinear,
)  # fmt: skip
TORCH = SimpleNamespace(
    gelu=F.gelu, tanh=torch.tanh, silu=F.silu, softmax=partial(torch.softmax, dim=-1),
    lrn=lambda x: F.local_response_norm(x[..., None], 5, alpha=1.0)[..., 0], bilinear=F.bilinear,
)  # fmt: skip
JAX = SimpleNamespace(
    gelu=partial(jax.nn.gelu, approximate=False), tanh=jnp.tanh, silu=jax.nn.silu,
    softmax=jax.nn.softmax, lrn=partial(jax_lrn, alpha=1.0),
    bilinear=lambda a, b, w, c: jnp.einsum("bm,kmn,bn->bk", a, w, b) + c,
)  # fmt: skip


def digits(f: Any, x: Any, left: Any, right: Any, weight: Any, bias: Any) -> Any:
    return f.bilinear(f.lrn(f.gelu(x @ left)), f.gelu(x @ right), weight, bias)


def perceptron(f: Any, x: Any, w1: Any, b1: Any, w2: Any, b2: Any, w3: Any, b3: Any) -> Any:
    return f.tanh(f.gelu(x @ w1 + b1) @ w2 + b2) @ w3 + b3


def gated(f: Any, x: Any, gate: Any, up: Any, down: Any, head: Any) -> Any:
    hidden = x + (f.silu(x @ gate) * (x @ up)) @ down
    return (hidden * f.softmax(hidden)) @ head


Model = Callable[..., Any]
MODELS: dict[str, tuple[Model, list[Shape]]] = {
    "digits": (digits, [(FEATURES, 48), (FEATURES, 48), (CLASSES, 48, 48), (CLASSES,)]),
    "perceptron": (perceptron, [(FEATURES, 64), (64,), (64, 48), (48,), (48, CLASSES), (CLASSES,)]),
    "gated": (gated, [(FEATURES, 64), (FEATURES, 64), (64, FEATURES), (FEATURES, CLASSES)]),
}
NAMES = [*MODELS, "chain"]


def our_step(model: Model, initial: list[Any]) -> Callable[[Any, Any], Any]:
    parameters = [nl.Tensor(array.copy(), requires_grad=True) for array in initial]

    def step(x: Any, labels: Any) -> Any:
        loss = nl.cross_entropy(model(NONLIN, x, *parameters), labels)
        for parameter, gradient in zip(parameters, nl.grad(loss, parameters), strict=True):
            parameter.assign(parameter - RATE * gradient)
        return loss

    return step


def torch_step(model: Model, initial: list[Any], x: Any, labels: Any) -> Call:
    parameters = [torch.tensor(array, requires_grad=True) for array in initial]
    x, labels = torch.from_numpy(x), torch.from_numpy(labels)

    def step() -> Any:
        loss = F.cross_entropy(model(TORCH, x, *parameters), labels)
        gradients = torch.autograd.grad(loss, parameters)
        with torch.no_grad():
            torch._foreach_add_(parameters, gradients, alpha=-RATE)
        return loss.detach()

    return step


def jax_step(model: Model, initial: list[Any], x: Any, labels: Any) -> Call:
    parameters, batch = jax.device_put((initial, (x, labels)))

    def update(old: list[Any], x: Any, labels: Any) -> tuple[Any, list[Any]]:
        of_parameters = jax.value_and_grad(lambda p: jax_cross_entropy(model(JAX, x, *p), labels))
        loss, gradients = of_parameters(old)
        return loss, [p - RATE * gradient for p, gradient in zip(old, gradients, strict=True)]

    compiled = jax.jit(update)

    def step() -> Any:
        loss, parameters[:] = compiled(parameters, *batch)
        return loss.block_until_ready()

    return step


def peak_array_bytes(call: Call) -> int:
    """The most that NumPy holds at any return from a function, without Python's own objects."""
    only_arrays, peak = [tracemalloc.DomainFilter(True, np.lib.tracemalloc_domain)], 0

    def look(frame: Any, event: str, _: Any) -> None:
        nonlocal peak
        if event == "return" and frame.f_code.co_name == "run":
            traces = tracemalloc.take_snapshot().filter_traces(only_arrays).traces
            peak = max(peak, sum(trace.size for trace in traces))

    tracemalloc.start()
    sys.setprofile(look)
    call()
    sys.setprofile(None)
    tracemalloc.stop()
    return peak


def step_cell(name: str, threads: int) -> Cell:
    model, shapes = MODELS[name]
    x, *initial = normal((BATCH, FEATURES), *shapes)
    initial = [array / np.float32(FEATURES if array.ndim == 3 else 8) for array in initial]
    labels = np.random.default_rng(0).integers(CLASSES, size=BATCH)
    batch, captured = (nl.Tensor(x), nl.Tensor(labels)), nl.capture(our_step(model, initial))
    calls: dict[str, Call] = {
        OURS: partial(captured, *batch),
        "plain": partial(our_step(model, initial), *batch),
        "torch": torch_step(model, initial, x, labels),
        "jax": jax_step(model, initial, x, labels),
    }
    losses = np.array([[float(call()) for _ in range(5)] for call in calls.values()])
    np.testing.assert_allclose(losses, np.broadcast_to(losses[0], losses.shape), rtol=1e-4)
    plain_bytes = peak_array_bytes(calls["plain"])
    seconds = seconds_per_call(calls, ["torch"], threads)
    mib = {OURS: captured.stats().peak_bytes / 2**20, "plain": plain_bytes / 2**20}
    return Cell("step", name, 0, threads, seconds, mib=mib)


def chain_cell(threads: int) -> Cell:
    def chain(x: Any) -> Any:
        return nl.hard_sigmoid(nl.square(nl.relu6(nl.abs(nl.leaky_relu(x)))))

    (x,) = normal((CHAIN_SIZE,))
    calls: dict[str, Call] = {
        OURS: partial(nl.capture(chain), x),
        "plain": partial(chain, x),
        "one": partial(nl.abs, x),
    }
    np.testing.assert_array_equal(calls[OURS](), calls["plain"]())
    return Cell("chain", "chain", CHAIN_SIZE, threads, seconds_per_call(calls, ["one"], threads))


def cells(names: list[str], threads: int) -> Iterator[Cell]:
    for name in names:
        yield chain_cell(threads) if name == "chain" else step_cell(name, threads)
