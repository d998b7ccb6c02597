"""Each activation as PyTorch, JAX, ONNX, NumPy and SciPy have it, in their best forms."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
import torch
from jax import lax, nn
from jax.scipy import special as jax_special
from peers import Function, OnnxNode
from scipy import special
from torch.nn import functional as F

aten = torch.ops.aten


@dataclass(frozen=True)
class Peers:
    #: Jitted. Where JAX has no such function, this is the formula that a user would write.
    jax: Function
    torch: Function | None = None
    onnx: OnnxNode | None = None
    numpy: Function | None = None
    scipy: Function | None = None
    #: For torch.compile, where PyTorch has no such function.
    torch_formula: Function | None = None
    #: PyTorch's own kernel, of (dy, x, y). Without one, its autograd engine runs its formula.
    torch_backward: Function | None = None
    #: The same for torch.compile, where that cannot trace the kernel.
    torch_backward_formula: Function | None = None
    #: Of (dy, y), where nonlin's backward starts from y. Otherwise JAX differentiates from x.
    jax_backward: Function | None = None
    #: For nonlin.
    params: dict[str, Any] = field(default_factory=dict)
    #: Folds the normal samples into the function's domain.
    domain: Function = np.asarray


def positive(x: Any) -> Any:
    return np.abs(x) + np.float32(1e-3)


def within_one(x: Any) -> Any:
    return np.tanh(x / 2)


def between(low: float, high: float, slope: float = 1) -> Function:
    return lambda dy, y: jnp.where((y > low) & (y < high), slope * dy, 0)


def shrink_backward(dy: Any, x: Any, y: Any) -> Any:
    return torch.where(abs(x) > 0.5, dy, 0)


def elu_backward(alpha: float, scale: float) -> Function:
    return lambda dy, x, y: aten.elu_backward.default(dy, alpha, scale, 1, True, y)


def torch_log1mexp(x: Any) -> Any:
    return torch.where(x < 0.693, torch.log(-torch.expm1(-x)), torch.log1p(-torch.exp(-x)))


def zeros(dy: Any, x: Any, y: Any) -> Any:
    return torch.zeros_like(dy)


# fmt: off
PEERS = {
    "identity": Peers(jnp.copy, torch.clone, OnnxNode("Identity"), np.copy,
                      torch_backward=lambda dy, x, y: dy.clone()),
    "axpb": Peers(lambda x: 2 * x + 0.5,
                  onnx=OnnxNode("Affine", {"alpha": 2.0, "beta": 0.5}, opset=9),
                  torch_formula=lambda x: 2 * x + 0.5, params={"a": 2, "b": 0.5}),
    "relu": Peers(nn.relu, torch.relu, OnnxNode("Relu"), lambda x: np.maximum(x, 0),
                  torch_backward=lambda dy, x, y: aten.threshold_backward.default(dy, y, 0),
                  jax_backward=lambda dy, y: jnp.where(y > 0, dy, 0)),
    "relu6": Peers(nn.relu6, F.relu6, OnnxNode("Clip", constants=(0, 6)), lambda x: x.clip(0, 6),
                   torch_backward=lambda dy, x, y: aten.hardtanh_backward.default(dy, x, 0, 6),
                   jax_backward=between(0, 6)),
    "brelu": Peers(lambda x: jnp.clip(x, 0, 24), lambda x: F.hardtanh(x, 0, 24),
                   OnnxNode("Clip", constants=(0, 24)), lambda x: x.clip(0, 24),
                   torch_backward=lambda dy, x, y: aten.hardtanh_backward.default(dy, x, 0, 24)),
    "leaky_relu": Peers(
        nn.leaky_relu, F.leaky_relu, OnnxNode("LeakyRelu"),
        torch_backward=lambda dy, x, y: aten.leaky_relu_backward.default(dy, x, 0.01, False)),
    "thresholded_relu": Peers(
        lambda x: jnp.where(x > 1, x, 0), lambda x: F.threshold(x, 1, 0),
        OnnxNode("ThresholdedRelu"),
        torch_backward=lambda dy, x, y: aten.threshold_backward.default(dy, x, 1)),
    "elu": Peers(nn.elu, F.elu, OnnxNode("Elu"), torch_backward=elu_backward(1, 1)),
    "selu": Peers(nn.selu, F.selu, OnnxNode("Selu"),
                  torch_backward=elu_backward(1.6732632423543772, 1.0507009873554805)),
    "celu": Peers(nn.celu, F.celu, OnnxNode("Celu"), torch_backward=elu_backward(1, 1)),
    "squared_relu": Peers(lambda x: jnp.square(nn.relu(x)), lambda x: torch.relu(x).square()),
    "gelu": Peers(partial(nn.gelu, approximate=False), F.gelu, OnnxNode("Gelu"),
                  torch_backward=lambda dy, x, y: aten.gelu_backward.default(dy, x)),
    "gelu_tanh": Peers(
        nn.gelu, partial(F.gelu, approximate="tanh"), OnnxNode("Gelu", {"approximate": "tanh"}),
        torch_backward=lambda dy, x, y: aten.gelu_backward.default(dy, x, approximate="tanh")),
    "swish": Peers(nn.silu, F.silu, OnnxNode("QuickGelu", {"alpha": 1.0}, domain="com.microsoft"),
                   torch_backward=lambda dy, x, y: aten.silu_backward.default(dy, x)),
    "mish": Peers(nn.mish, F.mish, OnnxNode("Mish"),
                  torch_backward=lambda dy, x, y: aten.mish_backward.default(dy, x)),
    "hard_swish": Peers(nn.hard_swish, F.hardswish, OnnxNode("HardSwish"),
                        torch_backward=lambda dy, x, y: aten.hardswish_backward.default(dy, x)),
    "sigmoid": Peers(nn.sigmoid, torch.sigmoid, OnnxNode("Sigmoid"), scipy=special.expit,
                     torch_backward=lambda dy, x, y: aten.sigmoid_backward.default(dy, y),
                     jax_backward=lambda dy, y: dy * y * (1 - y)),
    "logsigmoid": Peers(nn.log_sigmoid, F.logsigmoid, scipy=special.log_expit),
    "hard_sigmoid": Peers(
        nn.hard_sigmoid, F.hardsigmoid, OnnxNode("HardSigmoid", {"alpha": 1 / 6}),
        torch_backward=lambda dy, x, y: aten.hardsigmoid_backward.default(dy, x),
        jax_backward=between(0, 1, 1 / 6), params={"slope": 1 / 6}),
    "tanh": Peers(jnp.tanh, torch.tanh, OnnxNode("Tanh"), np.tanh,
                  torch_backward=lambda dy, x, y: aten.tanh_backward.default(dy, y),
                  jax_backward=lambda dy, y: dy * (1 - y * y)),
    "stanh": Peers(lambda x: 1.7159 * jnp.tanh(2 / 3 * x),
                   onnx=OnnxNode("ScaledTanh", {"alpha": 1.7159, "beta": 2 / 3}, opset=9,
                                 is_in_openvino=False),
                   torch_formula=lambda x: 1.7159 * torch.tanh(2 / 3 * x)),
    "softsign": Peers(nn.soft_sign, F.softsign, OnnxNode("Softsign")),
    "softplus": Peers(nn.softplus, F.softplus, OnnxNode("Softplus"), scipy=special.softplus,
                      torch_backward=lambda dy, x, y: aten.softplus_backward.default(dy, x, 1, 20)),
    "sqrt_softplus": Peers(lambda x: jnp.sqrt(nn.softplus(x)), lambda x: F.softplus(x).sqrt()),
    "soft_relu": Peers(lambda x: nn.softplus(jnp.clip(x, -40, 40)),
                       torch_formula=lambda x: F.softplus(x.clamp(-40, 40)),
                       jax_backward=lambda dy, y: between(4.3e-18, 40)(dy * (1 - jnp.exp(-y)), y)),
    "tanh_shrink": Peers(lambda x: x - jnp.tanh(x), F.tanhshrink),
    "hard_shrink": Peers(
        lambda x: jnp.where(abs(x) > 0.5, x, 0), F.hardshrink, OnnxNode("Shrink"),
        torch_backward=lambda dy, x, y: aten.hardshrink_backward.default(dy, x, 0.5),
        torch_backward_formula=shrink_backward),
    "softshrink": Peers(
        lambda x: x - jnp.clip(x, -0.5, 0.5), F.softshrink, OnnxNode("Shrink", {"bias": 0.5}),
        torch_backward=lambda dy, x, y: aten.softshrink_backward.default(dy, x, 0.5),
        torch_backward_formula=shrink_backward),
    "exp": Peers(jnp.exp, torch.exp, OnnxNode("Exp"), np.exp,
                 torch_backward=lambda dy, x, y: dy * y, jax_backward=lambda dy, y: dy * y),
    "sqrt": Peers(jnp.sqrt, torch.sqrt, OnnxNode("Sqrt"), np.sqrt, domain=positive,
                  jax_backward=lambda dy, y: dy * (0.5 / y)),
    "rsqrt": Peers(lax.rsqrt, torch.rsqrt, domain=positive,
                   jax_backward=lambda dy, y: dy * (-0.5 * y * y * y)),
    "reciprocal": Peers(jnp.reciprocal, torch.reciprocal, OnnxNode("Reciprocal"), np.reciprocal,
                        domain=positive, jax_backward=lambda dy, y: -dy * y * y),
    "log": Peers(jnp.log, torch.log, OnnxNode("Log"), np.log, domain=positive,
                 torch_backward=lambda dy, x, y: dy / x),
    "log1p": Peers(jnp.log1p, torch.log1p, None, np.log1p, special.log1p, domain=positive),
    "expm1": Peers(jnp.expm1, torch.expm1, None, np.expm1, special.expm1),
    "logit": Peers(jax_special.logit, torch.logit, scipy=special.logit, domain=special.expit,
                   torch_backward=lambda dy, x, y: aten.logit_backward.default(dy, x)),
    "log1mexp": Peers(nn.log1mexp, torch_formula=torch_log1mexp, domain=positive),
    "erf": Peers(lax.erf, torch.erf, OnnxNode("Erf"), scipy=special.erf),
    "square": Peers(jnp.square, torch.square, OnnxNode("Pow", constants=(2,)), np.square),
    "abs": Peers(jnp.abs, torch.abs, OnnxNode("Abs"), np.abs),
    "sin": Peers(jnp.sin, torch.sin, OnnxNode("Sin"), np.sin),
    "cos": Peers(jnp.cos, torch.cos, OnnxNode("Cos"), np.cos),
    "asin": Peers(jnp.arcsin, torch.asin, OnnxNode("Asin"), np.arcsin, domain=within_one),
    "acos": Peers(jnp.arccos, torch.acos, OnnxNode("Acos"), np.arccos, domain=within_one),
    "atan": Peers(jnp.arctan, torch.atan, OnnxNode("Atan"), np.arctan),
    "pow": Peers(lambda x: x**2.5, lambda x: x**2.5, OnnxNode("Pow", constants=(2.5,)),
                 lambda x: x**2.5, params={"factor": 2.5}, domain=positive),
    "ceil": Peers(jnp.ceil, torch.ceil, OnnxNode("Ceil"), np.ceil, torch_backward=zeros),
    "floor": Peers(jnp.floor, torch.floor, OnnxNode("Floor"), np.floor, torch_backward=zeros),
    "round": Peers(jnp.round, torch.round, OnnxNode("Round"), np.rint, torch_backward=zeros),
}
# fmt: on
