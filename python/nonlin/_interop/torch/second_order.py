"""The gradients of results that are themselves gradients, where the op does not describe them.

Each layer's backward is written out here in PyTorch's operators, and autograd differentiates that.
"""

import functools
from collections.abc import Callable, Collection
from typing import Any, NoReturn

import torch

from nonlin._interop.torch.memory import as_tensor
from nonlin._interop.torch.results import result_type
from nonlin._ops import bilinear, cross_entropy_ops, lrn, softmax
from nonlin._ops.activations import ops as activation_ops
from nonlin._ops.dispatch import apply, call
from nonlin._ops.op import OUT, Op, Values


def saves(op: Op, values: Collection[str], need: Collection[str]) -> Collection[str]:
    if isinstance(op, cross_entropy_ops.Loss):  # The forward refuses weights that need a gradient.
        by_forward = cross_entropy_ops.Forward(**vars(op)).saves(values, need)
        return values if type(op) in _FORMULAS else by_forward
    if isinstance(op, softmax.Backward) and op.variant == "passthrough":
        return ()
    if type(op) in _FORMULAS or type(op) is activation_ops.DoubleBackward:
        return values
    return op.saves(values, need)


def gradients(op: Op, incoming: Values, saved: Values, need: Collection[str]) -> Values:
    """`incoming` has a gradient for some of the op's results, by name."""
    if type(op) is activation_ops.DoubleBackward:
        return _of_double_backward(op, incoming, saved, need)
    if isinstance(op, softmax.Backward) and op.variant == "passthrough":
        return {"dy": incoming[OUT]} if "dy" in need else {}
    if type(op) is cross_entropy_ops.ValueAndGrad:
        first = op.gradients(incoming[OUT], saved, need) if OUT in incoming else {}
        if "dlogits" not in incoming:
            return first
        second = _of_formula(op, {OUT: incoming["dlogits"]}, saved, need)
        return {name: second[name] + first.get(name, 0) for name in need}
    if type(op) in _FORMULAS:
        return _of_formula(op, incoming, saved, need)
    return op.gradients(incoming[OUT], saved, need)


def fenced(op: Op, values: Values) -> Values:
    """The values of a call, with an error on any path that would take a third derivative.

    Refusing the whole call would also refuse hvp(), which differentiates it for ddx alone.
    """
    if type(op) is not activation_ops.DoubleBackward:
        return values
    return {
        name: _ThirdOrder.apply(op.function, value)
        if name in ("x", "y") and getattr(value, "requires_grad", False)
        else value
        for name, value in values.items()
    }


class _ThirdOrder(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, function: str, point: torch.Tensor) -> torch.Tensor:
        ctx.function = function
        return point

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> NoReturn:
        raise NotImplementedError(
            f"{ctx.function}: a third derivative was asked for; expected at most the second"
        )


def _of_double_backward(
    op: activation_ops.DoubleBackward, incoming: Values, saved: Values, need: Collection[str]
) -> Values:
    point = {name: saved[name] for name in ("x", "y") if name in saved}
    found = {}
    if "d2" in incoming:
        for name, other in (("ddx", "dy"), ("dy", "ddx")):
            if name in need:
                values = {"ddx": incoming["d2"], "dy": saved[other], **point}
                found[name] = call(op, values, {})["d2"]
    if "ddy" in incoming and "ddx" in need:
        backward = activation_ops.Backward(**vars(op))
        found["ddx"] = apply(backward, {"dy": incoming["ddy"], **point}) + found.get("ddx", 0)
    return found


def _of_formula(op: Op, incoming: Values, saved: Values, need: Collection[str]) -> Values:
    keeps_graph, like = torch.is_grad_enabled(), next(iter(incoming.values()))
    dtype = torch.promote_types(result_type(like), torch.float32)
    with torch.enable_grad(), torch.autocast(like.device.type, enabled=False):
        # Views make the derivatives partial, where one argument is another or depends on it.
        tensors = {}
        for name, value in saved.items():
            tensor = as_tensor(op.function, name, value).to(like.device)
            is_labels = name == "target" and tensor.ndim < like.ndim
            tensors[name] = tensor.long() if is_labels else tensor.to(dtype).view_as(tensor)
        results = _FORMULAS[type(op)](op, **tensors)
        names = [name for name in incoming if results[name].requires_grad]
        if not names:
            return {}
        found = torch.autograd.grad(
            [results[name] for name in names],
            [tensors[name] for name in need],
            [incoming[name] for name in names],
            create_graph=keeps_graph,
            allow_unused=True,
        )
    return dict(zip(need, found, strict=True))


