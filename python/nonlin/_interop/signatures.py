"""Which axes of an op's arguments and results correspond, for those who cut or label them."""

from collections.abc import Mapping
from typing import NamedTuple

from nonlin._array.axes import checked_axis
from nonlin._array.shapes import Shape
from nonlin._ops import bilinear, cross_entropy_ops, lrn, softmax
from nonlin._ops.activations.ops import DoubleBackward
from nonlin._ops.op import OUT, Op

#: As in einsum, axes with one number are the same axis. The numbers rise.
Axes = tuple[int, ...]


class Signature(NamedTuple):
    #: The data come before the gradients. One of too high a rank lacks its first axes here.
    arguments: dict[str, Axes]
    results: dict[str, Axes]
    #: Those that a call has to see whole. A result that lacks any other axis is a sum over it.
    whole: Axes


def signature_of(op: Op, shapes: Mapping[str, Shape]) -> Signature:
    """Wrong shapes are left for the op to refuse."""
    if isinstance(op, cross_entropy_ops.Loss):
        widest = _of_loss(op, shapes)
    elif isinstance(op, bilinear.Product):
        widest = _of_product(op, shapes)
    else:
        widest = _of_same_shape(op, shapes)
    # An argument of lower rank broadcasts.
    arguments = {
        name: axes[max(len(axes) - len(shapes[name]), 0) :]
        for name, axes in widest.arguments.items()
        if name in shapes
    }
    return widest._replace(arguments=arguments)


def _of_same_shape(op: Op, shapes: Mapping[str, Shape]) -> Signature:
    names = sorted(shapes, key=lambda name: name not in ("x", "y"))
    shape = max((shapes[name] for name in names), key=len)
    axes = tuple(range(len(shape)))
    whole: Axes = ()
    if isinstance(op, lrn.OverWindows):
        whole = tuple(op.window_axes(shape))
    elif isinstance(op, softmax.AlongRows):
        only_copies = isinstance(op, softmax.Backward) and op.variant == "passthrough"
        whole = () if only_copies else op.axes(len(shape))
    results = ("ddy", "d2") if isinstance(op, DoubleBackward) else (OUT,)
    return Signature(dict.fromkeys(names, axes), dict.fromkeys(results, axes), whole)


def _of_loss(op: cross_entropy_ops.Loss, shapes: Mapping[str, Shape]) -> Signature:
    axes = tuple(range(len(shapes["logits"])))
    classes = checked_axis(op.function, op.axis, len(axes))
    rows = axes[:classes] + axes[classes + 1 :]
    loss = rows if isinstance(op.reduction, str) and op.reduction == "none" else ()
    target = axes if len(shapes["target"]) == len(axes) else rows
    results = {OUT: axes if isinstance(op, cross_entropy_ops.Backward) else loss}
    if isinstance(op, cross_entropy_ops.ValueAndGrad):
        results["dlogits"] = axes
    arguments = {"logits": axes, "target": target, "weight": (classes,), "dloss": loss}
    return Signature(arguments, results, (classes,))


def _of_product(op: bilinear.Product, shapes: Mapping[str, Shape]) -> Signature:
    *batch, k, m, n = range(len(shapes["x1"][:-1]) + 3)
    layer = {"x1": (*batch, m), "x2": (*batch, n), "weight": (k, m, n), "bias": (k,)}
    y = (*batch, k)
    results = {OUT: y}
    if isinstance(op, bilinear.Backward):
        results = {name: layer[name] for name in op.need}
    return Signature(layer | {"y": y, "dy": y}, results, (m, n))
