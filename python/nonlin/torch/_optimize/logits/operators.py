"""The operators that need not compute the logits, and what each makes of their form."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from nonlin._interop.torch import modes
from nonlin.torch._optimize.logits.product import Form

aten = torch.ops.aten
_VIEWS = {
    aten.alias.default, aten.detach.default, aten.permute.default, aten.select.int,
    aten.slice.Tensor, aten.squeeze.default, aten.squeeze.dim, aten.transpose.int,
    aten.unsqueeze.default,
}  # fmt: skip
_RESHAPES = aten.view.default, aten._unsafe_view.default


def layout_of(shape: Any, dtype: torch.dtype) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


def form_after(
    operator: Any, form: Form, like: Tensor, args: Any, kwargs: Any
) -> tuple[Form, Tensor] | None:
    """Also a tensor with the result's type and layout. `like` has the argument's."""
    classes, is_last = like.shape[form.axis], form.axis == like.ndim - 1
    if operator in _VIEWS:
        rows = operator(form.rows, *args, **kwargs)
        axes = [a for a in range(rows.ndim) if (rows.shape[a], rows.stride(a)) == (classes, 0)]
        return (
            (replace(form, rows=rows, axis=axes[0]), operator(like, *args, **kwargs))
            if axes
            else None
        )
    if operator in _RESHAPES or operator is aten.index.Tensor:
        if operator in _RESHAPES:
            like = like.view(args[0])
            if not is_last or like.shape[-1:] != (classes,):
                return None
            index = form.index.reshape(like.shape[:-1])
        else:
            if not is_last or any(i is None for i in args[0]):
                return None
            if (
                sum(i.ndim if i.dtype in (torch.bool, torch.uint8) else 1 for i in args[0])
                >= like.ndim
            ):
                return None
            index = form.index[tuple(i.cpu() for i in args[0])]
            like = layout_of((*index.shape, classes), like.dtype)
        return replace(form, rows=index[..., None].expand(like.shape), axis=index.ndim), like

    dtype = kwargs.get("dtype") or like.dtype
    layout = kwargs.get("memory_format") or torch.preserve_format
    if not dtype.is_floating_point or dtype.itemsize < 2 or kwargs.get("pin_memory"):
        return None
    if operator in (aten._to_copy.default, aten.clone.default):
        is_plain = kwargs.get("layout") in (None, torch.strided)
        return (
            (form, torch.empty_like(like, dtype=dtype, memory_format=layout)) if is_plain else None
        )
    if form.is_log_softmax or kwargs:
        return None
    if operator in (aten.mul.Tensor, aten.div.Tensor):
        if not (isinstance(args[0], (int, float)) and 0 < args[0] < math.inf):
            return None
        form = form.times(args[0] if operator is aten.mul.Tensor else 1 / args[0])
    elif operator is aten.tanh.default and form.cap is None:
        form = replace(form, cap=1.0)
    elif operator is aten.add.Tensor and is_last and form.cap is None:
        (bias,) = args
        if type(bias) not in modes.PLAIN_TYPES or not bias.is_floating_point():
            return None
        if bias.shape[-1:] != (classes,) or bias.numel() != classes or bias.ndim > like.ndim:
            return None
        dtype = torch.promote_types(dtype, bias.dtype)
        form = replace(form, biases=(*form.biases, (bias, 1 / form.scale)))
    elif operator is aten._log_softmax.default and args[0] % like.ndim == form.axis:
        return replace(form, is_log_softmax=True), layout_of(
            like.shape, torch.float32 if args[1] else dtype
        )
    else:
        return None
    return form, torch.empty_like(like, dtype=dtype)
