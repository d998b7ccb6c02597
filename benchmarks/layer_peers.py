"""Each layer's job on given arrays: our call, and each peer in its best form."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import nonlin as nl
import numpy as np
import torch
from cells import Job
from jax import lax, nn
from peers import (
    COMPILED,
    OnnxNode,
    compiled_call,
    jax_call,
    onnx_calls,
    torch_autograd_call,
    torch_call,
    torch_vjp,
)
from scipy import special
from timing import Call
from torch.nn import functional as F

aten = torch.ops.aten


def softmax(x: Any, axis: int, threads: int, *, log: bool = False, compiles: bool = False) -> Job:
    name = "log_softmax" if log else "softmax"
    in_torch = partial(getattr(torch, name), dim=axis)
    peers = {
        "torch": torch_call(in_torch, x),
        "jax": jax_call(partial(getattr(nn, name), axis=axis), x),
        **onnx_calls(OnnxNode("LogSoftmax" if log else "Softmax", {"axis": axis}), x, threads),
    }
    if x.itemsize > 2:
        peers["scipy"] = partial(getattr(special, name), x, axis)
    if compiles:
        peers[COMPILED] = compiled_call(lambda x: in_torch(x), x)
    return partial(getattr(nl, name), x, axis), peers


def softmax_backward(
    dy: Any, y: Any, axis: int, *, log: bool = False, compiles: bool = False
) -> Job:
    kernel = (aten._log_softmax_backward_data if log else aten._softmax_backward_data).default

    def in_torch(dy: Any, y: Any) -> Any:
        return kernel(dy, y, axis, y.dtype)

    def in_jax(dy: Any, y: Any) -> Any:
        if log:
            return dy - jnp.exp(y) * dy.sum(axis, keepdims=True)
        return y * (dy - (dy * y).sum(axis, keepdims=True))

    peers = {"torch": torch_call(in_torch, dy, y), "jax": jax_call(in_jax, dy, y)}
    if compiles:
        peers[COMPILED] = compiled_call(in_torch, dy, y)
    return partial((nl.log_softmax if log else nl.softmax).backward, dy, y=y, axis=axis), peers


def jax_cross_entropy(logits: Any, target: Any) -> Any:
    """The classes are along axis 1."""
    if target.ndim == logits.ndim:
        return -(target * nn.log_softmax(logits, 1)).sum(1).mean()
    picked = jnp.take_along_axis(logits, target[:, None], 1)[:, 0]
    return (nn.logsumexp(logits, 1) - picked).mean()


def cross_entropy(logits: Any, target: Any) -> Job:
    peers = {
        "torch": torch_call(F.cross_entropy, logits, target),
        "jax": jax_call(jax_cross_entropy, logits, target),
    }
    return partial(nl.cross_entropy, logits, target, axis=1), peers


def cross_entropy_with_gradient(logits: Any, target: Any, *, compiles: bool = False) -> Job:
    def in_torch(logits: Any, target: Any) -> Any:
        leaf = logits.requires_grad_()
        return torch.autograd.grad(F.cross_entropy(leaf, target), leaf)[0]

    in_jax = jax_call(jax.value_and_grad(jax_cross_entropy), logits, target)
    peers = {"torch": torch_call(in_torch, logits, target), "jax": lambda: in_jax()[1]}
    if compiles:
        both = compiled_call(torch.func.grad_and_value(F.cross_entropy), logits, target)
        peers[COMPILED] = lambda: both()[0]
    return lambda: nl.cross_entropy.value_and_grad(logits, target, axis=1)[1], peers


def jax_lrn(x: Any, alpha: float = 1e-4) -> Any:
    squares = jnp.pad(x * x, [(2, 2) if axis == 1 else (0, 0) for axis in range(x.ndim)])
    total = sum(lax.slice_in_dim(squares, i, i + x.shape[1], axis=1) for i in range(5))
    return x * (1 + alpha / 5 * total) ** -0.75


def torch_lrn(x: Any) -> Any:
    return F.local_response_norm(x, 5)


def lrn(x: Any, threads: int, *, compiles: bool = False) -> Job:
    peers = {"jax": jax_call(jax_lrn, x), **onnx_calls(OnnxNode("LRN", {"size": 5}), x, threads)}
    if x.itemsize > 2:  # PyTorch's pooling has no 16-bit types.
        peers["torch"] = torch_call(torch_lrn, x)
    if compiles:
        peers[COMPILED] = compiled_call(torch_lrn, x)
    return partial(nl.lrn, x), peers


def lrn_backward(dy: Any, x: Any, *, compiles: bool = False) -> Job:
    peers = {"jax": jax_call(lambda dy, x: jax.vjp(jax_lrn, x)[1](dy)[0], dy, x)}
    if x.itemsize > 2:
        peers["torch"] = torch_autograd_call(torch_lrn, dy, x)
    if compiles:
        peers[COMPILED] = compiled_call(torch_vjp(torch_lrn), dy, x)
    return partial(nl.lrn.backward, dy, x), peers


def bilinear(x1: Any, x2: Any, weight: Any, bias: Any, *, compiles: bool = False) -> Job:
    layer, (k, m, n) = (x1, x2, weight, bias), weight.shape

    def by_x1() -> Any:
        return np.einsum("kbn,bn->bk", x1 @ weight, x2) + bias

    def by_x2() -> Any:
        products = (x2 @ weight.reshape(k * m, n).T).reshape(-1, k, m)
        return np.einsum("bkm,bm->bk", products, x1) + bias

    def in_torch(x1: Any, x2: Any, weight: Any, bias: Any) -> Any:
        products = (x2 @ weight.reshape(k * m, n).T).reshape(-1, k, m)
        return (products * x1[:, None]).sum(-1) + bias

    peers: dict[str, Call] = {
        "torch": torch_call(F.bilinear, *layer),
        "jax": jax_call(lambda a, b, w, c: jnp.einsum("bm,kmn,bn->bk", a, w, b) + c, *layer),
    }
    if weight.itemsize > 2:  # NumPy has no BLAS for the others.
        peers |= {"numpy": by_x2, "numpy, batched": by_x1}
    if compiles:
        peers[COMPILED] = compiled_call(in_torch, *layer)
    return partial(nl.bilinear, *layer), peers


def bilinear_backward(dy: Any, *layer: Any) -> Job:
    gradient, *leaves = (torch.from_dlpack(nl.Tensor(array)) for array in (dy, *layer))
    y = F.bilinear(*(leaf.requires_grad_() for leaf in leaves))
    peers: dict[str, Call] = {
        "torch": lambda: torch.autograd.grad(y, leaves, gradient, retain_graph=True)[2]
    }
    return lambda: nl.bilinear.backward(dy, *layer).weight, peers


def matmul(a: Any, b: Any) -> Job:
    peers = {"torch": torch_call(torch.matmul, a, b), "jax": jax_call(jnp.matmul, a, b)}
    if a.itemsize > 2:
        peers["numpy"] = partial(np.matmul, a, b)
    left, right = nl.Tensor(a), nl.Tensor(b)
    return lambda: (left @ right).numpy(), peers
