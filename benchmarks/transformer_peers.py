"""The gated units, norms, masked softmax, logsumexp and binary loss: our calls and the peers'.

A call with several results computes them all, and returns the first to be checked.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import nonlin as nl
import numpy as np
import torch
from jax import lax, nn
from peers import COMPILED, Function, compiled_call, jax_call, onnx_graph_calls, torch_call
from scipy import special
from timing import Call
from torch.nn import functional as F

aten = torch.ops.aten


class Case(NamedTuple):
    direction: str
    ours: Call
    peers: dict[str, Call]
    #: A call that moves as much memory, and computes next to nothing.
    traffic: Call


def _first(call: Call) -> Call:
    return lambda: call()[0]


def _peers(in_torch: Function, in_jax: Function, *arrays: Any) -> dict[str, Call]:
    """In bfloat16, only eager PyTorch takes part."""
    calls = {"torch": torch_call(in_torch, *arrays)}
    if arrays[0].itemsize > 2:
        calls |= {
            "jax": jax_call(in_jax, *arrays),
            COMPILED: compiled_call(lambda *a: in_torch(*a), *arrays),
        }
    return calls


def _onnx(body: str, threads: int, constants: dict[str, Any], **inputs: Any) -> dict[str, Call]:
    is_wide = next(iter(inputs.values())).itemsize > 2
    return onnx_graph_calls(body, threads, constants, **inputs) if is_wide else {}


def _backward_peers(in_torch: Function, in_jax: Function, dy: Any, *arrays: Any) -> dict[str, Call]:
    """Autograd keeps what it wants from the forward. The compilers get only the arguments."""
    calls = _peers(
        lambda dy, *arrays: torch.func.vjp(in_torch, *arrays)[1](dy),
        lambda dy, *arrays: jax.vjp(in_jax, *arrays)[1](dy),
        dy,
        *arrays,
    )
    gradient, *leaves = (torch.from_dlpack(nl.Tensor(array)) for array in (dy, *arrays))
    y = in_torch(*(leaf.requires_grad_() for leaf in leaves))
    calls["torch"] = lambda: torch.autograd.grad(y, leaves, gradient, retain_graph=True)
    return {name: _first(call) for name, call in calls.items()}


def gated(name: str, gate: Any, value: Any, dy: Any, threads: int) -> Iterator[Case]:
    is_swish = name == "swish"

    def in_torch(gate: Any, value: Any) -> Any:
        return (F.silu if is_swish else F.gelu)(gate) * value

    def in_jax(gate: Any, value: Any) -> Any:
        return (nn.silu(gate) if is_swish else nn.gelu(gate, approximate=False)) * value

    body = "s = Sigmoid(g) f = Mul(g, s)" if is_swish else "f = Gelu(g)"
    peers = _peers(in_torch, in_jax, gate, value) | _onnx(
        f"{body} y = Mul(f, v)", threads, {}, g=gate, v=value
    )
    yield Case(
        "forward",
        partial(nl.gated, gate, value, name),
        peers,
        partial(nl.relu.backward, value, x=gate),
    )
    ours = _first(partial(nl.gated.backward, dy, gate, value, name))
    peers = _backward_peers(in_torch, in_jax, dy, gate, value)
    yield Case("backward", ours, peers, partial(nl.prelu.backward, dy, gate, value))


def rms_norm(x: Any, dy: Any, weight: Any, threads: int) -> Iterator[Case]:
    def in_torch(x: Any, weight: Any) -> Any:
        return F.rms_norm(x, weight.shape, weight, 1e-6)

    def in_jax(x: Any, weight: Any) -> Any:
        return x * lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6) * weight

    constants = {
        "w": weight,
        "eps": np.array(1e-6, "f4"),
        "two": np.array(2, "f4"),
        "axes": np.array([-1]),
        "one": np.array(1, "f4"),
    }
    # OpenVINO fuses this pattern.
    spelled = (
        "q = Pow(x, two) m = ReduceMean(q, axes) s = Add(m, eps) r = Sqrt(s) i = Div(one, r) "
        "z = Mul(x, i) y = Mul(z, w)"
    )
    fused = "y = SimplifiedLayerNormalization <epsilon = 1e-6> (x, w)"
    peers = _peers(in_torch, in_jax, x, weight)
    peers |= _onnx(spelled, threads, constants, x=x) | _onnx(fused, threads, {"w": weight}, x=x)
    yield Case("forward", partial(nl.rms_norm, x, weight), peers, partial(nl.relu, x))
    ours = _first(partial(nl.rms_norm.backward, dy, x, weight))
    peers = _backward_peers(in_torch, in_jax, dy, x, weight)
    yield Case("backward", ours, peers, partial(nl.relu.backward, dy, x=x))


def layer_norm(x: Any, dy: Any, weight: Any, threads: int) -> Iterator[Case]:
    def in_torch(x: Any, weight: Any, bias: Any) -> Any:
        return F.layer_norm(x, weight.shape, weight, bias)

    def in_jax(x: Any, weight: Any, bias: Any) -> Any:
        return nn.standardize(x) * weight + bias

    layer = x, weight, weight[::-1].copy()
    peers = _peers(in_torch, in_jax, *layer)
    peers |= _onnx("y = LayerNormalization(x, w, b)", threads, {"w": weight, "b": layer[2]}, x=x)
    yield Case("forward", partial(nl.layer_norm, *layer), peers, partial(nl.relu, x))

    peers = _backward_peers(in_torch, in_jax, dy, *layer)
    _, mean, inverse = torch_call(
        lambda x, w, b: aten.native_layer_norm(x, w.shape, w, b, 1e-5), *layer
    )()
    kernel = aten.native_layer_norm_backward.default
    peers["torch"] = torch_call(
        lambda dy, x, w, b: kernel(dy, x, w.shape, mean, inverse, w, b, [True] * 3)[0], dy, *layer
    )
    ours = _first(partial(nl.layer_norm.backward, dy, *layer))
    yield Case("backward", ours, peers, partial(nl.relu.backward, dy, x=x))


def masked_softmax(x: Any, dy: Any, kept: Any, threads: int) -> Iterator[Case]:
    scale = 0.125
    peers = _peers(
        lambda x, kept: torch.where(kept, x * scale, -torch.inf).softmax(-1),
        lambda x, kept: nn.softmax(x * scale, where=kept),
        x,
        kept,
    )
    # The runtimes are faster with a mask that is added.
    added = np.where(kept, 0, -np.inf).astype(np.float32)
    body = "s = Mul(x, scale) t = Add(s, mask) y = Softmax(t)"
    peers |= _onnx(body, threads, {"scale": np.array(scale, "f4")}, x=x, mask=added)
    yield Case(
        "forward", partial(nl.softmax, x, scale=scale, where=kept), peers, partial(nl.relu, x)
    )

    y = nl.softmax(x, scale=scale, where=kept)
    peers = _peers(
        lambda dy, y, kept: (
            torch.where(kept, aten._softmax_backward_data(dy, y, -1, y.dtype), 0) * scale
        ),
        lambda dy, y, kept: jnp.where(kept, y * (dy - (dy * y).sum(-1, keepdims=True)), 0) * scale,
        dy,
        y,
        kept,
    )
    ours = partial(nl.softmax.backward, dy, y=y, scale=scale, where=kept)
    yield Case("backward", ours, peers, partial(nl.relu.backward, dy, x=y))


def logsumexp(x: Any, threads: int) -> Iterator[Case]:
    in_torch, in_jax = partial(torch.logsumexp, dim=-1), partial(nn.logsumexp, axis=-1)
    peers = _peers(in_torch, in_jax, x)
    peers |= _onnx(
        "y = ReduceLogSumExp <keepdims = 0> (x, axes)", threads, {"axes": np.array([-1])}, x=x
    )
    if x.itemsize > 2:
        peers["scipy"] = partial(special.logsumexp, x, -1)
    yield Case("forward", partial(nl.logsumexp, x, -1), peers, nl.Tensor(x).sum)
    ds = x[:, 0].copy()
    peers = _backward_peers(in_torch, in_jax, ds, x)
    yield Case("backward", partial(nl.logsumexp.backward, ds, x, -1), peers, partial(nl.relu, x))


def sigmoid_cross_entropy(x: Any, target: Any) -> Iterator[Case]:
    def in_jax(x: Any, target: Any) -> Any:
        return (nn.softplus(x) - x * target).mean()

    def eagerly(x: Any, target: Any) -> Any:
        leaf = x.requires_grad_()
        return torch.autograd.grad(F.binary_cross_entropy_with_logits(leaf, target), leaf)

    both = torch.func.grad_and_value(F.binary_cross_entropy_with_logits)
    calls = _peers(both, lambda *a: jax.value_and_grad(in_jax)(*a)[::-1], x, target)
    peers = {n: _first(c) for n, c in (calls | {"torch": torch_call(eagerly, x, target)}).items()}
    ours = partial(nl.sigmoid_cross_entropy.value_and_grad, x, target)
    yield Case(
        "with its gradient", lambda: ours()[1], peers, partial(nl.relu.backward, target, x=x)
    )
