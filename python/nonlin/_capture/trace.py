"""The ops that a captured function calls, from which a graph can be made for any layout."""

import copy
from collections.abc import Collection, Sequence
from contextvars import copy_context
from typing import Any, NamedTuple

from nonlin import _core
from nonlin._array.layouts import owner_of
from nonlin._array.types import Array
from nonlin._device.device import HOST, Device
from nonlin._device.gpu import device_name, device_named
from nonlin._device.recording import Recording, buffer_of
from nonlin._ops.op import Op, Values
from nonlin._tensor.tape import saved_in
from nonlin._tensor.tracing import Tracer, refuse_stray, two_devices


class _Call(NamedTuple):
    op: Op
    values: Values
    outs: Values
    backend: str | None
    results: Values


class Trace(Tracer):
    """Its own recording only works out shapes and finds errors."""

    def __init__(self, function: str) -> None:
        super().__init__(function)
        self.inputs: list[Array] = []
        self.outputs: list[Array] = []
        self._calls: list[_Call] = []
        self._recording: Recording | None = None

    @property
    def device(self) -> Device:
        return self._recording.real if self._recording else HOST

    def add_input(self, array: Array) -> Array:
        self.inputs.append(self._on(self.function, device_name(array)).placeholder(array))
        return self.inputs[-1]

    def add_output(self, array: Array) -> None:
        self._on(self.function, device_name(array))
        self._check_own(self.function, array)
        self.outputs.append(array)

    def run(
        self, op: Op, device: Device, values: Values, outs: Values, *plain: Collection[str]
    ) -> dict[str, Array]:
        # Only what came as a Tensor is used by reference.
        plain_values, plain_outs = plain
        values = {
            name: copy.deepcopy(v) if name in plain_values else v for name, v in values.items()
        }
        recording = self._on(op.function, device.name)
        for value in (*values.values(), *outs.values()):
            self._check_own(op.function, value)
        for name, out in outs.items():
            if name in plain_outs or id(owner_of(out)) in self.constants:
                raise RuntimeError(
                    f"{op.function}: it writes to memory that a replay of {self.function} would "
                    "not make anew; expected a Tensor that is computed, passed in or made outside"
                )
        results = op.run(recording, values, outs)
        self._calls.append(_Call(op, values, outs, _core.backend_choice.get(), results))
        written = saved_in(results[name] for name in outs)
        self.overwritten.update(dict.fromkeys(written, op.function))
        return results

    def repeat(self, recording: Recording, inputs: Sequence[Array]) -> list[Array]:
        """Call the ops again with these inputs, and give the outputs."""
        renamed: dict[int, Any] = dict(zip(map(id, self.inputs), inputs, strict=True))

        def current(values: Values) -> Values:
            return {name: renamed.get(id(value), value) for name, value in values.items()}

        context = copy_context()
        for op, values, outs, backend, results in self._calls:
            context.run(_core.backend_choice.set, backend)
            again = context.run(op.run, recording, current(values), current(outs))
            renamed |= {id(results[name]): array for name, array in again.items()}
        return [renamed.get(id(array), array) for array in self.outputs]

    def _on(self, function: str, device: str) -> Recording:
        self._recording = self._recording or Recording(device_named(device))
        if self._recording.name != device:
            raise two_devices(function, self.function, self._recording.name, device)
        return self._recording

    def _check_own(self, function: str, value: Any) -> None:
        if not (self._recording and buffer_of(value) in self._recording.buffers):
            refuse_stray(function, value)
