"""The shapes, types and layouts of an op's results, for sizes that may be symbolic."""

import functools

import torch

from nonlin._ops.op import Op, Values
from nonlin._ops.signature import shapes_of


def result_type(*tensors: torch.Tensor) -> torch.dtype:
    types = (tensor.dtype if tensor.is_floating_point() else torch.float64 for tensor in tensors)
    return functools.reduce(torch.promote_types, types)


def empty_results(op: Op, values: Values, device: torch.device) -> list[torch.Tensor]:
    """In the order of `op.results`. It is left to the real call to check the arguments."""
    tensors = {name: value for name, value in values.items() if isinstance(value, torch.Tensor)}
    signature = op.signature(shapes_of(values))
    dtype = result_type(*(t for name, t in tensors.items() if name not in signature.untyped))
    named = {name: getattr(torch, kind) for name, kind in signature.types.items()}
    own = {
        name: result_type(tensors[signature.like[name]])
        for name in signature.own_types
        if signature.like[name] in tensors
    }
    unrounded = {name: torch.promote_types(dtype, torch.float32) for name in signature.unrounded}
    types = dict.fromkeys(op.results, dtype) | unrounded | named | own
    lengths = signature.lengths()
    return [
        torch.empty_like(tensors[like], dtype=types[name], device=device)
        if (like := signature.like.get(name, "")) in tensors
        and tensors[like].ndim >= len(signature.results[name])
        else torch.empty(
            [lengths.get(a, 1) for a in signature.results[name]], dtype=types[name], device=device
        )
        for name in op.results
    ]
