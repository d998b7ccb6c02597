"""Runs a function's cases in guarded memory. It takes a process over, and may crash it."""

import atexit
import functools
import inspect
import itertools
import os
import re

import gpu
import ml_dtypes
import nonlin as nl
import numpy as np
from nonlin import _core
from nonlin._array.remote import RemoteArray
from nonlin._device.device import HOST
from nonlin._device.gpu import Gpu
from nonlin._ops.layer import Layer, methods_of
from nonlin._runtime.names import known_signature
from systems import keep_freed_memory

from bounds import functions
from bounds.draws import Draw, lengths
from bounds.functions import Right
from bounds.memory import Memory, Placed

FUNCTIONS = {name: each for name, each in vars(nl).items() if isinstance(each, Layer)}
FUNCTIONS |= nl.ACTIVATIONS

#: The error allowed, over a result's size. In float64, the reference has its own.
_ERROR = {np.float32: 64 * 2.0**-23, np.float64: 1e-12}
#: One call more than it takes to record a plan, and one to run it.
_REPEATS = 18

_memory = Memory()


def start(journal_path):
    """The journal always holds the call that is running."""
    global _journal
    _journal = os.open(journal_path, os.O_WRONLY)
    keep_freed_memory()
    gpu.load_simulation()
    gpu.test_is_marked = True
    _memory.serve_the_host()
    atexit.register(os._exit, 0)  # What Python frees last could not come back to `_memory`.


def run(name, targets, rounds, share):
    """Takes one in `share` of the cases. The targets are instruction sets, or else "cuda"."""
    described = functions.RECORD_OF if name in nl.ACTIVATIONS else functions.LAYERS
    assert name in described, "it needs formulas, in bounds/functions.py or records.py"
    unused = {(method, p) for method, names in _parameters(name).items() for p in names}
    on_gpu = targets == ["cuda"]
    for turn in range(rounds):
        cases = lengths(turn, streams=not on_gpu and name not in functions.NEVER_STREAM)
        first = list(FUNCTIONS).index(name) + turn
        for number, (length, is_plain) in list(enumerate(cases))[first % share :: share]:
            seed = f"{name} {turn} {number}"
            draw = Draw(seed, length, is_plain, on_gpu)
            _memory.random.seed(seed)
            unused -= _run_case(name, draw, targets)
    return unused


@functools.cache
def _parameters(name):
    """Of each method."""
    function = FUNCTIONS[name]
    if isinstance(function, Layer):
        methods = methods_of(function).items()
        return {key: dict(list(known_signature(f).parameters.items())[1:]) for key, f in methods}
    own = dict(inspect.signature(function).parameters)
    saved = dict.fromkeys(["dy", "y"] if functions.RECORD_OF[name].from_y else ["dy"])
    second = {key: None for key in [*own, *saved, "ddx"] if key != "out"}
    known = {"__call__": own, "backward": own | saved, "double_backward": second}
    methods = [key for key in dir(function) if re.match("__call__|(?!_).*(backward|grad)", key)]
    return {key: known[key] for key in methods}


def _run_case(name, draw, targets):
    """Returns the pairs of a method and a parameter that it has used."""
    with np.errstate(all="ignore"):
        if name in nl.ACTIVATIONS:
            given, rights = functions.activation(draw, name)
        else:
            given, rights = functions.LAYERS[name](draw)
    arrays = {key: value for key, value in given.items() if isinstance(value, np.ndarray)}
    placed = {key: Placed(_memory, array, draw.layout()) for key, array in arrays.items()}
    floats = {array.dtype.type for array in arrays.values() if array.dtype.kind in "fV"}
    error = _ERROR[np.float64 if floats == {np.float64} else np.float32]
    nl.set_num_threads(draw.threads)
    used = set()
    for method, parameters in _parameters(name).items():
        arguments = {key: value for key, value in (given | placed).items() if key in parameters}
        if name in nl.ACTIVATIONS and "y" in arguments:
            del arguments["x"]
        if "need" in parameters and draw.chance(0.5):
            present = [key for key in parameters["need"].default if key in arguments]
            arguments["need"] = draw.random.sample(present, draw.random.randint(1, len(present)))
        call = _Call(name, method, arguments, rights[method], error, draw)
        # The first call shows the results' types, for the arrays that the others may be given.
        order = draw.random.sample(
            targets * 2 if len(targets) == 1 else targets, max(len(targets), 2)
        )
        types = call.check(order[0], {})
        if draw.length < 200 and draw.chance(0.03):
            for _ in range(_REPEATS):
                call.check(order[0], {})
        for target in order[1:]:
            outs = call.draw_outs(parameters, types)
            call.check(target, outs)
            used |= {(method, key) for key in (*arguments, *outs)}
    for each in placed.values():
        each.block.free()
    return used


