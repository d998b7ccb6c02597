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
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np

from nonlin import _core
from nonlin._array.layouts import extent
from nonlin._array.types import Array
from nonlin._device.device import HOST
from nonlin._device.gpu import Gpu, admitted
from nonlin._device.recording import Buffer, Recording, buffer_of
from nonlin._ops.op import Op, Values

Function = TypeVar("Function", bound=Callable[..., Any])
#: From a plan's new results and then its operands, what the call returns.
Finish = Callable[..., Any]


class Kind:
    """What a plan needs to know about a kind of array. This class is for NumPy's."""

    #: Whether a call that is long enough to release the GIL may have a plan too.
    plans_long_calls = True
    #: Where the call runs, unless that is the host.
    gpu: Gpu | None = None

    def array_of(self, operand: Any) -> Any:
        return operand

    def allocator(self, like: Any, result: Any) -> tuple[Any, Any]:
        """For Plan::results in C++. `like` has the layout of `result`, and no memory.

        For a GPU's scratch memory, `like` is its size and `result` is None.
        """
        return like, None

    def finish(self, op: Op, values: Values, places: dict[str, int], result: Any) -> Finish | None:
        """What makes such a result of a new array, if anything. `places` numbers the operands."""
        return None if isinstance(result, np.ndarray) else lambda array, *_: array[()]


class Run(NamedTuple):
    """An op that an adapter has run."""

    kind: Kind
    op: Op
    values: Values
    outs: Values
    results: Values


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


def _observe(
    function: Callable[..., Any], given: list[Any], names: Sequence[str] | None, operands: list[Any]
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
    is_long = _core.gil_releases() != releases
    if len(runs) != 1 or runs[0].op.uses_library_products:
        return returned, None
    # The other kinds count the writes to an array.
    if runs[0].outs and not all(type(operand) is np.ndarray for operand in operands):
        return returned, None
    if is_long and not runs[0].kind.plans_long_calls:
        return returned, None
    return returned, _plan(runs[0], operands, returned, is_long)


def _plan(run: Run, operands: list[Any], returned: Any, is_long: bool) -> tuple[Any, ...] | None:
    numbers = {id(operand): number for number, operand in enumerate(operands)}
    places = {name: numbers[id(v)] for name, v in run.values.items() if id(v) in numbers}
    outs = {name: numbers[id(out)] for name, out in run.outs.items() if id(out) in numbers}
    others = [value for name, value in run.values.items() if name not in places]
    arrays = list(map(run.kind.array_of, operands))
    if (
        len(outs) != len(run.outs)
        # An array is a parameter, whose value is not in the key.
        or len(places) + len(outs) != len(operands)
        or not all(type(value) in (float, int, bool) for value in others)
        or any(stride < 0 for array in arrays for stride in array.strides)
        # A number on the host reaches a GPU by its value, which is not in the key either.
        or (run.kind.gpu and any(isinstance(array, np.ndarray) for array in arrays))
    ):
        return None

    gpu = run.kind.gpu
    recording = _GpuRecording(gpu) if gpu else Recording(HOST)
    inputs = list(map(recording.placeholder, arrays))
    values = {**run.values, **{name: inputs[number] for name, number in places.items()}}
    results: dict[str, Any] = run.op.compute(
        recording, values, {name: inputs[number] for name, number in outs.items()}
    )
    buffers = list(map(buffer_of, [*inputs, *results.values()]))
    scratch = [buffer for buffer in recording.buffers if gpu and buffer not in buffers]
    graph = _graph(recording, [*inputs, *results.values()], scratch, len(outs))
    parts = {n: run.kind.finish(run.op, run.values, places, run.results[n]) for n in results}
    if isinstance(returned, dict):
        finish: Finish | None = _by_name(parts)
    elif len(results) == 1 and returned is next(iter(run.results.values())):
        (finish,) = parts.values()
    elif isinstance(returned, tuple) and (names := _names_of(returned, run.results)):
        finish = _in_order(type(returned), names, _by_name(parts))
    else:
        return None
    allocators = [
        (outs[n], None) if n in outs else run.kind.allocator(a.layout, run.results[n])
        for n, a in results.items()
    ]
    if scratch:
        allocators += [run.kind.allocator(buffer.size, None) for buffer in scratch]
        finish = finish and _without_scratch(finish, len(results), len(allocators))
    extents = [extent(array)[1] for array in arrays]
    # The steps hold the arrays that Python numbers became.
    return graph and (graph, allocators, finish, is_long, extents, recording.steps)


class _GpuRecording(Recording):
    """A number is stored anew by each run, so that a CUDA graph of it needs no memory of ours."""

    admit = admitted


def _graph(
    recording: Recording, arrays: list[Array], scratch: list[Buffer], outs: int
) -> _core.Graph | None:
    """None if a result is a view, or if the op needs other memory or more than one backend."""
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


def _without_scratch(finish: Finish, start: int, end: int) -> Finish:
    return lambda *given: finish(*given[:start], *given[end:])


def _by_name(parts: dict[str, Finish | None]) -> Finish:
    def finish(*given: Any) -> dict[str, Any]:
        operands = given[len(parts) :]
        return {
            name: part(array, *operands) if part else array
            for (name, part), array in zip(parts.items(), given, strict=False)
        }

    return finish


def _names_of(returned: tuple[Any, ...], results: Values) -> list[str]:
    """For each item its result's name, which is "" for None. Empty if an item is anything else."""
    names = {id(None): ""} | {id(result): name for name, result in results.items()}
    found = [names[id(item)] for item in returned if id(item) in names]
    return found if len(found) == len(returned) else []


def _in_order(kind: type, names: list[str], by_name: Finish) -> Finish:
    make = getattr(kind, "_make", kind)
    return lambda *given: make(map(by_name(*given).get, names))
