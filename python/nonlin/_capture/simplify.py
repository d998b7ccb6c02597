"""Takes out of a recording the steps that nothing needs, and fuses elementwise ones."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from nonlin import _core
from nonlin._array import trees
from nonlin._array.layouts import may_overlap, same_elements
from nonlin._array.types import Array
from nonlin._device.recording import Buffer, Step, buffer_of, is_array

#: A step is not moved past more assignments, which would take quadratic time to check.
_MAX_WRITES = 32

#: An array's buffer, if it only carries values from one step to others.
Intermediate = Callable[[Any], Buffer | None]


def without_unused(steps: list[Step], intermediate: Intermediate) -> list[Step]:
    needed: set[Buffer | None] = {None}
    kept = []
    for step in reversed(steps):
        is_used = any(intermediate(array) in needed for array in step.writes)
        if not is_used and not step.labels:
            continue
        if is_used:
            unused = {id(array) for array in step.writes if intermediate(array) not in needed}
            step = _without(step, unused)
        else:
            step = _label_check(step)
        needed.update(map(intermediate, step.reads))
        kept.append(step)
    return kept[::-1]


def _without(step: Step, unused: set[int]) -> Step:
    """A call with several outputs can do without any of them."""
    args = trees.mapped(lambda a: None if id(a) in unused else a, step.args)
    if step.method == "elementwise":
        links: list[Any] = []
        outs: list[Array | None] = []
        is_carried = False
        for link, out in zip(*map(reversed, args), strict=True):
            if is_carried or out is not None:
                links, outs = [link, *links], [out, *outs]
                is_carried = any(operand is None for operand in link[1])
        args = links, outs
    return replace(step, args=args)


def _label_check(step: Step) -> Step:
    """A bad label raises even if its loss is not used."""
    *op, x, _, _, _, _, reduction, _, labels, ignore_index, _, _, _, _ = step.args
    no_x = np.broadcast_to(np.zeros((), x.dtype), x.shape)
    args = *op, no_x, *[None] * 4, reduction, None, labels, ignore_index, (), (), None, None
    return replace(step, args=args)


def fused(steps: list[Step], intermediate: Intermediate) -> list[Step]:
    """Moves an elementwise step into the one step that reads its result, where that can take it."""
    accesses = Counter(buffer for step in steps for buffer in _touched(step, intermediate))
    last_read = {
        intermediate(array): index for index, step in enumerate(steps) for array in step.reads
    }
    done: dict[int, Step] = {}
    made_at: dict[Buffer | None, int] = {}
    overwritten: list[tuple[int, Array]] = []

    def can_wait(source: int, index: int) -> bool:
        reads, (result,) = done[source].reads, done[source].writes
        since = [array for at, array in overwritten[-_MAX_WRITES - 1 :] if at > source]
        if len(since) > _MAX_WRITES or any(may_overlap(a, read) for a in since for read in reads):
            return False
        # Its operands then live longer, which must cost no more memory than its result did.
        dying = {b for b in map(intermediate, reads) if b and last_read[b] < index}
        return source == next(reversed(done)) or sum(b.size for b in dying) <= result.nbytes + 64

    for index, step in enumerate(steps):
        # Touched by two steps: written once, and read only here.
        buffers = [b for b in map(intermediate, step.reads) if b and accesses[b] == 2]
        for source in sorted({made_at[b] for b in buffers if b in made_at}, reverse=True):
            if (joined := _joined(done[source], step)) and can_wait(source, index):
                for buffer in map(intermediate, done.pop(source).reads):
                    last_read[buffer] = max(last_read[buffer], index)
                step = joined
                break
        for array in step.writes:
            if (buffer := intermediate(array)) and buffer not in made_at:
                made_at[buffer] = index
            else:
                overwritten.append((index, array))
        done[index] = step
    return list(done.values())


def _touched(step: Step, intermediate: Intermediate) -> list[Buffer | None]:
    return [*set(map(intermediate, step.reads)), *map(intermediate, step.writes)]


def _links(step: Step) -> list[Any] | None:
    can_fuse = step.backend != "cudnn" and step.method == "elementwise" and len(step.writes) == 1
    # A pair of outputs belongs to partials, which take no chain.
    return list(step.args[0]) if can_fuse and is_array(step.args[1][-1]) else None


def _joined(producer: Step, consumer: Step) -> Step | None:
    first, second = _links(producer), [] if consumer.method == "copy" else _links(consumer)
    if first is None or second is None or len(first + second) > _core.MAX_LINKS:
        return None
    (carried,), (out,) = producer.writes, consumer.writes

    def is_carried(array: Array) -> bool:
        return buffer_of(array) is buffer_of(carried)

    if (
        (carried.shape, carried.dtype) != (out.shape, out.dtype)
        or any(is_carried(a) and not is_same_view(a, carried) for a in consumer.reads)
        or any(is_carried(array) for _, operands in second[1:] for array in operands)
        or any(may_overlap(a, out) and not is_same_view(a, out) for a in producer.reads)
    ):
        return None
    links = first + [
        (kernel, tuple(None if is_carried(array) else array for array in operands))
        for kernel, operands in second
    ]
    return Step(producer.backend, "elementwise", (links, [None] * (len(links) - 1) + [out]))


def is_same_view(a: Array, b: Array) -> bool:
    return a.shape == b.shape and same_elements(a, b)
