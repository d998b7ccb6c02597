"""Gradients, by walking the tape backwards."""

import itertools
from collections import ChainMap
from collections.abc import Iterable, Mapping
from typing import Any

from nonlin import _core
from nonlin._ops.dispatch import apply, call
from nonlin._ops.flush import flush_subnormals
from nonlin._ops.op import OUT, first_order_only
from nonlin._ops.tensor_math.arithmetic import Binary
from nonlin._ops.tensor_math.moves import Copy, Separate
from nonlin._tensor import tracing
from nonlin._tensor.tape import Node, Saved, no_grad
from nonlin._tensor.tensor import Tensor


def grad(output: Tensor, inputs: Iterable[Tensor] | Tensor, dy: Any = None) -> tuple[Tensor, ...]:
    """The gradient of `output` for each of `inputs`, in that input's shape, type and device.

    `dy` broadcasts to the shape of `output`, and may be left out if that has one element. An input
    that `output` does not depend on gets zeros. The results are not taped.
    """
    if not isinstance(inputs, Iterable):
        inputs = [inputs]
    inputs = list(inputs)
    last = _node_of("output", output)
    wanted = [_node_of(f"inputs[{index}]", tensor) for index, tensor in enumerate(inputs)]
    if dy is None and output.size != 1:
        raise ValueError(f"grad: output has shape {output.shape}; expected one element, or a dy")
    if trace := tracing.current.get():
        trace.note_nodes([last, *wanted])

    # Each op's gradients are flushed or not as the op was.
    with no_grad(), flush_subnormals(False):
        found = _walk(last, _copy(1.0 if dy is None else dy, output), set(wanted))
        by_device: dict[str, dict[str, Tensor]] = {}
        for index, (node, tensor) in enumerate(zip(wanted, inputs, strict=True)):
            gradient = found[node] if node in found else _copy(0.0, tensor)
            by_device.setdefault(tensor.device, {})[str(index)] = gradient
        # A sum hands the same gradient to both sides, but each result needs its own memory.
        gradients = ChainMap(*(call(Separate(), group, {}) for group in by_device.values()))
    return tuple(gradients[str(index)] for index in range(len(inputs)))


def _node_of(name: str, tensor: object) -> Node:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"grad: {name} is a {type(tensor).__name__}; expected a Tensor")
    if tensor._node is None:
        raise ValueError(
            f"grad: {name} needs no gradient; expected a Tensor made with requires_grad=True, "
            "or computed from one outside no_grad()"
        )
    return tensor._node


def _copy(value: Any, like: Tensor) -> Tensor:
    copied: Tensor = apply(
        Copy("grad", like.dtype, ("dy", "output")), {"value": value, "like": like}
    )
    return copied


def _between(last: Node, wanted: set[Node]) -> list[Node]:
    """The nodes on a path from a wanted one to `last`, the latest first."""
    reached, stack = {last}, [last]
    while stack:
        unseen = set(stack.pop().parents.values()) - reached
        reached |= unseen
        stack += unseen
    path: dict[Node, None] = {}
    for node in sorted(reached, key=lambda node: node.number):
        if node in wanted or any(parent in path for parent in node.parents.values()):
            path[node] = None
    return list(reversed(path))


def _walk(last: Node, dy: Tensor, wanted: set[Node]) -> dict[Node, Tensor]:
    path = _between(last, wanted)
    on_path, gradients = set(path), {last: dy}
    # A sum of gradients is flushed only if each of its terms is.
    unflushed: set[Node] = set()
    del dy  # Each gradient is freed once it is used.
    # The results of one call share their parents, and take one backward together.
    for _, results in itertools.groupby(path, lambda node: id(node.parents)):
        incoming = {}
        for node in results:  # It ends at the call's first.
            if node in gradients:
                incoming[node.result] = gradients[node] if node in wanted else gradients.pop(node)
        need = [name for name, parent in node.parents.items() if parent in on_path]
        if not incoming or node.op is None or not need:
            continue
        if incoming.keys() & node.op.by_formula or any(n in need for n in node.op.third_order_in):
            raise first_order_only(node.op)
        _core.flush_choice.set(bool(node.op.flush))
        saved = _saved_values(node)
        residuals = {name: Tensor._of(array) for name, array in node.take_residuals().items()}
        if not residuals.keys() & need:
            parts = dict(node.op.gradients(incoming, saved | residuals, need))
        elif list(incoming) == [node.result]:
            parts = {name: _scaled(residuals[name], incoming[node.result]) for name in need}
        else:  # They are the loss's alone.
            parts = dict(node.op.gradients(incoming, saved, need))
        del saved, residuals, incoming
        for name in filter(parts.__contains__, need):
            parent = node.parents[name]
            if not node.op.flush:
                unflushed.add(parent)
            _core.flush_choice.set(parent not in unflushed)
            part = _fitted(parts.pop(name), parent)
            gradients[parent] = gradients[parent] + part if parent in gradients else part
            del part
    return gradients


def _scaled(gradient: Tensor, dloss: Tensor) -> Any:
    """In place, since a later walk computes its own. A replay has to keep it."""
    out = None if tracing.current.get() else gradient
    return apply(Binary("multiply"), {"a": gradient, "b": dloss}, out)


def _saved_values(node: Node) -> dict[str, Any]:
    trace = tracing.current.get()
    recorded: Mapping[Saved, str] = trace.overwritten if trace else {}
    preferred = [saved for saved in node.saved.values() if saved.is_preferred]
    if preferred and not any(saved.overwritten_by or saved in recorded for saved in preferred):
        used = [saved for saved in node.saved.values() if saved.name != OUT]
    else:
        used = [saved for saved in node.saved.values() if not saved.is_preferred]
    for saved in used:
        saved.check(recorded.get(saved))
        if trace and node.number < trace.first_node:
            if saved.is_preferred:  # A replay cannot change over to the result.
                tracing.refuse_stray("grad", saved.array)
                saved.keep_copy()
            else:
                trace.saved_outside.add(saved)
    return {
        saved.name: Tensor._of(trace.recalled(saved, saved.value) if trace else saved.value)
        if saved.is_tensor
        else saved.value
        for saved in used
    }


def _fitted(gradient: Tensor, node: Node) -> Tensor:
    """Undoes broadcasting and promotion."""
    if gradient.shape != node.shape:
        padded = (1,) * (gradient.ndim - len(node.shape)) + node.shape
        if axes := tuple(i for i, length in enumerate(gradient.shape) if length != padded[i]):
            gradient = gradient.sum(axes)
        gradient = gradient.reshape(node.shape, allowzero=True)
    return gradient if gradient.dtype == node.dtype else Tensor(gradient, dtype=node.dtype)