def _softmax_backward(op: softmax.Backward, dy: torch.Tensor, y: torch.Tensor) -> Values:
    axes = op.axes(y.ndim)

    def row_sum(x: torch.Tensor) -> torch.Tensor:
        return x.sum(axes, keepdim=True) if axes else x  # To PyTorch, no axes means all.

    p, dy = y.exp() if op.variant == "log" else y, dy.expand_as(y)
    if op.safe:
        dy = torch.where(row_sum(p) == 0, 0, dy)
    return {OUT: dy - p * row_sum(dy) if op.variant == "log" else p * (dy - row_sum(dy * p))}


def _cross_entropy_backward(
    op: cross_entropy_ops.Loss,
    logits: torch.Tensor,
    target: torch.Tensor,
    weight: torch.Tensor | None = None,
    dloss: torch.Tensor | None = None,
) -> Values:
    logits = logits.movedim(op.axis, -1)
    classes, smoothing = logits.shape[-1], float(op.label_smoothing)
    weight = logits.new_ones(classes) if weight is None else weight
    if target.ndim == logits.ndim:
        p = target.movedim(op.axis, -1)
        kept, divisor = p.new_ones((), dtype=torch.bool), logits.shape[:-1].numel()
    else:
        labels = target.unsqueeze(-1)
        kept = labels != op.ignore_index
        p = ((labels == torch.arange(classes, device=labels.device)) & kept).to(logits.dtype)
        divisor = (p * weight).sum()
    scale = logits.new_ones(()) if dloss is None else dloss.unsqueeze(-1)
    if op.reduction == "mean":
        scale = scale / torch.where(kept.any(), divisor, 1)
    q = weight * ((1 - smoothing) * p + smoothing / max(classes, 1))
    dlogits = torch.where(kept, logits, 0).softmax(-1) * q.sum(-1, keepdim=True) - q
    return {OUT: (torch.where(kept, scale, 0) * dlogits).movedim(-1, op.axis)}


def _lrn_backward(op: lrn.Backward, dy: torch.Tensor, x: torch.Tensor) -> Values:
    axes, (before, after) = op.window_axes(x.shape), op.reach()
    alpha, beta = float(op.alpha) / (before + 1 + after) ** len(axes), float(op.beta)
    base = float(op.k) + alpha * _window_sums(x * x, axes, before, after)
    scaled = dy * base**-beta
    through_base = _window_sums(scaled * x / base, axes, after, before)
    return {OUT: scaled - 2 * alpha * beta * x * through_base}


def _window_sums(x: torch.Tensor, axes: list[int], before: int, after: int) -> torch.Tensor:
    for axis in axes if x.numel() else ():
        reach = [min(places, x.shape[axis] - 1) for places in (before, after)]
        padded = torch.nn.functional.pad(x.movedim(axis, -1), reach)
        x = padded.unfold(-1, sum(reach) + 1, 1).sum(-1).movedim(-1, axis)
    return x


def _bilinear_backward(op: bilinear.Backward, **tensors: torch.Tensor) -> Values:
    x1, x2, weight = tensors["x1"], tensors["x2"], tensors["weight"]
    batch, count = x1.shape[:-1], x1.shape[:-1].numel()
    a, b = x1.reshape(count, x1.shape[-1]), x2.reshape(count, x2.shape[-1])
    dz = tensors["dy"].expand(*batch, len(weight)).reshape(count, len(weight))
    by_b = functools.cache(lambda: torch.einsum("kmn,bn->bkm", weight, b))
    if op.activation and "y" in tensors:
        dz = op.activation.backward(dz, y=tensors["y"].reshape(dz.shape))
    elif op.activation:
        z = torch.einsum("bkm,bm->bk", by_b(), a) + tensors.get("bias", 0)
        dz = op.activation.backward(dz, x=z)
    by_a = torch.einsum("bk,bm->bkm", dz, a)
    formulas = {
        "x1": lambda: torch.einsum("bk,bkm->bm", dz, by_b()).reshape(x1.shape),
        "x2": lambda: torch.einsum("bkm,kmn->bn", by_a, weight).reshape(x2.shape),
        "weight": lambda: torch.einsum("bkm,bn->kmn", by_a, b),
        "bias": lambda: dz.sum(0),
    }
    return {name: formulas[name]() for name in op.need}


_FORMULAS: dict[type[Op], Callable[..., Values]] = {
    softmax.Backward: _softmax_backward,
    cross_entropy_ops.Backward: _cross_entropy_backward,
    cross_entropy_ops.ValueAndGrad: _cross_entropy_backward,
    lrn.Backward: _lrn_backward,
    bilinear.Backward: _bilinear_backward,
}
