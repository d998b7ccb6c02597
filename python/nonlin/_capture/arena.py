"""Places a graph's intermediates in one arena of memory, by their lifetimes."""

from dataclasses import dataclass

from nonlin._array.types import Array
from nonlin._capture.occupancy import Occupancy
from nonlin._capture.simplify import Intermediate, is_same_view
from nonlin._device.recording import Buffer, Step


@dataclass(eq=False)
class _Block:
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
    """Each intermediate's offset, and the size of the arena."""
    blocks = _blocks(steps, intermediate, alignment)
    occupancy = Occupancy(len(steps))
    # The largest first, each in the lowest gap that is free for all its life.
    for block in sorted(dict.fromkeys(blocks.values()), key=lambda block: -block.size):
        block.offset = occupancy.take(block.size, block.first, block.last)
    size = max((block.offset + block.size for block in blocks.values()), default=0)
    return {buffer: block.offset for buffer, block in blocks.items()}, size


def _blocks(steps: list[Step], intermediate: Intermediate, alignment: int) -> dict[Buffer, _Block]:
    last_use = {
        intermediate(array): index
        for index, step in enumerate(steps)
        for array in step.reads + step.writes
    }
    blocks: dict[Buffer, _Block] = {}

    def dead_input(index: int, step: Step, out: Array) -> _Block | None:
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
                return blocks.get(buffer)
        return None

    for index, step in enumerate(steps):
        # One that nothing writes is empty.
        for array in step.reads + step.writes:
            if (buffer := intermediate(array)) and buffer not in blocks:
                is_result = any(array is out for out in step.writes)
                block = dead_input(index, step, array) if is_result else None
                blocks[buffer] = block or _Block(aligned(buffer.size, alignment), index, index)
                blocks[buffer].last = last_use[buffer]
    return blocks


def _same_layout(a: Array, b: Array) -> bool:
    axes = zip(a.shape, a.strides, b.strides, strict=False)
    return (a.shape, a.dtype) == (b.shape, b.dtype) and all(n == 1 or s == t for n, s, t in axes)
