"""RMS norms and layer norms that a model has written out for itself."""

import inspect
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

import nonlin as nl
from nonlin._core import MIN_TO_RELEASE_GIL
from nonlin.torch._optimize import kernels, probe, recompute
from nonlin.torch._replaced import Replacement

#: The least number of elements, without autograd and with it, below which PyTorch is faster.
_LEAST, _LEAST_IN_TRAINING = 1 << 19, 1 << 17
_LARGEST_EPS = 0.1
#: For a norm that has no weight to tell its width.
_PROBED_WIDTH = 48


@dataclass
class Norm(Replacement):
    is_centred: bool
    #: The names of the module's attributes. eps is a number if the forward has it as a constant.
    weight: str | None
    bias: str | None
    eps: str | float
    #: Whether it multiplies by 1 + weight.
    is_offset: bool
    width: int | None
    #: Whether the result is contiguous, whatever the input's layout.
    is_contiguous: bool = False
    #: The module's other attributes, which have to be the same still.
    settings: dict[str, Any] = field(default_factory=dict)
    #: Each model casts in a way of its own, which its first call with such types shows.
    _result_types: dict[tuple[object, ...], torch.dtype] = field(default_factory=dict, repr=False)

    def __call__(self, module: nn.Module, x: Tensor, *others: Any) -> Tensor | None:
        size = x.numel()
        if torch.is_grad_enabled():
            pays = size >= _LEAST_IN_TRAINING
        else:  # A small call has a plan, and so spends little time in Python.
            pays = not MIN_TO_RELEASE_GIL <= size < _LEAST
        if others or not (pays and size and kernels.can_take(x)):
            return None
        if not x.ndim or self.width not in (None, x.shape[-1]):
            return None
        if not probe.still_has(module, self.settings):
            return None
        weight, bias = self._parameters(module)
        if not all(p is None or kernels.can_take(p) for p in (weight, bias)):
            return None
        dtype = self._result_type(module, x, weight, bias)
        if dtype is not x.dtype:
            x = x.to(torch.promote_types(x.dtype, dtype))
        x = x.contiguous() if self.is_contiguous else x
        y = self.function(module, weight, bias)(x)
        if y.dtype is not dtype:
            return y.to(dtype)
        if y.requires_grad and x.requires_grad:
            # A sharded model may have freed the parameters by the time of the next backward.
            copies = [p if p is None else p.detach().clone() for p in (weight, bias)]
            recompute.offer(y, x, self.function(module, *copies))
        return y

    def function(self, module: nn.Module, weight: Any, bias: Any) -> probe.Function:
        eps = getattr(module, self.eps) if isinstance(self.eps, str) else self.eps
        if self.is_offset:
            weight = 1 + weight.to(torch.promote_types(weight.dtype, torch.float32))
        if self.is_centred:
            return lambda x: nl.layer_norm(x, weight, bias, eps=eps)
        return lambda x: nl.rms_norm(x, weight, eps=eps)

    def _parameters(self, module: nn.Module) -> tuple[Any, Any]:
        return self.weight and getattr(module, self.weight), self.bias and getattr(
            module, self.bias
        )

    def _result_type(self, module: Any, x: Tensor, *parameters: Any) -> torch.dtype:
        device = "cpu" if x.is_cpu else "cuda"
        autocast = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)
        key = device, autocast, x.dtype, *[p.dtype for p in parameters if p is not None]
        if key not in self._result_types:
            with torch.no_grad():
                one_row = x[(slice(1),) * (x.ndim - 1)].clone()
                self._result_types[key] = module._former.forward(module, one_row).dtype
        return self._result_types[key]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_result_types": {}}

    def __str__(self) -> str:
        name = "layer_norm" if self.is_centred else "rms_norm"
        return f"{name} with 1 + weight" if self.is_offset else name


def find(module: nn.Module) -> Norm | None:
    parameters = dict(module.named_parameters())
    is_named_so = "norm" in type(module).__name__.lower()
    is_leaf = next(module.children(), None) is None
    if type(module).__module__.startswith("torch.") or not is_leaf:
        return None
    shapes = {parameter.shape for parameter in parameters.values()}
    has_its_form = (
        probe.takes_one_tensor(module)
        and len(parameters) <= 2
        and len(shapes) <= 1
        and all(len(shape) == 1 for shape in shapes)
        and next(module.buffers(), None) is None
    )
    epsilons = list(_epsilons(module))
    if not (is_named_so or (has_its_form and epsilons)):
        return None
    if not has_its_form:
        raise probe.MismatchError(
            "it has other arguments or weights than a norm over the last axis"
        )

    shape = next(iter(shapes), getattr(module, "normalized_shape", None))
    width: Any = shape[-1] if isinstance(shape, (tuple, list)) else shape
    weights = {name: probe.normal(width).requires_grad_() for name in parameters}
    twin = probe.twin(module, **weights)
    for norm in _candidates(list(parameters), epsilons, width):

        def ours(x: Tensor, norm: Norm = norm) -> Tensor:
            return norm.function(twin, *norm._parameters(twin))(x)

        if probe.agree(twin, ours, width or _PROBED_WIDTH, list(weights.values())):
            transposed = probe.normal(2, 3, width or _PROBED_WIDTH).transpose(0, 1)
            norm.is_contiguous = twin.forward(transposed).is_contiguous()
            settings = probe.settings_of(module).items()
            norm.settings = {name: value for name, value in settings if name != norm.eps}
            return norm
    raise probe.MismatchError("it computes neither an RMS norm nor a layer norm")


def _epsilons(module: nn.Module) -> Iterator[str | float]:
    def fits(value: object) -> bool:
        return isinstance(value, float) and 0 <= value <= _LARGEST_EPS

    yield from (name for name, value in vars(module).items() if fits(value))
    yield from filter(fits, inspect.unwrap(type(module).forward).__code__.co_consts)


def _candidates(names: list[str], epsilons: list[str | float], width: int | None) -> Iterator[Norm]:
    for order, eps in itertools.product(itertools.permutations(names), [*epsilons, 0.0]):
        weight, bias, *_ = *order, None, None
        for is_centred in (True,) if bias else (False, True):
            for is_offset in (False, True) if weight else (False,):
                yield Norm(is_centred, weight, bias, eps, is_offset, width)