class _Call:
    def __init__(self, name, method, arguments, rights, error, draw):
        self._name, self._method, self._arguments = name, method, arguments
        self._rights, self._error, self._draw = rights, error, draw
        self._inputs = {k: v for k, v in arguments.items() if isinstance(v, Placed)}
        self._allowed = {}

    def draw_outs(self, parameters, types):
        """`out` or `into`, with arrays by a result's name. Some are arguments too."""
        keyword = next((key for key in ("out", "into") if key in parameters), None)
        if not keyword or self._draw.chance(0.15):
            return {}
        outs, spare = {}, list(self._inputs.values())
        for name, dtype in types.items():
            shape = np.shape(self._rights[name].value)
            fitting = [p for p in spare if (p.array.shape, p.array.dtype.type) == (shape, dtype)]
            if keyword == "out" and fitting and self._draw.chance(0.25):
                outs[name] = self._draw.pick(*fitting)
                spare.remove(outs[name])
            else:
                values = np.broadcast_to(dtype(1 if keyword == "into" else np.nan), shape)
                outs[name] = Placed(_memory, values, self._draw.layout())
        return {keyword: outs}

    def check(self, target, outs):
        """Makes the call, and returns the type of each result."""
        draw = self._draw
        story = f"{self._name}.{self._method} on {target} with {draw.threads} threads\n" + "".join(
            f"  {key} = {value}\n" for key, value in (self._arguments | outs).items()
        )
        os.pwrite(_journal, f"{story}\0".encode(), 0)
        written = next(iter(outs.values()), {})
        types = self._compare(self._results(target, outs), written, adds="into" in outs)
        assert not _memory.overrun, (
            f"a write beside a result or scratch of {_memory.overrun.pop()} bytes"
        )
        for each in written.values():
            each.restore()
        for key, each in (
            self._inputs | {f"the result {k}": v for k, v in written.items()}
        ).items():
            assert each.is_untouched(), f"a write beside {key}, or to an input"
        for each in set(written.values()) - set(self._inputs.values()):
            each.block.free()
        return types

    def _results(self, target, outs):
        arguments = self._arguments | {key: each.array for key, each in self._inputs.items()}
        for keyword, arrays in outs.items():
            arrays = {name: each.array for name, each in arrays.items()}
            arguments[keyword] = arrays if len(self._rights) > 1 else arrays.popitem()[1]
        method = getattr(FUNCTIONS[self._name], self._method)
        if target == "cuda":
            with gpu.numpy_calls_on("cuda", _on_simulated_gpu):
                return method(**arguments)
        _core.select_isa(target)
        return method(**arguments)

    def _compare(self, results, written, adds):
        types = {}
        for (name, right), got in zip(self._rights.items(), _flattened(results), strict=True):
            need = self._arguments.get("need", self._arguments)
            if got is None and name != "loss" and name not in need and len(self._rights) > 1:
                continue
            if name in written:
                got = written[name].array
            elif isinstance(got, np.ndarray):
                assert _memory.has_lent(got), f"the result {name} was not guarded"
            types[name] = got.dtype.type
            if adds:
                right = Right(right.value + 1, right.size + 1)
            assert got.shape == np.shape(right.value), f"the result {name} has shape {got.shape}"
            if (name, adds) not in self._allowed:
                self._allowed[name, adds] = _allowed_error(right, types[name], self._error)
            _assert_within(name, got, right.value, self._allowed[name, adds])
        return types


def _flattened(results):
    if not isinstance(results, tuple):
        return [results]
    return list(itertools.chain.from_iterable(map(_flattened, results)))


def _allowed_error(right, dtype, error):
    if np.issubdtype(dtype, np.integer):
        return right.size
    info, magnitude = ml_dtypes.finfo(dtype), np.abs(right.value)
    magnitude = np.where(magnitude < np.inf, magnitude, 0)
    size = np.fmax(magnitude.max(initial=0), right.size)
    return float(info.eps) * magnitude + (error * size + float(info.smallest_subnormal))


def _assert_within(name, got, right, allowed):
    with np.errstate(all="ignore"):
        wide = np.asarray(got, np.float64)
        is_right = abs(wide - right) <= allowed
        if is_right.all():
            return
        is_right |= (got == np.asarray(right).astype(got.dtype)) | (
            np.isnan(wide) & np.isnan(right)
        )
    wrong = np.argwhere(~is_right)
    if len(wrong):
        at = tuple(wrong[0].tolist())
        raise AssertionError(
            f"the result {name} is wrong in {len(wrong)} places: "
            f"at {at} it is {wide[at]}, and not {np.asarray(right)[at]}"
        )


def _on_simulated_gpu(op, values, outs):
    """Its memory is the host's, so the arrays stay where they are."""

    def remote(array):
        address = _core.address_of(array)
        return RemoteArray.at("cuda:0", array, address, array.shape, array.strides, array.dtype)

    def local(array):
        layout = array.layout
        return _core.array_at(
            array, _core.address_of(layout), layout.shape, layout.strides, layout.dtype, True
        )

    on_gpu = ({name: remote(array) for name, array in each.items()} for each in (values, outs))
    results = op.compute(Gpu(0, allocate=HOST.allocate), *on_gpu)
    return {name: local(array) for name, array in results.items()}
