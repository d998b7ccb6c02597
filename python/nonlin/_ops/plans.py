"""The short path, for calls whose time would otherwise be largely Python's.

A `planned` function counts its calls by their key: the arrays' types and layouts, the other
arguments' values, and the settings. Once a key is common, one call is observed. If all that it did
was to run one op on its arguments, the op's calls to the backend are recorded, and from then on
cpp/bindings/planned.cpp runs those for that key. A call that raises is never planned.
"""

import copyreg
import functools
import operator
from collections.abc import Callable, Sequence
from contextvars import Context, ContextVar, copy_context
from dataclasses import dataclass, field
from typing import Any, TypeVar, cast

import numpy as np

from nonlin import _core
from nonlin._array.layouts import extent
from nonlin._array.types import Array
from nonlin._device.device import HOST
from nonlin._device.gpu import Gpu, admitted
from nonlin._device.recording import Buffer, Recording, buffer_of
from nonlin._ops.op import Op, Values

Function = TypeVar("Function", bound=Callable[..., Any])
#: From a tuple of a plan's new arrays and then the op's values, the results as the adapter would
#: give them.
Finish = Callable[..., Sequence[Any]]


class Kind:
    """What a plan needs to know about a kind of array. This class is for NumPy's."""

    max_threads: Callable[[], int] = _core.MAX_THREADS.__int__
    #: Where the call runs, unless that is the host.
    gpu: Gpu | None = None

    def array_of(self, operand: Any) -> Any:
        return operand

    def allocator(self, like: Any, result: Any) -> tuple[Any, Any]:
        """For Plan::results in C++. `like` has the layout of `result`, and no memory."""
        return like, None

    def scratch(self, size: int) -> tuple[Any, Any]:
        """The same for so many bytes that the call needs meanwhile."""
        return functools.partial(_core.empty, (size,), np.dtype(np.uint8)), _core.address_of

    def writer(self, out: Any) -> Callable[[Any], bool] | None:
        """What says, before each write, whether that may go to an `out` with the key of this."""
        return _is_writable if type(out) is np.ndarray else None

    def finish(self, run: "Run") -> Finish | None:
        """None if the new arrays are the results."""
        if all(isinstance(result, np.ndarray) for result in run.results.values()):
            return None
        return lambda arrays, *_: [array if array.ndim else array[()] for array in arrays]


_is_writable = operator.attrgetter("flags.writeable")


@dataclass
class Run:
    """An op that an adapter has run."""

    kind: Kind
    op: Op
    values: Values
    outs: Values
    results: Values
    settings: Context = field(default_factory=copy_context)


#: While a call is being observed, adapters add what they run to this.
observed: ContextVar[list[Run] | None] = ContextVar("observed", default=None)

# No key takes a list, so an observed call takes the long way throughout.
for _setting in (observed, _core.backend_choice, _core.flush_choice):
    _core.key_by_setting(_setting)

# With these, `inspect` takes it for a function, and it is pickled and copied by name as one is.
_AS_A_FUNCTION = (*functools.WRAPPER_ASSIGNMENTS, "__code__", "__defaults__", "__kwdefaults__")
copyreg.pickle(_core.Planned, operator.attrgetter("__qualname__"))


def planned(function: Function) -> Function:
    """For one that passes its arrays on as they are, and depends on nothing outside its key."""
    wrapper = _core.Planned(function, _observe)
    return cast(Function, functools.update_wrapper(wrapper, function, _AS_A_FUNCTION))


def keep_unplanned() -> None:
    """For a call that does more than its op, as by warning."""
    if (runs := observed.get()) is not None:
        runs.append(None)  # type: ignore[arg-type]


def _observe(
    function: Callable[..., Any],
    given: list[Any],
    names: Sequence[str] | None,
    operands: Sequence[Any],
) -> tuple[Any, tuple[Any, ...] | None]:
    """What the call returns, and its plan. The last of `given` have these names."""
    by_position = len(given) - len(names or ())
    by_name = dict(zip(names or (), given[by_position:], strict=True))
    runs: list[Run] = []
    releases, token = _core.gil_releases(), observed.set(runs)
    try:
        returned = function(*given[:by_position], **by_name)
    finally:
        observed.reset(token)
        # A run's settings hold the list, and that cycle would hold its arrays.
        runs[:], runs = [], runs.copy()
    is_long = _core.gil_releases() != releases
    if len(runs) != 1 or not runs[0] or runs[0].op.uses_library_products:
        return returned, None
    return returned, runs[0].settings.run(_plan, runs[0], operands, returned, is_long)


