"""An activation of a plain CPU tensor, straight to the activation's own shortcut in C++."""

import copy
from typing import Any

import torch

from nonlin._array.snapshots import may_change
from nonlin._array.types import Array
from nonlin._core import array_at, limit_threads
from nonlin._interop.torch import modes, preferred
from nonlin._interop.torch.memory import array_of, flat_array_of, new_like
from nonlin._ops.activations.activation import Activation

_TYPES = (torch.float32, torch.float64)


def activate(activation: Activation, x: torch.Tensor, params: dict[str, float]) -> torch.Tensor:
    """The same as `activation(x, **params)`, for one that saves x or y."""
    if not _is_plain(x):
        return activation(x, **params)
    if x.requires_grad and torch.is_grad_enabled():
        return NonlinActivation.apply(x, activation, params)
    return _forward(x, activation, params)


def _is_plain(x: torch.Tensor) -> bool:
    return (
        type(x) in modes.PLAIN_TYPES
        and x.dtype in _TYPES
        and x.is_cpu
        and x.layout is torch.strided
        and x.ndim > 0
        and not (x.is_nested or modes.is_traced() or modes.may_be_transformed())
    )


def _is_like(saved: torch.Tensor, dy: torch.Tensor) -> bool:
    return (
        type(saved) in modes.PLAIN_TYPES
        and saved.dtype is dy.dtype
        and saved.is_cpu
        and saved.shape == dy.shape
    )


def _forward(x: torch.Tensor, activation: Activation, params: dict[str, float]) -> torch.Tensor:
    if (flat := flat_array_of(x)) is not None:
        y = torch.empty_like(x)
        activation(flat, out=_flat_like(y, flat), **params)
        return y
    array = array_of(activation.__name__, "input", x)
    y, out = new_like(x, array)
    limit = limit_threads(torch.get_num_threads())
    try:
        activation(array, out=out, **params)
    finally:
        limit_threads(limit)
    return y


def _backward(
    dy: torch.Tensor, name: str, saved: torch.Tensor, activation: Activation, params: dict[str, Any]
) -> torch.Tensor:
    if (flat_dy := flat_array_of(dy)) is not None and (flat := flat_array_of(saved)) is not None:
        dx = torch.empty_like(saved)
        activation.backward(flat_dy, out=_flat_like(dx, flat), **{name: flat}, **params)
        return dx
    function = activation.__name__
    point = array_of(function, name, saved)
    dx, out = new_like(saved, point)
    limit = limit_threads(torch.get_num_threads())
    try:
        activation.backward(array_of(function, "dy", dy), out=out, **{name: point}, **params)
    finally:
        limit_threads(limit)
    return dx


def _flat_like(new: torch.Tensor, flat: Array) -> Array:
    return array_at(new, new.data_ptr(), flat.shape, flat.strides, flat.dtype, True)


class NonlinActivation(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(
        ctx: Any, x: torch.Tensor, activation: Activation, params: dict[str, float]
    ) -> torch.Tensor:
        y = _forward(x, activation, params)
        ctx.call = activation, copy.deepcopy(params) if may_change(params.values()) else params
        if activation._declaration.saturates:
            ctx.watch = preferred.Watch(x)
            ctx.save_for_backward(y, preferred.to_save(x))
        else:
            ctx.save_for_backward(y if activation.saves == "y" else x)
        return y

    @staticmethod
    def backward(ctx: Any, dy: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        (activation, params), (saved, *x) = ctx.call, ctx.saved_tensors
        name = activation.saves
        if x and ctx.watch.is_intact(
            x[0], lambda: preferred.are_equal(_forward(x[0], activation, params), saved)
        ):
            name, saved = "x", preferred.to_use(x[0])
        # Hooks may have put any tensor in the place of the saved one.
        if torch.is_grad_enabled() or not _is_plain(dy) or not _is_like(saved, dy):
            return activation.backward(dy, **{name: saved}, **params), None, None
        return _backward(dy, name, saved, activation, params), None, None
