"""Each peer's best form of attention. The options are those of nonlin's."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from openvino_peer import openvino_attention
from peers import jax_call, onnx_graph_calls
from timing import Call
from torch.nn import functional as F

DROPOUT = 0.1


def torch_attention(q: Any, k: Any, v: Any, **options: Any) -> Any:
    if cap := options.get("softcap"):
        z = torch.tanh((q * (q.shape[-1] ** -0.5 / cap)) @ k.mT).mul(cap)
        return z.softmax(-1) @ v
    if "dropout" in options:
        torch.manual_seed(0)
    mask, dropout = options.get("where", options.get("bias")), options.get("dropout", 0.0)
    return F.scaled_dot_product_attention(q, k, v, mask, dropout, options.get("causal", False))


def _jax_attention(options: dict[str, Any], q: Any, k: Any, v: Any, mask: Any = None) -> Any:
    """The formula of jax.nn.dot_product_attention, without its transposes."""
    z = (q * q.shape[-1] ** -0.5) @ k.swapaxes(-1, -2)
    if cap := options.get("softcap"):
        z = cap * jnp.tanh(z / cap)
    if "causal" in options:
        z = jnp.where(jnp.tri(z.shape[-1], dtype=bool), z, -1e30)
    if mask is not None:
        z = jnp.where(mask, z, -1e30) if "where" in options else z + mask
    p = jax.nn.softmax(z)
    if "dropout" in options:
        p *= jax.random.bernoulli(jax.random.key(q.size), 1 - DROPOUT, p.shape) / (1 - DROPOUT)
    return p @ v


def _masks(options: dict[str, Any]) -> list[Any]:
    return [options[name] for name in ("where", "bias") if name in options]


def jax_step(arrays: list[Any], options: dict[str, Any], dy: Any) -> Call:
    def step(dy: Any, *given: Any) -> Any:
        varied, fixed = (given[:3], given[3:]) if "where" in options else (given, ())
        y, backward = jax.vjp(lambda *a: _jax_attention(options, *a, *fixed), *varied)
        return (*backward(dy), y)

    call = jax_call(step, dy, *arrays, *_masks(options))
    return lambda: call()[0]


def forward_peers(arrays: list[Any], options: dict[str, Any], threads: int) -> dict[str, Call]:
    """All but PyTorch. The two runtimes have no dropout."""
    masks = _masks(options)
    calls = {"jax": jax_call(lambda *a: _jax_attention(options, *a), *arrays, *masks)}
    if "dropout" in options:
        return calls
    (q, k, v), is_causal = arrays, "causal" in options
    batch, heads, tokens, features = q.shape
    inputs = {"q": q, "k": k, "v": v}
    if masks:
        inputs["mask"] = np.broadcast_to(masks[0], (*masks[0].shape[:2], tokens, tokens)).copy()
    attributes = f"is_causal={int(is_causal)}, softcap={float(options.get('softcap', 0))}"
    body = f"y = Attention<{attributes}>({', '.join(inputs)})"
    calls |= onnx_graph_calls(body, threads, {}, opset=23, **inputs)
    if "softcap" in options:
        return calls

    calls["openvino"] = openvino_attention([q, k, v, *masks], is_causal, threads)
    # ONNX Runtime's own operator has a fused kernel, and takes and gives the heads side by side.
    inputs = {"q": q.swapaxes(1, 2).reshape(batch, tokens, -1).copy(), "k": k, "v": v}
    rest = {"where": ', "", mask', "bias": ', "", "", mask'}.get(next(iter(options), ""), "")
    if masks:
        inputs["mask"] = masks[0] if "bias" in options else masks[0][:, 0, 0].astype(np.int32)
    attributes = f"num_heads={heads}, unidirectional={int(is_causal)}"
    body = f"y = com.microsoft.MultiHeadAttention<{attributes}>(q, k, v{rest})"
    own = onnx_graph_calls(body, threads, {}, **inputs)["ort"]
    calls["ort, own"] = lambda: own().reshape(batch, tokens, heads, features).swapaxes(1, 2)
    return calls
