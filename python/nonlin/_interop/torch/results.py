"""The names, shapes, types and layouts of an op's results, for sizes that may be symbolic."""

import functools

import torch

from nonlin._array.axes import checked_axis
from nonlin._ops import bilinear, cross_entropy_ops
from nonlin._ops.activations import ops as activation_ops
from nonlin._ops.op import OUT, Op, Values


def result_names(op: Op) -> tuple[str, ...]:
    kind = type(op)
    if kind is activation_ops.DoubleBackward:
        return ("ddy", "d2")
    if kind is cross_entropy_ops.ValueAndGrad:
        return (OUT, "dlogits")
    return tuple(op.need) if isinstance(op, bilinear.Backward) else (OUT,)


def result_type(*tensors: torch.Tensor) -> torch.dtype:
    types = (tensor.dtype if tensor.is_floating_point() else torch.float64 for tensor in tensors)
    return functools.reduce(torch.promote_types, types)


def empty_results(op: Op, tensors: Values, device: torch.device) -> list[torch.Tensor]:
    """In the order of `result_names`. It is left to the real call to check the arguments."""
    is_loss = isinstance(op, cross_entropy_ops.Loss)
    dtype = result_type(tensors["logits"]) if is_loss else result_type(*tensors.values())
    models = (_model(op, name, tensors) for name in result_names(op))
    return [
        torch.empty_like(model, dtype=dtype, device=device)
        if isinstance(model, torch.Tensor)
        else torch.empty(model, dtype=dtype, device=device)
        for model in models
    ]


def _model(op: Op, name: str, tensors: Values) -> torch.Tensor | tuple[int, ...]:
    """The tensor that a result is laid out like, or else its shape."""
    if isinstance(op, bilinear.Product):
        shape = op.result_shape(tensors)
        return shape if name == OUT else tensors[name]
    if isinstance(op, cross_entropy_ops.Loss):
        logits = tensors["logits"]
        if name != OUT or isinstance(op, cross_entropy_ops.Backward):
            return logits
        axis = checked_axis(op.function, op.axis, logits.ndim)
        return (*logits.shape[:axis], *logits.shape[axis + 1 :]) if op.reduction == "none" else ()
    for saved in ("x", "y"):
        if saved in tensors:
            return tensors[saved]
    return torch.broadcast_tensors(*tensors.values())[0]
