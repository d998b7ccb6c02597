"""Puts nonlin's modules in the place of PyTorch's and Hugging Face's."""

# mypy: disable-error-code="misc"

from typing import Any

from torch import Tensor, nn

from nonlin.torch import _autocast, _modules
from nonlin.torch import _functions as F


class QuickGELU(nn.Module):
    def forward(self, input: Tensor) -> Tensor:
        return F._apply("swish", input, beta=1.702)


class ClippedGELU(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return F.hardtanh(F.gelu(x), self.min, self.max)


class ReLUSquared(nn.Module):
    def forward(self, input: Tensor) -> Tensor:
        return F._apply("squared_relu", input)


class SqrtSoftplus(nn.Module):
    def forward(self, input: Tensor) -> Tensor:
        return F._apply("sqrt_softplus", _autocast.widened(input, on=("cuda",)))


#: Our class, and the attributes that it needs and the other one lacks.
_Replacement = tuple[type, dict[str, Any]]

_FOR_TORCH: dict[type, _Replacement] = {
    getattr(nn, name): (getattr(_modules, name), {}) for name in _modules.SWAPPED
}

# By name, so that transformers need not be imported, and may be of any version.
_GELU_TANH = _modules.GELU, {"approximate": "tanh"}
_FOR_TRANSFORMERS: dict[str, _Replacement] = {
    "GELUActivation": (_modules.GELU, {"approximate": "none"}),
    "AccurateGELUActivation": _GELU_TANH,
    "FastGELUActivation": _GELU_TANH,
    "GELUTanh": _GELU_TANH,
    "NewGELUActivation": _GELU_TANH,
    "PytorchGELUTanh": _GELU_TANH,
    "SiLUActivation": (_modules.SiLU, {"inplace": False}),
    "MishActivation": (_modules.Mish, {"inplace": False}),
    "QuickGELUActivation": (QuickGELU, {}),
    "ClippedGELUActivation": (ClippedGELU, {}),
    "ReLUSquaredActivation": (ReLUSquared, {}),
    "SqrtSoftplusActivation": (SqrtSoftplus, {}),
}


def swap(model: nn.Module) -> int:
    """Make the modules of `model` that nonlin has into nonlin's, and return how many.

    Each stays the same object and changes its class, so that its parameters, its hooks and all
    references to it stay. A subclass, or a module with a `forward` of its own, is left alone.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"swap: model is a {type(model).__name__}; expected a torch.nn.Module")
    count = 0
    for module in model.modules():
        if "forward" not in vars(module) and (replacement := _replacement(type(module))):
            module.__class__, attributes = replacement
            vars(module).update(attributes)
            vars(module).pop("act", None)  # It may be a method of the old class.
            count += 1
    return count


def _replacement(kind: type) -> _Replacement | None:
    if kind.__module__ == "transformers.activations":
        return _FOR_TRANSFORMERS.get(kind.__name__)
    return _FOR_TORCH.get(kind)