def _plan(
    run: Run, operands: Sequence[Any], returned: Any, is_long: bool
) -> tuple[Any, ...] | None:
    numbers = {id(operand): number for number, operand in enumerate(operands)}
    places = {name: numbers[id(v)] for name, v in run.values.items() if id(v) in numbers}
    outs = {name: numbers[id(out)] for name, out in run.outs.items() if id(out) in numbers}
    others = [value for name, value in run.values.items() if name not in places]
    writers = {name: run.kind.writer(out) for name, out in run.outs.items()}
    pick = _picker(returned, list(run.results.values()))
    if (
        pick is None
        or len(outs) != len(run.outs)
        or not all(writers.values())
        # An array is a parameter, whose value is not in the key.
        or {*places.values(), *outs.values()} != set(numbers.values())
        or len(places) + len(outs) < len(operands)
        or not all(type(value) in (float, int, bool) for value in others)
    ):
        return None
    arrays, gpu = list(map(run.kind.array_of, operands)), run.kind.gpu
    if any(stride < 0 for array in arrays for stride in array.strides):
        return None
    # A number on the host reaches a GPU by its value, which is not in the key either.
    if gpu and any(isinstance(array, np.ndarray) for array in arrays):
        return None

    recording = _GpuRecording(gpu) if gpu else Recording(HOST)
    inputs = list(map(recording.placeholder, arrays))
    values = {**run.values, **{name: inputs[number] for name, number in places.items()}}
    results: dict[str, Any] = dict.fromkeys(run.results) | run.op.compute(
        recording, values, {name: inputs[number] for name, number in outs.items()}
    )
    buffers = list(map(buffer_of, [*inputs, *results.values()]))
    scratch = [buffer for buffer in recording.buffers if buffer not in buffers]
    graph = _graph(recording, [*inputs, *results.values()], scratch, len(outs))
    if not graph:
        return None
    sources = [
        (outs[n], writers[n]) if n in outs else run.kind.allocator(a.layout, run.results.get(n))
        for n, a in results.items()
    ] + [run.kind.scratch(buffer.size) for buffer in scratch]
    threads = run.kind.max_threads if is_long else None
    extents = [extent(array)[1] for array in arrays]
    given = [(places[n], None) if n in places else (-1, value) for n, value in run.values.items()]
    # The steps hold the arrays that Python numbers became.
    return graph, sources, run.kind.finish(run), given, *pick, threads, extents, recording.steps


class _GpuRecording(Recording):
    """A number is stored anew by each run, so that a CUDA graph of it needs no memory of ours."""

    admit = admitted


def _graph(
    recording: Recording, arrays: list[Array], scratch: list[Buffer], outs: int
) -> _core.Graph | None:
    """None if a result is a view, or if the op needs more than one backend."""
    buffers = [*map(buffer_of, arrays), *scratch]
    backends = {step.backend for step in recording.steps} or {recording.backend_names[0]}
    if (
        len(buffers) - outs != len(recording.buffers)
        or set(buffers) != recording.buffers
        or len(backends) > 1
    ):
        return None
    addresses = [*map(_core.address_of, arrays), *(buffer.address for buffer in scratch)]
    slots = [(address, b.size) for address, b in zip(addresses, buffers, strict=True) if b]
    graph = _core.Graph(recording.real.named_backend(*backends), slots)
    for step in recording.steps:
        getattr(graph, step.method)(*step.args)
    return graph


def _picker(returned: Any, results: list[Any]) -> tuple[list[int], Any] | None:
    """Plan::picks and Plan::pack in C++, which make `returned`. None if it holds more."""
    places = {id(None): -1} | {id(result): place for place, result in enumerate(results)}
    items: Any
    pack: Any
    if isinstance(returned, dict):
        names = list(returned)
        items, pack = returned.values(), lambda picked: dict(zip(names, picked, strict=True))
    elif isinstance(returned, tuple):
        items, pack = returned, getattr(type(returned), "_make", tuple)
    else:
        items, pack = [returned], None
    if returned is None or not all(id(item) in places for item in items):
        return None
    return [places[id(item)] for item in items], pack
