"""An op for each entry of a batch, where no kernel takes them together."""

import sys
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

from nonlin._array.types import Array
from nonlin._device.device import Device, Host
from nonlin._device.recording import Recording
from nonlin._ops import dispatch
from nonlin._ops.op import OUT, Op, Underived, Values
from nonlin._ops.plans import keep_unplanned
from nonlin._ops.signature import Axes, Shapes, Signature


def _of_the_op(member: str) -> Any:
    return property(lambda looped: getattr(looped.op, member))


@dataclass
class Looped(Op):
    """Its library sees a single call, and so has one step to run, differentiate and shard."""

    function: str
    op: Op
    #: The values that start with the batch, and the rank of an entry of each.
    ranks: Mapping[str, int]
    #: The module whose `vmap` batches the op's derivatives.
    library: str
    stored_name = "batching.Looped"
    flushes_itself = True
    results = _of_the_op("results")
    by_formula = _of_the_op("by_formula")
    third_order_in = _of_the_op("third_order_in")
    uses_library_products = _of_the_op("uses_library_products")

    def signature(self, shapes: Shapes) -> Signature:
        own = self.op.signature({n: shape[n in self.ranks :] for n, shape in shapes.items()})
        every = {axis for axes in (*own.arguments.values(), *own.results.values()) for axis in axes}
        # An entry's blocks that do not simply add up would have to be combined for each entry.
        adds_up = type(self.op).in_blocks is Op.in_blocks

        def moved(axes: Axes, has_batch: bool = False) -> Axes:
            return (0,) * has_batch + tuple(axis + 1 for axis in axes)

        return replace(
            own,
            shapes=shapes,
            arguments={n: moved(axes, n in self.ranks) for n, axes in own.arguments.items()},
            results={name: moved(axes, True) for name, axes in own.results.items()},
            reduced=moved(own.reduced if adds_up else tuple(sorted(every))),
            collapsed={axis + 1: reduced + 1 for axis, reduced in own.collapsed.items()},
            broadcast=(),
        )

    def run(self, device: Device, values: Values, outs: Values) -> dict[str, Array]:
        size = values[next(iter(self.ranks))].shape[0]
        recording = Recording(device)
        entry = {n: recording.empty(values[n].shape[1:], values[n].dtype) for n in self.ranks}
        # This checks the call, even if the batch is empty.
        like = self.op.compute(recording, {**values, **entry}, {})
        results = {n: device.empty((size, *like[n].shape), like[n].dtype) for n in self.results}
        for_each_entry(device, self.op, values, self.ranks, results)
        return results

    def saves(self, values: Collection[str], need: Collection[str]) -> Collection[str]:
        return self.op.saves(values, need)

    def gradients(self, incoming: Values, saved: Values, need: Collection[str]) -> Values:
        def of_entry(incoming: Values, own: Values) -> Values:
            found = self.op.gradients(incoming, {**saved, **own}, need)
            return {
                n: _of_rank(g, self.ranks.get(n, g.ndim)) for n, g in found.items() if n in need
            }

        own = {n: value for n, value in saved.items() if n in self.ranks or n == OUT}
        found = sys.modules[self.library].vmap(of_entry)(dict(incoming), own)
        return {name: each if name in self.ranks else each.sum(0) for name, each in found.items()}

    def formula(self, xp: Any, values: Values) -> Values:
        vmap = sys.modules[self.library].vmap
        own = {name: values[name] for name in self.ranks}
        found: Values = vmap(lambda own: dict(self.op.formula(xp, {**values, **own})))(own)
        return found


def _of_rank(gradient: Any, rank: int) -> Any:
    """It may have more or fewer axes than its value, and the batch must not meet one of those."""
    extra = gradient.ndim - rank
    return gradient.sum(tuple(range(extra))) if extra > 0 else gradient[(*[None] * -extra, ...)]


def for_each_entry(
    device: Device, op: Op, values: Values, mapped: Collection[str], results: Values
) -> None:
    """Fills the results of a checked call. They and the values in `mapped` start with the batch."""
    keep_unplanned()  # A plan would grow with the batch.
    if isinstance(device, Recording):
        return
    into, entry = _Into(op.function, op, flush=op.flush), dict(values)
    # This way, one plan runs all entries but the first few.
    is_planned = isinstance(device, Host) and not op.uses_library_products
    for index in range(next((values[name].shape[0] for name in mapped), 0)):
        for name in mapped:
            entry[name] = values[name][index, ...]
        outs = {name: result[index, ...] for name, result in results.items()}
        if is_planned:
            dispatch.call(into, entry, outs)
        else:
            into.run(device, entry, outs)


@dataclass
class _Into(Underived):
    """Writes every result over its array in `outs`, whatever `op` makes of those."""

    function: str
    op: Op
    stored_name = "batching.Into"
    flushes_itself = True

    def signature(self, shapes: Shapes) -> Signature:
        return self.op.signature(shapes)

    def run(self, device: Device, values: Values, outs: Values) -> dict[str, Array]:
        results = self.op.compute(device, values, {} if self.op.adds_to_outs else outs)
        for name, out in outs.items():
            if results[name] is not out:
                device.own_backend.copy(results[name], out)
        return dict(outs)
