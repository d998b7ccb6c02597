"""Tensors: their device runs the op, or the graph that is being captured records it."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import numpy as np

from nonlin._array.snapshots import snapshot, with_own_fields
from nonlin._array.types import Array, is_float_type
from nonlin._device.device import Device
from nonlin._device.gpu import device_named, mixed_devices
from nonlin._ops.op import OUT, Op, Values
from nonlin._ops.plans import Finish, Kind, Run, observed
from nonlin._tensor import tracing
from nonlin._tensor.tape import Node, Saved, is_shared, is_taping, note_writes
from nonlin._tensor.tensor import Tensor

#: A copy of so many elements takes less time than finding out whether one is needed.
_CHEAP_TO_COPY = 1024


def call(op: Op, values: Values, outs: Values) -> dict[str, Any]:
    device = _shared_device(op.function, values, outs)
    taped = values.items() if is_taping.get() else ()
    parents = {name: v._node for name, v in taped if isinstance(v, Tensor) and v._node}
    op = with_own_fields(op) if parents or tracing.current.get() else op
    to_save = _to_save(op, values, parents)
    for name, out in outs.items():
        if isinstance(out, Tensor) and is_taping.get():
            _check_can_take(op.function, name, out, is_taped=bool(parents))

    # Before the call, which may overwrite them.
    saved = {name: save(op.function, name, values[name]) for name, save in _savers(op, to_save)}
    inputs, targets = _arrays(values), _arrays(outs)
    need = {name: node.dtype.itemsize for name, node in parents.items()}
    to_run = op.with_residuals(need) if need else op
    if trace := tracing.current.get():
        trace.note_nodes(value._node for value in values.values() if isinstance(value, Tensor))
        plain = [
            {n for n, v in group.items() if not isinstance(v, Tensor)} for group in (values, outs)
        ]
        trace.note_saved(saved.values())
        results = trace.run(to_run, device, inputs, targets, *plain)
    else:
        for array in (*inputs.values(), *targets.values()):
            tracing.refuse_stray(op.function, array)
        results = to_run.compute(device, inputs, targets)
        note_writes(op.function, [results[name] for name in outs])
    residuals = {n: a for n, a in results.items() if to_run is not op and n not in op.results}
    results = {name: array for name, array in results.items() if name not in residuals}
    if OUT in to_save:
        saved[OUT] = Saved(op.function, OUT, results[OUT], results[OUT])
        if trace:
            trace.note_saved([saved[OUT]])

    returned: dict[str, Any] = {}
    for name, array in results.items():
        node = None
        if parents and is_float_type(array.dtype):
            node = Node(array, op, parents, saved, name, None if returned else residuals)
        returned[name] = out = outs[name] if name in outs else Tensor._of(array)
        # A leaf stays a parameter. Any other tensor is now this op's result.
        if isinstance(out, Tensor) and not (out._node and out._node.op is None):
            out._node = node
    if (runs := observed.get()) is not None and (len(results) == 1 or not parents):
        runs.append(Run(_TensorKind(bool(parents)), to_run, values, outs, returned))
    return returned


@dataclass
class _TensorKind(Kind):
    is_taped: bool

    def array_of(self, operand: Any) -> Any:
        return operand._array if isinstance(operand, Tensor) else operand

    def writer(self, out: Any) -> Callable[[Any], bool] | None:
        """A write that changes a node takes the long way."""
        return _takes_plain_write if isinstance(out, Tensor) and not self.is_taped else None

    def finish(self, run: Run) -> Finish:
        of, function, values, count = Tensor._of, run.op.function, run.values, len(run.results)
        written = [place for place, name in enumerate(run.results) if name in run.outs]

        def with_writes(made: tuple[Any, ...], *_: object) -> list[Tensor]:
            note_writes(function, [made[place]._array for place in written])
            return [made[at] if at in written else of(made[at]) for at in range(count)]

        node = next(iter(run.results.values()))._node
        if node is None or written:
            return with_writes if written else lambda arrays, *_: list(map(of, arrays[:count]))
        op, result, residuals = node.op, node.result, list(node.residuals)
        places = {name: place for place, name in enumerate(values)}
        taped = [(name, places[name]) for name in node.parents]
        to_save = _to_save(op, values, node.parents)
        tensors = [(n, places[n]) for n in to_save if isinstance(values.get(n), Tensor)]
        rest = [name for name in to_save if name not in dict(tensors)]
        savers = [(name, save, places[name]) for name, save in _savers(op, rest)]
        saves_result = OUT in to_save

        def with_node(arrays: tuple[Array, ...], *given: Any) -> list[Tensor]:
            array, parents, saved = arrays[0], {}, {}
            for name, place in taped:
                parents[name] = given[place]._node
            for name, place in tensors:
                held = given[place]._array
                saved[name] = Saved(function, name, held, held)
            for name, save, place in savers:
                saved[name] = save(function, name, given[place])
            if saves_result:
                saved[OUT] = Saved(function, OUT, array, array)
            kept = dict(zip(residuals, arrays[1:], strict=False)) if residuals else None
            return [of(array, Node(array, op, parents, saved, result, kept))]

        return with_node


def _takes_plain_write(out: Tensor) -> bool:
    return bool(out._array.flags.writeable and (out._node is None or out._node.op is None))


def _to_save(op: Op, values: Values, parents: Collection[str]) -> Collection[str]:
    return op.saves(values, parents) if parents and op.by_formula != op.results else ()


def _savers(op: Op, to_save: Collection[str]) -> list[tuple[str, Callable[..., Saved]]]:
    """The values that the tape keeps, each with the function that keeps it."""
    savers: list[tuple[str, Callable[..., Saved]]] = [(n, _saved) for n in to_save if n != OUT]
    return savers + [(name, _preferred) for name in (op.prefers() if OUT in to_save else ())]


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
        return Saved(function, name, value._array, value._array)
    array = value if isinstance(value, np.ndarray) else None
    return Saved(function, name, snapshot(function, name, value), array)


def _preferred(function: str, name: str, value: Tensor) -> Saved:
    array = value._array
    saved = Saved(function, name, array, array)
    saved.is_preferred = True
    if tracing.current.get():  # No other library runs during a replay.
        return saved
    if type(array) is np.ndarray and array.size <= _CHEAP_TO_COPY:
        saved.value = array.copy("K")
    elif is_shared(array):
        saved.keep_copy()
    return saved
