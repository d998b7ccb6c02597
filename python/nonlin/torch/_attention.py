"""scaled_dot_product_attention, with PyTorch's rules, strides and random numbers."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from nonlin._array.shapes import broadcast_shape
from nonlin._interop.torch import private
from nonlin._ops.attention.attention_ops import Forward
from nonlin._ops.attention.problem import heads_of
from nonlin._ops.dispatch import apply
from nonlin._ops.op import given
from nonlin._ops.plans import keep_unplanned, planned
from nonlin.torch._fallback import mirrors
from nonlin.torch._functions import _floating

__all__ = ["scaled_dot_product_attention"]

_NAME = "scaled_dot_product_attention"


@mirrors(functional.scaled_dot_product_attention, lambda x: (x, x))
def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """softmax(scale * query @ key.mT + attn_mask) @ value. On a GPU it is PyTorch's own.

    With `is_causal`, query i sees the keys j <= i. Dropout draws the numbers that PyTorch's would.
    """
    keep_unplanned()  # The strides depend on settings of PyTorch's.
    if not _floating(_NAME, query, "query").is_cpu:
        options: dict[str, Any] = {"scale": scale, **({"enable_gqa": True} if enable_gqa else {})}
        return functional.scaled_dot_product_attention(
            query, key, value, attn_mask, dropout_p, is_causal, **options
        )
    _check(query, key, value, attn_mask, enable_gqa)
    is_fused = pytorch_fuses(query, key, value, attn_mask, dropout_p, enable_gqa)
    if is_causal and attn_mask is not None and not is_fused:
        raise ValueError(f"{_NAME}: is_causal is true, and there is an attn_mask; expected one")
    if not enable_gqa and heads_of(query.shape) == 1:
        if (heads := heads_of(key.shape)) != 1:
            query = query.expand(*query.shape[:-3], heads, -1, -1)
        elif heads_of(value.shape) != 1 and not dropout_p:
            query = query.expand(*query.shape[:-3], value.shape[-3], -1, -1)

    attend = functools.partial(_attend, query, key, value, attn_mask, scale, is_causal)
    y = _with_dropout(attend, query, key, dropout_p) if dropout_p else attend()
    if y.dtype is not query.dtype:  # The mask was wider.
        y = y.to(query.dtype)
    return y if is_fused else y.contiguous()


def _check(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, is_gqa: bool) -> None:
    """What PyTorch asks for beyond nl.attention."""
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        if _floating(_NAME, tensor, name).dtype is not query.dtype:
            raise TypeError(f"{_NAME}: {name} has dtype {tensor.dtype}; expected {query.dtype}")
        if tensor.is_nested or tensor.ndim < 2 + bool(is_gqa):
            raise ValueError(f"{_NAME}: {name} is not of (..., heads, tokens, features)")
        heads, own = heads_of(query.shape), heads_of(tensor.shape)
        if not (is_gqa or heads == own or heads == 1 or own == 1):
            raise ValueError(
                f"{_NAME}: query has {heads} heads and {name} has {own}; expected enable_gqa=True"
            )
    if mask is None:
        return
    # PyTorch's CausalBias holds no values, and stands for a mask only in PyTorch's function.
    if not isinstance(mask, Tensor) or type(mask).__name__ == "CausalBias":
        raise TypeError(f"{_NAME}: attn_mask is a {type(mask).__name__}; expected a plain tensor")
    if mask.ndim < 2:
        raise ValueError(f"{_NAME}: attn_mask has {mask.ndim} axes; expected 2 or more")
    if mask.dtype not in (torch.bool, torch.float32, query.dtype):
        raise TypeError(
            f"{_NAME}: attn_mask has dtype {mask.dtype}; expected bool, float32 or {query.dtype}"
        )


def pytorch_fuses(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout: float, is_gqa: bool
) -> bool:
    """Whether it takes its flash kernel on a CPU, whose result is laid out like q.

    Otherwise it builds the scores, and its result is contiguous.
    """
    return (
        not dropout
        and fits_flash(q, k, v, mask, is_gqa)
        and q.stride(3) == k.stride(3) == v.stride(3) == 1
        and not (mask is not None and mask.requires_grad)
        and torch.backends.cuda.flash_sdp_enabled()  # It is the CPU's setting too.
    )


def fits_flash(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, is_gqa: bool) -> bool:
    """Whether that kernel takes these shapes."""
    return (
        q.ndim == k.ndim == v.ndim == 4
        and q.shape[0] == k.shape[0] == v.shape[0]
        and k.shape[1] == v.shape[1]
        and (is_gqa or q.shape[1] == k.shape[1])
        and k.shape[2] > 0
        and q.shape[3] == v.shape[3]
        and (mask is None or mask.ndim in (2, 4))
    )


def _with_dropout(attend: Callable[..., Tensor], q: Tensor, k: Tensor, dropout: float) -> Tensor:
    if not 0 < dropout <= 1:
        raise ValueError(f"{_NAME}: dropout_p is {dropout}; expected 0 to 1")
    if private.is_under_torch_func():
        raise NotImplementedError(f"{_NAME}: only PyTorch can draw numbers under torch.func")
    if dropout == 1:  # PyTorch draws none.
        return attend(dropout, q.new_zeros((), dtype=torch.bool))
    # The numbers do not depend on the type. Shapes that do not fit are refused further on.
    shape = (*broadcast_shape(q.shape[:-3], k.shape[:-3]), *q.shape[-3:-1], k.shape[-2])
    state = torch.default_generator.get_state()
    try:
        return attend(dropout, q.new_empty(shape, dtype=torch.bool).bernoulli_(1 - dropout))
    except Exception:  # PyTorch's own call may follow, which draws them again.
        torch.default_generator.set_state(state)
        raise


@planned
def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    scale: float | None,
    causal: bool,
    dropout: float = 0.0,
    keep: Tensor | None = None,
) -> Tensor:
    kind = "where" if mask is not None and mask.dtype is torch.bool else "bias"
    op = Forward(_NAME, scale, causal, None, dropout, aligns_first=True)
    return apply(op, {"q": q, "k": k, "v": v, **given(**{kind: mask}, keep=keep)})
