"""The norms, gates and reductions of torch.nn.functional, with their arguments and defaults."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

import nonlin as nl
from nonlin._array.axes import checked_axis
from nonlin._interop.torch import private
from nonlin._ops.dispatch import apply
from nonlin._ops.plans import keep_unplanned
from nonlin._ops.two_arrays.two_array_ops import Forward
from nonlin.torch._fallback import mirrors
from nonlin.torch._functions import _floating, cross_entropy

__all__ = [
    "binary_cross_entropy_with_logits",
    "glu",
    "layer_norm",
    "logsumexp",
    "prelu",
    "rms_norm",
]


@mirrors(functional.prelu, lambda x: (x.new_empty(1),))
def prelu(input: Tensor, weight: Tensor) -> Tensor:
    """x if x >= 0, else weight * x, with one weight or one for each channel on axis 1."""
    x, slope = _floating("prelu", input), _floating("prelu", weight, "weight")
    channels = x.shape[1] if x.ndim > 1 else 1
    if slope.ndim > 1 or slope.numel() not in (1, channels):
        raise ValueError(
            f"prelu: weight has shape {tuple(slope.shape)}; expected (1,) or one for each "
            f"channel, ({channels},)"
        )
    slope = slope.reshape([-1, *[1] * (x.ndim - 2)] if x.ndim else [])
    return apply(Forward("prelu", "prelu", None, flush="gradients"), {"x": x, "slope": slope})


@mirrors(functional.glu)
def glu(input: Tensor, dim: int = -1) -> Tensor:
    """The first half along `dim`, times the sigmoid of the second."""
    length = _floating("glu", input).shape[checked_axis("glu", dim, input.ndim)]
    if length % 2:
        raise ValueError(f"glu: input has the length {length} along dim; expected an even one")
    value, gate = input.split([length // 2] * 2, dim)
    op = Forward("glu", "gated", nl.sigmoid._declaration, flush="all")
    return apply(op, {"gate": gate, "value": value})


@mirrors(functional.layer_norm, lambda x: ([2],))
def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """(x - mean) / sqrt(variance + eps) * weight + bias, over the last axes."""
    x = _floating("layer_norm", input)
    axes = _last_axes("layer_norm", x, normalized_shape)
    # PyTorch's result is contiguous, and programs take views of it.
    return nl.layer_norm(x.contiguous(), weight, bias, eps=eps, axis=axes)


@mirrors(functional.rms_norm, lambda x: ([2],))
def rms_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
) -> Tensor:
    """x / sqrt(mean(x^2) + eps) * weight, over the last axes. By default eps is the type's."""
    x = _floating("rms_norm", input)
    if eps is None:
        eps = 2.0**-52 if x.dtype is torch.float64 else 2.0**-23
    # PyTorch's result is contiguous, unless the channels are last.
    layout = {4: torch.channels_last, 5: torch.channels_last_3d}.get(x.ndim)
    if not (layout and x.is_contiguous(memory_format=layout)):
        x = x.contiguous()
    return nl.rms_norm(x, weight, eps=eps, axis=_last_axes("rms_norm", x, normalized_shape))


def _last_axes(function: str, x: Tensor, shape: Sequence[int]) -> tuple[int, ...]:
    if not isinstance(shape, Sequence):
        raise TypeError(
            f"{function}: normalized_shape is {shape!r}; expected a sequence of lengths"
        )
    if not shape or x.shape[-len(shape) :] != tuple(shape):
        raise ValueError(
            f"{function}: normalized_shape is {tuple(shape)}; expected the last lengths of the "
            f"input's shape, {tuple(x.shape)}"
        )
    return tuple(range(-len(shape), 0))


@mirrors(torch.logsumexp, lambda x: (0,))
def logsumexp(
    input: Tensor, dim: int | Sequence[int], keepdim: bool = False, *, out: Tensor | None = None
) -> Tensor:
    """log(sum(exp(x))) along `dim`, as torch.logsumexp."""
    if isinstance(input, Tensor) and not (input.is_floating_point() or input.is_complex()):
        input = input.to(torch.get_default_dtype())
    x = _floating("logsumexp", input)
    if out is not None:
        _floating("logsumexp", out, "out")
    # To PyTorch's reductions, no axis means all.
    axis = None if isinstance(dim, Sequence) and not dim else dim
    result = nl.logsumexp(x, axis, keepdims=keepdim)
    return result if out is None else out.resize_(result.shape).copy_(result)


@mirrors(functional.binary_cross_entropy_with_logits, lambda x: (x,))
def binary_cross_entropy_with_logits(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    pos_weight: Tensor | None = None,
) -> Tensor:
    """Of logits and probabilities of one shape."""
    logits = _floating("binary_cross_entropy_with_logits", input)
    if size_average is not None or reduce is not None:
        keep_unplanned()
        reduction = private.legacy_reduction(size_average, reduce)
    if isinstance(target, Tensor) and target.is_floating_point():
        logits = logits.to(torch.promote_types(logits.dtype, target.dtype))
    return nl.sigmoid_cross_entropy(  # type: ignore[call-overload]
        logits,
        target,
        weight=weight,
        pos_weight=pos_weight,
        reduction=reduction,
    )


if hasattr(functional, "linear_cross_entropy"):  # Older releases have nothing to mirror.
    __all__ += ["linear_cross_entropy"]

    @mirrors(functional.linear_cross_entropy, None)
    def linear_cross_entropy(
        input: Tensor,
        linear_weight: Tensor,
        target: Tensor,
        *,
        linear_bias: Tensor | None = None,
        weight: Tensor | None = None,
        reduction: str = "mean",
        ignore_index: int | None = None,
        label_smoothing: float = 0.0,
        options: object = None,
    ) -> Tensor:
        """cross_entropy(linear(input)), always in chunks, whatever `options` says."""
        function = "linear_cross_entropy"
        if _floating(function, input).ndim not in (1, 2):
            raise ValueError(f"{function}: input has {input.ndim} axes; expected 1 or 2")
        has_grid = _floating(function, linear_weight, "linear_weight").ndim > 2
        if has_grid or (isinstance(target, Tensor) and target.is_floating_point()):
            # The fused kernels take one label for each row.
            bias = None if linear_bias is None else linear_bias.flatten()
            logits = functional.linear(input, linear_weight.flatten(0, -2), bias)
            return cross_entropy(
                logits.unflatten(-1, linear_weight.shape[:-1]),
                target,
                weight,
                ignore_index=-100 if ignore_index is None else ignore_index,
                reduction=reduction,
                label_smoothing=label_smoothing,
            )
        return nl.linear_cross_entropy(  # type: ignore[call-overload]
            input,
            linear_weight,
            target,
            bias=linear_bias,
            class_weight=weight,
            ignore_index=-100 if ignore_index is None else ignore_index,
            label_smoothing=label_smoothing,
            reduction=reduction,
        )
