"""Tensors: their device runs the op, or the graph that is being captured records it."""

from typing import Any

import numpy as np

from nonlin._array.snapshots import snapshot, with_own_fields
from nonlin._device.device import Device
from nonlin._device.gpu import device_named, mixed_devices
from nonlin._ops.op import OUT, Op, Values
from nonlin._tensor import tracing
from nonlin._tensor.tape import Node, Saved, is_shared, is_taping, note_writes
from nonlin._tensor.tensor import Tensor


def call(op: Op, values: Values, outs: Values) -> dict[str, Any]:
    device = _shared_device(op.function, values, outs)
    taped = values.items() if is_taping.get() else ()
    parents = {name: v._node for name, v in taped if isinstance(v, Tensor) and v._node}
    op = with_own_fields(op) if parents or tracing.current.get() else op
    to_save = op.saves(values, parents) if parents and op.by_formula != op.results else ()
    for name, out in outs.items():
        if isinstance(out, Tensor) and is_taping.get():
            _check_can_take(op.function, name, out, is_taped=bool(parents))

    # Before the call, which may overwrite them.
    saved = {name: _saved(op.function, name, values[name]) for name in to_save if name != OUT}
    if OUT in to_save:
        saved |= {name: _preferred(op.function, name, values[name]) for name in op.prefers()}
    inputs, targets = _arrays(values), _arrays(outs)
    if trace := tracing.current.get():
        trace.note_nodes(value._node for value in values.values() if isinstance(value, Tensor))
        plain = [
            {n for n, v in group.items() if not isinstance(v, Tensor)} for group in (values, outs)
        ]
        trace.note_saved(saved.values())
        results = trace.run(op, device, inputs, targets, *plain)
    else:
        for array in (*inputs.values(), *targets.values()):
            tracing.refuse_stray(op.function, array)
        results = op.run(device, inputs, targets)
        note_writes(op.function, [results[name] for name in outs])
    if OUT in to_save:
        saved[OUT] = _saved(op.function, OUT, Tensor._of(results[OUT]))
        if trace:
            trace.note_saved([saved[OUT]])

    returned = {}
    for name, array in results.items():
        node = Node(array, op, parents, saved, name) if parents else None
        returned[name] = out = outs[name] if name in outs else Tensor._of(array)
        # A leaf stays a parameter. Any other tensor is now this op's result.
        if isinstance(out, Tensor) and not (out._node and out._node.op is None):
            out._node = node
    return returned


def _arrays(values: Values) -> dict[str, Any]:
    return {name: v._array if isinstance(v, Tensor) else v for name, v in values.items()}


def _shared_device(function: str, values: Values, outs: Values) -> Device:
    shared = None
    for name, value in (*outs.items(), *values.items()):
        if isinstance(value, Tensor):
            if shared not in (None, device := value.device):
                raise mixed_devices(function, name, device, str(shared))
            shared = device
    return device_named(shared)


def _check_can_take(function: str, name: str, out: Tensor, *, is_taped: bool) -> None:
    is_leaf = out._node is not None and out._node.op is None
    changes_node = is_taped or (out._node is not None and not is_leaf)
    if changes_node and (is_leaf or len(out._views or ()) > 1):
        what = "requires a gradient of its own" if is_leaf else "shares its memory with views"
        raise ValueError(
            f"{function}: {name} {what}, so the tape could not follow the write; "
            "expected another tensor, or assign() or no_grad()"
        )


def _saved(function: str, name: str, value: Any) -> Saved:
    if isinstance(value, Tensor):
        return Saved(function, name, value.detach(), value._array)
    array = value if isinstance(value, np.ndarray) else None
    return Saved(function, name, snapshot(function, name, value), array)


def _preferred(function: str, name: str, value: Tensor) -> Saved:
    saved = _saved(function, name, value)
    saved.is_preferred = True
    # No other library runs during a replay.
    if is_shared(value._array) and not tracing.current.get():
        saved.keep_copy()
    return saved
