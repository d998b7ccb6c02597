"""The functions of torch.nn.functional that nonlin has, with their arguments and defaults."""

import sys
import warnings

import torch
from torch import Tensor
from torch.nn import functional

import nonlin as nl
from nonlin._interop.torch import private
from nonlin._ops.activations.declaration import DECLARATIONS, Declaration
from nonlin._ops.activations.ops import Forward
from nonlin._ops.dispatch import apply
from nonlin._ops.elementwise import Recipe
from nonlin._ops.op import Flush
from nonlin._ops.plans import keep_unplanned
from nonlin._ops.softmax.softmax import Softmax
from nonlin._runtime.arguments import choice, integer
from nonlin.torch._fallback import mirrors

__all__ = [
    "bilinear", "celu", "celu_", "cross_entropy", "elu", "elu_", "gelu", "hardshrink",
    "hardsigmoid", "hardswish", "hardtanh", "hardtanh_", "leaky_relu", "leaky_relu_",
    "local_response_norm", "log_softmax", "logsigmoid", "mish", "relu", "relu6", "relu_", "selu",
    "selu_", "sigmoid", "silu", "softmax", "softmin", "softplus", "softshrink", "softsign",
    "tanh", "tanhshrink", "threshold", "threshold_",
]  # fmt: skip

#: PyTorch's default. It is there to prevent an overflow, which our softplus does not have.
_SOFTPLUS_THRESHOLD = 20.0
_GATED = ("gelu", "gelu_tanh", "swish", "mish")


def torch_hardsigmoid() -> Recipe:
    """clip(x + 3, 0, 6) / 6. nl.hard_sigmoid would round the sixth first."""
    return Recipe("sixth_of_relu6")


# Saved programs hold that name.
DECLARATIONS["torch_hardsigmoid"] = Declaration(torch_hardsigmoid, "y", True)
_ACTIVATIONS = {
    **{name: activation._declaration for name, activation in nl.ACTIVATIONS.items()},
    "hardsigmoid": DECLARATIONS["torch_hardsigmoid"],
}


def _floating(function: str, input: Tensor, name: str = "input") -> Tensor:
    """PyTorch has no one rule for integers, and ours, float64, would be a surprise here."""
    if not isinstance(input, Tensor):
        raise TypeError(f"{function}: {name} is a {type(input).__name__}; expected a tensor")
    if not input.is_floating_point():
        raise TypeError(f"{function}: {name} has dtype {input.dtype}; expected a float type")
    return input


def _apply(name: str, input: Tensor, inplace: bool = False, **params: float) -> Tensor:
    """It takes the activation by name, which the compiler can put into a graph."""
    # Other values keep their subnormals, since people take their logarithm.
    flush: Flush = "all" if name in _GATED else "gradients"
    declaration = _ACTIVATIONS[name]
    op = Forward(declaration.name, declaration, params, flush=flush)
    return apply(op, {"x": _floating(name, input)}, input if inplace else None)


@mirrors(functional.relu)
def relu(input: Tensor, inplace: bool = False) -> Tensor:
    """max(x, 0)."""
    return _apply("relu", input, inplace)


@mirrors(functional.relu6)
def relu6(input: Tensor, inplace: bool = False) -> Tensor:
    """clip(x, 0, 6)."""
    return _apply("relu6", input, inplace)


@mirrors(functional.hardtanh)
def hardtanh(
    input: Tensor, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False
) -> Tensor:
    """clip(x, min_val, max_val)."""
    return _apply("brelu", input, inplace, t_min=min_val, t_max=max_val)


@mirrors(functional.leaky_relu)
def leaky_relu(input: Tensor, negative_slope: float = 0.01, inplace: bool = False) -> Tensor:
    """x if x >= 0, else negative_slope * x."""
    return _apply("leaky_relu", input, inplace, alpha=negative_slope)


@mirrors(functional.threshold, lambda x: (0, 0))
def threshold(input: Tensor, threshold: float, value: float, inplace: bool = False) -> Tensor:
    """x if x > threshold, else value."""
    if value == 0:
        return _apply("thresholded_relu", input, inplace, threshold=threshold)
    # The kernel has no value but 0, and filling in another is all that there is to do.
    fill = _floating("threshold", input).masked_fill_ if inplace else input.masked_fill
    return fill(input <= threshold, value)


