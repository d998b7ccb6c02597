"""An op as a node of PyTorch's autograd."""

# mypy: disable-error-code="misc"

import functools
import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from nonlin import _core
from nonlin._array.snapshots import snapshot, with_own_fields
from nonlin._interop.torch import modes, preferred, private
from nonlin._interop.torch.derivatives import by_autograd, by_torch_func
from nonlin._interop.torch.plans import TorchKind
from nonlin._ops import derivatives
from nonlin._ops.activations.catalog import identity
from nonlin._ops.op import OUT, Op, Values
from nonlin._ops.plans import keep_unplanned, observed, planned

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


class Step(NamedTuple):
    """What a backward has to know of its call."""

    op: Op
    backend: str | None
    #: The names of the values, of those that want a gradient, and of the saved tensors.
    names: tuple[str, ...]
    need: tuple[str, ...]
    saved: tuple[str, ...]
    #: If Op.prefers has added to those, the names of the ones that are no copies.
    watched: tuple[str, ...] | None
    residuals: tuple[str, ...]


_core.key_by_identity(Step)


@dataclass(slots=True)
class Node:
    """What to keep of a call. It holds no array, so a plan can use it again.

    A place counts through the op's results and residuals, and then back from the last value.
    """

    step: Step
    is_in_place: bool
    #: From the items at all places, a tuple of these.
    outputs: Callable[[Any], Any]
    residuals: Callable[[Any], Any]
    saved: Callable[[Any], Any]
    #: The places of Op.prefers, and of the values to save that are no tensors.
    preferred: tuple[int, ...]
    copied: Mapping[str, int]


def _getter(places: Collection[int]) -> Callable[[Any], Any]:
    """Unlike operator.itemgetter, it makes a tuple even of one item or none."""
    if len(places) > 1:
        return operator.itemgetter(*places)
    return operator.itemgetter(next((slice(p, p + 1 or None) for p in places), slice(0)))


def item_sizes(values: Values) -> dict[str, int]:
    """Of those that require a gradient."""
    tensors = ((n, value) for n, value in values.items() if isinstance(value, torch.Tensor))
    return {name: tensor.element_size() for name, tensor in tensors if tensor.requires_grad}


def recorded(op: Op, values: Values, compute: Callable[[Op], Values]) -> dict[str, Any]:
    """The op's results, with their node. `compute` runs an op on these values, below autograd."""
    need = item_sizes(values)
    results = dict.fromkeys(op.results) | dict(compute(op.with_residuals(need)))
    places = {name: place for place, name in enumerate(results)}
    given = {name: place for place, name in enumerate(values, -len(values))}
    to_save = {n: (places | given)[n] for n in derivatives.saves(op, values, need, results)}
    is_in_place = results[op.results[0]] is values.get("x")
    prefers = {name: given[name] for name in op.prefers() if name in need and not is_in_place}
    watched = tuple(name for name in prefers if type(values[name]) in modes.PLAIN_TYPES)
    copied = {
        name: place
        for name, place in to_save.items()
        if name in values and not isinstance(values[name], torch.Tensor)
    }
    saved = {name: place for name, place in to_save.items() if name not in copied} | prefers
    residuals = {n: at for n, at in places.items() if n not in op.results and saved.get(n) != at}
    step = Step(
        with_own_fields(op), _core.backend_choice.get(), tuple(values), tuple(need), tuple(saved),
        watched if prefers else None, tuple(residuals),
    )  # fmt: skip
    node = Node(
        step, is_in_place, _getter(range(len(op.results))), _getter(residuals.values()),
        _getter(saved.values()), tuple(prefers.values()), copied,
    )  # fmt: skip
    outputs = _attach(node, tuple(results.values()), *values.values())
    if (runs := observed.get()) and runs[-1] and isinstance(kind := runs[-1].kind, TorchKind):
        kind.attach, runs[-1].results = functools.partial(_attach, node), results
    return dict(zip(op.results, outputs, strict=True))


class Nonlin(torch.autograd.Function):
    """It is given results that have been computed already, as those of a plan are.

    Both methods run between kernels that have emptied the CPU's caches, where each line costs about
    a microsecond. So all that depends on the call alone is decided in its Node or by its plan.
    """

    @staticmethod
    def forward(ctx: Any, node: Node, results: tuple[Any, ...], *values: Any) -> Any:
        watches: Sequence[preferred.Watch] = ()
        every, copies = results + values, None
        if node.preferred:
            every, watches = preferred.to_save(every, node.preferred)
        if node.copied:
            copies = _copies(node, every)
        if node.is_in_place:
            ctx.mark_dirty(results[0])
        ctx.kept = node.step, watches, copies, node.residuals(every)
        ctx.to_save, ctx.materialize_grads = node.saved(every), False
        return node.outputs(every)

    @staticmethod
    def backward(ctx: Any, *incoming: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        """Autograd undoes broadcasting and promotion."""
        (step, watches, copies, residuals), saved = ctx.kept, ctx.saved_tensors
        if residuals:
            ctx.kept = step, watches, copies, ()
        is_written = bool(watches) and not all(map(preferred.Watch.is_unchanged, watches))
        return _gradients(step, incoming, saved, copies, residuals, is_written)


_attach = private.plain_apply(Nonlin)


def _copies(node: Node, every: Sequence[Any]) -> Values:
    """Autograd notices a write only to a tensor."""
    function = node.step.op.function
    return {name: snapshot(function, name, every[place]) for name, place in node.copied.items()}


def _is_first_order(dy: torch.Tensor) -> bool:
    return not (torch.is_grad_enabled() or private.dual_level() >= 0 or private.is_wrapper(dy))


@planned
def _gradients(
    step: Step,
    incoming: tuple[torch.Tensor | None, ...],
    tensors: Tensors,
    copies: Values | None,
    residuals: Tensors,
    is_written: bool,
) -> tuple[torch.Tensor | None, ...]:
    if incoming[0] is not None and incoming[0].is_sparse:  # As from a sparse embedding.
        keep_unplanned()
        incoming = incoming[0].to_dense(), *incoming[1:]
    op, dy, saved = step.op, incoming[0], dict(zip(step.saved, tensors, strict=True))
    run = derivatives.settings_of(op, step.backend).run
    if is_written:
        saved = {OUT: saved[OUT]}
    elif step.watched is not None:
        saved = preferred.to_use(op, step.backend, saved, step.watched)
    # They are constants, and have no room for a batch.
    if residuals and dy is not None and _is_first_order(dy):
        named = dict(zip(step.residuals, residuals, strict=True))
        if named.keys().isdisjoint(step.need):
            saved |= named
        elif all(other is None for other in incoming[1:]):  # They are the loss's alone.
            keep_unplanned()
            scaled = {name: run(_scaled, op, part, dy) for name, part in named.items()}
            return None, None, *map(scaled.get, step.names)
    found: Values = {}
    if given := {n: dy for n, dy in zip(op.results, incoming, strict=True) if dy is not None}:
        of_formula = by_torch_func if private.is_under_torch_func() else by_autograd
        saved.update(copies or {})
        found = run(derivatives.gradients, op, given, saved, step.need, of_formula)
    return None, None, *map(found.get, step.names)


def _scaled(op: Op, gradient: torch.Tensor, dloss: torch.Tensor) -> torch.Tensor:
    """In place, since it may be as large as a weight. A second backward computes its own."""
    if modes.is_watched() or type(dloss) not in modes.PLAIN_TYPES:
        gradient = gradient * dloss
    elif not dloss.is_cpu or dloss.item() != 1:
        gradient.mul_(dloss)
    return identity(gradient) if op.flush else gradient
