"""An op as a node of PyTorch's autograd."""

# mypy: disable-error-code="misc"

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from nonlin import _core
from nonlin._array.snapshots import snapshot, with_own_fields
from nonlin._interop.torch import modes, preferred, private
from nonlin._interop.torch.derivatives import by_autograd, by_torch_func
from nonlin._interop.torch.plans import TorchKind
from nonlin._ops import derivatives
from nonlin._ops.activations.catalog import identity
from nonlin._ops.op import Op, Values
from nonlin._ops.plans import observed, planned

Tensors = Sequence[torch.Tensor]


class Call(NamedTuple):
    """All of a call but its tensors, which an operator or a transform takes one by one."""

    op: Op
    #: Of the tensors.
    names: Sequence[str]
    others: Values

    def values(self, tensors: Tensors) -> dict[str, Any]:
        return dict(zip(self.names, tensors, strict=True), **self.others)


def split(op: Op, values: Values) -> tuple[Call, list[torch.Tensor]]:
    tensors = {name: value for name, value in values.items() if isinstance(value, torch.Tensor)}
    others = {name: value for name, value in values.items() if name not in tensors}
    return Call(op, tuple(tensors), others), list(tensors.values())


class Node(NamedTuple):
    """What a backward has to know of a call. It holds no array, so a plan can use it again.

    A place counts through the op's results and residuals, and then back from the last value.
    """

    op: Op
    backend: str | None
    #: Of the values, and of those that will want a gradient.
    names: tuple[str, ...]
    need: tuple[str, ...]
    outputs: tuple[int, ...]
    is_in_place: bool
    residuals: Mapping[str, int]
    #: The tensors to save, those of Op.prefers among them, and the other values to save.
    saved: Mapping[str, int]
    watched: Mapping[str, int]
    copied: Mapping[str, int]


def item_sizes(values: Values) -> dict[str, int]:
    """Of those that require a gradient."""
    tensors = ((n, value) for n, value in values.items() if isinstance(value, torch.Tensor))
    return {name: tensor.element_size() for name, tensor in tensors if tensor.requires_grad}


def recorded(op: Op, values: Values, compute: Callable[[Op], Values]) -> dict[str, Any]:
    """The op's results, with their node. `compute` runs an op on these values, below autograd."""
    need = item_sizes(values)
    results = compute(op.with_residuals(need))
    places = {name: place for place, name in enumerate(results)}
    given = {name: place for place, name in enumerate(values, -len(values))}
    to_save = {n: (places | given)[n] for n in derivatives.saves(op, values, need, results)}
    is_in_place = results[op.results[0]] is values.get("x")
    watched = {name: given[name] for name in op.prefers() if name in need and not is_in_place}
    copied = {
        name: place
        for name, place in to_save.items()
        if name in values and not isinstance(values[name], torch.Tensor)
    }
    node = Node(
        with_own_fields(op),
        _core.backend_choice.get(),
        tuple(values),
        tuple(need),
        tuple(places[name] for name in op.results),
        is_in_place,
        {name: place for name, place in places.items() if name not in (*op.results, *to_save)},
        {name: place for name, place in to_save.items() if name not in copied} | watched,
        watched,
        copied,
    )
    outputs = _attach(node, tuple(results.values()), *values.values())
    if (runs := observed.get()) and isinstance(kind := runs[-1].kind, TorchKind):
        kind.attach = functools.partial(_attach, node)
    return dict(zip(op.results, outputs, strict=True))


class Nonlin(torch.autograd.Function):
    """It is given results that have been computed already, as those of a plan are."""

    @staticmethod
    def forward(ctx: Any, node: Node, results: Tensors, *values: Any) -> tuple[torch.Tensor, ...]:
        every, watches, copies, residuals = [*results, *values], {}, {}, {}
        for name, place in node.watched.items():
            watches[name] = preferred.Watch(every[place])
            every[place] = preferred.to_save(every[place])
        for name, place in node.copied.items():  # Autograd notices a write only to a tensor.
            copies[name] = snapshot(node.op.function, name, every[place])
        for name, place in node.residuals.items():
            residuals[name] = every[place]
        if node.is_in_place:
            ctx.mark_dirty(results[0])
        ctx.kept = node, watches, copies, residuals
        ctx.save_for_backward(*map(every.__getitem__, node.saved.values()))
        ctx.set_materialize_grads(False)
        return tuple(map(every.__getitem__, node.outputs))

    @staticmethod
    def backward(ctx: Any, *incoming: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        """Autograd undoes broadcasting and promotion."""
        node, watches, copies, residuals = ctx.kept
        op, dy, saved = node.op, incoming[0], dict(zip(node.saved, ctx.saved_tensors, strict=True))
        if watches:
            saved = preferred.to_use(op, node.backend, saved, watches)
        if residuals:
            ctx.kept = node, watches, copies, {}
        # They are constants, and have no room for a batch.
        if residuals and dy is not None and _is_first_order(dy):
            if residuals.keys().isdisjoint(node.need):
                saved |= residuals
            elif all(other is None for other in incoming[1:]):  # They are the loss's alone.
                run = derivatives.settings_of(op, node.backend).run
                found = {name: run(_scaled, op, part, dy) for name, part in residuals.items()}
                return None, None, *map(found.get, node.names)
        return _gradients(op, node.backend, node.names, node.need, incoming, saved | copies)


_attach = private.plain_apply(Nonlin)


def _is_first_order(dy: torch.Tensor) -> bool:
    return not (torch.is_grad_enabled() or private.dual_level() >= 0 or private.is_wrapper(dy))


@planned
def _gradients(
    op: Op,
    backend: str | None,
    names: tuple[str, ...],
    need: tuple[str, ...],
    incoming: tuple[torch.Tensor | None, ...],
    saved: Values,
) -> tuple[torch.Tensor | None, ...]:
    found: Values = {}
    if given := {n: dy for n, dy in zip(op.results, incoming, strict=True) if dy is not None}:
        of_formula = by_torch_func if private.is_under_torch_func() else by_autograd
        settings = derivatives.settings_of(op, backend)
        found = settings.run(derivatives.gradients, op, given, saved, need, of_formula)
    return None, None, *map(found.get, names)


def _scaled(op: Op, gradient: torch.Tensor, dloss: torch.Tensor) -> torch.Tensor:
    """In place, since it may be as large as a weight. A second backward computes its own."""
    if modes.is_watched() or type(dloss) not in modes.PLAIN_TYPES:
        gradient = gradient * dloss
    elif not dloss.is_cpu or dloss.item() != 1:
        gradient.mul_(dloss)
    return identity(gradient) if op.flush else gradient