@mirrors(functional.elu)
def elu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    """x if x > 0, else alpha * (exp(x) - 1)."""
    return _apply("elu", input, inplace, alpha=alpha)


@mirrors(functional.selu)
def selu(input: Tensor, inplace: bool = False) -> Tensor:
    """1.0507 * elu(x, 1.6733), with both constants in full."""
    return _apply("selu", input, inplace)


@mirrors(functional.celu)
def celu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    """x if x > 0, else alpha * (exp(x / alpha) - 1)."""
    return _apply("celu", input, inplace, alpha=alpha)


@mirrors(functional.gelu)
def gelu(input: Tensor, approximate: str = "none") -> Tensor:
    """x * Phi(x), or with approximate="tanh" the usual approximation of that."""
    is_exact = choice("gelu", "approximate", approximate, ("none", "tanh")) == "none"
    return _apply("gelu" if is_exact else "gelu_tanh", input)


@mirrors(functional.silu)
def silu(input: Tensor, inplace: bool = False) -> Tensor:
    """x * sigmoid(x)."""
    return _apply("swish", input, inplace)


@mirrors(functional.mish)
def mish(input: Tensor, inplace: bool = False) -> Tensor:
    """x * tanh(softplus(x))."""
    return _apply("mish", input, inplace)


@mirrors(functional.hardswish)
def hardswish(input: Tensor, inplace: bool = False) -> Tensor:
    """x * clip(x + 3, 0, 6) / 6."""
    return _apply("hard_swish", input, inplace)


@mirrors(functional.sigmoid)
def sigmoid(input: Tensor) -> Tensor:
    """1 / (1 + exp(-x))."""
    return _apply("sigmoid", input)


@mirrors(functional.logsigmoid)
def logsigmoid(input: Tensor) -> Tensor:
    """log(sigmoid(x))."""
    # On the CPU, PyTorch's result is contiguous.
    x = _floating("logsigmoid", input)
    return _apply("logsigmoid", x.contiguous() if x.is_cpu else x)


@mirrors(functional.hardsigmoid)
def hardsigmoid(input: Tensor, inplace: bool = False) -> Tensor:
    """clip(x + 3, 0, 6) / 6."""
    if inplace and _floating("hardsigmoid", input).requires_grad and torch.is_grad_enabled():
        # The result rounds to 1 just before the flat part, so the backward needs the input.
        return input.copy_(_apply("hardsigmoid", input.clone()))
    return _apply("hardsigmoid", input, inplace)


@mirrors(functional.tanh)
def tanh(input: Tensor) -> Tensor:
    """The hyperbolic tangent."""
    return _apply("tanh", input)


@mirrors(functional.softsign)
def softsign(input: Tensor) -> Tensor:
    """x / (1 + abs(x))."""
    return _apply("softsign", input)


@mirrors(functional.softplus)
def softplus(input: Tensor, beta: float = 1.0, threshold: float = _SOFTPLUS_THRESHOLD) -> Tensor:
    """log(1 + exp(beta * x)) / beta. With a threshold below 20, x where beta * x is above it."""
    x = _floating("softplus", input)
    if isinstance(beta, (int, float, torch.SymInt, torch.SymFloat)) and beta < 0:
        y = -_apply("softplus", -x, beta=-beta)
    else:
        y = _apply("softplus", x, beta=beta)
    if threshold >= _SOFTPLUS_THRESHOLD:
        return y
    return torch.where(x * beta > threshold, x, y)


@mirrors(functional.tanhshrink)
def tanhshrink(input: Tensor) -> Tensor:
    """x - tanh(x)."""
    return _apply("tanh_shrink", input)


@mirrors(functional.hardshrink)
def hardshrink(input: Tensor, lambd: float = 0.5) -> Tensor:
    """x if abs(x) > lambd, else 0."""
    return _apply("hard_shrink", input, threshold=lambd)


@mirrors(functional.softshrink)
def softshrink(input: Tensor, lambd: float = 0.5) -> Tensor:
    """sign(x) * max(abs(x) - lambd, 0)."""
    return _apply("softshrink", input, threshold=lambd)


@mirrors(functional.relu_, None)
def relu_(input: Tensor) -> Tensor:
    """relu, in place."""
    return relu(input, True)


