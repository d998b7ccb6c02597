"""Gradients under vmap, against the same gradient of one call on the whole batch."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import nonlin as nl
import numpy as np
import torch
from cells import Cell
from timing import OURS, Call, seconds_per_call

NAMES = ["jax_vmap", "torch_vmap", "jax_model"]
PEER = "peer"
ROWS, WIDTH, CLASSES = 2048, 256, 128
#: The shape of the batch's rows, by what one example is.
EXAMPLES = {"1 row": (ROWS,), "128 rows": (ROWS // 128, 128)}
BLOCKS = 4

#: Each takes its weights, x and labels, and has the shapes of its weights.
LAYERS: dict[str, tuple[Callable[..., Any], list[tuple[int, ...]]]] = {
    "gelu": (lambda w, x, _: nl.gelu(x), []),
    "softmax": (lambda w, x, _: nl.softmax(x), []),
    "cross_entropy": (lambda w, x, labels: nl.cross_entropy(x, labels, axis=-1), []),
    "sigmoid_cross_entropy": (lambda w, x, _: nl.sigmoid_cross_entropy(x, x * 0 + 1), []),
    "prelu": (lambda w, x, _: nl.prelu(x, *w), [(WIDTH,)]),
    "layer_norm": (lambda w, x, _: nl.layer_norm(x, *w), [(WIDTH,)] * 2),
    "bilinear": (lambda w, x, _: nl.bilinear(x[..., :32], x[..., -32:], *w), [(32, 32, 32)]),
    "linear_cross_entropy": (
        lambda w, x, labels: nl.linear_cross_entropy(x, w[0], labels),
        [(CLASSES, WIDTH)],
    ),
}


def _gradients(library: Any, layer: Callable[..., Any]) -> dict[str, Callable[..., Any]]:
    def total(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *arrays: (function(*arrays) ** 2).sum()

    grad = partial(library.grad, argnums=(0, 1))
    return {
        PEER: grad(total(layer)),
        "grad(vmap)": grad(total(library.vmap(layer, (None, 0, 0)))),
        "vmap(grad)": library.vmap(grad(total(layer)), (None, 0, 0)),
        "ensemble": grad(total(library.vmap(layer))),
    }


def _jitted(function: Callable[..., Any], *arrays: Any) -> Call:
    jitted, given = jax.jit(function), jax.device_put(arrays)
    return lambda: jax.block_until_ready(jitted(*given))


def _in_torch(function: Callable[..., Any], *arrays: Any) -> Call:
    return partial(function, *jax.tree.map(torch.from_numpy, arrays))


def _layers(
    table: str, library: Any, prepared: Callable[..., Call], threads: int
) -> Iterator[Cell]:
    rng = np.random.default_rng(0)
    normal = partial(rng.standard_normal, dtype=np.float32)
    for name, (layer, shapes) in LAYERS.items():
        gradients, weights = _gradients(library, layer), [normal(s) / 16 for s in shapes]
        for example, rows in EXAMPLES.items():
            data = normal((*rows, WIDTH)), rng.integers(CLASSES, size=rows)
            calls = {kind: prepared(gradients[kind], weights, *data) for kind in gradients}
            # A matrix for each row is far more data than the whole batch has.
            if len(rows) == 1 and any(len(shape) > 1 for shape in shapes):
                del calls["vmap(grad)"], calls["ensemble"]
            elif weights:
                members = [normal((rows[0], *shape)) / 16 for shape in shapes]
                calls["ensemble"] = prepared(gradients["ensemble"], members, *data)
            else:
                del calls["ensemble"]
            for call in calls.values():
                call()
            seconds = seconds_per_call(calls, [PEER], threads, rough=True)
            for kind in [kind for kind in calls if kind != PEER]:
                pair = {OURS: seconds[kind], PEER: seconds[PEER]}
                yield Cell(f"{table}, {kind}", f"{name}, {example}", 0, threads, pair)


def _model(threads: int) -> Iterator[Cell]:
    """Residual blocks that are written for one example, as in Equinox."""

    def plain_norm(x: Any, weight: Any, bias: Any) -> Any:
        return jax.nn.standardize(x) * weight + bias

    def plain_loss(logits: Any, label: Any) -> Any:
        return -jax.nn.log_softmax(logits)[label]

    def gradient(norm: Any, gelu: Any, loss: Any) -> Any:
        def of_example(blocks: Any, x: Any, label: Any) -> Any:
            for weight, bias, matrix in blocks:
                x = x + gelu(matrix @ norm(x, weight, bias))
            return loss(x, label)

        return jax.grad(lambda *arrays: jax.vmap(of_example, (None, 0, 0))(*arrays).mean())

    rng = np.random.default_rng(0)
    shapes = [(WIDTH,), (WIDTH,), (WIDTH, WIDTH)]
    blocks = [[jnp.asarray(rng.standard_normal(s) / 16) for s in shapes] for _ in range(BLOCKS)]
    arrays = blocks, rng.standard_normal((ROWS, WIDTH)), rng.integers(WIDTH, size=ROWS)
    exact_gelu = partial(jax.nn.gelu, approximate=False)
    calls = {
        OURS: _jitted(gradient(nl.layer_norm, nl.gelu, nl.cross_entropy), *arrays),
        PEER: _jitted(gradient(plain_norm, exact_gelu, plain_loss), *arrays),
    }
    jax.tree.map(partial(np.testing.assert_allclose, atol=1e-6), calls[OURS](), calls[PEER]())
    seconds = seconds_per_call(calls, [PEER], threads, rough=True)
    yield Cell(
        "`jax.jit` of a model, against `jax.nn`", "a small model's gradient", 0, threads, seconds
    )


def cells(names: list[str], threads: int) -> Iterator[Cell]:
    jobs: dict[str, Callable[[int], Iterator[Cell]]] = {
        "jax_vmap": partial(_layers, "`jax.jit`", jax, _jitted),
        "torch_vmap": partial(_layers, "`torch.func`", torch.func, _in_torch),
        "jax_model": _model,
    }
    for name in names:
        yield from jobs[name](threads)
