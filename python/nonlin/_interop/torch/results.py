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
    lengths = dict.fromkeys(signature.collapsed, 1)
    for name, axes in signature.arguments.items():
        for axis, length in zip(reversed(axes), reversed(signature.shapes[name]), strict=False):
            # A length of 1 may be broadcast. Comparing a symbolic one would add a guard.
            if isinstance(known := lengths.get(axis, 1), int) and known == 1:
                lengths[axis] = length
    return [
        torch.empty_like(tensors[like], dtype=types[name], device=device)
        if (like := signature.like.get(name, "")) in tensors
        and tensors[like].ndim >= len(signature.results[name])
        else torch.empty(
            [lengths[a] for a in signature.results[name]],
            dtype=types[name],
            device=device,
        )
        for name in op.results
    ]