@mirrors(functional.hardtanh_, None)
def hardtanh_(input: Tensor, min_val: float = -1.0, max_val: float = 1.0) -> Tensor:
    """hardtanh, in place."""
    return hardtanh(input, min_val, max_val, True)


@mirrors(functional.leaky_relu_, None)
def leaky_relu_(input: Tensor, negative_slope: float = 0.01) -> Tensor:
    """leaky_relu, in place."""
    return leaky_relu(input, negative_slope, True)


_threshold = threshold


@mirrors(torch.threshold_, None)
def threshold_(input: Tensor, threshold: float, value: float) -> Tensor:
    """threshold, in place."""
    return _threshold(input, threshold, value, True)


@mirrors(functional.elu_, None)
def elu_(input: Tensor, alpha: float = 1.0) -> Tensor:
    """elu, in place."""
    return elu(input, alpha, True)


@mirrors(functional.celu_, None)
def celu_(input: Tensor, alpha: float = 1.0) -> Tensor:
    """celu, in place."""
    return celu(input, alpha, True)


@mirrors(functional.selu_, None)
def selu_(input: Tensor) -> Tensor:
    """selu, in place."""
    return selu(input, True)


@mirrors(functional.softmax, lambda x: (0,))
def softmax(
    input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: torch.dtype | None = None
) -> Tensor:
    """exp(x) / sum(exp(x)) along `dim`, after a cast to `dtype` if that is given."""
    return _along_rows(nl.softmax, input, dim, _stacklevel, dtype)


@mirrors(functional.softmin, lambda x: (0,))
def softmin(
    input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: torch.dtype | None = None
) -> Tensor:
    """softmax(-x)."""
    return _along_rows(nl.softmax, input, dim, _stacklevel, dtype, -1.0)


@mirrors(functional.log_softmax, lambda x: (0,))
def log_softmax(
    input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: torch.dtype | None = None
) -> Tensor:
    """x - log(sum(exp(x))) along `dim`, after a cast to `dtype` if that is given."""
    return _along_rows(nl.log_softmax, input, dim, _stacklevel, dtype)


def _along_rows(
    layer: Softmax,
    input: Tensor,
    dim: int | None,
    stacklevel: int,
    dtype: torch.dtype | None,
    scale: float = 1.0,
) -> Tensor:
    function = layer.__name__ if scale == 1 else "softmin"
    # PyTorch's result is contiguous, and programs take views of it.
    x = _floating(function, input if dtype is None else input.to(dtype)).contiguous()
    if dim is None:
        keep_unplanned()
        warnings.warn(
            f"{function}: the implicit choice of dim is deprecated; give it",
            stacklevel=stacklevel + 2,
        )
        dim = 0 if x.ndim in (0, 1, 3) else 1
    return layer(x, dim, scale=scale)


@mirrors(functional.cross_entropy, lambda x: (x,))
def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """Of logits with the classes on axis 1, or on the only axis, and labels or probabilities."""
    logits = _floating("cross_entropy", input)
    if size_average is not None or reduce is not None:
        keep_unplanned()
        reduction = private.legacy_reduction(size_average, reduce)
    return nl.cross_entropy(  # type: ignore[call-overload]
        logits,
        target,
        axis=1 if logits.ndim > 1 else 0,
        weight=weight,
        ignore_index=ignore_index,
        label_smoothing=label_smoothing,
        reduction=reduction,
    )


@mirrors(functional.local_response_norm, lambda x: (1,))
def local_response_norm(
    input: Tensor, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0
) -> Tensor:
    """x / (k + alpha * (the mean of x^2 over `size` channels))^beta, with channels on axis 1."""
    function = "local_response_norm"
    if _floating(function, input).ndim < 3:
        raise ValueError(f"{function}: input has {input.ndim} axes; expected 3 or more")
    before = integer(function, "size", size, 1, sys.maxsize) // 2
    return nl.lrn(input, size, alpha, beta, k, pad_before=before)


@mirrors(functional.bilinear, lambda x: (x, x.new_empty(2, 2, 2)))
def bilinear(input1: Tensor, input2: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """y[..., k] = input1[..., :] @ weight[k] @ input2[..., :] + bias[k]."""
    for name, tensor in (("input1", input1), ("input2", input2), ("weight", weight)):
        _floating("bilinear", tensor, name)
    return nl.bilinear(input1, input2, weight, bias)
