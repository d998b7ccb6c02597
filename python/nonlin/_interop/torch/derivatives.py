"""How PyTorch differentiates an op's formula."""

from collections.abc import Collection
from typing import Any

import torch

from nonlin._interop.torch.memory import as_tensor
from nonlin._interop.torch.results import result_type
from nonlin._ops.op import Op, Values


def _as_arguments(op: Op, saved: Values, like: torch.Tensor) -> dict[str, torch.Tensor]:
    dtype = torch.promote_types(result_type(like), torch.float32)
    tensors = {n: as_tensor(op.function, n, v).to(like.device) for n, v in saved.items()}
    indices = op.signature({name: tuple(t.shape) for name, t in tensors.items()}).indices
    # Views make the derivatives partial, where one argument is another or depends on it.
    return {
        name: t.long() if name in indices else t.to(dtype).view_as(t) for name, t in tensors.items()
    }


def by_autograd(op: Op, incoming: Values, saved: Values, need: Collection[str]) -> dict[str, Any]:
    keeps_graph, like = torch.is_grad_enabled(), next(iter(incoming.values()))
    with torch.enable_grad(), torch.autocast(like.device.type, enabled=False):
        tensors = _as_arguments(op, saved, like)
        results = op.formula(torch, tensors)
        names = [name for name in incoming if results[name].requires_grad]
        if not names:
            return {}
        found = torch.autograd.grad(
            [results[name] for name in names],
            [tensors[name] for name in need],
            [incoming[name] for name in names],
            create_graph=keeps_graph,
            allow_unused=True,
        )
    return dict(zip(need, found, strict=True))


def by_torch_func(op: Op, incoming: Values, saved: Values, need: Collection[str]) -> dict[str, Any]:
    """For saved tensors that autograd does not follow, as those of a transform."""
    like = next(iter(incoming.values()))
    with torch.autocast(like.device.type, enabled=False):
        tensors = _as_arguments(op, saved, like)

        def formula(varied: Values) -> Values:
            results = op.formula(torch, {**tensors, **varied})
            return {name: results[name] for name in incoming}

        results, backward = torch.func.vjp(formula, {name: tensors[name] for name in need})[:2]
        found: dict[str, Any] = backward(
            {name: dy.to(results[name].dtype) for name, dy in incoming.items()}
        )[0]
    return found
