"""A trace, planned for inputs of one layout and replayed natively."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from nonlin import _core
from nonlin._array import trees
from nonlin._array.layouts import span
from nonlin._array.remote import RemoteArray
from nonlin._array.types import Array
from nonlin._capture import arena, simplify
from nonlin._capture.trace import Trace
from nonlin._core import Backend
from nonlin._device.device import HOST
from nonlin._device.gpu import Gpu, device_name
from nonlin._device.recording import Buffer, Recording, buffer_of
from nonlin._runtime.cuda import cuda
from nonlin._tensor.tape import note_writes

#: The owner and the address of the memory that stands behind each buffer.
Memory = dict[Buffer, tuple[object, int]]


class Stats(NamedTuple):
    #: The calls to a backend that were recorded, and those that a replay runs.
    ops: int
    kernels: int
    #: The memory for intermediates as planned, and their total with a buffer each.
    peak_bytes: int
    unplanned_bytes: int


class Graph:
    """The plan. A subclass runs it on its kind of device."""

    _ALIGNMENT: int

    def __init__(self, trace: Trace, inputs: Sequence[Array], fixed: Collection[int]) -> None:
        """The inputs whose numbers are in `fixed` are used by reference."""
        self._function, self._device = trace.function, trace.device
        recording = Recording(trace.device)
        self._inputs = {
            index: recording.placeholder(array)
            for index, array in enumerate(inputs)
            if index not in fixed
        }
        given = {array.owner for array in self._inputs.values()}
        outputs = trace.repeat(recording, [self._inputs.get(*pair) for pair in enumerate(inputs)])
        # No later call or assignment may change a result.
        self._outputs = [
            array if buffer_of(array) and buffer_of(array) not in given else recording.copy(array)
            for array in outputs
        ]
        self._result_buffers = list(dict.fromkeys(filter(None, map(buffer_of, self._outputs))))
        intermediates = recording.buffers - given - set(self._result_buffers)

        def intermediate(array: object) -> Buffer | None:
            return buffer if (buffer := buffer_of(array)) in intermediates else None

        used = simplify.without_unused(recording.steps, intermediate)
        self._steps = simplify.fused(used, intermediate)
        self._offsets, peak = arena.place(self._steps, intermediate, self._ALIGNMENT)
        self._arena, _ = recording.allocate(peak)
        unplanned = sum(arena.aligned(buffer.size, self._ALIGNMENT) for buffer in intermediates)
        kernels = sum(bool(step.writes) for step in self._steps)
        self.stats = Stats(len(recording.steps), kernels, peak, unplanned)

        writes = [array for step in self._steps for array in step.writes]
        written = set(map(buffer_of, writes))
        self._written_inputs = {i for i, array in self._inputs.items() if array.owner in written}
        self._written_outside = [array for array in writes if not buffer_of(array)]
        reads = [array for step in self._steps for array in step.reads if not buffer_of(array)]
        self._written_spans = set(map(span, self._written_outside))
        self._spans = {
            (*each, each in self._written_spans, -1)
            for each in map(span, reads + self._written_outside)
        }

    def aliased_inputs(self, inputs: Sequence[Array]) -> list[int]:
        """The inputs that share memory with another array, where either is written."""
        if not self._written_inputs:
            return [
                index
                for index, (start, end) in enumerate(
                    map(span, inputs if self._written_spans else ())
                )
                for low, high in self._written_spans
                if start < high and low < end
            ]
        spans = [(*span(a), i in self._written_inputs, i) for i, a in enumerate(inputs)]
        clusters: list[list[tuple[bool, int]]] = []
        reached = 0
        for start, end, is_written, index in sorted([*spans, *self._spans]):
            if start >= reached:
                clusters.append([])
            clusters[-1].append((is_written, index))
            reached = max(reached, end)
        shared = (cluster for cluster in clusters if len(cluster) > 1 and max(cluster)[0])
        return [index for cluster in shared for _, index in cluster if index >= 0]

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        try:
            return self._run(inputs)
        finally:
            written = [inputs[index] for index in self._written_inputs]
            note_writes(self._function, self._written_outside + written)

    def _run(self, inputs: Sequence[Array]) -> list[Array]:
        raise NotImplementedError

    def _submit(self, backend: Callable[[str], Backend], memory: Memory) -> None:
        def located(value: Any) -> Any:
            return self._located(value, memory, self._device.name)

        for step in self._steps:
            getattr(backend(step.backend), step.method)(*trees.mapped(located, step.args))

    def _located(self, array: Any, memory: Memory, remote_on: str | None) -> Any:
        """A placeholder as a view of that memory. Anything else stays as it is."""
        if (buffer := buffer_of(array)) is None:
            return array
        offset = _core.address_of(array) - buffer.address
        if buffer in self._offsets:
            buffer, offset = self._arena, offset + self._offsets[buffer]
        if buffer not in memory:
            return array
        owner, address = memory[buffer]
        layout = address + offset, array.shape, array.strides, array.dtype
        if remote_on:
            return RemoteArray.at(remote_on, owner, *layout, writable=array.flags.writeable)
        return _core.array_at(owner, *layout, array.flags.writeable)


def _distinct(array: Array) -> RemoteArray:
    """Writable, and without the repeats of a broadcast."""
    shape = [
        n if stride else min(n, 1) for n, stride in zip(array.shape, array.strides, strict=True)
    ]
    layout = _core.address_of(array), shape, array.strides, array.dtype
    return RemoteArray.at(device_name(array), array, *layout)


class HostGraph(Graph):
    """Reads the inputs where they lie, and takes new memory for the rest on each run."""

    _ALIGNMENT = 64

    def __init__(self, trace: Trace, inputs: Sequence[Array], fixed: Collection[int]) -> None:
        super().__init__(trace, inputs, fixed)
        self._input_buffers = {i: b for i, array in self._inputs.items() if (b := buffer_of(array))}
        self._before = {
            index: _core.address_of(self._inputs[index]) - buffer.address
            for index, buffer in self._input_buffers.items()
        }
        self._own_buffers = [self._arena, *self._result_buffers]
        slots = [*self._input_buffers.values(), *self._own_buffers]
        self._native = _core.Graph(_core.cpu, [(slot.address, slot.size) for slot in slots])
        self._submit(lambda _: self._native, {self._arena: (self._arena, self._arena.address)})

    def _run(self, inputs: Sequence[Array]) -> list[Array]:
        memory: Memory = {
            buffer: (inputs[index], _core.address_of(inputs[index]) - self._before[index])
            for index, buffer in self._input_buffers.items()
        }
        for buffer in self._own_buffers:
            memory[buffer] = HOST.allocate(buffer.size)
        try:
            self._native.run([address for _, address in memory.values()])
        except IndexError:
            if checked := self._steps[self._native.finished].labels:
                checked[1](self._located(checked[0], memory, None))
            raise
        return [self._located(array, memory, None) for array in self._outputs]


class GpuGraph(Graph):
    """A CUDA graph has fixed addresses, so inputs are copied in and results are copied out."""

    _ALIGNMENT = 256

    def __init__(self, trace: Trace, inputs: Sequence[Array], fixed: Collection[int]) -> None:
        super().__init__(trace, inputs, fixed)
        gpu = self._device
        assert isinstance(gpu, Gpu)
        given = filter(None, map(buffer_of, self._inputs.values()))
        buffers = [*given, self._arena, *self._result_buffers]
        self._memory: Memory = {buffer: gpu.allocate(buffer.size) for buffer in buffers}
        for step in self._steps:  # No library may load while a stream is being captured.
            gpu.named_backend(step.backend)
        self._native = cuda.Graph(
            gpu.index,
            lambda stream: self._submit(Gpu(gpu.index, stream).named_backend, self._memory),
        )

    def _run(self, inputs: Sequence[Array]) -> list[Array]:
        gpu, backend = self._device, self._device.own_backend
        staged = {i: self._located(a, self._memory, gpu.name) for i, a in self._inputs.items()}
        for index, array in staged.items():
            backend.copy(_distinct(inputs[index]), _distinct(array))
        self._native.launch()
        for index in self._written_inputs:
            backend.copy(staged[index], inputs[index])
        return [gpu.copy(self._located(array, self._memory, gpu.name)) for array in self._outputs]
