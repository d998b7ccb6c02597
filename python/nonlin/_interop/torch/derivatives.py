"""An op's gradients for autograd: from other ops, or by differentiating its formula."""

from collections.abc import Collection
from typing import Any, NoReturn

import torch

from nonlin._interop.torch.memory import as_tensor
from nonlin._interop.torch.results import result_type
from nonlin._ops.op import Op, Values


def saves(op: Op, values: Collection[str], need: Collection[str]) -> Collection[str]:
    least = op.saves(values, need)  # This refuses what can have no gradient.
    return values if op.by_formula else least


def gradients(op: Op, incoming: Values, saved: Values, need: Collection[str]) -> Values:
    """`incoming` has a gradient for some of the op's results, by name."""
    by_formula = {name: dy for name, dy in incoming.items() if name in op.by_formula}
    found = _of_formula(op, by_formula, saved, need) if by_formula else {}
    if others := {name: dy for name, dy in incoming.items() if name not in by_formula}:
        for name, part in op.gradients(others, saved, need).items():
            found[name] = part if found.get(name) is None else part + found[name]
    return {name: found[name] for name in need if name in found}


def fenced(op: Op, values: Values) -> Values:
    """The values of a call, with an error on any path that would take a third derivative.

    Refusing the whole call would also refuse hvp(), which differentiates it for ddx alone.
    """
    return {
        name: _ThirdOrder.apply(op.function, value)
        if name in op.third_order_in and getattr(value, "requires_grad", False)
        else value
        for name, value in values.items()
    }


class _ThirdOrder(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, function: str, point: torch.Tensor) -> torch.Tensor:
        ctx.function = function
        return point

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> NoReturn:
        raise NotImplementedError(
            f"{ctx.function}: a third derivative was asked for; expected at most the second"
        )


def _of_formula(op: Op, incoming: Values, saved: Values, need: Collection[str]) -> dict[str, Any]:
    keeps_graph, like = torch.is_grad_enabled(), next(iter(incoming.values()))
    dtype = torch.promote_types(result_type(like), torch.float32)
    with torch.enable_grad(), torch.autocast(like.device.type, enabled=False):
        tensors = {n: as_tensor(op.function, n, v).to(like.device) for n, v in saved.items()}
        indices = op.signature({name: tuple(t.shape) for name, t in tensors.items()}).indices
        # Views make the derivatives partial, where one argument is another or depends on it.
        tensors = {
            name: t.long() if name in indices else t.to(dtype).view_as(t)
            for name, t in tensors.items()
        }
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
