"""The ops that a captured function calls, from which a graph can be made for any layout."""

import copy
import weakref
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from contextvars import copy_context
from typing import Any, NamedTuple

from nonlin import _core
from nonlin._array.layouts import owner_of
from nonlin._array.types import Array
from nonlin._device.device import HOST, Device
from nonlin._device.gpu import device_name, device_named
from nonlin._device.recording import Recording, buffer_of
from nonlin._ops.op import Op, Values
from nonlin._tensor.tape import Saved, saved_in
from nonlin._tensor.tracing import Tracer, refuse_stray, two_devices


class _Call(NamedTuple):
    op: Op
    values: Values
    outs: Values
    backend: str | None
    results: Values


class _Recall(NamedTuple):
    """A saved array that a gradient reads as `view`, from the call with the number `end` on."""

    function: str
    name: str
    is_preferred: bool
    array: Array
    view: Array
    end: int


class Trace(Tracer):
    """Its own recording only works out shapes and finds errors."""

    def __init__(self, function: str) -> None:
        super().__init__(function)
        self.inputs: list[Array] = []
        self.outputs: list[Array] = []
        self._calls: list[_Call] = []
        #: The number of the first call that could overwrite a saved value. An older tape's have 0.
        self._saved_at: weakref.WeakKeyDictionary[Saved, int] = weakref.WeakKeyDictionary()
        self._recalls: defaultdict[int, list[_Recall]] = defaultdict(list)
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

    def note_saved(self, saved: Iterable[Saved]) -> None:
        self._saved_at.update(dict.fromkeys(saved, len(self._calls)))

    def recalled(self, saved: Saved, array: Array) -> Array:
        view = array.transpose(range(array.ndim))
        self._recalls[self._saved_at.get(saved, 0)].append(
            _Recall(saved.function, saved.name, saved.is_preferred, array, view, len(self._calls))
        )
        return view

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
        results = op.compute(recording, values, outs)
        self._calls.append(_Call(op, values, outs, _core.backend_choice.get(), results))
        for saved in saved_in(results[name] for name in outs):
            if saved in self._saved_at:
                saved.overwritten_by = op.function
            else:  # Not until a replay.
                self.overwritten[saved] = op.function
        return results

    def repeat(self, recording: Recording, inputs: Sequence[Array]) -> list[Array]:
        """Call the ops again with these inputs, and give the outputs.

        They may share memory, or be viewed where the traced ones were copied. So a write may now
        hit a saved value that it missed in the trace.
        """
        renamed: dict[int, Any] = dict(zip(map(id, self.inputs), inputs, strict=True))
        watched: dict[Saved, _Recall] = {}
        ending: defaultdict[int, list[Saved]] = defaultdict(list)

        def current(values: Values) -> Values:
            return {name: renamed.get(id(value), value) for name, value in values.items()}

        context = copy_context()
        for number, (op, values, outs, backend, results) in enumerate(self._calls):
            for recall in self._recalls.get(number, ()):
                array = renamed[id(recall.view)] = renamed.get(id(recall.array), recall.array)
                watched[saved := Saved(recall.function, recall.name, None, array)] = recall
                ending[recall.end].append(saved)
            for saved in ending.pop(number, ()):
                watched.pop(saved, None)
            for saved in saved_in(current(outs).values()):
                if hit := watched.pop(saved, None):
                    saved.overwritten_by = op.function
                    if not hit.is_preferred:
                        saved.check()
                    renamed[id(hit.view)] = recording.copy(renamed[id(hit.view)])
            context.run(_core.backend_choice.set, backend)
            again = context.run(op.compute, recording, current(values), current(outs))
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
