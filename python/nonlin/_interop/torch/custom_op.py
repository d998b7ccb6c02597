"""The operator nonlin::call, which stands for any op wherever PyTorch has to see an operator.

It costs more than a direct call, so that plain eager calls go around it.
"""

from collections.abc import Callable

import torch

from nonlin._interop.torch import autograd, memory, modes, private, transforms
from nonlin._interop.torch.call_text import call_of, text_of
from nonlin._interop.torch.results import empty_results
from nonlin._ops.op import Op, Values

_META = torch.device("meta")
_MAX_PROMISES = 1024
#: The strides of the results, by the call and its tensors' layouts.
_promises: dict[tuple[object, ...], list[tuple[int, ...]]] = {}


def specialized(op: Op) -> Op:
    """With plain numbers for the compiler's symbolic ones."""
    return call_of(text_of(autograd.Call(op, (), {}))).op


def run(op: Op, values: Values) -> list[torch.Tensor]:
    # A Python number takes the tensors' type, and so stays a number if there is one to take.
    kept = (int, float, bool) if any(isinstance(v, torch.Tensor) for v in values.values()) else ()
    converted = {
        name: value if type(value) in kept else memory.as_tensor(op.function, name, value)
        for name, value in values.items()
    }
    call, tensors = autograd.split(op, converted)
    results: list[torch.Tensor] = torch.ops.nonlin.call(text_of(call), tensors)
    return results


def _compute(text: str, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    call = call_of(text)
    results = memory.run(call.op, call.values(tensors), {})
    promised = _promised_strides(text, tensors)
    return [
        _laid_out(results[name], strides)
        for name, strides in zip(call.op.results, promised, strict=True)
    ]


_compute_uncompiled: Callable[..., list[torch.Tensor]] = torch.compiler.disable(_compute)


def _promised_strides(text: str, tensors: list[torch.Tensor]) -> list[tuple[int, ...]]:
    key = text, *[(tensor.shape, tensor.stride(), tensor.dtype) for tensor in tensors]
    if (strides := _promises.get(key)) is None:
        if len(_promises) >= _MAX_PROMISES:
            _promises.clear()
        call = call_of(text)
        results = empty_results(call.op, call.values(tensors), _META)
        strides = _promises[key] = [result.stride() for result in results]
    return strides


def _laid_out(result: torch.Tensor, strides: tuple[int, ...]) -> torch.Tensor:
    """Compiled code relies on the strides. NumPy's choice differs for some broadcast inputs."""
    if result.stride() == strides:
        return result
    axes = zip(result.shape, result.stride(), strides, strict=True)
    if all(length == 1 or found == wanted for length, found, wanted in axes):
        return result.as_strided_(result.shape, strides)
    return result.new_empty_strided(result.shape, strides).copy_(result)


def _describe(text: str, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    call = call_of(text)
    device = next((tensor.device for tensor in tensors if not tensor.is_cpu), tensors[0].device)
    return empty_results(call.op, call.values(tensors), device)


def _below_autograd(text: str, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    with private.below_autograd():
        results: list[torch.Tensor] = _OPERATOR(text, tensors)
    return results


def _recorded(text: str, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    call = call_of(text)

    def compute(op: Op) -> Values:
        # A graph can have only the residuals that an op declares as results.
        own = text if op.results == call.op.results else text_of(call._replace(op=op))
        return dict(zip(op.results, _below_autograd(own, tensors), strict=True))

    return list(autograd.recorded(call.op, call.values(tensors), compute).values())


def _transformed(text: str, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    call = call_of(text)
    return list(transforms.run(call.op, call.values(tensors)))


def _is_plain_constant(tensor: torch.Tensor) -> bool:
    return (
        type(tensor) in modes.PLAIN_TYPES
        and (tensor.is_cpu or tensor.is_cuda)
        and not (tensor.requires_grad and torch.is_grad_enabled())
        and not private.is_wrapper(tensor)
    )


def _differentiated(text: str, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """torch.library's own kernel for autograd would drop a tangent in silence."""
    # Compiled code comes this way, and a second trip through the dispatcher would double its cost.
    if not modes.is_watched() and all(map(_is_plain_constant, tensors)):
        return _compute_uncompiled(text, tensors)
    if transforms.applies_to(tensors):
        return _transformed(text, tensors)
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        return _recorded(text, tensors)
    return _below_autograd(text, tensors)


_LIBRARY = torch.library.Library("nonlin", "DEF")
_LIBRARY.define("call(str text, Tensor[] tensors) -> Tensor[]", tags=[torch.Tag.pt2_compliant_tag])
for _key, _kernel in {
    "CompositeExplicitAutograd": _compute_uncompiled,
    "Autograd": _differentiated,
    "FuncTorchDynamicLayerFrontMode": _transformed,
}.items():
    _LIBRARY.impl("call", _kernel, _key)
torch.library.register_fake("nonlin::call", _describe, lib=_LIBRARY)
_OPERATOR = torch.ops.nonlin.call.default

# A clone of a constant of any type, which the compiler can neither drop nor put off.
_LIBRARY.define("copy(Tensor constant) -> Tensor", tags=[torch.Tag.pt2_compliant_tag])
_LIBRARY.impl("copy", torch.clone, "CompositeExplicitAutograd")
torch.library.register_fake("nonlin::copy", lambda constant: constant.clone(), lib=_LIBRARY)
