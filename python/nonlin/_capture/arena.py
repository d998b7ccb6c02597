"""Places a graph's intermediates in one block of memory, by their lifetimes."""

from dataclasses import dataclass

from nonlin._array.types import Array
from nonlin._capture.simplify import Intermediate, is_same_view
from nonlin._device.recording import Buffer, Step


@dataclass(eq=False)
class _Lease:
    """Memory from one step to another, which several buffers may hand on in place."""

    size: int
    first: int
    last: int
    offset: int = 0


def aligned(size: int, alignment: int) -> int:
    return -(-size // alignment) * alignment


def place(
    steps: list[Step], intermediate: Intermediate, alignment: int
) -> tuple[dict[Buffer, int], int]:
    """Each intermediate's offset, and the size of the block."""
    leases = _leases(steps, intermediate, alignment)
    placed: list[_Lease] = []
    # The largest first, each in the lowest gap that is free for all its life.
    for lease in sorted(dict.fromkeys(leases.values()), key=lambda lease: -lease.size):
        rivals = (
            other for other in placed if other.first <= lease.last and lease.first <= other.last
        )
        for other in sorted(rivals, key=lambda other: other.offset):
            if lease.offset + lease.size <= other.offset:
                break
            lease.offset = max(lease.offset, other.offset + other.size)
        placed.append(lease)
    size = max((lease.offset + lease.size for lease in placed), default=0)
    return {buffer: lease.offset for buffer, lease in leases.items()}, size


def _leases(steps: list[Step], intermediate: Intermediate, alignment: int) -> dict[Buffer, _Lease]:
    last_use = {
        intermediate(array): index
        for index, step in enumerate(steps)
        for array in step.reads + step.writes
    }
    leases: dict[Buffer, _Lease] = {}

    def dead_input(index: int, step: Step, out: Array) -> _Lease | None:
        # Only these may write their one result over an input.
        may_overwrite = step.method in ("elementwise", "rows") and not step.has_labels
        if not may_overwrite or len(step.writes) > 1 or step.backend == "cudnn":
            return None
        for array in step.reads:
            if not (buffer := intermediate(array)) or last_use[buffer] != index:
                continue
            fits = buffer.size == out.nbytes and _same_layout(array, out)
            if fits and all(
                is_same_view(a, array) for a in step.reads if intermediate(a) is buffer
            ):
                return leases.get(buffer)
        return None

    for index, step in enumerate(steps):
        # One that nothing writes is empty.
        for array in step.reads + step.writes:
            if (buffer := intermediate(array)) and buffer not in leases:
                is_result = any(array is out for out in step.writes)
                lease = dead_input(index, step, array) if is_result else None
                leases[buffer] = lease or _Lease(aligned(buffer.size, alignment), index, index)
                leases[buffer].last = last_use[buffer]
    return leases


def _same_layout(a: Array, b: Array) -> bool:
    axes = zip(a.shape, a.strides, b.strides, strict=False)
    return (a.shape, a.dtype) == (b.shape, b.dtype) and all(n == 1 or s == t for n, s, t in axes)
