"""The operator nonlin::call, which stands for any op wherever PyTorch has to see an operator.

It costs several times as much as a direct call, so that plain eager calls go around it.
"""

from typing import Any

import torch

from nonlin._interop.torch import autograd, memory
from nonlin._interop.torch.call_text import call_of, text_of
from nonlin._interop.torch.results import empty_results
from nonlin._ops.op import Op, Values

_META = torch.device("meta")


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
    promised = empty_results(call.op, call.values(tensors), _META)
    return [
        _laid_out(results[name], model.stride())
        for name, model in zip(call.op.results, promised, strict=True)
    ]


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


def _remember(ctx: Any, inputs: tuple[str, list[torch.Tensor]], output: list[torch.Tensor]) -> None:
    text, tensors = inputs
    autograd.remember(ctx, call_of(text), tensors, output)


def _backward(ctx: Any, incoming: list[torch.Tensor]) -> tuple[None, list[torch.Tensor | None]]:
    return None, autograd.gradients(ctx, incoming)


# Before 2.7, PyTorch cannot infer a schema from list[...].
_SCHEMA = "(str text, Tensor[] tensors) -> Tensor[]"
_operator = torch.library.custom_op("nonlin::call", _compute, mutates_args=(), schema=_SCHEMA)
_operator.register_fake(_describe)
_operator.register_autograd(_backward, setup_context=_remember)
