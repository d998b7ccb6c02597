"""An op as a node of PyTorch's autograd."""

# mypy: disable-error-code="misc"

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from nonlin import _core
from nonlin._array.snapshots import snapshot, with_own_fields
from nonlin._interop.torch import memory, modes, preferred, private
from nonlin._interop.torch.derivatives import by_autograd, by_torch_func
from nonlin._ops import derivatives
from nonlin._ops.activations.catalog import identity
from nonlin._ops.op import OUT, Op, Values

Tensors = Sequence[torch.Tensor]


class Call(NamedTuple):
    """All of a call but its tensors, which autograd has to be given one by one."""

    op: Op
    #: Of the tensors.
    names: Sequence[str]
    others: Values

    def values(self, tensors: Tensors) -> dict[str, Any]:
        return dict(zip(self.names, tensors, strict=True), **self.others)

    def need(self, tensors: Tensors) -> list[str]:
        return [name for name, t in zip(self.names, tensors, strict=True) if t.requires_grad]


def split(op: Op, values: Values) -> tuple[Call, list[torch.Tensor]]:
    tensors = {name: value for name, value in values.items() if isinstance(value, torch.Tensor)}
    others = {name: value for name, value in values.items() if name not in tensors}
    return Call(op, tuple(tensors), others), list(tensors.values())


def results_of(
    ctx: Any, call: Call, tensors: Tensors, run: Callable[[Op], Values]
) -> tuple[torch.Tensor, ...]:
    """A node's forward. `run` gives an op's results for these tensors, by name."""
    need = {
        name: t.element_size()
        for name, t in zip(call.names, tensors, strict=True)
        if t.requires_grad
    }
    early = call.op.ahead(need) if need else None
    by_name = run(early or call.op)
    results = tuple([by_name[name] for name in call.op.results])
    remember(ctx, call, tensors, results)
    if early:
        ctx.ahead = {name: by_name[name] for name in need}
    return results


def remember(ctx: Any, call: Call, tensors: Tensors, results: Tensors) -> None:
    values, ctx.need = call.values(tensors), call.need(tensors)
    to_save = derivatives.saves(call.op, values, ctx.need)
    saved = {
        name: results[0] if name == OUT else _own(call.op, name, values[name]) for name in to_save
    }
    ctx.watches, ctx.ahead = {}, None
    for name in call.op.prefers():
        if name in ctx.need and values[name] is not results[0]:
            ctx.watches[name] = preferred.Watch(values[name])
            saved[name] = preferred.to_save(values[name])
    ctx.saved, saved_tensors = split(with_own_fields(call.op), saved)
    ctx.save_for_backward(*saved_tensors)
    ctx.set_materialize_grads(False)
    ctx.names, ctx.backend = call.names, _core.backend_choice.get()


def _own(op: Op, name: str, value: Any) -> Any:
    """Autograd notices a write only to a tensor."""
    return value if isinstance(value, torch.Tensor) else snapshot(op.function, name, value)


def gradients(ctx: Any, incoming: Sequence[torch.Tensor | None]) -> list[torch.Tensor | None]:
    """One for each tensor of the call. Autograd undoes broadcasting and promotion."""
    op = ctx.saved.op
    found: Values = {}
    given = {n: dy for n, dy in zip(op.results, incoming, strict=True) if dy is not None}
    if given:
        context = derivatives.settings_of(op, ctx.backend)
        saved = ctx.saved.values(ctx.saved_tensors)
        if ctx.watches:
            saved = context.run(preferred.to_use, op, saved, ctx.watches)
        of_formula = by_torch_func if private.is_under_torch_func() else by_autograd
        ahead, ctx.ahead = ctx.ahead, None
        # Those are constants, and have no room for a batch.
        if ahead and not (
            torch.is_grad_enabled() or private.dual_level() >= 0 or private.is_wrapper(given[OUT])
        ):
            found = {
                name: context.run(_scaled, op, part, given[OUT]) for name, part in ahead.items()
            }
        else:
            found = context.run(derivatives.gradients, op, given, saved, ctx.need, of_formula)
    return [found.get(name) for name in ctx.names]


def _scaled(op: Op, gradient: torch.Tensor, dloss: torch.Tensor) -> torch.Tensor:
    """In place, since it may be as large as a weight. A second backward computes its own."""
    if modes.is_watched() or type(dloss) not in modes.PLAIN_TYPES:
        gradient = gradient * dloss
    elif not dloss.is_cpu or dloss.item() != 1:
        gradient.mul_(dloss)
    return identity(gradient) if op.flush else gradient


class Nonlin(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Call, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return results_of(ctx, call, tensors, lambda op: memory.run(op, call.values(tensors), {}))

    @staticmethod
    def backward(ctx: Any, *incoming: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        return None, *gradients(ctx, incoming)


class NonlinInPlace(Nonlin):
    """For an op that takes x alone, and does not save it."""

    @staticmethod
    def forward(ctx: Any, call: Call, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        (x,) = tensors
        memory.run(call.op, {"x": x}, {OUT: x})
        ctx.mark_dirty(x)
        remember(ctx, call, tensors, tensors)
        return tensors
