"""An activation of a plain tensor, straight to its plan, or on the CPU to its shortcut in C++."""

import copy
from collections.abc import Callable
from typing import Any

import torch

from nonlin._array.snapshots import may_change
from nonlin._core import Pass, backend_choice, flush_choice, limit_threads
from nonlin._device.device import HOST
from nonlin._interop.torch import memory, modes, preferred, private
from nonlin._interop.torch.memory import array_of, new_like
from nonlin._ops.activations.activation import Activation
from nonlin._ops.activations.ops import Backward, Forward
from nonlin._ops.dispatch import apply
from nonlin._ops.op import OUT, Flush
from nonlin._ops.plans import observed, planned

Params = dict[str, float]
_TYPES = (torch.float32, torch.float64)


def activate(
    activation: Activation, x: torch.Tensor, params: Params, flush: Flush, inplace: bool
) -> torch.Tensor:
    """For one that saves x or y. `flush` holds unless flush_subnormals() says otherwise."""
    if inplace or not _is_plain(x):
        op = Forward(activation.__name__, activation._declaration, params, flush=flush)
        return apply(op, {"x": x}, x if inplace else None)
    if (enabled := flush_choice.get()) is not None:
        flush = "all" if enabled else ""
    if x.requires_grad and torch.is_grad_enabled():
        return NonlinActivation.apply(x, (activation, params, flush))
    return _forward(x, activation, params, flush)


def _is_plain(x: torch.Tensor) -> bool:
    return (
        type(x) in modes.PLAIN_TYPES
        and (x.dtype in _TYPES if x.is_cpu else backend_choice.get() is None and x.is_cuda)
        and x.layout is torch.strided
        and x.ndim > 0
        and not (x.is_nested or modes.is_watched() or private.is_wrapper(x))
    )


def _is_like(saved: torch.Tensor, dy: torch.Tensor) -> bool:
    return (
        type(saved) in modes.PLAIN_TYPES
        and saved.dtype is dy.dtype
        and saved.is_cpu
        and saved.shape == dy.shape
    )


@planned
def _forward(x: torch.Tensor, activation: Activation, params: Params, flush: Flush) -> torch.Tensor:
    if observed.get() is not None or not x.is_cpu:  # A plan is made from an op.
        memory.check_tensor(activation.__name__, "x", x)
        op = Forward(activation.__name__, activation._declaration, params, flush=flush)
        return memory.run(op, {"x": x}, {})[OUT]
    array = array_of(activation.__name__, "input", x)
    y, out = new_like(x, array)
    _run(activation, flush == "all", array, out=out, **params)
    return y


@planned
def _backward(
    dy: torch.Tensor,
    name: str,
    saved: torch.Tensor,
    activation: Activation,
    params: Params,
    flushes: bool,
) -> torch.Tensor:
    # Hooks may have put any tensor in the place of the saved one.
    is_direct = not torch.is_grad_enabled() and dy.is_cpu and _is_plain(dy) and _is_like(saved, dy)
    if not is_direct or observed.get() is not None:
        op = Backward(f"{activation.__name__}.backward", activation._declaration, params)
        return _run(apply, flushes, op, {"dy": dy, name: saved})
    point = array_of(activation.__name__, name, saved)
    dx, out = new_like(saved, point)
    gradient = array_of(activation.__name__, "dy", dy)
    _run(activation.backward, flushes, gradient, out=out, **{name: point}, **params)
    return dx


@planned
def _checked_backward(
    dy: torch.Tensor,
    y: torch.Tensor,
    x: torch.Tensor,
    activation: Activation,
    params: Params,
    flushes: bool,
) -> torch.Tensor:
    function, declaration = f"{activation.__name__}.backward", activation._declaration
    is_direct = dy.is_cpu and _is_plain(dy) and _is_like(y, dy) and _is_like(x, dy)
    if not is_direct or observed.get() is not None:
        op = Backward(function, declaration, params)
        return _run(apply, flushes, op, {"dy": dy, "y": y, "x": x})
    arrays = array_of(function, "y", y), array_of(function, "dy", dy), array_of(function, "x", x)
    dx, out = new_like(y, arrays[0])
    kernel = declaration.recipe(function, out.dtype, params).kernel(Pass.first_checked)
    link = kernel.flushing(out) if flushes else kernel, arrays
    _run(HOST.backend(function).elementwise, flushes, [link], [out])
    return dx


def _run(function: Callable[..., Any], flushes: bool, /, *args: Any, **kwargs: Any) -> Any:
    limit, token = limit_threads(torch.get_num_threads()), flush_choice.set(flushes)
    try:
        return function(*args, **kwargs)
    finally:
        flush_choice.reset(token)
        limit_threads(limit)


class NonlinActivation(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, call: tuple[Activation, Params, Flush]) -> torch.Tensor:
        activation, params, _ = call
        y = _forward(x, *call)
        ctx.call = copy.deepcopy(call) if params and may_change(params.values()) else call
        declaration = activation._declaration
        if declaration.saturates:
            ctx.watch = preferred.Watch(x)
            ctx.save_for_backward(y, preferred.to_save(x))
        else:
            ctx.save_for_backward(y if declaration.saves == "y" else x)
        return y

    @staticmethod
    def backward(ctx: Any, dy: torch.Tensor) -> tuple[torch.Tensor, None]:
        (activation, params, flush), (saved, *x) = ctx.call, ctx.saved_tensors
        name = activation._declaration.saves
        if x and torch.is_grad_enabled():
            op = Forward(activation.__name__, activation._declaration, params, flush=flush)
            used = preferred.to_use(op, {OUT: saved, "x": x[0]}, {"x": ctx.watch})
            name, saved = ("x", used["x"]) if "x" in used else (name, saved)
        elif x and not ctx.watch.has_seen_write(x[0]):
            return _checked_backward(dy, saved, x[0], activation, params, bool(flush)), None
        return _backward(dy, name, saved, activation, params, bool(flush)), None
