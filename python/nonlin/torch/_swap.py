"""Makes PyTorch's and Hugging Face's modules run nonlin's functions."""

# mypy: disable-error-code="misc"

import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from nonlin.torch import _functions as F
from nonlin.torch import _modules, _replaced
from nonlin.torch._fallback import mirrors


def _their_quick_gelu(input: Tensor) -> Tensor:
    return input * torch.sigmoid(1.702 * input)


def _their_squared_relu(input: Tensor) -> Tensor:
    return torch.square(torch.relu(input))


def _their_sqrt_softplus(input: Tensor) -> Tensor:
    return nn.functional.softplus(input).sqrt()


@mirrors(_their_quick_gelu)
def _quick_gelu(input: Tensor) -> Tensor:
    return F._apply("swish", input, beta=1.702)


@mirrors(_their_squared_relu)
def _squared_relu(input: Tensor) -> Tensor:
    return F._apply("squared_relu", input)


@mirrors(_their_sqrt_softplus)
def _sqrt_softplus(input: Tensor) -> Tensor:
    return F._apply("sqrt_softplus", input)


#: The compiler takes these whole, as it does the public functions.
FUNCTIONS = [_quick_gelu, _squared_relu, _sqrt_softplus]


class QuickGELU(nn.Module):
    def forward(self, input: Tensor) -> Tensor:
        return _quick_gelu(input)


class ClippedGELU(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return F.hardtanh(F.gelu(x), float(self.min), float(self.max))


class ReLUSquared(nn.Module):
    def forward(self, input: Tensor) -> Tensor:
        return _squared_relu(input)


class SqrtSoftplus(nn.Module):
    def forward(self, input: Tensor) -> Tensor:
        return _sqrt_softplus(input)


#: Our class, and the attributes that it needs and the other one lacks.
_Replacement = tuple[type, dict[str, Any]]

_FOR_TORCH: dict[type, _Replacement] = {
    getattr(nn, name): (getattr(_modules, name), {}) for name in _modules.__all__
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

#: The attribute in which a module that an earlier release swapped and saved has what it was.
_RECORD = "_before_swap"
_STANDS_FOR: dict[type, str] = {
    **{ours: f"transformers.activations:{name}" for name, (ours, _) in _FOR_TRANSFORMERS.items()},
    **{getattr(_modules, name): f"torch.nn:{name}" for name in _modules.__all__},
}


@dataclass
class Swapped(_replaced.Replacement):
    """The forward of one of our classes."""

    kind: Any
    #: The attributes that it needs, and the module did not have.
    added: list[str]

    def __call__(
        self,
        module: nn.Module,
        forward: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        return self.kind.forward(module, *args, **kwargs)

    def scriptable(self, module: nn.Module) -> None:
        vars(module).pop("act", None)  # It may be a method of the former class.
        module.__class__ = self.kind


def swap(model: nn.Module) -> int:
    """Make the modules of `model` that nonlin mirrors run nonlin's kernels, and return how many.

    Each stays the same object, with its class, its parameters and its hooks. A subclass, or a
    module with a `forward` of its own, is left alone.
    """
    count = 0
    for module in modules_of("swap", model):
        found = _replacement_for(vars(type(module)).get("_former", type(module)))
        is_swapped = isinstance(_replaced.replacement_of(module), Swapped)
        if found and not is_swapped and _replaced.can_install(module):
            kind, attributes = found
            _replaced.install(
                module, Swapped(kind, [n for n in attributes if n not in vars(module)])
            )
            vars(module).update(attributes)
            count += 1
    return count


def unswap(model: nn.Module) -> int:
    """Undo `swap` and `optimize`, and return how many modules that has changed.

    A module that was made from one of nonlin's classes becomes its base class in torch.nn.
    """
    modules = modules_of("unswap", model)
    ours = [module for module in modules if type(module) in _STANDS_FOR]
    records = [vars(module).get(_RECORD, {"class": _STANDS_FOR[type(module)]}) for module in ours]
    # This may import transformers, and if that fails nothing has changed.
    classes = [pkgutil.resolve_name(record["class"]) for record in records]
    changed = {*ours, *filter(_replaced.replacement_of, modules)}
    for module in filter(_replaced.replacement_of, modules):
        for name in getattr(_replaced.replacement_of(module), "added", ()):
            vars(module).pop(name, None)
        _replaced.restore(module)
    for module, record, former in zip(ours, records, classes, strict=True):
        module.__class__ = former
        for name in (_RECORD, *record.get("added", ())):
            vars(module).pop(name, None)
        vars(module).update(record.get("values", {}))
        for name, method in record.get("methods", {}).items():
            vars(module)[name] = getattr(module, method)
    return len(changed)


def modules_of(function: str, model: nn.Module) -> list[nn.Module]:
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"{function}: model is a {type(model).__name__}; expected a torch.nn.Module"
        )
    return list(model.modules())


def _replacement_for(kind: type) -> _Replacement | None:
    if kind.__module__ == "transformers.activations":
        return _FOR_TRANSFORMERS.get(kind.__name__)
    return _FOR_TORCH.get(kind)
